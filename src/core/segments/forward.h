// The forward walk. Each step opens segments of every duration, and closes those that end at it.
#pragma once

#include "core/segments/walks.h"

namespace sparring::segments {

template <class Value, class Crew>
class Forward : public Walk<Value, Crew> {
  using Base = Walk<Value, Crew>;
  using Base::kSlots, Base::kTeam, Base::kTerms, Base::model_;
  using Rows = Chart<Value>;
  using typename Base::Scalar;
  // The sums are brought back to about 1 after this many steps.
  static constexpr int kChunk = 64;

 public:
  using typename Base::T;
  using typename Base::V;

  template <class Memory>
  SPARRING_INLINE Forward(const Model& model, Memory& arena)
      : Base(model, arena),
        rings_(arena.template take<Aligned<Value>>(int64_t{this->groups_} * model.longest)),
        tops_(arena.template take<T>(model.labels)),
        stage_(arena.template take<T>(Crew::kStages ? int64_t{kChunk} * Base::kParts * model.labels : 0)) {}

  // Comes before `run`, for each step. The team's members share out the groups.
  template <class Team>
  SPARRING_INLINE static void prepare(const Model& model, const Team& team, int64_t item, int step) {
    if (step >= model.lengths.of(item)) return;
    const Rows chart = model.chart<Value>(item);
    const int groups = ceil_div(model.labels, Crew::kWidth);
    V top = V{} - kInfinity<T>;
    for (int group = team.rank; group < groups; group += team.size) {
      const V scores = Crew::place(group, model.labels).read(model.scores.emissions, item, step, -kInfinity<T>);
      top = Value::Math::higher(scores, top);
    }
    const T level = usable(Scalar::of(Crew::first_lane(team.highest(top))).exponent);
    if (team.rank == 0) chart.level(step) = level;
    for (int group = team.rank; group < groups; group += team.size) {
      const auto place = Crew::place(group, model.labels);
      const auto value = value_at<Value>(model.scores.emissions, model.tangents.emissions, item, step, place);
      chart.row(Rows::emitted, step).store(place, value.lowered({V{} + level, V{}}));
    }
  }

  SPARRING_INLINE void run(const Crew& crew, int64_t item) const {
    const int steps = model_.lengths.of(item);
    const Rows chart = model_.template chart<Value>(item);
    const bool leads = crew.index == 0 && crew.team.rank == 0;
    if (steps <= 0 || model_.labels == 0 || model_.longest == 0) {
      const T total = steps < 0 ? kNaN<T> : steps == 0 ? 0 : -kInfinity<T>;
      if (leads) chart.total() = total, model_.report(item, total, 0);
      return;
    }
    this->fill_tables(crew, item, false);
    this->for_groups(crew, [&](int group, auto /*place*/) {
      for (int k = crew.team.rank; k < model_.longest; k += kTeam) ring(group)[k] = Value::zero();
    });
    double levels = 0;
    for (int first = 0; first < steps; first += kChunk) {
      if (first > 0) levels += rebase(crew, chart, first);
      const int end = at_most(first + kChunk, steps);
      const CellRow<T> emitted = crew.stage(stage_, chart.row(Rows::emitted, first), (end - first) * chart.row_size());
      crew.await_stages();
      model_.shares_durations() ? cross<true>(crew, item, emitted, first, end, steps)
                                : cross<false>(crew, item, emitted, first, end, steps);
    }
    if (crew.index >= Crew::kGroupsInStep) return;
    double own_levels = 0;
    for (int step = crew.team.rank; step < steps; step += kTeam) own_levels += chart.level(step);
    auto sum = converted<Rebound<Value, ScalarMath<double>>>(sum_in(this->closing_total(crew, item)));
    sum.exponent += levels + crew.team.sum(own_levels);
    if (leads) chart.total() = static_cast<T>(sum.log()), model_.report(item, sum.log(), mean_of(sum));
  }

 private:
  SPARRING_INLINE static T usable(T level) { return ScalarMath<T>::is_finite(level) ? level : 0; }
  [[nodiscard]] SPARRING_INLINE Aligned<Value>* ring(int group) const {
    return rings_ + int64_t{group} * model_.longest;
  }

  // Every sum is about to be multiplied by this step's emissions, so lowering those lowers them all.
  [[nodiscard]] SPARRING_INLINE T rebase(const Crew& crew, const Rows& chart, int step) const {
    this->for_groups(crew, [&](int group, auto place) {
      V top = this->exchange(step - 1).template load<Value>(place).exponent;
      for (int k = crew.team.rank; k < model_.longest; k += kTeam)
        top = Value::Math::larger(top, ring(group)[k].exponent);
      top = crew.team.highest(top);
      if (crew.team.rank == 0) place.store(tops_, 1, top);
    });
    crew.meet();
    T top = -kInfinity<T>;
    for (int label = crew.team.rank; label < model_.labels; label += kTeam) top = at_least(tops_[label], top);
    const T level = usable(crew.team.highest(top));
    for (int label = crew.index * kTeam + crew.team.rank; label < model_.labels; label += crew.count * kTeam)
      chart.row(Rows::emitted, step).data[label] -= level;
    crew.meet();
    return level;
  }

  SPARRING_INLINE static Value extended(const Value& earlier, const Value& opened, const Value& emission) {
    RecordOf<Value> unused;
    return normalised(choose(earlier, opened, unused)) * emission;
  }
  SPARRING_INLINE static typename Rows::Arrival saved_form(const Total<Value>& arrival) {
    if constexpr (Value::kKind == ValueKind::best) {
      return sum_in(arrival);
    } else {
      return arrival;
    }
  }

  template <bool Shared>
    requires(Crew::kHeldSlots > 0)
  SPARRING_INLINE void cross(const Crew& crew, int64_t item, CellRow<T> emitted, int first, int end, int steps) const {
    const Rows chart = model_.template chart<Value>(item);
    const Label place = crew.place(crew.index, model_.labels);
    const auto stored = [&](int k, int step) -> auto& {
      return ring(crew.index)[this->slot_at(step % model_.longest, k)];
    };
    const auto initial = only_term(value_at<Value>(model_.scores.initial, model_.tangents.initial, 0, item, place));
    Value transitions[Crew::kHeldTerms], slots[Crew::kHeldSlots];
    SPARRING_UNROLL
    for (int n = 0; n < Crew::kHeldTerms; ++n)
      transitions[n] = this->transitions(crew.index)[n * kTeam + crew.team.rank];
    SPARRING_UNROLL
    for (int n = 0; n < Crew::kHeldSlots; ++n) {
      const int k = this->steps_to(crew, n, first);
      slots[n] = k < model_.longest ? Value(stored(k, first)) : Value::zero();
    }
    CellRow<T> arrivals = chart.row(Rows::arrivals, first), ends = chart.row(Rows::ends, first);
    SPARRING_NO_UNROLL
    for (int step = first; step < end; ++step) {
      if constexpr (!Shared) this->prefetch_durations(crew, item, step + 4);
      Value terms[Crew::kHeldTerms], durations[Crew::kHeldSlots];
      SPARRING_UNROLL
      for (int n = 0; n < Crew::kHeldTerms; ++n)
        terms[n] = this->exchange(step - 1).template load<Value>(crew.all(n * kTeam + crew.team.rank)) * transitions[n];
      SPARRING_UNROLL
      for (int n = 0; n < Crew::kHeldSlots; ++n)
        durations[n] = this->template held_duration<Shared>(crew, item, step, this->steps_to(crew, n, step),
                                                            at_most(model_.longest, steps - step));
      const auto emission = emitted.template load<Value>(place);
      const Total<Value> arrival = either<V>(step > 0, team_total(crew.team, terms), initial);
      Value ended = Value::zero();
      SPARRING_UNROLL
      for (int n = 0; n < Crew::kHeldSlots; ++n) {
        const bool ends_here = this->steps_to(crew, n, step) == 0;
        const Value sum = extended(slots[n], sum_in(arrival) * durations[n], emission);
        ended = either<V>(ends_here, sum, ended), slots[n] = either<V>(ends_here, Value::zero(), sum);
      }
      const Label closer{place.index, place.exists && crew.team.rank == (step & (kTeam - 1))};
      this->exchange(step).store(closer, ended);
      crew.meet();
      ends.store(closer, ended), arrivals.store(closer, saved_form(arrival));
      emitted.data += chart.row_size(), arrivals.data += chart.row_size(), ends.data += chart.row_size();
    }
    SPARRING_UNROLL
    for (int n = 0; n < Crew::kHeldSlots; ++n) {
      if (const int k = this->steps_to(crew, n, end); k < model_.longest) stored(k, end) = slots[n];
    }
    crew.meet();
  }

  template <bool Shared>
  SPARRING_INLINE void cross(const Crew& crew, int64_t item, CellRow<T> emitted, int first, int end, int steps) const {
    const Rows chart = model_.template chart<Value>(item);
    const int rank = crew.team.rank;
    CellRow<T> arrivals = chart.row(Rows::arrivals, first), ends = chart.row(Rows::ends, first);
    for (int step = first, head = first % model_.longest; step < end; ++step, head = this->slot_at(head, 1)) {
      if constexpr (!Shared) this->prefetch_durations(crew, item, step + 4);
      const int open = at_most(model_.longest, steps - step);
      this->for_groups(crew, [&](int group, auto place) {
        const auto emission = emitted.template load<Value>(place);
        const Total<Value> arrival =
            step > 0 ? arrive(crew, step, group)
                     : only_term(value_at<Value>(model_.scores.initial, model_.tangents.initial, 0, item, place));
        const Value start = sum_in(arrival);
        SPARRING_NO_UNROLL
        for (int shortest = rank; shortest < open; shortest += kSlots * kTeam) {
          Value sums[kSlots];
          SPARRING_UNROLL
          for (int n = 0; n < kSlots; ++n) {
            const int k = shortest + n * kTeam < open ? shortest + n * kTeam : shortest;
            const Value opened = start * this->template duration<Shared>(item, step, k, group, place);
            sums[n] = extended(ring(group)[this->slot_at(head, k)], opened, emission);
          }
          if (shortest == 0) {
            this->exchange(step).store(place, sums[0]);
            ends.store(place, sums[0]);
            sums[0] = Value::zero();
          }
          SPARRING_UNROLL
          for (int n = 0; n < kSlots; ++n) {
            if (const int k = shortest + n * kTeam; k < open) ring(group)[this->slot_at(head, k)] = sums[n];
          }
        }
        if (rank == 0) arrivals.store(place, saved_form(arrival));
      });
      emitted.data += chart.row_size(), arrivals.data += chart.row_size(), ends.data += chart.row_size();
      crew.meet();
    }
  }

  [[nodiscard]] SPARRING_INLINE Total<Value> arrive(const Crew& crew, int step, int group) const {
    Total<Value> total = no_terms<Value>();
    SPARRING_NO_UNROLL
    for (int first = 0; first < this->padded_; first += kTerms * kTeam) {
      Value terms[kTerms];
      SPARRING_UNROLL
      for (int n = 0; n < kTerms; ++n) {
        const int previous = first + n * kTeam + crew.team.rank;
        terms[n] = this->exchange(step - 1).template load<Value>(crew.all(previous)) *
                   Value(this->transitions(group)[previous]);
      }
      add_terms(total, terms);
    }
    return kTeam == 1 ? total : team_total(crew.team, total);
  }

  Aligned<Value>* const rings_;
  T *const tops_, *const stage_;
};

}  // namespace sparring::segments
