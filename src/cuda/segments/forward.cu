#include "core/segments/forward.h"
#include "cuda/segments/crews.cuh"

void sparring::cuda::walk_forward(const Call& call, const segments::Model& model) {
  with_types_of<ScalarMath>(model, [&]<class Value>(Value) { walk_segments<segments::Forward, Value>(call, model); });
}
