// Follows paths back through a chain's messages.
#include "core/math/random.h"
#include "cuda/chain/kernels.cuh"
#include "cuda/ptx/hints.cuh"

namespace sparring::cuda::chain {
namespace {

// The lowest of the sources with the highest key. each(visit) calls visit(source, key) on this thread's, in order.
// The whole block must call this, with `side` flipped each time.
template <int Threads, class T, class Each>
__device__ __forceinline__ int first_best(const Each& each, T& highest, int side) {
  int best = 0;
  T own = -kInfinity<T>;
  each([&](int source, T key) {
    if (key > own) own = key, best = source;
  });
  const auto in_warp = [&] {
    highest = warp_max(own);
    return __reduce_min_sync(kWholeWarp, own == highest ? best : INT32_MAX);
  };
  if constexpr (Threads > kWarp) {
    constexpr int kWarps = Threads / kWarp;
    __shared__ T keys[2][kWarps];
    __shared__ int sources[2][kWarps];
    best = in_warp();
    if (lane() == 0) keys[side][threadIdx.x / kWarp] = highest, sources[side][threadIdx.x / kWarp] = best;
    __syncthreads();
    own = keys[side][lane() % kWarps], best = sources[side][lane() % kWarps];
  }
  return in_warp();
}

template <class T>
__device__ T kNoScore = 0;

// A block follows a path. A draw is the best source once Gumbel noise has been added to each. If a thread has at most
// Held states, it loads its part of each message a step early; with Held = 0 there may be any number.
template <class T, bool Draws, int Threads, int Held>
__global__ void __launch_bounds__(Threads)
    follow_kernel(const __grid_constant__ Paths<T> problem, const Numbering paths) {
  const Scores<T>& scores = problem.scores;
  const Position at = paths[blockIdx.x];
  const int64_t sequence = at.row;
  const int states = scores.states();
  const int thread = threadIdx.x;
  const bool has_path = problem.has_path(0, 0, sequence) != 0;
  const RandomStream random(Draws ? problem.seeds(0, 0, sequence) : 0, at.column);
  int64_t step = scores.last_live(sequence);
  const Interval steps = scores.span(sequence);
  for (int64_t beyond = step + 1 + thread; beyond < steps.end; beyond += Threads)
    problem.paths(sequence, at.column, beyond) = -1;
  if (step < 0) return;
  LiveIterations<kWarp> live(scores.mask, sequence, {steps.begin, step + 1}, true);
  const auto clipped = [&](int64_t side) {
    return static_cast<int>(at_least<int64_t>(at_most<int64_t>(side, states), -states));
  };
  const int lower = clipped(scores.band.lower), upper = clipped(scores.band.upper);

  const T* message = &problem.forward(sequence, step, 0);
  const T* transitions = scores.into(sequence, step).data;
  int64_t* path = &problem.paths(sequence, at.column, step);
  const T* onward = scores.final ? &scores.final(0, sequence, 0) : &kNoScore<T>;
  int64_t stride = scores.final ? scores.final.column_stride : 0;
  int begin = 0, end = states, side = 0;
  T early[at_least(Held, 1)], onward_scores[at_least(Held, 1)];
  const auto load_early = [&](const T* row) {
#pragma unroll
    for (int n = 0; n < Held; ++n) early[n] = row[min(thread + n * Threads, states - 1)];
  };
  // Each step waits for these loads, so their offsets stay in registers.
  int64_t offsets[at_least(Held, 1)];
  const auto load_onward = [&] {
    compute_now(onward);
#pragma unroll
    for (int n = 0; n < Held; ++n) {
      const int source = thread + n * Threads;
      onward_scores[n] = source >= begin && source < end ? __ldg(onward + offsets[n]) : -kInfinity<T>;
    }
  };
  const auto set_offsets = [&](int64_t by) {
#pragma unroll
    for (int n = 0; n < Held; ++n) offsets[n] = pinned((thread + n * Threads) * by);
  };
  load_early(message), set_offsets(stride), load_onward(), set_offsets(scores.transitions.row_stride);
#pragma unroll 1
  for (int64_t iteration = 0; step >= steps.begin; ++iteration, --step) {
    T keys[at_least(Held, 1)];
#pragma unroll
    for (int n = 0; n < Held; ++n) compute_now(keys[n] = early[n] + onward_scores[n]);
    load_early(step > 0 ? message - problem.forward.row_stride : message);
    const auto each = [&](const auto& visit) {
#pragma unroll
      for (int n = 0; n < Held; ++n) visit(thread + n * Threads, keys[n]);
      if constexpr (Held == 0) {
#pragma unroll 8
        for (int source = begin + thread; source < end; source += Threads) {
          visit(source, message[source] + onward[source * stride]);
        }
      }
    };
    int state = -1;
    if (live.next(iteration) && has_path) {
      T highest;
      state = first_best<Threads>(each, highest, side ^= 1);
      if (Draws && !is_infinite(highest)) {
        const auto each_noisy = [&, shift = highest](const auto& visit) {
          each([&](int source, T key) {
            visit(source, (key - shift) - __logf(-log1pf(-random.uniform(step * states + source))));
          });
        };
        state = first_best<Threads>(each_noisy, highest, side ^= 1);
      }
      onward = transitions + state * scores.transitions.column_stride;
      stride = scores.transitions.row_stride;
      begin = max(state - upper, 0), end = min(state + lower, states - 1) + 1;
      if (step > steps.begin) load_onward();
    }
    if (thread == 0) *path = state;
    message -= problem.forward.row_stride, transitions -= scores.step_stride, path -= problem.paths.column_stride;
  }
}

}  // namespace

template <class T>
void follow(const Call& call, const Paths<T>& given) {
  Paths<T> problem = given;
  Scores<T>& scores = problem.scores;
  // Each step reads a column.
  Held<AnyMatrices> columns;
  if (scores.shares_transitions() && !scores.band.is_banded() && scores.steps() > 8 && scores.states() > 8 &&
      scores.transitions.row_stride != 1) {
    columns = call.copy_of(scores.transitions.transposed(), kDTypeOf<T>);
    scores.transitions = columns.as<const T>().transposed();
  }
  const Numbering paths({1, scores.sequences(), problem.paths.rows});
  const auto run = [&]<int Threads, int Held>() {
    const Grid grid{paths.count(), Threads};
    problem.seeds ? launch<follow_kernel<T, true, Threads, Held>>(call, grid, problem, paths)
                  : launch<follow_kernel<T, false, Threads, Held>>(call, grid, problem, paths);
  };
  if (scores.states() <= kWarp) return run.template operator()<kWarp, 1>();
  if (scores.states() <= 4 * kWarp) return run.template operator()<kWarp, 4>();
  if (scores.states() <= 8 * kWarp) return run.template operator()<kWarp, 8>();
  if (scores.depth() <= 8 * kWarp) return run.template operator()<kWarp, 0>();
  scores.states() <= 4 * kThreads ? run.template operator()<kThreads, 4>() : run.template operator()<kThreads, 0>();
}

template void follow(const Call&, const Paths<float>&);
template void follow(const Call&, const Paths<double>&);

}  // namespace sparring::cuda::chain
