#include "core/chain/schedule.h"

#include <algorithm>

namespace sparring::chains {

template <class T>
Schedule<T>::Schedule(const Call& call, const Scores<T>& scores, ValueKind kind, Course course)
    : call_(call), scores_(scores), kind_(kind), course_(course), middle_(ceil_div(scores.steps(), 2)) {
  int64_t steps_in_a_row = course == Course::forward || scores.is_packed ? scores.steps() : middle_;
  if (scores.is_packed && call.device.kind == Device::Kind::cpu) {
    steps_in_a_row = 0;
    for (int64_t sequence = 0; sequence < scores.sequences(); ++sequence)
      steps_in_a_row = std::max(steps_in_a_row, scores.span(sequence).size());
  }
  if (scores.emissions.count() > 0 && !scores.is_graph())
    pieces_ = kernels<T>(call).pieces(call, scores, kind, steps_in_a_row);
  constexpr int64_t kMostFolded = 128;
  if (scores.is_needed != nullptr) pieces_ = at_most(pieces_, kMostFolded);
  if (!is_parallel_in_time()) middle_ = steps_in_a_row;
}

template <class T>
Cells<T> Schedule<T>::use_saved(const SavedRows& rows, Use use) {
  if (!rows) return {};
  const Matrices<T> all = rows.as(kDTypeOf<T>).template as<T>();
  const auto cells_at = [&](int64_t first, int64_t lines) {
    const Shape shape{all.rows, lines, scores_.states()};
    return Cells<T>({{shape, all.rows == 1 ? 0 : all.row_stride, shape.columns, 1}, all.data + first},
                    lines * shape.columns);
  };
  const Cells<T> messages = cells_at(0, saved_shape().rows);
  if (scores_.is_packed) return messages;
  if (is_parallel_in_time()) room_for_starts_ = cells_at(2 * messages.part_stride, 4 * pieces_);
  // A CPU's pieces follow its threads, which may change between the passes.
  const bool is_cpu = call_.device.kind == Device::Kind::cpu;
  T& pieces = all(0, 0, all.columns - 1);
  if (is_cpu && use == Use::write) pieces = static_cast<T>(pieces_);
  if (use == Use::read) {
    if (!is_cpu || pieces == static_cast<T>(pieces_)) starts_ = room_for_starts_;
    room_for_starts_ = {};
  }
  return messages;
}

template <class T>
Walks<T> Schedule<T>::inward_walks() const {
  const int64_t steps = scores_.steps();
  if (scores_.is_packed) return {scores_, kind_, pieces_, 1, {{{0, steps}}, {{0, steps}, true}}};
  return {scores_,
          kind_,
          pieces_,
          middle_ < steps ? 2 : 1,
          {{{0, middle_}, false, {0, pieces_}}, {{middle_, steps}, course_ == Course::both_ways, {0, pieces_}}}};
}

template <class T>
void Schedule<T>::run(Walks<T> walks) const {
  if (scores_.emissions.count() == 0) return;
  walks.recomputed = call_.tally(walks.all_steps() * scores_.states());
  kernels<T>(call_).walk(call_, walks);
}

template <class T>
Held<PieceTree> Schedule<T>::grow_tree(int64_t leaves, int height) const {
  const int64_t states = scores_.states(), count = PieceTree{{}, nullptr, leaves, height}.node(height + 1, 0);
  const Shape all{count, states, states};
  const auto memory = call_.scratch<double>({1, count, parts_of(kind_) * states * states + 1});
  const PieceTree tree{{{Layout::row_major(all), memory.data + count}, all.count()}, memory.data, leaves, height};
  call_.note("scan over pieces", {leaves / scores_.lines()});
  Walks<T> walks = inward_walks();
  walks.stretches[1].reversed = false, walks.finds_matrices = true;
  walks.ends = tree.nodes, walks.offsets = tree.offsets;
  run(walks);
  for (int level = 0; level < height; ++level) {
    const Shape shape{leaves >> (level + 1), states, states};
    // Only where there are few entries does it pay to share one's terms among lanes.
    constexpr int64_t kFewTerms = 1 << 19;
    kernels<T>(call_).run(call_, {shape, shape.count() * states <= kFewTerms ? states : 1, 32.0 * scores_.states()},
                          PairProducts{kind_, tree, level});
  }
  return {tree, memory.memory};
}

template <class T>
void Schedule<T>::fold(const Results& results) {
  if constexpr (std::is_same_v<T, double>) {
    const auto tree = grow_tree(scores_.sequences() * 2 * pieces_, 0);
    const auto vectors = scratch_cells<double>(call_, kind_, {scores_.sequences(), 2, scores_.states()});
    const Matrices<double> offsets(Layout::row_major({1, vectors.batch, 2 * pieces_}), tree.offsets);
    kernels<T>(call_).run(call_, {.items = {1, 1, vectors.batch}, .span = vectors.columns, .teams = vectors.columns},
                          FoldPieces{{scores_, kind_, vectors, {}, offsets, results, {}, {}}, tree.nodes, vectors});
  }
}

template <class T>
Held<Cells<double>> Schedule<T>::scan(bool finds_starts) {
  const ChainRunners<T>& run_functor = kernels<T>(call_).run;
  const int64_t sequences = scores_.sequences(), states = scores_.states();
  const double cost = 32.0 * static_cast<double>(states);
  const auto tree = grow_tree(sequences * 2 * pieces_, std::countr_zero<uint64_t>(pieces_));
  offsets_ = {{Layout::row_major({1, sequences, 2}), tree.offsets + tree.node(tree.height, 0)}, tree.memory};

  auto vectors = scratch_cells<double>(call_, kind_, {sequences, 4 * pieces_, states});
  run_functor(call_, {{sequences, 2, states}}, SeedVectors<T>{scores_, kind_, vectors});
  for (int level = tree.height; level >= (finds_starts ? 0 : tree.height); --level)
    run_functor(call_, {{tree.leaves >> (level + 1), 2, states}, states, cost},
                SpreadVectors{kind_, tree, level, vectors});
  if (finds_starts) {
    starts_ = room_for_starts_ ? Held(room_for_starts_) : scratch_cells<T>(call_, kind_, vectors.shape());
    run_functor(call_, {{1, sequences, vectors.rows}, states, cost}, NarrowVectors<T>{kind_, vectors, starts_});
  }
  return vectors;
}

template <class T>
void Schedule<T>::walk_packed(const Cells<T>& saved, Totals<T> totals) {
  const ChainRunners<T>& run_functor = kernels<T>(call_).run;
  const int64_t sequences = scores_.sequences(), states = scores_.states();
  const auto ends = scratch_cells<double>(call_, kind_, {sequences, 1, states});
  const auto offsets = call_.scratch<double>({1, sequences, 1});
  Walks<T> walks = inward_walks();
  auto& [forward, reversed] = walks.stretches;
  walks.ends = ends, walks.offsets = offsets.data;
  forward.kept = saved;
  if (totals.saved) walks.stretch_count = 2, reversed.kept = saved.from_row(scores_.steps());
  if (is_parallel_in_time()) {
    // A second walk is seldom needed, so it makes few launches.
    const auto tree =
        grow_tree(2 * pieces_, scores_.is_needed != nullptr ? 0 : std::countr_zero<uint64_t>(pieces_) - 1);
    const int64_t directions = saved ? walks.stretch_count : 0;
    const auto starts = scratch_cells<double>(call_, kind_, {1, directions * tree.leaves, states});
    const double cost = 32.0 * static_cast<double>(states * states);
    run_functor(call_,
                {{1, 1 + directions, tree.leaves},
                 at_most<int64_t>(states, 8),
                 cost,
                 states,
                 2 * states * parts_of(kind_) * int64_t{sizeof(double)}},
                ReachLeaves<T>{scores_, kind_, tree, ends, offsets.data, starts});
    starts_ = scratch_cells<T>(call_, kind_, starts.shape());
    run_functor(call_, {{1, 1, starts.rows}, states}, NarrowVectors<T>{kind_, starts, starts_});
    forward.starts = starts_, reversed.starts = starts_.from_row(tree.leaves);
  }
  run(walks);
  totals.forward = ends, totals.offsets = offsets;
  run_functor(call_, {{1, 1, sequences}, states, 32.0 * scores_.states()}, totals);
}

template <class T>
void Schedule<T>::walk_inward(const Cells<T>& saved, const Results& results, const Matrices<uint8_t>& has_path) {
  Totals<T> totals{scores_, kind_, {}, {}, {}, results, has_path, {}};
  if (course_ == Course::both_ways && scores_.emissions.count() > 0) totals.saved = saved;
  if (scores_.is_packed) return walk_packed(saved, totals);
  if (is_parallel_in_time() && scores_.is_needed != nullptr) return fold(results);
  Walks<T> walks = inward_walks();
  for (Stretch<T>& stretch : walks.stretches)
    stretch.kept = saved.from_row(stretch.steps.begin), stretch.kept_rows = stretch.steps;

  Held<Cells<double>> vectors;
  if (is_parallel_in_time()) {
    vectors = scan(static_cast<bool>(saved));
    totals.forward = vectors.from_row(pieces_), totals.reversed = vectors.from_row(3 * pieces_ - 1);
    totals.offsets = offsets_;
    walks.stretches[0].starts = starts_;
    walks.stretches[1].starts = starts_.from_row(walks.stretches[1].reversed ? 3 * pieces_ : pieces_);
    if (saved) run(walks);
  } else {
    vectors = scratch_cells<double>(call_, kind_, {scores_.sequences(), 2, scores_.states()});
    offsets_ = call_.scratch<double>({1, scores_.sequences(), 2});
    totals.forward = vectors, totals.offsets = offsets_, totals.offsets.columns = walks.stretch_count;
    walks.offsets = offsets_.data;
    if (walks.stretch_count == 2) totals.reversed = vectors.from_row(1);
    walks.ends = {{Layout::row_major({2 * vectors.batch, 1, vectors.columns}), vectors.data}, vectors.part_stride};
    run(walks);
  }
  kernels<T>(call_).run(call_, {{1, 1, scores_.sequences()}, scores_.states(), 32.0 * scores_.states()}, totals);
}

template <class T>
int64_t Schedule<T>::windows_for(int64_t fewest) const {
  // A GPU pays for each window's launches, and in pieces for a whole piece's walk. A CPU gains from windows that stay
  // in its cache.
  constexpr int64_t kSmallBytes = 3 << 19, kSmallInPieces = 12 << 20, kCachedBytes = 256 << 10, kFewestSteps = 64;
  const int64_t bytes = scores_.emissions.count() * int64_t{sizeof(T)};
  if (scores_.is_packed) return bytes > kSmallInPieces ? at_most(fewest, scores_.steps()) : 1;
  if (is_parallel_in_time()) return bytes > kSmallInPieces && pieces_ >= 4 ? 4 : 2;
  int64_t windows = bytes > kSmallBytes ? fewest : 1;
  if (call_.device.kind == Device::Kind::cpu) {
    const int64_t repacking = at_least<int64_t>(8 * scores_.depth() / scores_.sequences(), kFewestSteps);
    windows = std::max(fewest, std::min(bytes / kCachedBytes, middle_ / repacking));
  }
  return std::clamp<int64_t>(windows, 1, at_least<int64_t>(scores_.steps() - middle_, 1));
}

template <class T>
Walks<T> Schedule<T>::outward_walks(const Cells<const T>& saved) {
  if (is_parallel_in_time() && !starts_) scan(true);
  Walks<T> walks = inward_walks();
  auto& [left, right] = walks.stretches;
  left.reversed = true, right.reversed = false;
  if (is_parallel_in_time()) {
    left.starts = starts_.from_row(2 * pieces_), right.starts = starts_.from_row(pieces_);
  } else {
    // The reversed message at the middle was not saved, so its walk takes the step after the middle again.
    if (walks.stretch_count == 2) left.starts = saved.only_row(middle_), left.lead = 1;
    right.starts = saved.only_row(middle_ - 1);
  }
  return walks;
}

template <class T>
void Schedule<T>::walk_outward(const Cells<const T>& saved, int64_t windows,
                               const std::function<void(const Window<T>&)>& use) {
  for (int64_t index = 0; scores_.is_packed && index < windows; ++index) {
    const Interval steps = piece_of({0, scores_.steps()}, index, windows);
    use({steps, {0, 0}, saved, saved.from_row(scores_.steps() + steps.begin - 1)});
  }
  if (scores_.is_packed) return;
  Walks<T> walks = outward_walks(saved);
  auto& [left, right] = walks.stretches;
  if (!is_parallel_in_time()) walks.pieces = windows;

  const auto fresh =
      scratch_cells<T>(call_, kind_, {scores_.sequences(), 2 * ceil_div(middle_, windows) + 2, scores_.states()});
  const int64_t pieces_per_window = walks.pieces / windows;
  for (int64_t index = 0; index < windows; ++index) {
    right.chosen = {index * pieces_per_window, (index + 1) * pieces_per_window};
    left.chosen = {walks.pieces - right.chosen.end, walks.pieces - right.chosen.begin};
    const Window<T> window{piece_of(left.steps, windows - 1 - index, windows), piece_of(right.steps, index, windows),
                           saved, fresh};
    left.kept = fresh, left.kept_rows = {window.left.begin - 1, window.left.end};
    right.kept = fresh.from_row(left.kept_rows.size()), right.kept_rows = {window.right.begin - 1, window.right.end};
    run(walks);
    use(window);
    if (is_parallel_in_time()) continue;
    left.starts = fresh.only_row(0), left.lead = 0;
    right.starts = right.kept.only_row(window.right.size());
  }
}

template class Schedule<float>;
template class Schedule<double>;

}  // namespace sparring::chains
