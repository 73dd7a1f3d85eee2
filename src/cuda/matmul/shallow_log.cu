// Log products in one pass over the operands. A team of warps turns all of b into bf16x3 factors in shared memory;
// each warp then holds 16 whole rows of a in registers, and multiplies them by 8 columns at a time.
#include "cuda/matmul/bf16x3_loader.cuh"
#include "cuda/matmul/reductions.cuh"
#include "cuda/matmul/second_tier.cuh"
#include "cuda/matmul/stored.cuh"

namespace sparring::cuda {
namespace shallow_log {
namespace {

constexpr int kStep = 16;
constexpr int kWarpRows = 16;
constexpr int kMostWarps = 9;
constexpr int kMostSteps = 9;
constexpr int kMostColumns = 160;
// Up to this depth, a thread recomputes its own outputs that fail, and no other kernel follows.
constexpr int kFewSteps = 2;
constexpr int kSector = 32 / sizeof(float);
static_assert(kWarpRows == Hints::kRows);

struct Problem {
  StoredProduct product;
  Saved<float> shifts;  // the saved ones, or else scratch memory for the second tier
  Matrices<unsigned char> hints;
  int team_warps, teams;
  Divisor by_team_warps, by_parts;
  int parts;  // of a matrix's rows, each for one team
  int steps, strips;
  Certificate<float> certificate;
  bool a_in_quads, b_in_quads, stores_pairs, saves;

  // For each strip of 8 columns: its fragments, and then each column's shift and span.
  [[nodiscard]] SPARRING_INLINE int strip_pieces() const { return steps * kWarp + 4; }
};

// Four lanes share a line, and each has four neighbouring depths of every step.
template <class Element, int Steps>
class Line {
 public:
  // `in_quads` says that every four depths are one aligned word. Nothing here waits for a load.
  __device__ __forceinline__ void load(const Element* line, int stride, int depth, bool in_quads) {
    const Element* next = line + lane() % 4 * 4 * stride;
    const Element padding = rounded_to<Element>(-kInfinity<float>);
    depth -= lane() % 4 * 4;
    in_quads_ = in_quads;
    if (in_quads) {
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        auto words = reinterpret_bits<QuadWords>(Quad<Element>{{padding, padding, padding, padding}});
        if (step * kStep < depth) words = *reinterpret_cast<const QuadWords*>(next + step * kStep);
#pragma unroll
        for (int n = 0; n < sizeof(Element); ++n) words_[step][n] = words.item[n];
      }
      return;
    }
    const int64_t bytes = stride * static_cast<int>(sizeof(Element));
#pragma unroll
    for (int n = 0; n < 4 * Steps; ++n) {
      uint32_t& word = words_[n / 4][n % 4] = reinterpret_bits<Bits>(padding);
      if (n / 4 * kStep + n % 4 < depth) word = __ldg(reinterpret_cast<const Bits*>(next));
      advance(next, n % 4 < 3 ? bytes : (kStep - 3) * bytes);
    }
  }

  // Calls put(step, fragment) with the high parts of a step's two pairs and then the low parts. Returns the shift and
  // the span.
  template <class Put>
  __device__ __forceinline__ float2 convert(int steps, const Put& put) const {
    float scores[Steps][4];
    HalfType<Element>&& in_quads_ ? widen<true>(scores) : widen<false>(scores);
    Extent<float> extent;
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      if (step >= steps) break;
#pragma unroll
      for (const float score : scores[step]) extent.highest = fmaxf(extent.highest, score);
    }
    extent.highest = across_lanes(extent.highest, 4, [](float x, float y) { return fmaxf(x, y); });
    const float shift = extent.shift();
    LowestFinite<float, uint32_t> lowest;
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      if (step >= steps) break;
      const auto factor = [&](int n) {
        lowest.add(scores[step][n] - shift);
        return fast_exp(scores[step][n] - shift);
      };
      const bf16x3::SplitPair x = bf16x3::split(factor(0), factor(1)), y = bf16x3::split(factor(2), factor(3));
      put(step, uint4{x.high, y.high, x.low, y.low});
    }
    // With a shift this large, a distance may have overflowed and passed for a score of -inf.
    const float span = shift > 0x1p100F ? shift : -lowest.value();
    return {shift, across_lanes(span, 4, [](float x, float y) { return fmaxf(x, y); })};
  }

 private:
  using Bits = std::conditional_t<HalfType<Element>, uint16_t, uint32_t>;
  using QuadWords = Run<uint32_t, sizeof(Element)>;

  template <bool InPairs>
  __device__ __forceinline__ void widen(float (&scores)[Steps][4]) const {
#pragma unroll
    for (int n = 0; n < 4 * Steps; ++n) {
      const uint32_t word = InPairs ? words_[n / 4][n % 4 / 2] >> n % 2 * 16 : words_[n / 4][n % 4];
      scores[n / 4][n % 4] = std::is_same_v<Element, BFloat16>
                                 ? __uint_as_float(word << 16)
                                 : static_cast<float>(reinterpret_bits<Element>(static_cast<Bits>(word)));
    }
  }

  uint32_t words_[Steps][4];
  bool in_quads_;
};

template <class Element, int Steps>
__device__ __forceinline__ void convert_columns(const Problem& problem, int64_t matrix, int warp, bool saves,
                                                uint4* strips) {
  const StoredProduct& product = problem.product;
  const Corner b(product.b.as<const Element>(), matrix, 0, 0);
  // The last warp has the fewest rows, so it takes the most strips.
#pragma unroll 1
  for (int strip = problem.team_warps - 1 - warp; strip < problem.strips; strip += problem.team_warps) {
    const int column = min(strip * 8 + lane() / 4, static_cast<int>(product.b.columns) - 1);
    Line<Element, Steps> line;
    line.load(&b(0, column), b.row_stride, static_cast<int>(product.b.rows), problem.b_in_quads);
    uint4* own = strips + strip * problem.strip_pieces();
    const float2 extent =
        line.convert(problem.steps, [&](int step, uint4 fragment) { own[step * kWarp + lane()] = fragment; });
    if (lane() % 4 != 0) continue;
    reinterpret_cast<float2*>(own + problem.steps * kWarp)[lane() / 4] = extent;
    if (saves && problem.shifts.column_shift) problem.shifts.store_column(matrix, column, extent.x);
  }
}

// The saved arrays have the result's strides.
template <class Element>
__device__ __forceinline__ void save_pair(const Problem& problem, const Element* place, float (&values)[2],
                                          float (&sums)[2], int count) {
  const StoredProduct& product = problem.product;
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const auto kept = StoredProduct::as_saved(kDTypeOf<Element>, {values[n], sums[n]});
    values[n] = kept.value, sums[n] = kept.sum;
  }
  const int64_t offset = place - static_cast<const Element*>(product.out.data);
  const int stride = static_cast<int>(product.out.column_stride);
  if (product.saved.value) store_pair(product.saved.value.data + offset, stride, values, count, problem.stores_pairs);
  if (product.saved.sum) store_pair(product.saved.sum.data + offset, stride, sums, count, problem.stores_pairs);
}

// For a sum that fails the simple test. NaN marks an output that must be recomputed.
__device__ __forceinline__ float certified(const Problem& problem, float value, float sum, float spans) {
  return !problem.certificate.holds(sum, spans) ? kNaN<float> : sum > 0 ? value : -kInfinity<float>;
}

// L2 is slow to take parts of sectors. So where rows do not start on one, a warp's sums pass through shared memory, and
// leave in runs of 32 that do. A run may reach back into the strip before its four.
struct alignas(16) WarpStage {
  static constexpr unsigned kColumns = kWarp + kSector;

  float sums[kWarpRows][kColumns];  // a ring
  float2 of_rows[kWarpRows];        // the shift and the span
};

// Stores run `run` of each of a warp's rows. Returns how many of the lane's outputs failed.
template <class Element>
__device__ __forceinline__ int store_runs(const Problem& problem, const WarpStage& stage, const uint4* strips,
                                          const Corner<Element>& out, int rows, int run) {
  const StoredProduct& product = problem.product;
  const int64_t corner = out.data - static_cast<const Element*>(product.out.data);
  int failures = 0;
#pragma unroll 2
  for (int first = 0; first < kSector; ++first) {
    const unsigned column = run * kWarp + lane() - (static_cast<unsigned>(corner) + first * out.row_stride) % kSector;
    if (column >= static_cast<unsigned>(product.out.columns)) continue;
    const uint4* const strip = strips + column / 8 * problem.strip_pieces();
    const float2 of_column = reinterpret_cast<const float2*>(strip + problem.steps * kWarp)[column % 8];
#pragma unroll
    for (int row = first; row < first + kWarpRows; row += kSector) {
      if (row >= rows) break;
      const float sum = stage.sums[row][column % WarpStage::kColumns];
      float value = add_log(stage.of_rows[row].x + of_column.x, sum);
      if (!problem.certificate.holds(sum)) [[unlikely]] {
        value = certified(problem, value, sum, stage.of_rows[row].y + of_column.y);
        failures += is_nan(value);
      }
      const int offset = row * out.row_stride + static_cast<int>(column);
      out.data[offset] = rounded_to<Element>(value);
      const auto kept = StoredProduct::as_saved(kDTypeOf<Element>, {value, sum});
      if (product.saved.value) (product.saved.value.data + corner)[offset] = kept.value;
      if (product.saved.sum) (product.saved.sum.data + corner)[offset] = kept.sum;
    }
  }
  return failures;
}

// The outputs that this thread has marked with NaN.
template <class Element>
__device__ __noinline__ void recompute(const StoredProduct& product, int64_t matrix, int64_t top, int rows) {
  for (int row = lane() / 4; row < rows; row += 8) {
    const Corner a(product.a.as<const Element>(), matrix, top + row, 0);
    for (int column = lane() % 4 * 2; column < product.out.columns; column += column % 2 == 0 ? 1 : 7) {
      if (!is_nan(static_cast<float>(product.out.as<Element>()(matrix, top + row, column)))) continue;
      const Corner b(product.b.as<const Element>(), matrix, 0, column);
      LogTotal<float> total;
      accumulate(total, [&](int k) { return a.load(0, k) + b.load(k, 0); }, 0, 1, product.a.columns);
      product.store(matrix, top + row, column, total.result());
      product.recomputed.add(1);
    }
  }
}

template <class Element, int Steps, bool Stages = false>
__global__ void __launch_bounds__(kMostWarps* kWarp, Steps <= kFewSteps   ? 4
                                                     : Steps < kMostSteps ? 3
                                                                          : 2)
    shallow_log_kernel(const __grid_constant__ Problem problem) {
  const StoredProduct& product = problem.product;
  const int warp_of_block = __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0);
  const int team = problem.by_team_warps.divide(warp_of_block), warp = warp_of_block - team * problem.team_warps;
  const unsigned unit = blockIdx.x * problem.teams + team;
  const unsigned matrix = problem.by_parts.divide(unit), part = unit - matrix * problem.parts;
  const unsigned top = (part * problem.team_warps + warp) * kWarpRows;
  const int rows = matrix < product.out.batch ? min(static_cast<int>(product.out.rows - top), kWarpRows) : 0;
  const int columns = static_cast<int>(product.out.columns), depth = static_cast<int>(product.a.columns);
  uint4* strips = dynamic_shared<uint4>() + team * problem.strips * problem.strip_pieces();

  Line<Element, Steps> lines[2];
  const Corner a(product.a.as<const Element>(), matrix, top, 0);
  const auto each_half = [&](const auto& visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half * 8 < rows) visit(half, min(half * 8 + lane() / 4, rows - 1));
    }
  };
  const auto load_rows = [&](int half, int row) {
    lines[half].load(&a(row, 0), a.column_stride, depth, problem.a_in_quads);
  };
  // Both operands are in flight together: in registers where they allow it, and otherwise to L2.
  if constexpr (Steps <= kFewSteps) {
    each_half(load_rows);
  } else {
    each_half([&](int, int row) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(&a(row, (2 * (lane() % 4) + 1) * depth / 8)));
    });
  }
  if (matrix < product.out.batch) convert_columns<Element, Steps>(problem, matrix, warp, part == 0, strips);
  if constexpr (Steps > kFewSteps) each_half(load_rows);
  __syncthreads();
  if (rows <= 0) return;

  uint4 left[2][Steps];
  float2 of_rows[2];
  [[maybe_unused]] WarpStage& stage = reinterpret_cast<WarpStage*>(
      dynamic_shared<uint4>() + problem.teams * problem.strips * problem.strip_pieces())[warp_of_block];
  each_half([&](int half, int row) {
    of_rows[half] = lines[half].convert(problem.steps, [&](int step, uint4 fragment) { left[half][step] = fragment; });
    if (problem.shifts.row_shift && lane() % 4 == 0) problem.shifts.store_row(matrix, top + row, of_rows[half].x);
    if (Stages && lane() % 4 == 0) stage.of_rows[half * 8 + lane() / 4] = of_rows[half];
  });

  const Corner out(product.out.as<Element>(), matrix, top, 0);
  Element* places[] = {&out(lane() / 4, lane() % 4 * 2), &out(lane() / 4 + 8, lane() % 4 * 2)};
  int failures = 0;
#pragma unroll 1
  for (int column = lane() % 4 * 2, strip = 0; strip < problem.strips;
       ++strip, column += 8, strips += problem.strip_pieces()) {
    // Tensor cores truncate as they add, so the large products of each step get an accumulator of their own.
    uint32_t small[4] = {};
    float totals[4] = {};
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      if (step >= problem.steps) break;
      const uint4 right = strips[step * kWarp + lane()], upper = left[0][step], lower = left[1][step];
      uint32_t large[4] = {};
      mma<BFloat16>(small, {upper.x, lower.x, upper.y, lower.y}, right.z, right.w);
      mma<BFloat16>(large, {upper.x, lower.x, upper.y, lower.y}, right.x, right.y);
      mma<BFloat16>(small, {upper.z, lower.z, upper.w, lower.w}, right.x, right.y);
#pragma unroll
      for (int n = 0; n < 4; ++n) totals[n] += __uint_as_float(large[n]);
    }
    if constexpr (Stages) {
#pragma unroll
      for (int n = 0; n < 4; n += 2) {
        *reinterpret_cast<float2*>(&stage.sums[lane() / 4 + 4 * n][column % WarpStage::kColumns]) = {
            totals[n] + __uint_as_float(small[n]), totals[n + 1] + __uint_as_float(small[n + 1])};
      }
      const bool is_last = strip + 1 == problem.strips;
      if (strip % 4 < 3 && !is_last) continue;
      __syncwarp();
#pragma unroll 1
      for (int run = strip / 4; run <= (is_last ? (columns + kSector - 2) / kWarp : strip / 4); ++run)
        failures += store_runs(problem, stage, strips - strip * problem.strip_pieces(), out, rows, run);
      __syncwarp();
      continue;
    }
    const auto of_columns = reinterpret_bits<Run<float2, 2>>(strips[problem.steps * kWarp + lane() % 4]);
    each_half([&](int half, int) {
      const int row = half * 8 + lane() / 4, count = row < rows ? columns - column : 0;
      float values[2], sums[2];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        sums[n] = totals[2 * half + n] + __uint_as_float(small[2 * half + n]);
        values[n] = add_log(of_rows[half].x + of_columns.item[n].x, sums[n]);
      }
      if (!problem.certificate.holds(pick<Minimum>(sums[0], sums[1]))) [[unlikely]] {
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          values[n] = certified(problem, values[n], sums[n], of_rows[half].y + of_columns.item[n].y);
          failures += is_nan(values[n]) && count > n;
        }
      }
      Element*& place = places[half];
      store_pair(place, out.column_stride, values, count, problem.stores_pairs);
      if (problem.saves) save_pair<Element>(problem, place, values, sums, count);
      place += 8 * out.column_stride;
    });
  }
  if constexpr (Steps <= kFewSteps) {
    if (failures > 0) recompute<Element>(product, matrix, top, rows);
  } else {
    failures = __reduce_add_sync(kWholeWarp, failures);
    if (lane() < problem.hints.columns) problem.hints(matrix, top / kWarpRows, lane()) = Hints::of(failures);
  }
}

// Whether every Count elements along a row are one aligned word.
template <int Count>
bool has_aligned_runs(const AnyMatrices& array) {
  return array.column_stride == 1 && (array.columns | array.row_stride | array.batch_stride) % Count == 0 &&
         reinterpret_cast<uintptr_t>(array.data) % (Count * size_of(array.dtype)) == 0;
}

}  // namespace
}  // namespace shallow_log

bool try_shallow_log(const Call& call, const StoredProduct& given) {
  using namespace shallow_log;
  const StoredProduct by_rows = given.out.runs_along_rows() ? given : given.transposed();
  const bool is_too_wide = by_rows.out.columns > std::min<int64_t>(kMostColumns, 2 * by_rows.out.rows);
  const StoredProduct product = is_too_wide ? by_rows.transposed() : by_rows;
  const auto [batch, rows, columns] = product.out.shape();
  const int64_t depth = product.a.columns;
  const auto is_like_out = [&](const Matrices<float>& saved) {
    return !saved ||
           (saved.batch_stride == product.out.batch_stride && saved.row_stride == product.out.row_stride &&
            saved.column_stride == product.out.column_stride && reinterpret_cast<uintptr_t>(saved.data) % 8 == 0);
  };
  if (depth > kMostSteps * kStep || columns > kMostColumns || batch * rows > INT32_MAX ||
      !has_short_strides(product.a, product.b, product.out) || !is_like_out(product.saved.value) ||
      !is_like_out(product.saved.sum)) {
    return false;
  }
  call.note("shallow bf16x3");
  Problem problem{product, product.saved};
  problem.a_in_quads = has_aligned_runs<4>(product.a), problem.b_in_quads = has_aligned_runs<4>(product.b.transposed());
  problem.stores_pairs = has_aligned_runs<2>(product.out), problem.saves = product.saves();
  problem.parts = static_cast<int>(ceil_div(rows, kMostWarps * kWarpRows));
  problem.team_warps = static_cast<int>(ceil_div(ceil_div(rows, kWarpRows), problem.parts));
  problem.by_parts = Divisor(problem.parts), problem.by_team_warps = Divisor(problem.team_warps);
  problem.steps = static_cast<int>(ceil_div(depth, kStep)), problem.strips = static_cast<int>(ceil_div(columns, 8));
  problem.certificate = Certificate<float>(depth);
  const int team_bytes = problem.strips * problem.strip_pieces() * static_cast<int>(sizeof(uint4));
  problem.teams = std::max(1, std::min(4 / problem.team_warps, kPortableSharedBytes / team_bytes));

  const bool finishes = problem.steps <= kFewSteps;
  HeldHints hints;
  Held<Matrices<float>> shifts;
  if (!finishes) problem.hints = hints = call.scratch<unsigned char>(Hints::shape_for(product.out));
  if (!finishes && !product.saved.row_shift) {
    shifts = call.scratch<float>({batch, 2, rows + columns});
    problem.shifts = {{}, {}, shifts.transposed(), {shifts, shifts.data + rows}};
    problem.shifts.row_shift.columns = problem.shifts.column_shift.rows = 1;
  }
  const int warps = problem.teams * problem.team_warps, bytes = problem.teams * team_bytes;
  const int with_stages = bytes + warps * static_cast<int>(sizeof(WarpStage));
  // A result without saved sums is too little to repay the staging.
  const bool stages = !finishes && problem.saves && product.out.column_stride == 1 &&
                      !has_aligned_runs<kSector>(product.out) && with_stages <= gpu(call).most_shared_bytes;
  const Grid grid{ceil_div(batch * problem.parts, problem.teams), warps * kWarp, stages ? with_stages : bytes};
  with_stored_type(product.out.dtype, [&]<class Element>(Element) {
    if (finishes) return launch<shallow_log_kernel<Element, kFewSteps>>(call, grid, problem);
    const auto run = [&]<int Steps>() {
      stages ? launch<shallow_log_kernel<Element, Steps, true>>(call, grid, problem)
             : launch<shallow_log_kernel<Element, Steps>>(call, grid, problem);
    };
    problem.steps <= 5 ? run.template operator()<5>() : run.template operator()<kMostSteps>();
  });
  if (finishes) return true;
  try_second_tier(call, product, problem.shifts.row_shift, problem.shifts.column_shift.transposed(), {hints});
  reduce_direct_tiles<float>(call, StoredDirectLog{{}, product}, product.out, depth, {hints});
  return true;
}

}  // namespace sparring::cuda
