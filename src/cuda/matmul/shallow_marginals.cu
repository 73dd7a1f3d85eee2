// A block turns one product's factors and quotients into bf16x3 planes in shared memory, and multiplies each pair that
// is wanted. So every array is read once, whatever the order of the derivative.
#include "cuda/matmul/shallow_marginals.cuh"

#include "cuda/base/alignment.h"
#include "cuda/matmul/bf16x3_loader.cuh"
#include "cuda/matmul/stored.cuh"

namespace sparring::cuda {
namespace shallow_marginals {
namespace {

constexpr int kMostSide = 128;
constexpr int kWarpSide = 32;
constexpr int kMostWarps = 16;

// Eight rows of a warp's results, which come in pairs as `mma` leaves them and go out a column for each lane. L2 is
// slow to take parts of sectors, which is what pairs are in rows that do not start on one.
struct StagedRows {
  static constexpr int kRows = 8;

  __device__ __forceinline__ void put(int strip, float2 pair) {
    *reinterpret_cast<float2*>(&at(lane() / 4, strip * 8 + lane() % 4 * 2)) = pair;
  }
  __device__ __forceinline__ float& at(unsigned row, unsigned column) { return words[row][column ^ row % 4 * 8]; }

  float words[kRows][kWarp];
};

// A matrix in shared memory, padded with zeros to multiples of 16. Each row has its high parts, then its low parts.
struct Plane {
  int start, rows, columns;

  [[nodiscard]] SPARRING_INLINE int pitch() const { return 4 * columns + 16; }
  [[nodiscard]] SPARRING_INLINE int end() const { return start + rows * pitch(); }
};

struct Planes {
  Plane a, b, quotients;

  explicit Planes(const Marginals<float>& problem) {
    const auto padded = [](int64_t side) { return static_cast<int>(round_up(side, 16)); };
    a = {2 * kMostSide * sizeof(float), padded(problem.a.rows), padded(problem.a.columns)};
    b = {a.end(), a.columns, padded(problem.b.columns)};
    quotients = {b.end(), a.rows, b.columns};
  }

  [[nodiscard]] int warps() const {
    const auto of = [](const Plane& plane) {
      return ceil_div(plane.rows, kWarpSide) * ceil_div(plane.columns, kWarpSide);
    };
    return std::max({of(a), of(b), of(quotients)});
  }
  // Unless the arrays are aligned, each warp's staged rows follow the planes.
  [[nodiscard]] int bytes(bool is_aligned) const {
    return quotients.end() + (is_aligned ? 0 : warps() * static_cast<int>(sizeof(StagedRows)));
  }
};

__device__ __forceinline__ uint32_t* words_at(const Plane& plane, int row, int column) {
  return reinterpret_cast<uint32_t*>(dynamic_shared<char>() + plane.start + row * plane.pitch() + 2 * column);
}

// Four columns, `apart` from each other, in each of Count rows. Zeros stand beyond the array's edges; an absent one
// holds 1 inside `shape`. Neighbours are one aligned word.
template <bool AreNeighbours, int Count>
__device__ __forceinline__ void load_quads(Quad<float> (&quads)[Count], const Matrices<const float>& array,
                                           const Shape& shape, int64_t matrix, int top, int step, int column,
                                           int apart) {
  const int rows = static_cast<int>(shape.rows), width = static_cast<int>(shape.columns) - column;
  const Corner source(array, matrix, top, column);
  const float* next = source.data;
  const int64_t bytes = int64_t{step * source.row_stride} * static_cast<int>(sizeof(float));
  const auto each_row = [&](const auto& load) {
#pragma unroll
    for (int n = 0; n < Count; ++n, advance(next, bytes)) {
      quads[n] = {};
      if (top + n * step < rows && width > 0) load(quads[n]);
    }
  };
  if (!array || source.column_stride == 0) {
    return each_row([&](Quad<float>& own) {
      const float value = array ? __ldg(next) : 1;
      own = {{value, width > apart ? value : 0, width > 2 * apart ? value : 0, width > 3 * apart ? value : 0}};
    });
  }
  each_row([&](Quad<float>& own) {
    if constexpr (AreNeighbours) {
      own = reinterpret_bits<Quad<float>>(__ldg(reinterpret_cast<const float4*>(next)));
    } else {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        if (n * apart < width) own.item[n] = __ldg(next + n * apart);
      }
    }
  });
}

// Fills a plane with convert(element, its factor, its row's shift, its column's), which is 0 if the first two are.
// Unless the rows are aligned, adjacent lanes read adjacent columns, so that each load still takes whole sectors.
template <bool IsAligned, class Convert>
__device__ __forceinline__ void fill_plane(const Plane& plane, int64_t matrix, const Matrices<const float>& values,
                                           const Matrices<const float>& factors, const Convert& convert) {
  constexpr int kAtOnce = 8;
  const int lane_bits = 32 - __clz(plane.columns / 4 - 1), own_lane = threadIdx.x & ((1 << lane_bits) - 1);
  const int apart = IsAligned ? 1 : plane.columns / 4, column = IsAligned ? 4 * own_lane : own_lane,
            step = blockDim.x >> lane_bits;
  if (4 * own_lane >= plane.columns) return;
  const float* shifts = dynamic_shared<float>();
  Quad<float> column_shifts;
#pragma unroll
  for (int k = 0; k < 4; ++k) column_shifts.item[k] = shifts[kMostSide + column + k * apart];
#pragma unroll 1
  for (int top = threadIdx.x >> lane_bits; top < plane.rows; top += kAtOnce * step) {
    Quad<float> own_values[kAtOnce], own_factors[kAtOnce];
    load_quads<IsAligned>(own_values, values, values, matrix, top, step, column, apart);
    load_quads<IsAligned>(own_factors, factors, values, matrix, top, step, column, apart);
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int row = top + n * step;
      if (row >= plane.rows) break;
      const auto own = [&](int k) {
        return convert(own_values[n].item[k], own_factors[n].item[k], shifts[row], column_shifts.item[k]);
      };
      const bf16x3::SplitPair x = bf16x3::split(own(0), own(1)), y = bf16x3::split(own(2), own(3));
      const auto put = [&](int first, uint2 pairs) {
        uint32_t* const target = words_at(plane, row, first);
        if constexpr (IsAligned) {
          *reinterpret_cast<uint2*>(target) = pairs;
        } else {
#pragma unroll
          for (int k = 0; k < 4; ++k)
            reinterpret_cast<uint16_t*>(target)[k * apart] = (k < 2 ? pairs.x : pairs.y) >> k % 2 * 16;
        }
      };
      put(column, {x.high, y.high}), put(plane.columns + column, {x.low, y.low});
    }
  }
}

// The two parts of an even column and the next, put together again.
__device__ __forceinline__ float2 pair_at(const Plane& plane, int row, int column) {
  const uint32_t high = *words_at(plane, row, column), low = *words_at(plane, row, plane.columns + column);
  return {__uint_as_float(high << 16) + __uint_as_float(low << 16),
          __uint_as_float(high & 0xffff0000U) + __uint_as_float(low & 0xffff0000U)};
}

// One side of a GEMM, whose lines are a plane's rows or, if Transposed, its columns.
template <bool Transposed>
struct Lines {
  const Plane& plane;

  [[nodiscard]] __device__ __forceinline__ int count() const { return Transposed ? plane.columns : plane.rows; }
  // 16 lines by 16 depths, as the left operand of `mma` or as two right ones.
  template <bool Left>
  __device__ __forceinline__ void load(uint32_t (&high)[4], uint32_t (&low)[4], int line, int depth) const {
    line += (Left ? lane() / 8 % 2 : lane() / 16) * 8, depth += (Left ? lane() / 16 : lane() / 8 % 2) * 8;
    const int row = (Transposed ? depth : line) + lane() % 8, column = Transposed ? line : depth;
    const unsigned address = shared_address(dynamic_shared<char>()) + plane.start + row * plane.pitch() + 2 * column;
    load_matrices<Transposed>(high, address);
    load_matrices<Transposed>(low, address + 2 * plane.columns);
  }
};

// out[i, j] = fetch(i, j) * the sum over the depth of x's line i times y's line j. fetch(i, j, second) returns the
// numbers for an even j and for j + second.
template <bool IsAligned, class X, class Y, class Fetch>
__device__ __forceinline__ void multiply(const X& x, const Y& y, int depth, int64_t matrix, const Matrices<float>& out,
                                         StagedRows& staged, const Fetch& fetch) {
  const int across = ceil_div(y.count(), kWarpSide), warp = threadIdx.x / kWarp;
  const int top = warp / across * kWarpSide, left = warp % across * kWarpSide;
  if (top >= x.count()) return;
  uint32_t sums[2][4][4] = {};
#pragma unroll 1
  for (int k = 0; k < depth; k += 16) {
    uint32_t x_high[2][4], x_low[2][4], y_high[2][4], y_low[2][4];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      x.template load<true>(x_high[n], x_low[n], min(top + 16 * n, x.count() - 16), k);
      y.template load<false>(y_high[n], y_low[n], min(left + 16 * n, y.count() - 16), k);
    }
    const auto add = [&](const uint32_t (&of_x)[2][4], const uint32_t (&of_y)[2][4]) {
#pragma unroll
      for (int n = 0; n < 8; ++n)
        mma<BFloat16>(sums[n / 4][n % 4], of_x[n / 4], of_y[n / 2 % 2][n % 2 * 2], of_y[n / 2 % 2][n % 2 * 2 + 1]);
    };
    add(x_low, y_high);
    add(x_high, y_low);
    add(x_high, y_high);
  }

  const Corner target(out, matrix, 0, 0);
  const int rows = static_cast<int>(out.rows), columns = static_cast<int>(out.columns);
  const auto each_pair = [&](const auto& visit) {
#pragma unroll
    for (int n = 0; n < 16; ++n) visit(n, top + n / 4 * 8 + lane() / 4, left + n % 4 * 8 + lane() % 4 * 2);
  };
  float2 fetched[16] = {};
  const auto values_of = [&](int n) {
    const uint32_t* pair = &sums[n / 8][n % 4][n / 4 % 2 * 2];
    return float2{fetched[n].x == 0 ? 0 : fetched[n].x * __uint_as_float(pair[0]),
                  fetched[n].y == 0 ? 0 : fetched[n].y * __uint_as_float(pair[1])};
  };
  if (IsAligned && target.holds_pairs(columns) && top + kWarpSide <= rows && left + kWarpSide <= columns) {
    each_pair([&](int n, int row, int column) { fetched[n] = fetch(row, column, 1); });
    return each_pair([&](int n, int row, int column) {
      *reinterpret_cast<float2*>(target.data + row * target.row_stride + column) = values_of(n);
    });
  }
  each_pair([&](int n, int row, int column) {
    fetched[n] = fetch(min(row, rows - 1), min(column, (columns - 1) & ~1), column + 1 < columns);
  });
  if constexpr (IsAligned) {
    return each_pair([&](int n, int row, int column) {
      store_pair(&target(row, column), target.column_stride, {values_of(n).x, values_of(n).y},
                 row < rows ? columns - column : 0, false);
    });
  }
  const int own_rows = left + lane() < columns ? rows - top : 0;
  float* place = &target(top, left + lane());
#pragma unroll
  for (int first = 0; first < kWarpSide; first += StagedRows::kRows) {
    __syncwarp();
#pragma unroll
    for (int strip = 0; strip < 4; ++strip) staged.put(strip, values_of(first / 2 + strip));
    __syncwarp();
#pragma unroll
    for (int row = 0; row < StagedRows::kRows; ++row, place += target.row_stride) {
      if (first + row < own_rows) *place = staged.at(row, lane());
    }
  }
}

// Asks for a matrix that this block or a later one will read, so that memory works while the block computes.
__device__ __forceinline__ void prefetch_matrix(const Matrices<const float>& array, int64_t matrix) {
  constexpr int kLine = 128 / sizeof(float), kLinesPerRow = kMostSide / kLine;
  if (!array || matrix >= array.batch) return;
  for (int line = threadIdx.x; line < array.rows * kLinesPerRow; line += blockDim.x) {
    const int column = line % kLinesPerRow * kLine;
    if (column < array.columns) bf16x3::prefetch_line(&array(matrix, line / kLinesPerRow, column));
  }
}

struct Problem {
  Marginals<float> marginals;
  Planes planes;
  Matrices<unsigned char> squares, hints;
  Matrices<uint32_t> wide_quotients;
  int multiprocessors;
};

template <bool IsAligned>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    shallow_marginals_kernel(const __grid_constant__ Problem given) {
  const Marginals<float>& problem = given.marginals;
  const auto& [a, b, quotients] = given.planes;
  const int64_t matrix = blockIdx.x;
  const Matrices<const float> sums = problem.saved.sum, factor_out = problem.factor_out.as<const float>();
  float* row_shift = dynamic_shared<float>();
  float* column_shift = row_shift + kMostSide;
  for (int line = threadIdx.x; line < kMostSide; line += blockDim.x) {
    row_shift[line] = problem.saved.row_shift(matrix, at_most<int64_t>(line, sums.rows - 1), 0);
    column_shift[line] = problem.saved.column_shift(matrix, 0, at_most<int64_t>(line, sums.columns - 1));
  }
  prefetch_matrix(problem.a, matrix);
  bool is_left_out = false;
  if (problem.to_a || problem.to_b) {
    fill_plane<IsAligned>(quotients, matrix, sums, factor_out, [&](float sum, float factor, float, float) {
      return usable_quotient(factor, sum, is_left_out);
    });
  }
  prefetch_matrix(problem.b, matrix);
  is_left_out = __syncthreads_or(is_left_out);
  fill_plane<IsAligned>(a, matrix, problem.a, problem.factor_a, [](float score, float factor, float shift, float) {
    return factor * derivative_factor(score, shift);
  });
  fill_plane<IsAligned>(b, matrix, problem.b, problem.factor_b, [](float score, float factor, float, float shift) {
    return factor * derivative_factor(score, shift);
  });
  __syncthreads();
  for (const auto& array : {sums, factor_out}) prefetch_matrix(array, matrix + given.multiprocessors);

  StagedRows& staged = reinterpret_cast<StagedRows*>(dynamic_shared<char>() + quotients.end())[threadIdx.x / kWarp];
  if (problem.to_a) {
    multiply<IsAligned>(Lines<false>{quotients}, Lines<false>{b}, b.columns, matrix, problem.to_a, staged,
                        [&](int row, int column, int) { return pair_at(given.planes.a, row, column); });
  }
  if (problem.to_b) {
    multiply<IsAligned>(Lines<true>{a}, Lines<true>{quotients}, a.rows, matrix, problem.to_b, staged,
                        [&](int row, int column, int) { return pair_at(given.planes.b, row, column); });
  }
  if (problem.to_out) {
    bool needs_recomputing = false;
    const Corner own_sums(sums, matrix, 0, 0);
    const auto reciprocal = [&](float sum) {
      needs_recomputing |= OverSavedSum<float>::needs_recomputing(sum);
      return is_usable_divisor<float>(sum) ? fast_divide(1.F, sum) : 0;
    };
    multiply<IsAligned>(Lines<false>{a}, Lines<true>{b}, a.columns, matrix, problem.to_out, staged,
                        [&](int row, int column, int second) {
                          return float2{reciprocal(own_sums.load(row, column)),
                                        reciprocal(own_sums.load(row, column + second))};
                        });
    needs_recomputing = __syncthreads_or(needs_recomputing);
    if (threadIdx.x < given.hints.rows) given.hints(matrix, threadIdx.x, 0) = needs_recomputing;
  }

  const int across = static_cast<int>(given.squares.columns), warp = threadIdx.x / kWarp;
  const Position square{matrix, warp / across, warp % across};
  if (square.row < given.squares.rows) mark_square(problem, given.squares, given.wide_quotients, square, is_left_out);
}

bool is_aligned(const Marginals<float>& problem) {
  const auto all = [](const auto&... arrays) {
    return (... && (!arrays || arrays.column_stride == 0 || has_whole_pieces(arrays)));
  };
  return all(problem.a, problem.b, problem.saved.sum, problem.factor_a, problem.factor_b, problem.factor_out);
}

}  // namespace
}  // namespace shallow_marginals

bool fits_shallow_marginals(const Call& call, const Marginals<float>& problem) {
  using namespace shallow_marginals;
  const auto runs_along_rows = [](const auto&... arrays) {
    return (... && (!arrays || (arrays.column_stride >= 0 && arrays.column_stride <= 1 && has_short_strides(arrays))));
  };
  // A side's own exponentials come from its plane, so that must hold nothing else.
  return std::max({problem.a.rows, problem.a.columns, problem.b.columns}) <= kMostSide &&
         !(problem.to_a && problem.factor_a) && !(problem.to_b && problem.factor_b) &&
         Planes(problem).bytes(is_aligned(problem)) <= gpu(call).most_shared_bytes &&
         (!problem.factor_out || problem.factor_out.dtype == DType::float32) &&
         runs_along_rows(problem.a, problem.b, problem.saved.sum, problem.factor_a, problem.factor_b,
                         problem.factor_out, problem.to_a, problem.to_b, problem.to_out);
}

void run_shallow_marginals(const Call& call, const Marginals<float>& problem, const Matrices<unsigned char>& squares,
                           const Matrices<uint32_t>& wide_quotients, const Hints& hints) {
  using namespace shallow_marginals;
  call.note("shallow bf16x3");
  const Planes planes(problem);
  const Grid grid{problem.a.batch, planes.warps() * kWarp, planes.bytes(is_aligned(problem))};
  const Problem given{problem, planes, squares, hints.patches, wide_quotients, gpu(call).multiprocessors};
  is_aligned(problem) ? launch<shallow_marginals_kernel<true>>(call, grid, given)
                      : launch<shallow_marginals_kernel<false>>(call, grid, given);
}

}  // namespace sparring::cuda
