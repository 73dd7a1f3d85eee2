// exp and log on vectors, to within a few units in the last place.
#pragma once

#include <numbers>

#include "core/math/log_sum.h"
#include "cpu/base/simd.h"

namespace sparring::SPARRING_BACKEND {

template <class T>
struct FloatFormat {
  static constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  // Adding this leaves a small integer in the low bits of the mantissa.
  static constexpr T kRounder = T{3} * static_cast<T>(Int<T>{1} << (kMantissaBits - 1));
  // ln 2 in two parts. The first is short, so its product with an exponent is exact.
  static constexpr T kLn2High = 0.693145751953125;
  static constexpr T kLn2Low = static_cast<T>(1.42860682030941723212e-6);
};

// For x up to the logarithm of the largest number. NaN stays NaN; -inf, and whatever would be subnormal, gives 0.
template <class T>
SPARRING_INLINE Vec<T> exp(Vec<T> x) {
  using Format = FloatFormat<T>;
  constexpr int kDegree = sizeof(T) == 4 ? 6 : 13;
  constexpr T kLowest = sizeof(T) == 4 ? T{-87.33} : T{-708.39};

  const Vec<T> rounded = x * std::numbers::log2e_v<T> + Format::kRounder;
  const Vec<T> exponent = rounded - Format::kRounder;
  const Vec<T> rest = (x - exponent * Format::kLn2High) - exponent * Format::kLn2Low;
  const Vec<T> series = exp_series<T, kDegree>(rest);
  const Words<T> bits =
      (reinterpret_bits<Words<T>>(rounded) << Format::kMantissaBits) + reinterpret_bits<Words<T>>(splat(T{1}));
  return x < kLowest ? Vec<T>{} : series * reinterpret_bits<Vec<T>>(bits);
}

// offset + log(x) for a positive normal x. Any other x gives a meaningless number.
template <class T>
SPARRING_INLINE Vec<T> add_log(Vec<T> offset, Vec<T> x) {
  using Format = FloatFormat<T>;
  constexpr int kTerms = sizeof(T) == 4 ? 4 : 11;
  const auto bits = reinterpret_bits<Words<T>>(x);
  const Ints<T> power =
      reinterpret_bits<Ints<T>>(bits - reinterpret_bits<Words<T>>(splat(std::numbers::sqrt2_v<T> / 2))) >>
      Format::kMantissaBits;
  const auto mantissa = reinterpret_bits<Vec<T>>(bits - (reinterpret_bits<Words<T>>(power) << Format::kMantissaBits));
  const Vec<T> exponent =
      reinterpret_bits<Vec<T>>(power + reinterpret_bits<Int<T>>(Format::kRounder)) - Format::kRounder;

  // log m = 2 atanh s
  const Vec<T> s = (mantissa - 1) / (mantissa + 1);
  Vec<T> series = splat(T{2} / (2 * kTerms - 1));
  SPARRING_UNROLL
  for (int n = kTerms - 2; n >= 0; --n) series = series * (s * s) + T{2} / static_cast<T>(2 * n + 1);
  return (offset + exponent * Format::kLn2High) + (s * series + exponent * Format::kLn2Low);
}

template <class T>
SPARRING_INLINE Ints<T> is_finite(Vec<T> x) {
  return x - x == 0;  // NOLINT(misc-redundant-expression): NaN for infinities and NaN
}

// As core/math/scalar_math.h.
template <class T>
struct VectorMath {
  using Scalar = T;
  using Value = Vec<T>;
  using Bits = Words<T>;

  SPARRING_INLINE static Vec<T> add_log(Vec<T> offset, Vec<T> x) { return SPARRING_BACKEND::add_log<T>(offset, x); }
  SPARRING_INLINE static Ints<T> is_finite(Vec<T> x) { return SPARRING_BACKEND::is_finite<T>(x); }
  SPARRING_INLINE static bool any(Ints<T> lanes) { return SPARRING_BACKEND::any(lanes); }
  // NaN is tracked apart, so that one term waits for the last but one only through a plain maximum.
  template <class Term>
  SPARRING_INLINE static Vec<T> highest(int64_t count, const Term& term) {
    Vec<T> top[2] = {splat(-kInfinity<T>), splat(-kInfinity<T>)};
    Ints<T> has_nan{};
    for (int64_t n = 0; n < count; ++n) {
      const Vec<T> terms = term(n);
      top[0] = std::exchange(top[1], at_least(terms, top[0]));
      has_nan |= is_nan(terms);
    }
    return has_nan ? splat(kNaN<T>) : at_least(top[0], top[1]);
  }
  SPARRING_INLINE static Vec<T> exp(Vec<T> x) { return SPARRING_BACKEND::exp<T>(x); }
  SPARRING_INLINE static Vec<T> exp_near_zero(Vec<T> x) { return exp_series<T, kExpDegree<T>>(x); }
  SPARRING_INLINE static Vec<T> larger(Vec<T> x, Vec<T> y) {
    // All bits set is a NaN.
    return reinterpret_bits<Vec<T>>(reinterpret_bits<Ints<T>>(at_least(x, y)) | is_nan(x));
  }
  SPARRING_INLINE static Vec<T> higher(Vec<T> x, Vec<T> y) { return at_least(x, y); }
  SPARRING_INLINE static Vec<T> reciprocal(Vec<T> x) { return 1 / x; }
  SPARRING_INLINE static Vec<T> quotient(Vec<T> x, Vec<T> y) { return x / y; }
  SPARRING_INLINE static Vec<T> size(Vec<T> x) {
    return reinterpret_bits<Vec<T>>(reinterpret_bits<Ints<T>>(x) & std::numeric_limits<Int<T>>::max());
  }
  SPARRING_INLINE static Vec<T> erfc(Vec<T> x) {
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = std::erfc(x[lane]);
    return x;
  }
};

// A sum in the log semiring in each lane, and its result.
template <class T>
using LogSums = LogSum<VectorMath<T>>;
template <class T>
using LogResults = LogResult<T, VectorMath<T>>;

// Watches an operand for values that are not finite as it is packed.
template <class T>
struct Specials {
  Vec<T> highest{}, lowest{}, last_nan{};

  SPARRING_INLINE Vec<T> watch(Vec<T> values) {
    highest = at_least(values, highest);
    lowest = at_most(values, lowest);
    last_nan = is_nan(values) ? values : last_nan;
    return values;
  }
  template <class S>
  [[nodiscard]] bool can_make_nan(const Specials& other) const {
    return any(is_nan(last_nan + other.last_nan)) || S::infinities_clash(infinities(), other.infinities());
  }
  [[nodiscard]] unsigned infinities() const {
    return (any(highest == kInfinity<T>) ? 1U : 0U) | (any(lowest == -kInfinity<T>) ? 2U : 0U);
  }
};

}  // namespace sparring::SPARRING_BACKEND
