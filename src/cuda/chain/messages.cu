// Reads marginals and paths from a chain's messages, and chooses the kernel that makes those.
#include "core/random.h"
#include "cuda/chain/kernels.cuh"
#include "cuda/for_each.cuh"
#include "cuda/kernels.h"

namespace sparring::cuda::chain {
namespace {

// A warp takes a step. The two after the last stand for the first and the last live one.
template <class T>
__global__ void __launch_bounds__(kThreads)
    posterior_kernel(const __grid_constant__ Posterior<T> problem, const Numbering warps) {
  if (global_thread() / kWarp >= warps.count()) return;
  const Scores<T>& scores = problem.scores;
  const auto [matrix, sequence, item] = warps[global_thread() / kWarp];
  const int lane = threadIdx.x % kWarp;
  const bool is_end = item >= scores.steps(), is_last = item > scores.steps();
  const Matrices<T>& end = is_last ? problem.last : problem.first;
  if (is_end && !end) return;
  const int64_t turn = is_end ? first_live_turn(scores, sequence, is_last) : item;
  const bool is_live = turn < scores.steps() && (is_end || scores.is_live(sequence, turn));
  const int64_t step = is_last ? scores.steps() - 1 - turn : turn;
  const auto score = [&, sequence = sequence](int state) {
    return problem.forward(sequence, step, state) + problem.backward(sequence, step, state);
  };

  T highest = -kInfinity<T>;
  for (int state = lane; is_live && state < scores.states(); state += kWarp) highest = larger(highest, score(state));
  highest = warp_max(highest);
  const bool has_weights = !is_infinite(highest);
  T sum = 0;
  for (int state = lane; has_weights && state < scores.states(); state += kWarp)
    sum += fast_exp(score(state) - highest);
  const T scale = (problem.grad ? problem.grad(0, 0, sequence) : 1) / lanes_sum(sum, kWarp);
  for (int state = lane; state < scores.states(); state += kWarp) {
    const T marginal = has_weights ? fast_exp(score(state) - highest) * scale : 0;
    if (is_end) {
      end(0, sequence, state) = marginal;
      continue;
    }
    if (problem.marginals) problem.marginals(sequence, step, state) = marginal;
    if (!problem.before || step == 0) continue;
    problem.before(sequence, step - 1, state) = problem.forward(sequence, step - 1, state);
    problem.after(sequence, step - 1, state) = marginal;
  }
}

// The lowest of the sources with the highest key. The whole warp must ask.
template <class T, class Key>
__device__ __forceinline__ int first_best(int begin, int end, const Key& key, T& highest) {
  int best = begin;
  T own = -kInfinity<T>;
#pragma unroll 4
  for (int source = begin + threadIdx.x % kWarp; source < end; source += kWarp) {
    const T candidate = key(source);
    if (candidate > own) own = candidate, best = source;
  }
  highest = warp_max(own);
  return __reduce_min_sync(kWholeWarp, own == highest ? best : INT32_MAX);
}

// A warp follows a path. A draw is the best source once Gumbel noise has been added to each.
template <class T, bool Draws>
__global__ void __launch_bounds__(kWarp)
    follow_kernel(const __grid_constant__ Paths<T> problem, const Numbering warps) {
  constexpr int kStepsAhead = 6;
  constexpr int kLine = 32 / sizeof(T);
  const Scores<T>& scores = problem.scores;
  const Position at = warps[blockIdx.x];
  const int64_t sequence = at.row;
  const int states = scores.states();
  const bool has_path = problem.total(0, 0, sequence) > -kInfinity<T>;
  const RandomStream random(Draws ? problem.seeds(0, 0, sequence) : 0, at.column);
  const Sweep<T> backwards{scores, false, {}, {}, {}};
  LiveTurns<T> live({backwards, sequence, true});
  int state = -1;
  const T* onward = scores.final ? &scores.final(0, sequence, 0) : nullptr;
  int64_t stride = scores.final.column_stride;
  int begin = 0, end = states;
#pragma unroll 1
  for (int64_t turn = 0, step = scores.steps() - 1; step >= 0; ++turn, --step) {
    const T* message = &problem.forward(sequence, step, 0);
    if (const int own = begin + threadIdx.x * kLine; step >= kStepsAhead && own < states)
      prefetch(message - kStepsAhead * problem.forward.row_stride + own);
    const bool is_live = live.next(turn) && has_path;
    if (is_live) {
      const auto score = [&](int source) {
        return message[source] + (onward != nullptr ? onward[source * stride] : 0);
      };
      T highest;
      state = first_best(begin, end, score, highest);
      if (Draws && !is_infinite(highest)) {
        const T shift = highest;
        const auto noisy = [&](int source) {
          return (score(source) - shift) - __logf(-log1pf(-random.uniform(step * states + source)));
        };
        state = first_best(begin, end, noisy, highest);
      }
      onward = &scores.into(sequence, step)(0, 0, state);
      stride = scores.transitions.row_stride;
      const Interval sources = scores.band.transposed().columns_of(state, states);
      begin = static_cast<int>(sources.begin), end = static_cast<int>(sources.end);
    }
    if (threadIdx.x == 0) problem.paths(sequence, at.column, step) = is_live ? state : -1;
  }
}

template <class T>
void sweep(const Call& call, const Sweep<T>& problem) {
  const Scores<T>& scores = problem.scores;
  const Problem shape{scores.states(), scores.band.is_banded(), scores.transitions.batch_stride != 0,
                      scores.step_stride != 0, std::is_same_v<T, float>};
  const Method method = scores.steps() < 2 ? Method::general : choose_method(shape);
  if constexpr (std::is_same_v<T, float>) {
    if (method == Method::resident) return sweep_resident(call, problem);
  }
  method == Method::grid ? sweep_grid(call, problem) : sweep_general(call, problem);
}

template <class T>
void posterior(const Call& call, const Posterior<T>& problem) {
  const Numbering warps({1, problem.scores.sequences(), problem.scores.steps() + 2});
  launch<posterior_kernel<T>>(call, {ceil_div(warps.count(), kThreads / kWarp)}, problem, warps);
}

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
  const Numbering warps({1, problem.paths.batch, problem.paths.rows});
  const Grid grid{warps.count(), kWarp};
  problem.seeds ? launch<follow_kernel<T, true>>(call, grid, problem, warps)
                : launch<follow_kernel<T, false>>(call, grid, problem, warps);
}

template <class T>
constexpr TypedChainKernels<T> kKernels{sweep<T>, posterior<T>, follow<T>};

}  // namespace
}  // namespace sparring::cuda::chain

const sparring::ChainKernels& sparring::cuda::chain_kernels() {
  static constexpr ChainKernels kBoth{chain::kKernels<float>, chain::kKernels<double>};
  return kBoth;
}
