// The g and u of a run of units, as they lie in a row of pre-activations.
#pragma once

#include "core/blocks/gating.h"
#include "cuda/base/runs.cuh"

namespace sparring::cuda::blocks {

template <int Width, HalfType Element>
__device__ __forceinline__ Run<Element, Width> rounded_run(const float (&values)[Width]) {
  Run<uint32_t, Width / 2> pairs;
#pragma unroll
  for (int n = 0; n < Width / 2; ++n) pairs.item[n] = pack_pair<Element>(values[2 * n], values[2 * n + 1]);
  return reinterpret_bits<Run<Element, Width>>(pairs);
}

// Two runs of the row: g's and u's, or where they are interleaved two adjacent ones.
template <class T, int Width>
struct GateRuns {
  T item[2][Width];

  // Of the run's first element, for the units from `unit` on.
  __device__ __forceinline__ static int column_of(GateRows gate, int inner, int unit, int run) {
    return gate == GateRows::interleaved ? 2 * unit + run * Width : unit + run * inner;
  }

  template <class Element>
  __device__ __forceinline__ void take(int run, const Run<Element, Width>& stored) {
#pragma unroll
    for (int n = 0; n < Width; ++n) item[run][n] = static_cast<T>(stored.item[n]);
  }

  // From the row's order to g and u, or back.
  template <bool IsBack = false>
  __device__ __forceinline__ void sort(GateRows gate) {
    if (gate != GateRows::interleaved) return;
    const GateRuns given = *this;
#pragma unroll
    for (int n = 0; n < 2 * Width; ++n) {
      if constexpr (IsBack) {
        item[n / Width][n % Width] = given.item[n % 2][n / 2];
      } else {
        item[n % 2][n / 2] = given.item[n / Width][n % Width];
      }
    }
  }
};

}  // namespace sparring::cuda::blocks
