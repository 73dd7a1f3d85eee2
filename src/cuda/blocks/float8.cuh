// Turns float8 weights into a half type on their way to the tensor cores.
#pragma once

#include "core/blocks/float8.h"
#include "cuda/base/runs.cuh"
#include "cuda/ptx/mma.cuh"

namespace sparring::cuda::blocks {

// The scales of all experts' blocks, in float32 or bfloat16.
class BlockScales {
 public:
  explicit BlockScales(const AnyMatrices& scales)
      : data_(static_cast<const char*>(scales.data)),
        expert_pitch_(scales.batch_stride * size_of(scales.dtype)),
        row_pitch_(scales.row_stride * size_of(scales.dtype)),
        column_pitch_(scales.column_stride * size_of(scales.dtype)),
        is_half_(is_half(scales.dtype)) {}

  // These take the rows and columns of the weight.
  __device__ __forceinline__ const char* of_row(int expert, unsigned row) const {
    return data_ + expert * expert_pitch_ + row / kScaleBlock * row_pitch_;
  }
  __device__ __forceinline__ const char* of_column(int expert, unsigned column) const {
    return data_ + expert * expert_pitch_ + column / kScaleBlock * column_pitch_;
  }
  __device__ __forceinline__ float in_row(const char* row, unsigned column) const {
    return read(row + column / kScaleBlock * column_pitch_);
  }
  __device__ __forceinline__ float in_column(const char* column, unsigned row) const {
    return read(column + row / kScaleBlock * row_pitch_);
  }

 private:
  __device__ __forceinline__ float read(const char* scale) const {
    return is_half_ ? __uint_as_float(unsigned{__ldg(reinterpret_cast<const uint16_t*>(scale))} << 16)
                    : __ldg(reinterpret_cast<const float*>(scale));
  }

  const char* data_;
  int64_t expert_pitch_, row_pitch_, column_pitch_;
  bool is_half_;
};

// A byte's bits, moved into a half type's, are its value over a power of two. One product undoes that and applies the
// scale, which comes in two parts so that only the result is rounded.
template <HalfType Element>
class Float8Widener {
 public:
  __device__ __forceinline__ explicit Float8Widener(float scale) : is_large_(!(fabsf(scale) < 128)) {
    const float factor = scale * (is_large_ ? kUndo / kRest : kUndo);
    high_ = pack_pair<Element>(factor, factor);
    const float rest = factor - static_cast<float>(reinterpret_bits<Element>(static_cast<uint16_t>(high_)));
    low_ = pack_pair<Element>(rest, rest);
  }

  // Not 0 if the piece has a NaN, or the scale is large.
  [[nodiscard]] __device__ __forceinline__ uint32_t needs_care(uint4 piece) const {
    return ((marks(piece.x) | marks(piece.y) | marks(piece.z) | marks(piece.w)) & 0x80808080) | is_large_;
  }

  template <bool TakesCare>
  __device__ __forceinline__ void widen(uint4 piece, uint32_t (&pairs)[8]) const {
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const uint32_t small = permuted(words[n / 2], n % 2 == 0 ? 0x9180 : 0xb3a2) << kShift & kKept;
      pairs[n] = multiply_add(small, high_, multiply_pairs<Element>(small, low_));
      if constexpr (TakesCare) {
        pairs[n] =
            multiply_pairs<Element>(pairs[n], is_large_ ? pack_pair<Element>(kRest, kRest) : pack_pair<Element>(1, 1)) |
            permuted(marks(words[n / 2]), n % 2 == 0 ? 0x9988 : 0xbbaa);
      }
    }
  }

 private:
  static constexpr bool kIsBrain = std::is_same_v<Element, BFloat16>;
  static constexpr int kShift = kIsBrain ? 4 : 7;
  static constexpr uint32_t kKept = kIsBrain ? 0x87f087f0 : 0xbf80bf80;
  // A large scale would overflow beside kUndo, so kRest of it is applied afterwards.
  static constexpr float kUndo = kIsBrain ? 0x1p120F : 0x1p8F, kRest = kIsBrain ? 0x1p120F : 0x1p15F;

  // Each byte's top bit says whether it was NaN.
  __device__ __forceinline__ static uint32_t marks(uint32_t word) { return (word & 0x7f7f7f7f) + 0x01010101; }

  // A nibble of `order` with its top bit set spreads its byte's sign.
  __device__ __forceinline__ static uint32_t permuted(uint32_t word, uint32_t order) {
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(order));
    return word;
  }

  __device__ __forceinline__ static uint32_t multiply_add(uint32_t pair, uint32_t factors, uint32_t terms) {
    if constexpr (kIsBrain) {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(terms));
    } else {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(terms));
    }
    return pair;
  }

  bool is_large_;
  uint32_t high_, low_;
};

// The values of a piece, without a scale. Both half types hold them exactly.
template <HalfType Element>
__device__ __forceinline__ void widen_exactly(uint4 piece, uint32_t (&pairs)[8]) {
#if __CUDA_ARCH__ >= 890
  const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(pairs[n])
        : "h"(reinterpret_bits<Run<uint16_t, 2>>(words[n / 2]).item[n % 2]));
    if constexpr (std::is_same_v<Element, BFloat16>) {
      const auto pair = reinterpret_bits<Run<Float16, 2>>(pairs[n]);
      pairs[n] = __byte_perm(__float_as_uint(static_cast<float>(pair.item[0])),
                             __float_as_uint(static_cast<float>(pair.item[1])), 0x7632);
    }
  }
#else
  Float8Widener<Element>(1).template widen<true>(piece, pairs);
#endif
}

}  // namespace sparring::cuda::blocks
