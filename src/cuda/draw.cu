// Draws one term of each output from its softmax.
#include "cuda/direct_tiles.cuh"
#include "cuda/kernels.h"
#include "cuda/resolve.cuh"

namespace sparring::cuda {
namespace {

// Writes the drawn group of Group terms to the indices.
template <class T, int Group>
struct DrawGroups {
  using State = Drawn<T, Group>;
  Draws<T> problem;

  __device__ __forceinline__ bool wanted(int64_t matrix, int64_t row, int64_t column) const {
    return problem.wanted(matrix, row, column);
  }
  __device__ __forceinline__ State start(int64_t matrix, int64_t row, int64_t column) const {
    return {RandomStream(problem, matrix, row, column)};
  }
  __device__ __forceinline__ Terms<MaxPlus, T> line(int64_t matrix, int64_t row, int64_t column) const {
    return {problem, matrix, row, column};
  }
  __device__ __forceinline__ void finish(int64_t matrix, int64_t row, int64_t column, const State& drawn) const {
    problem.indices(matrix, row, column) = drawn.group;
  }
};

// The last term of positive weight that starts at or below a uniform point in the run's total.
template <class T>
struct DrawInRun {
  Draws<T> problem;

  __device__ __forceinline__ int operator()(const T (&terms)[4], int lane, Position at) const {
    const T highest = across_run(pick_among<MaxPlus>(terms), [](T x, T y) { return pick<MaxPlus>(x, y); });
    float weights[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) weights[n] = terms[n] == highest ? 1 : fast_exp(static_cast<float>(terms[n] - highest));
    const float own = (weights[0] + weights[1]) + (weights[2] + weights[3]);
    float start = 0, total = 0;
#pragma unroll
    for (int other = 0; other < kRunLanes; ++other) {
      start = other == lane ? total : start;
      total += __shfl_sync(kWholeWarp, own, other, kRunLanes);
    }
    const float point = total * RandomStream(problem, at.matrix, at.row, at.column).uniform(-1);
    int place = 0;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if (weights[n] > 0 && start <= point) place = lane * 4 + n;
      start += weights[n];
    }
    return across_run(place, [](int x, int y) { return max(x, y); });
  }
};

}  // namespace

template <class T>
void draw(const Call& call, const Draws<T>& draws) {
  const Shape out = draws.indices.shape();
  const int64_t depth = draws.a.columns;
  fill(call, draws.indices, -1);
  if (choose_regime(out, depth, sizeof(T)) != Regime::tiles || !fills_direct_tiles(call, out, depth)) {
    return reduce_lines(call, DrawGroups<T, 1>{draws}, draws.indices, draws.a, draws.b);
  }
  reduce_direct_tiles<T>(call, DrawGroups<T, kRun>{draws}, out, depth);
  resolve_runs<MaxPlus>(call, draws.a, draws.b, draws.indices, DrawInRun<T>{draws});
}

template void draw(const Call&, const Draws<float>&);
template void draw(const Call&, const Draws<double>&);

}  // namespace sparring::cuda
