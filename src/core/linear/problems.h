// What a back end does for linear layers.
#pragma once

#include "core/base/backend.h"
#include "core/linear/packing.h"
#include "core/math/activations.h"

namespace sparring {

// What becomes of the sums. The bias and the scales are rows; all but `out` may be absent.
struct Epilogue {
  AnyMatrices out;
  AnyMatrices pre_activation{};
  AnyMatrices bias{};
  AnyMatrices x_scale{};
  AnyMatrices weight_scale{};
  Activation activation = Activation::none;

  // The same for a rectangle of the result.
  [[nodiscard]] Epilogue of(int64_t token, int64_t row, int64_t tokens, int64_t rows) const {
    return {out.block(0, token, row, tokens, rows), pre_activation.block(0, token, row, tokens, rows),
            bias.block(0, 0, row, 1, rows),         x_scale.block(0, 0, token, 1, tokens),
            weight_scale.block(0, 0, row, 1, rows), activation};
  }

  // Sum is float, double or int32_t.
  template <class Sum>
  SPARRING_INLINE void apply(int64_t token, int64_t row, Sum sum) const {
    if constexpr (std::is_integral_v<Sum>) {
      if (out.dtype != DType::int32) {
        return apply(token, row,
                     static_cast<float>(sum) * x_scale.load<float>(0, 0, token) * weight_scale.load<float>(0, 0, row));
      }
      if (bias) sum = static_cast<Sum>(static_cast<uint32_t>(sum) + bias.load<uint32_t>(0, 0, row));
    } else if (bias) {
      sum += bias.load<Sum>(0, 0, row);
    }
    if (pre_activation) pre_activation.store(0, token, row, sum);
    if constexpr (std::is_integral_v<Sum>) {
      out.store(0, token, row, activation == Activation::relu ? at_least(sum, 0) : sum);
    } else {
      out.store(0, token, row, activate<ScalarMath<Sum>>(activation, sum));
    }
  }
};

// The result is not empty, but there may be no columns.
struct Linear {
  AnyMatrices x;
  AnyWeight weight;
  Epilogue epilogue;
};

struct LinearKernels {
  void (*multiply)(const Call&, const Linear&);
  // out = grad @ weight, where none is empty. Null, or returns false, where it is better to expand the weight first.
  bool (*multiply_transposed)(const Call&, const AnyMatrices& grad, const AnyWeight&, const AnyMatrices& out);
  // `dense` may be the very values of a masked weight.
  void (*expand)(const Call&, const AnyWeight&, const AnyMatrices& dense);
  // result = grad times the activation's slope at z
  void (*through_activation)(const Call&, Activation, const AnyMatrices& z, const AnyMatrices& grad,
                             const AnyMatrices& result);
  void (*run_packing_job)(const Call&, const packing::Job&);
};

// Calls visit(T{}) with the type of a weight's values.
template <class Visit>
void with_weight_type(DType dtype, const Visit& visit) {
  with_type_among<float, double, Float16, BFloat16, int8_t>(dtype, visit);
}

}  // namespace sparring
