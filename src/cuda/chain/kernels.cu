// The GPU's table of chain kernels, and the choice among those that walk.
#include "core/base/entry_points.h"
#include "core/chain/functors.h"
#include "cuda/chain/kernels.cuh"

namespace sparring::cuda::chain {
namespace {

template <class T>
Problem problem_of(const Call& call, const Scores<T>& scores, ValueKind kind) {
  const bool is_hopper = gpu(call).runs_hopper_kernels;
  return {.states = scores.states(),
          .depth = scores.depth(),
          .is_banded = scores.band.is_banded(),
          .varies_by_step = scores.varies_by_step(),
          .kind = kind,
          .scalar_bytes = sizeof(T),
          .varies_by_sequence = scores.transitions.batch_stride != 0,
          .most_blocks = is_hopper ? kMostClusterBlocks : 1,
          .shared_bytes = gpu(call).most_shared_bytes,
          .multiprocessors = gpu(call).multiprocessors};
}

template <class T>
int64_t pieces(const Call& call, const Scores<T>& scores, ValueKind kind, int64_t steps_in_a_row) {
  Problem problem = problem_of(call, scores, kind);
  problem.varies_by_step = scores.by_step, problem.varies_by_sequence = scores.by_sequence;
  return choose_pieces(problem, scores.lines(), scores.steps(), steps_in_a_row,
                       most_pieces(scores.steps(), scores.states(), kind));
}

template <class T>
void walk_graph(const Call& call, const Walks<T>& walks) {
  const Scores<T>& scores = walks.scores;
  const GraphProblem problem{scores.states(),
                             scores.by_target.count,
                             walks.count(),
                             parts_of(walks.kind) * static_cast<int>(sizeof(T)),
                             scores.by_sequence,
                             gpu(call).most_shared_bytes,
                             gpu(call).multiprocessors,
                             gpu(call).runs_hopper_kernels};
  const int blocks = walks.longest() < INT32_MAX / 2 ? blocks_for_each_walk(problem) : 0;
  blocks > 0 ? walk_bundles(call, walks, blocks) : walk_large_graph(call, walks);
}

template <class T>
bool holds_arcs(const Call& call, const Scores<T>& scores) {
  return sizeof(T) == 4 && items_on_chip(scores.states(), gpu(call).most_shared_bytes) > 0;
}

template <class T>
void walk(const Call& call, const Walks<T>& walks) {
  if (walks.scores.is_graph()) return walk_graph(call, walks);
  Problem problem = problem_of(call, walks.scores, walks.kind);
  problem.walks = walks.count();
  problem.finds_matrices = walks.finds_matrices;
  // The other kernels count their iterations in 32 bits.
  const Plan plan = walks.longest() < INT32_MAX / 2 ? choose_plan(problem) : Plan{};
  switch (plan.method) {
    case Method::warp:
      return walk_in_warps(call, walks, plan);
    case Method::factored:
      return walk_factored(call, walks, problem, plan);
    case Method::terms:
    case Method::streamed:
      return walk_terms(call, walks, problem, plan);
    case Method::grid:
      return walk_grid(call, walks);
  }
}

Plan plan_for_gradients(const Call& call, const Walks<float>& walks) {
  return choose_plan(problem_of(call, walks.scores, walks.kind));
}

bool fuses_gradients(const Call& call, const Walks<float>& walks) {
  return walks.longest() < INT32_MAX / 2 &&
         gradients_keep_up(plan_for_gradients(call, walks), walks.count(), gpu(call).multiprocessors);
}

template <class T>
constexpr Kernels<T> kKernels = [] {
  Kernels<T> all{pieces<T>, walk<T>, holds_arcs<T>, sum_edges<T>, follow<T>, ChainRunners<T>::template of<Functors>()};
  if constexpr (std::is_same_v<T, float>) {
    all.fuses_gradients = fuses_gradients;
    all.walk_gradients = [](const Call& call, const GradientWalks<T>& problem) {
      walk_gradients(call, problem, plan_for_gradients(call, problem.walks));
    };
  }
  return all;
}();

}  // namespace
}  // namespace sparring::cuda::chain

template <>
const sparring::ChainKernels& sparring::cuda::kernel_table() {
  static constexpr ChainKernels kBoth{chain::kKernels<float>, chain::kKernels<double>};
  return kBoth;
}
