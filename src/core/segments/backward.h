// The backward walk. The flow that reaches a segment's end waits in a ring, and goes to its starts one step at a time.
#pragma once

#include "core/segments/walks.h"

namespace sparring::segments {

template <class Value, class Crew>
class Backward : public Walk<Value, Crew> {
  using Base = Walk<Value, Crew>;
  using Base::kSlots, Base::kTeam, Base::kTerms, Base::model_;
  using Rows = Chart<Value>;
  using Flow = typename Value::Linear;
  // Sums over steps join the gradients after kFlushSteps, so that their rounding does not grow with the item.
  static constexpr int kChunk = 32, kFlushSteps = 16 * kChunk;

 public:
  using typename Base::T;
  using typename Base::V;

  template <class Memory>
  SPARRING_INLINE Backward(const Model& model, Memory& arena)
      : Base(model, arena),
        rings_(arena.template take<Aligned<Slot>>(int64_t{this->groups_} * model.longest)),
        transition_sums_(arena.template take<V>(int64_t{this->groups_} * this->padded_)),
        duration_sums_(arena.template take<V>(model.shares_durations() ? int64_t{this->groups_} * model.longest : 0)),
        stage_(arena.template take<T>(Crew::kStages ? int64_t{4} * kChunk * Base::kParts * model.labels : 0)) {}

  // Comes before `run`, for each step. It clears the step's gradients, and adds up the segments that end at it in the
  // order in which `run` meets them: only then do their shares add up to 1 at any magnitude.
  template <class Team>
  SPARRING_INLINE static void prepare(const Model& model, const Team& team, int64_t item, int step) {
    const Rows chart = model.chart<Value>(item);
    const int steps = model.lengths.of(item);
    const V blank = V{} + (steps < 0 ? kNaN<T> : 0);
    for (int group = team.rank; group < ceil_div(model.labels, Crew::kWidth); group += team.size) {
      const auto place = Crew::place(group, model.labels);
      const auto clear = [&](const AnyMatrices& gradient, int64_t matrix, int64_t first, int64_t end) {
        for (int64_t row = first; row < end && gradient; ++row) place.write(gradient, matrix, row, blank);
      };
      const Parts& out = model.gradients;
      clear(out.emissions, item, step, step + 1);
      if (step == 0 || !model.shares_durations()) clear(model.durations(out, step), item, 0, out.durations.rows);
      if (step == 0) {
        clear(out.transitions, item, 0, model.labels);
        clear(out.initial, 0, item, item + 1), clear(out.final, 0, item, item + 1);
      }
      if (step >= steps) continue;
      Total<Value> total = no_terms<Value>();
      Value run = Value::one();
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
      for (int k = 0; k < at_most(model.longest, step + 1); ++k) {
        const int first = step - k;
        run = normalised(run * chart.row(Rows::emitted, first).template load<Value>(place));
        const auto duration = value_at<Value>(model.durations(model.scores, first),
                                              model.durations(model.tangents, first), item, k, place);
        add_terms(total, {(chart.start(first, place) * duration) * run});
      }
      outlet_row(model, item, step).store(place, Outlet<Value>::of(total));
    }
  }

  SPARRING_INLINE void run(const Crew& crew, int64_t item) const {
    const int steps = model_.lengths.of(item);
    const Rows chart = model_.template chart<Value>(item);
    const auto factor = static_cast<T>(model_.factor(item, chart.total()));
    if (steps <= 0 || factor == 0) return;
    this->fill_tables(crew, item, true);
    flush(crew, item, 0, false);
    const auto closing = Outlet<typename Base::Scalar>::of(this->closing_total(crew, item));
    for (int first = (steps - 1) / kChunk * kChunk; first >= 0; first -= kChunk) {
      const int end = at_most(first + kChunk, steps), size = kChunk * chart.row_size();
      const auto stage = [&](int number, CellRow<T> row) {
        return crew.stage(Crew::kStages ? stage_ + number * size : nullptr, row, (end - first) * chart.row_size());
      };
      const Chunk chunk{stage(0, chart.row(Rows::emitted, first)),
                        stage(1, chart.row(Rows::arrivals, first)),
                        stage(2, chart.row(Rows::ends, first)),
                        stage(3, outlet_row(model_, item, first)),
                        first,
                        end,
                        steps,
                        factor,
                        closing};
      crew.await_stages();
      model_.shares_durations() ? cross<true>(crew, item, chunk) : cross<false>(crew, item, chunk);
      if (first % kFlushSteps == 0) flush(crew, item, factor, true);
    }
  }

 private:
  // Of the segments with one end: their emissions from the current step on, and the flow of those that start no later.
  // What is left below `floor` is rounding.
  struct Slot {
    Value run;
    Outlet<Value> outlet;
    Flow left;
    V floor;

    SPARRING_INLINE static Slot ending(const Outlet<Value>& outlet, const Flow& flow) {
      return {Value::one(), outlet.fed(flow), flow, value_of(flow) * (8 * std::numeric_limits<T>::epsilon())};
    }
    // Returns the flow of the segment that starts at this step, and sets `covering` to that of all which cover it.
    SPARRING_INLINE Flow step_back(const Value& opened, const Value& emission, V& covering) {
      run = normalised(run * emission);
      const Flow flow = outlet.flow_to(opened * run);
      const auto has_more = (value_of(left) - value_of(flow) > floor) & (run.exponent > -kInfinity<T>);
      covering = has_more ? last_part_of(left) : last_part_of(flow);
      left = either<V>(has_more, left + flow * constant<Flow>(V{} - 1), Flow{});
      return flow;
    }
  };
  struct Chunk {
    CellRow<T> emitted, arrivals, ends, outlets;
    int first, end, steps;
    T factor;
    Outlet<typename Base::Scalar> closing;
  };

  SPARRING_INLINE static CellRow<T> outlet_row(const Model& model, int64_t item, int step) {
    return {&model.outlets.as<T>()(0, item, int64_t{step} * Base::kParts * model.labels), model.labels};
  }
  [[nodiscard]] SPARRING_INLINE Aligned<Slot>* ring(int group) const {
    return rings_ + int64_t{group} * model_.longest;
  }

  // Each sum belongs to one member.
  SPARRING_INLINE void flush(const Crew& crew, int64_t item, T factor, bool has_sums) const {
    this->for_groups(crew, [&](int group, auto place) {
      const auto hand_over = [&](V* sums, int count, int rows, const AnyMatrices& gradient) {
        for (int row = crew.team.rank; row < count; row += kTeam) {
          V& sum = sums[int64_t{group} * count + row];
          if (has_sums && gradient && row < rows)
            place.write(gradient, item, row, place.read(gradient, item, row, T{}) + sum * factor);
          sum = V{};
        }
      };
      hand_over(transition_sums_, this->padded_, model_.labels, model_.gradients.transitions.transposed());
      if (model_.shares_durations())
        hand_over(duration_sums_, model_.longest, model_.longest, model_.gradients.durations);
    });
  }

  template <bool Shared>
    requires(Crew::kHeldSlots > 0)
  SPARRING_INLINE void cross(const Crew& crew, int64_t item, const Chunk& chunk) const {
    const Parts& out = model_.gradients;
    const int rank = crew.team.rank, row_size = Base::kParts * model_.labels;
    const Label place = crew.place(crew.index, model_.labels), leader{place.index, place.exists && rank == 0};
    const auto open_at = [&](int step) { return at_most(model_.longest, chunk.steps - step); };
    const auto stored = [&](int k, int step) -> auto& {
      return ring(crew.index)[this->slot_at(step % model_.longest, k)];
    };
    V *const pair_sums = transition_sums_ + crew.index * this->padded_ + rank, *const own_sums =
                                                                                   duration_sums_ +
                                                                                   crew.index * model_.longest;
    Value transitions[Crew::kHeldTerms];
    V pairs[Crew::kHeldTerms];
    Slot slots[Crew::kHeldSlots];
    SPARRING_UNROLL
    for (int n = 0; n < Crew::kHeldTerms; ++n)
      transitions[n] = this->transitions(crew.index)[n * kTeam + rank], pairs[n] = pair_sums[n * kTeam];
    SPARRING_UNROLL
    for (int n = 0; n < Crew::kHeldSlots; ++n) {
      const int k = this->steps_to(crew, n, chunk.end);
      slots[n] = k < open_at(chunk.end) ? Slot(stored(k, chunk.end)) : Slot{};
    }
    int offset = (chunk.end - 1 - chunk.first) * row_size;
    Flow closing{}, starting{};
    if (chunk.end == chunk.steps)
      closing = close(crew, item, chunk, chunk.ends.from(offset).template load<Value>(place), place);
    // Lanes beyond the labels read the first one's rows, and their flows are 0.
    const Label reader{place.exists ? place.index : 0};
    SPARRING_NO_UNROLL
    for (int step = chunk.end - 1; step >= chunk.first; --step, offset -= row_size, closing = {}) {
      if constexpr (!Shared) this->prefetch_durations(crew, item, step - 4);
      const auto end = chunk.ends.from(offset).template load<Value>(reader);
      Flow ending{};
      SPARRING_UNROLL
      for (int n = 0; n < Crew::kHeldTerms; ++n) {
        const Flow flow = this->exchange(step + 1)
                              .template load<Outlet<Value>>(crew.all(n * kTeam + rank))
                              .flow_to(end * transitions[n]);
        ending = n == 0 ? flow : ending + flow, pairs[n] += last_part_of(flow);
      }
      const auto emission = chunk.emitted.from(offset).template load<Value>(reader);
      const auto arrival = chunk.arrivals.from(offset).template load<Total<Value>>(reader);
      const auto own = chunk.outlets.from(offset).template load<Outlet<Value>>(reader);
      Value opened[Crew::kHeldSlots];
      SPARRING_UNROLL
      for (int n = 0; n < Crew::kHeldSlots; ++n)
        opened[n] = sum_in(arrival) * this->template held_duration<Shared>(
                                          crew, item, step, this->steps_to(crew, n, step), open_at(step));
      const Slot fresh = Slot::ending(own, team_sum(crew.team, ending) + closing);
      V covering{}, shares[Crew::kHeldSlots];
      SPARRING_UNROLL
      for (int n = 0; n < Crew::kHeldSlots; ++n) {
        const int k = this->steps_to(crew, n, step);
        V covers;
        slots[n] = either<V>(k == 0, fresh, slots[n]);
        const Flow flow = slots[n].step_back(opened[n], emission, covers);
        starting = n == 0 ? flow : starting + flow, covering += k < model_.longest ? covers : 0,
        shares[n] = last_part_of(flow);
      }
      starting = team_sum(crew.team, starting), covering = crew.team.sum(covering);
      this->exchange(step).store(leader, Outlet<Value>::of(arrival).fed(starting));
      SPARRING_UNROLL
      for (int n = 0; n < Crew::kHeldSlots; ++n) {
        const int k = this->steps_to(crew, n, step);
        if (Shared && k < open_at(step)) own_sums[k] += shares[n];
        if (!Shared)
          Label{place.index, place.exists && k < open_at(step) && out.durations}.write(
              model_.durations(out, step), item, k, shares[n] * chunk.factor);
      }
      crew.meet();
      Label{place.index, leader.exists && out.emissions}.write(out.emissions, item, step, covering * chunk.factor);
    }
    if (chunk.first == 0 && out.initial) leader.write(out.initial, 0, item, last_part_of(starting) * chunk.factor);
    SPARRING_UNROLL
    for (int n = 0; n < Crew::kHeldTerms; ++n) pair_sums[n * kTeam] = pairs[n];
    SPARRING_UNROLL
    for (int n = 0; n < Crew::kHeldSlots; ++n) {
      if (const int k = this->steps_to(crew, n, chunk.first); k < model_.longest) stored(k, chunk.first) = slots[n];
    }
  }

  template <bool Shared>
  SPARRING_INLINE void cross(const Crew& crew, int64_t item, const Chunk& chunk) const {
    const Parts& out = model_.gradients;
    const int rank = crew.team.rank, row_size = Base::kParts * model_.labels;
    for (int step = chunk.end - 1, head = step % model_.longest; step >= chunk.first;
         --step, head = (head == 0 ? model_.longest : head) - 1) {
      if constexpr (!Shared) this->prefetch_durations(crew, item, step - 4);
      const int open = at_most(model_.longest, chunk.steps - step), offset = (step - chunk.first) * row_size;
      this->for_groups(crew, [&](int group, auto place) {
        const auto emission = chunk.emitted.from(offset).template load<Value>(place);
        const auto arrival = chunk.arrivals.from(offset).template load<Total<Value>>(place);
        const auto end = chunk.ends.from(offset).template load<Value>(place);
        const auto own = chunk.outlets.from(offset).template load<Outlet<Value>>(place);
        const Value start = sum_in(arrival);
        const auto way_back = Outlet<Value>::of(arrival);
        const Flow ending =
            step + 1 < chunk.steps ? leave(crew, step, group, end) : close(crew, item, chunk, end, place);
        const Slot fresh = Slot::ending(own, ending);
        Flow starting{};
        V covering{};
        SPARRING_NO_UNROLL
        for (int shortest = rank; shortest < open; shortest += kSlots * kTeam) {
          Slot slots[kSlots];
          V shares[kSlots];
          SPARRING_UNROLL
          for (int n = 0; n < kSlots; ++n) {
            const bool is_open = shortest + n * kTeam < open;
            const int k = is_open ? shortest + n * kTeam : shortest;
            slots[n] = n == 0 && k == 0 ? fresh : Slot(ring(group)[this->slot_at(head, k)]);
            V covers;
            const Flow flow = slots[n].step_back(start * this->template duration<Shared>(item, step, k, group, place),
                                                 emission, covers);
            if (is_open) starting = starting + flow, covering += covers;
            shares[n] = last_part_of(flow);
          }
          SPARRING_UNROLL
          for (int n = 0; n < kSlots; ++n) {
            const int k = shortest + n * kTeam;
            if (k >= open) break;
            ring(group)[this->slot_at(head, k)] = slots[n];
            if constexpr (Shared) {
              duration_sums_[int64_t{group} * model_.longest + k] += shares[n];
            } else if (out.durations) {
              place.write(model_.durations(out, step), item, k, shares[n] * chunk.factor);
            }
          }
        }
        starting = team_sum(crew.team, starting), covering = crew.team.sum(covering);
        if (rank != 0) return;
        this->exchange(step).store(place, way_back.fed(starting));
        if (out.emissions) place.write(out.emissions, item, step, covering * chunk.factor);
        if (step == 0 && out.initial) place.write(out.initial, 0, item, last_part_of(starting) * chunk.factor);
      });
      crew.meet();
    }
  }

  // The flow from a group's ends to the next step's starts.
  [[nodiscard]] SPARRING_INLINE Flow leave(const Crew& crew, int step, int group, const Value& end) const {
    V* const sums = transition_sums_ + int64_t{group} * this->padded_;
    Flow total{};
    SPARRING_NO_UNROLL
    for (int first = 0; first < this->padded_; first += kTerms * kTeam) {
      V grown[kTerms];
      SPARRING_UNROLL
      for (int n = 0; n < kTerms; ++n) {
        const int next = first + n * kTeam + crew.team.rank;
        const auto outlet = this->exchange(step + 1).template load<Outlet<Value>>(crew.all(next));
        const Flow flow = outlet.flow_to(end * Value(this->transitions(group)[next]));
        total = total + flow, grown[n] = sums[next] + last_part_of(flow);
      }
      SPARRING_UNROLL
      for (int n = 0; n < kTerms; ++n) sums[first + n * kTeam + crew.team.rank] = grown[n];
    }
    return team_sum(crew.team, total);
  }

  template <class Place>
  [[nodiscard]] SPARRING_INLINE Flow close(const Crew& crew, int64_t item, const Chunk& chunk, const Value& end,
                                           const Place& place) const {
    const auto parts = reinterpret_bits<PartsOf<decltype(chunk.closing), T>>(chunk.closing);
    const auto outlet = CellRow<const T>(parts.part, 1).template load<Outlet<Value>>(crew.all(0));
    const Flow flow = outlet.flow_to(end * value_at<Value>(model_.scores.final, model_.tangents.final, 0, item, place));
    if (crew.team.rank == 0 && model_.gradients.final)
      place.write(model_.gradients.final, 0, item, last_part_of(flow) * chunk.factor);
    return flow;
  }

  Aligned<Slot>* const rings_;
  V *const transition_sums_, *const duration_sums_;
  T* const stage_;
};

}  // namespace sparring::segments
