// The forward walk. Each step opens segments of every duration, and closes those that end at it.
#pragma once

#include "core/segments/walks.h"

namespace sparring::segments {

template <class Value, class ThreadBlock>
class Forward : public Sweep<Value, ThreadBlock> {
  using Base = Sweep<Value, ThreadBlock>;
  using Base::kSlots, Base::kTeam, Base::kTerms, Base::model_;
  using Rows = Chart<Value>;
  // The sums are brought back to about 1 this often.
  static constexpr int kRebaseSteps = 64;

 public:
  using typename Base::T;
  using typename Base::V;

  template <class Memory>
  SPARRING_INLINE Forward(const Segmentation& model, Memory& arena)
      : Base(model, arena),
        chunk_(Base::chunk_for(int64_t{Base::kParts} * model.labels * sizeof(T))),
        rings_(arena.template take<Aligned<Value>>(int64_t{this->groups_} * model.longest)),
        tops_(arena.template take<T>(model.labels)),
        stage_(arena.template take<T>(ThreadBlock::kStages ? int64_t{chunk_} * Base::kParts * model.labels : 0)) {}

  // Comes before `run`, for each step. The team's members share out the groups.
  template <class Team>
  SPARRING_INLINE static void prepare(const Segmentation& model, const Team& team, int64_t item, int step) {
    if (step >= model.lengths.of(item) || model.skips(item)) return;
    const Rows chart = model.chart<Value>(item);
    const int groups = ceil_div(model.labels, ThreadBlock::kWidth);
    V top = V{} - kInfinity<T>;
    for (int group = team.rank; group < groups; group += team.size) {
      const V scores = ThreadBlock::place(group, model.labels).read(model.scores.emissions, item, step, -kInfinity<T>);
      top = Value::Math::higher(scores, top);
    }
    // A best score has no exponent of its own, so it loses digits long before a sum does.
    const T highest = ThreadBlock::first_lane(team.highest(top));
    const T offset = Value::kKind == ValueKind::best ? usable(highest) : offset_for(highest);
    if (team.rank == 0) chart.offset(step) = offset;
    for (int group = team.rank; group < groups; group += team.size) {
      const auto place = ThreadBlock::place(group, model.labels);
      chart.row(Rows::emitted, step)
          .store(place, value_at<Value>(model.scores.emissions, model.tangents.emissions, item, step, place, offset));
    }
  }

  SPARRING_INLINE void run(const ThreadBlock& block, int64_t item) const {
    if (model_.skips(item)) return;
    const int steps = model_.lengths.of(item);
    const Rows chart = model_.template chart<Value>(item);
    const bool leads = block.index == 0 && block.team.rank == 0;
    if (steps <= 0 || model_.labels == 0 || model_.longest == 0) {
      const T total = steps < 0 ? kNaN<T> : steps == 0 ? 0 : -kInfinity<T>;
      if (leads) chart.total() = total, model_.report(item, total, 0);
      return;
    }
    this->fill_tables(block, item, false);
    this->for_groups(block, [&](int group, auto /*place*/) {
      for (int k = block.team.rank; k < model_.longest; k += kTeam) ring(group)[k] = Value::zero();
    });
    double levels = 0;
    for (int first = 0; first < steps; first += chunk_) {
      if (first > 0 && first % kRebaseSteps == 0) levels += rebase(block, chart, first);
      const int end = at_most(first + chunk_, steps);
      const CellRow<T> emitted{
          block.stage(stage_, chart.row(Rows::emitted, first).data, (end - first) * chart.row_size()), chart.labels};
      model_.shares_durations() ? cross<true>(block, item, emitted, first, end, steps)
                                : cross<false>(block, item, emitted, first, end, steps);
    }
    if (block.index >= ThreadBlock::kGroupsInStep) return;
    double offset = 0;
    for (int step = block.team.rank; step < steps; step += kTeam) offset += chart.offset(step);
    offset = block.team.sum(offset);
    auto sum = converted<Rebound<Value, ScalarMath<double>>>(sum_in(this->closing_total(block, item)));
    sum.exponent += levels;
    if (leads) chart.total() = static_cast<T>(sum.log()), model_.report(item, sum.log(), mean_of(sum), offset);
  }

 private:
  SPARRING_INLINE static T usable(T level) { return ScalarMath<T>::is_finite(level) ? level : 0; }
  [[nodiscard]] SPARRING_INLINE Aligned<Value>* ring(int group) const {
    return rings_ + int64_t{group} * model_.longest;
  }

  // Every sum is about to be multiplied by this step's emissions, so rescaling those rescales them all.
  [[nodiscard]] SPARRING_INLINE T rebase(const ThreadBlock& block, const Rows& chart, int step) const {
    this->for_groups(block, [&](int group, auto place) {
      V top = this->exchange(step - 1).template load<Value>(place).exponent;
      for (int k = block.team.rank; k < model_.longest; k += kTeam)
        top = Value::Math::larger(top, ring(group)[k].exponent);
      top = block.team.highest(top);
      if (block.team.rank == 0) place.store(tops_, 1, top);
    });
    block.sync();
    T top = -kInfinity<T>;
    for (int label = block.team.rank; label < model_.labels; label += kTeam) top = at_least(tops_[label], top);
    const T level = usable(block.team.highest(top));
    for (int label = block.index * kTeam + block.team.rank; label < model_.labels; label += block.count * kTeam)
      chart.row(Rows::emitted, step).data[label] -= level;
    block.sync();
    return level;
  }

  SPARRING_INLINE static Value extended(const Value& earlier, const Value& opened, const Value& emission) {
    DecisionOf<Value> unused;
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
  SPARRING_INLINE void cross(const ThreadBlock& block, int64_t item, CellRow<T> emitted, int first, int end,
                             int steps) const {
    const Rows chart = model_.template chart<Value>(item);
    const int rank = block.team.rank;
    CellRow<T> arrivals = chart.row(Rows::arrivals, first), ends = chart.row(Rows::ends, first);
    for (int step = first, head = first % model_.longest; step < end; ++step, head = this->slot_at(head, 1)) {
      const int open = at_most(model_.longest, steps - step);
      this->for_groups(block, [&](int group, auto place) {
        const auto emission = emitted.template load<Value>(place);
        const Total<Value> arrival =
            step > 0 ? arrive(block, step, group)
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
      block.sync();
    }
  }

  // The same in registers. A member has adjacent durations, and each step moves the slots down by one.
  template <bool Shared>
    requires(ThreadBlock::kHeldSlots > 0)
  SPARRING_INLINE void cross(const ThreadBlock& block, int64_t item, CellRow<T> emitted, int first, int end,
                             int steps) const {
    constexpr int kHeld = ThreadBlock::kHeldSlots;
    const Rows chart = model_.template chart<Value>(item);
    const int rank = block.team.rank, shortest = rank * kHeld;
    const Label place = block.place(block.index, model_.labels), leader{place.index, place.exists && rank == 0};
    const auto initial = only_term(
        first == 0 ? value_at<Value>(model_.scores.initial, model_.tangents.initial, 0, item, place) : Value::zero());
    typename Base::template Held<Shared> held(*this, block, item, first, steps);
    Value slots[kHeld];
    SPARRING_UNROLL
    for (int n = 0; n < kHeld; ++n)
      slots[n] = shortest + n < model_.longest ? Value(ring(block.index)[shortest + n]) : Value::zero();
    CellRow<T> arrivals = chart.row(Rows::arrivals, first), ends = chart.row(Rows::ends, first);
    SPARRING_NO_UNROLL
    for (int step = first; step < end; ++step) {
      Value terms[ThreadBlock::kHeldTerms];
      SPARRING_UNROLL
      for (int n = 0; n < ThreadBlock::kHeldTerms; ++n)
        terms[n] = this->exchange(step - 1).template load<Value>(block.all(n * kTeam + rank)) * held.transitions[n];
      const auto emission = emitted.template load<Value>(place);
      held.advance(1);
      const Total<Value> arrival = either<V>(step > 0, team_total(block.team, terms), initial);
      const Value ended = extended(slots[0], sum_in(arrival) * held.durations[0], emission);
      this->exchange(step).store(leader, ended);
      SPARRING_UNROLL
      for (int n = 1; n < kHeld; ++n) {
        // A sum is normalised as it leaves a member, which is often enough.
        DecisionOf<Value> unused;
        slots[n - 1] = choose(slots[n], sum_in(arrival) * held.durations[n], unused) * emission;
      }
      slots[kHeld - 1] = either<V>(rank + 1 < kTeam, block.from_next_member(ended), Value::zero());
      ends.store(leader, ended), arrivals.store(leader, saved_form(arrival));
      emitted.data += chart.row_size(), arrivals.data += chart.row_size(), ends.data += chart.row_size();
      block.sync();
    }
    SPARRING_UNROLL
    for (int n = 0; n < kHeld; ++n) {
      if (shortest + n < model_.longest) ring(block.index)[shortest + n] = slots[n];
    }
    block.sync();
  }

  [[nodiscard]] SPARRING_INLINE Total<Value> arrive(const ThreadBlock& block, int step, int group) const {
    Total<Value> total = no_terms<Value>();
    SPARRING_NO_UNROLL
    for (int first = 0; first < this->padded_; first += kTerms * kTeam) {
      Value terms[kTerms];
      SPARRING_UNROLL
      for (int n = 0; n < kTerms; ++n) {
        const int previous = first + n * kTeam + block.team.rank;
        terms[n] = this->exchange(step - 1).template load<Value>(block.all(previous)) *
                   Value(this->transitions(group)[previous]);
      }
      add_terms(total, terms);
    }
    return kTeam == 1 ? total : team_total(block.team, total);
  }

  const int chunk_;
  Aligned<Value>* const rings_;
  T *const tops_, *const stage_;
};

}  // namespace sparring::segments
