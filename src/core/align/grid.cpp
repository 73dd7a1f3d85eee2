// The model of grids and local alignments, for core/structure/driver.h.
#include "sparring/align.h"

#include "core/align/decisions.h"
#include "core/align/grid_functors.h"
#include "core/structure/driver.h"

namespace sparring {
namespace align {

class GridModel : public Items {
 public:
  using Planes = std::array<AnyMatrices, kMostPlanes>;
  struct Derivations {
    Stacks paths;
    int64_t count = paths.layers;
  };

  GridModel(const AlignmentGrid& grid, ValueKind kind)
      : GridModel(Recurrence::grid, grid.holds_costs ? "cost" : "scores", grid.scores, grid.lengths, kind,
                  grid.holds_costs ? "gamma" : "temperature", kind == ValueKind::best ? 0 : grid.temperature) {
    const Planes moves =
        planes(AlignmentGrid::Parts{{}, grid.down.scores, grid.right.scores, grid.diagonal.scores}, Use::read);
    walk_.planes[1] = {moves[1], grid.down.score}, walk_.planes[2] = {moves[2], grid.right.score};
    walk_.planes[3] = {moves[3], grid.diagonal.score};
    if (grid.band && *grid.band < 0) reject("band", "0 or more", std::to_string(*grid.band));
    walk_.lattice.band = static_cast<int>(at_most(grid.band.value_or(kLongestSide), kLongestSide));
    walk_.lattice.is_small = walk_.lattice.could_be_small();
    if (grid.holds_costs) walk_.scale = -walk_.scale;
  }

  GridModel(const LocalAlignment& local, ValueKind kind)
      : GridModel(Recurrence::local, "similarity", local.similarity, local.lengths, kind, "temperature",
                  local.temperature) {
    for (int plane = 1;
         const auto& [name, gap] : {std::pair("gap_open", local.gap_open), {"gap_extend", local.gap_extend}}) {
      if (!gap.scores && gap.score > 0)
        reject(name, "a score of 0 or less",
               describe(gap.score) + ". If that is a penalty, pass " + describe(-gap.score));
      walk_.planes[plane++] = {per_item(name, gap.scores, Use::read), gap.score};
    }
  }

  [[nodiscard]] int64_t saved_bytes() const { return decisions_for(walk_).item_bytes; }
  template <class Parts>
  void set_direction(const Parts& direction) {
    for (int plane = kMostPlanes; const AnyMatrices& cells : planes(direction, Use::read))
      walk_.planes[plane++].cells = cells;
  }
  template <class Parts>
  [[nodiscard]] Planes gradients(const Parts& views) const {
    return planes(views, Use::write);
  }
  [[nodiscard]] Derivations derivations(const View& view, Axis count, Use use) const {
    return {derivation_array("derivation", view, {items, count, rows(), columns()}, DType::boolean, use)};
  }
  [[nodiscard]] std::nullptr_t open(const Call& call) const {
    call.describe_problem(is_local() ? "local" : "grid", first.dtype, {first.batch, first.rows, first.columns});
    return {};
  }

  void find_totals(const Call& call, const Results& results, const SavedRows& saved) {
    if (!saved && is_better_transposed()) transpose(call);
    walk_.results = results, walk_.decisions = decisions_in(saved, walk_);
    walk_exactly(call, walk_);
  }

  void differentiate(const Call& call, const Results& results, const SavedRows& saved, const AnyMatrices& grad,
                     Planes out) {
    if (!saved && is_better_transposed()) {
      transpose(call);
      out = {out[0].transposed(), out[2].transposed(), out[1].transposed(), out[3].transposed()};
    }
    const bool has_gradients = out[0] || out[1] || out[2] || out[3];
    const auto decisions = saved || !has_gradients ? Held(decisions_in(saved, walk_)) : scratch_decisions(call, walk_);
    walk_.results = results, walk_.decisions = decisions;
    if (!saved) walk_exactly(call, walk_);
    if (has_gradients && first.batch > 0) send_back(call, {walk_, grad, {out[0], out[1], out[2], out[3]}});
  }

  void follow(const Call& call, const Results& results, const Matrices<const int64_t>& seeds,
              const Derivations& found) {
    if (!seeds) return differentiate(call, results, {}, {}, {found.paths});
    if (walk_.kind == ValueKind::best) reject("temperature", "more than 0", "0");
    if (found.paths.count() == 0) return;
    const Held<Decisions> decisions = scratch_decisions(call, walk_);
    walk_.decisions = decisions;
    walk_exactly(call, walk_);
    clear_derivations(call, found.paths);
    kernels(call).run(call, {{1, first.batch, found.count}, 1, 32.0 * static_cast<double>(first.rows + first.columns)},
                      DrawPaths{walk_.lattice, decisions, seeds, found.paths});
  }

  void score(const Call& call, const Derivations& given, const DerivationScores& out) const {
    ScorePaths functor{walk_.lattice, {}, given.paths, out};
    std::copy_n(walk_.planes, kMostPlanes, functor.planes);
    kernels(call).run(
        call, {{1, first.batch, given.count}, first.columns, static_cast<double>(first.rows * first.columns)}, functor);
  }

  void count(const Call& call, const Derivations& given, const AnyMatrices& weights, const Planes& out) const {
    kernels(call).run(call, {first.shape()},
                      CountCells{walk_.lattice, given.paths, weights, {out[0], out[1], out[2], out[3]}});
  }

 private:
  GridModel(Recurrence recurrence, const char* name, const View& scores, const std::optional<View>& lengths,
            ValueKind kind, const char* temperature_name, double temperature)
      : Items(name, scores, {{"items"}, {"rows"}, {"columns"}}, kFloats) {
    check_sides(name, first);
    walk_.scale = scale_for(temperature_name, temperature);
    if (temperature == 0 && parts_of(kind) == 3) reject(temperature_name, "more than 0", "0");
    const auto sizes =
        arguments.array("lengths", lengths, {items, {"rows and columns", 2}}, {DType::int64}).as<const int64_t>();
    for (int64_t n = 0; sizes && can_read_values() && n < sizes.count(); ++n)
      check_length("lengths", sizes(0, n / 2, n % 2), n % 2 == 0 ? first.rows : first.columns);
    walk_.planes[0].cells = first;
    walk_.lattice = {recurrence, first.shape(), sizes};
    walk_.kind = temperature > 0 ? kind : ValueKind::best;
    walk_.precision = parts_of(kind) == 3 ? DType::float64 : compute_dtype(first.dtype);
  }

  [[nodiscard]] bool is_local() const { return walk_.lattice.recurrence == Recurrence::local; }
  [[nodiscard]] Axis rows() const { return {"rows", first.rows}; }
  [[nodiscard]] Axis columns() const { return {"columns", first.columns}; }

  // On a GPU, a strip costs as much as 150 columns. With many items, the wait is hidden and strided reads cost more.
  [[nodiscard]] bool is_better_transposed() const {
    constexpr int64_t kTall = 1024, kFewStrips = 256;
    const Shape shape = walk_.lattice.shape;
    return !can_read_values() && !is_local() && walk_.kind == ValueKind::best && !walk_.lattice.is_small &&
           shape.rows >= at_least(2 * shape.columns, kTall) &&
           shape.batch * ceil_div(shape.columns, kStrip) <= kFewStrips;
  }
  // Whether a GPU traces the best path's rows in less time than a flow takes to cross the columns.
  [[nodiscard]] bool has_long_runs() const {
    constexpr int64_t kColumnsInARow = 64;
    const Shape shape = walk_.lattice.shape;
    return !can_read_values() && !is_local() && walk_.kind == ValueKind::best && !walk_.lattice.is_small &&
           shape.columns >= kColumnsInARow * (shape.rows + 2);
  }
  void transpose(const Call& call) {
    Lattice& lattice = walk_.lattice;
    std::swap(lattice.shape.rows, lattice.shape.columns);
    if (lattice.lengths) lattice.lengths.data += lattice.lengths.column_stride, lattice.lengths.column_stride *= -1;
    for (Plane& plane : walk_.planes) plane.cells = plane.cells.transposed();
    std::swap(walk_.planes[1], walk_.planes[2]);
    walk_.is_transposed = true;
    if (AnyMatrices& scores = walk_.planes[0].cells; !scores.runs_along_rows())
      scores = by_rows_ = call.copy_of(scores, scores.dtype);
  }

  [[nodiscard]] Planes planes(const AlignmentGrid::Parts& views, Use use) const {
    const Axes axes{items, rows(), columns()};
    return {arguments.array("scores", views.scores, axes, {first.dtype}, use), floats("down", views.down, axes, use),
            floats("right", views.right, axes, use), floats("diagonal", views.diagonal, axes, use)};
  }
  [[nodiscard]] Planes planes(const LocalAlignment::Parts& views, Use use) const {
    return {arguments.array("similarity", views.similarity, {items, rows(), columns()}, {first.dtype}, use),
            per_item("gap_open", views.gap_open, use), per_item("gap_extend", views.gap_extend, use)};
  }

  // Writes all of the flow's results.
  void send_back(const Call& call, Flow flow) const {
    const Lattice& lattice = walk_.lattice;
    const bool traces_runs = has_long_runs() && !flow.has_moves();
    // A CPU passes over the chunks that the best path misses.
    const bool leaves_gaps = lattice.lengths || lattice.band < kLongestSide || traces_runs ||
                             (flow.kind == ValueKind::best && can_read_values());
    for (int plane = 0; plane < (is_local() ? 1 : kMostPlanes); ++plane) {
      const AnyMatrices& out = flow.out[plane];
      if (leaves_gaps || plane > 0) call.fill(out.runs_along_rows() ? out : out.transposed(), 0);
      if (out && lattice.lengths && is_float(out.dtype) && !can_read_values())
        kernels(call).run(call, {{1, 1, first.batch}, out.columns}, MarkBadItems{lattice, out});
    }
    if (traces_runs) {
      constexpr int64_t kWholeTeam = 1024;
      return kernels(call).run(call, {{1, 1, first.batch}, kWholeTeam},
                               TraceRuns{lattice, flow.decisions, flow.grad, flow.out[0]});
    }
    if (!(is_local() && flow.has_moves())) return send_flow(call, flow);

    const auto by_row = call.scratch(flow.precision, {first.batch, 2, lattice.lanes()});
    const SumGaps sum{lattice, by_row, {flow.out[1], flow.out[2]}};
    flow.out[1] = by_row, flow.out[2] = {};
    kernels(call).flow(call, flow);
    kernels(call).run(call, {{1, 2, first.batch}, first.rows, static_cast<double>(first.rows)}, sum);
  }

  Wavefront walk_{};
  Held<AnyMatrices> by_rows_;
};

}  // namespace align

template <class Structure, class Work>
  requires std::is_constructible_v<align::GridModel, Structure, ValueKind>
void with_model(const Structure& structure, ValueKind kind, const Work& work) {
  align::GridModel model(structure, kind);
  work(model);
}

SPARRING_DEFINE_TOTALS(AlignmentGrid);
SPARRING_DEFINE_ENTROPY(AlignmentGrid);
SPARRING_DEFINE_DERIVATIONS(AlignmentGrid);
SPARRING_DEFINE_TOTALS(LocalAlignment);

}  // namespace sparring
