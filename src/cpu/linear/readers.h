// The ways that a weight gets from memory into vectors. A Reader has:
//
//   kSpan                  the most columns that one cursor walks along
//   cursor(row, column)    from a multiple of 128 columns; next() gives the Step for the next 32
//   whole_columns()        how far `next` may go; beyond that, edge(row, column) gives a Step
//   place_of(column)       where x's column must lie to meet its weight
//
// A Step has dense(n), its vector n with the zeros put back. It also has kTerms vectors of terms, which may leave zeros
// out: weights(n) times inputs(x, n).
#pragma once

#include "core/linear/problems.h"
#include "cpu/base/widen.h"

namespace sparring::SPARRING_BACKEND {

inline constexpr int kStepColumns = 32;
// Rows are too short for the hardware to see them coming, so a cursor asks for the same columns of a later row.
inline constexpr int kRowsAhead = 8;

// Into L2, which can have more lines on their way than L1.
SPARRING_INLINE void prefetch_ahead(const void* pointer, int64_t bytes, size_t length = 1) {
  for (size_t byte = 0; byte < length; byte += 64)
    __builtin_prefetch(static_cast<const char*>(pointer) + bytes + byte, 0, 2);
}

// The Step whose terms are its dense vectors.
template <class Derived, class T>
struct DenseTerms {
  static constexpr int kTerms = kStepColumns / kLanes<T>;
  [[nodiscard]] SPARRING_INLINE Vec<T> weights(int n) const { return static_cast<const Derived*>(this)->dense(n); }
  SPARRING_INLINE static Vec<T> inputs(const T* x, int n) { return load(x + n * kLanes<T>); }
};

// AVX2's controls for the four values of each byte of codes, because its shifts by a vector are slow.
template <class Element>
alignas(64) inline constexpr auto kPicks = [] {
  std::array<std::array<uint32_t, 4>, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    for (uint32_t slot = 0; slot < 4; ++slot) {
      const uint32_t column = slot / 2 * 4 + ((byte ^ Sparse24Layout::kCodeFlip) >> 2 * slot & 3);
      table[byte][slot] = std::is_same_v<Element, BFloat16> ? 0x01008080 + column * 0x02020000 : column;
    }
  }
  return table;
}();

template <class Element_>
struct Sparse24Reader {
  using Element = Element_;
  using T = ComputeOf<Element>;
  static constexpr int64_t kSpan = 4096;
  static constexpr int kWidth = kLanes<T>;

  struct Step {
    static constexpr int kTerms = kStepColumns / 2 / kWidth;
    const Element* values;
    uint32_t codes;  // as stored

    [[nodiscard]] SPARRING_INLINE Vec<T> weights(int n) const { return widen(values + n * kWidth); }

    // The codes pick each value's column: a permutation of two vectors of x.
    SPARRING_INLINE Vec<T> inputs(const T* x, int n) const {
      x += 2 * n * kWidth;
      if constexpr (kVectorBytes == 16 || (kVectorBytes == 32 && sizeof(T) == 8)) {
        const uint32_t own = (codes ^ Sparse24Layout::kCodeFlip) >> 2 * n * kWidth;
        return [&]<size_t... Lane>(std::index_sequence<Lane...>) __attribute__((always_inline)) {
          return Vec<T>{x[Lane / 2 * 4 + (own >> 2 * Lane & 3)]...};
        }(std::make_index_sequence<kWidth>{});
      } else {
#if defined(__AVX512F__)
        const Ints<T> lanes = lane_numbers<T>();
        const Ints<T> shifted = (Ints<T>{} + static_cast<Int<T>>(codes)) >> (2 * lanes + 2 * n * kWidth);
        const auto picks = reinterpret_bits<__m512i>((shifted & 3) ^ ((lanes & 1) + (lanes >> 1) * 4));
        if constexpr (sizeof(T) == 4) return _mm512_permutex2var_ps(load(x), picks, load(x + kWidth));
        if constexpr (sizeof(T) == 8) return _mm512_permutex2var_pd(load(x), picks, load(x + kWidth));
#elif defined(__AVX2__)
        // Permutations within halves are the quick ones, so `place_of` has swapped the middle two of each four groups.
        const auto* table = reinterpret_cast<const __m128i*>(kPicks<Element>.data());
        const __m256i picks =
            _mm256_loadu2_m128i(table + (codes >> (16 * n + 8) & 255), table + (codes >> 16 * n & 255));
        if constexpr (std::is_same_v<Element, BFloat16>) {
          // A half holds both of its groups, and one shuffle picks from them and widens.
          const __m256i packed =
              _mm256_packus_epi32(_mm256_srli_epi32(reinterpret_bits<__m256i>(load(x)), 16),
                                  _mm256_srli_epi32(reinterpret_bits<__m256i>(load(x + kWidth)), 16));
          return reinterpret_bits<Vec<T>>(_mm256_shuffle_epi8(packed, picks));
        }
        return _mm256_blend_ps(_mm256_permutevar_ps(load(x), picks), _mm256_permutevar_ps(load(x + kWidth), picks),
                               0xcc);
#endif
      }
    }

    [[nodiscard]] SPARRING_INLINE Vec<T> dense(int n) const {
      const uint32_t plain = codes ^ Sparse24Layout::kCodeFlip;
      if constexpr (kVectorBytes == 16) {
        const Vec<T> pairs = widen(values + n * kWidth / 4 * 2 / kWidth * kWidth);
        const int slot = n * kWidth / 4 * 2;
        T group[4] = {};
        for (int own = slot; own < slot + 2; ++own) group[plain >> 2 * own & 3] = pairs[own % kWidth];
        return load(group + n * kWidth % 4);
      } else {
        return n % 2 == 0 ? spread<0>(plain, n) : spread<kWidth / 2>(plain, n);
      }
    }

    // The values from lane First on, each at its column.
    template <int First>
    [[nodiscard]] SPARRING_INLINE Vec<T> spread(uint32_t plain, int n) const {
      const Vec<T> pairs = weights(n / 2);
      const Ints<T> lanes = lane_numbers<T>();
      const Ints<T> nibbles = (Ints<T>{} + static_cast<Int<T>>(plain)) >> ((lanes & ~3) + n * kWidth);
      return [&]<size_t... Lane>(std::index_sequence<Lane...>) __attribute__((always_inline)) {
        const Vec<T> first = __builtin_shufflevector(pairs, pairs, (First + Lane / 4 * 2)...);
        const Vec<T> second = __builtin_shufflevector(pairs, pairs, (First + Lane / 4 * 2 + 1)...);
        return (nibbles & 3) == (lanes & 3) ? first : (nibbles & 12) == (lanes & 3) * 4 ? second : Vec<T>{};
      }(std::make_index_sequence<kWidth>{});
    }
  };

  struct Cursor {
    const Element* values;
    const char* codes;
    int64_t values_ahead, codes_ahead;
    int to_next = sizeof(uint32_t);  // bytes, to the other half of a word or to the next word

    SPARRING_INLINE Step next() {
      constexpr int kWordPitch = Sparse24Layout::kBandRows * sizeof(uint64_t);
      Step step{values, 0};
      memcpy(&step.codes, codes, sizeof step.codes);
      prefetch_ahead(values, values_ahead, kStepColumns / 2 * sizeof(Element));
      prefetch_ahead(codes, codes_ahead);
      values += kStepColumns / 2;
      codes += to_next;
      to_next = kWordPitch - to_next;
      return step;
    }
  };

  AnyWeight weight;

  [[nodiscard]] SPARRING_INLINE Cursor cursor(int64_t row, int64_t column) const {
    const Sparse24Layout layout = weight.sparse24();
    return {static_cast<const Element*>(weight.values.data) + row * layout.pitch() + column / 2,
            static_cast<const char*>(weight.pattern.data) + layout.word_at(row, column) * sizeof(uint64_t),
            kRowsAhead * layout.pitch() * int64_t{sizeof(Element)},
            layout.words_across() * Sparse24Layout::kBandRows * int64_t{sizeof(uint64_t)}};
  }
  [[nodiscard]] int64_t whole_columns() const { return round_up(weight.columns, kStepColumns); }
  static int64_t place_of(int64_t column, bool for_terms) {
    if (!for_terms || kVectorBytes != 32 || sizeof(T) != 4) return column;
    return (column & ~12) | (column & 4) << 1 | (column & 8) >> 1;
  }
};

// Loads as many values as `bits` has set in its low lanes' places, and puts them in those lanes.
template <class Element>
SPARRING_INLINE auto spread_kept(const Element* values, uint32_t bits) {
  using T = ComputeOf<Element>;
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return Vec<T>(_mm512_maskz_expand_ps(bits, widen(values)));
  if constexpr (sizeof(T) == 8) return Vec<T>(_mm512_maskz_expand_pd(bits, widen(values)));
#else
  // For each set of bits: the 32-bit word that each word takes, or -1 for 0.
  constexpr int kWords = kLanes<float>;
  constexpr int kParts = kWords / kLanes<T>;
  struct alignas(kVectorBytes) Picks {
    int32_t word[kWords];
  };
  static constexpr auto kTable = [] {
    std::array<Picks, 1U << kLanes<T>> table{};
    for (unsigned set = 0; set < table.size(); ++set) {
      for (int word = 0, taken = 0; word < kWords; ++word) {
        table[set].word[word] = (set >> word / kParts & 1) != 0 ? taken++ : -1;
      }
    }
    return table;
  }();
  const auto picks = reinterpret_bits<Ints<float>>(kTable[bits % kTable.size()]);
  const auto words = reinterpret_bits<Vec<float>>(widen(values));
#if defined(__AVX2__)
  const Vec<float> moved = _mm256_permutevar8x32_ps(words, reinterpret_bits<__m256i>(picks));
#else
  const Vec<float> moved{words[picks[0] & 3], words[picks[1] & 3], words[picks[2] & 3], words[picks[3] & 3]};
#endif
  return reinterpret_bits<Vec<T>>(picks < 0 ? Vec<float>{} : moved);
#endif
}

template <class Element_>
struct BitmapReader {
  using Element = Element_;
  using T = ComputeOf<Element>;
  static constexpr int64_t kSpan = BitmapTile::kColumns;

  struct Step : DenseTerms<Step, T> {
    const Element* values;
    uint32_t bits;

    [[nodiscard]] SPARRING_INLINE Vec<T> dense(int n) const {
      const int earlier = n * kLanes<T>;
      return spread_kept(values + count_bits(bits & ((1U << earlier) - 1)), bits >> earlier);
    }
  };

  struct Cursor {
    const Element* values;
    const uint32_t* bits;

    SPARRING_INLINE Step next() {
      const Step step{{}, values, *bits++};
      prefetch_ahead(values, 4096);
      values += count_bits(step.bits);
      return step;
    }
  };

  AnyWeight weight;

  [[nodiscard]] SPARRING_INLINE Cursor cursor(uint64_t row, int64_t column) const {
    const BitmapTile& tile = weight.bitmap().tile_at(weight.pattern.data, row, column);
    row %= BitmapTile::kRows;
    prefetch_ahead(tile.bits[row], sizeof(BitmapTile));
    const uint64_t start = tile.start_of(row), kept = weight.kept();
    const bool is_inside = start <= kept && (kept - start >= kSpan || kept - start >= count_row(tile.bits[row]));
    static constexpr uint32_t kNoBits[4] = {};
    const auto* values = static_cast<const Element*>(weight.values.data);
    return __builtin_expect(is_inside, 1) ? Cursor{values + start, tile.bits[row]} : Cursor{values, kNoBits};
  }
  __attribute__((noinline)) static uint64_t count_row(const uint32_t* bits) {
    return count_bits(bits[0]) + count_bits(bits[1]) + count_bits(bits[2]) + count_bits(bits[3]);
  }
  [[nodiscard]] int64_t whole_columns() const { return round_up(weight.columns, kSpan); }
  static int64_t place_of(int64_t column, bool /*for_terms*/) { return BitmapTile::place_of(column); }
};

// Mark is uint8_t for a mask that selects, and Element for one that multiplies.
template <class Element_, class Mark>
struct MaskedReader {
  using Element = Element_;
  using T = ComputeOf<Element>;
  static constexpr int64_t kSpan = 4096;

  struct Step : DenseTerms<Step, T> {
    const Element* values;
    const Mark* marks;

    [[nodiscard]] SPARRING_INLINE Vec<T> dense(int n) const {
      const Vec<T> all = widen(values + n * kLanes<T>);
      if constexpr (std::is_same_v<Mark, Element>) {
        return all * widen(marks + n * kLanes<T>);
      } else {
        // 0 or less, in the place of a comparison that the baseline lacks for 64-bit lanes
        const Ints<T> negated = -widen_integers<T>(marks + n * kLanes<T>);
        return reinterpret_bits<Vec<T>>(reinterpret_bits<Ints<T>>(all) & negated >> 8);
      }
    }
  };

  struct Cursor {
    const Element* values;
    const Mark* marks;
    int64_t values_ahead, marks_ahead;

    SPARRING_INLINE Step next() {
      const Step step{{}, values, marks};
      prefetch_ahead(values, values_ahead, kStepColumns * sizeof(Element));
      prefetch_ahead(marks, marks_ahead, kStepColumns * sizeof(Mark));
      values += kStepColumns;
      marks += kStepColumns;
      return step;
    }
  };

  // A copy of a Step that is short or strided.
  struct Edge {
    Element values[kStepColumns] = {};
    Mark marks[kStepColumns] = {};
    [[nodiscard]] SPARRING_INLINE Step step() const { return {{}, values, marks}; }
  };

  AnyWeight weight;

  [[nodiscard]] SPARRING_INLINE Cursor cursor(int64_t row, int64_t column) const {
    return {&weight.values.as<const Element>()(0, row, column), &weight.pattern.as<const Mark>()(0, row, column),
            kRowsAhead * weight.values.row_stride * int64_t{sizeof(Element)},
            kRowsAhead * weight.pattern.row_stride * int64_t{sizeof(Mark)}};
  }
  [[nodiscard]] int64_t whole_columns() const {
    const bool contiguous = weight.values.column_stride == 1 && weight.pattern.column_stride == 1;
    return contiguous ? weight.columns / kStepColumns * kStepColumns : 0;
  }
  [[nodiscard]] __attribute__((noinline)) Edge edge(int64_t row, int64_t column) const {
    Edge copy;
    const Cursor start = cursor(row, column);
    for (int n = 0; n < std::min<int64_t>(kStepColumns, weight.columns - column); ++n) {
      copy.values[n] = start.values[n * weight.values.column_stride];
      copy.marks[n] = start.marks[n * weight.pattern.column_stride];
    }
    return copy;
  }
  static int64_t place_of(int64_t column, bool /*for_terms*/) { return column; }
};

template <class Reader>
concept HasEdges = requires { typename Reader::Edge; };

// The columns that a reader's steps cover.
template <class Reader>
int64_t covered_columns(const Reader& reader) {
  return std::max(reader.whole_columns(), round_up(reader.weight.columns, kStepColumns));
}

// Calls visit(steps, column) for the steps of `Rows` rows from `first` to `end`, at most `kSpan` apart. The last row
// stands in for those beyond it.
template <int Rows, class Reader, class Visit>
SPARRING_INLINE void for_each_step(const Reader& reader, int64_t top, int64_t first, int64_t end, const Visit& visit) {
  [&]<size_t... Row>(std::index_sequence<Row...>) __attribute__((always_inline)) {
    const int64_t rows[] = {std::min<int64_t>(top + Row, reader.weight.rows - 1)...};
    typename Reader::Cursor cursors[] = {reader.cursor(rows[Row], first)...};
    const int64_t whole = std::min(end, reader.whole_columns());
    int64_t column = first;
    for (; column < whole; column += kStepColumns) visit(std::array{cursors[Row].next()...}, column);
    if constexpr (HasEdges<Reader>) {
      for (; column < end; column += kStepColumns) {
        const typename Reader::Edge edges[] = {reader.edge(rows[Row], column)...};
        visit(std::array{edges[Row].step()...}, column);
      }
    }
  }(std::make_index_sequence<Rows>{});
}

// Writes a row's dense vectors from `first` to `end`, in the reader's order of columns.
template <class Reader>
SPARRING_INLINE void read_dense(const Reader& reader, int64_t row, int64_t first, int64_t end,
                                typename Reader::T* target) {
  using T = typename Reader::T;
  for (int64_t start = first; start < end; start += Reader::kSpan) {
    for_each_step<1>(reader, row, start, std::min(start + Reader::kSpan, end),
                     [&](const auto& steps, int64_t column) __attribute__((always_inline)) {
#pragma GCC unroll 8
                       for (int n = 0; n < kStepColumns / kLanes<T>; ++n) {
                         store(target + (column - first) + n * kLanes<T>, steps[0].dense(n));
                       }
                     });
  }
}

template <class Visit>
void with_reader(const AnyWeight& weight, const Visit& visit) {
  with_weight_type(weight.values.dtype, [&]<class Element>(Element) {
    if (weight.format == Format::sparse24) return visit(Sparse24Reader<Element>{weight});
    if constexpr (!std::is_integral_v<Element>) {
      if (weight.format == Format::bitmap) return visit(BitmapReader<Element>{weight});
      if (weight.pattern.dtype == DType::boolean) return visit(MaskedReader<Element, uint8_t>{weight});
      visit(MaskedReader<Element, Element>{weight});
    }
  });
}

}  // namespace sparring::SPARRING_BACKEND
