// Products on the processor's own dot-product instructions: AVX-512 VNNI and BF16, or AMX.
//
// A *word* is two bfloat16 or four int8 that are adjacent along the depth. The left operand, a weight, is read in
// *strips* of dense rows. The right one, the tokens, is packed once into *panels*, which hold each word of 16 tokens
// side by side. In int8 a strip holds its weights plus 128, without a sign. In bfloat16, subnormal numbers count as 0.
#pragma once

#include <functional>

#include "core/base/cpu_extensions.h"
#include "cpu/base/nest.h"

namespace sparring::SPARRING_BACKEND {

// Without this, nothing below is defined.
inline constexpr bool kMayHaveDots = kVectorBytes == 64;

inline bool has_dots(DType dtype) {
  return (dtype == DType::int8 && cpu_extension() >= CpuExtension::vnni) ||
         (dtype == DType::bfloat16 && cpu_extension() >= CpuExtension::bf16);
}

namespace dots {

inline constexpr int kPanelTokens = 16, kLineWords = 16;
inline constexpr int kStripRows = 32, kStripWords = 256, kStripPitch = kStripWords + kLineWords;
inline constexpr int kMostTokens = 256;

struct Panels {
  DType dtype;
  int64_t words;                // a multiple of kLineWords, with zeros beyond the depth
  Held<Matrices<float>> lines;  // [panel, word, token]. In int8 one more line has 128 times each token's sum.
};

// row_of(token) is a row of `x`, or negative for zeros. If given, order(n) is the place of word n within each 64.
Panels pack_panels(const Call& call, const AnyMatrices& x, int64_t panels, int64_t words,
                   const std::function<int64_t(int64_t)>& row_of, int (*order)(int) = nullptr);

// Runs of memory that the next strip will read.
struct Ahead {
  const char* first = nullptr;
  int64_t pitch = 0;
  int rows = 0, bytes = 0;
};

struct Weights {
  // read(group, top, rows, first word, words, strip)
  std::function<void(int64_t, int64_t, int, int64_t, int, float*)> read;
  // ahead(group, top, rows, first word, words)
  std::function<Ahead(int64_t, int64_t, int, int64_t, int)> ahead;
};

// Multiplies each of some groups of tokens by its weight. group_at(group) gives its first panel, and up to
// kMostTokens tokens.
// finish(group, top, sums) gets [token, row] for the rows from `top`, as floats or the bits of int32_t.
void multiply(const Call& call, const Panels& panels, int64_t groups, int64_t rows,
              const std::function<std::pair<int64_t, int64_t>(int64_t)>& group_at, const Weights& weights,
              const std::function<void(int64_t, int64_t, const Matrices<const float>&)>& finish);

}  // namespace dots
}  // namespace sparring::SPARRING_BACKEND
