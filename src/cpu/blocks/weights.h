// Reads a weight block as vectors, whichever way it runs in memory, and float8 ones with their scales.
#pragma once

#include "cpu/blocks/groups.h"

namespace sparring::SPARRING_BACKEND::blocks {

// A byte's bits, moved into a float16's, are its value over this.
inline constexpr float kFloat8Factor = 256;

// `count` float8 numbers that lie `stride` apart, over kFloat8Factor, and zeros in the other lanes.
SPARRING_INLINE Vec<float> widen_float8(const int8_t* first, int64_t stride, int count) {
  using Bytes = int8_t __attribute__((vector_size(kVectorBytes / 4)));
  using Halves = int16_t __attribute__((vector_size(kVectorBytes / 2)));
  Bytes bytes{};
  if (stride == 1 && count == kLanes<float>) [[likely]] {
    memcpy(&bytes, first, sizeof bytes);
  } else {
    for (int lane = 0; lane < count; ++lane) bytes[lane] = first[lane * stride];
  }
#if defined(__AVX512F__)
  const auto wide = reinterpret_bits<Halves>(_mm256_cvtepi8_epi16(reinterpret_bits<__m128i>(bytes)));
#elif defined(__AVX2__)
  const auto wide = reinterpret_bits<Halves>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(reinterpret_bits<int64_t>(bytes))));
#else
  const auto wide = __builtin_convertvector(bytes, Halves);
#endif
  const Halves bits = (wide * 128 & ~0x4000) | ((wide & 0x7f) == 0x7f);
  return widen(reinterpret_bits<std::array<Float16, kLanes<float>>>(bits).data());
}

// The weight of one group. `scales` is absent unless it is float8.
struct GroupWeight {
  AnyMatrices values, scales;

  GroupWeight(const BlockProduct& problem, int64_t group)
      : values(problem.weight.at(group / problem.choices.in.blocks, group % problem.choices.in.blocks)),
        scales(problem.weight_scales.block(group, 0, 0, problem.weight_scales.rows, problem.weight_scales.columns)) {}

  [[nodiscard]] float scale_at(int64_t row, int64_t column) const {
    return kFloat8Factor * scales.load<float>(0, row / kScaleBlock, column / kScaleBlock);
  }

  // Calls visit(vector, row, k) on vectors that cover each row of a rectangle. `first` is a multiple of a vector.
  template <class Element, class Visit>
  SPARRING_INLINE void read(int64_t top, int64_t height, int64_t first, int64_t depth, const Visit& visit) const {
    using T = ComputeOf<Element>;
    const AnyMatrices block = values.block(0, top, first, height, depth);
    const bool along_rows = block.runs_along_rows();
    const AnyMatrices lines = along_rows ? block : block.transposed();
    const int64_t ahead = (along_rows ? 8 : kLanes<T>)*lines.row_stride;
    const auto cover = [&](const auto& read_line) __attribute__((always_inline)) {
      along_rows ? for_each_line_vector<T, false>(lines.rows, lines.columns, read_line, visit)
                 : for_each_line_vector<T, true>(lines.rows, lines.columns, read_line, visit);
    };
    if constexpr (std::is_same_v<T, float>) {
      if (scales) {
        return cover([&, bytes = lines.as<const int8_t>()](int64_t line, int64_t position, int lanes) {
          __builtin_prefetch(&bytes(0, line, position) + ahead);
          const Vec<T> vector = widen_float8(&bytes(0, line, position), bytes.column_stride, lanes);
          if (along_rows) return vector * scale_at(top + line, first + position);
          const auto in_block = static_cast<int>(kScaleBlock - (top + position) % kScaleBlock);
          return vector * (first_lanes<T>(in_block) ? splat(scale_at(top + position, first + line))
                                                    : splat(scale_at(top + position + lanes - 1, first + line)));
        });
      }
    }
    cover([typed = lines.as<const Element>(), ahead](int64_t line, int64_t position, int lanes) {
      __builtin_prefetch(&typed(0, line, position) + ahead);
      return widen(&typed(0, line, position), typed.column_stride, lanes);
    });
  }
};

}  // namespace sparring::SPARRING_BACKEND::blocks
