// Finds paths through a chain, scores them, and counts their parts.
#include "core/chain/arc_functors.h"
#include "core/chain/filter_functors.h"
#include "core/chain/gradients.h"
#include "core/chain/model.h"
#include "core/chain/path_functors.h"
#include "core/chain/top_paths.h"

namespace sparring {
namespace chains {

template <class T>
void count_paths(const Call& call, const Scores<T>& scores, const Matrices<const int64_t>& paths,
                 const Matrices<const T>& weights, const Gradients<T>& counts) {
  if (scores.emissions.count() == 0 || paths.rows == 0) return;
  const ChainRunners<T>& run = kernels<T>(call).run;
  const double cost = 16.0 * static_cast<double>(paths.rows);
  run(call, {{1, paths.batch, paths.columns}, 1, cost}, CountStates<T>{scores, paths, weights, counts});
  const Matrices<T> result = transition_rows(scores, counts.transitions);
  if (!result || result.count() == 0) return;
  const auto slots = scratch_lines<int64_t>(call, paths.shape());
  run(call, {paths.shape()}, PathSteps<T>{scores, paths, slots, {}});
  const EdgeGroups groups = edge_groups(call, scores, scores.steps());
  Held<Matrices<T>> parts;
  if (groups.parts > 1) parts = call.scratch<T>({groups.owners(), groups.parts, result.columns});
  call.fill(parts, 0);
  const Matrices<T> sums(Layout::row_major({1, result.rows * groups.parts, result.columns}),
                         parts ? parts.data : result.data);
  run(call, {{1, groups.owners(), groups.parts}, 1, cost * static_cast<double>(ceil_div(groups.items(), groups.parts))},
      CountEdges<T>{scores, groups, slots, weights, sums});
  if (parts) add_parts<T>(call, parts, result, true);
}

template void count_paths(const Call&, const Scores<float>&, const Matrices<const int64_t>&,
                          const Matrices<const float>&, const Gradients<float>&);
template void count_paths(const Call&, const Scores<double>&, const Matrices<const int64_t>&,
                          const Matrices<const double>&, const Gradients<double>&);

// If it `lists_choices`, it finds every state's predecessor at every step first, all side by side.
template <class T>
void follow_in_pieces(const Call& call, const Paths<T>& problem, bool lists_choices) {
  constexpr int64_t kShortPiece = 12, kLongPiece = 96, kEnoughPieces = 64;
  const int64_t unlisted_steps = call.device.kind == Device::Kind::cpu ? kLongPiece : 32;
  const ChainRunners<T>& run = kernels<T>(call).run;
  const Scores<T>& scores = problem.scores;
  const int64_t steps =
      lists_choices ? std::clamp(scores.steps() / kEnoughPieces, kShortPiece, kLongPiece) : unlisted_steps;
  const Shape shape{problem.paths.batch * problem.paths.rows, ceil_div(scores.steps(), steps), scores.states()};
  const double cost = static_cast<double>(steps) * (32 + 8.0 * scores.depth());
  const auto found =
      lists_choices ? call.scratch<int32_t>({shape.batch, scores.steps(), shape.columns}) : Held<Matrices<int32_t>>();
  const Predecessors<T> choices{problem, found};
  run(call, {found.shape()}, choices);
  auto maps = call.scratch<int32_t>(shape), composed = call.scratch<int32_t>(shape);
  run(call, {shape, 1, cost}, FollowPieces<T>{choices, maps, false});
  for (int64_t reach = 1; reach < shape.rows; reach *= ComposeMaps::kRadix, std::swap(maps, composed))
    run(call, {shape}, ComposeMaps{maps, reach, composed});
  run(call, {{shape.batch, shape.rows, 1}, 1, cost}, FollowPieces<T>{choices, maps, true});
}

// Whether a GPU finds all predecessors of a step in less time than one path takes to wait for its own.
template <class T>
bool has_few_choices(const Call& call, const Scores<T>& scores, int64_t samples, bool draws) {
  constexpr int64_t kFewestSteps = 256, kArcsInOneLatency = 400'000, kTermsInOneLatency = 100'000;
  if (call.device.kind == Device::Kind::cpu || samples > 2 || scores.steps() < kFewestSteps) return false;
  if (scores.is_graph()) return scores.lines() * samples * (scores.width() + 2 * scores.states()) <= kArcsInOneLatency;
  return !draws && scores.lines() * scores.states() * (scores.depth() + 16) <= kTermsInOneLatency;
}

template <class T>
void Model<T>::follow(const Call& call, const Results& results, const Matrices<const int64_t>& seeds,
                      const Derivations& found) const {
  const Shape shape = scores.emissions.shape();
  const auto has_path = call.scratch<uint8_t>({1, 1, items.size});
  const auto forward = scratch_cells<T>(call, kind_, shape);
  Schedule<T> schedule(call, scores, kind_, Schedule<T>::Course::forward);
  schedule.walk_inward(forward, results, has_path);
  if (shape.count() == 0 || found.paths.count() == 0) return call.fill(found.paths, -1);
  Held<Matrices<T>> logs{forward};
  if (seeds) {
    logs = scratch_lines<T>(call, shape);
    write_logs<T>(call, {scores, kind_, forward, logs, true});
  }
  const Paths<T> problem{scores, has_path, logs, seeds, found.paths};
  // Following a path from every state repays its work only while there are few paths.
  constexpr int64_t kMostPaths = 16;
  if (!scores.is_graph() && schedule.is_parallel_in_time() && found.count <= kMostPaths)
    return follow_in_pieces(call, problem, false);
  if (has_few_choices(call, scores, found.count, static_cast<bool>(seeds)))
    return follow_in_pieces(call, problem, true);
  if (!scores.is_graph()) return kernels<T>(call).follow(call, problem);
  constexpr int64_t kWholeTeam = 1024;
  const double cost =
      (64 + 16.0 * scores.depth()) * static_cast<double>(shape.batch * shape.rows) / static_cast<double>(items.size);
  kernels<T>(call).run(call, {{1, items.size, found.count}, kWholeTeam, cost}, FollowArcs<T>{problem});
}

template <class T>
void Model<T>::score(const Call& call, const Derivations& given, const DerivationScores& out) const {
  const auto step_scores = scratch_lines<double>(call, given.paths.shape());
  kernels<T>(call).run(call, {step_scores.shape()}, PathSteps<T>{scores, given.paths, {}, step_scores});
  kernels<T>(call).run(call, {out.scores.shape(), steps.size, static_cast<double>(steps.size)},
                       PathTotals<T>{scores, step_scores, out});
}

template <class T>
void Model<T>::count(const Call& call, const Derivations& given, const AnyMatrices& weights,
                     const Gradients<T>& counts) const {
  by_state(call, counts, [&](const Gradients<T>& own) {
    for (const Matrices<T>& each : {own.emissions, transition_rows(scores, own.transitions), own.initial, own.final})
      call.fill(each, 0);
    count_paths<T>(call, scores, given.paths, weights.as<const T>(), own);
  });
}

}  // namespace chains

SPARRING_DEFINE_DERIVATIONS(Chain);

void top_paths(const Context& context, const Chain& chain, const View& scores, const View& paths) {
  with_model(chain, ValueKind::best, [&]<class T>(chains::Model<T>& model) {
    const Matrices<int64_t> found = model.derivations(paths, {"k"}, Use::write).paths;
    const auto totals = model.floats("scores", scores, {model.items, {"k", found.rows}}, Use::write).template as<T>();
    const int64_t states = model.states.size;
    const double most = std::pow(static_cast<double>(states), static_cast<double>(found.columns));
    const int64_t k = most < static_cast<double>(found.rows) ? at_least(std::llround(most), 1) : found.rows;
    if (k > INT32_MAX / at_least<int64_t>(2 * states, 1))
      reject("k", "one whose product with the states is under 2^30", std::to_string(k));
    if (totals.count() == 0) return;
    run_on(context, "top_paths", model, [&](const Call& call) {
      const auto choices =
          chains::scratch_lines<int32_t>(call, {found.batch, found.columns, at_least<int64_t>(states, 1) * k});
      const chains::TopPaths<T> functor{model.scores, static_cast<int>(k), totals, found, choices};
      const double cost = 4.0 * static_cast<double>(choices.rows * choices.columns) * model.scores.depth();
      call.note("merges of lists");
      call.fill(found, -1);
      chains::kernels<T>(call).run(
          call, {{1, 1, totals.rows}, model.scores.depth(), cost, states, functor.bytes(), functor.team_bytes()},
          functor);
    });
  });
}

}  // namespace sparring
