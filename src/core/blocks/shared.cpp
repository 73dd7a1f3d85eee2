#include "core/blocks/shared.h"

namespace sparring::block_layers {
namespace {

// The matrices of one output block.
AnyMatrices row_of_blocks(const BlockArray& array, const Choices& choices, int64_t out) {
  AnyMatrices row = array.at(out, 0);
  row.batch = choices.in.blocks;
  row.batch_stride = array.in_stride;
  return row;
}

}  // namespace

void check_range(const char* argument, const Gate& side, const char* noun, const char* row_noun) {
  for (int64_t example = 0; example < side.index.rows; ++example) {
    for (int64_t slot = 0; slot < side.slots; ++slot) {
      if (side.block_at(example, slot) != kBadSlot) continue;
      reject(argument, std::string("-1 or ") + noun + " below " + std::to_string(side.blocks),
             std::to_string(side.index_at(example, slot)) + " in " + row_noun + " " + std::to_string(example) +
                 ", slot " + std::to_string(slot));
    }
  }
}

void multiply(const Call& call, const BlockProduct& product) {
  if (product.out.count() > 0) call.kernels<BlockKernels>().multiply(call, product);
}

void outer(const Call& call, const Choices& choices, const AnyMatrices& grad, const AnyMatrices& x,
           const BlockArray& result, std::shared_ptr<void>* sorted) {
  if (!result || choices.groups() * result.first.count() == 0) return;
  if (!result.first.runs_along_rows()) return outer(call, choices.transposed(), x, grad, result.transposed(), sorted);
  if (choices.routes() == 0) {
    for (int64_t out = 0; out < choices.out.blocks; ++out) call.fill(row_of_blocks(result, choices, out), 0);
    return;
  }
  const int64_t length = at_least<int64_t>(kMostRoutes / (choices.in.slots * choices.out.slots), 1);
  Held<AnyMatrices> wide;
  BlockArray total = result;
  if (choices.examples > length && is_half(x.dtype)) {
    wide = call.scratch(DType::float32, {choices.groups(), grad.columns, x.columns});
    total = {wide.block(0, 0, 0, wide.rows, wide.columns), choices.in.blocks * wide.batch_stride, wide.batch_stride};
  }
  for (int64_t first = 0; first < choices.examples; first += length) {
    const Choices part = choices.of(first, at_most(length, choices.examples - first));
    call.kernels<BlockKernels>().outer(
        call, {part, grad.block(0, first * part.out.slots, 0, part.pairs(), grad.columns),
               x.block(0, first * part.in.slots, 0, part.examples * part.in.slots, x.columns), total, first > 0,
               choices.examples > length ? nullptr : sorted});
  }
  for (int64_t out = 0; wide && out < choices.out.blocks; ++out) {
    call.backend.copy(call, row_of_blocks(total, choices, out), row_of_blocks(result, choices, out));
  }
}

void sum_rows(const Call& call, const Choices& choices, const AnyMatrices& grad, const BlockArray& result,
              std::shared_ptr<void>* sorted) {
  if (!result) return;
  Held<AnyMatrices> ones = call.ones(grad.dtype, 1);
  ones.rows = choices.examples * choices.in.slots;
  ones.row_stride = 0;
  outer(call, choices, grad, ones, as_weight(result), sorted);
}

}  // namespace sparring::block_layers
