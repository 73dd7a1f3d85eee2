// PyTorch's tensors, threads, stream and allocator as Sparring's views and context.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "sparring/matmul.h"

namespace sparring::binding {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

View view_of(const Tensor& tensor);
std::optional<View> view_of(const std::optional<Tensor>& tensor);

// The operators take a band's `lower`, or nothing for a dense operand. Its `upper` follows from the width.
using Lower = std::optional<int64_t>;

inline Operand operand_of(const View& view, Lower lower) {
  if (!lower) return view;
  return {view, Band{*lower, view.sizes.at(view.rank - 1) - 1 - *lower}};
}

// An uninitialised row-major tensor.
Tensor allocate(std::span<const int64_t> sizes, DType dtype, Device device);

// Stands for a result that was not asked for.
inline Tensor allocate_nothing(const View& like) { return allocate(std::array{int64_t{0}}, like.dtype, like.device); }

// A row-major tensor like `like`, to which `view` is set, if it is wanted and there is one. Otherwise nothing.
inline Tensor allocate_gradient(int64_t wanted, const std::optional<View>& like, std::optional<View>& view,
                                const View& input) {
  if (wanted == 0 || !like) return allocate_nothing(input);
  Tensor tensor = allocate(std::span(like->sizes).first(like->rank), like->dtype, like->device);
  view = view_of(tensor);
  return tensor;
}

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
