// The small kernels of DTW from series: before a walk, and from its choices to paths and gradients.
#pragma once

#include "core/align/walks.h"

namespace sparring::align {

// In float64, where it cannot overflow.
SPARRING_INLINE double size_of_point(const AnyMatrices& given, int64_t group, int64_t step) {
  double squares = 0;
  for (int64_t feature = 0; feature < given.columns; ++feature)
    squares += read(given, group, step, feature) * read(given, group, step, feature);
  return std::sqrt(squares);
}

// Fills a side's points, whatever their layout, and their padding: [group, series, step].
template <class T>
struct CopyPoints {
  Stacks given;
  Matrices<T> points;  // [series, step, feature]
  int32_t* has_nan;    // starts as 0
  int zero_feature;    // where the cosine's zero vector has its 1, or -1 for another metric
  T infinity;          // stands for both. The two sides' differ, so that a cost is infinite and never NaN

  template <class Team>
  SPARRING_INLINE void operator()(const Team& /*team*/, int64_t group, int64_t own, int64_t step) const {
    const AnyMatrices source = given.layer(own);
    const int64_t series = group * given.layers + own, features = step < given.rows ? given.columns : 0;
    const double size = zero_feature >= 0 && step < given.rows ? size_of_point(source, group, step) : 1;
    bool is_bad = false;
    for (int64_t feature = 0; feature < points.columns; ++feature) {
      T x = feature < features ? source.load<T>(group, step, feature) : 0;
      if (zero_feature >= 0) x = size == 0 ? static_cast<T>(feature == zero_feature) : static_cast<T>(x / size);
      points(series, step, feature) = is_infinite(x) ? infinity : x, is_bad |= is_nan(x);
    }
    if (is_bad) has_nan[series] = 1;
  }
};

// Turns `has_nan` into `clean`: [0, 0, series].
template <class T>
struct CountCleanSteps {
  Matrices<const T> points;  // [series, step, feature]
  int32_t* clean;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t /*matrix*/, int64_t /*row*/, int64_t series) const {
    auto first = static_cast<int>(points.rows);
    for (int step = clean[series] != 0 ? team.rank : first; step < first; step += team.size) {
      for (int64_t feature = 0; feature < points.columns; ++feature)
        first = is_nan(points(series, step, feature)) ? step : first;
    }
    first = team.lowest(first);
    if (team.rank == 0) clean[series] = first;
  }
};

// A lattice's lengths: [0, 0, item].
struct PairLengths {
  Pairs pairs;
  bool has_open_ends;
  Matrices<int64_t> lengths;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& /*team*/, int64_t /*matrix*/, int64_t /*row*/, int64_t item) const {
    const Pair pair = pairs[item];
    lengths(0, item, 0) = pair.is_bad ? -1 : pair.lengths[0] + (has_open_ends && pair.lengths[0] > 0 ? 1 : 0);
    lengths(0, item, 1) = pair.lengths[1];
  }
};

// The best of a pair's pieces: [0, 0, pair]. `out` may be where a lone piece left it.
struct FinishPairs {
  Pairs pairs;
  AnyMatrices best, out;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t /*matrix*/, int64_t /*row*/, int64_t item) const {
    const Pair pair = pairs[item];
    double lowest = kInfinity<double>;
    for (int64_t piece = team.rank; piece < best.columns; piece += team.size)
      lowest = at_most(read(best, 0, item, piece), lowest);
    lowest = -team.highest(-lowest) * pairs.factor;
    if (team.rank == 0)
      write(out, 0, 0, item, pair.is_bad ? kNaN<double> : pair.lengths[0] + pair.lengths[1] == 0 ? 0 : lowest);
  }
};

// For each step of either side, the steps of the other that it is aligned with: [0, item, step]. They start as empty.
struct Reaches {
  Matrices<Span> of_side[2];
};

// Follows the best path back: [0, 0, item]. It writes `paths`, which start as -1, or else `reaches`.
struct TracePaths {
  Lattice lattice;
  Decisions decisions;
  Matrices<int64_t> paths;  // [item, place, 2]
  Reaches reaches;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t /*matrix*/, int64_t /*row*/, int64_t item) const {
    const Extent extent = lattice.extent(item);
    if (extent.is_empty() || !(std::abs(decisions.total(item)) < kInfinity<double>)) return;
    const int count = -team.lowest(team.rank == 0 ? -trace(extent, item) : 0);
    team.sync();
    for (int place = team.rank; paths && place < count / 2; place += team.size) {
      for (const int side : {0, 1}) {
        const int64_t later = paths(item, place, side);
        paths(item, place, side) = paths(item, count - 1 - place, side), paths(item, count - 1 - place, side) = later;
      }
    }
  }

 private:
  // Returns the number of cells, which it writes last first.
  [[nodiscard]] SPARRING_INLINE int trace(const Extent& extent, int64_t item) const {
    const int rows = extent.rows.end - (lattice.has_open_ends ? 1 : 0), lead = extent.lead();
    int count = 0;
    for (int row = extent.rows.end - 1, column = extent.columns.end - 1, last_row = row, last_column = column;
         row >= 0 && column >= 0;) {
      const bool is_down = decisions.bit(lattice, lead, item, row, column, 1),
                 is_right = decisions.bit(lattice, lead, item, row, column, 0);
      if (row < rows && paths) paths(item, count, 0) = row, paths(item, count++, 1) = column;
      if (row < rows && !paths) {
        reaches.of_side[0](0, item, row) = {column, last_column + 1};
        reaches.of_side[1](0, item, column) = {row, at_most(last_row + 1, rows)};
      }
      if (!is_down) --column, last_row = is_right ? row : row - 1;
      if (is_down || !is_right) --row, last_column = column;
    }
    return count;
  }
};

// Finds where there is any flow, first for the rows and then for the columns: [0, item, step].
template <class T>
struct FindReaches {
  Lattice lattice;
  Matrices<const T> flows;
  Reaches reaches;
  int side;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t /*matrix*/, int64_t item, int64_t place) const {
    const Extent extent = lattice.extent(item);
    const int step = static_cast<int>(place), rows = extent.rows.end - (lattice.has_open_ends ? 1 : 0);
    if (extent.is_empty() || step >= (side == 0 ? rows : extent.columns.end)) return;
    const Span others = side == 0 ? extent.columns_of(step)
                                  : Span{at_least(step - extent.highest, 0), at_most(step - extent.lowest + 1, rows)};
    int first = kLongestSide, end = 0;
    for (int other = others.begin + team.rank; other < others.end; other += team.size) {
      const bool is_reached =
          side == 0 ? flows(item, step, other) != 0 : reaches.of_side[0](0, item, other).contains(step);
      first = is_reached ? at_most(first, other) : first, end = is_reached ? other + 1 : end;
    }
    first = team.lowest(first), end = -team.lowest(-end);
    if (team.rank == 0) (side == 0 ? reaches.of_side[0] : reaches.of_side[1])(0, item, step) = {first, end};
  }
};

// The gradient for one side's points, Width features at a time: [series, step, features]. The team shares out the
// series' pairs. Here the points are [series, step, feature], with rows of whole runs.
template <class T, int Width>
struct PointGradient {
  static constexpr bool kUsesVectors = true;
  Series own, others;
  bool is_x;
  Metric metric;
  double factor;
  Decisions decisions;
  AnyMatrices grad;              // [group, x's series, y's series]
  Matrices<const Span> reaches;  // of this side
  Matrices<const T> flows;       // [item, own step, other step]. Absent ones are 1
  Matrices<T> result;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t series, int64_t step, int64_t run) const {
    const int64_t count = is_x ? grad.rows : grad.columns, group = series / count, number = series - group * count;
    const T* const point = &own.points.as<const T>()(series, step, 0);
    Features sums{};
    for (int64_t partner = team.rank; partner < (is_x ? grad.columns : grad.rows); partner += team.size) {
      const int64_t row = is_x ? number : partner, column = is_x ? partner : number;
      const int64_t item = (group * grad.rows + row) * grad.columns + column, length = own.length(group, row, column);
      if (length >= 0 && step >= length) continue;
      const auto weight = static_cast<T>(passed_on(decisions.total(item), read(grad, group, row, column) * factor));
      const Features found = weight != 0 && !is_nan(weight)
                                 ? sum_cells(item, step, point, run, others.numbers.offset(group, row, column))
                                 : Features{};
      SPARRING_UNROLL
      for (int n = 0; n < Width; ++n) sums.each[n] += weight * found.each[n];
    }
    SPARRING_UNROLL
    for (int n = 0; n < Width; ++n) {
      const T sum = team.sum(sums.each[n]);
      if (team.rank == 0) result(series, step, run * Width + n) = metric == Metric::sqeuclidean ? 2 * sum : sum;
    }
  }

 private:
  struct alignas(at_most<size_t>(Width * sizeof(T), 16)) Features {
    T each[Width];
  };

  // Brings differences whose squares leave the type's range back into it.
  static constexpr T kRescale = static_cast<T>(sizeof(T) == 4 ? 0x1p96 : 0x1p768);

  SPARRING_INLINE T sum_squares(const T* point, const T* other, T scale) const {
    T squares = 0;
    for (int64_t n = 0; n < result.columns; ++n)
      squares = with_feature<ScalarMath<T>>(false, squares, (point[n] - other[n]) * scale);
    return squares;
  }

  SPARRING_INLINE Features sum_cells(int64_t item, int64_t step, const T* point, int64_t run, int64_t series) const {
    const Span reach = reaches(0, item, step);
    const Features mine = reinterpret_cast<const Features*>(point)[run];
    Features sums{};
    for (int place = reach.begin; place < reach.end; ++place) {
      T weight = flows ? flows(item, step, place) : 1;
      const T* const other = &others.points.as<const T>()(series, place, 0);
      const Features theirs = reinterpret_cast<const Features*>(other)[run];
      if (weight == 0) continue;
      T scale = 1;
      if (metric == Metric::euclidean) {
        T squares = sum_squares(point, other, 1);
        if (squares < 1 / kRescale || is_infinite(squares))
          squares = sum_squares(point, other, scale = squares < 1 ? kRescale : 1 / kRescale);
        weight = squares > 0 ? weight / std::sqrt(squares) : 0;
      }
      SPARRING_UNROLL
      for (int n = 0; n < Width; ++n) {
        const T difference = (mine.each[n] - theirs.each[n]) * scale;
        sums.each[n] += weight * (metric != Metric::manhattan ? difference
                                  : difference > 0            ? 1
                                  : difference < 0            ? -1
                                                              : 0);
      }
    }
    return sums;
  }
};

// From the gradient of unit vectors to that of the given ones, in place: [group, series, step].
template <class T>
struct UndoCosine {
  Stacks given;
  Matrices<const T> units;
  Matrices<T> gradient;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& /*team*/, int64_t group, int64_t own, int64_t step) const {
    const int64_t series = group * given.layers + own;
    bool is_reached = false;
    T along = 0;
    for (int64_t n = 0; n < given.columns; ++n)
      along += units(series, step, n) * gradient(series, step, n), is_reached |= gradient(series, step, n) != 0;
    const double size = is_reached ? size_of_point(given.layer(own), group, step) : 0;
    for (int64_t n = 0; n < given.columns; ++n)
      gradient(series, step, n) =
          size == 0 ? 0 : static_cast<T>((gradient(series, step, n) - along * units(series, step, n)) / size);
  }
};

}  // namespace sparring::align
