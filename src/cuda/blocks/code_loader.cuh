// How a step of a tile's codes gets to shared memory, and from there to the consumers' fragments.
//
// A stage has padded lines of codes, and a factor for each line and each 32 positions. A tile's outputs are four boxes
// of 32. Whichever way the lines run, a consumer's two rows are adjacent outputs.
#pragma once

#include "cuda/blocks/formats.cuh"
#include "cuda/blocks/weight_loaders.cuh"
#include "cuda/ptx/hints.cuh"

namespace sparring::cuda::blocks {

inline constexpr int kBoxOutputs = 32, kCodeOutputs = 4 * kBoxOutputs, kCodeDepth = kPanelBytes / 2;

// As `copy_or_clear`, for 4 or 8 bytes too.
template <int Bytes>
__device__ __forceinline__ void copy_codes(unsigned target, const void* source, bool wanted) {
  if constexpr (Bytes == 16) {
    copy_or_clear(target, source, wanted);
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(Bytes),
                 "r"(wanted ? Bytes : 0)
                 : "memory");
  }
}

// One instruction each time. Left to itself, the compiler would hold every line's address in two registers.
__device__ __forceinline__ const void* line_after(const void* first, int line, int pitch) {
  asm volatile("mad.wide.s32 %0, %1, %2, %0;" : "+l"(first) : "r"(line), "r"(pitch));
  return first;
}

// Which outputs make up a tile. They come in order, or for a gate whose u starts at `split_at` from g and u in turn.
struct OutputOrder {
  int split_at = 0;

  [[nodiscard]] __device__ __forceinline__ int output(int left, int index) const {
    return (split_at == 0 ? left : left / 2) + distance(index);
  }
  // From a tile's first output. It is additive for indices that have no bit in common.
  [[nodiscard]] __device__ __forceinline__ int distance(int index) const {
    const int box = index / kBoxOutputs;
    return split_at == 0 ? index : box / 2 * kBoxOutputs + box % 2 * split_at + index % kBoxOutputs;
  }
};

template <class Format, bool Transposed>
class CodeLoader {
  static constexpr int kLines = Transposed ? kCodeDepth : kCodeOutputs;
  static constexpr int kLength = Transposed ? kCodeOutputs : kCodeDepth, kLineBytes = kLength / Format::kInByte;
  static constexpr int kPitch = kLineBytes + 16, kFactorsAt = kLines * kPitch;

 public:
  static constexpr int kBytes = kFactorsAt + 2 * kGroupThreads * sizeof(uint32_t);

  // A producer's place in a tile. It copies pieces of Alignment bytes, or with 0 it reads 16 at a time by itself.
  template <int Alignment>
  class Producer {
    static constexpr int kPiece = Alignment == 0 ? 16 : Alignment, kInLine = kLineBytes / kPiece;
    static constexpr int kLineStep = kGroupThreads / kInLine, kOwn = kLines / kLineStep;
    // A load comes back only after the copies before it, so the scales are read this many steps ahead.
    static constexpr int kAhead = 4, kScales = Format::kInByte == 2 ? 2 * kAhead : kAhead * kCodeDepth / kFloat8Block;

   public:
    __device__ __forceinline__ Producer(const Codes& codes, OutputOrder order, int expert, int left)
        : codes_(codes),
          order_(order),
          expert_(expert),
          left_(left),
          own_line_(Transposed ? own() / kInLine : order.output(left, own() / kInLine)) {
      read_scales(0);
    }

    __device__ __forceinline__ void load(unsigned box, int first) {
      *static_cast<uint2*>(__cvta_shared_to_generic(box + kFactorsAt + 8 * (Transposed ? own() : place_of(own())))) =
          next_factors(first);
      const int byte = (Transposed ? left_ : first) / Format::kInByte + kPiece * (own() % kInLine);
      const int remaining = static_cast<int>(codes_.bytes.columns) - byte,
                last = static_cast<int>(codes_.bytes.rows) - 1;
      const uint8_t* const start = codes_.bytes.data + expert_ * codes_.bytes.batch_stride +
                                   (remaining > 0 ? byte : 0) * (Alignment == 0 ? codes_.bytes.column_stride : 1);
      const unsigned target = box + place_of(own() / kInLine) * kPitch + kPiece * (own() % kInLine);
      const auto for_each_piece = [&](const auto& visit) {
#pragma unroll
        for (int n = 0; n < kOwn; ++n) {
          const int line = own_line_ + (Transposed ? first + n * kLineStep : order_.distance(n * kLineStep));
          visit(n, target + place_of(n * kLineStep) * kPitch, min(line, last),
                !Transposed || line <= last ? remaining : 0);
        }
      };
      if constexpr (Alignment > 0) {
        const void* sources[kOwn];
        for_each_piece([&](int n, unsigned, int line, int) {
          sources[n] = line_after(start, line, static_cast<int>(codes_.bytes.row_stride));
        });
        const unsigned zero = Alignment == 16 ? zero_after(sources) : 0;
        for_each_piece([&](int n, unsigned own_target, int, int count) {
          copy_codes<Alignment>(own_target + zero, sources[n], count > 0);
        });
      } else {
        RaggedPiece pieces[kOwn];
        const int64_t pitch = codes_.bytes.row_stride, stride = codes_.bytes.column_stride;
        for_each_piece(
            [&](int n, unsigned, int line, int count) { pieces[n].start(start + line * pitch, count, stride); });
        for_each_piece([&](int n, unsigned own_target, int line, int count) {
          store_piece(own_target, pieces[n].finish(start + line * pitch, count, stride));
        });
      }
    }

   private:
    __device__ __forceinline__ static int own() { return threadIdx.x % kGroupThreads; }
    // A warp's 16 outputs lie as its even ones and then its odd ones.
    __device__ __forceinline__ static int place_of(int line) {
      return Transposed ? line : line / 16 * 16 + line % 2 * 8 + line % 16 / 2;
    }

    // A producer has two adjacent factors, which lie as [box, depth] if Transposed, and otherwise as [line, half of the
    // step].
    __device__ __forceinline__ void read_scales(int first) {
      const int last_line = static_cast<int>(codes_.bytes.rows) - 1, last_position = codes_.length - 1;
      const int across = Transposed ? min(left_ + own() / 32 * kBoxOutputs, last_position)
                                    : min(order_.output(left_, own()), last_line);
#pragma unroll
      for (int n = 0; n < kScales; ++n) {
        const int along = first + (Format::kInByte == 1 ? n * kFloat8Block
                                                        : n / 2 * kCodeDepth + (Transposed ? own() % 32 * 2 + n % 2
                                                                                           : n % 2 * kMxfp4Block));
        const char* of_line = Format::scales_of(codes_, expert_, Transposed ? min(along, last_line) : across);
        asked_[n] = Format::stored_scale(codes_, of_line, Transposed ? across : min(along, last_position));
      }
    }

    __device__ __forceinline__ uint2 next_factors(int first) {
      const int step = first / kCodeDepth % kAhead;
      if (step == 0) {
        // After a plain copy, the compiler would load into other registers, and wait at once in order to move them.
        if constexpr (Format::kInByte == 1) {
          held_ = {Format::factor(codes_, asked_[0]), Format::factor(codes_, asked_[1])};
        } else {
          const auto joined = [&](int n) {
            return asked_[n] | asked_[n + 1] << 8 | asked_[n + 2] << 16 | asked_[n + 3] << 24;
          };
          held_ = {joined(0), joined(4)};
        }
        read_scales(first + kAhead * kCodeDepth);
      }
      const uint32_t word = step < 2 ? held_.x : held_.y;
      const auto factor = [&](int n) {
        return Format::kInByte == 1 ? word : Format::factor(codes_, __byte_perm(word, 0, 0x4440 + step % 2 * 2 + n));
      };
      return {factor(0), factor(1)};
    }

    const Codes& codes_;
    OutputOrder order_;
    int expert_, left_, own_line_;
    uint32_t asked_[kScales];
    uint2 held_;
  };

  // The first of a consumer's two outputs, within its tile.
  __device__ __forceinline__ static int own_output(int warp) {
    return Transposed && Format::kInByte == 2 ? warp / 2 * 32 + lane() / 4 * 4 + warp % 2 * 2
                                              : 16 * warp + lane() / 4 * 2;
  }

  // A consumer's fragments of the first or the second half of a step.
  __device__ __forceinline__ static void widen(uint32_t (&fragments)[2][1][4], unsigned box, int warp, int half) {
    const int quad = lane() % 4;
    if constexpr (Transposed) {
      // A word has 16 bits of each of two lines.
      uint32_t words[4];
      load_matrices<true>(words, box + (32 * half + lane()) * kPitch + 16 * (warp / Format::kInByte));
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const auto factors =
            shared_at<uint2>(box + kFactorsAt + 4 * (warp / 2 * kCodeDepth + 32 * half + 8 * n + 2 * quad));
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const uint32_t pair = Format::kInByte == 1 ? __byte_perm(words[n], 0, 0x20 + 0x11 * row)
                                                     : words[n] >> (warp % 2 * 8 + 4 * row) & 0x000f000f;
          fragments[n / 2][0][n % 2 * 2 + row] = Format::widen(pair, factors.x, factors.y);
        }
      }
    } else {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int place = 16 * warp + 8 * row + lane() / 4;
        const auto factor = shared_at<uint32_t>(box + kFactorsAt + 8 * place + 4 * half);
        const auto words = shared_at<Run<uint32_t, 8 / Format::kInByte>>(box + place * kPitch + half * kLineBytes / 2);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          uint32_t pair;
          if constexpr (Format::kInByte == 1) {
            pair = __byte_perm(words.item[2 * n], words.item[2 * n + 1], 0x10 + 0x22 * quad);
          } else {
            pair = __byte_perm(words.item[n], 0, 0x4440 + quad) * 0x1001 & 0x000f000f;
          }
          fragments[n / 2][0][n % 2 * 2 + row] = Format::widen(pair, factor, factor);
        }
      }
    }
  }
};

}  // namespace sparring::cuda::blocks
