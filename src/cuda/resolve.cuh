// Turns the run that a tile kernel chose for each output into the index of one term in it.
#pragma once

#include "cuda/accumulators.cuh"
#include "cuda/for_each.cuh"
#include "cuda/kernels.h"
#include "cuda/staging.cuh"

namespace sparring::cuda {

// This many neighbouring threads share a run, so each loads 16 bytes of it from each operand.
inline constexpr int kRunLanes = kRun / 4;

// Combines a value over the threads that share a run.
template <class T, class Combine>
__device__ __forceinline__ T across_run(T value, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < kRunLanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

template <class S, class T, class Choose>
__global__ void __launch_bounds__(kThreads)
    resolve_kernel(const Matrices<const T> a, const Matrices<const T> b_columns, const Matrices<int64_t> indices,
                   const Numbering outputs, const Choose choose) {
  const int64_t output = global_thread() / kRunLanes;
  const int lane = threadIdx.x % kRunLanes;
  const Position at = outputs[at_most(output, outputs.count() - 1)];
  int64_t& index = indices(at.matrix, at.row, at.column);
  const int64_t run = output < outputs.count() ? index : -1;
  if (__all_sync(kWholeWarp, run < 0)) return;

  const int64_t first = run * kRun + lane * 4;
  const T* left = a.data + a.offset(at.matrix, at.row, 0) + first;
  const T* right = b_columns.data + b_columns.offset(at.matrix, at.column, 0) + first;
  T terms[4];
  if (run >= 0 && first + 4 <= a.columns) {
    const Quad<T> x = *reinterpret_cast<const Quad<T>*>(left);
    const Quad<T> y = *reinterpret_cast<const Quad<T>*>(right);
#pragma unroll
    for (int n = 0; n < 4; ++n) terms[n] = S::times(x.item[n], y.item[n]);
  } else {
#pragma unroll
    for (int n = 0; n < 4; ++n) terms[n] = run >= 0 && first + n < a.columns ? S::times(left[n], right[n]) : S::kEmpty;
  }
  const int place = choose(terms, lane, at);
  if (lane == 0 && run >= 0) index = run * kRun + place;
}

// `indices` holds runs, or -1. The threads of a run call choose(their four terms, their lane, the output's position)
// together, and it returns the chosen term's place in the run.
template <class S, class T, class Choose>
void resolve_runs(const Call& call, const Matrices<const T>& a, const Matrices<const T>& b,
                  const Matrices<int64_t>& indices, const Choose& choose) {
  const Held<Matrices<const T>> rows = with_aligned_rows(call, a);
  const Held<Matrices<const T>> columns = with_aligned_rows(call, b.transposed());
  launch<resolve_kernel<S, T, Choose>>(call, {ceil_div(indices.count() * kRunLanes, kThreads)}, Matrices<const T>(rows),
                                       Matrices<const T>(columns), indices,
                                       Numbering(indices.shape(), indices.runs_along_rows()), choose);
}

}  // namespace sparring::cuda
