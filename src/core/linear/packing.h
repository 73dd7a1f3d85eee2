// The steps of packing and storing a weight. Each is a job: a back end calls job(row, column) once for each element of
// job.shape(), in any order. They move bits, so one copy of each serves every dtype.
#pragma once

#include <variant>

#include "core/linear/formats.h"

namespace sparring::packing {

// A matrix's elements as unsigned integers.
class Bits {
 public:
  Bits() = default;
  explicit Bits(const AnyMatrices& matrices)
      : matrices_(matrices),
        size_(static_cast<int>(size_of(matrices.dtype))),
        sign_(is_float(matrices.dtype) ? uint64_t{1} << (8 * size_ - 1) : 0) {}

  SPARRING_INLINE explicit operator bool() const { return static_cast<bool>(matrices_); }
  [[nodiscard]] SPARRING_INLINE int64_t columns() const { return matrices_.columns; }
  [[nodiscard]] SPARRING_INLINE bool is_zero(int64_t row, int64_t column) const {
    return (get(row, column) & ~sign_) == 0;
  }
  [[nodiscard]] SPARRING_INLINE uint64_t get(int64_t row, int64_t column) const {
    return size_ == 1   ? at<uint8_t>(row, column)
           : size_ == 2 ? at<uint16_t>(row, column)
           : size_ == 4 ? at<uint32_t>(row, column)
                        : at<uint64_t>(row, column);
  }
  SPARRING_INLINE void set(int64_t row, int64_t column, uint64_t bits) const {
    if (size_ == 1) at<uint8_t>(row, column) = static_cast<uint8_t>(bits);
    if (size_ == 2) at<uint16_t>(row, column) = static_cast<uint16_t>(bits);
    if (size_ == 4) at<uint32_t>(row, column) = static_cast<uint32_t>(bits);
    if (size_ == 8) at<uint64_t>(row, column) = bits;
  }

 private:
  template <class T>
  [[nodiscard]] SPARRING_INLINE T& at(int64_t row, int64_t column) const {
    return matrices_.as<T>()(0, row, column);
  }

  AnyMatrices matrices_;
  int size_ = 1;
  uint64_t sign_ = 0;
};

// A checked `WeightSource`.
struct Source {
  int64_t rows = 0;
  int64_t columns = 0;
  bool is_stored = false;
  Bits values;
  Bits mask;  // the bitmask, if it is stored
  Bits row_offsets;

  // A bit for each of 8 columns, from a multiple of 8. Only a faulty bitmask has bits set beyond the last column.
  [[nodiscard]] SPARRING_INLINE uint32_t kept_of_eight(int64_t row, int64_t column) const {
    if (row >= rows || column >= columns) return 0;
    if (is_stored) return static_cast<uint32_t>(mask.get(row, column / 8));
    const Bits& marks = mask ? mask : values;
    uint32_t kept = 0;
    for (int n = 0; n < at_most<int64_t>(columns - column, 8); ++n)
      kept |= uint32_t{!marks.is_zero(row, column + n)} << n;
    return kept;
  }
};

enum class Fault { group_count, bit_beyond_row, value_beyond_row, row_offset, pattern };

// Keeps the first fault in row-major order.
struct FaultLog {
  static constexpr int kKinds = 8;
  static constexpr int64_t kNone = int64_t{1} << 62;

  int64_t* first;
  int64_t pitch;

  SPARRING_INLINE void report(Fault fault, int64_t row, int64_t column) const {
    const int64_t code = (row * pitch + column) * kKinds + static_cast<int>(fault);
#ifdef __CUDA_ARCH__
    atomicMin(reinterpret_cast<long long*>(first), code);
#else
    int64_t seen = __atomic_load_n(first, __ATOMIC_RELAXED);
    while (code < seen && !__atomic_compare_exchange_n(first, &seen, code, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
#endif
  }
};

struct ChooseTwoOfFour {
  AnyMatrices scores;
  Matrices<uint8_t> mask;

  [[nodiscard]] Shape shape() const { return {1, scores.rows, ceil_div(scores.columns, 4)}; }
  SPARRING_INLINE void operator()(int64_t row, int64_t group) const {
    switch (scores.dtype) {
      case DType::float64:
        return choose<double>(row, 4 * group);
      case DType::int64:
        return choose<int64_t>(row, 4 * group);
      case DType::int32:
        return choose<int32_t>(row, 4 * group);
      case DType::int8:
        return choose<int8_t>(row, 4 * group);
      case DType::uint8:
      case DType::boolean:
        return choose<uint8_t>(row, 4 * group);
      default:
        return choose<float>(row, 4 * group);
    }
  }

 private:
  template <class T>
  SPARRING_INLINE void choose(int64_t row, int64_t column) const {
    const int64_t width = scores.columns - column;
    T score[4] = {};
    int beaten[4] = {};
    SPARRING_UNROLL
    for (int n = 0; n < 4; ++n) {
      if (n >= width) continue;
      score[n] = scores.load<T>(0, row, column + n);
      SPARRING_UNROLL
      for (int earlier = 0; earlier < n; ++earlier) {
        const bool wins = !(score[n] <= score[earlier]) & !is_nan(score[earlier]);
        beaten[earlier] += wins;
        beaten[n] += !wins;
      }
    }
    SPARRING_UNROLL
    for (int n = 0; n < 4; ++n) {
      if (n < width) mask(0, row, column + n) = beaten[n] < 2;
    }
  }
};

// 2:4. A group that keeps fewer than two entries is made up with zeros, at its lowest free columns.
struct MarkPairs {
  Source source;
  AnyWeight packed;
  FaultLog faults;

  [[nodiscard]] Shape shape() const {
    return {1, packed.sparse24().bands() * Sparse24Layout::kBandRows, packed.sparse24().words_across()};
  }
  SPARRING_INLINE void operator()(int64_t row, int64_t word) const {
    // The stored nibble for each set of kept bits, from 0000 up.
    constexpr uint64_t kNibbles = 0x000a09880dcc0000;
    uint64_t nibbles = 0;
    for (int offset = 0; offset < Sparse24Layout::kWordColumns; offset += 8) {
      const int64_t column = word * Sparse24Layout::kWordColumns + offset;
      const uint32_t kept = source.kept_of_eight(row, column);
      for (int shift = 0; shift < 8; shift += 4) {
        const uint32_t group = kept >> shift & 15;
        if (row < source.rows) check(row, column + shift, group);
        nibbles |= (kNibbles >> 4 * group & 15) << (offset + shift);
      }
    }
    static_cast<uint64_t*>(packed.pattern.data)[packed.sparse24().word_at(row, word * Sparse24Layout::kWordColumns)] =
        nibbles;
  }

 private:
  SPARRING_INLINE void check(int64_t row, int64_t column, uint32_t group) const {
    const int count = count_bits(group);
    const int64_t width = source.columns - column;
    if (width <= 0) {
      if (count > 0) faults.report(Fault::bit_beyond_row, row, column);
    } else if (source.is_stored ? count != 2 : count > 2) {
      faults.report(Fault::group_count, row, column);
    } else if (source.is_stored && width < 4) {
      for (int slot = count_bits(group & ((1U << width) - 1)); slot < 2; ++slot) {
        if (!source.values.is_zero(row, column / 2 + slot)) faults.report(Fault::value_beyond_row, row, column);
      }
    }
  }
};

// The four values of 8 columns.
struct GatherPairs {
  Source source;
  AnyWeight packed;
  Bits values;

  [[nodiscard]] Shape shape() const { return {1, packed.rows, packed.sparse24().pitch() / 4}; }
  SPARRING_INLINE void operator()(int64_t row, int64_t eighth) const {
    const Sparse24Layout layout = packed.sparse24();
    const uint32_t codes = layout.codes_at(packed.pattern.data, row, 8 * eighth);
    const uint32_t kept = source.kept_of_eight(row, 8 * eighth);
    for (int slot = 0; slot < 4; ++slot) {
      const uint32_t offset = slot / 2 * 4 + (codes >> 2 * slot & 3);
      const int64_t column = source.is_stored ? 4 * eighth + slot : 8 * eighth + offset;
      values.set(0, row * layout.pitch() + 4 * eighth + slot,
                 (kept >> offset & 1) != 0 ? source.values.get(row, column) : 0);
    }
  }
};

// A stored bitmap is sound if its first row starts at 0, and each row ends where the next starts.
struct CheckRows {
  Source source;
  FaultLog faults;

  [[nodiscard]] Shape shape() const { return {1, source.rows, 1}; }
  SPARRING_INLINE void operator()(int64_t row, int64_t /*column*/) const {
    uint64_t end = source.row_offsets.get(0, row);
    if (row == 0 && end != 0) faults.report(Fault::row_offset, 0, 0);
    for (int64_t column = 0; column < source.columns; column += 8) {
      const uint32_t kept = source.kept_of_eight(row, column);
      if (kept >> at_most<int64_t>(source.columns - column, 8) != 0) faults.report(Fault::bit_beyond_row, row, column);
      end += count_bits(kept);
    }
    const uint64_t next = row + 1 < source.rows ? source.row_offsets.get(0, row + 1) : source.values.columns();
    if (end != next) faults.report(Fault::row_offset, row + 1, 0);
  }
};

struct MarkBits {
  Source source;
  AnyWeight packed;

  [[nodiscard]] Shape shape() const {
    return {1, packed.bitmap().tiles_down() * BitmapTile::kRows, packed.bitmap().tiles_across()};
  }
  SPARRING_INLINE void operator()(int64_t row, int64_t tile) const {
    const int64_t left = tile * BitmapTile::kColumns;
    uint32_t words[4] = {};
    for (int offset = 0; offset < BitmapTile::kColumns; offset += 8) {
      const uint32_t kept = source.kept_of_eight(row, left + offset);
      for (int lane = 0; lane < 4; ++lane) words[lane] |= (kept >> 2 * lane & 3) << offset / 4;
    }
    uint32_t* bits = packed.bitmap().tile_at(packed.pattern.data, row, left).bits[row % BitmapTile::kRows];
    for (int lane = 0; lane < 4; ++lane) bits[lane] = words[lane];
  }
};

struct CountTiles {
  BitmapTile* tiles;
  int64_t count;

  [[nodiscard]] Shape shape() const { return {1, count, 1}; }
  SPARRING_INLINE void operator()(int64_t index, int64_t /*column*/) const {
    BitmapTile& tile = tiles[index];
    int total = 0;
    for (int row = 0; row < BitmapTile::kRows; ++row) {
      tile.row_start[row] = static_cast<uint16_t>(total);
      for (const uint32_t word : tile.bits[row]) total += count_bits(word);
    }
    tile.first = tile.count = total;
  }
};

// Replaces each number of a row by the sum of those before it.
struct SumEarlier {
  Matrices<int64_t> numbers;

  [[nodiscard]] Shape shape() const { return {1, 1, 1}; }
  SPARRING_INLINE void operator()(int64_t /*row*/, int64_t /*column*/) const {
    int64_t total = 0;
    for (int64_t n = 0; n < numbers.columns; ++n) {
      const int64_t number = numbers(0, 0, n);
      numbers(0, 0, n) = total;
      total += number;
    }
  }
};

// Moves a bitmap's values from a source or, if `outwards`, to its stored form.
struct MoveKept {
  Source other;
  AnyWeight packed;
  Bits values;
  bool outwards;

  [[nodiscard]] Shape shape() const { return {1, packed.rows, 1}; }
  SPARRING_INLINE void operator()(int64_t row, int64_t /*column*/) const {
    uint64_t next = other.is_stored ? other.row_offsets.get(0, row) : 0;
    for (int64_t column = 0; column < packed.columns; column += 8) {
      const BitmapTile& tile = packed.bitmap().tile_at(packed.pattern.data, row, column);
      const auto move = [&](int offset, int64_t at) {
        if (other.is_stored ? next >= static_cast<uint64_t>(other.values.columns()) : column + offset >= packed.columns)
          return;
        const auto own = static_cast<int64_t>(next++);
        if (outwards) return other.values.set(0, own, values.get(0, at));
        values.set(0, at, other.is_stored ? other.values.get(0, own) : other.values.get(row, column + offset));
      };
      tile.for_each_of_eight(row % BitmapTile::kRows, column % BitmapTile::kColumns, packed.kept(), move);
    }
  }
};

// Writes a row of the stored bitmask and, for a bitmap, the number of its bits in place of its offset.
struct WriteBitmask {
  AnyWeight packed;
  Source stored;

  [[nodiscard]] Shape shape() const { return {1, packed.rows, 1}; }
  SPARRING_INLINE void operator()(int64_t row, int64_t /*column*/) const {
    int64_t total = 0;
    for (int64_t column = 0; column < packed.columns; column += 8) {
      uint32_t kept = 0;
      if (packed.format == Format::sparse24) {
        const uint32_t codes = packed.sparse24().codes_at(packed.pattern.data, row, column);
        for (int slot = 0; slot < (column + 4 < packed.columns ? 4 : 2); ++slot) {
          kept |= 1U << (slot / 2 * 4 + (codes >> 2 * slot & 3));
        }
      } else {
        const BitmapTile& tile = packed.bitmap().tile_at(packed.pattern.data, row, column);
        for (int lane = 0; lane < 4; ++lane) {
          kept |= (tile.bits[row % BitmapTile::kRows][lane] >> column % BitmapTile::kColumns / 4 & 3) << 2 * lane;
        }
      }
      stored.mask.set(row, column / 8, kept);
      total += count_bits(kept);
    }
    if (stored.row_offsets) stored.row_offsets.set(0, row, total);
  }
};

// Checks a word of a 2:4 pattern, or a bitmap's tile, of a weight whose packing nobody saw.
struct CheckPattern {
  AnyWeight packed;
  FaultLog faults;

  [[nodiscard]] Shape shape() const {
    if (packed.format == Format::bitmap) return {1, packed.bitmap().tiles_down(), packed.bitmap().tiles_across()};
    return {1, packed.sparse24().bands() * Sparse24Layout::kBandRows, packed.sparse24().words_across()};
  }
  SPARRING_INLINE void operator()(int64_t down, int64_t across) const {
    const bool bitmap = packed.format == Format::bitmap;
    const int64_t row = bitmap ? down * BitmapTile::kRows : down;
    const int64_t column = across * (bitmap ? BitmapTile::kColumns : Sparse24Layout::kWordColumns);
    if (!(bitmap ? has_sound_tile(row, column) : has_sound_codes(row, column)))
      faults.report(Fault::pattern, row, column);
  }

 private:
  [[nodiscard]] SPARRING_INLINE bool has_sound_codes(int64_t row, int64_t column) const {
    for (int offset = 0; offset < Sparse24Layout::kWordColumns; offset += 4) {
      const uint32_t code = packed.sparse24().codes_at(packed.pattern.data, row, column + offset) & 15;
      if ((code & 3) >= code >> 2) return false;
    }
    return true;
  }

  [[nodiscard]] SPARRING_INLINE bool has_sound_tile(int64_t top, int64_t left) const {
    const BitmapTile& tile = packed.bitmap().tile_at(packed.pattern.data, top, left);
    uint32_t inside[4] = {};
    for (int64_t column = 0; column < at_most<int64_t>(packed.columns - left, BitmapTile::kColumns); ++column) {
      const int64_t place = BitmapTile::place_of(column);
      inside[place / 32] |= 1U << place % 32;
    }
    int count = 0;
    for (int row = 0; row < BitmapTile::kRows; ++row) {
      if (tile.row_start[row] != count) return false;
      for (int lane = 0; lane < 4; ++lane) {
        if ((tile.bits[row][lane] & ~(top + row < packed.rows ? inside[lane] : 0)) != 0) return false;
        count += count_bits(tile.bits[row][lane]);
      }
    }
    const auto* tiles = static_cast<const BitmapTile*>(packed.pattern.data);
    const bool is_last = &tile == tiles + packed.bitmap().tiles() - 1;
    const int64_t end = is_last ? packed.kept() : (&tile + 1)->first;
    return tile.count == count && end >= 0 && tile.first == end - count && (&tile != tiles || tile.first == 0);
  }
};

using Job = std::variant<ChooseTwoOfFour, MarkPairs, GatherPairs, CheckRows, MarkBits, CountTiles, SumEarlier, MoveKept,
                         WriteBitmask, CheckPattern>;

}  // namespace sparring::packing
