// Neighbouring elements that move as one word.
#pragma once

#include "cuda/base/runtime.cuh"

namespace sparring::cuda {

template <class T, int N>
struct alignas(at_most<size_t>(N * sizeof(T), 16)) Run {
  T item[N];
};

// Steps a pointer with one addition. Left to itself, the compiler multiplies out each address in 64 bits.
template <class T>
__device__ __forceinline__ void advance(const T*& pointer, int64_t bytes) {
  asm("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(bytes));
}

template <HalfType Half>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Half, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Goes through whole words: the compiler would load a run of a half type element by element.
template <int N, class T>
__device__ __forceinline__ Run<T, N> load_run(const T* aligned) {
  if constexpr (sizeof(T) == 2 && N > 1) {
    return reinterpret_bits<Run<T, N>>(*reinterpret_cast<const Run<uint32_t, N / 2>*>(aligned));
  } else {
    return *reinterpret_cast<const Run<T, N>*>(aligned);
  }
}

// For data that is not read again: its lines are the first to leave the cache.
template <class T>
__device__ __forceinline__ Run<T, 16 / sizeof(T)> load_last_time(const T* aligned) {
  return reinterpret_bits<Run<T, 16 / sizeof(T)>>(__ldcs(reinterpret_cast<const uint4*>(aligned)));
}

template <class T>
using Quad = Run<T, 4>;

// Fills `run`, 4 elements at a time.
template <class T, int N>
__device__ __forceinline__ void load_run(T (&run)[N], const T* aligned) {
#pragma unroll
  for (int n = 0; n < N; n += 4) {
    const Quad<T> quad = *reinterpret_cast<const Quad<T>*>(aligned + n);
#pragma unroll
    for (int item = 0; item < 4; ++item) run[n + item] = quad.item[item];
  }
}

// Eight narrow elements that start anywhere, from the aligned words that hold them. Up to 4 bytes on each side are
// read.
template <class T>
__device__ __forceinline__ Run<T, 8> read_by_words(const T* first) {
  constexpr int kWords = 2 * sizeof(T);
  const auto lead = static_cast<unsigned>(reinterpret_cast<uintptr_t>(first) % 4);
  const auto* source = reinterpret_cast<const uint32_t*>(reinterpret_cast<const char*>(first) - lead);
  uint32_t words[kWords + 1];
#pragma unroll
  for (int n = 0; n <= kWords; ++n) words[n] = source[n];
  Run<uint32_t, kWords> run;
#pragma unroll
  for (int n = 0; n < kWords; ++n) run.item[n] = __funnelshift_r(words[n], words[n + 1], 8 * lead);
  return reinterpret_bits<Run<T, 8>>(run);
}

// Zeros stand beyond the last column.
template <class T>
__device__ __forceinline__ Run<T, 8> read_eight(const AnyMatrices& source, bool aligned, int64_t row, int64_t column) {
  const T* first = &source.as<const T>()(0, row, column);
  if (aligned && column + 8 <= source.columns) return *reinterpret_cast<const Run<T, 8>*>(first);
  if constexpr (sizeof(T) < 4) {
    if (!aligned && source.column_stride == 1 && column > 0 && column + 12 <= source.columns)
      return read_by_words(first);
  }
  Run<T, 8> run{};
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    if (column + n < source.columns) run.item[n] = first[n * source.column_stride];
  }
  return run;
}

// Rounds `values` to T, and stores them.
template <int N, class T, class Wide>
__device__ __forceinline__ void store_run(T* aligned, const Wide* values) {
  if constexpr (sizeof(T) == 2 && N > 1) {
    Run<uint32_t, N / 2> pairs;
#pragma unroll
    for (int n = 0; n < N / 2; ++n) pairs.item[n] = pack_pair<T>(values[2 * n], values[2 * n + 1]);
    *reinterpret_cast<Run<uint32_t, N / 2>*>(aligned) = pairs;
  } else {
    Run<T, N> run;
#pragma unroll
    for (int n = 0; n < N; ++n) run.item[n] = static_cast<T>(values[n]);
    *reinterpret_cast<Run<T, N>*>(aligned) = run;
  }
}

}  // namespace sparring::cuda
