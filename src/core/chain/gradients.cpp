#include "core/chain/gradients.h"
#include "sparring/matmul.h"

#include "core/chain/arc_functors.h"
#include "core/chain/gradient_functors.h"
#include "core/graph/problems.h"

namespace sparring::chains {
namespace {

View view_of(const Call& call, const AnyMatrices& x) {
  return {x.data, x.dtype, std::array{x.batch, x.rows, x.columns},
          std::array{x.batch_stride, x.row_stride, x.column_stride}, call.device};
}

// Overwrites `result` with the gradient for `b` of a log product.
template <class T>
void log_product_gradient(const Call& call, const Matrices<const T>& a, const Matrices<const T>& b,
                          const Matrices<const T>& grad, const Matrices<T>& result) {
  const Shape shape = grad.shape();
  const Held<Matrices<T>> arrays[] = {call.scratch<T>(shape), call.scratch<T>(shape), call.scratch<T>(shape),
                                      call.scratch<T>({shape.batch, shape.rows, 2}),
                                      call.scratch<T>({shape.batch, 2, shape.columns})};
  const SavedProduct saved{view_of(call, arrays[1]), view_of(call, arrays[2]), view_of(call, arrays[3]),
                           view_of(call, arrays[4])};
  Context exact = call.context;
  exact.allow_tf32 = false;
  matmul(exact, Semiring::log, view_of(call, a), view_of(call, b), view_of(call, arrays[0]), saved);
  matmul_backward(exact, Semiring::log, view_of(call, a), view_of(call, b), saved, view_of(call, grad), {},
                  view_of(call, result));
}

// Returns false, and writes nothing, if the walks cannot make these gradients as they go.
template <class T>
bool differentiate_in_walks(const Call& call, const Scores<T>& scores, Schedule<T>& schedule,
                            const Cells<const T>& saved, const Matrices<const T>& grad, const Gradients<T>& gradients) {
  const Kernels<T>& own = kernels<T>(call);
  if (own.fuses_gradients == nullptr || scores.is_packed || scores.is_graph() || scores.by_step) return false;
  GradientWalks<T> problem{schedule.outward_walks(saved), saved, grad, gradients};
  const Walks<T>& walks = problem.walks;
  const Matrices<T> result = transition_rows(scores, gradients.transitions);
  const Shape parts{scores.sequences(), walks.stretch_count * walks.pieces, result.columns};
  // Each walk has its own sums, which short sequences do not repay.
  if ((result && parts.count() > scores.emissions.count()) || !own.fuses_gradients(call, walks)) return false;
  const auto edges = result ? call.scratch<T>(parts) : Held<Matrices<T>>();
  problem.edges = edges;
  const Stretch<T>& left = walks.stretches[0];
  Held<AnyMatrices> lead_copy;
  if (left.lead > 0) {
    problem.lead_emissions = scores.emissions;
    problem.lead_emissions.data += left.steps.end * scores.emissions.row_stride, problem.lead_emissions.rows = 1;
    if (gradients.emissions.data == scores.emissions.data)
      problem.lead_emissions = (lead_copy = call.copy_of(problem.lead_emissions, kDTypeOf<T>)).template as<const T>();
  }
  own.walk_gradients(call, problem);
  if (result) {
    const Shape by_owner{result.rows, parts.batch * parts.rows / result.rows, parts.columns};
    add_parts<T>(call, {Layout::row_major(by_owner), edges.data}, result, false);
  }
  return true;
}

}  // namespace

// For many states, tensor cores and packed panels repay the log product's extra passes.
template <class T>
bool TransitionGradient<T>::is_one_product() const {
  constexpr int kFewestStates = 193;
  if (kind_ != ValueKind::sum || scores_.by_step || (scores_.is_packed && scores_.by_sequence)) return false;
  if (scores_.is_graph()) return !kernels<T>(call_).holds_arcs(call_, scores_);
  return !scores_.band.is_banded() && scores_.states() >= kFewestStates;
}

template <class T>
void TransitionGradient<T>::add_as_product(const Window<T>& window, const Matrices<const T>& marginals) const {
  const int64_t states = scores_.states(), owners = result_.rows;
  const Shape by_sequence{scores_.lines(), window.size(), states};
  const Shape shape{owners, by_sequence.batch * by_sequence.rows / owners, states};
  const auto before = call_.scratch<T>(shape), after = call_.scratch<T>(shape);
  const Layout rows = Layout::row_major(by_sequence);
  kernels<T>(call_).run(call_, {{1, rows.batch, rows.rows}, states, 16.0 * static_cast<double>(states)},
                        EdgeOperands<T>{scores_, window, marginals, {rows, before.data}, {rows, after.data}});

  const Layout stored = Layout::row_major({owners, scores_.height(), scores_.width()});
  const auto sums = has_started_ ? call_.scratch<T>(stored) : Held<Matrices<T>>({stored, result_.data});
  if (scores_.is_graph()) {
    graphs::log_weight_gradient(call_, scores_.by_target, scores_.transitions, before.transposed(), after.transposed(),
                                sums);
  } else {
    log_product_gradient<T>(call_, before, scores_.transitions, after, sums);
  }
  if (has_started_) add_parts<T>(call_, {Layout::row_major({owners, 1, result_.columns}), sums.data}, result_, true);
}

template <class T>
void TransitionGradient<T>::sum_arcs(const EdgeSums<T>& problem) const {
  const Kernels<T>& own = kernels<T>(call_);
  if (kind_ == ValueKind::sum && own.holds_arcs(call_, scores_)) return own.sum_edges(call_, problem);
  const auto arrivals = scratch_cells<T>(call_, kind_, {scores_.lines(), problem.window.size(), scores_.states()});
  own.run(call_, {arrivals.shape(), scores_.depth(), 32.0 * scores_.depth()},
          ArcArrivals<T>{scores_, kind_, problem.window, arrivals});
  const double cost = 32.0 * static_cast<double>(ceil_div(problem.groups.items(), problem.groups.parts));
  own.run(call_, {{problem.groups.owners(), problem.groups.parts, scores_.width()}, 1, cost},
          ArcMarginals<T>{problem, arrivals});
}

template <class T>
void TransitionGradient<T>::add(const Window<T>& window, const Matrices<const T>& marginals,
                                const Matrices<const T>& slopes) {
  if (!result_ || result_.count() == 0) return;
  if (is_one_product()) {
    add_as_product(window, marginals);
    has_started_ = true;
    return;
  }
  EdgeGroups groups = edge_groups(call_, scores_, window.size(), window.left.begin);
  if (!has_started_ && groups.parts > 1) parts_ = call_.scratch<T>({groups.owners(), groups.parts, result_.columns});
  groups.parts = parts_ ? parts_.rows : 1;
  const Matrices<T> sums(Layout::row_major({result_.rows * groups.parts, scores_.height(), scores_.width()}),
                         parts_ ? parts_.data : result_.data);
  // No edge reaches a band's slots outside the matrix, or a graph's padding.
  if (!has_started_ && (scores_.band.is_banded() || scores_.is_graph())) call_.fill(sums, 0);
  const EdgeSums<T> problem{
      scores_, kind_, window, marginals, slopes, groups, scores_.band.unfold(sums), has_started_ && !scores_.by_step};
  scores_.is_graph() ? sum_arcs(problem) : kernels<T>(call_).sum_edges(call_, problem);
  has_started_ = true;
}

template <class T>
void TransitionGradient<T>::finish() const {
  if (parts_) add_parts<T>(call_, parts_, result_, false);
}

template <class T>
void differentiate(const Call& call, const Scores<T>& scores, ValueKind kind, Schedule<T>& schedule,
                   const Cells<const T>& saved, const Matrices<const T>& grad, const Gradients<T>& gradients) {
  if (clear_if_empty(call, scores, gradients)) return;
  const Shape shape = scores.emissions.shape();
  const auto result = gradients.emissions ? Held<Matrices<T>>(gradients.emissions) : scratch_lines<T>(call, shape);
  const Gradients<T> all{result, gradients.transitions, gradients.initial, gradients.final};
  if (kind == ValueKind::sum && differentiate_in_walks(call, scores, schedule, saved, grad, all)) return;
  const bool has_slopes = kind == ValueKind::tangent;
  const auto marginals = has_slopes ? scratch_lines<T>(call, shape) : result;
  // A packed sequence may have no step at which to write these.
  if (scores.is_packed) call.fill(gradients.initial, 0), call.fill(gradients.final, 0);
  const Matrices<T> slopes = has_slopes ? Matrices<T>(result) : Matrices<T>();
  TransitionGradient<T> edges(call, scores, kind, gradients.transitions);
  schedule.walk_outward(saved, schedule.windows_for(edges.fewest_windows()), [&](const Window<T>& window) {
    const Work work{{1, shape.batch, window.size()}, shape.columns, 256 + 16.0 * static_cast<double>(shape.columns)};
    kernels<T>(call).run(
        call, work, Posterior<T>{scores, kind, window, grad, marginals, slopes, gradients.initial, gradients.final});
    edges.add(window, marginals, slopes);
  });
  edges.finish();
}

template class TransitionGradient<float>;
template class TransitionGradient<double>;
template void differentiate(const Call&, const Scores<float>&, ValueKind, Schedule<float>&, const Cells<const float>&,
                            const Matrices<const float>&, const Gradients<float>&);
template void differentiate(const Call&, const Scores<double>&, ValueKind, Schedule<double>&,
                            const Cells<const double>&, const Matrices<const double>&, const Gradients<double>&);

}  // namespace sparring::chains
