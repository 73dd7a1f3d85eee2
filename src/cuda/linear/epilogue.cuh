// Turns a warp's sums into results. They pass through shared memory 16 tokens at a time, which transposes them, and
// lets one short loop hold the scales, the bias, every activation and every type of result.
#pragma once

#include "cuda/linear/tile.cuh"

namespace sparring::cuda::linear {

// Whether each lane can write 4 adjacent results at once.
inline bool has_aligned_quads(const Finish& finish) {
  const auto is_aligned = [](const AnyMatrices& x) {
    return !x || (x.column_stride == 1 && x.columns % 4 == 0 && x.row_stride % 4 == 0 &&
                  reinterpret_cast<uintptr_t>(x.data) % (4 * size_of(x.dtype)) == 0);
  };
  return is_aligned(finish.out) && is_aligned(finish.pre_activation);
}

template <class Half>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Half, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class Shape>
struct Staging {
  static constexpr int kTokens = 16;
  static constexpr int kPitch = Shape::kWarpRows + 4;  // keeps the writes in different banks
  static constexpr int kWarpWords = kTokens * kPitch;
  static constexpr int kBytes = Shape::kWarps * kWarpWords * 4;
};

// A lane has Width adjacent rows of the weight, for a few tokens.
template <class Element, class Shape, int Width>
class WarpEpilogue {
 public:
  // `matrix` of the result gets `tokens` tokens from `first_token`, and the tile's rows from `top`.
  __device__ __forceinline__ static void run(const Finish& finish, const typename Shape::Sums& sums, uint32_t* staging,
                                             int matrix, int first_token, int tokens, int top) {
    const int own_row = lane() % kLanesAcross * Width;
    const int own_token = lane() / kLanesAcross;
    const int row = top + Shape::first_row(0, 0) + own_row;
    const bool has_row = row < finish.out.columns;
    const bool exact = kIntegers && finish.out.dtype == DType::int32;
    uint32_t bias[Width] = {};
    float scale[Width] = {};
#pragma unroll
    for (int n = 0; n < Width; ++n) {
      if (finish.bias && has_row) bias[n] = __float_as_uint(finish.bias.load<float>(0, 0, row + n));
      if (kIntegers && has_row) scale[n] = finish.weight_scale.load<float>(0, 0, row + n);
    }

#pragma unroll 1
    for (int chunk = 0; chunk * kChunk < tokens; ++chunk) {
      __syncwarp();
      stage(sums, staging, chunk);
      __syncwarp();
      const int token = first_token + chunk * kChunk + own_token;
      const int remaining = has_row ? tokens - chunk * kChunk - own_token : 0;
      Run results[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        results[pass] = *reinterpret_cast<const Run*>(staging + (own_token + pass * kTokenStep) * kPitch + own_row);
      }
      const auto each = [&](const auto& change) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
          for (int n = 0; n < Width; ++n) results[pass].item[n] = change(results[pass].item[n], pass, n);
        }
      };
      const auto as_int = [](float x) { return __float_as_int(x); };
      if (exact) {
        each([&](float z, int, int n) { return __uint_as_float(__float_as_uint(z) + bias[n]); });
      } else if constexpr (kIntegers) {
        float x_scale[kPasses];
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          x_scale[pass] = pass * kTokenStep < remaining ? finish.x_scale.load<float>(0, 0, token + pass * kTokenStep) : 0;
        }
        each([&](float z, int pass, int n) {
          return static_cast<float>(as_int(z)) * x_scale[pass] * scale[n] + __uint_as_float(bias[n]);
        });
      } else {
        each([&](float z, int, int n) { return z + __uint_as_float(bias[n]); });
      }
      if (finish.pre_activation) write(finish.pre_activation, results, matrix, token, row, remaining);
      const auto activate_all = [&](Activation activation) {
        each([&](float z, int, int) { return activate<ScalarMath<float>>(activation, z); });
      };
      if (finish.activation == Activation::relu) {
        exact ? each([&](float z, int, int) { return __int_as_float(max(as_int(z), 0)); }) : activate_all(Activation::relu);
      } else if (finish.activation == Activation::gelu) {
        activate_all(Activation::gelu);
      } else if (finish.activation == Activation::silu) {
        activate_all(Activation::silu);
      }
      write(finish.out, results, matrix, token, row, remaining);
    }
  }

 private:
  static constexpr bool kIntegers = std::is_same_v<Element, int8_t>;
  static constexpr int kChunk = Staging<Shape>::kTokens;
  static constexpr int kPitch = Staging<Shape>::kPitch;
  static constexpr int kLanesAcross = Shape::kWarpRows / Width;
  static constexpr int kTokenStep = kWarp / kLanesAcross;
  static constexpr int kPasses = kChunk / kTokenStep;

  // Exact results are the bits of int32_t.
  struct alignas(4 * Width) Run {
    float item[Width];
  };

  // Registers cannot be indexed, so a search finds the chunk's.
  template <int First = 0, int End = Shape::kTokens / kChunk>
  __device__ __forceinline__ static void stage(const typename Shape::Sums& sums, uint32_t* staging, int chunk) {
    if constexpr (End - First > 1) {
      constexpr int kMiddle = (First + End) / 2;
      chunk < kMiddle ? stage<First, kMiddle>(sums, staging, chunk) : stage<kMiddle, End>(sums, staging, chunk);
    } else {
      const unsigned own = shared_address(staging + lane() % 4 * 2 * kPitch + lane() / 4);
#pragma unroll
      for (int block = 0; block < Shape::kBlocks; ++block) {
#pragma unroll
        for (int n = 0; n < kChunk / 2; ++n) {
          const int word = (n / 4 * 8 + n % 2) * kPitch + 8 * (block + Shape::kBlocks * (n / 2 % 2));
          // As plain stores, the branches would be merged into one that indexes the sums in local memory.
          asm volatile("st.shared.u32 [%0], %1; // chunk %2" ::"r"(own + 4 * word),
                       "r"(sums[block][First * kChunk / 2 + n]), "n"(First)
                       : "memory");
        }
      }
    }
  }

  template <class T>
  __device__ __forceinline__ static void write_as(const AnyMatrices& target, const Run (&results)[kPasses], int matrix,
                                                  int token, int row, int remaining) {
    T* next = &target.as<T>()(matrix, token, row);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, next += kTokenStep * target.row_stride) {
      const float(&z)[Width] = results[pass].item;
      if (pass * kTokenStep >= remaining) continue;
      if constexpr (sizeof(T) == 4) {
        *reinterpret_cast<Run*>(next) = results[pass];
      } else if constexpr (Width == 4) {
        *reinterpret_cast<uint2*>(next) = {pack_pair<T>(z[0], z[1]), pack_pair<T>(z[2], z[3])};
      } else {
        next->bits = static_cast<uint16_t>(pack_pair<T>(z[0], 0));
      }
    }
  }

  __device__ __forceinline__ static void write(const AnyMatrices& target, const Run (&results)[kPasses], int matrix,
                                               int token, int row, int remaining) {
    if (!is_half(target.dtype)) return write_as<float>(target, results, matrix, token, row, remaining);
    if (kIntegers ? target.dtype == DType::float16 : std::is_same_v<Element, Float16>) {
      return write_as<Float16>(target, results, matrix, token, row, remaining);
    }
    write_as<BFloat16>(target, results, matrix, token, row, remaining);
  }
};

}  // namespace sparring::cuda::linear
