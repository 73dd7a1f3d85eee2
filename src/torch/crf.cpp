// The CRF's kernels for PyTorch. Unless `batch_first`, the steps are the first axis of the emissions, tags and mask.
#include "sparring/crf.h"

#include "torch/structures.h"

namespace sparring::binding::for_crf {
namespace {

View batch_first_view(View view, bool batch_first) {
  if (!batch_first) std::swap(view.sizes[0], view.sizes[1]), std::swap(view.strides[0], view.strides[1]);
  return view;
}

// A tensor of no axes as a vector.
View as_vector(const View& view) { return view.rank > 0 ? view : View(view.data, view.dtype, {1}, view.device); }

// A kernel whose first ten arguments are a CRF and its tags.
template <auto Kernel>
struct OnCrf;
template <class Returned, class... Others, Returned (*Kernel)(const Crf&, const View&, bool, Others...)>
struct OnCrf<Kernel> {
  static Returned call(const Tensor& emissions, const Tensor& transitions, const Tensor& start, const Tensor& end,
                       const Tensor& tags, const MaybeTensor& mask, const MaybeTensor& allowed,
                       const MaybeTensor& allowed_start, const MaybeTensor& allowed_end, bool batch_first,
                       Others... others) {
    const Crf crf{batch_first_view(view_of(emissions), batch_first),
                  view_of(transitions),
                  view_of(start),
                  view_of(end),
                  mask ? std::optional(batch_first_view(view_of(*mask), batch_first)) : std::nullopt,
                  view_of(allowed),
                  view_of(allowed_start),
                  view_of(allowed_end)};
    return Kernel(crf, batch_first_view(view_of(tags), batch_first), batch_first, others...);
  }
};

std::tuple<Tensor, Tensor, Tensor> likelihood(const Crf& crf, const View& tags, bool /*batch_first*/, int64_t number,
                                              bool saves) {
  const auto reduction = static_cast<Reduction>(number);
  const View& like = crf.emissions;
  const auto sequences = std::span(like.sizes).first(1);
  Tensor out = allocate(sequences.first(reduction == Reduction::none ? 1 : 0), like.dtype, like.device);
  const std::array sizes{(tags.rank == 3 ? 2 : 1) * like.sizes[0], int64_t{2}, like.sizes[1], like.sizes[2]};
  const Result messages(saves, sizes, like.dtype, like.device), weights(saves, sequences, like.dtype, like.device);
  crf_likelihood(context_for(like.device), crf, tags, reduction, as_vector(view_of(out)),
                 messages.view && weights.view ? std::optional(CrfSaved{*messages.view, *weights.view}) : std::nullopt);
  return {out, messages.tensor, weights.tensor};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> gradients(const Crf& crf, const View& tags, bool batch_first,
                                                     const Tensor& messages, const Tensor& weights, const Tensor& grad,
                                                     int64_t wanted) {
  const ScoreResults<4> results(wanted,
                                {batch_first_view(crf.emissions, batch_first), crf.transitions, crf.start, crf.end});
  auto views = results.views<CrfGradients>();
  if (views.emissions) views.emissions = batch_first_view(*views.emissions, batch_first);
  crf_likelihood_backward(context_for(tags.device), crf, tags, {view_of(messages), view_of(weights)},
                          as_vector(view_of(grad)), views);
  return results.tensors();
}

void register_kernels(Library& library) {
  library.impl("crf_likelihood", SPARRING_BOX(OnCrf<likelihood>::call));
  library.impl("crf_gradients", SPARRING_BOX(OnCrf<gradients>::call));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparring, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(sparring, CUDA, library) { register_kernels(library); }

}  // namespace sparring::binding::for_crf
