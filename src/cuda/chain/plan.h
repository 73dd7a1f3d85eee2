// From a chain's shape to the kernel that walks it. Plain C++, so that it is tested without a GPU.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "core/math/values.h"

namespace sparring::cuda::chain {

enum class Method {
  warp,      // some lanes of a warp have a walk, with its factored transitions in their registers
  factored,  // the same for a block, or a cluster of blocks
  terms,     // a block or a cluster has a walk, and each thread a few of its terms
  streamed,  // the same, with transitions that vary by step
  grid,      // all blocks share each iteration of all walks
};

struct Problem {
  int64_t states, depth;
  bool is_banded, varies_by_step;
  ValueKind kind;
  int scalar_bytes;
  int64_t walks = 1;
  bool finds_matrices = false, varies_by_sequence = false;
  int most_blocks = 1;  // in a cluster
  int shared_bytes = 99 * 1024;
  int multiprocessors = 132;
};

// `lanes` adjacent lanes share a target state, and each has up to `terms` of its sources.
struct Plan {
  Method method = Method::grid;
  int terms = 0, lanes = 1;
  int targets = 0;  // of a block
  int blocks = 1;   // of a walk
  int rows = 1;     // walks of one matrix that go together

  [[nodiscard]] SPARRING_INLINE int threads() const { return targets * lanes; }
  [[nodiscard]] SPARRING_INLINE int warps() const { return blocks * threads() / 32; }
};

inline constexpr int kRowsTogether = 4;
inline constexpr int kMostClusterBlocks = 8;
// A block asks for its scores this many iterations ahead, and one fewer are on their way.
inline constexpr int kBlockStages = 4;

SPARRING_INLINE constexpr int linear_parts(ValueKind kind) { return at_least(parts_of(kind) - 1, 1); }
SPARRING_INLINE constexpr int score_planes(ValueKind kind) { return kind == ValueKind::tangent ? 2 : 1; }
// A thread's scores in a ring, and one more so that threads use different banks.
SPARRING_INLINE constexpr int ring_pitch(ValueKind kind, int stages, int count) {
  return stages * count * score_planes(kind) + 1;
}

constexpr int most_threads(Method method, int terms, ValueKind kind, int scalar_bytes) {
  if (method == Method::factored) return terms > 64 ? 384 : 512;
  return method == Method::terms && parts_of(kind) * scalar_bytes <= 8 ? 768 : 512;
}

// Where a block's arrays start in its shared memory, in bytes. Two barriers come first, and then two sides, each with
// the warps' levels and the vector.
struct SharedLayout {
  static constexpr int kLevels = 16;
  int values, side, weights, emissions, transitions, size;

  SharedLayout(const Problem& problem, const Plan& plan) {
    const int scalar = problem.scalar_bytes;
    const auto ring = [&](int count) {
      return ring_pitch(problem.kind, kBlockStages, count) * plan.threads() * scalar;
    };
    const bool is_factored = plan.method == Method::factored;
    // A lane reads all of its terms, whether or not they exist.
    const int slots = plan.rows * static_cast<int>(problem.states) + (is_factored ? 0 : plan.terms * plan.lanes);
    values = kLevels + round_up(plan.rows * plan.warps() * 2 * scalar, 16);
    side = values - kLevels + round_up(slots * parts_of(problem.kind) * scalar, 16);
    weights = kLevels + 2 * side;
    emissions =
        weights + (is_factored ? plan.rows * plan.lanes * (plan.terms * linear_parts(problem.kind) * scalar + 16) : 0);
    transitions = emissions + ring(1);
    size = transitions + (plan.method == Method::streamed ? ring(plan.terms) : 0);
  }
};

// The numbers of terms that have a kernel, from the fewest, and then zeros.
constexpr std::array<int, 5> term_counts(Method method, ValueKind kind, int scalar_bytes) {
  const int linear_bytes = linear_parts(kind) * scalar_bytes, value_bytes = parts_of(kind) * scalar_bytes;
  if (method == Method::terms) return {4, value_bytes > 12 ? 8 : 10};
  if (method == Method::streamed) return value_bytes > 8 ? std::array{8, 0, 0, 0, 0} : std::array{4, 8, 16, 0, 0};
  if (kind == ValueKind::entropy || linear_bytes > 8) return {};
  if (method == Method::warp) return {4, 8, 16, 24, 32};
  return linear_bytes == 4 ? std::array{64, 96, 0, 0, 0} : std::array{32, 0, 0, 0, 0};
}

constexpr bool walks_rows_together(Method method, int terms, ValueKind kind, int scalar_bytes) {
  return linear_parts(kind) * scalar_bytes == 4 &&
         (method == Method::warp || (method == Method::factored && terms == 64));
}

// The fewest blocks that hold a walk, or the grid if there are none.
inline Plan spread_over_blocks(const Problem& problem, Method method, int terms) {
  constexpr int64_t kMostStates = 4096;
  if (terms == 0 || problem.states > kMostStates || problem.depth > 32 * terms) return {};
  const auto states = static_cast<int>(problem.states);
  Plan plan{method, terms, static_cast<int>(std::bit_ceil<uint64_t>(ceil_div<int64_t>(problem.depth, terms)))};
  if (problem.finds_matrices && walks_rows_together(method, terms, problem.kind, problem.scalar_bytes))
    plan.rows = kRowsTogether;
  // One multiprocessor takes long to read a large matrix, so idle ones help.
  constexpr int64_t kLargeMatrix = 3000;
  if (method == Method::streamed && states * problem.depth >= kLargeMatrix &&
      2 * problem.walks <= problem.multiprocessors)
    plan.blocks = std::min(2, problem.most_blocks);
  for (; plan.blocks <= problem.most_blocks; ++plan.blocks) {
    plan.targets = round_up(ceil_div(states, plan.blocks), 32 / plan.lanes);
    if (plan.threads() <= most_threads(method, terms, problem.kind, problem.scalar_bytes) &&
        SharedLayout(problem, plan).size <= problem.shared_bytes) {
      return plan;
    }
  }
  return {};
}

// Clusters that do not fit on the GPU together run in waves. An iteration of the grid costs about three of those.
inline bool grid_is_faster(const Problem& problem, const Plan& plan) {
  if (plan.blocks == 1 || problem.kind != ValueKind::sum || problem.scalar_bytes != 4 || problem.varies_by_sequence)
    return false;
  const int64_t waves = ceil_div<int64_t>(problem.walks, problem.multiprocessors / plan.blocks);
  const int64_t tiles = 2 * ceil_div<int64_t>(problem.walks, 32) * ceil_div<int64_t>(problem.states, 16);
  return waves > 3 * ceil_div<int64_t>(tiles, problem.multiprocessors);
}

inline Plan choose_plan(const Problem& problem) {
  Plan best;
  if (!problem.is_banded && !problem.varies_by_step) {
    for (const int terms : term_counts(Method::warp, problem.kind, problem.scalar_bytes)) {
      if (terms < problem.states) continue;
      const bool together =
          problem.finds_matrices && walks_rows_together(Method::warp, terms, problem.kind, problem.scalar_bytes);
      return {Method::warp, terms, 1, 32, 1, together ? kRowsTogether : 1};
    }
    for (const int terms : term_counts(Method::factored, problem.kind, problem.scalar_bytes)) {
      const Plan plan = spread_over_blocks(problem, Method::factored, terms);
      if (plan.terms > 0 && (best.terms == 0 || plan.terms * plan.lanes < best.terms * best.lanes)) best = plan;
    }
    if (best.terms > 0) return grid_is_faster(problem, best) ? Plan{} : best;
  }
  // While a multiprocessor has issue slots to spare, fewer terms shorten an iteration. After that, fewer threads do.
  const int spare_threads = problem.walks > 2 * problem.multiprocessors ? 32 : 160;
  const Method method = problem.varies_by_step ? Method::streamed : Method::terms;
  for (const int terms : term_counts(method, problem.kind, problem.scalar_bytes)) {
    const Plan plan = spread_over_blocks(problem, method, terms);
    if (plan.terms == 0) continue;
    if (plan.blocks * plan.threads() <= spare_threads) return plan;
    if (best.terms == 0 || plan.lanes < best.lanes) best = plan;
  }
  return best;
}

// Whether outward walks should make their own gradients. That lengthens each iteration, which only many warps hide.
inline bool gradients_keep_up(const Plan& plan, int64_t walks, int multiprocessors) {
  constexpr int64_t kFewestLanes = 5 * 32;
  return plan.method == Method::warp && walks * std::bit_ceil<unsigned>(plan.terms) >= kFewestLanes * multiprocessors;
}

// Estimates of an H100's time, in nanoseconds: of an iteration that nothing hides, and of one among very many.
inline double iteration_latency(const Plan& plan) { return plan.method == Method::warp ? 200 : 450; }
inline double iteration_cost(const Problem& problem, const Plan& plan) {
  constexpr double kWarpInstructionsPerNanosecond = 700;
  const double warps = plan.method == Method::warp ? std::bit_ceil<unsigned>(plan.terms) / 32.0 : plan.warps();
  const bool is_factored = plan.method == Method::warp || plan.method == Method::factored;
  const double each_term = is_factored ? 1.25 * (2 * linear_parts(problem.kind) - 1) : 8.0 * parts_of(problem.kind);
  return warps * (each_term * plan.terms + (plan.rows > 1 ? 45 : 120)) * problem.scalar_bytes / 4 /
         kWarpInstructionsPerNanosecond;
}

// How many pieces each half of a sequence should have, up to `most`. With 1, it is not parallel in time.
inline int64_t choose_pieces(Problem problem, int64_t sequences, int64_t steps, int64_t steps_in_a_row, int64_t most) {
  constexpr double kFixedCost = 80e3;
  constexpr int64_t kBusyThreads = 512;
  const int multiprocessors = problem.multiprocessors;
  const Plan alone = choose_plan(problem);
  problem.walks = INT32_MAX, problem.finds_matrices = true;
  const Plan rows = choose_plan(problem);
  if (most < 2 || rows.method == Method::grid) return 1;
  const double threads = static_cast<double>(ceil_div<int64_t>(problem.states, rows.rows)) *
                         (rows.method == Method::warp ? std::bit_ceil<unsigned>(rows.terms) : rows.threads());
  const auto filling =
      static_cast<int64_t>(kBusyThreads * multiprocessors / (2 * threads * static_cast<double>(sequences)));
  const int64_t pieces = std::min(most, static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(filling, 2))));
  const double matrices =
      static_cast<double>(sequences * steps * problem.states) * iteration_cost(problem, rows) * 132 / multiprocessors;
  const double in_pieces =
      kFixedCost + matrices + 3 * iteration_latency(alone) * static_cast<double>(ceil_div(steps, 2 * pieces));
  return in_pieces < 0.8 * iteration_latency(alone) * static_cast<double>(steps_in_a_row) ? pieces : 1;
}

struct GraphProblem {
  int64_t states, arcs, walks;
  int value_bytes;
  bool varies_by_sequence;
  int shared_bytes, multiprocessors;
  bool has_clusters;
};

// A block that has a walk through a graph keeps its warps' levels, and two vectors with a spare state each.
inline constexpr int kGraphLevelBytes = 512, kEmittedTogether = 64;
SPARRING_INLINE int64_t graph_vector_bytes(int64_t states, int value_bytes) {
  return round_up(states + 1, kEmittedTogether) * value_bytes;
}

// How many blocks should have each walk. With 0, all blocks share each iteration.
inline int blocks_for_each_walk(const GraphProblem& problem) {
  if (kGraphLevelBytes + 2 * graph_vector_bytes(problem.states, problem.value_bytes) > problem.shared_bytes) return 0;
  // An iteration's nanoseconds on an H100. Walks that share their arcs read whole sectors of their vectors.
  const auto arcs = static_cast<double>(problem.arcs), states = static_cast<double>(problem.states);
  const double each_arc = problem.varies_by_sequence || problem.walks < 8 ? 0.01 : 0.002;
  double fastest =
      8000 + static_cast<double>(problem.walks) * (each_arc * arcs + 0.015 * states) * 132 / problem.multiprocessors;
  int best = 0;
  for (const int blocks : {1, 2, 4}) {
    // A cluster lies within one group of multiprocessors, so large ones leave some unused.
    const int usable = blocks > 2 ? problem.multiprocessors * 7 / 8 : problem.multiprocessors;
    if (blocks > 1 && (!problem.has_clusters || problem.walks * blocks > usable)) break;
    const auto waves = static_cast<double>(ceil_div<int64_t>(problem.walks, problem.multiprocessors));
    const double joining = blocks > 1 ? 700 + (blocks - 1) * (100 + 0.2 * states) : 0;
    const double time = waves * 0.1 * ((0.15 + 0.85 / blocks) * arcs + states) + joining;
    if (time < fastest) fastest = time, best = blocks;
  }
  return best;
}

// How many steps' vectors a block holds while it sums a graph's edges. With 0 it cannot.
inline int items_on_chip(int64_t states, int shared_bytes) {
  const int64_t most = (shared_bytes - 1024) / graph_vector_bytes(states, 8);
  return most >= 8 ? 8 : most >= 2 ? 2 : 0;
}

}  // namespace sparring::cuda::chain
