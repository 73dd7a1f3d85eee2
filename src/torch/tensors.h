// PyTorch's tensors, threads, stream and allocator as Sparring's views and context.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "sparring/context.h"

namespace sparring::binding {

using torch::stable::Tensor;

View view_of(const Tensor& tensor);
std::optional<View> view_of(const std::optional<Tensor>& tensor);

// An uninitialised row-major tensor.
Tensor allocate(std::span<const int64_t> sizes, DType dtype, Device device);

Context context_for(Device device);

}  // namespace sparring::binding
