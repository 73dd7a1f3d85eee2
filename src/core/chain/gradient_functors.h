// From a chain's messages to the gradients of its scores.
#pragma once

#include "core/chain/problems.h"
#include "core/math/sums.h"

namespace sparring::chains {

// A live step's marginals are the product of its two messages, over their sum: [0, line, place].
template <class T>
struct Posterior {
  static constexpr bool kHasLongSpans = true;
  static constexpr bool kUsesVectors = true;
  Scores<T> scores;
  ValueKind kind;
  Window<T> window;
  Matrices<const T> grad;         // [0, 0, sequence], which multiplies all results; absent means 1
  Matrices<T> marginals, slopes;  // as in EdgeSums
  Matrices<T> first, last;        // [0, sequence, state], or absent: the last of those two, at these live steps

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t /*matrix*/, int64_t line, int64_t place) const {
    const int64_t sequence = scores.sequence_at(line, window.step(place));
    with_sum_type<typename Team::template Math<T>>(kind,
                                                   [&]<class Value>(Value) { run<Value>(team, sequence, place); });
  }

 private:
  template <class Value, class Team>
  SPARRING_INLINE void run(const Team& team, int64_t sequence, int64_t place) const {
    using V = typename Value::V;
    using Linear = typename Value::Linear;
    const Interval states{0, scores.states()};
    const int64_t step = window.step(place);
    const bool is_live = scores.is_live(sequence, step);
    const T mark = is_live ? passing_mark(scores, window.saved, sequence) : 0;
    const CellRow<const T> saved = window.saved.row(sequence, step), fresh = window.fresh_row(sequence, place);
    const auto product = [&](auto at) { return saved.template load<Value>(at) * fresh.template load<Value>(at); };

    const bool has_weights = mark > 0;
    V top = V{} - kInfinity<T>;
    Linear scale{};
    if (has_weights) {
      const Total<Value> total = total_over<Value>(team, states, product);
      const Linear sum = total.sum;
      top = total.top;
      if (Value::Math::any(value_of(sum) > 0))
        scale = reciprocal_of<typename Value::Math>(sum) * constant<Linear>(V{} + (grad ? grad(0, 0, sequence) : 1));
    }
    // A sequence with no live step clears its ends at step 0.
    const bool is_empty = step == 0 && scores.last_live(sequence) < 0;
    T* const ends[] = {first && (is_empty || step == scores.first_live(sequence)) ? &first(0, sequence, 0) : nullptr,
                       last && (is_empty || step == scores.last_live(sequence)) ? &last(0, sequence, 0) : nullptr};
    T* const row = &marginals(sequence, step, 0);
    team.template over<T>(states, [&](auto at) {
      const Linear marginal = has_weights ? product(at).at(top) * scale : everywhere<Linear>(V{} + mark);
      at.store(row, marginals.column_stride, value_of(marginal));
      if constexpr (kHasMean<Value>) at.store(&slopes(sequence, step, 0), slopes.column_stride, marginal.slope);
      if (ends[0] != nullptr) at.store(ends[0], first.column_stride, last_part_of(marginal));
      if (ends[1] != nullptr) at.store(ends[1], last.column_stride, last_part_of(marginal));
    });
  }

  template <class Linear, class V>
  SPARRING_INLINE static Linear everywhere(V x) {
    if constexpr (std::is_same_v<Linear, V>) {
      return x;
    } else {
      return {x, x};
    }
  }
};

// The Total that arrives at each state of each step with an edge: [line, place, state].
template <class T>
struct Arrivals {
  static constexpr bool kUsesVectors = true;
  Scores<T> scores;
  ValueKind kind;
  Window<T> window;
  Cells<T> arrivals;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t line, int64_t place, int64_t target) const {
    const int64_t step = window.step(place), sequence = scores.sequence_at(line, step);
    if (!scores.has_edge(sequence, step)) return;
    const CellRow<const T> before = window.before(sequence, place);
    const auto column = Column<T>::of(scores.into(sequence, step), scores.tangents.into(sequence, step), target);
    with_sum_type<typename Team::template Math<T>>(kind, [&]<class Value>(Value) {
      using V = typename Value::V;
      const auto term = [&](auto at) {
        const bool has_tangent = kHasMean<Value> && column.tangents != nullptr;
        return before.template load<Value>(at) *
               Value::of(at.load(column.scores, column.stride, 0),
                         has_tangent ? at.load(column.tangents, column.tangent_stride, 0) : V{});
      };
      const Total<Value> all = total_over<Value>(team, scores.sources_of(target), term);
      team.template over<T>(Interval::of(target), [&](auto at) { arrivals.row(sequence, place).store(at, all); });
    });
  }
};

// The operands of a log product whose gradient is the edges' marginals: [0, line, place].
template <class T>
struct EdgeOperands {
  static constexpr bool kUsesVectors = true;
  Scores<T> scores;
  Window<T> window;
  Matrices<const T> marginals;
  Matrices<T> before, after;  // [line, place, state]

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t /*matrix*/, int64_t line, int64_t place) const {
    using Value = SumValue<typename Team::template Math<T>>;
    using V = typename Value::V;
    const int64_t step = window.step(place), sequence = scores.sequence_at(line, step);
    const bool has_edge = scores.has_edge(sequence, step);
    const bool has_weights = has_edge && passing_mark(scores, window.saved, sequence) > 0;
    team.template over<T>({0, scores.states()}, [&](auto at) {
      at.store(&before(line, place, 0), 1,
               has_weights ? window.before(sequence, place).template load<Value>(at).log() : V{});
      at.store(&after(line, place, 0), 1,
               has_edge ? at.load(&marginals(sequence, step, 0), marginals.column_stride, 0) : V{});
    });
  }
};

// Sums each matrix of `parts` over its rows: [0, matrix, column].
template <class T>
struct AddParts {
  static constexpr bool kHasLongSpans = true;
  static constexpr bool kUsesVectors = true;
  Matrices<const T> parts;
  Matrices<T> sums;  // [0, matrix, column]
  bool adds;         // to what `sums` holds

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t /*zero*/, int64_t matrix, int64_t column) const {
    T sum = 0;
    for (int64_t part = team.rank; part < parts.rows; part += team.size) sum += parts(matrix, part, column);
    sum = team.sum(sum);
    if (team.rank == 0) sums(0, matrix, column) = adds ? sums(0, matrix, column) + sum : sum;
  }
};

template <class T>
void add_parts(const Call& call, const Matrices<const T>& parts, const Matrices<T>& sums, bool adds) {
  kernels<T>(call).run(call, {{1, parts.batch, parts.columns}, parts.rows, static_cast<double>(parts.rows)},
                       AddParts<T>{parts, sums, adds});
}

}  // namespace sparring::chains
