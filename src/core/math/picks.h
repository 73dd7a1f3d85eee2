// Picks one term of a sum, on the way back to a derivation.
#pragma once

#include "core/math/random.h"
#include "core/math/values.h"

namespace sparring {

// Of best values it picks the first of the highest. Of sums it draws each in proportion to its size, as the winner of a
// race of exponential clocks, so that it needs no total.
template <class Value>
class Picker {
 public:
  SPARRING_INLINE Picker(const Matrices<const int64_t>& seeds, int64_t item, int64_t sample)
      : stream_(seeds ? seeds(0, 0, item) : 0, sample) {}

  // An index below `count`. Each member of the team calls term(index) on its share, in rising order.
  template <class Team, class Term>
  SPARRING_INLINE int pick(const Team& team, int count, const Term& term) {
    double highest = -kInfinity<double>;
    int place = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (int index = team.rank; index < count; index += team.size) {
      const double key = key_of(term(index), index);
      if (key > highest) highest = key, place = index;
    }
    draws_ += count;
    return team.lowest(highest == team.highest(highest) ? place : INT32_MAX);
  }

 private:
  [[nodiscard]] SPARRING_INLINE double key_of(const Value& value, [[maybe_unused]] int index) const {
    if constexpr (Value::kKind == ValueKind::best) {
      return value.exponent;
    } else {
      const float clock = -std::log(stream_.uniform(draws_ + index));
      return value.exponent * Exponents<ScalarMath<double>>::kUnit +
             add_log(0.0F, static_cast<float>(value.mantissa) / clock);
    }
  }

  RandomStream stream_;
  int64_t draws_ = 0;
};

}  // namespace sparring
