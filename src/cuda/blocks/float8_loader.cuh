// How a group of producer warps brings a float8 block into shared memory, as a half type.
#pragma once

#include "cuda/blocks/float8.cuh"
#include "cuda/blocks/weight_loaders.cuh"
#include "cuda/ptx/barriers.cuh"

namespace sparring::cuda::blocks {

// A thread's 16 bytes land where its first 8 results belong, and it widens them there while the next step's are on
// their way. So it fills a stage one step late, and `finish` fills a tile's last.
template <class Element, class Shape, bool Transposed>
class Float8Loader {
 public:
  static constexpr bool kTransposed = Transposed, kStores = false;
  static constexpr int kPieces = Shape::kTokens / 32, kScales = Shape::kTokens / kScaleBlock;

  struct Pending {
    unsigned box, barrier;
    unsigned offsets[kPieces];  // in the block, at the first step
    float scales[kScales];
  };

  Float8Loader(const BlockProduct& problem, RowOrder /*in order*/)
      : lines_(lines_of(problem.weight).as<const uint8_t>()),
        stride_(problem.weight.out_stride),
        scales_(problem.weight_scales),
        is_aligned_(has_whole_pieces(problem.weight) && lines_.row_stride >= 0 &&
                    lines_.rows * lines_.row_stride <= INT32_MAX) {}

  template <class Claim, class Meanwhile>
  __device__ __forceinline__ void load(Pending& pending, unsigned box, unsigned barrier, BlockStep step,
                                       const Claim& claim, const Meanwhile& meanwhile) const {
    const Pending earlier = pending;
    const auto lines = static_cast<int>(lines_.rows), length = static_cast<int>(lines_.columns);
    const uint8_t* const block = lines_.data + step.out_block * stride_;
    claim();
    pending.box = box, pending.barrier = barrier;
    if (is_aligned_) {
      const unsigned advance = step.first * (Transposed ? static_cast<unsigned>(lines_.row_stride) : 1);
#pragma unroll
      for (int n = 0; n < kPieces; ++n) {
        const int2 at = place_of(step, n);
        // Outputs that do not exist may have any weights.
        if (step.first == 0)
          pending.offsets[n] = (Transposed || at.x < lines ? at.x : 0) * static_cast<unsigned>(lines_.row_stride) +
                               (!Transposed || at.y < length ? at.y : 0);
        const bool exists = Transposed ? at.x < lines : at.y < length;
        copy_or_clear(target(box, n), block + (exists ? pending.offsets[n] + advance : 0), exists);
      }
    } else {
      load_singly(box, block, step);
    }
    meanwhile();
    commit_copies();
    // A tile starts at a multiple of 128 and a step lies within a block, so the scales change in every other step.
    if (step.first % kScaleBlock == 0) {
      const char* const column = scales_.of_column(step.out_block, step.first);
#pragma unroll
      for (int n = 0; n < kScales; ++n)
        pending.scales[n] =
            scales_.in_column(column, min(step.left + n * kScaleBlock, (Transposed ? length : lines) - 1));
    }
    if (step.first == 0) return;
    await_copies<1>();
    widen(earlier);
  }

  __device__ __forceinline__ void finish(const Pending& pending) const {
    await_copies<0>();
    widen(pending);
  }

 private:
  __device__ __forceinline__ static int own_row() { return threadIdx.x % kGroupThreads / 4; }
  // The line of a thread's piece n, and its position there.
  __device__ __forceinline__ static int2 place_of(BlockStep step, int n) {
    const int across = step.left + n / 2 * Square::kRows, line = own_row() + n % 2 * 32,
              position = threadIdx.x % 4 * 16;
    return Transposed ? int2{step.first + line, across + position} : int2{across + line, step.first + position};
  }
  __device__ __forceinline__ static unsigned target(unsigned box, int n) {
    return box + Square::offset(own_row(), threadIdx.x % 4 * 32) + n * 32 * kPanelBytes;
  }

  __device__ __forceinline__ void load_singly(unsigned box, const uint8_t* block, BlockStep step) const {
#pragma unroll 1
    for (int n = 0; n < kPieces; ++n) {
      const int2 at = place_of(step, n);
      const int count = at.x < lines_.rows ? static_cast<int>(lines_.columns) - at.y : 0;
      const uint8_t* next = block + lines_.offset(0, at.x, at.y);
      uint32_t words[4] = {};
#pragma unroll
      for (int byte = 0; byte < 16; ++byte, next += lines_.column_stride) {
        if (byte < count) words[byte / 4] |= unsigned{*next} << byte % 4 * 8;
      }
      store_piece(target(box, n), {words[0], words[1], words[2], words[3]});
    }
  }

  __device__ __forceinline__ static void widen(const Pending& pending) {
    constexpr int kBatch = kPieces / kScales;
#pragma unroll
    for (int first = 0; first < kPieces; first += kBatch) {
      uint4 pieces[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) pieces[n] = shared_at<uint4>(target(pending.box, first + n));
      const Float8Widener<Element> widener(pending.scales[first / kBatch]);
      const auto store_all = [&]<bool TakesCare>() {
#pragma unroll
        for (int n = 0; n < kBatch; ++n) {
          uint32_t pairs[8];
          widener.template widen<TakesCare>(pieces[n], pairs);
          store_piece(target(pending.box, first + n), {pairs[0], pairs[1], pairs[2], pairs[3]});
          store_piece(target(pending.box, first + n) ^ 16, {pairs[4], pairs[5], pairs[6], pairs[7]});
        }
      };
      uint32_t needs_care = 0;
#pragma unroll
      for (int n = 0; n < kBatch; ++n) needs_care |= widener.needs_care(pieces[n]);
      needs_care != 0 ? store_all.template operator()<true>() : store_all.template operator()<false>();
    }
    arrive(pending.barrier);
  }

  Matrices<const uint8_t> lines_;
  int64_t stride_;
  BlockScales scales_;
  bool is_aligned_;
};

}  // namespace sparring::cuda::blocks
