// The parts of the CUDA linear layers.
#pragma once

#include "core/linear/problems.h"
#include "cuda/linear/plan.h"

namespace sparring::cuda::linear {

// Whether rows are contiguous and start on 16-byte boundaries.
inline bool has_aligned_rows(const AnyMatrices& matrix) {
  return matrix.column_stride == 1 && reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 &&
         (matrix.rows == 1 ||
          (matrix.row_stride >= matrix.columns && matrix.row_stride * size_of(matrix.dtype) % 16 == 0));
}

// Tensor cores, for half types and int8. x and a masked weight have aligned rows. Part n of a split goes to matrix n of
// the result.
template <Loading Kind>
void launch_portable(const Call& call, const Linear& problem, const TilePlan& plan);
template <Loading Kind>
void launch_hopper(const Call& call, const Linear& problem, const TilePlan& plan);

// Ordinary cores, for any type. The weight is read once for each few tokens, and x has aligned rows.
inline constexpr int kStreamedTokens = 4;
void stream_weight(const Call& call, const Linear& problem);

// `dense` may be wider than the weight, up to the next multiple of 16 bytes.
void expand(const Call& call, const AnyWeight& weight, const AnyMatrices& dense);
// A dense copy with aligned rows, and zeros up to the next multiple of 16 bytes in each.
Held<AnyMatrices> expanded(const Call& call, const AnyWeight& weight);

}  // namespace sparring::cuda::linear
