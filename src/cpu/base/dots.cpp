// The instructions are spelled out, so that the compiler cannot use them anywhere else.
#include "cpu/base/dots.h"

#ifdef __AVX512F__

namespace sparring::SPARRING_BACKEND::dots {
namespace {

using DotLine = Vec<float>;
constexpr int kMostRows = 8 * kStripRows, kSumsPitch = kMostTokens + kPanelTokens;

template <bool IsInteger>
SPARRING_INLINE void add_dots(DotLine& sums, DotLine weights, DotLine tokens) {
  if constexpr (IsInteger) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(tokens));
  } else {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(tokens));
  }
}

// Spreads its requests over a strip's steps, so that they never fill the queue.
class Prefetcher {
 public:
  Prefetcher(const Ahead& ahead, int steps)
      : ahead_(ahead), each_(ceil_div(ahead.rows * ceil_div(ahead.bytes, 64), steps)) {}

  SPARRING_INLINE void step() {
    for (int n = 0; n < each_ && ahead_.rows > 0; ++n) {
      __builtin_prefetch(ahead_.first + byte_, 0, 2);
      if (byte_ += 64; byte_ >= ahead_.bytes) byte_ = 0, ahead_.first += ahead_.pitch, --ahead_.rows;
    }
  }

 private:
  Ahead ahead_;
  int each_, byte_ = 0;
};

// A strip against one or two panels.
struct Block {
  const float *strip, *panel;
  int64_t panel_pitch;
  int rows, words;
  float* sums;
  bool is_fresh;
};

constexpr int kVectorRows = 8;

template <bool IsInteger, int Count>
void multiply_on_vectors(const Block& block, Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  for (int top = 0; top < block.rows; top += kVectorRows) {
    DotLine sums[kVectorRows][Count] = {};
    const float *weights = block.strip + top * kStripPitch, *tokens = block.panel;
    const int64_t pitch = block.panel_pitch;
    for (int line = 0; line < block.words; line += kLineWords) {
      prefetcher.step();
#pragma GCC unroll 2
      for (int word = 0; word < kLineWords; ++word, ++weights, tokens += kPanelTokens) {
        const DotLine own[] = {load(tokens), load(tokens + (Count - 1) * pitch)};
        SPARRING_UNROLL
        for (int n = 0; n < kVectorRows * Count; ++n)
          add_dots<IsInteger>(sums[n / Count][n % Count], _mm512_set1_ps(weights[n / Count * kStripPitch]),
                              own[n % Count]);
      }
    }
    SPARRING_UNROLL
    for (int n = 0; n < kVectorRows * Count; ++n) {
      float* const target = block.sums + (top + n / Count) * kSumsPitch + n % Count * kPanelTokens;
      const DotLine earlier = block.is_fresh ? DotLine{} : load(target), sum = sums[n / Count][n % Count];
      store(target, IsInteger ? reinterpret_bits<DotLine>(reinterpret_bits<Words<float>>(earlier) +
                                                          reinterpret_bits<Words<float>>(sum))
                              : earlier + sum);
    }
  }
  shared = prefetcher;
}

// While one lives, this thread has AMX's eight tiles, each of 16 lines. Tiles 0 to 3 are sums, 4 and 5 the halves of a
// strip, and 6 and 7 panels.
class Tiles {
 public:
  explicit Tiles(bool is_used) : is_used_(is_used) {
    alignas(64) static constexpr auto kShapes = [] {
      std::array<uint8_t, 64> bytes{1};
      for (int tile = 0; tile < 8; ++tile) bytes[16 + 2 * tile] = 64, bytes[48 + tile] = 16;
      return bytes;
    }();
    if (is_used_) asm volatile("ldtilecfg %0" ::"m"(kShapes) : "memory");
  }
  ~Tiles() {
    if (is_used_) asm volatile("tilerelease" ::: "memory");
  }
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;

  template <bool IsInteger, int Count>
  static void multiply(const Block& block, Prefetcher& shared) {
    Prefetcher prefetcher = shared;
    const auto each_sum = [&](const auto& visit) {
      visit.template operator()<0>(block.sums), visit.template operator()<2>(block.sums + 16 * kSumsPitch);
      if constexpr (Count == 2) {
        visit.template operator()<1>(block.sums + kPanelTokens);
        visit.template operator()<3>(block.sums + 16 * kSumsPitch + kPanelTokens);
      }
    };
    each_sum([&]<int Tile>(const float* sums) { block.is_fresh ? clear<Tile>() : fill<Tile>(sums, kSumsPitch); });
    const float *strip = block.strip, *panel = block.panel;
    const int64_t pitch = block.panel_pitch;
    for (int left = block.words; left > 0;
         left -= kLineWords, strip += kLineWords, panel += kLineWords * kPanelTokens) {
      fill<4>(strip, kStripPitch), stream<6>(panel), add<IsInteger, 0>();
      fill<5>(strip + 16 * kStripPitch, kStripPitch), add<IsInteger, 2>();
      if constexpr (Count == 2) stream<7>(panel + pitch), add<IsInteger, 1>(), add<IsInteger, 3>();
      prefetcher.step();
    }
    each_sum([]<int Tile>(float* sums) {
      asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(sums), "r"(int64_t{4} * kSumsPitch), "i"(Tile) : "memory");
    });
    shared = prefetcher;
  }

 private:
  template <int Tile>
  SPARRING_INLINE static void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
  }
  template <int Tile>
  SPARRING_INLINE static void fill(const float* first, int64_t pitch) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(first), "r"(4 * pitch), "i"(Tile) : "memory");
  }
  // It leaves the strip in the nearest cache.
  template <int Tile>
  SPARRING_INLINE static void stream(const float* first) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(first), "r"(int64_t{4} * kPanelTokens), "i"(Tile) : "memory");
  }
  template <bool IsInteger, int Tile>
  SPARRING_INLINE static void add() {
    if constexpr (IsInteger) {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Tile), "i"(4 + Tile / 2), "i"(6 + Tile % 2));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Tile), "i"(4 + Tile / 2), "i"(6 + Tile % 2));
    }
  }

  bool is_used_;
};

template <int Count>
auto kernel_for(bool is_integer, bool has_tiles) {
  if (has_tiles) return is_integer ? Tiles::multiply<true, Count> : Tiles::multiply<false, Count>;
  return is_integer ? multiply_on_vectors<true, Count> : multiply_on_vectors<false, Count>;
}

// The words of a row of x from `word` on, with zeros beyond its end.
DotLine read_line(const AnyMatrices& x, int64_t row, int64_t word) {
  const int64_t size = size_of(x.dtype), column = 4 * word / size, count = at_most(x.columns - column, 64 / size);
  if (row < 0 || count <= 0) return DotLine{};
  const auto* const first = static_cast<const char*>(x.block(0, row, column, 1, 1).data);
  if (x.column_stride == 1)
    return reinterpret_bits<DotLine>(_mm512_maskz_loadu_epi8(~uint64_t{0} >> (64 - count * size), first));
  std::array<char, 64> bytes{};
  for (int64_t n = 0; n < count; ++n) memcpy(&bytes[n * size], first + n * x.column_stride * size, size);
  return reinterpret_bits<DotLine>(bytes);
}

}  // namespace

Panels pack_panels(const Call& call, const AnyMatrices& x, int64_t panels, int64_t words,
                   const std::function<int64_t(int64_t)>& row_of, int (*order)(int)) {
  const Panels packed{x.dtype, words, call.scratch<float>({panels, words + 1, kPanelTokens})};
  uint8_t places[64];
  for (int n = 0; n < 64; ++n) places[n] = static_cast<uint8_t>(order != nullptr ? order(n) : n);
  parallel_tasks(call, panels, threads_for(call, 4 * static_cast<double>(packed.lines.count())),
                 [&](int64_t panel, int /*worker*/) {
                   int64_t rows[kPanelTokens];
                   for (int n = 0; n < kPanelTokens; ++n) rows[n] = row_of(panel * kPanelTokens + n);
                   const auto offsets = reinterpret_bits<DotLine>(_mm512_set1_epi8(-128));
                   DotLine excess{};
                   for (int64_t first = 0; first < words; first += kLineWords) {
                     DotLine square[kPanelTokens];
                     for (int n = 0; n < kPanelTokens; ++n) square[n] = read_line(x, rows[n], first);
                     transpose<float>(square);
                     for (int n = 0; n < kLineWords; ++n) {
                       store(&packed.lines(panel, first / 64 * 64 + places[first % 64 + n], 0), square[n]);
                       if (x.dtype == DType::int8) add_dots<true>(excess, offsets, square[n]);
                     }
                   }
                   store(&packed.lines(panel, words, 0), excess);
                 });
  return packed;
}

void multiply(const Call& call, const Panels& panels, int64_t groups, int64_t rows,
              const std::function<std::pair<int64_t, int64_t>(int64_t)>& group_at, const Weights& weights,
              const std::function<void(int64_t, int64_t, const Matrices<const float>&)>& finish) {
  const bool is_integer = panels.dtype == DType::int8, has_tiles = cpu_extension() == CpuExtension::amx;
  call.note(has_tiles ? "AMX tiles" : is_integer ? "VNNI strips" : "BF16 strips");
  const auto kernels = std::array{kernel_for<1>(is_integer, has_tiles), kernel_for<2>(is_integer, has_tiles)};
  const int workers = threads_for(call, static_cast<double>(panels.lines.count()) * static_cast<double>(rows) / 4);
  const int64_t shares = ceil_div(round_up(groups * ceil_div(rows, kMostRows), workers), groups);
  const int64_t height = round_up(ceil_div(rows, shares), kStripRows), down = ceil_div(rows, height);
  const auto buffers = call.scratch<float>({1, workers, kStripRows * kStripPitch + height * kSumsPitch});
  parallel_tasks(call, groups * down, workers, [&](int64_t task, int worker) {
    const int64_t group = task / down, first_row = task % down * height, end_row = at_most(first_row + height, rows);
    const auto [first_panel, tokens] = group_at(group);
    const auto count = static_cast<int>(ceil_div(tokens, kPanelTokens));
    float *const strip = &buffers(0, worker, 0), *const sums = strip + kStripRows * kStripPitch;
    const auto rows_at = [&](int64_t top) { return static_cast<int>(at_most<int64_t>(end_row - top, kStripRows)); };
    const auto words_at = [&](int64_t first) {
      return static_cast<int>(at_most<int64_t>(panels.words - first, kStripWords));
    };
    const Tiles tiles(has_tiles);
    for (int64_t first = 0; first < panels.words; first += kStripWords) {
      for (int64_t top = first_row; top < end_row; top += kStripRows) {
        weights.read(group, top, rows_at(top), first, words_at(first), strip);
        const bool wraps = top + kStripRows >= end_row;
        const int64_t next_top = wraps ? first_row : top + kStripRows, next = wraps ? first + kStripWords : first;
        const int steps =
            ceil_div(count, 2) * words_at(first) / kLineWords * (has_tiles ? 1 : ceil_div(rows_at(top), kVectorRows));
        Prefetcher prefetcher(
            next < panels.words ? weights.ahead(group, next_top, rows_at(next_top), next, words_at(next)) : Ahead{},
            steps);
        for (int panel = 0; panel < count; panel += 2) {
          kernels[panel + 1 < count ? 1 : 0](
              {strip, &panels.lines(first_panel + panel, first, 0), panels.lines.batch_stride, rows_at(top),
               words_at(first), sums + (top - first_row) * kSumsPitch + panel * kPanelTokens, first == 0},
              prefetcher);
        }
      }
    }
    for (int panel = 0; is_integer && panel < count; ++panel) {
      const auto excess = reinterpret_bits<Words<float>>(load(&panels.lines(first_panel + panel, panels.words, 0)));
      for (float* line = sums + panel * kPanelTokens; line < sums + (end_row - first_row) * kSumsPitch;
           line += kSumsPitch)
        store(line, reinterpret_bits<DotLine>(reinterpret_bits<Words<float>>(load(line)) - excess));
    }
    finish(group, first_row, {{{1, tokens, end_row - first_row}, 0, 1, kSumsPitch}, sums});
  });
}

}  // namespace sparring::SPARRING_BACKEND::dots

#endif
