// How packed weights lie in memory, on every device and for every dtype.
#pragma once

#include "core/base/matrices.h"
#include "sparring/linear.h"

namespace sparring {

SPARRING_INLINE int count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

// Values: row-major, two for each group of 4 columns, with zeros up to a multiple of 16 in each row.
// Pattern: a 64-bit word for each 64 columns of a row, as [row / 16][column / 64][row % 16], so that a tile's words are
// a few long runs. A group's nibble is the tensor cores' code, first | second << 2, XOR 4: zero padding is then valid.
struct Sparse24Layout {
  static constexpr int kWordColumns = 64;
  static constexpr int kBandRows = 16;
  static constexpr uint32_t kCodeFlip = 0x44444444;

  int64_t rows;
  int64_t columns;

  [[nodiscard]] SPARRING_INLINE int64_t groups() const { return ceil_div(columns, 4); }
  [[nodiscard]] SPARRING_INLINE int64_t pitch() const { return round_up(2 * groups(), 16); }
  [[nodiscard]] SPARRING_INLINE int64_t bands() const { return ceil_div(rows, kBandRows); }
  [[nodiscard]] SPARRING_INLINE int64_t words_across() const { return ceil_div(columns, kWordColumns); }
  [[nodiscard]] SPARRING_INLINE int64_t words() const { return bands() * words_across() * kBandRows; }
  [[nodiscard]] SPARRING_INLINE int64_t word_at(uint64_t row, uint64_t column) const {
    return static_cast<int64_t>((row / kBandRows * words_across() + column / kWordColumns) * kBandRows +
                                row % kBandRows);
  }
  // The codes of the groups from `column` to the end of its word, lowest first.
  [[nodiscard]] SPARRING_INLINE uint32_t codes_at(const void* pattern, int64_t row, uint64_t column) const {
    const uint64_t word = static_cast<const uint64_t*>(pattern)[word_at(row, column)];
    return static_cast<uint32_t>(word >> column % kWordColumns) ^ kCodeFlip;
  }
};

// A bitmap's pattern is a row-major grid of these. Its values are those of each tile in turn, and a tile's are those of
// each row in turn, in the order of the row's bits.
//
// The bits of a row are not in column order. Word t has the columns 8 i + 2 t and 8 i + 2 t + 1, which are the ones
// that lane t of a quad feeds to a tensor core. So each lane walks through a run of values of its own, and never counts
// bits.
//
// A pattern may come from a damaged file, so whatever reads values checks that they exist.
struct alignas(16) BitmapTile {
  static constexpr int kRows = 64;
  static constexpr int kColumns = 128;
  // Zeros after the last value, so that whole vectors can be loaded.
  static constexpr int kSpareValues = 16;

  uint32_t bits[kRows][4];
  uint16_t row_start[kRows];  // from `first`
  int64_t first;              // the index of the tile's first value
  int64_t count;

  // The bit of a row that stands for a column. Columns of later tiles keep their multiple of 128.
  SPARRING_INLINE static int64_t place_of(int64_t column) {
    return (column & ~126) | (column & 6) << 4 | (column & 120) >> 2;
  }

  [[nodiscard]] SPARRING_INLINE uint64_t start_of(int row) const {
    return static_cast<uint64_t>(first) + row_start[row];
  }

  // Calls visit(column, index of its value) for the kept ones among 8 columns, from a multiple of 8. The weight
  // has `kept` values, and no index goes beyond the spare ones.
  template <class Visit>
  SPARRING_INLINE void for_each_of_eight(int row, int column, uint64_t kept, const Visit& visit) const {
    uint64_t run = start_of(row);
    const int shift = column / 4;
    SPARRING_UNROLL
    for (int lane = 0; lane < 4; ++lane) {
      const uint32_t word = bits[row][lane];
      const auto at = static_cast<int64_t>(at_most(run + count_bits(word & ((1U << shift) - 1)), kept));
      const uint32_t pair = word >> shift;
      if ((pair & 1) != 0) visit(2 * lane, at);
      if ((pair & 2) != 0) visit(2 * lane + 1, at + (pair & 1));
      run += count_bits(word);
    }
  }
};

struct BitmapLayout {
  int64_t rows;
  int64_t columns;

  [[nodiscard]] SPARRING_INLINE int64_t tiles_down() const { return ceil_div(rows, BitmapTile::kRows); }
  [[nodiscard]] SPARRING_INLINE int64_t tiles_across() const { return ceil_div(columns, BitmapTile::kColumns); }
  [[nodiscard]] SPARRING_INLINE int64_t tiles() const { return tiles_down() * tiles_across(); }
  [[nodiscard]] SPARRING_INLINE BitmapTile& tile_at(void* pattern, uint64_t row, uint64_t column) const {
    return static_cast<BitmapTile*>(pattern)[row / BitmapTile::kRows * tiles_across() + column / BitmapTile::kColumns];
  }
};

// A checked `Weight`. A masked one without a pattern is dense.
struct AnyWeight {
  Format format = Format::masked;
  int64_t rows = 0;
  int64_t columns = 0;
  AnyMatrices values;
  AnyMatrices pattern;

  static AnyWeight masked(const AnyMatrices& values, const AnyMatrices& mask = {}) {
    return {Format::masked, values.rows, values.columns, values, mask};
  }

  [[nodiscard]] SPARRING_INLINE Shape shape() const { return {1, rows, columns}; }
  [[nodiscard]] SPARRING_INLINE Sparse24Layout sparse24() const { return {rows, columns}; }
  [[nodiscard]] SPARRING_INLINE BitmapLayout bitmap() const { return {rows, columns}; }
  // Of a bitmap.
  [[nodiscard]] SPARRING_INLINE int64_t kept() const { return values.columns - BitmapTile::kSpareValues; }
};

AnyWeight check_weight(const Weight& weight);

}  // namespace sparring
