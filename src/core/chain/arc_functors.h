// A chain's kernels for graphs, where those for matrices would run along a row.
#pragma once

#include "core/chain/problems.h"
#include "core/math/random.h"
#include "core/math/sums.h"

namespace sparring::chains {

// As Arrivals: [line, place, state].
template <class T>
struct ArcArrivals {
  Scores<T> scores;
  ValueKind kind;
  Window<T> window;
  Cells<T> arrivals;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t line, int64_t place, int64_t target) const {
    const int64_t step = window.step(place), sequence = scores.sequence_at(line, step);
    if (!scores.has_edge(sequence, step)) return;
    const CellRow<const T> before = window.before(line, place);
    const auto sources = Neighbours<T>::in_graph(scores, scores.by_target, sequence, target);
    with_sum_type<ScalarMath<T>>(kind, [&]<class Value>(Value) {
      const Total<Value> all = total_over<Value>(OneByOne<Team>{team}, sources.places, [&](Single at) {
        return before.template load<Value>(Single{sources.state(at.index)}) * sources.template value<Value>(at.index);
      });
      if (team.rank == 0) arrivals.row(line, place).store(Single{target}, all);
    });
  }
};

// Adds an arc's marginals to its sum: [owner, part, place among the arcs].
template <class T>
struct ArcMarginals {
  EdgeSums<T> problem;
  Cells<const T> arrivals;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& /*team*/, int64_t owner, int64_t part, int64_t arc) const {
    with_sum_type<ScalarMath<T>>(problem.kind, [&]<class Value>(Value) { add<Value>(owner, part, arc); });
  }

 private:
  template <class Value>
  SPARRING_INLINE void add(int64_t owner, int64_t part, int64_t arc) const {
    const Scores<T>& scores = problem.scores;
    const int target = scores.by_target.of_graph(owner).owners()[arc];
    if (target < 0) return;
    const auto sources = Neighbours<T>::in_graph(scores, scores.by_target, owner, target);
    const Value edge = sources.template value<Value>(arc);
    const Single source{sources.state(arc)};
    const Interval items = problem.groups.items_of(owner, part);
    EdgeGroups::Item item = problem.groups.item(owner, items.begin);
    double sum = 0;
    for (int64_t left = items.size(); left > 0; --left, item = problem.groups.after(item)) {
      const int64_t step = problem.window.step(item.place);
      if (!scores.has_edge(scores.sequence_at(item.sequence, step), step)) continue;
      const auto marginal = problem.template marginal<Value>(item.sequence, step, target);
      const auto all = arrivals.row(item.sequence, item.place).template load<Total<Value>>(Single{target});
      if (!hands_on(marginal, all.sum)) continue;
      const Value term = problem.window.before(item.sequence, item.place).template load<Value>(source) * edge;
      sum += last_part_of(term.at(all.top) * marginal * reciprocal_of<ScalarMath<T>>(all.sum));
    }
    problem.sums(owner * problem.groups.parts + part, 0, sources.index(arc)) += static_cast<T>(sum);
  }
};

// A team follows a path back: [0, sequence, sample]. A draw is the best source once Gumbel noise has been added to
// each.
template <class T>
struct FollowArcs {
  Paths<T> problem;

  template <class Team>
  SPARRING_INLINE void operator()(const Team& team, int64_t /*matrix*/, int64_t sequence, int64_t sample) const {
    const Scores<T>& scores = problem.scores;
    const RandomStream random(problem.seeds ? problem.seeds(0, 0, sequence) : 0, sample);
    const bool has_path = problem.has_path(0, 0, sequence) != 0;
    const Interval steps = scores.span(sequence);
    int state = -1;
    for (int64_t step = steps.end - 1; step >= steps.begin; --step) {
      const bool is_live = has_path && scores.is_live(sequence, step);
      const T* const message = &problem.forward(sequence, step, 0);
      if (is_live && state < 0) {
        state = choose(team, {0, scores.states()}, random, step, [&](int64_t last) {
          return Candidate{message[last] + scores.boundary(true, sequence, last), static_cast<int>(last)};
        });
      } else if (is_live) {
        const auto sources = Neighbours<T>::in_graph(scores, scores.by_target, sequence, state);
        state = choose(team, sources.places, random, step, [&](int64_t place) {
          return Candidate{message[sources.state(place)] + sources.score(place), sources.state(place)};
        });
      }
      if (team.rank == 0) problem.paths(sequence, sample, step) = is_live ? state : -1;
    }
  }

 private:
  struct Candidate {
    T key;
    int state;
  };

  template <int InFlight, class Team, class At>
  SPARRING_INLINE static Candidate own_best(const Team& team, Interval places, const At& at) {
    Candidate best{-kInfinity<T>, 0};
    for (int64_t first = places.begin + team.rank; first < places.end; first += InFlight * team.size) {
      Candidate own[InFlight];
      SPARRING_UNROLL
      for (int n = 0; n < InFlight; ++n) own[n] = at(at_most<int64_t>(first + n * team.size, places.end - 1));
      SPARRING_UNROLL
      for (const Candidate& each : own) best = each.key > best.key ? each : best;
    }
    return best;
  }

  template <class Team, class At>
  SPARRING_INLINE static Candidate first_best(const Team& team, Interval places, const At& at) {
    const Candidate best = places.size() <= team.size ? own_best<1>(team, places, at) : own_best<4>(team, places, at);
    const T highest = team.highest(best.key);
    return {highest, team.lowest(best.key == highest ? best.state : INT32_MAX)};
  }

  template <class Team, class At>
  SPARRING_INLINE int choose(const Team& team, Interval places, const RandomStream& random, int64_t step,
                             const At& at) const {
    const Candidate best = first_best(team, places, at);
    if (!problem.seeds || is_infinite(best.key)) return best.state;
    return first_best(team, places,
                      [&](int64_t place) {
                        const Candidate own = at(place);
                        const float uniform = random.uniform(step * problem.scores.states() + own.state);
                        return Candidate{(own.key - best.key) - std::log(-std::log1p(-uniform)), own.state};
                      })
        .state;
  }
};

}  // namespace sparring::chains
