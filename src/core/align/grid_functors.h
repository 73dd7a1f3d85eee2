// The small kernels of grids and local alignments.
#pragma once

#include "core/align/walks.h"
#include "core/math/random.h"

namespace sparring::align {

// For each item. Fills the gradient of one whose lengths are out of range.
struct MarkBadItems {
  Lattice lattice;
  AnyMatrices gradient;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t /*matrix*/, int64_t /*row*/, int64_t item) const {
    if (!lattice.extent(item).is_bad) return;
    for (int64_t row = 0; row < gradient.rows; ++row) {
      for (int64_t column = team.rank; column < gradient.columns; column += team.size)
        write(gradient, item, row, column, kNaN<double>);
    }
  }
};

// For each gap score and item.
struct SumGaps {
  Lattice lattice;
  AnyMatrices by_row;  // [item, gap score, row]
  AnyMatrices sums[2];

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t /*matrix*/, int64_t gap, int64_t item) const {
    if (!sums[gap]) return;
    const Extent extent = lattice.extent(item);
    double sum = extent.is_bad ? kNaN<double> : 0;
    for (int row = team.rank; row < extent.rows.end; row += team.size) sum += read(by_row, item, gap, row);
    sum = team.sum(sum);
    if (team.rank == 0) write(sums[gap], 0, 0, item, sum);
  }
};

// For each item and sample. The paths start as all false.
struct DrawPaths {
  Lattice lattice;
  Decisions decisions;
  Matrices<const int64_t> seeds;
  Stacks paths;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& /*team*/, int64_t /*matrix*/, int64_t item, int64_t sample) const {
    const Extent extent = lattice.extent(item);
    if (extent.is_empty() || !(std::abs(decisions.total(item)) < kInfinity<double>)) return;
    const RandomStream stream(seeds(0, 0, item), sample);
    const Matrices<uint8_t> path = paths.layer(sample).as<uint8_t>();
    for (int row = extent.rows.end - 1, column = extent.columns.end - 1; row >= 0 && column >= 0;) {
      path(item, row, column) = 1;
      const auto takes_second = [&](int choice) {
        const double share = decisions.share(lattice, extent.lead(), item, row, column, choice);
        const bool takes_lower = stream.uniform(2 * (int64_t{row} + column) + choice) < std::abs(share);
        return takes_lower != (reinterpret_bits<int64_t>(share) < 0);
      };
      const bool is_down = takes_second(1), is_right = takes_second(0);
      row -= is_down || !is_right, column -= !is_down;
    }
  }
};

// The best path's flow through the cells of a long, low grid, where it is mostly runs of moves right. The team looks
// for the end of a run in many cells at once. For each item; `cells` start as 0.
struct TraceRuns {
  Lattice lattice;
  Decisions decisions;
  AnyMatrices grad, cells;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t /*matrix*/, int64_t /*row*/, int64_t item) const {
    const Extent extent = lattice.extent(item);
    const double flow = extent.is_empty() ? 0 : gradient_factor(grad, item, decisions.total(item));
    if (flow == 0) return;
    for (int row = extent.rows.end - 1, column = extent.columns.end - 1; row >= 0;) {
      const int lane = row % kStrip, lag = lane + extent.lead();  // of a step behind its column
      const int begin = extent.columns_of(row).begin + lag, last = column + lag;
      if (last < begin) return;
      // A member has a chunk's steps. It finds the last that the path enters from the row above, twice, and 1 for down.
      const int chunk = at_least(last / kChunk - team.rank, begin / kChunk), top = chunk * kChunk + kChunk - 1;
      const Decisions::Bits* const words = decisions.chunk<Decisions::Bits>(item, row / kStrip, chunk) + lane;
      const unsigned down = words[kStrip], skipped = at_least(top - last, 0);
      const unsigned entries = (down | ~unsigned{words[0]}) >> skipped << skipped;
      const int bit = lowest_bit(entries);
      const bool is_entered = bit < kChunk && top - bit >= begin;
      const int entry = -team.lowest(is_entered ? -(2 * (top - bit) + static_cast<int>(down >> bit & 1)) : 1);

      const int first = entry >= 0 ? entry / 2 : at_least((last / kChunk + 1 - team.size) * kChunk, begin);
      fill(team, item, row, {first - lag, column + 1}, flow);
      column = first - lag - (entry >= 0 && entry % 2 != 0 ? 0 : 1);
      row -= entry >= 0 ? 1 : 0;
    }
  }

 private:
  SPARRING_INLINE static int lowest_bit(unsigned bits) {
#ifdef __CUDA_ARCH__
    return __ffs(static_cast<int>(bits)) - 1;
#else
    return __builtin_ctz(bits);
#endif
  }

  template <class Team>
  SPARRING_INLINE void fill(const Team& team, int64_t item, int row, Span columns, double flow) const {
    if (cells.dtype == DType::boolean) {
      uint8_t* const line = &cells.as<uint8_t>()(item, row, 0);
      for (int column = columns.begin + team.rank; column < columns.end; column += team.size)
        line[column * cells.column_stride] = flow > 0;
    } else {
      for (int column = columns.begin + team.rank; column < columns.end; column += team.size)
        write(cells, item, row, column, flow);
    }
  }
};

// The plane of the move by which a path enters one of its cells, or 0 for the first cell.
SPARRING_INLINE int move_into(const Matrices<const uint8_t>& path, int64_t item, int64_t row, int64_t column) {
  if (row > 0 && path(item, row - 1, column) != 0) return 1;
  if (column > 0 && path(item, row, column - 1) != 0) return 2;
  return row > 0 && column > 0 ? 3 : 0;
}

// For each item and path.
struct ScorePaths {
  Lattice lattice;
  Plane planes[kMostPlanes];
  Stacks paths;
  DerivationScores out;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t /*matrix*/, int64_t item, int64_t index) const {
    const Extent extent = lattice.extent(item);
    const auto path = paths.layer(index).as<const uint8_t>();
    double marks = 0;
    for (int row = 0; row < extent.rows.end; ++row) {
      for (int column = team.rank; column < extent.columns.end; column += team.size)
        marks += path(item, row, column) != 0 ? 1 : 0;
    }
    marks = team.sum(marks);
    PartSum sum{extent.is_bad ? kNaN<double> : 0};
    if (team.rank == 0 && extent.rows.end + extent.columns.end > 0 && add_path(sum, extent, path, item) != marks)
      sum.forbid();
    out.report(team, item, index, sum);
  }

 private:
  // Returns the number of its cells, or -1 if it does not lead back from the last to the first.
  SPARRING_INLINE double add_path(PartSum& sum, const Extent& extent, const Matrices<const uint8_t>& path,
                                  int64_t item) const {
    for (int row = extent.rows.end - 1, column = extent.columns.end - 1, cells = 1;
         row >= 0 && extent.columns_of(row).contains(column) && path(item, row, column) != 0; ++cells) {
      const int move = move_into(path, item, row, column);
      sum.add(read(planes[0].cells, item, row, column));
      if (move == 0) return row + column == 0 ? cells : -1;
      sum.add(planes[move].cells ? read(planes[move].cells, item, row, column) : planes[move].number);
      row -= move % 2, column -= move / 2;
    }
    return -1;
  }
};

// For each cell.
struct CountCells {
  Lattice lattice;
  Stacks paths;
  AnyMatrices weights;  // [0, item, path]
  AnyMatrices counts[kMostPlanes];

  template <class Team>
  SPARRING_INLINE void operator()(const Team& /*team*/, int64_t item, int64_t row, int64_t column) const {
    double sums[kMostPlanes] = {};
    const Extent extent = lattice.extent(item);
    if (extent.is_bad) sums[0] = kNaN<double>;
    for (int64_t index = 0; index < paths.layers && row < extent.rows.end && column < extent.columns.end; ++index) {
      const auto path = paths.layer(index).as<const uint8_t>();
      if (path(item, row, column) == 0) continue;
      const int move = move_into(path, item, row, column);
      const double weight = read(weights, 0, item, index);
      SPARRING_UNROLL
      for (int plane = 0; plane < kMostPlanes; ++plane) sums[plane] += plane == 0 || plane == move ? weight : 0;
    }
    SPARRING_UNROLL
    for (int plane = 0; plane < kMostPlanes; ++plane) {
      if (counts[plane]) write(counts[plane], item, row, column, sums[plane]);
    }
  }
};

}  // namespace sparring::align
