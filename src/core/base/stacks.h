// Arrays of four axes.
#pragma once

#include "core/base/checks.h"

namespace sparring {

// [item, layer, row, column]. The matrices are layer 0.
struct Stacks : AnyMatrices {
  int64_t layers = 1, layer_stride = 0;

  [[nodiscard]] SPARRING_INLINE AnyMatrices layer(int64_t index) const {
    return {*this, static_cast<char*>(data) + index * layer_stride * size_of(dtype), dtype};
  }
};

// Each layer has this shape and dtype.
inline Stacks stacks_of(const Arguments& arguments, const char* argument, const View& view, Shape shape, DType dtype) {
  if (view.rank != 4) reject(argument, "4 axes", std::to_string(view.rank));
  if (view.sizes[1] < 0) reject(argument, "sizes of 0 or more", std::to_string(view.sizes[1]));
  // With no layer there may be no memory, and none is read.
  const View first(view.sizes[1] == 0 ? &view : view.data, view.dtype,
                   std::array{view.sizes[0], view.sizes[2], view.sizes[3]},
                   std::array{view.strides[0], view.strides[2], view.strides[3]}, view.device);
  Stacks stacks{arguments.input(argument, first, shape, {dtype}), view.sizes[1], view.strides[1]};
  stacks.data = view.data;
  return stacks;
}

}  // namespace sparring
