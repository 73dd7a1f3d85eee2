// How a group of producer warps brings one step of a weight block into shared memory, without the copy engine.
#pragma once

#include "cuda/blocks/kernels.cuh"
#include "cuda/copies.cuh"
#include "cuda/linear/tile.cuh"

namespace sparring::cuda::blocks {

// A producer has piece `own_piece` of every 16th line of a box, from `own_line`.
__device__ __forceinline__ int own_piece() { return threadIdx.x % 8; }
__device__ __forceinline__ int own_line() { return threadIdx.x % linear::kGroupThreads / 8; }
__device__ __forceinline__ unsigned own_place(unsigned box, int n) {
  return box + linear::Square::offset(own_line(), 16 * own_piece()) + n * 16 * linear::kPanelBytes;
}

// Takes any alignment and any strides. Lines are a block's rows, or its columns if Transposed.
template <class Shape, bool Transposed>
class ThreadLoader {
 public:
  static constexpr bool kTransposed = Transposed;
  static constexpr bool kStores = true;

  ThreadLoader(const BlockArray& weight, const Choices& choices)
      : lines_(lines_of(weight).as<const uint16_t>()),
        out_stride_(weight.out_stride),
        in_stride_(weight.in_stride),
        is_aligned_(has_whole_pieces(weight)) {
    const auto reach = [](int64_t size, int64_t stride) { return at_least<int64_t>((size - 1) * stride, 0); };
    end_ = lines_.data + reach(choices.out.blocks, out_stride_) + reach(choices.in.blocks, in_stride_) +
           reach(lines_.rows, lines_.row_stride) + lines_.columns;
  }

  __device__ __forceinline__ void load(unsigned box, unsigned /*barrier*/, int out_block, int in_block, int left,
                                       int first) const {
    const int line = (Transposed ? first : left) + own_line();
    const int position = (Transposed ? left : first) + 8 * own_piece();
    const Corner corner{&lines_(0, line, position) + out_block * out_stride_ + in_block * in_stride_,
                        static_cast<int>(lines_.rows) - line, static_cast<int>(lines_.columns) - position};
    if (is_aligned_) {
#pragma unroll
      for (int n = 0; n < kPieces; ++n)
        copy_or_clear(own_place(box, n), count(corner, n) > 0 ? address(corner, n) : lines_.data, count(corner, n) > 0);
    } else if (lines_.column_stride == 1 && !nears_end(corner)) {
      load_shifted(box, corner);
    } else {
      load_singly(box, corner);
    }
  }

 private:
  static constexpr int kPieces = Shape::kTokens / 16;

  // A thread's first element, and how many lines and elements there are from it on.
  struct Corner {
    const uint16_t* data;
    int lines, elements;
  };

  __device__ __forceinline__ static int line_of(int n) { return 16 * (Transposed ? n % 4 : n); }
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

  // Each piece is cut from the two aligned ones that hold it. All of a thread's pieces lie at the same offset.
  __device__ __forceinline__ void load_shifted(unsigned box, const Corner& corner) const {
    constexpr int kStepsAhead = 3;
    const auto offset = static_cast<unsigned>(reinterpret_cast<uintptr_t>(corner.data) % 16);
    uint4 low[kPieces], high[kPieces];
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
      const auto* aligned = reinterpret_cast<const uint4*>(address(corner, n) - offset / 2);
      low[n] = count(corner, n) > 0 ? __ldg(aligned) : uint4{};
      high[n] = count(corner, n) > 0 ? __ldg(aligned + 1) : uint4{};
    }
    if (own_piece() < kPieces) {
      const uint16_t* later = address(corner, own_piece()) + kStepsAhead * 64 * (Transposed ? lines_.row_stride : 1);
      if (later < end_) asm volatile("prefetch.global.L2 [%0];" ::"l"(later));
    }
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
      uint32_t words[] = {low[n].x, low[n].y, low[n].z, low[n].w, high[n].x, high[n].y, high[n].z, high[n].w};
#pragma unroll
      for (int word = 0; word < 6; ++word) words[word] = (offset & 8) != 0 ? words[word + 2] : words[word];
#pragma unroll
      for (int word = 0; word < 5; ++word) words[word] = (offset & 4) != 0 ? words[word + 1] : words[word];
#pragma unroll
      for (int word = 0; word < 4; ++word) words[word] = __funnelshift_r(words[word], words[word + 1], 8 * offset);
      if (const int kept = count(corner, n); kept < 8) {
#pragma unroll
        for (int word = 0; word < 4; ++word) words[word] &= __funnelshift_lc(~0U, 0, 16 * max(kept - 2 * word, 0));
      }
      store_piece(own_place(box, n), {words[0], words[1], words[2], words[3]});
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
      store_piece(own_place(box, n), {words[0], words[1], words[2], words[3]});
    }
  }

  Matrices<const uint16_t> lines_;
  int64_t out_stride_, in_stride_;
  bool is_aligned_;
  const uint16_t* end_;
};

}  // namespace sparring::cuda::blocks
