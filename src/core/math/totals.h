// Sums of values that grow a few terms at a time, and the flow of probability back through them.
//
// A flow of 1 enters at a structure's total, and each sum hands what reaches it to its terms, by their shares. The flow
// through a part is its marginal. A share is found from the very exponents that made the sum, so the shares add up to
// 1 however large the scores are.
#pragma once

#include "core/math/choices.h"
#include "core/math/sums.h"

namespace sparring {

template <class Value>
SPARRING_INLINE Total<Value> no_terms() {
  Total<Value> total{};
  total.top = Value::zero().exponent;
  return total;
}

template <class Value>
SPARRING_INLINE Total<Value> only_term(const Value& term) {
  return {term.exponent, term.at(term.exponent)};
}

template <class Value>
SPARRING_INLINE Value sum_in(const Total<Value>& total) {
  if constexpr (Value::kKind == ValueKind::best) {
    return {total.top};
  } else {
    return Value::from(total.sum, total.top);
  }
}

// The same terms' sum at a higher top.
template <class Value, class V>
SPARRING_INLINE typename Value::Linear sum_at(const Total<Value>& total, V top) {
  using Scale = Exponents<typename Value::Math>;
  const V power = Scale::power(total.top - top);
  if constexpr (Value::kKind == ValueKind::sum) {
    return total.sum * power;
  } else {
    const V surprise = Value::kKind == ValueKind::entropy ? total.sum.value * ((top - total.top) * Scale::kUnit) : V{};
    return {total.sum.value * power, power > 0 ? (total.sum.slope + surprise) * power : V{}};
  }
}

template <class Value, int Count>
SPARRING_INLINE void add_terms(Total<Value>& total, const Value (&terms)[Count]) {
  auto top = terms[0].exponent;
  SPARRING_UNROLL
  for (int n = 1; n < Count; ++n) top = Value::Math::larger(top, terms[n].exponent);
  top = Value::Math::larger(total.top, top);
  if constexpr (Value::kKind != ValueKind::best) {
    auto sum = terms[0].at(top);
    SPARRING_UNROLL
    for (int n = 1; n < Count; ++n) sum = sum + terms[n].at(top);
    total.sum = sum_at(total, top) + sum;
  }
  total.top = top;
}

// Of the terms of all the team's members.
template <class Value, class Team>
SPARRING_INLINE Total<Value> team_total(const Team& team, Total<Value> own) {
  const auto top = team.highest(own.top);
  if constexpr (Value::kKind != ValueKind::best) own.sum = team_sum(team, sum_at(own, top));
  return {top, own.sum};
}

template <class Value, int Count, class Team>
SPARRING_INLINE Total<Value> team_total(const Team& team, const Value (&terms)[Count]) {
  Total<Value> total{};
  total.top = terms[0].exponent;
  SPARRING_UNROLL
  for (int n = 1; n < Count; ++n) total.top = Value::Math::larger(total.top, terms[n].exponent);
  total.top = team.highest(total.top);
  if constexpr (Value::kKind != ValueKind::best) {
    total.sum = terms[0].at(total.top);
    SPARRING_UNROLL
    for (int n = 1; n < Count; ++n) total.sum = total.sum + terms[n].at(total.top);
    total.sum = team_sum(team, total.sum);
  }
  return total;
}

// A sum that hands on a flow: its top, and the flow for each unit of a term there.
template <class Value>
struct Outlet {
  using V = typename Value::V;
  using Flow = typename Value::Linear;

  V top;
  Flow rate;

  // With a flow of 1.
  SPARRING_INLINE static Outlet of(const Total<Value>& total) {
    const V sum = value_of(total.sum);
    V inverse = Value::Math::quotient(V{} + 1, sum);
#ifdef __CUDA_ARCH__
    // A biased inverse makes a long flow drift. A GPU's is approximate, and this step mends it. A CPU's is correctly
    // rounded, and without a fused multiply-add this step would bias it.
    inverse += inverse * (1 - sum * inverse);
#endif
    inverse = sum > 0 ? inverse : V{};
    if constexpr (Value::kKind == ValueKind::sum) {
      return {total.top, inverse};
    } else {
      return {total.top, {inverse, -(total.sum.slope * inverse) * inverse}};
    }
  }
  [[nodiscard]] SPARRING_INLINE Outlet fed(const Flow& flow) const { return {top, rate * flow}; }
  [[nodiscard]] SPARRING_INLINE Flow flow_to(const Value& term) const { return rate * term.at(top); }
};

// Lets a GPU move a value in as few accesses as its size allows.
template <class Whole>
struct alignas(sizeof(Whole) % 16 == 0 && alignof(Whole) < 16 ? 16
               : sizeof(Whole) % 8 == 0 && alignof(Whole) < 8 ? 8
                                                              : alignof(Whole)) Aligned : Whole {
  Aligned() = default;
  SPARRING_INLINE Aligned(const Whole& whole) : Whole(whole) {}
};

}  // namespace sparring
