// The kernels of CTC and the transducer for PyTorch.
#include "sparring/losses.h"

#include "torch/structures.h"

namespace sparring::binding::for_losses {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

// CTC's scores and their gradient have the frames first.
View with_items_first(View view) {
  if (view.rank == 3) std::swap(view.sizes[0], view.sizes[1]), std::swap(view.strides[0], view.strides[1]);
  return view;
}

template <auto Kernel>
struct OnUtterances;
template <class Returned, class... Others, Returned (*Kernel)(const Context&, const Utterances&, Reduction, Others...)>
struct OnUtterances<Kernel> {
  static Returned call(const Tensor& scores, const Tensor& targets, const Tensor& input_lengths,
                       const Tensor& target_lengths, int64_t blank, bool holds_logits, int64_t longest_target,
                       int64_t reduction, Others... others) {
    const Utterances utterances{with_items_first(view_of(scores)),
                                view_of(targets),
                                view_of(input_lengths),
                                view_of(target_lengths),
                                blank,
                                holds_logits,
                                longest_target};
    return Kernel(context_for(utterances.scores.device), utterances, static_cast<Reduction>(reduction), others...);
  }
};

// A reduced loss has no axis here, and one entry in C++.
View as_vector(const Tensor& tensor) {
  const View view = view_of(tensor);
  return view.rank == 0 ? View(view.data, view.dtype, {1}, view.device) : view;
}

Tensor loss_like(const View& scores, Reduction reduction) {
  return reduction == Reduction::none ? per_item(scores) : allocate({}, total_dtype(scores), scores.device);
}

Result saved_like(const View& scores, bool saves, int64_t size) {
  return {saves, std::array{scores.sizes[0], size}, total_dtype(scores), scores.device};
}

Pair ctc(const Context& context, const Utterances& utterances, Reduction reduction, bool zero_infinity, bool saves) {
  Tensor loss = loss_like(utterances.scores, reduction);
  const Result saved = saved_like(utterances.scores, saves, saves ? ctc_saved_size(utterances) : 0);
  ctc_loss(context, utterances, reduction, zero_infinity, as_vector(loss), saved.view);
  return {loss, saved.tensor};
}

Tensor ctc_gradient(const Context& context, const Utterances& utterances, Reduction reduction, const Tensor& saved,
                    const Tensor& grad) {
  const Result gradient(true, with_items_first(utterances.scores), utterances.scores.device);
  ctc_loss_backward(context, utterances, reduction, view_of(saved), as_vector(grad),
                    with_items_first(view_of(gradient.tensor)));
  return gradient.tensor;
}

Pair rnnt(const Context& context, const Utterances& utterances, Reduction reduction, double /*clamp*/, bool saves) {
  Tensor loss = loss_like(utterances.scores, reduction);
  const Result saved = saved_like(utterances.scores, saves, saves ? rnnt_saved_size(utterances) : 0);
  rnnt_loss(context, utterances, reduction, as_vector(loss), saved.view);
  return {loss, saved.tensor};
}

Tensor rnnt_gradient(const Context& context, const Utterances& utterances, Reduction reduction, const Tensor& saved,
                     const Tensor& grad, double clamp) {
  const Result gradient(true, utterances.scores, utterances.scores.device);
  rnnt_loss_backward(context, utterances, reduction, clamp, view_of(saved), as_vector(grad), view_of(gradient.tensor));
  return gradient.tensor;
}

Pair best_labels(const Tensor& log_probs, const Tensor& targets, const MaybeTensor& input_lengths,
                 const MaybeTensor& target_lengths, int64_t blank) {
  const View frames = view_of(log_probs);
  const std::array sizes{frames.sizes[0], frames.sizes[1]};
  Tensor labels = allocate(sizes, DType::int64, frames.device), scores = allocate(sizes, frames.dtype, frames.device);
  forced_align(context_for(frames.device),
               {frames, view_of(targets), view_of(input_lengths), view_of(target_lengths), blank}, view_of(labels),
               view_of(scores));
  return {labels, scores};
}

void register_kernels(Library& library) {
  library.impl("ctc_loss", SPARRING_BOX(OnUtterances<ctc>::call));
  library.impl("ctc_gradient", SPARRING_BOX(OnUtterances<ctc_gradient>::call));
  library.impl("rnnt_loss", SPARRING_BOX(OnUtterances<rnnt>::call));
  library.impl("rnnt_gradient", SPARRING_BOX(OnUtterances<rnnt_gradient>::call));
  library.impl("forced_align", SPARRING_BOX(best_labels));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparring, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(sparring, CUDA, library) { register_kernels(library); }

}  // namespace sparring::binding::for_losses
