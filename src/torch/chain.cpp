// The operators of the chains. python/sparring/_chain/ops.py adds their fake, vmap and derivative rules.
//
// A chain is six arguments: emissions, transitions of 4 axes, initial, final, mask, and a band's `lower`.
#include "sparring/chain.h"

#include <torch/csrc/stable/library.h>

#include <tuple>

#include "torch/tensors.h"

namespace sparring::binding {
namespace {

Chain chain_of(const Tensor& emissions, const Tensor& transitions, const MaybeTensor& initial, const MaybeTensor& final,
               const MaybeTensor& mask, Lower lower) {
  return {view_of(emissions), operand_of(view_of(transitions), lower), view_of(initial), view_of(final), view_of(mask)};
}

// Without `traced`, the messages have no steps.
std::tuple<Tensor, Tensor> partition(const Tensor& emissions, const Tensor& transitions, const MaybeTensor& initial,
                                     const MaybeTensor& final, const MaybeTensor& mask, Lower lower, bool traced) {
  const Chain chain = chain_of(emissions, transitions, initial, final, mask, lower);
  const View& like = chain.emissions;
  Tensor total = allocate(std::array{like.sizes[0]}, like.dtype, like.device);
  Tensor messages = allocate(std::array{like.sizes[0], int64_t{2}, traced ? like.sizes[1] : 0, like.sizes[2]},
                             like.dtype, like.device);
  log_partition(context_for(like.device), chain, view_of(total),
                traced ? std::optional(view_of(messages)) : std::nullopt);
  return {total, messages};
}

// The gradients of the four scores, by the bits of `wanted`. The others have no elements.
std::tuple<Tensor, Tensor, Tensor, Tensor> gradients(const Tensor& emissions, const Tensor& transitions,
                                                     const MaybeTensor& initial, const MaybeTensor& final,
                                                     const MaybeTensor& mask, Lower lower, const Tensor& messages,
                                                     const MaybeTensor& grad, int64_t wanted) {
  const Chain chain = chain_of(emissions, transitions, initial, final, mask, lower);
  ChainGradients views;
  std::tuple results{allocate_gradient(wanted & 1, chain.emissions, views.emissions, chain.emissions),
                     allocate_gradient(wanted & 2, chain.transitions, views.transitions, chain.emissions),
                     allocate_gradient(wanted & 4, chain.initial, views.initial, chain.emissions),
                     allocate_gradient(wanted & 8, chain.final, views.final, chain.emissions)};
  log_partition_backward(context_for(chain.emissions.device), chain, view_of(messages), view_of(grad), views);
  return results;
}

std::tuple<Tensor, Tensor> best_path(const Tensor& emissions, const Tensor& transitions, const MaybeTensor& initial,
                                     const MaybeTensor& final, const MaybeTensor& mask, Lower lower) {
  const Chain chain = chain_of(emissions, transitions, initial, final, mask, lower);
  const View& like = chain.emissions;
  Tensor score = allocate(std::array{like.sizes[0]}, like.dtype, like.device);
  Tensor path = allocate(std::array{like.sizes[0], like.sizes[1]}, DType::int64, like.device);
  viterbi(context_for(like.device), chain, view_of(score), view_of(path));
  return {score, path};
}

Tensor draw_paths(const Tensor& emissions, const Tensor& transitions, const MaybeTensor& initial,
                  const MaybeTensor& final, const MaybeTensor& mask, Lower lower, const Tensor& seeds,
                  int64_t samples) {
  const Chain chain = chain_of(emissions, transitions, initial, final, mask, lower);
  const View& like = chain.emissions;
  Tensor paths = allocate(std::array{like.sizes[0], samples, like.sizes[1]}, DType::int64, like.device);
  sample_paths(context_for(like.device), chain, view_of(seeds), view_of(paths));
  return paths;
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("log_partition", SPARRING_BOX(partition));
  library.impl("chain_gradients", SPARRING_BOX(gradients));
  library.impl("viterbi", SPARRING_BOX(best_path));
  library.impl("sample_paths", SPARRING_BOX(draw_paths));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sparring, library) {
  const auto define = [&](const std::string& name, const std::string& rest) {
    library.def((name +
                 "(Tensor emissions, Tensor transitions, Tensor? initial, Tensor? final, Tensor? mask, int? lower" +
                 rest)
                    .c_str());
  };
  define("log_partition", ", bool traced) -> (Tensor, Tensor)");
  define("chain_gradients", ", Tensor messages, Tensor? grad, int wanted) -> (Tensor, Tensor, Tensor, Tensor)");
  define("viterbi", ") -> (Tensor, Tensor)");
  define("sample_paths", ", Tensor seeds, SymInt samples) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(sparring, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(sparring, CUDA, library) { register_kernels(library); }

}  // namespace sparring::binding
