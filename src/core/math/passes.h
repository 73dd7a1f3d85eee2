// A pass over a structure: its value type, and what it reports for each item.
#pragma once

#include "core/base/items.h"
#include "core/math/values.h"

namespace sparring {

struct Pass {
  ValueKind kind = ValueKind::sum;
  DType dtype = DType::float32;  // of the scores and the results
  Lengths lengths{};
  // [0, 0, item]; each may be absent. The mean is the entropy, or the total's derivative.
  AnyMatrices total{}, mean{}, grad{};

  // Tangents and entropies are always float64: their means grow with the item, and only the differences count.
  [[nodiscard]] SPARRING_INLINE DType precision() const { return parts_of(kind) == 3 ? DType::float64 : dtype; }
  [[nodiscard]] SPARRING_INLINE double rounded(double x) const {
    return dtype == DType::float64 ? x : static_cast<float>(x);
  }

  SPARRING_INLINE void report(int64_t item, double log_sum, double its_mean) const {
    if (total) write(total, 0, 0, item, log_sum);
    if (!mean) return;
    if (kind == ValueKind::entropy && its_mean < 0) its_mean = 0;
    write(mean, 0, 0, item, is_nan(log_sum) ? log_sum : is_infinite(rounded(log_sum)) ? 0 : its_mean);
  }
  // For a length of 0, or a bad one.
  SPARRING_INLINE void report_no_parts(int64_t item) const { report(item, lengths.of(item) < 0 ? kNaN<double> : 0, 0); }

  // What the item's flows are multiplied by to give its gradients.
  [[nodiscard]] SPARRING_INLINE double factor(int64_t item, double log_sum) const {
    return is_nan(log_sum) ? log_sum : is_infinite(rounded(log_sum)) ? 0 : grad ? read(grad, 0, 0, item) : 1;
  }
};

// For a value of scalars.
template <class Value>
SPARRING_INLINE double mean_of(const Value& value) {
  if constexpr (kHasMean<Value>) {
    return value.mean;
  } else {
    return 0;
  }
}

// Calls visit(Value{}) with the value type of a pass whose precision is that of `Math`. With Flows, its kind is a sum
// or a tangent.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Math, bool Flows = false, class Visit>
SPARRING_INLINE void with_pass_type(ValueKind kind, const Visit& visit) {
  if constexpr (std::is_same_v<typename Math::Scalar, double>) {
    if (kind == ValueKind::tangent) return visit(TangentValue<Math>{});
    if constexpr (!Flows) {
      if (kind == ValueKind::entropy) return visit(EntropyValue<Math>{});
    }
  }
  if constexpr (!Flows) {
    if (kind == ValueKind::best) return visit(BestValue<Math>{});
  }
  visit(SumValue<Math>{});
}

// The same in the pass's own precision.
template <template <class> class Math, bool Flows = false, class Visit>
void with_types_of(const Pass& pass, const Visit& visit) {
  with_compute_type(pass.precision(), [&]<class T>(T) { with_pass_type<Math<T>, Flows>(pass.kind, visit); });
}

}  // namespace sparring
