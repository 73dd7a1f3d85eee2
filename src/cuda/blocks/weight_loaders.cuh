// How a group of producer warps brings one step of a weight block into shared memory, without TMA.
#pragma once

#include "cuda/blocks/kernels.cuh"
#include "cuda/gemm/tile.cuh"

namespace sparring::cuda::blocks {

// A producer has piece `own_piece` of every 16th line of a box, from `own_line`.
__device__ __forceinline__ int own_piece() { return threadIdx.x % 8; }
__device__ __forceinline__ int own_line() { return threadIdx.x % kGroupThreads / 8; }
__device__ __forceinline__ unsigned own_place(unsigned box, int n) {
  return box + Square::offset(own_line(), 16 * own_piece()) + n * 16 * kPanelBytes;
}

// One step of one tile of a block: its outputs from `left`, and its inputs from `first`.
struct BlockStep {
  int out_block, in_block, left, first;
};

// Which rows of a block make up a tile, in boxes of 64. They come in order, or for a gate whose u starts at row `inner`
// from g and u in turn.
struct RowOrder {
  int inner = 0;

  __device__ __forceinline__ int row_of(int left, int box) const {
    return inner == 0 ? left + box * Square::kRows : left / 2 + box / 2 * Square::kRows + box % 2 * inner;
  }
};

// Takes any alignment and any strides. Lines are a block's rows, or its columns if Transposed.
template <class Element, class Shape, bool Transposed>
class ThreadLoader {
 public:
  static constexpr bool kTransposed = Transposed;
  static constexpr bool kStores = true;

  ThreadLoader(const BlockProduct& problem, RowOrder /*in order*/)
      : lines_(lines_of(problem.weight).as<const uint16_t>()),
        out_stride_(problem.weight.out_stride),
        in_stride_(problem.weight.in_stride),
        is_aligned_(has_whole_pieces(problem.weight)) {
    const Choices& choices = problem.choices;
    const auto reach = [](int64_t size, int64_t stride) { return at_least<int64_t>((size - 1) * stride, 0); };
    end_ = lines_.data + reach(choices.out.blocks, out_stride_) + reach(choices.in.blocks, in_stride_) +
           reach(lines_.rows, lines_.row_stride) + lines_.columns;
  }

  // Calls claim() before it writes to the box, and meanwhile() once its loads have started.
  template <class Claim, class Meanwhile>
  __device__ __forceinline__ void load(unsigned box, unsigned /*barrier*/, BlockStep step, const Claim& claim,
                                       const Meanwhile& meanwhile) const {
    const int line = (Transposed ? step.first : step.left) + first_line();
    const int position = (Transposed ? step.left : step.first) + 8 * own_piece();
    const Corner corner{&lines_(0, line, position) + step.out_block * out_stride_ + step.in_block * in_stride_,
                        static_cast<int>(lines_.rows) - line, static_cast<int>(lines_.columns) - position};
    if (!is_aligned_ && lines_.column_stride == 1 && !__any_sync(kWholeWarp, nears_end(corner))) {
      uint4 low[kPieces], high[kPieces];
      load_around(low, high, corner);
      claim();
      meanwhile();
      return store_shifted(box, low, high, corner);
    }
    claim();
    meanwhile();
    if (!is_aligned_) return load_singly(box, corner);
#pragma unroll
    for (int n = 0; n < kPieces; ++n)
      copy_or_clear(place(box, n), count(corner, n) > 0 ? address(corner, n) : lines_.data, count(corner, n) > 0);
  }

 private:
  static constexpr int kPieces = 8;
  static_assert(Shape::kTokens == 16 * kPieces);

  // A thread's first element, and how many lines and elements there are from it on.
  struct Corner {
    const uint16_t* data;
    int lines, elements;
  };

  // A warp's even pieces are in lines that lie 8 apart, and so at one offset from a 16-byte boundary. So are its odd
  // ones.
  __device__ __forceinline__ static int first_line() { return threadIdx.x / kWarp % 4 + lane() / 8 * 8; }
  __device__ __forceinline__ static int line_of(int n) { return n % 2 * 4 + (Transposed ? n / 2 % 2 : n / 2) * 32; }
  __device__ __forceinline__ static unsigned place(unsigned box, int n) {
    return box + Square::offset(first_line() + n % 2 * 4, 16 * own_piece()) + n / 2 * 32 * kPanelBytes;
  }
  __device__ __forceinline__ static int position_of(int n) { return Transposed ? n / 4 * 64 : 0; }
  __device__ __forceinline__ static int count(const Corner& corner, int n) {
    return line_of(n) < corner.lines ? corner.elements - position_of(n) : 0;
  }
  __device__ __forceinline__ const uint16_t* address(const Corner& corner, int n) const {
    return corner.data + line_of(n) * lines_.row_stride + position_of(n) * lines_.column_stride;
  }

  __device__ __forceinline__ bool nears_end(const Corner& corner) const {
    if (lines_.row_stride >= 0 && address(corner, kPieces - 1) + 16 <= end_) return false;
    bool nears = false;
#pragma unroll 1
    for (int n = 0; n < kPieces; ++n) nears |= count(corner, n) > 0 && address(corner, n) + 16 > end_;
    return nears;
  }

  __device__ __forceinline__ unsigned offset_of(const Corner& corner, int n) const {
    return reinterpret_cast<uintptr_t>(corner.data + n % 2 * 4 * lines_.row_stride) % 16;
  }

  // Loads the two aligned pieces that hold each of a thread's own. Those that do not exist are left undefined.
  __device__ __forceinline__ void load_around(uint4 (&low)[kPieces], uint4 (&high)[kPieces],
                                              const Corner& corner) const {
    constexpr int kStepsAhead = 4;
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
      const uint16_t* aligned =
          corner.data + line_of(n) * lines_.row_stride + position_of(n) - offset_of(corner, n) / 2;
      asm volatile(
          "{ .reg .pred p; setp.gt.s32 p, %9, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%8];"
          " @p ld.global.nc.v4.u32 {%4, %5, %6, %7}, [%8 + 16]; }"
          : "=r"(low[n].x), "=r"(low[n].y), "=r"(low[n].z), "=r"(low[n].w), "=r"(high[n].x), "=r"(high[n].y),
            "=r"(high[n].z), "=r"(high[n].w)
          : "l"(aligned), "r"(count(corner, n)));
    }
    const uint16_t* later = address(corner, own_piece()) + kStepsAhead * 64 * (Transposed ? lines_.row_stride : 1);
    if (later < end_) asm volatile("prefetch.global.L2 [%0];" ::"l"(later));
  }

  __device__ __forceinline__ void store_shifted(unsigned box, const uint4 (&low)[kPieces], const uint4 (&high)[kPieces],
                                                const Corner& corner) const {
    // Beyond the end of a transposed line lie only outputs that do not exist.
    uint32_t inside[4];
#pragma unroll
    for (int word = 0; word < 4; ++word)
      inside[word] = Transposed ? ~0U : __funnelshift_lc(~0U, 0, 16 * max(min(corner.elements, 8) - 2 * word, 0));
#pragma unroll
    for (int parity = 0; parity < 2; ++parity) {
      const unsigned offset = offset_of(corner, parity);
      with_constant<4>(offset / 4, [&]<int Skipped>() {
#pragma unroll
        for (int n = parity; n < kPieces; n += 2) {
          const uint32_t words[] = {low[n].x, low[n].y, low[n].z, low[n].w, high[n].x, high[n].y, high[n].z, high[n].w};
          const uint32_t exists = !Transposed || line_of(n) < corner.lines ? ~0U : 0;
          const auto cut = [&](int word) {
            return __funnelshift_r(words[Skipped + word], words[Skipped + word + 1], 8 * offset) & inside[word] &
                   exists;
          };
          store_piece(place(box, n), {cut(0), cut(1), cut(2), cut(3)});
        }
      });
    }
  }

  __device__ __forceinline__ void load_singly(unsigned box, const Corner& corner) const {
#pragma unroll 2
    for (int n = 0; n < kPieces; ++n) {
      uint32_t words[4] = {};
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        if (element < count(corner, n))
          words[element / 2] |= address(corner, n)[element * lines_.column_stride] << element % 2 * 16;
      }
      store_piece(place(box, n), {words[0], words[1], words[2], words[3]});
    }
  }

  Matrices<const uint16_t> lines_;
  int64_t out_stride_, in_stride_;
  bool is_aligned_;
  const uint16_t* end_;
};

}  // namespace sparring::cuda::blocks
