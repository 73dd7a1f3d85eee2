#include "core/segments/backward.h"

#include "cuda/segments/crews.cuh"

namespace sparring::cuda {
namespace {

template <class Value>
struct PrepareRecords {
  using Walk = segments::Backward<Value, LabelCrew<kWarp, false>>;
  segments::Model model;

  __device__ void operator()(const Team& /*team*/, int64_t item, int64_t step, int64_t label) const {
    Walk::prepare(model, item, static_cast<int>(step), static_cast<int>(label));
  }
};

}  // namespace

void walk_backward(const Call& call, const segments::Model& given) {
  with_types_of<ScalarMath, true>(given, [&]<class Value>(Value) {
    segments::Model model = given;
    model.record_pitch = PrepareRecords<Value>::Walk::record_bytes(model);
    const auto records = call.allocate(model.items() * model.record_pitch);
    model.records = static_cast<char*>(records.get());
    Bodies::run(call, {model.scores.emissions.shape()}, PrepareRecords<Value>{model});
    walk_segments<segments::Backward, Value>(call, model);
  });
}

}  // namespace sparring::cuda
