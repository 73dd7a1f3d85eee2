// Dense transitions that are the same at each step, as factors in registers. A lane has Terms adjacent sources.
#pragma once

#include "cuda/base/runs.cuh"
#include "cuda/chain/resident.cuh"

namespace sparring::cuda::chain {

template <class Kind, int Terms>
class FactoredColumn {
 public:
  using Value = Kind;
  using T = typename Value::T;
  using Linear = typename Value::Linear;
  static constexpr bool kKnowsOffsets = false;

  template <class Exchange>
  __device__ __forceinline__ FactoredColumn(const Walk<T>& walk, int target, bool exists, const Exchange& exchange)
      : scores_(walk.column(1, target)),
        first_(exchange.lanes.rank * Terms),
        count_(exists ? at_most(walk.walks.scores.states() - first_, Terms) : 0),
        recomputed_(walk.walks.recomputed) {
    T highest = -kInfinity<T>;
#pragma unroll 8
    for (int n = 0; n < Terms; ++n) {
      const T score = n < count_ ? scores_.scores[(first_ + n) * scores_.stride] : -kInfinity<T>;
      highest = larger(highest, score);
      used_runs_ |= score != -kInfinity<T> ? 1U << n / kRun : 0;
    }
    top_ = Factoring<Value>::top_for(exchange.lanes.highest(highest));
#pragma unroll
    for (int n = 0; n < Terms; ++n) factors_[n] = edge(n).at(top_);
  }

  __device__ __forceinline__ void request(int /*iteration*/) const {}
  __device__ __forceinline__ void refresh(int /*iteration*/) const {}

  // The log product's certificate decides between the factored sum and the direct one. `factored` may take each
  // row's sum of weights times factors.
  template <class Exchange, int Rows>
  __device__ __forceinline__ void sum(const Exchange& exchange, const Value (&own)[Rows],
                                      const Level<T> (&highest)[Rows], bool is_wanted, Value (&arrived)[Rows],
                                      Linear* factored = nullptr) const {
    constexpr int kChains = Rows > 1 ? 2 : 4, kPerLoad = 16 / sizeof(Linear);
    unsigned failed = 0;
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      Linear sums[kChains];
#pragma unroll
      for (int first = 0; first < Terms; first += kPerLoad) {
        const auto weights = *reinterpret_cast<const Run<Linear, kPerLoad>*>(exchange.weights(row) + first);
#pragma unroll
        for (int n = first; n < first + kPerLoad; ++n) {
          const Linear term = weights.item[n - first] * factors_[n];
          sums[n % kChains] = n < kChains ? term : sums[n % kChains] + term;
        }
      }
      if constexpr (kChains == 4) sums[0] = sums[0] + sums[2], sums[1] = sums[1] + sums[3];
      const Linear total = team_sum(exchange.lanes, sums[0] + sums[1]);
      arrived[row] = Value::from(total, top_);
      if (factored != nullptr) factored[row] = total;
      const bool holds = (highest[row].exponent < kInfinity<T>)&Factoring<Value>::holds(total, top_, kMostSources);
      failed |= is_wanted && !holds ? 1 << row : 0;
    }
    if (!__any_sync(kWholeWarp, failed != 0)) return;

    exchange.expose(own);
    if (exchange.lanes.rank == 0 && failed != 0) recomputed_.add(__popc(failed));
#pragma unroll 1
    for (int row = 0; row < Rows; ++row) {
      Level<T> level = highest[0];
#pragma unroll
      for (int other = 1; other < Rows; ++other) level = row == other ? highest[other] : level;
      const bool has_failed = (failed >> row & 1) != 0;
      const Value direct = sum_directly(exchange, row, level, has_failed);
#pragma unroll
      for (int other = 0; other < Rows; ++other)
        arrived[other] = either(has_failed && row == other, direct, arrived[other]);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Value edge(int n) const {
    return n < count_ ? scores_.template value<Value>(first_ + n) : Value::zero();
  }
  [[nodiscard]] __device__ __forceinline__ Linear factor(int n) const { return factors_[n]; }

 private:
  static constexpr int kRun = 4, kMostSources = 1024;

  // Runs of -inf are passed over, unless a source is NaN or +inf.
  template <class Exchange>
  __device__ __forceinline__ Value sum_directly(const Exchange& exchange, int row, Level<T> highest,
                                                bool is_wanted) const {
    const Level<T> shift = shift_for<Value>(highest);
    Value terms[kRun + 1];
    terms[kRun] = Value::zero();
    unsigned runs = !is_wanted ? 0 : highest.exponent < kInfinity<T> ? used_runs_ : (1U << Terms / kRun) - 1;
    for (; runs != 0; runs &= runs - 1) {
      const int first = kRun * (__ffs(static_cast<int>(runs)) - 1);
#pragma unroll
      for (int n = 0; n < kRun; ++n)
        terms[n] =
            first + n < count_ ? exchange.source(row, first_ + first + n, shift) * edge(first + n) : Value::zero();
      terms[kRun] = sum_of(terms);
    }
    return sum_of({terms[kRun]}, exchange.lanes);
  }

  const Column<T> scores_;
  const int first_, count_;
  const Tally& recomputed_;
  unsigned used_runs_ = 0;
  T top_;
  Linear factors_[Terms];
};

}  // namespace sparring::cuda::chain
