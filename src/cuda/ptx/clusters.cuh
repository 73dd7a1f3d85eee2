// Clusters of blocks, which reach each other's shared memory. Only a kernel that runs on sm_90 may call these.
#pragma once

#include "cuda/ptx/barriers.cuh"

#if __CUDA_ARCH__ >= 900
#define SPARRING_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define SPARRING_CLUSTER_ASM(...) __trap()
#endif

namespace sparring::cuda {

__device__ __forceinline__ void publish_barriers() {
  SPARRING_CLUSTER_ASM("fence.mbarrier_init.release.cluster;" :: : "memory");
}

__device__ __forceinline__ void arrive_in_cluster() {
  SPARRING_CLUSTER_ASM("barrier.cluster.arrive.relaxed;" :: : "memory");
}
__device__ __forceinline__ void await_cluster() { SPARRING_CLUSTER_ASM("barrier.cluster.wait;" :: : "memory"); }
__device__ __forceinline__ void sync_cluster() { arrive_in_cluster(), await_cluster(); }

// The same, after which each block sees what the others wrote before it.
__device__ __forceinline__ void sync_cluster_in_order() {
  SPARRING_CLUSTER_ASM("barrier.cluster.arrive; barrier.cluster.wait;" :: : "memory");
}

// The same for what each block wrote to its own shared memory, which need not wait for its other stores.
__device__ __forceinline__ void sync_cluster_on_chip() {
#if CUDART_VERSION >= 12080
  SPARRING_CLUSTER_ASM("fence.release.sync_restrict::shared::cta.cluster;" :: : "memory");
  sync_cluster();
#else
  sync_cluster_in_order();
#endif
}

// The same place in another block's shared memory.
template <class T>
__device__ __forceinline__ T* in_block([[maybe_unused]] unsigned rank_in_cluster, T* shared) {
  SPARRING_CLUSTER_ASM("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank_in_cluster));
  return shared;
}

// One arrival. The phase also waits for this many bytes from `send_to_block`.
__device__ __forceinline__ void arrive_expecting([[maybe_unused]] unsigned barrier, [[maybe_unused]] int bytes) {
  SPARRING_CLUSTER_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Writes to the same address in another block, and counts the bytes on that block's barrier. It needs no fence.
template <class Whole>
__device__ __forceinline__ void send_to_block([[maybe_unused]] unsigned rank_in_cluster,
                                              [[maybe_unused]] unsigned target, const Whole& whole,
                                              [[maybe_unused]] unsigned barrier) {
  using Word = std::conditional_t<sizeof(Whole) % 8 == 0, uint64_t, uint32_t>;
  struct Words {
    Word word[sizeof(Whole) / sizeof(Word)];
  };
  const Words words = reinterpret_bits<Words>(whole);
#define SPARRING_SEND(type, constraint)                                                                           \
  SPARRING_CLUSTER_ASM(                                                                                           \
      "{ .reg .b32 to, counter; mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 counter, %2, %3;"   \
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes" type " [to], %1, [counter]; }" ::"r"(target), \
      constraint(word), "r"(barrier), "r"(rank_in_cluster) : "memory")
#pragma unroll
  for ([[maybe_unused]] const Word word : words.word) {
    if constexpr (sizeof(Word) == 8) {  // NOLINT(bugprone-branch-clone): they differ on sm_90
      SPARRING_SEND(".b64", "l");
    } else {
      SPARRING_SEND(".b32", "r");
    }
    target += sizeof(Word);
  }
#undef SPARRING_SEND
}

}  // namespace sparring::cuda

#undef SPARRING_CLUSTER_ASM
