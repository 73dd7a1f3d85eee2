// The ways that a tile of the weight gets from memory to the tensor cores. Each has:
//
//   kBytes                              its part of a slot in shared memory
//   Sources, describe(weight)           what the producers read
//   load(copier, sources, slot, top, step)    the producers' work for one step
//   multiply(cores, sources, sums, slot, x)      the consumers' work for one step
#pragma once

#include "cuda/linear/tile.cuh"

namespace sparring::cuda::linear {

template <Loading, class Element, class Shape, class Cores>
struct WeightTiles;

template <class Element, class Shape, class Cores>
struct WeightTiles<Loading::sparse24, Element, Shape, Cores> {
  using Layout = Sparse24Layout;
  static constexpr int kValueBytes = Shape::kPanels * kPanelBytes / 2;
  static constexpr int kWords = Shape::kPanels * kPanelBytes / sizeof(Element) / Layout::kWordColumns;
  static constexpr int kBandBytes = Layout::kBandRows * sizeof(uint64_t);
  using Values = Box<Shape::kRows, at_most(kValueBytes, 128)>;
  using Codes = Box<Shape::kRows / Layout::kBandRows, kWords * kBandBytes, false>;
  static constexpr int kCodesAt = Shape::kRows * kValueBytes;
  static constexpr int kBytes = kCodesAt + Codes::kBytes;

  struct Sources {
    typename Cores::Source values, codes;
  };

  static Sources describe(const AnyWeight& weight) {
    const Layout layout = weight.sparse24();
    const int64_t pitch = layout.pitch() * int64_t{sizeof(Element)};
    const int64_t band = layout.words_across() * kBandBytes;
    return {
        Cores::template describe<Values>({static_cast<const char*>(weight.values.data), pitch, weight.rows, pitch}),
        Cores::template describe<Codes>({static_cast<const char*>(weight.pattern.data), band, layout.bands(), band})};
  }

  template <class Copier>
  __device__ __forceinline__ void load(const Copier& copier, const Sources& sources, unsigned slot, int top, int step) {
#pragma unroll
    for (int box = 0; box < kValueBytes / Values::kRowBytes; ++box) {
      copier.template copy<Values>(slot + box * Values::kBytes, sources.values, top,
                                   step * kValueBytes + box * Values::kRowBytes);
    }
    copier.template copy<Codes>(slot + kCodesAt, sources.codes, top / Layout::kBandRows,
                                int64_t{step} * Codes::kRowBytes);
  }

  __device__ __forceinline__ static void multiply(const Cores& cores, const Sources& /*sources*/,
                                                  typename Shape::Sums& sums, unsigned slot, unsigned x) {
    uint32_t codes[kWords][Shape::kBlocks];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
#pragma unroll
      for (int block = 0; block < Shape::kBlocks; ++block) codes[word][block] = own_codes(slot + kCodesAt, word, block);
    }
    Cores::begin(sums, codes);
    // An instruction takes 32 bytes of values. That is one word of codes for int8, and half of one for half types.
#pragma unroll
    for (int byte = 0; byte < kValueBytes; byte += 32) {
      const int instruction = byte / 32;
      cores.template multiply_sparse<Element, Shape, Values>(
          sums, {slot, byte}, {x, 2 * byte}, codes[instruction / sizeof(Element)], instruction % sizeof(Element) == 1);
    }
    Cores::end(sums);
  }

 private:
  // Half types: lane t of a quad has quarter t of the words of both of its rows. int8: half t / 2 of row t % 2.
  __device__ __forceinline__ static uint32_t own_codes(unsigned box, int word, int block) {
    const unsigned own = box + Shape::first_row(0, 0) / Layout::kBandRows * Codes::kRowBytes + lane() / 4 * 8;
    const auto address = [&](int half) {
      const int eight = block + Shape::kBlocks * half;
      return own + Codes::offset(eight / 2, word * kBandBytes + eight % 2 * kBandBytes / 2);
    };
    const int quad_lane = lane() % 4;
    if constexpr (sizeof(Element) == 1) {
      return shared_at<uint32_t>((quad_lane % 2 == 0 ? address(0) : address(1)) + quad_lane / 2 * 4) ^
             Layout::kCodeFlip;
    } else {
      return __byte_perm(shared_at<uint16_t>(address(0) + 2 * quad_lane),
                         shared_at<uint16_t>(address(1) + 2 * quad_lane), 0x5410) ^
             Layout::kCodeFlip;
    }
  }
};

// Two weights under two bools, or times two factors.
template <class Element, bool Selects>
__device__ __forceinline__ uint32_t masked_pair(uint32_t pair, uint32_t marks) {
  if constexpr (Selects) {
    // Adding 127 moves "not 0" to each byte's sign, which the permutation spreads over two bytes.
    asm("prmt.b32 %0, %1, 0, 0x9988;" : "=r"(marks) : "r"(marks + 0x7f7f));
    pair &= marks;
  } else if constexpr (std::is_same_v<Element, Float16>) {
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(marks));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(marks), "r"(0x80008000));
  }
  return pair;
}

// Dense weights, and both kinds of mask.
template <Loading Kind, class Element, class Shape, class Cores>
struct WeightTiles {
  static constexpr bool kSelects = Kind == Loading::selected;
  static constexpr int kStepBytes = Shape::kPanels * kPanelBytes;
  using Values = Box<Shape::kRows, kPanelBytes>;
  using Mask = Box<Shape::kRows, kSelects ? kStepBytes / 2 : kPanelBytes>;
  static constexpr int kMaskBoxes = Kind == Loading::dense ? 0 : kSelects ? 1 : Shape::kPanels;
  static constexpr int kMaskAt = Shape::kPanels * Values::kBytes;
  static constexpr int kBytes = kMaskAt + kMaskBoxes * Mask::kBytes;

  struct Sources {
    typename Cores::Source values, mask;
  };

  static Sources describe(const AnyWeight& weight) {
    Sources sources{Cores::template describe<Values>(ByteRows::of(weight.values)), {}};
    if (weight.pattern) sources.mask = Cores::template describe<Mask>(ByteRows::of(weight.pattern));
    return sources;
  }

  template <class Copier>
  __device__ __forceinline__ void load(const Copier& copier, const Sources& sources, unsigned slot, int top, int step) {
#pragma unroll
    for (int box = 0; box < Shape::kPanels; ++box) {
      copier.template copy<Values>(slot + box * Values::kBytes, sources.values, top,
                                   step * kStepBytes + box * kPanelBytes);
      if (box < kMaskBoxes) {
        copier.template copy<Mask>(slot + kMaskAt + box * Mask::kBytes, sources.mask, top,
                                   (step * kMaskBoxes + box) * Mask::kRowBytes);
      }
    }
  }

  __device__ __forceinline__ static void multiply(const Cores& cores, const Sources& /*sources*/,
                                                  typename Shape::Sums& sums, unsigned slot, unsigned x) {
    if constexpr (Kind == Loading::dense) {
      Cores::begin(sums);
#pragma unroll
      for (int byte = 0; byte < kStepBytes; byte += 32) {
        cores.template multiply_dense<Element, Shape>(sums, {slot, byte}, {x, byte});
      }
    } else {
      typename Shape::Fragments weights[kStepBytes / 32];
#pragma unroll
      for (int byte = 0; byte < kStepBytes; byte += 32) load_masked(weights[byte / 32], slot, byte);
      Cores::begin(sums, weights);
#pragma unroll
      for (int byte = 0; byte < kStepBytes; byte += 32) {
        cores.template multiply_held<Element, Shape>(sums, weights[byte / 32], {x, byte});
      }
    }
    Cores::end(sums);
  }

 private:
  __device__ __forceinline__ static void load_masked(typename Shape::Fragments& weights, unsigned slot, int byte) {
    load_fragments<Shape, Values>(weights, {slot, byte});
    typename Shape::Fragments factors;
    if constexpr (!kSelects) load_fragments<Shape, Mask>(factors, {slot + kMaskAt, byte});
#pragma unroll
    for (int block = 0; block < Shape::kBlocks; ++block) {
#pragma unroll
      for (int item = 0; item < 4; ++item) {
        if constexpr (kSelects) {
          const int row = Shape::first_row(block, item % 2) + lane() / 4;
          const unsigned at = Mask::offset(row, byte / 2 + item / 2 * 8 + lane() % 4 * 2);
          factors[block][item] = shared_at<uint16_t>(slot + kMaskAt + at);
        }
        weights[block][item] = masked_pair<Element, kSelects>(weights[block][item], factors[block][item]);
      }
    }
  }
};

// Masked weights whose rows start anywhere. Each row is copied from the 16-byte boundary before it, and read one
// element at a time. Only cp.async can do that.
template <Loading Kind, class Element, class Shape, class Cores>
  requires(is_ragged(Kind))
struct WeightTiles<Kind, Element, Shape, Cores> {
  static_assert(Shape::kBlocks == 1);
  using Mark = std::conditional_t<Kind == Loading::ragged_selected, uint8_t, uint16_t>;
  static constexpr int kColumns = Shape::kPanels * kPanelBytes / sizeof(Element);
  template <class T>
  static constexpr int kPitch = kColumns * sizeof(T) + 16;
  static constexpr int kMaskAt = Shape::kRows * kPitch<Element>;
  static constexpr int kBytes = kMaskAt + Shape::kRows * kPitch<Mark>;

  struct Sources {
    ByteRows values, mask;
  };

  static Sources describe(const AnyWeight& weight) {
    return {ByteRows::of(weight.values), ByteRows::of(weight.pattern)};
  }

  template <class Copier>
  __device__ __forceinline__ void load(const Copier& copier, const Sources& sources, unsigned slot, int top, int step) {
    copier.template copy_ragged<Shape::kRows, kPitch<Element>>(slot, sources.values, top,
                                                               step * (kPitch<Element> - 16));
    copier.template copy_ragged<Shape::kRows, kPitch<Mark>>(slot + kMaskAt, sources.mask, top,
                                                            step * (kPitch<Mark> - 16));
  }

  __device__ __forceinline__ static void multiply(const Cores& cores, const Sources& sources,
                                                  typename Shape::Sums& sums, unsigned slot, unsigned x) {
    const auto own = [&]<class T>(T, const ByteRows& source, unsigned box, int half) {
      // Tiles start on multiples of 16 rows and 16 bytes, so a row's lead is the same in all of them.
      const unsigned row = Shape::first_row(0, half) + lane() / 4;
      const auto lead = static_cast<unsigned>(reinterpret_cast<uintptr_t>(source.data) + row * source.pitch) % 16;
      return &shared_at<T>(box + row * kPitch<T> + lead) + lane() % 4 * 2;
    };
    const uint16_t* values[] = {own(uint16_t{}, sources.values, slot, 0), own(uint16_t{}, sources.values, slot, 1)};
    const Mark* marks[] = {own(Mark{}, sources.mask, slot + kMaskAt, 0), own(Mark{}, sources.mask, slot + kMaskAt, 1)};
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      typename Shape::Fragments weights;
#pragma unroll
      for (int item = 0; item < 4; ++item) {
        const auto pair_of = [&](const auto* row) {
          return row[column + item / 2 * 8] | row[column + item / 2 * 8 + 1] << 8 * sizeof *row;
        };
        weights[0][item] = masked_pair<Element, sizeof(Mark) == 1>(pair_of(values[item % 2]), pair_of(marks[item % 2]));
      }
      cores.template multiply_held<Element, Shape>(sums, weights, {x, 2 * column});
    }
  }
};

// Each group of warps has one `BitmapTile` a step, followed by its values.
template <class Element, class Shape, class Cores>
struct WeightTiles<Loading::bitmap, Element, Shape, Cores> {
  static_assert(Shape::kBlocks == 1 && Shape::kPanels * kPanelBytes == BitmapTile::kColumns * sizeof(Element));
  static constexpr int kGroups = Shape::kRows / BitmapTile::kRows;
  // Copies start and end on 16-byte boundaries.
  static constexpr int kCopyValues = 16 / sizeof(Element);
  static constexpr int kGroupBytes =
      sizeof(BitmapTile) + BitmapTile::kRows * BitmapTile::kColumns * sizeof(Element) + 16;
  static constexpr int kBytes = kGroups * kGroupBytes;

  struct Sources {
    const BitmapTile* tiles;
    const Element* values;
    int down, across;
  };

  static Sources describe(const AnyWeight& weight) {
    return {static_cast<const BitmapTile*>(weight.pattern.data), static_cast<const Element*>(weight.values.data),
            static_cast<int>(weight.bitmap().tiles_down()), static_cast<int>(weight.bitmap().tiles_across())};
  }

  template <class Copier>
  __device__ __forceinline__ void load(const Copier& copier, const Sources& sources, unsigned slot, int top, int step) {
    const bool reloads = top != top_ || static_cast<unsigned>(step - first_step_) >= kWarp;
    if (reloads) {
      top_ = top;
      first_step_ = step;
    }
    const int turn = step - first_step_;
    const BitmapTile* tiles[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      // Rows beyond the weight are never written, so any tile will do for them.
      tiles[group] = sources.tiles + int64_t{min(top / BitmapTile::kRows + group, sources.down - 1)} * sources.across;
      if (reloads)
        runs_[group] = *reinterpret_cast<const longlong2*>(&tiles[group][min(step + lane(), sources.across - 1)].first);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      copier.copy_run(slot + group * kGroupBytes, tiles[group] + step, sizeof(BitmapTile));
      const int64_t start = __shfl_sync(kWholeWarp, runs_[group].x, turn);
      const int count = __shfl_sync(kWholeWarp, static_cast<int>(runs_[group].y), turn);
      const int lead = static_cast<int>(start) & (kCopyValues - 1);
      if (count == 0) continue;
      copier.copy_run(slot + group * kGroupBytes + sizeof(BitmapTile), sources.values + (start - lead),
                      round_up(lead + count, kCopyValues) * sizeof(Element));
    }
  }

  __device__ __forceinline__ static void multiply(const Cores& cores, const Sources& /*sources*/,
                                                  typename Shape::Sums& sums, unsigned slot, unsigned x) {
    const unsigned address = slot + cores.group * kGroupBytes;
    const auto& tile = shared_at<BitmapTile>(address);
    const uint4 run = reinterpret_cast<const uint4&>(tile.first);
    if (__all_sync(kWholeWarp, run.z == 0)) return;

    typename Shape::Fragments weights[BitmapTile::kColumns / 16];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Shape::first_row(0, half) % BitmapTile::kRows + lane() / 4;
      const int quad_lane = lane() % 4;
      const uint4 words = reinterpret_cast<const uint4&>(tile.bits[row]);
      const uint32_t own = tile.bits[row][quad_lane];
      const int earlier = run.x % kCopyValues + tile.row_start[row] + (quad_lane > 0 ? __popc(words.x) : 0) +
                          (quad_lane > 1 ? __popc(words.y) : 0) + (quad_lane > 2 ? __popc(words.z) : 0);
      take_run(weights, half, own, address + sizeof(BitmapTile) + earlier * sizeof(Element));
    }
    Cores::begin(sums, weights);
#pragma unroll
    for (int byte = 0; byte < 2 * kPanelBytes; byte += 32) {
      cores.template multiply_held<Element, Shape>(sums, weights[byte / 32], {x, byte});
    }
    Cores::end(sums);
  }

 private:
  // Spreads a lane's run of values, which starts at `run`, over the 16 pairs of columns that `bits` stand for.
  template <class Weights>
  __device__ __forceinline__ static void take_run(Weights& weights, int half, uint32_t bits, unsigned run) {
    // Byte q of ends[j] is the number of values up to the end of pair 4 q + j. A dot product then picks a byte and
    // makes it an address in one instruction, and no address waits for another.
    const uint32_t counts = bits - (bits >> 1 & 0x55555555);
    uint32_t ends[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) ends[j] = (j > 0 ? ends[j - 1] : 0) + (counts >> 2 * j & 0x03030303);
    const uint32_t earlier_bytes = ends[3] * 0x01010100;
    unsigned start = run;
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      const unsigned end = __dp4a(ends[pair % 4] + earlier_bytes, 2U << pair / 4 * 8, run);
      const uint32_t low = take(start, bits & 1U << 2 * pair);
      weights[pair / 2][0][pair % 2 * 2 + half] = __byte_perm(low, take(end - 2, bits & 2U << 2 * pair), 0x5410);
      start = end;
    }
  }

  // Predicated, not branched. A lane loads only what is kept, so bank conflicts thin out with the weight.
  __device__ __forceinline__ static uint32_t take(unsigned address, uint32_t kept) {
    uint32_t value = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.shared.u16 %0, [%1]; }"
                 : "+r"(value)
                 : "r"(address), "r"(kept));
    return value;
  }

  // `first` and `count` of the tiles of 32 steps, one in each lane.
  longlong2 runs_[kGroups];
  int top_ = -1;
  int first_step_ = 0;
};

}  // namespace sparring::cuda::linear
