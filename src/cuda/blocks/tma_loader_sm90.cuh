// How TMA brings one step of a weight block into shared memory.
#pragma once

#include "cuda/blocks/weight_loaders.cuh"
#include "cuda/ptx/tma_sm90.cuh"

namespace sparring::cuda::blocks {

// The counterpart of ThreadLoader, for blocks with whole pieces and positive strides. It follows a
// `RowOrder` if it Reorders.
template <class Element, class Shape, bool Transposed, bool Reorders = false>
class TmaLoader {
 public:
  static constexpr bool kTransposed = Transposed;
  static constexpr bool kStores = false;

  TmaLoader(const BlockProduct& problem, RowOrder order) : order_(order) {
    const auto& [weight, choices] = std::tie(problem.weight, problem.choices);
    const AnyMatrices lines = lines_of(weight);
    const int64_t sizes[] = {2 * lines.columns, lines.rows, choices.in.blocks, choices.out.blocks};
    const int64_t pitches[] = {2 * lines.row_stride, 2 * weight.in_stride, 2 * weight.out_stride};
    // Elsewhere, reading ahead fetches much that no step of this tile wants.
    const bool reads_ahead = (reinterpret_cast<uintptr_t>(lines.data) | pitches[0]) % (2 * kPanelBytes) == 0;
    map_ = map_array(lines.data, sizes, pitches, kBoxLines, kPanelBytes, true, reads_ahead);
  }

  template <class Claim, class Meanwhile>
  __device__ __forceinline__ void load(unsigned box, unsigned barrier, BlockStep step, const Claim& claim,
                                       const Meanwhile& meanwhile) const {
    claim();
    if (leads_group() && expect_bytes(barrier, Shape::kTokens * kPanelBytes)) start(box, barrier, step);
    meanwhile();
  }

 private:
  static constexpr int kBoxLines = Transposed || Reorders ? Square::kRows : Shape::kTokens;

  __device__ __forceinline__ void start(unsigned box, unsigned barrier, BlockStep step) const {
    const auto [out_block, in_block, left, first] = step;
#pragma unroll
    for (int n = 0; n < Shape::kTokens / kBoxLines; ++n) {
      const int row = Reorders ? order_.row_of(left, n) : left + n * kBoxLines;
      const int4 corner{2 * (Transposed ? row : first), Transposed ? first : row, in_block, out_block};
      tma_load(box + n * Square::kBytes, map_, corner, barrier);
    }
  }

  CUtensorMap map_;
  RowOrder order_;
};

template <class Element, class Shape, bool Transposed>
using PlainTmaLoader = TmaLoader<Element, Shape, Transposed>;

}  // namespace sparring::cuda::blocks
