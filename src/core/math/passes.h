// A pass over a structure: its value type, and what it reports for each item.
#pragma once

#include "core/base/items.h"
#include "core/math/drift.h"
#include "core/math/offsets.h"
#include "core/math/values.h"

namespace sparring {

struct Pass {
  ValueKind kind = ValueKind::sum;
  DType dtype = DType::float32;  // of the scores and the results
  Lengths lengths{};
  // [0, 0, item]; each may be absent. The mean is the entropy, or the total's derivative.
  AnyMatrices total{}, mean{}, grad{};

  // Set on a second pass, in float64, which takes only the items whose first total this casts doubt on.
  bool is_second = false;
  Drift drift{};

  // Tangents and entropies are always float64: their means grow with the item, and only the differences count.
  [[nodiscard]] SPARRING_INLINE DType precision() const {
    return parts_of(kind) == 3 || is_second ? DType::float64 : dtype;
  }
  [[nodiscard]] SPARRING_INLINE bool skips(int64_t item) const {
    return is_second && !drift.casts_doubt(lengths.of(item), read(total, 0, 0, item));
  }

  // Here and below, `log_sum` is without the item's offsets, so it is -inf only if nothing is possible.
  SPARRING_INLINE void report(int64_t item, double log_sum, double its_mean, double offset = 0) const {
    log_sum = nan_for_infinity(log_sum);
    if (total) write(total, 0, 0, item, is_infinite(log_sum) ? log_sum : log_sum + offset);
    if (!mean) return;
    if (kind == ValueKind::entropy && its_mean < 0) its_mean = 0;
    write(mean, 0, 0, item, is_nan(log_sum) ? log_sum : is_infinite(log_sum) ? 0 : its_mean);
  }
  // For a length of 0, or a bad one.
  SPARRING_INLINE void report_no_parts(int64_t item) const { report(item, lengths.of(item) < 0 ? kNaN<double> : 0, 0); }

  // What the item's flows are multiplied by to give its gradients.
  [[nodiscard]] SPARRING_INLINE double factor(int64_t item, double log_sum) const {
    return is_nan(nan_for_infinity(log_sum)) ? kNaN<double>
           : is_infinite(log_sum)            ? 0
           : grad                            ? read(grad, 0, 0, item)
                                             : 1;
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
