// The schedule for wide bands, and for a band with a dense matrix: square tiles of the result that touch its band, each
// over just the k that reach it. A warp has a quarter of the tile, and skips the steps that have no term for it.
#pragma once

#include "cuda/band_rules.cuh"

namespace sparring::cuda::band::tiles {

inline constexpr int kTile = 64;
inline constexpr int kQuarter = kTile / 2;
inline constexpr int kStep = 16;
inline constexpr int kBlock = 128;
inline constexpr int kPerThread = kTile * kStep / kBlock;
inline constexpr int kGroups = kTile / 4 + 1;  // one spare, so that a column of stores uses different banks
inline constexpr int kResultPitch = kTile + 1;
// Sums move to a second total after this many terms, which bounds their drift up to kLongestSum.
inline constexpr int kDrainDepth = 256;
inline constexpr int64_t kLongestSum = 256 * kDrainDepth;

// A thread's share of one operand's tile, on its way from global to shared memory.
template <class Element>
class Share {
 public:
  __device__ __forceinline__ Share(const Layout& layout, const Diagonals& band, int64_t first_line)
      : along_depth_(std::abs(layout.column_stride) <= std::abs(layout.row_stride)),
        lines_(static_cast<int>(at_most<int64_t>(layout.rows - first_line, kTile))),
        reach_(band.reach(Interval::of(first_line))) {}

  // `load` counts from the tile's corner at k = first.
  template <class Load>
  __device__ __forceinline__ void fetch(const Load& load, int64_t first, int64_t end, Element padding) {
    const int depth = static_cast<int>(at_most<int64_t>(end - first, kStep));
    const Span diagonals(reach_, first - kTile, kTile + kStep);
    each([&](int n, int line, int k) {
      exists_[n] = line < lines_ && k < depth && diagonals.has(k - line + kTile);
      values_[n] = exists_[n] ? load(line, k) : padding;
    });
  }

  template <class See>
  __device__ __forceinline__ void deliver(Four<Element>* tile, const See& see) const {
    each([&](int n, int line, int k) {
      reinterpret_cast<Element*>(tile)[k * 4 * kGroups + line] = values_[n];
      if (exists_[n]) see(values_[n]);
    });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void each(const Visit& visit) const {
    if (along_depth_) {
#pragma unroll
      for (int n = 0; n < kPerThread; ++n) visit(n, threadIdx.x / kStep + n * (kBlock / kStep), threadIdx.x % kStep);
    } else {
#pragma unroll
      for (int n = 0; n < kPerThread; ++n) visit(n, threadIdx.x % kTile, threadIdx.x / kTile + n * (kBlock / kTile));
    }
  }

  bool along_depth_;
  int lines_;
  Interval reach_;
  Element values_[kPerThread];
  bool exists_[kPerThread];
};

template <class Rule>
inline constexpr int kStageBytes =
    kStep * kGroups * (sizeof(Four<typename Rule::X>) + sizeof(Four<typename Rule::Value>));

template <class Rule>
__global__ void __launch_bounds__(kBlock, sizeof(typename Rule::Cell) <= 8 ? 4 : 2)
    kernel(const __grid_constant__ Rule rule, const __grid_constant__ Bands bands, const Numbering tiles) {
  using T = typename Rule::Value;
  using X = typename Rule::X;
  const Position tile = tiles[blockIdx.x];
  const Interval rows = Interval{tile.row * kTile, (tile.row + 1) * kTile} & Interval{0, rule.out.rows};
  const Interval reached = bands.out.reach(rows) & Interval{0, rule.out.columns};
  const Position corner{tile.matrix, rows.begin, reached.begin + tile.column * kTile};
  const Interval columns = reached & Interval{corner.column, corner.column + kTile};
  if (columns.size() == 0) return;
  const Interval depths = bands.terms(rows, columns, rule.x.columns);

  const int warp = threadIdx.x / kWarp;
  const int first_row = warp / 2 * kQuarter + threadIdx.x % kWarp / 4 * 4;
  const int first_column = warp % 2 * kQuarter + threadIdx.x % 4 * 4;
  const auto column_of = [&](int c) { return first_column + c / 4 * (kQuarter / 2) + c % 4; };
  const auto quarter = [](int64_t begin, int half) {
    return Interval{begin + half * kQuarter, begin + (half + 1) * kQuarter};
  };
  const Interval own_rows = rows & quarter(corner.row, warp / 2);
  const Interval own_columns = columns & quarter(corner.column, warp % 2);
  const bool has_outputs = own_rows.size() > 0 && (own_columns & bands.out.reach(own_rows)).size() > 0;
  const int length = static_cast<int>(depths.size());
  const Span own_depths(has_outputs ? bands.terms(own_rows, own_columns, rule.x.columns) : Interval{}, depths.begin,
                        length);

  // The results take the place of the stages, before and after them.
  auto* results = dynamic_shared<typename Rule::Result>();
  const bool along_rows = std::abs(rule.out.column_stride) <= std::abs(rule.out.row_stride);
  const Span diagonals(bands.out.reach(Interval::of(corner.row)), corner.column - kTile, 2 * kTile);
  const int height = static_cast<int>(rows.size()), width = static_cast<int>(columns.size());
  const auto each_output = [&]<int AtOnce>(const auto& visit) {
#pragma unroll AtOnce
    for (int major = threadIdx.x / kTile; major < kTile; major += kBlock / kTile) {
      const int row = along_rows ? major : threadIdx.x % kTile;
      const int column = along_rows ? threadIdx.x % kTile : major;
      if (row < height && column < width && diagonals.has(column - row + kTile)) {
        visit(row, column, results[row * kResultPitch + column]);
      }
    }
  };
  if constexpr (Rule::kReadsOwn) {
    const auto own = rule.own_from(corner);
    each_output.template operator()<8>([&](int row, int column, T& slot) { slot = own(row, column); });
    __syncthreads();
  }
  typename Rule::Cell cells[4][8];
#pragma unroll
  for (int n = 0; n < 32; ++n) {
    const int at = (first_row + n / 8) * kResultPitch + column_of(n % 8);
    cells[n / 8][n % 8] = Rule::start(Rule::kReadsOwn ? results[at] : typename Rule::Result{});
  }
  if constexpr (Rule::kReadsOwn) __syncthreads();

  Share<X> x_share(rule.x, bands.a, corner.row);
  Share<T> y_share(rule.y, bands.b.transposed(), corner.column);
  Watch<T> x_watch, y_watch;
  const auto fetch = [&](int64_t first) {
    x_share.fetch(rule.x_from({tile.matrix, corner.row, first}), first, depths.end, Rule::x_padding());
    y_share.fetch(rule.y_from({tile.matrix, corner.column, first}), first, depths.end, Rule::y_padding());
  };
  fetch(depths.begin);
  for (int first = 0; first < length; first += kStep) {
    auto* x = reinterpret_cast<Four<X>*>(dynamic_shared<char>() + first / kStep % 2 * kStageBytes<Rule>);
    auto* y = reinterpret_cast<Four<T>*>(x + kStep * kGroups);
    x_share.deliver(x, [&](auto value) {
      if constexpr (Rule::kWatches) x_watch.see(value);
    });
    y_share.deliver(y, [&](auto value) {
      if constexpr (Rule::kWatches) y_watch.see(value);
    });
    __syncthreads();
    if (first + kStep < length) fetch(depths.begin + first + kStep);

    const int end = min(own_depths.end - first, kStep);
#pragma unroll 1
    for (int four = max(own_depths.begin - first, 0) & ~3; four < end; four += 4) {
#pragma unroll
      for (int k = four; k < four + 4; ++k) {
        const Four<X> xs = x[k * kGroups + first_row / 4];
        const Four<T> ys[] = {y[k * kGroups + column_of(0) / 4], y[k * kGroups + column_of(4) / 4]};
#pragma unroll
        for (int n = 0; n < 32; ++n)
          Rule::step(cells[n / 8][n % 8], xs.line[n / 8], ys[n / 4 % 2].line[n % 4], first + k);
      }
    }
    if ((first + kStep) % kDrainDepth == 0) {
#pragma unroll
      for (int n = 0; n < 32; ++n) Rule::drain(cells[n / 8][n % 8]);
    }
  }

  bool spoilt = false;
  if constexpr (Rule::kWatches) spoilt = Rule::spoils(x_watch, y_watch);
  __syncthreads();
#pragma unroll
  for (int n = 0; n < 32; ++n) {
    results[(first_row + n / 8) * kResultPitch + column_of(n % 8)] = Rule::result(cells[n / 8][n % 8]);
  }
  __syncthreads();

  const auto store = output_store(rule, corner, depths.begin);
  bool all_stored = !spoilt;
  each_output.template operator()<4>(
      [&](int row, int column, auto result) { all_stored &= store(row, column, result, 0); });
  if (all_stored) return;
  // A thread meets the same outputs again, so these stores follow the ones above.
  each_output.template operator()<1>([&](int row, int column, auto result) {
    if (!store(row, column, result, 0) || spoilt) {
      compute_exactly(rule, bands, {tile.matrix, corner.row + row, corner.column + column});
    }
  });
}

inline Shape tiles_of(Shape out, const Bands& bands) {
  return {out.batch, ceil_div(out.rows, kTile), ceil_div(std::min(out.columns, bands.out.width() + kTile - 1), kTile)};
}

template <class Rule>
void run(const Call& call, const Rule& rule, const Bands& bands) {
  constexpr int kBytes = std::max<int>(2 * kStageBytes<Rule>, kTile * kResultPitch * sizeof(typename Rule::Result));
  const Numbering tiles(tiles_of(rule.out, bands));
  launch<kernel<Rule>>(call, {tiles.count(), kBlock, kBytes}, rule, bands, tiles);
}

}  // namespace sparring::cuda::band::tiles
