#include "core/segments/backward.h"
#include "cuda/segments/crews.cuh"

void sparring::cuda::walk_backward(const Call& call, const segments::Model& model) {
  const Held<AnyMatrices> outlets = call.scratch(model.precision(), {1, model.items(), model.outlets_size()});
  segments::Model own = model;
  own.outlets = outlets;
  with_types_of<ScalarMath, true>(model,
                                  [&]<class Value>(Value) { walk_segments<segments::Backward, Value>(call, own); });
}
