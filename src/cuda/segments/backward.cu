#include "core/segments/backward.h"
#include "cuda/segments/crews.cuh"

void sparring::cuda::walk_backward(const Call& call, const segments::Model& model) {
  with_types_of<ScalarMath, true>(model, [&]<class Value>(Value) {
    using T = typename Value::T;
    const auto outlets =
        call.scratch<T>({1, model.items(), int64_t{model.lengths.most} * parts_of(Value::kKind) * model.labels});
    walk_segments<segments::Backward, Value>(call, model, Matrices<T>(outlets));
  });
}
