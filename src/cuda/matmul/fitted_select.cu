// Max and min products in tiles whose sides follow the shape. A thread has 4 rows of 4 words, and a word is a float or
// a pair of a half type: rounding keeps the order of the terms, so the best rounded term is the rounded best.
#include "cuda/matmul/reductions.cuh"
#include "cuda/matmul/stored.cuh"
#include "cuda/ptx/mma.cuh"

namespace sparring::cuda {
namespace fitted {
namespace {

constexpr int kSide = 4;
constexpr int kMostThreads = 384;
constexpr int kMostDepth = 72;

template <class Element>
constexpr int kPerWord = 4 / sizeof(Element);

template <class S, class Half>
__device__ __forceinline__ uint32_t pick_pairs(uint32_t x, uint32_t y) {
  constexpr bool kIsFloat16 = std::is_same_v<Half, Float16>, kIsMaximum = std::is_base_of_v<Maximum, S>;
  if constexpr (kIsFloat16 && kIsMaximum) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  if constexpr (kIsFloat16 && !kIsMaximum) asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  if constexpr (!kIsFloat16 && kIsMaximum) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  if constexpr (!kIsFloat16 && !kIsMaximum) asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

// A semiring that is not named here has its half types widened.
template <class S>
constexpr bool kWorksOnPairs =
    std::is_base_of_v<Plus, S> || std::is_base_of_v<Times, S> || std::is_base_of_v<Narrowest, S>;

template <class S, class Half>
__device__ __forceinline__ uint32_t times_pairs(uint32_t x, uint32_t y) {
  if constexpr (std::is_base_of_v<Times, S>) {
    return multiply_pairs<Half>(x, y);
  } else if constexpr (std::is_base_of_v<Narrowest, S>) {
    return pick_pairs<Minimum, Half>(x, y);
  } else if constexpr (std::is_same_v<Half, Float16>) {
    asm("add.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    return x;
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(0x3f803f80), "r"(y));
    return x;
  }
}

template <class Element>
__device__ __forceinline__ uint32_t filled_word(Element value) {
  if constexpr (HalfType<Element>) {
    return value.bits * 0x10001U;
  } else {
    return __float_as_uint(value);
  }
}

// One operand's part of a stage, as lines that run the way its memory does. A thread keeps its place along them.
struct Panel {
  int lines, length;
  int line_pitch, place_pitch;  // in shared memory
  int ways;                     // lines that are filled at once
  Divisor by_length;
  bool along_rows;

  Panel() = default;
  Panel(const Layout& layout, int rows, int columns, int pitch, int threads) : along_rows(layout.runs_along_rows()) {
    lines = along_rows ? rows : columns, length = along_rows ? columns : rows;
    line_pitch = along_rows ? pitch : 1, place_pitch = along_rows ? 1 : pitch;
    ways = std::max(1, threads / length), by_length = Divisor(length);
  }

  // Slots beyond `rows` and `columns` get `padding`. An element that is narrower than a slot is doubled.
  template <class Element, class Slot>
  __device__ __forceinline__ void fill(Slot* tile, const Corner<const Element>& source, int rows, int columns,
                                       Element padding) const {
    constexpr int kAtOnce = HalfType<Element> ? 8 : 1;
    const int line_stride = along_rows ? source.row_stride : source.column_stride;
    const int64_t bytes = int64_t{ways * line_stride} * static_cast<int>(sizeof(Element));
#pragma unroll 1
    for (int index = threadIdx.x; index < ways * length; index += blockDim.x) {
      int line = by_length.divide(index);
      const int place = index - line * length;
      const int present = place < (along_rows ? columns : rows) ? (along_rows ? rows : columns) : 0;
      const Element* next = along_rows ? &source(line, place) : &source(place, line);
      Slot* slot = tile + line * line_pitch + place * place_pitch;
#pragma unroll 1
      for (; line < present; line += kAtOnce * ways, slot += kAtOnce * ways * line_pitch) {
        if constexpr (HalfType<Element>) {
          uint32_t bits[kAtOnce];
#pragma unroll
          for (int n = 0; n < kAtOnce; ++n, advance(next, bytes))
            bits[n] = line + n * ways < present ? __ldg(&next->bits) : padding.bits;
#pragma unroll
          for (int n = 0; n < kAtOnce; ++n) {
            if (line + n * ways < lines) slot[n * ways * line_pitch] = static_cast<Slot>(bits[n] * 0x10001U);
          }
        } else {
          copy_async(slot, reinterpret_cast<const Slot*>(next));
          advance(next, bytes);
        }
      }
#pragma unroll 1
      for (; line < lines; line += ways, slot += ways * line_pitch) *slot = static_cast<Slot>(filled_word(padding));
    }
  }
};

struct Problem {
  StoredProduct product;
  Matrices<int64_t> indices;
  Numbering tiles;
  int down, across;  // threads
  int depth;         // of a stage
  Divisor by_across;
  Panel a_panel, b_panel;

  // In words. Both are odd multiples of 4, so that neighbouring rows lie in different banks.
  [[nodiscard]] SPARRING_INLINE int a_pitch() const { return depth | 4; }
  [[nodiscard]] SPARRING_INLINE int b_pitch() const { return across * kSide | 4; }
};

template <class S, class Element, bool Indices>
__global__ void __launch_bounds__(kMostThreads, Indices ? 2 : 3)
    fitted_select_kernel(const __grid_constant__ Problem problem) {
  constexpr int kColumns = kSide * kPerWord<Element>;
  const StoredProduct& product = problem.product;
  const Position tile = problem.tiles[blockIdx.x];
  const int64_t top = tile.row * (problem.down * kSide), left = tile.column * (problem.across * kColumns);
  const int rows = static_cast<int>(at_most<int64_t>(product.out.rows - top, problem.down * kSide));
  const int columns = static_cast<int>(at_most<int64_t>(product.out.columns - left, problem.across * kColumns));
  const int row = problem.by_across.divide(threadIdx.x), column = threadIdx.x - row * problem.across;
  const int a_pitch = problem.a_pitch(), b_pitch = problem.b_pitch();
  uint32_t* a_tile = dynamic_shared<uint32_t>();
  uint32_t* b_tile = a_tile + problem.down * kSide * a_pitch;

  const Element empty = rounded_to<Element>(S::kEmpty);
  uint32_t best[kSide][kSide];
  int winner[kSide][kSide];
#pragma unroll
  for (int n = 0; n < kSide * kSide; ++n)
    best[n / kSide][n % kSide] = filled_word(empty), winner[n / kSide][n % kSide] = -1;

  for (int first = 0; first < product.a.columns; first += problem.depth) {
    const int depth = min(static_cast<int>(product.a.columns) - first, problem.depth);
    if (first > 0) __syncthreads();
    // Past the end, the padding makes the term times(empty, 1), which is empty.
    problem.a_panel.fill(a_tile, Corner(product.a.as<const Element>(), tile.matrix, top, first), rows, depth, empty);
    problem.b_panel.fill(reinterpret_cast<std::conditional_t<HalfType<Element>, uint16_t, uint32_t>*>(b_tile),
                         Corner(product.b.as<const Element>(), tile.matrix, first, left), depth, columns,
                         rounded_to<Element>(1));
    await_all_copies();
    __syncthreads();
    if (row >= problem.down) continue;
#pragma unroll 1
    for (int k = 0; k < depth; k += 4) {
      Quad<uint32_t> x[kSide];
#pragma unroll
      for (int r = 0; r < kSide; ++r) x[r] = load_run<4>(a_tile + (row + r * problem.down) * a_pitch + k);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const Quad<uint32_t> y = load_run<4>(b_tile + (k + n) * b_pitch + column * kSide);
#pragma unroll
        for (int cell = 0; cell < kSide * kSide; ++cell) {
          const int r = cell / kSide, c = cell % kSide;
          if constexpr (HalfType<Element>) {
            best[r][c] = pick_pairs<S, Element>(best[r][c], times_pairs<S, Element>(x[r].item[n], y.item[c]));
          } else {
            const float term = S::times(__uint_as_float(x[r].item[n]), __uint_as_float(y.item[c]));
            if (Indices && S::beats(term, __uint_as_float(best[r][c]))) winner[r][c] = first + k + n;
            best[r][c] = __float_as_uint(pick<S>(__uint_as_float(best[r][c]), term));
          }
        }
      }
    }
  }
  if (row >= problem.down) return;

  const Corner out(product.out.as<Element>(), tile.matrix, top, left);
#pragma unroll
  for (int r = 0; r < kSide; ++r) {
    const auto own =
        reinterpret_bits<Run<Element, kColumns>>(Quad<uint32_t>{{best[r][0], best[r][1], best[r][2], best[r][3]}});
    const int i = row + r * problem.down, j = column * kColumns;
    if (i >= rows) break;
    const bool is_whole =
        out.column_stride == 1 && j + kColumns <= columns && reinterpret_cast<uintptr_t>(&out(i, j)) % 16 == 0;
    if (is_whole) *reinterpret_cast<uint4*>(&out(i, j)) = reinterpret_bits<uint4>(own);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      if (j + c >= columns) break;
      if (!is_whole) out(i, j + c) = own.item[c];
      if constexpr (Indices) {
        if (product.saved.value) product.saved.value(tile.matrix, top + i, left + j + c) = own.item[c];
        problem.indices(tile.matrix, top + i, left + j + c) = is_nan(own.item[c]) ? -1 : winner[r][c];
      }
    }
  }
}

// The least length that cuts `size` into as few parts as a length of `most` does.
int even_length(int64_t size, int most) { return static_cast<int>(ceil_div(size, ceil_div(size, most))); }

}  // namespace
}  // namespace fitted

bool try_fitted_selection(const Call& call, Semiring semiring, const StoredProduct& product,
                          const Matrices<int64_t>& indices) {
  using namespace fitted;
  const Shape out = product.out.shape();
  const int64_t depth = product.a.columns;
  if (depth > 1 << 30 || !has_short_strides(product.a, product.b, product.out) || (product.saved.value && !indices))
    return false;
  const int64_t width = kSide * 4 / size_of(product.out.dtype);
  Problem problem{product, indices};
  problem.across = even_length(ceil_div(out.columns, width), 24);
  problem.down = even_length(ceil_div(out.rows, kSide), std::min(32, kMostThreads / problem.across));
  problem.depth = 4 * even_length(ceil_div(depth, 4), kMostDepth / 4);
  problem.by_across = Divisor(problem.across);
  problem.tiles =
      Numbering({out.batch, ceil_div(out.rows, problem.down * kSide), ceil_div(out.columns, problem.across * width)});
  // Tiles are not split along the depth.
  if (2 * problem.tiles.count() < gpu(call).multiprocessors && depth > 128) return false;
  const Grid grid{problem.tiles.count(), round_up(problem.down * problem.across, kWarp),
                  4 * (problem.down * kSide * problem.a_pitch() + problem.depth * problem.b_pitch())};
  const int per_word = static_cast<int>(width) / kSide;
  problem.a_panel = Panel(product.a, problem.down * kSide, problem.depth, problem.a_pitch(), grid.threads);
  problem.b_panel =
      Panel(product.b, problem.depth, problem.across * kSide * per_word, problem.b_pitch() * per_word, grid.threads);
  bool has_run = false;
  with_selection(semiring, [&]<class S>(S) {
    with_stored_type(product.out.dtype, [&]<class Element>(Element) {
      if constexpr (kWorksOnPairs<S> || !HalfType<Element>) {
        has_run = true;
        call.note("fitted tiles");
        if (indices) return launch<fitted_select_kernel<S, Element, !HalfType<Element>>>(call, grid, problem);
        launch<fitted_select_kernel<S, Element, false>>(call, grid, problem);
      }
    });
  });
  return has_run;
}

}  // namespace sparring::cuda
