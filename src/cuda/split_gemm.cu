// The split GEMM on mma.sync, for sm_80 and later.
#include "cuda/split_gemm_kernel.cuh"

namespace sparring::cuda::split_gemm {
namespace {

struct WarpCores {
  static constexpr int kSlots = 2;

  __device__ __forceinline__ static void become_consumer() {}
  __device__ __forceinline__ static void become_producer() {}

  __device__ __forceinline__ static void multiply(Sums& sums, unsigned slot) {
    const int lane = threadIdx.x % kWarp;
    const int first_row = threadIdx.x / kWarp * kWarpRows;
#pragma unroll
    for (int byte = 0; byte < kLowPartBytes; byte += 32) {
      const unsigned x_offset = swizzled(first_row + lane % 16, byte + lane / 16 * 16);
      const uint4 x_high = load_matrices(slot + x_offset);
      const uint4 x_low = load_matrices(slot + (x_offset ^ kLowPartBytes));
      // One load brings both parts of 8 lines of y.
      const unsigned y_offset = swizzled(lane % 8, byte + lane / 8 % 2 * 16 + lane / 16 * kLowPartBytes);
#pragma unroll
      for (int n = 0; n < kTile / 8; ++n) {
        const uint4 y = load_matrices(slot + kFactorBytes + n * 8 * kLineBytes + y_offset);
        mma(sums + 4 * n, x_low, y.x, y.y);
        mma(sums + 4 * n, x_high, y.z, y.w);
        mma(sums + 4 * n, x_high, y.x, y.y);
      }
    }
  }

 private:
  __device__ __forceinline__ static uint4 load_matrices(unsigned address) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address));
    return words;
  }

  __device__ __forceinline__ static void mma(float* sums, uint4 x, unsigned y_first, unsigned y_second) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(y_first), "r"(y_second));
  }
};

}  // namespace

template <class Epilogue>
void launch_portable(const Call& call, const Job<Epilogue>& job) {
  launch_on<WarpCores>(call, job);
}

template void launch_portable(const Call&, const Job<CertifiedLog<float>>&);
template void launch_portable(const Call&, const Job<TimesOwnFactor<float>>&);
template void launch_portable(const Call&, const Job<OverRecordedSum<float>>&);

}  // namespace sparring::cuda::split_gemm
