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

// Stands for a result that was not asked for.
inline Tensor allocate_nothing(const View& like) { return allocate(std::array{int64_t{0}}, like.dtype, like.device); }

Context context_for(Device device);

// The tensor, or a copy if its elements are not aligned, as those mapped from some safetensors files are not.
Tensor realigned(const Tensor& tensor);
inline std::optional<Tensor> realigned(const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(realigned(*tensor)) : std::nullopt;
}
template <class Other>
const Other& realigned(const Other& other) {
  return other;  // NOLINT(bugprone-return-const-ref-from-parameter): the caller's argument outlives the use
}

template <auto Function>
struct Realigning;
template <class Result, class... Arguments, Result (*Function)(Arguments...)>
struct Realigning<Function> {
  static Result call(Arguments... arguments) { return Function(realigned(arguments)...); }
};

#define SPARRING_BOX(function) TORCH_BOX(&Realigning<&(function)>::call)

}  // namespace sparring::binding
