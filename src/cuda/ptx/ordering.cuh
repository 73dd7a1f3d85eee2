// Words of 8 bytes through which one block hands its earlier stores to another.
#pragma once

#include "cuda/base/runtime.cuh"

namespace sparring::cuda {

template <class Word>
__device__ __forceinline__ void store_release(Word* place, const Word& word) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(place), "l"(reinterpret_bits<uint64_t>(word)) : "memory");
}

template <class Word>
__device__ __forceinline__ Word load_relaxed(const Word* place) {
  uint64_t bits;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(bits) : "l"(place) : "memory");
  return reinterpret_bits<Word>(bits);
}

// Follows the loads that found what they waited for.
__device__ __forceinline__ void acquire_from_grid() {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12080
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  __threadfence();
#endif
}

}  // namespace sparring::cuda
