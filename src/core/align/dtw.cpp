// DTW from series: checks, the copies that the kernels read, and the choice of a schedule.
#include "core/align/decisions.h"
#include "core/align/series_functors.h"

namespace sparring {
namespace align {
namespace {

class SeriesModel : public Items {
 public:
  explicit SeriesModel(const SeriesPairs& given)
      : Items("x", given.x, {{"groups"}, {"series"}, {"steps"}, {"features"}}, kFloats),
        given_{first, arguments.array("y", given.y, {items, {"series"}, {"steps"}, {"features", first.columns}},
                                      {first.dtype})},
        shape_{first.batch, first.layers, given_[1].layers},
        is_cosine_(given.metric == Metric::cosine) {
    check_sides("x", given_[0]), check_sides("y", given_[1]);
    if (given.metric < Metric::sqeuclidean || given.metric > Metric::cosine)
      reject("metric", "a member of Metric", "another");
    if (given.band && *given.band < 0) reject("band", "0 or more", std::to_string(*given.band));
    if (given.band && given.subsequence) reject("band", "none with subsequence", std::to_string(*given.band));
    items = {"pairs", shape_.count()};
    read_side(0, "x_lengths", given.x_lengths), read_side(1, "y_lengths", given.y_lengths);
    Pairs& pairs = walk_.pairs;
    pairs.metric = is_cosine_ ? Metric::sqeuclidean : given.metric, pairs.factor = is_cosine_ ? 0.5 : 1;
    if (pairs.metric == Metric::euclidean && first.columns == 1) pairs.metric = Metric::manhattan;
    const int64_t rows = given_[0].rows, columns = given_[1].rows;
    pairs.most_skew = !given.x_lengths && !given.y_lengths
                          ? std::abs(rows - columns)
                          : std::clamp<int64_t>(given.most_skew.value_or(kLongestSide), 0, at_least(rows, columns));
    Lattice& lattice = walk_.lattice = {Recurrence::grid, {items.size, rows + (given.subsequence ? 1 : 0), columns}};
    lattice.band = static_cast<int>(at_most(given.band.value_or(kLongestSide), kLongestSide));
    lattice.widest = pairs.most_skew + 2 * int64_t{lattice.band} + 1;
    lattice.has_open_ends = given.subsequence, lattice.is_small = lattice.could_be_small();
    walk_.scale = -scale_for("gamma", given.gamma), walk_.kind = given.gamma > 0 ? ValueKind::sum : ValueKind::best;
    walk_.precision = compute_dtype(first.dtype);
  }

  [[nodiscard]] int64_t saved_bytes() const { return decisions_for(walk_).item_bytes; }
  [[nodiscard]] AnyMatrices per_pair(const char* argument, const std::optional<View>& view, DType dtype,
                                     Use use) const {
    return arguments.array(argument, view,
                           {{"groups", shape_.batch}, {"x's series", shape_.rows}, {"y's series", shape_.columns}},
                           {dtype}, use);
  }

  template <class T>
  void forward(const Context& context, const View& out, const std::optional<View>& saved,
               const std::optional<View>& paths) {
    const AnyMatrices totals(Layout::row_major({1, 1, items.size}), per_pair("out", out, kDTypeOf<T>, Use::write).data,
                             kDTypeOf<T>);
    check_row_major("out", out);
    const SavedRows rows = saved_rows(saved, saved_bytes(), Use::write);
    if (paths && walk_.kind != ValueKind::best) reject("gamma", "0 with return_path", describe(-1 / walk_.scale));
    const Axis places{"N + M - 1", at_least<int64_t>(given_[0].rows + given_[1].rows - 1, 0)};
    const AnyMatrices cells =
        paths ? derivation_array("paths", *paths, {items, places, {"row and column", 2}}, DType::int64, Use::write)
              : Stacks();
    if (items.size == 0) return;
    const Call call(context, arguments.device, "dtw");
    describe_to(call);
    const auto x = copy_points<T>(call, 0, 0), y = copy_points<T>(call, 1, 0);
    if (!rows && !paths && walk_.kind == ValueKind::best && warp(call, totals)) return;
    call.fill(cells, -1);
    walk_in_batches(call, totals, rows, cells);
  }

  template <class T>
  void backward(const Context& context, const View& saved, const View& grad_out,
                const std::array<std::optional<View>, 2>& views) {
    walk_.decisions = decisions_in(saved_rows(saved, saved_bytes(), Use::read), walk_);
    const AnyMatrices grad = per_pair("grad_out", grad_out, kDTypeOf<T>, Use::read);
    const AnyMatrices out[] = {like_side(0, "grad_x", views[0]), like_side(1, "grad_y", views[1])};
    const Call call(context, arguments.device, "dtw_backward");
    describe_to(call);
    if (given_[0].count() == 0 || given_[1].count() == 0 || items.size == 0)
      return call.fill(out[0], 0), call.fill(out[1], 0);
    const int width = first.columns < 4 ? 1 : 8;
    const auto x = copy_points<T>(call, 0, width), y = copy_points<T>(call, 1, width),
               lengths = find_lengths(call, walk_);
    const auto spans = call.scratch<int64_t>({1, items.size, given_[0].rows + given_[1].rows});
    call.fill(spans, 0);
    const Reaches reaches{{AnyMatrices(spans).as<Span>(),
                           AnyMatrices(spans.block(0, 0, given_[0].rows, items.size, given_[1].rows)).as<Span>()}};
    const auto flows = align_steps<T>(call, reaches);
    for (const int side : {0, 1}) {
      if (!out[side]) continue;
      const Matrices<const T> oriented = side == 0 ? Matrices<T>(flows) : flows.transposed();
      width == 1 ? differentiate<T, 1>(call, side, grad, reaches, oriented, out[side])
                 : differentiate<T, 8>(call, side, grad, reaches, oriented, out[side]);
    }
  }

 private:
  void read_side(int side, const char* argument, const std::optional<View>& view) {
    Series& own = walk_.pairs.sides[side];
    own.steps = static_cast<int>(given_[side].rows);
    own.numbers = {shape_, given_[side].layers, side == 0 ? 1 : 0, side == 0 ? 0 : 1};
    own.lengths = per_pair(argument, view, DType::int64, Use::read).as<const int64_t>();
    const Matrices<const int64_t>& lengths = own.lengths;
    const int64_t rows = lengths.row_stride == 0 ? 1 : shape_.rows,
                  columns = lengths.column_stride == 0 ? 1 : shape_.columns;
    for (int64_t n = 0; lengths && items.size > 0 && can_read_values() && n < shape_.batch * rows * columns; ++n)
      check_length(argument, lengths(n / columns / rows, n / columns % rows, n % columns), own.steps);
  }

  // [series, step, feature]
  [[nodiscard]] AnyMatrices like_side(int side, const char* argument, const std::optional<View>& view) const {
    const Stacks& like = given_[side];
    const Stacks own = arguments.array(
        argument, view,
        {{"groups", like.batch}, {"series", like.layers}, {"steps", like.rows}, {"features", like.columns}},
        {like.dtype}, Use::write);
    if (view) check_row_major(argument, *view);
    return {Layout::row_major({like.batch * like.layers, like.rows, like.columns}), own.data, own.dtype};
  }

  void describe_to(const Call& call) const {
    call.describe_problem("series", first.dtype, {items.size, given_[0].rows, given_[1].rows, first.columns});
  }

  // For a walk if `run` is 0, and otherwise with the features last, in runs of that many.
  template <class T>
  [[nodiscard]] std::shared_ptr<void> copy_points(const Call& call, int side, int run) {
    const Stacks& source = given_[side];
    const int64_t count = source.batch * source.layers, features = source.columns + (is_cosine_ ? 2 : 0);
    // Features that lay a power of two apart would push each other out of a cache.
    const int64_t pitch = round_up(source.rows, 4) | (features > 1 && source.rows > 128 ? 32 : 0);
    const Layout layout = run > 0 ? Layout::row_major({count, source.rows, round_up(features, run)})
                                  : Layout::row_major({count, features, pitch}).transposed();
    const int64_t before = Series::kMargin + round_up(count, 4);
    const auto memory = call.scratch<T>({1, 1, before + layout.count() + Series::kMargin});
    const Matrices<T> points(layout, memory.data + before);
    auto* const clean = reinterpret_cast<int32_t*>(memory.data);
    call.fill(
        {{{1, 2, Series::kMargin}, 0, Series::kMargin + layout.count(), 1}, points.data - Series::kMargin, kDTypeOf<T>},
        0);
    call.fill(Matrices<int32_t>(Layout::row_major({1, 1, count}), clean), 0);
    kernels(call).run(call, {{source.batch, source.layers, layout.rows}, 1, 8.0 * static_cast<double>(features)},
                      CopyPoints<T>{source, points, clean, is_cosine_ ? static_cast<int>(source.columns) + side : -1,
                                    side == 0 ? kInfinity<T> : -kInfinity<T>});
    kernels(call).run(
        call, {{1, 1, count}, source.rows},
        CountCleanSteps<T>{
            {{{count, source.rows, features}, layout.batch_stride, layout.row_stride, layout.column_stride},
             points.data},
            clean});
    Series& own = walk_.pairs.sides[side];
    own.points = run > 0 ? points : points.transposed(), own.clean = clean;
    return memory.memory;
  }

  // Returns whether the back end has a schedule for these pairs.
  [[nodiscard]] bool warp(const Call& call, const AnyMatrices& totals) const {
    Warping problem{walk_.pairs, walk_.lattice.band, walk_.lattice.has_open_ends};
    auto& [rows, columns] = problem.pairs.sides;
    if (problem.has_open_ends || rows.steps < columns.steps) std::swap(rows, columns);
    const int64_t wanted = rows.steps > 0 && columns.steps > 0 ? kernels(call).warping_items(call, problem) : 0;
    if (wanted == 0) return false;
    const int64_t shortest =
        at_least<int64_t>(ceil_div<int64_t>(rows.steps, ceil_div(wanted, items.size)), 2 * int64_t{columns.steps});
    problem.piece_rows = static_cast<int>(
        round_up(problem.has_open_ends ? at_most<int64_t>(shortest, rows.steps) : rows.steps, Warping::kPieceMultiple));
    const int64_t pieces = ceil_div(rows.steps, problem.piece_rows);
    const auto best = pieces > 1 ? call.scratch(totals.dtype, {1, items.size, pieces}) : Held(totals.transposed());
    const auto edges =
        pieces > 1 ? call.scratch(totals.dtype, {items.size, pieces, columns.steps}, 4) : Held<AnyMatrices>();
    problem.best = best, problem.edges = edges;
    call.note("pairs side by side", {pieces});
    kernels(call).warp(call, problem);
    problem.follows = true;
    if (pieces > 1) kernels(call).warp(call, problem);
    kernels(call).run(call, {totals.shape(), pieces}, FinishPairs{problem.pairs, best, totals});
    return true;
  }

  [[nodiscard]] static std::shared_ptr<void> find_lengths(const Call& call, Wavefront& walk) {
    const auto lengths = call.scratch<int64_t>({1, walk.lattice.shape.batch, 2});
    kernels(call).run(call, {{1, 1, lengths.rows}}, PairLengths{walk.pairs, walk.lattice.has_open_ends, lengths});
    walk.lattice.lengths = lengths;
    return lengths.memory;
  }

  // So that the scratch of very many pairs stays small.
  void walk_in_batches(const Call& call, const AnyMatrices& totals, const SavedRows& rows,
                       const AnyMatrices& paths) const {
    constexpr int64_t kScratchBytes = 12 << 20, kRelayBytes = 48 * kChunk, kEnoughStrips = 2048;
    const Lattice& all = walk_.lattice;
    const int64_t each = 24 + (all.is_small || all.strips() == 1 ? 0 : all.chunks() * kRelayBytes);
    const int64_t most = rows || paths ? items.size : at_least(kScratchBytes / each, kEnoughStrips / all.strips() + 1);
    Wavefront walk = walk_;
    for (int64_t& first_item = walk.pairs.first; first_item < items.size; first_item += most) {
      const int64_t count = walk.lattice.shape.batch = at_most(most, items.size - first_item);
      const auto lengths = find_lengths(call, walk);
      const auto decisions = rows || !paths ? Held(decisions_in(rows, walk)) : scratch_decisions(call, walk);
      walk.decisions = decisions, walk.results.total = totals.block(0, 0, first_item, 1, count);
      walk_exactly(call, walk);
      if (paths)
        kernels(call).run(call, {{1, 1, count}, paths.rows / 8, 16.0 * static_cast<double>(paths.rows)},
                          TracePaths{walk.lattice, decisions, paths.as<int64_t>(), {}});
    }
  }

  // Writes the reaches. Returns the flow through each cell of the band, unless the path is the best one.
  template <class T>
  [[nodiscard]] Held<Matrices<T>> align_steps(const Call& call, const Reaches& reaches) const {
    const Lattice& lattice = walk_.lattice;
    const Shape shape = lattice.shape;
    if (walk_.kind == ValueKind::best) {
      kernels(call).run(call, {{1, 1, shape.batch}, 1, 16.0 * static_cast<double>(shape.rows + shape.columns)},
                        TracePaths{lattice, walk_.decisions, {}, reaches});
      return {};
    }
    const int64_t pitch = at_most(lattice.widest, shape.columns);
    const auto memory = call.scratch<T>({1, shape.batch, (shape.rows - 1) * pitch + shape.columns});
    const Matrices<T> flows({shape, memory.row_stride, pitch, 1}, memory.data);
    send_flow(call, {walk_, {}, {flows}});
    for (const int side : {0, 1}) {
      const int64_t span = at_most(lattice.widest, given_[1 - side].rows);
      kernels(call).run(call, {{1, shape.batch, given_[side].rows}, span, 16 + 2.0 * static_cast<double>(span)},
                        FindReaches<T>{lattice, flows, reaches, side});
    }
    return {flows, memory.memory};
  }

  template <class T, int Width>
  void differentiate(const Call& call, int side, const AnyMatrices& grad, const Reaches& reaches,
                     const Matrices<const T>& flows, const AnyMatrices& out) const {
    const Pairs& pairs = walk_.pairs;
    const Series& own = pairs.sides[side];
    const auto result = call.scratch<T>(own.points.shape());
    const int64_t partners = given_[1 - side].layers;
    kernels(call).run(
        call,
        {{result.batch, result.rows, result.columns / Width}, 6 * partners, 256.0 * static_cast<double>(partners)},
        PointGradient<T, Width>{own, pairs.sides[1 - side], side == 0, pairs.metric, pairs.factor, walk_.decisions,
                                grad, reaches.of_side[side], flows, result});
    if (is_cosine_)
      kernels(call).run(
          call, {{shape_.batch, given_[side].layers, result.rows}, 1, 8.0 * static_cast<double>(result.columns)},
          UndoCosine<T>{given_[side], own.points.as<const T>(), result});
    call.backend.copy(call, Matrices<T>({out.shape(), result.batch_stride, result.row_stride, 1}, result.data), out);
  }

  Stacks given_[2];
  Shape shape_;
  bool is_cosine_;
  Wavefront walk_{};
};

}  // namespace
}  // namespace align

int64_t dtw_saved_size(const SeriesPairs& pairs) { return align::SeriesModel(pairs).saved_bytes(); }

void dtw(const Context& context, const SeriesPairs& pairs, const View& out, const std::optional<View>& saved,
         const std::optional<View>& paths) {
  with_compute_type(pairs.x.dtype,
                    [&]<class T>(T) { align::SeriesModel(pairs).forward<T>(context, out, saved, paths); });
}

void dtw_backward(const Context& context, const SeriesPairs& pairs, const View& saved, const View& grad_out,
                  const std::optional<View>& grad_x, const std::optional<View>& grad_y) {
  with_compute_type(pairs.x.dtype, [&]<class T>(T) {
    align::SeriesModel(pairs).backward<T>(context, saved, grad_out, {grad_x, grad_y});
  });
}

}  // namespace sparring
