// The split GEMM on wgmma. Four warps together multiply 64 lines of x with all of y, straight from shared memory.
#include "cuda/split_gemm_kernel.cuh"

namespace sparring::cuda::split_gemm {
namespace {

#define SPARRING_EIGHT_SUMS(n)                                                                       \
  "+f"(sums[n]), "+f"(sums[(n) + 1]), "+f"(sums[(n) + 2]), "+f"(sums[(n) + 3]), "+f"(sums[(n) + 4]), \
      "+f"(sums[(n) + 5]), "+f"(sums[(n) + 6]), "+f"(sums[(n) + 7])
#define SPARRING_ALL_SUMS                                                                           \
  SPARRING_EIGHT_SUMS(0), SPARRING_EIGHT_SUMS(8), SPARRING_EIGHT_SUMS(16), SPARRING_EIGHT_SUMS(24), \
      SPARRING_EIGHT_SUMS(32), SPARRING_EIGHT_SUMS(40), SPARRING_EIGHT_SUMS(48), SPARRING_EIGHT_SUMS(56)

struct WarpgroupCores {
  // More slots would shrink L1, which must hold the producers' loads while they are in flight.
  static constexpr int kSlots = 5;

  __device__ __forceinline__ static void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 160;"); }
  __device__ __forceinline__ static void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 96;"); }

  __device__ __forceinline__ static void multiply(Sums& sums, unsigned slot) {
    const unsigned x = slot + __shfl_sync(kWholeWarp, threadIdx.x / (4 * kWarp), 0) * (kFactorBytes / 2);
    const unsigned y = slot + kFactorBytes;
    // Orders the producers' stores before the tensor cores' reads. In a producer it would also wait for its prefetch.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("wgmma.fence.sync.aligned;" : SPARRING_ALL_SUMS::"memory");
#pragma unroll
    for (int byte = 0; byte < kLowPartBytes; byte += 32) {
      wgmma(sums, x + byte + kLowPartBytes, y + byte);
      wgmma(sums, x + byte, y + byte + kLowPartBytes);
      wgmma(sums, x + byte, y + byte);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 0;" : SPARRING_ALL_SUMS::"memory");
  }

  __device__ __forceinline__ static void deliver(Pipeline<kSlots>& pipeline, unsigned shared,
                                                 const PackedPatch* packed) {
    pipeline.await_empty();
    pipeline.fill_by_bulk_copy(shared, packed, kPatchBytes);
  }

 private:
  // The address, the distance between groups of 8 lines, and the 128-byte swizzle.
  __device__ __forceinline__ static uint64_t describe(unsigned address) {
    return uint64_t{(address & 0x3ffff) >> 4} | uint64_t{1} << 16 | uint64_t{kSwizzlePeriod >> 4} << 32 |
           uint64_t{1} << 62;
  }

  __device__ __forceinline__ static void wgmma(Sums& sums, unsigned x, unsigned y) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, "
        "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, "
        "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
        "}, %64, %65, 1, 1, 1, 0, 0;"
        : SPARRING_ALL_SUMS
        : "l"(describe(x)), "l"(describe(y)));
  }
};

}  // namespace

template <class Epilogue>
void launch_hopper(const Call& call, const Job<Epilogue>& job) {
  launch_on<WarpgroupCores>(call, job);
}

template void launch_hopper(const Call&, const Job<CertifiedLog<float>>&);
template void launch_hopper(const Call&, const Job<TimesOwnFactor<float>>&);
template void launch_hopper(const Call&, const Job<OverRecordedSum<float>>&);

}  // namespace sparring::cuda::split_gemm
