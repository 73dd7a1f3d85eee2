// A 2:4 weight's transpose, for the gradient of x. That is not 2:4, so each lane spreads one group of each row over its
// four columns, in registers, for the dense tensor cores. A tile's "rows" are the weight's columns.
#pragma once

#include "cuda/base/runs.cuh"
#include "cuda/linear/weight_tiles.cuh"

namespace sparring::cuda::linear {

template <class Element, class Shape, class Mma>
struct WeightTiles<Loading::sparse24_transposed, Element, Shape, Mma> {
  static_assert(Shape::kRows == 256);
  using Layout = Sparse24Layout;
  static constexpr int kDepth = Shape::kPanels * kPanelBytes / sizeof(Element);
  static constexpr int kBandBytes = Layout::kBandRows * sizeof(uint64_t);
  using Values = Box<kDepth, kPanelBytes>;
  using Codes = Box<kDepth / Layout::kBandRows, Shape::kRows / Layout::kWordColumns * kBandBytes, false>;
  static constexpr int kCodesAt = 2 * Values::kBytes;
  static constexpr int kBytes = kCodesAt + Codes::kBytes;

  struct Sources {
    typename Mma::Source values, pattern;
  };

  // `turned` has the sizes of the transpose.
  static Sources describe(const AnyWeight& turned) {
    const Layout layout{turned.columns, turned.rows};
    const int64_t pitch = layout.pitch() * int64_t{sizeof(Element)}, band = layout.words_across() * kBandBytes;
    return {Mma::template describe<Values>({static_cast<const char*>(turned.values.data), pitch, layout.rows, pitch}),
            Mma::template describe<Codes>({static_cast<const char*>(turned.pattern.data), band, layout.bands(), band})};
  }

  template <class Copier>
  __device__ __forceinline__ void load(const Copier& copier, const Sources& sources, unsigned stage, int top,
                                       int step) {
#pragma unroll
    for (int box = 0; box < 2; ++box)
      copier.template copy<Values>(stage + box * Values::kBytes, sources.values, step * kDepth,
                                   top + box * kPanelBytes);
    copier.template copy<Codes>(stage + kCodesAt, sources.pattern, step * Codes::kRows,
                                int64_t{top} / Layout::kWordColumns * kBandBytes);
  }

  __device__ __forceinline__ static void multiply(const Mma& mma, const Sources& /*sources*/,
                                                  typename Shape::Sums& sums, unsigned stage, unsigned x) {
    const int group = own_group(), row = lane() % 4 * 2;
    const unsigned values[] = {Values::address({stage, 4 * group}, row, 0),
                               Values::address({stage, 4 * group}, row + 1, 0)};
    const unsigned codes = stage + kCodesAt + group / 16 * kBandBytes + row * sizeof(uint64_t) + group % 16 / 2;
    // The tensor cores work on each band while the next is spread.
#pragma unroll
    for (int band = 0; band < Codes::kRows; ++band) {
      typename Shape::Fragments weights;
      spread(weights, values[0] + band * 16 * kPanelBytes, values[1] + band * 16 * kPanelBytes,
             codes + band * Codes::kRowBytes);
      band == 0 ? Mma::begin(sums, weights) : Mma::begin(weights);
      mma.template multiply_held<Element, Shape>(sums, weights, {x, 32 * band});
    }
    Mma::end(sums);
  }

  // A lane has four adjacent results of each of its tokens. `out` has rows that start and end at multiples of four.
  __device__ __forceinline__ static void write(const AnyMatrices& out, const typename Shape::Sums& sums, int matrix,
                                               int first_token, int tokens, int top) {
    const int column = top + 4 * own_group(), own = lane() % 4 * 2;
    if (column >= out.columns) return;
    const auto write_as = [&]<class Out>(Out) {
      Out* const first = &out.as<Out>()(matrix, first_token + own, column);
#pragma unroll
      for (int n = 0; n < Shape::kTokens / 4; ++n) {
        const int token = n / 2 * 8 + n % 2, at = n / 2 * 4 + n % 2;
        const float run[] = {__uint_as_float(sums[0][at]), __uint_as_float(sums[0][at + 2]),
                             __uint_as_float(sums[1][at]), __uint_as_float(sums[1][at + 2])};
        if (own + token < tokens) store_run<4>(first + token * out.row_stride, run);
      }
    };
    out.dtype == DType::float32 ? write_as(float{}) : write_as(Element{});
  }

 private:
  __device__ __forceinline__ static int own_group() { return threadIdx.x / 4; }

  // A lane's rows among 16 are two adjacent ones, and the two that lie 8 further on.
  __device__ __forceinline__ static void spread(typename Shape::Fragments& weights, unsigned even, unsigned odd,
                                                unsigned codes) {
    const auto code = [&](int row) { return uint32_t{shared_at<uint8_t>(codes + row * sizeof(uint64_t))}; };
    // The group's nibble of each row, at the top of a byte.
    const uint32_t nibbles =
        (code(0) + (code(1) << 8) + (code(8) << 16) + (code(9) << 24)) * (own_group() % 2 == 0 ? 16 : 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto bit = [&](int place) {
        uint32_t mask;
        asm("prmt.b32 %0, %1, 0, %2;" : "=r"(mask) : "r"(nibbles << (3 - place)), "r"(half == 0 ? 0x9988 : 0xbbaa));
        return mask;
      };
      const auto upper = shared_at<uint32_t>(even + half * 8 * kPanelBytes),
                 lower = shared_at<uint32_t>(odd + half * 8 * kPanelBytes);
      const uint32_t firsts = __byte_perm(upper, lower, 0x5410), seconds = __byte_perm(upper, lower, 0x7632);
      // The first value is in column 0, 1 or 2, and the second in a later one. Bit 2 is stored flipped.
      weights[0][2 * half] = firsts & ~bit(0) & ~bit(1);
      weights[0][2 * half + 1] = (firsts & bit(0)) | (seconds & ~bit(3));
      weights[1][2 * half] = (firsts & bit(1)) | (seconds & bit(2));
      weights[1][2 * half + 1] = seconds & bit(3) & ~bit(2);
    }
  }
};

}  // namespace sparring::cuda::linear
