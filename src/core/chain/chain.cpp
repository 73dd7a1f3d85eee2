// A chain's totals, and their derivatives.
#include "core/chain/gradients.h"
#include "core/chain/model.h"
#include "core/chain/second_walk.h"

namespace sparring {
namespace {

using namespace chains;

// Walks inward and outward in one call.
template <class T>
void differentiate_afresh(const Call& call, const Scores<T>& scores, ValueKind kind, const Matrices<const T>& grad,
                          const Gradients<T>& gradients, const Matrices<T>& slope) {
  const bool goes_outward = gradients.emissions || gradients.transitions || gradients.initial || gradients.final;
  const auto saved = goes_outward ? scratch_cells<T>(call, kind, scores.emissions.shape()) : Held<Cells<T>>();
  Schedule<T> schedule(call, scores, kind);
  schedule.walk_inward(saved, {.total = {}, .mean = slope});
  if (goes_outward) differentiate<T>(call, scores, kind, schedule, saved, grad, gradients);
}

}  // namespace

void log_partition(const Context& context, const Chain& chain, const View& total, const std::optional<View>& messages) {
  with_model(chain, {}, [&]<class T>(Model<T>& model) {
    const Results results{model.output("total", total, model.per_sequence())};
    const Cells<T> saved = messages_of<T>(model.arguments, messages, model.scores.emissions.shape());
    model.run(context, "log_partition", [&](const Call& call) {
      Schedule<T>(call, model.scores, ValueKind::sum).walk_inward(saved, results);
      settle_doubts(call, model.scores, ValueKind::sum, results.total, results);
    });
  });
}

void log_partition_backward(const Context& context, const Chain& chain, const View& messages,
                            const std::optional<View>& grad_total, const ChainGradients& gradients) {
  with_model(chain, {}, [&]<class T>(Model<T>& model) {
    const Cells<T> saved = messages_of<T>(model.arguments, messages, model.scores.emissions.shape());
    const Matrices<const T> grad = model.input("grad_total", grad_total, model.per_sequence());
    const Gradients<T> results = model.gradients(gradients);
    model.run(context, "log_partition_backward", [&](const Call& call) {
      Schedule<T> schedule(call, model.scores, ValueKind::sum);
      differentiate<T>(call, model.scores, ValueKind::sum, schedule, saved, grad, results);
    });
  });
}

void marginals(const Context& context, const Chain& chain, const std::optional<View>& grad_total,
               const ChainGradients& gradients) {
  with_model(chain, {}, [&]<class T>(Model<T>& model) {
    const Matrices<const T> grad = model.input("grad_total", grad_total, model.per_sequence());
    const Gradients<T> results = model.gradients(gradients);
    model.run(context, "marginals",
              [&](const Call& call) { differentiate_afresh(call, model.scores, ValueKind::sum, grad, results, {}); });
  });
}

void hessian_product(const Context& context, const Chain& chain, const ChainDirection& direction,
                     const std::optional<View>& grad_total, const ChainGradients& changes,
                     const std::optional<View>& slope) {
  with_model(chain, direction, [&]<class T>(Model<T>& model) {
    const Matrices<const T> grad = model.input("grad_total", grad_total, model.per_sequence());
    const Gradients<T> results = model.gradients(changes);
    const Matrices<T> slopes = model.output("slope", slope, model.per_sequence());
    model.run(context, "hessian_product", [&](const Call& call) {
      differentiate_afresh(call, model.scores, ValueKind::tangent, grad, results, slopes);
    });
  });
}

void entropy(const Context& context, const Chain& chain, const View& out) {
  with_model(chain, {}, [&]<class T>(Model<T>& model) {
    const Results results{.total = {}, .mean = model.output("out", out, model.per_sequence())};
    model.run(context, "entropy", [&](const Call& call) {
      Schedule<T>(call, model.scores, ValueKind::entropy).walk_inward({}, results);
      settle_doubts(call, model.scores, ValueKind::entropy, results.mean, results);
    });
  });
}

}  // namespace sparring
