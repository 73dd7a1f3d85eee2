// Hints for loops that wait on latency.
#pragma once

#include "cuda/base/runtime.cuh"

namespace sparring::cuda {

// Keeps a loop's invariant in a register, where the compiler would work it out again in each round. The whole warp must
// call it: a shuffle is what ptxas cannot see through.
__device__ __forceinline__ int pinned(int value) { return __shfl_sync(kWholeWarp, value, lane()); }
__device__ __forceinline__ int64_t pinned(int64_t value) { return __shfl_sync(kWholeWarp, value, lane()); }

// For a pointer to shared memory.
template <class T>
__device__ __forceinline__ T* pinned(T* shared) {
  return static_cast<T*>(
      __cvta_shared_to_generic(static_cast<unsigned>(pinned(static_cast<int>(shared_address(shared))))));
}

// Keeps the compiler from working a value out later, or again at each use.
__device__ __forceinline__ void compute_now(float& value) { asm volatile("" : "+f"(value)); }
__device__ __forceinline__ void compute_now(double& value) { asm volatile("" : "+d"(value)); }
template <class T>
__device__ __forceinline__ void compute_now(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// A 0 that is known only once all these even addresses are. A copy holds on to its address's registers for a while, and
// ptxas would use the same ones for the next. If the copies depend on this, each has its own.
template <int Count>
__device__ __forceinline__ unsigned zero_after(const void* const (&addresses)[Count]) {
  unsigned zero = 1;
#pragma unroll
  for (const void* address : addresses) zero &= static_cast<unsigned>(reinterpret_cast<uintptr_t>(address));
  asm volatile("" : "+r"(zero));
  return zero;
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace sparring::cuda
