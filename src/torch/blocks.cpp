// The operators of the gated layers. python/sparring/_blocks_ops.py adds their fake, vmap and derivative rules.
#include "sparring/blocks.h"

#include <torch/csrc/stable/library.h>

#include <tuple>

#include "torch/tensors.h"

namespace sparring::binding {
namespace {

BlockLayer layer_of(const Tensor& weight, const MaybeTensor& bias, const MaybeTensor& in_index,
                    const MaybeTensor& in_scale, const MaybeTensor& out_index, const MaybeTensor& out_scale,
                    int64_t activation) {
  return {view_of(weight),
          view_of(bias),
          {view_of(in_index), view_of(in_scale)},
          {view_of(out_index), view_of(out_scale)},
          static_cast<Activation>(activation)};
}

// The result, and if `traced` the result before the activation and the scale. Otherwise that has no elements.
std::tuple<Tensor, Tensor> forward(const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                                   const MaybeTensor& in_index, const MaybeTensor& in_scale,
                                   const MaybeTensor& out_index, const MaybeTensor& out_scale, int64_t activation,
                                   bool traced) {
  const View input = view_of(x);
  const BlockLayer layer = layer_of(weight, bias, in_index, in_scale, out_index, out_scale, activation);
  const std::array sizes{input.sizes[0], layer.out.index ? layer.out.index->sizes[1] : 1, layer.weight.sizes[2]};
  Tensor out = allocate(sizes, input.dtype, input.device);
  Tensor before = traced ? allocate(sizes, input.dtype, input.device) : allocate_nothing(input);
  block_linear(context_for(input.device), input, layer, view_of(out),
               traced ? std::optional(view_of(before)) : std::nullopt);
  return {out, before};
}

// The gradients of x, weight, bias, in_scale and out_scale, by the bits of `wanted`. The others have no elements. If
// `transposes`, the weight's has its last two axes swapped.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gradients(const Tensor& x, const Tensor& weight,
                                                             const MaybeTensor& bias, const MaybeTensor& in_index,
                                                             const MaybeTensor& in_scale, const MaybeTensor& out_index,
                                                             const MaybeTensor& out_scale, const MaybeTensor& before,
                                                             const Tensor& grad, int64_t activation, int64_t wanted,
                                                             bool transposes) {
  const View input = view_of(x);
  const BlockLayer layer = layer_of(weight, bias, in_index, in_scale, out_index, out_scale, activation);
  BlockGradients views;
  std::tuple results{
      allocate_gradient(wanted & 1, input, views.x, input),
      allocate_gradient(wanted & 2, transposes ? layer.weight.transposed() : layer.weight, views.weight, input),
      allocate_gradient(wanted & 4, layer.bias, views.bias, input),
      allocate_gradient(wanted & 8, layer.in.scale, views.in_scale, input),
      allocate_gradient(wanted & 16, layer.out.scale, views.out_scale, input)};
  if (transposes && views.weight) views.weight = views.weight->transposed();
  block_linear_backward(context_for(input.device), input, layer, view_of(before), view_of(grad), views);
  return results;
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("block_linear", SPARRING_BOX(forward));
  library.impl("block_gradients", SPARRING_BOX(gradients));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sparring, library) {
  library.def(
      "block_linear(Tensor x, Tensor weight, Tensor? bias, Tensor? in_index, Tensor? in_scale, Tensor? out_index,"
      " Tensor? out_scale, int activation, bool traced) -> (Tensor, Tensor)");
  library.def(
      "block_gradients(Tensor x, Tensor weight, Tensor? bias, Tensor? in_index, Tensor? in_scale, Tensor? out_index,"
      " Tensor? out_scale, Tensor? before, Tensor grad, int activation, int wanted, bool transposes)"
      " -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(sparring, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(sparring, CUDA, library) { register_kernels(library); }

}  // namespace sparring::binding
