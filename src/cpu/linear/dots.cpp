// Linear layers in bfloat16 and int8, on the instructions of cpu/base/dots.h.
#include "cpu/base/dots.h"

#include "cpu/linear/epilogue.h"
#include "cpu/linear/kernels.h"
#include "cpu/linear/readers.h"

#ifdef __AVX512F__

namespace sparring::SPARRING_BACKEND::linear {
namespace {

using namespace dots;

// For each stored code, the byte shuffle that spreads a group's two values over its four columns.
template <class Group>
alignas(64) constexpr auto kSpreads = [] {
  constexpr int kSize = sizeof(Group) / 4;
  std::array<Group, 16> table{};
  for (unsigned stored = 0; stored < 16; ++stored) {
    const unsigned code = (stored ^ Sparse24Layout::kCodeFlip) & 15;
    for (unsigned byte = 0; byte < sizeof(Group); ++byte) {
      const unsigned column = byte / kSize, source = column == (code & 3)  ? byte % kSize
                                                     : column == code >> 2 ? kSize + byte % kSize
                                                                           : 0x80;
      table[stored] |= Group{source} << 8 * byte;
    }
  }
  return table;
}();

// The masked forms, because GCC 12 takes the plain ones' undefined lanes for a mistake.
template <class Element>
void read_sparse24(const AnyWeight& weight, int64_t top, int rows, int64_t first_word, int words, float* strip) {
  constexpr int kLineColumns = 64 / sizeof(Element), kWordPitch = Sparse24Layout::kBandRows;
  const Sparse24Layout layout = weight.sparse24();
  const int64_t column = first_word / kLineWords * kLineColumns, kept = layout.pitch() - column / 2;
  for (int row = 0; row < rows; ++row) {
    const Element* const values =
        static_cast<const Element*>(weight.values.data) + (top + row) * layout.pitch() + column / 2;
    const uint64_t* const codes = static_cast<const uint64_t*>(weight.pattern.data) + layout.word_at(top + row, column);
    for (int line = 0; line < words / kLineWords; ++line) {
      __m512i dense;
      if constexpr (sizeof(Element) == 1) {
        const __m256i pairs = _mm256_maskz_loadu_epi64(32 * line + 16 < kept ? 15 : 3, values + 32 * line);
        const auto both = _mm512_set1_epi64(static_cast<int64_t>(codes[line * kWordPitch]));
        const Ints<float> lanes = lane_numbers<float>();
        const auto own = reinterpret_bits<Words<float>>(
                             _mm512_maskz_permutexvar_epi32(-1, reinterpret_bits<__m512i>(lanes >> 3), both)) >>
                         (lanes & 7) * 4;
        const __m512i order = _mm512_maskz_permutexvar_epi32(-1, reinterpret_bits<__m512i>(own),
                                                             _mm512_load_si512(kSpreads<uint32_t>.data()));
        dense = _mm512_shuffle_epi8(_mm512_maskz_cvtepu16_epi32(-1, pairs),
                                    order | reinterpret_bits<__m512i>((lanes & 3) * 0x04040404)) ^
                _mm512_set1_epi8(-128);
      } else {
        const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values + 16 * line));
        const Ints<double> lanes = lane_numbers<double>();
        const Words<double> own = (Words<double>{} + codes[line / 2 * kWordPitch]) >> (lanes * 4 + line % 2 * 32);
        const __m512i order =
            _mm512_permutex2var_epi64(_mm512_load_si512(kSpreads<uint64_t>.data()), reinterpret_bits<__m512i>(own),
                                      _mm512_load_si512(kSpreads<uint64_t>.data() + 8));
        dense = _mm512_shuffle_epi8(_mm512_maskz_cvtepu32_epi64(-1, pairs),
                                    order | reinterpret_bits<__m512i>((lanes & 1) * 0x0808080808080808));
      }
      store(strip + row * kStripPitch + line * kLineWords, reinterpret_bits<Vec<float>>(dense));
    }
    prefetch_ahead(codes,
                   (layout.words_across() * 2 * kWordPitch + row / 2 % 8 * kWordPitch) * int64_t{sizeof(uint64_t)});
  }
}

template <class Reader>
void multiply_with(const Call& call, const Reader& reader, const Linear& problem) {
  using Element = typename Reader::Element;
  constexpr int kWordColumns = 4 / sizeof(Element);
  constexpr bool kIsSparse24 = std::is_same_v<Reader, Sparse24Reader<Element>>;
  const auto& [x, weight, epilogue] = problem;
  const int64_t words = round_up(covered_columns(reader) / kWordColumns, kLineWords);
  const int64_t length = round_up(ceil_div(x.rows, ceil_div(x.rows, kMostTokens)), kPanelTokens);
  const Panels panels = pack_panels(
      call, x, ceil_div(x.rows, kPanelTokens), words,
      [&](int64_t token) { return token < problem.x.rows ? token : -1; },
      [](int word) { return static_cast<int>(Reader::place_of(2 * word, false) / 2); });
  const Weights weights{[&](int64_t /*group*/, int64_t top, int rows, int64_t first, int count, float* strip) {
                          if constexpr (kIsSparse24) {
                            read_sparse24<Element>(problem.weight, top, rows, first, count, strip);
                          } else {
                            float wide[2 * kStripWords];
                            for (int row = 0; row < rows; ++row) {
                              read_dense(reader, top + row, 2 * first, 2 * (first + count), wide);
                              auto* const target = reinterpret_cast<Element*>(strip + row * kStripPitch);
                              for (int n = 0; n < 2 * count; n += kLanes<float>)
                                store_narrowed(target + n, load(wide + n));
                            }
                          }
                        },
                        [&](int64_t /*group*/, int64_t top, int rows, int64_t first, int count) {
                          if (!kIsSparse24) return Ahead{};
                          const int64_t pitch = problem.weight.sparse24().pitch() * int64_t{sizeof(Element)};
                          return Ahead{static_cast<const char*>(problem.weight.values.data) + top * pitch + 2 * first,
                                       pitch, rows, 2 * count};
                        }};
  dots::multiply(
      call, panels, ceil_div(x.rows, length), weight.rows,
      [&](int64_t group) {
        return std::pair(group * length / kPanelTokens, at_most(length, problem.x.rows - group * length));
      },
      weights,
      [&](int64_t group, int64_t top, const Matrices<const float>& sums) {
        finish_tile<float>(problem.epilogue.of(group * length, top, sums.rows, sums.columns), sizeof(Element) == 1,
                           sums);
      });
}

}  // namespace

void multiply_by_dots(const Call& call, const Linear& problem) {
  with_reader(problem.weight, [&]<class Reader>(const Reader& reader) {
    using Element = typename Reader::Element;
    if constexpr (std::is_same_v<Element, BFloat16> || std::is_same_v<Element, int8_t>)
      multiply_with(call, reader, problem);
  });
}

}  // namespace sparring::SPARRING_BACKEND::linear

#endif
