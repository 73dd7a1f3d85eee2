// The functions that code for both scalars and vectors calls, through a `Math` parameter. A CPU has `VectorMath`.
#pragma once

#include "core/math/semirings.h"

namespace sparring {

// The terms of exp(x) from the power First to Last, over x^First. V is T or a vector of T.
template <class T, int Last, int First = 0, class V>
SPARRING_INLINE V exp_series(V x) {
  constexpr auto kCoefficient = static_cast<T>([] {
    double inverse_factorial = 1;
    for (int n = 2; n <= First; ++n) inverse_factorial /= n;
    return inverse_factorial;
  }());
  if constexpr (First == Last) {
    return V{} + kCoefficient;
  } else {
    return exp_series<T, Last, First + 1>(x) * x + kCoefficient;
  }
}

// With this last power, the series is right to the last place for |x| up to ln(2) / 2.
template <class T>
inline constexpr int kExpDegree = sizeof(T) == 4 ? 7 : 13;

template <class T>
struct ScalarMath {
  using Scalar = T;
  using Value = T;
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

  SPARRING_INLINE static T exp(T x) { return fast_exp(x); }
  SPARRING_INLINE static T exp_near_zero(T x) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, float>) return fast_exp(x);
#endif
    return exp_series<T, kExpDegree<T>>(x);
  }
  // NaN wins in `larger`. In `higher` a NaN x loses, and y is not NaN.
  SPARRING_INLINE static T larger(T x, T y) { return pick<Maximum>(x, y); }
  SPARRING_INLINE static T higher(T x, T y) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, float>) return fmaxf(x, y);
#endif
    return at_least(x, y);
  }
  SPARRING_INLINE static T add_log(T offset, T x) { return sparring::add_log(offset, x); }
  SPARRING_INLINE static T erfc(T x) { return std::erfc(x); }
  SPARRING_INLINE static T reciprocal(T x) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, float>) return __fdividef(1, x);
#endif
    return 1 / x;
  }
  // For a y of moderate size.
  SPARRING_INLINE static T quotient(T x, T y) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, float>) {
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
      return x * y;
    }
#endif
    return x / y;
  }
  SPARRING_INLINE static T size(T x) { return std::abs(x); }
  SPARRING_INLINE static bool is_finite(T x) { return std::abs(x) < kInfinity<T>; }
  SPARRING_INLINE static bool any(bool condition) { return condition; }

  // Of term(0) ... term(count - 1). NaN wins.
  template <class Term>
  SPARRING_INLINE static T highest(int count, const Term& term) {
    T top = term(0);
    SPARRING_DEVICE_UNROLL
    for (int n = 1; n < count; ++n) top = pick<Maximum>(top, term(n));
    return top;
  }
};

}  // namespace sparring
