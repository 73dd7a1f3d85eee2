// Half types for kernels that have none.
#pragma once

#include "core/backend.h"

namespace sparring {

// A result that kernels compute as T, and that `finish` rounds if the caller wants a half type.
template <class T>
class WideResult {
 public:
  WideResult(const Call& call, const AnyMatrices& target) : call_(call), target_(target), wide_(target.as<T>()) {
    if (target && target.dtype != kDTypeOf<T>) wide_ = call.scratch<T>(target.shape());
  }

  [[nodiscard]] const Matrices<T>& get() const { return wide_; }
  void finish() const {
    if (wide_.memory) call_.backend.copy(call_, wide_, target_);
  }

 private:
  const Call& call_;
  AnyMatrices target_;
  Held<Matrices<T>> wide_;
};

inline void real_product(const Call& call, const AnyMatrices& a, const AnyMatrices& b, const AnyMatrices& out) {
  if (a.dtype == compute_dtype(a.dtype) || call.backend.gemm_takes_half_types) {
    return call.backend.gemm(call, a, b, out);
  }
  const WideResult<float> result(call, out);
  call.backend.gemm(call, call.widened<float>(a), call.widened<float>(b), result.get());
  result.finish();
}

}  // namespace sparring
