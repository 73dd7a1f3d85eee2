// Outward walks of up to 32 states that turn each message into gradients as they make it, so that none is stored.
#include "cuda/base/runs.cuh"
#include "cuda/chain/factored_column.cuh"
#include "cuda/chain/warp_exchange.cuh"

namespace sparring::cuda::chain {
namespace {

using Sum = SumValue<ScalarMath<float>>;

// The marginals of the edges that a walk takes into a lane's state. As in `FactoredSums`, a factor waits until several
// steps' products have been added, and terms that are not certified go straight to the sums.
template <int Terms>
class EdgeShares {
  using Column = FactoredColumn<Sum, Terms>;

 public:
  __device__ __forceinline__ explicit EdgeShares(const Column& column) : column_(column) {
#pragma unroll
    for (int n = 0; n < Terms; ++n) sum(n) = 0;
  }

  // Shares `marginal` out among the terms of the factored `total` that `own` has just given. The whole warp must call
  // this.
  template <class Exchange>
  __device__ __forceinline__ void add(const Exchange& exchange, const Sum (&own)[1], float total, float marginal) {
    const bool is_certified = total >= LogLimits<float>::kSmallestDivisor || is_nan(marginal);
    const float ratio = is_certified && marginal != 0 ? __fdividef(marginal, total) : 0;
#pragma unroll
    for (int first = 0; first < Terms; first += 4) {
      const Quad<float> weights = load_run<4>(exchange.weights(0) + first);
#pragma unroll
      for (int n = 0; n < 4; ++n) products_[first + n] += weights.item[n] * ratio;
    }
    const bool has_failed = !is_certified && marginal != 0;
    if (!__any_sync(kWholeWarp, has_failed)) return;
    __syncwarp();
    exchange.expose(own);
    if (!has_failed) return;
    const auto term = [&](int n) { return exchange.source(0, n, {}) * column_.edge(n); };
    float top = -kInfinity<float>, all = 0;
#pragma unroll 1
    for (int n = 0; n < Terms; ++n) top = larger(top, term(n).exponent);
#pragma unroll 1
    for (int n = 0; n < Terms; ++n) all += term(n).at(top);
#pragma unroll 1
    for (int n = 0; n < Terms && all > 0; ++n) sum(n) += term(n).at(top) / all * marginal;
  }

  __device__ __forceinline__ void flush() {
#pragma unroll
    for (int n = 0; n < Terms; ++n) sum(n) += column_.factor(n) * std::exchange(products_[n], 0);
  }

  __device__ __forceinline__ static float& sum(int source) {
    __shared__ float sums[Terms][kWarp];
    return sums[source][lane()];
  }

 private:
  const Column& column_;
  float products_[Terms] = {};
};

// The saved messages of one state, iteration by iteration.
template <int Stages>
class SavedMessages {
 public:
  __device__ __forceinline__ SavedMessages(const Walk<float>& walk, const Cells<const float>& saved, int state,
                                           float* memory)
      : ring_(memory),
        next_(saved.row(walk.sequence, walk.step(0)).from(state)),
        step_(walk.reversed ? -saved.row_stride : saved.row_stride),
        // A reversed walk ends with the edge into its lowest step, which needs the message before that.
        count_(static_cast<int>(walk.steps.size()) + (walk.reversed && walk.steps.size() > 0 && walk.steps.begin > 0)) {
  }

  __device__ __forceinline__ void request(int iteration) {
    if (iteration < count_) {
      ring_.request(iteration, 0, next_.plane(0), nullptr), ring_.request(iteration, 1, next_.plane(1), nullptr);
    }
    next_.data += step_;
  }
  [[nodiscard]] __device__ __forceinline__ Sum operator[](int iteration) const {
    return {ring_.score(iteration, 0, false).value, ring_.score(iteration, 1, false).value};
  }

 private:
  const Ring<Sum, Stages, 2> ring_;
  CellRow<const float> next_;
  const int64_t step_;
  const int count_;
};

// A walk has the marginals of its steps, and the edges into them. Those of its `lead` belong to another.
template <int Terms>
__global__ void __launch_bounds__(kWarp, 16)
    gradient_walk_kernel(const __grid_constant__ GradientWalks<float> problem) {
  using Exchange = WarpExchange<Sum, Terms, 1>;
  constexpr int kStages = Exchange::kStages, kFlushSteps = 64;
  __shared__ float saved_ring[ring_pitch(Sum::kKind, kStages, 2) * kWarp];
  const Walks<float>& walks = problem.walks;
  const Scores<float>& scores = walks.scores;
  const int64_t number = Exchange::walk_number({});
  const Walk<float> walk(walks, walks.route(at_most(number, walks.count() - 1)));
  Exchange exchange({}, walk);
  const Team group = Team::in_step(Exchange::kGroup);
  const int states = scores.states(), target = at_most(exchange.target, states - 1);
  const bool exists = exchange.target < states, writes = exists && number < walks.count();

  Emissions<Sum, kStages> emissions(walk, target, exchange.emissions());
  SavedMessages<kStages> saved(walk, problem.saved, target, saved_ring);
  const auto request = [&](int iteration) { emissions.request(iteration), saved.request(iteration), commit_copies(); };
#pragma unroll 1
  for (int iteration = 0; iteration < kStages - 1; ++iteration) request(iteration);
  const FactoredColumn<Sum, Terms> column(walk, target, exists, exchange);
  EdgeShares<Terms> edges(column);
  LiveIterations<Exchange::kGroup> live(scores.mask, walk.sequence, walk.steps, walk.reversed);

  const Stretch<float>& stretch = walks.stretches[walk.stretch];
  const Interval own_steps = piece_of(stretch.steps, walk.piece, walks.pieces);
  const int steps = static_cast<int>(walk.steps.size()), iterations = Exchange::longest(steps) + 1;
  const int lead = walk.reversed && walk.steps.end > own_steps.end ? 1 : 0;
  const float lead_score = lead > 0 ? problem.lead_emissions(walk.sequence, 0, target) : 0;
  const auto iteration_of = [&](int64_t step) {
    const bool is_own = step >= walk.steps.begin && step < walk.steps.end;
    return is_own ? static_cast<int>(walk.reversed ? walk.steps.end - 1 - step : step - walk.steps.begin) : -1;
  };
  const int opening = iteration_of(scores.first_live(walk.sequence)),
            closing = iteration_of(scores.last_live(walk.sequence));
  const float mark = steps > 0 ? passing_mark(scores, problem.saved, walk.sequence) : 0;
  const float grad = problem.grad ? problem.grad(0, 0, walk.sequence) : 1;
  const Gradients<float>& out = problem.gradients;
  float* place = &out.emissions(walk.sequence, walk.step(0), target);
  const int64_t place_step = walk.reversed ? -out.emissions.row_stride : out.emissions.row_stride;

  // A sequence that passes nothing on may have any messages, so it walks zeros.
  Sum running[] = {exists && mark > 0 ? walk.template start<Sum>(0, target) : Sum::zero()};
  bool has_crossed = false;
#pragma unroll 1
  for (int iteration = 0; iteration < iterations; ++iteration, place += place_step) {
    const bool is_live = live.next(iteration), crosses = is_live && iteration != opening;
    const bool moves = (walk.reversed ? has_crossed : crosses) && exists;
    has_crossed = crosses;
    request(iteration + kStages - 1);
    await_copies<kStages - 1>();
    float score = !is_live ? 0 : iteration < lead ? lead_score : emissions.score(iteration).value;
    if (const bool is_far = Exchange::is_far(walks, score, {}); Exchange::any(is_far)) [[unlikely]] {
      const float offset = offset_for(group.highest(score));
      score -= is_far ? offset : 0;
    }

    Level<float> highest[1];
    Sum arrived[1];
    float factored = 0;
    exchange.share(running, highest);
    column.sum(exchange, running, highest, moves && mark > 0, arrived, &factored);
    const Sum moved = either(moves, arrived[0], running[0]);
    const Sum emitted = either(exists && mark > 0, moved * Sum::of(score), Sum::zero());

    const Sum product = either(exists, either(walk.reversed, moved, emitted) * saved[iteration], Sum::zero());
    const float weight = product.at(group.highest(product.exponent)), all = group.sum(weight);
    const float marginal = !(mark > 0) ? mark : all > 0 ? weight * (ScalarMath<float>::reciprocal(all) * grad) : 0;
    if (writes && iteration >= lead && iteration < steps) {
      *place = is_live ? marginal : 0;
      if (iteration == opening && out.initial) out.initial(0, walk.sequence, target) = marginal;
      if (iteration == closing && out.final) out.final(0, walk.sequence, target) = marginal;
    }
    if (problem.edges) {
      const bool has_edge = moves && (!walk.reversed || iteration > lead);
      edges.add(exchange, running, factored, has_edge ? marginal : 0);
      if (iteration % kFlushSteps == kFlushSteps - 1) edges.flush();
    }
    running[0] = emitted;
  }
  if (!writes) return;

  for (int64_t step = steps > 0 ? walk.steps.end : own_steps.begin; step < own_steps.end; ++step)
    out.emissions(walk.sequence, step, target) = 0;
  if (own_steps.begin == 0 && scores.last_live(walk.sequence) < 0) {
    if (out.initial) out.initial(0, walk.sequence, target) = 0;
    if (out.final) out.final(0, walk.sequence, target) = 0;
  }
  if (!problem.edges) return;
  edges.flush();
  float* const sums = &problem.edges(walk.sequence, walk.stretch * walks.pieces + walk.piece, 0);
  for (int source = 0; source < states; ++source)
    sums[walk.reversed ? target * states + source : source * states + target] = edges.sum(source);
}

}  // namespace

void walk_gradients(const Call& call, const GradientWalks<float>& problem, const Plan& plan) {
  call.note("gradients from walks in warps");
  with_kernel_shape<Method::warp, float>(ValueKind::sum, plan, [&]<class Value, int Terms, int Rows>() {
    using Exchange = WarpExchange<Sum, Terms, 1>;
    const Grid grid{ceil_div(problem.walks.count() * Exchange::kGroup, kWarp), kWarp,
                    sizeof(typename Exchange::Shared)};
    launch<gradient_walk_kernel<Terms>>(call, grid, problem);
  });
}

}  // namespace sparring::cuda::chain
