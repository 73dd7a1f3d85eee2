#include "core/chain/model.h"

#include "core/chain/gradients.h"

namespace sparring::chains {
namespace {

// The first entry along the second axis.
View without_second_axis(const View& view) {
  return {view.data, view.dtype, std::array{view.sizes[0], view.sizes[2], view.sizes[3]},
          std::array{view.strides[0], view.strides[2], view.strides[3]}, view.device};
}

}  // namespace

template <class T>
Model<T>::Model(const Chain& chain, const ChainDirection& direction)
    : arguments{chain.emissions.device}, transitions_(chain.transitions) {
  constexpr int64_t kMostStates = int64_t{1} << 30;
  const AnyMatrices emissions = matrices_of("emissions", chain.emissions);
  if (chain.emissions.rank != 3) reject("emissions", "3 axes", std::to_string(chain.emissions.rank));
  if (emissions.dtype != kDType) reject("emissions", "float32 or float64", describe(emissions.dtype));
  if (emissions.columns > kMostStates) reject("emissions", "at most 2^30 states", std::to_string(emissions.columns));
  scores.emissions = emissions.as<const T>();

  const Operand& view = chain.transitions;
  if (view.rank != 2 && view.rank != 4) reject("transitions", "2 or 4 axes", std::to_string(view.rank));
  scores.by_sequence = view.rank == 4 && view.sizes[0] != 1;
  scores.by_step = view.rank == 4 && view.sizes[1] != 1;
  if (scores.by_step && view.sizes[1] != at_least<int64_t>(scores.steps() - 1, 0)) {
    reject("transitions", "1 matrix, or 1 fewer than the " + std::to_string(scores.steps()) + " steps",
           std::to_string(view.sizes[1]));
  }
  scores.band = diagonals_of("transitions", view.band, Layout::row_major({1, 1, view.sizes[view.rank - 1]}));
  read_transitions("transitions", view, scores);
  scores.initial = boundary("initial", chain.initial);
  scores.final = boundary("final", chain.final);
  scores.mask = arguments.input("mask", chain.mask, {1, emissions.batch, emissions.rows}, {DType::boolean})
                    .template as<const uint8_t>();

  scores.tangents.emissions = input("direction.emissions", direction.emissions, emissions.shape());
  if (direction.transitions) {
    check_like_transitions("direction.transitions", *direction.transitions);
    read_transitions("direction.transitions", *direction.transitions, scores.tangents);
  }
  scores.tangents.initial = boundary("direction.initial", direction.initial);
  scores.tangents.final = boundary("direction.final", direction.final);
}

template <class T>
void Model<T>::read_transitions(const char* argument, const View& view, Parts<T>& parts) const {
  View first = view.rank == 4 ? without_second_axis(view) : view;
  // Without a matrix there is no memory. This one is never used, but a kernel may read it.
  const bool is_absent = view.rank == 4 && view.sizes[1] == 0;
  if (is_absent && scores.emissions.count() > 0) {
    first.data = const_cast<T*>(scores.emissions.data), first.strides = {};
  } else if (is_absent) {
    first.data = &parts;
  }
  const Shape shape{scores.by_sequence ? scores.sequences() : 1, scores.states(), scores.width()};
  parts.transitions = scores.band.unfold(arguments.input(argument, first, shape, {kDType})).template as<const T>();
  parts.step_stride = scores.by_step && !is_absent ? view.strides[1] : 0;
}

template <class T>
void Model<T>::check_like_transitions(const char* argument, const View& view) const {
  if (view.rank != transitions_.rank || view.sizes != transitions_.sizes || view.dtype != transitions_.dtype ||
      view.device != transitions_.device) {
    reject(argument, "the transitions' shape, dtype and device", "others");
  }
}

template <class T>
Matrices<const T> Model<T>::boundary(const char* argument, const std::optional<View>& view) const {
  const bool is_shared = view && view->rank == 1;
  Matrices<const T> rows = input(argument, view, {1, is_shared ? 1 : scores.sequences(), scores.states()});
  rows.rows = scores.sequences();
  return rows;
}

template <class T>
Gradients<T> Model<T>::gradients(const ChainGradients& views) const {
  const Shape shape = scores.emissions.shape(), ends{1, shape.batch, shape.columns};
  Gradients<T> checked{output("gradients.emissions", views.emissions, shape), nullptr,
                       output("gradients.initial", views.initial, ends), output("gradients.final", views.final, ends)};
  if (!views.transitions) return checked;
  check_like_transitions("gradients.transitions", *views.transitions);
  check_row_major("gradients.transitions", *views.transitions);
  checked.transitions = static_cast<T*>(views.transitions->data);
  if (checked.transitions == nullptr && transition_rows(scores, checked.transitions).count() > 0)
    reject("gradients.transitions", "memory", "a null pointer");
  return checked;
}

template <class T>
Cells<T> messages_of(const Arguments& arguments, const std::optional<View>& view, Shape shape) {
  if (!view) return {};
  if (view->rank != 4 || view->sizes[1] != 2) reject("messages", "the shape [sequences, 2, steps, states]", "another");
  check_row_major("messages", *view);
  const Matrices<T> first =
      arguments.output("messages", without_second_axis(*view), shape, {kDTypeOf<T>}).template as<T>();
  return {{{shape, 2 * shape.rows * shape.columns, shape.columns, 1}, first.data}, shape.rows * shape.columns};
}

template class Model<float>;
template class Model<double>;
template Cells<float> messages_of(const Arguments&, const std::optional<View>&, Shape);
template Cells<double> messages_of(const Arguments&, const std::optional<View>&, Shape);

}  // namespace sparring::chains
