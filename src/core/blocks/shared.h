// What the block-sparse layers and the layer of experts share.
#pragma once

#include "core/blocks/problems.h"

namespace sparring::block_layers {

// Throws at the first index that is neither -1 nor a block, which it calls a `noun`.
void check_range(const char* argument, const Gate& side, const char* noun, const char* row_noun);

// These pass over an empty or absent result. `sorted` is as in `BlockOuter`.
void multiply(const Call& call, const BlockProduct& product);
void outer(const Call& call, const Choices& choices, const AnyMatrices& grad, const AnyMatrices& x,
           const BlockArray& result, std::shared_ptr<void>* sorted = nullptr);
// `result` has a row for each block: the sum of its routes' rows of `grad`, times their scales.
void sum_rows(const Call& call, const Choices& choices, const AnyMatrices& grad, const BlockArray& result,
              std::shared_ptr<void>* sorted = nullptr);

// A bias is the weight of an input that is always 1.
inline BlockArray as_weight(BlockArray bias) {
  bias.first = bias.first.transposed();
  return bias;
}

}  // namespace sparring::block_layers
