// Turns quantized weights into a half type on their way to the tensor cores. A format has:
//
//   kInByte                  how many codes a byte holds
//   scales_of, stored_scale  where a line's scales are, and one of them as it lies in memory
//   factor(codes, stored)    the word that `widen` takes for that scale
//   widen(pair, low, high)   two weights, each with a factor of its own
#pragma once

#include "core/blocks/codes.h"
#include "cuda/base/runs.cuh"
#include "cuda/ptx/mma.cuh"

namespace sparring::cuda::blocks {

// A nibble of `order` with its top bit set spreads its byte's sign.
__device__ __forceinline__ uint32_t permuted(uint32_t low, uint32_t high, uint32_t order) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(order));
  return low;
}

// `widen` takes the two low bytes.
template <HalfType Half>
struct Float8 {
  using Element = Half;
  static constexpr int kInByte = 1;

  __device__ __forceinline__ static const char* scales_of(const Codes& codes, int expert, unsigned line) {
    return static_cast<const char*>(codes.scales.data) +
           codes.scales.offset(expert, line / kFloat8Block, 0) * scale_bytes(codes);
  }
  __device__ __forceinline__ static uint32_t stored_scale(const Codes& codes, const char* of_line, unsigned position) {
    const char* scale = of_line + position / kFloat8Block * codes.scales.column_stride * scale_bytes(codes);
    return scale_bytes(codes) == 2 ? __ldg(reinterpret_cast<const uint16_t*>(scale))
                                   : __ldg(reinterpret_cast<const uint32_t*>(scale));
  }
  __device__ __forceinline__ static uint32_t factor(const Codes& codes, uint32_t stored) {
    return scale_bytes(codes) == 2 ? stored << 16 : stored;
  }

  __device__ __forceinline__ static uint32_t widen(uint32_t pair, uint32_t low, uint32_t high) {
    const auto halves = reinterpret_bits<Run<Float16, 2>>(in_float16(pair));
    return pack_pair<Element>(static_cast<float>(halves.item[0]) * __uint_as_float(low),
                              static_cast<float>(halves.item[1]) * __uint_as_float(high));
  }

  // Without a scale. Both half types hold the values exactly.
  __device__ __forceinline__ static uint32_t widen_exactly(uint32_t pair) {
    if constexpr (std::is_same_v<Element, Float16>) return in_float16(pair);
    const auto halves = reinterpret_bits<Run<Float16, 2>>(in_float16(pair));
    return permuted(__float_as_uint(static_cast<float>(halves.item[0])),
                    __float_as_uint(static_cast<float>(halves.item[1])), 0x7632);
  }

 private:
  __device__ __forceinline__ static int scale_bytes(const Codes& codes) {
    return codes.scales.dtype == DType::float32 ? 4 : 2;
  }

  __device__ __forceinline__ static uint32_t in_float16(uint32_t pair) {
#if __CUDA_ARCH__ >= 890
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(pair)));
    return halves;
#else
    // A byte's bits, moved into a float16's, are its value over 256. The sum tops a byte that is NaN.
    const uint32_t small = permuted(pair, 0, 0x9180) << 7 & 0xbf80bf80;
    return multiply_pairs<Float16>(small, pack_pair<Float16>(256, 256)) | permuted((pair & 0x7f7f) + 0x0101, 0, 0x9988);
#endif
  }
};

// `widen` takes the low 4 bits of each half, and zeros elsewhere. Moved into a half type's lowest exponents, they are
// their value over a power of two. A factor is two numbers, whose product undoes that and applies the scale.
template <HalfType Half>
struct Mxfp4 {
  using Element = Half;
  static constexpr int kInByte = 2;

  __device__ __forceinline__ static const char* scales_of(const Codes& codes, int expert, unsigned line) {
    return &codes.scales.as<const char>()(expert, line, 0);
  }
  __device__ __forceinline__ static uint32_t stored_scale(const Codes& codes, const char* of_line, unsigned position) {
    return __ldg(reinterpret_cast<const uint8_t*>(of_line) + position / kMxfp4Block * codes.scales.column_stride);
  }
  template <bool MayBeLarge = true>
  __device__ __forceinline__ static uint32_t factor(const Codes& /*codes*/, uint32_t stored) {
    const uint32_t first = (MayBeLarge ? min(stored, 128U) : stored) + (kIsBrain ? 126 : 14);
    if (!MayBeLarge) return pack_pair<Element>(__uint_as_float(first << 23), __uint_as_float(first << 23));
    const uint32_t second = max(stored, 128U) - 1;
    return pack_pair<Element>(__uint_as_float(first << 23),
                              stored == 255 ? kNaN<float> : __uint_as_float(second << 23));
  }

  // The second number is 1 unless the scale is large. Without `MayBeLarge`, a factor is the first number twice.
  __device__ __forceinline__ static bool is_large(uint32_t stored) { return stored > 128; }

  template <bool MayBeLarge = true>
  __device__ __forceinline__ static uint32_t widen(uint32_t pair, uint32_t low, uint32_t high) {
    const uint32_t small = kIsBrain ? pair * 0x1040 & 0x81c081c0 : (pair * 0x200 | pair * 0x1000) & 0x8e008e00;
    const uint32_t scaled = multiply_pairs<Element>(small, MayBeLarge ? __byte_perm(low, high, 0x5410) : low);
    return MayBeLarge ? multiply_pairs<Element>(scaled, __byte_perm(low, high, 0x7632)) : scaled;
  }

 private:
  static constexpr bool kIsBrain = std::is_same_v<Element, BFloat16>;
};

// Calls visit(Format{}).
template <class Visit>
void with_format(const Codes& codes, DType dtype, const Visit& visit) {
  with_half_type(
      dtype, [&]<class Element>(Element) { codes.is_mxfp4() ? visit(Mxfp4<Element>{}) : visit(Float8<Element>{}); });
}

// The largest power of two, up to 16, that every line's start and length are multiples of. It is 0 for strided bytes,
// and for lines that lie very far apart.
inline int alignment_of(const Codes& codes) {
  const auto& bytes = codes.bytes;
  const int64_t all =
      reinterpret_cast<intptr_t>(bytes.data) | bytes.batch_stride | bytes.row_stride | bytes.columns | 16;
  return bytes.column_stride == 1 && std::abs(bytes.row_stride) <= INT32_MAX ? static_cast<int>(all & -all) : 0;
}

// 16 bytes of a line that start anywhere. `start` issues the loads of a piece that is well inside the line, so that
// those of several pieces overlap. `finish` reads any other byte by byte, with zeros beyond the line's end.
class RaggedPiece {
 public:
  __device__ __forceinline__ void start(const uint8_t* first, int remaining, int64_t stride) {
    const auto* aligned = reinterpret_cast<const uint32_t*>(first - lead_of(first));
#pragma unroll
    for (int n = 0; n < 5; ++n) words_[n] = is_inside(remaining, stride) ? __ldg(aligned + n) : 0;
  }
  [[nodiscard]] __device__ __forceinline__ uint4 finish(const uint8_t* first, int remaining, int64_t stride) const {
    const auto word = [&](int n) { return __funnelshift_r(words_[n], words_[n + 1], 8 * lead_of(first)); };
    uint4 piece{word(0), word(1), word(2), word(3)};
#pragma unroll 1
    for (int n = is_inside(remaining, stride) ? -1 : min(remaining, 16) - 1; n >= 0; --n) {
      piece = {piece.x << 8 | first[n * stride], __funnelshift_l(piece.x, piece.y, 8),
               __funnelshift_l(piece.y, piece.z, 8), __funnelshift_l(piece.z, piece.w, 8)};
    }
    return piece;
  }

 private:
  __device__ __forceinline__ static unsigned lead_of(const uint8_t* first) {
    return reinterpret_cast<uintptr_t>(first) % 4;
  }
  __device__ __forceinline__ static bool is_inside(int remaining, int64_t stride) {
    return remaining >= 20 && stride == 1;
  }

  uint32_t words_[5];
};

}  // namespace sparring::cuda::blocks
