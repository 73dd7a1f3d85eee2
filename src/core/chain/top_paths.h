// The k best paths: the forward recurrence on lists of k scores, and a walk back through what each merge chose.
#pragma once

#include "core/chain/problems.h"
#include "core/math/best_list.h"
#include "core/math/offsets.h"

namespace sparring::chains {

// A block takes a sequence, and a team a state. The lists are float64, so they need no rescaling. The paths start as
// -1.
template <class T>
struct TopPaths {
  static constexpr bool kTakesBlock = true;
  Scores<T> scores;
  int k;                    // no more than there can be paths
  Matrices<T> totals;       // [0, sequence, rank]
  Matrices<int64_t> paths;  // [sequence, rank, step]
  Matrices<int32_t>
      choices;  // [sequence, step, state * k + rank]: the same for the source. The first live step has the ends

  // Two sets of lists and the outcome, and then the heads of each team's merge, or of each of a graph's.
  [[nodiscard]] int64_t bytes() const {
    return (2 * choices.columns + 1) * int64_t{sizeof(double)} + scores.by_target.count * int64_t{sizeof(int)};
  }
  [[nodiscard]] int64_t team_bytes() const { return scores.is_graph() ? 0 : scores.depth() * int64_t{sizeof(int)}; }

  template <class ThreadBlock>
  SPARRING_INLINE void operator()(const ThreadBlock& block, int64_t sequence) const {
    const auto& team = block.team;
    const int states = scores.states(), size = states * k;
    auto* lists = static_cast<double*>(block.memory);
    double* next = lists + size;
    Outcome& outcome = *reinterpret_cast<Outcome*>(next + size);
    int* const heads = reinterpret_cast<int*>(&outcome + 1) + (scores.is_graph() ? 0 : block.index * scores.depth());
    const int member = block.index * team.size + team.rank, members = block.count * team.size;
    const int64_t first = scores.first_live(sequence), last = scores.last_live(sequence);
    if (member == 0) outcome = {last < 0 ? 0 : k, scores.lengths.is_bad(sequence), 0};
    block.sync();
    const auto note = [&](double score) {
      if (!(score < kInfinity<double>)) outcome.is_nan = 1;
      return score;
    };
    const auto offset_of = [&](int64_t step) -> double {
      return offset_among(states, [&](int64_t state) { return scores.emissions(sequence, step, state); });
    };
    // Most sequences have no offsets, and their steps then need not look for any.
    for (int64_t step = first + member; step <= last && states > 0; step += members) {
      if (scores.is_live(sequence, step) && offset_of(step) != 0) outcome.has_offsets = 1;
    }
    double offsets = last >= 0 && states > 0 ? offset_of(first) : 0;
    for (int state = member; last >= 0 && state < states; state += members) {
      lists[state * k] =
          note(scores.boundary(false, sequence, state) + (scores.emissions(sequence, first, state) - offsets));
      for (int rank = 1; rank < at_most(k, 3); ++rank) lists[state * k + rank] = -kInfinity<double>;
    }
    block.sync();
    const bool has_offsets = outcome.has_offsets != 0;
    for (int64_t step = first + 1; step <= last && states > 0; ++step) {
      if (!scores.is_live(sequence, step)) continue;
      const double offset = has_offsets ? offset_of(step) : 0;
      offsets += offset;
      for (int state = block.index; state < states; state += block.count) {
        const T emission = scores.emissions(sequence, step, state);
        const auto sources = Neighbours<T>::into(scores, sequence, step, state);
        const int64_t begin = sources.places.begin;
        int32_t* const chosen = &choices(sequence, step, state * k);
        const auto count = static_cast<int>(sources.places.size());
        const auto keep = [&](int rank, double score, int place) {
          next[state * k + rank] = note(score + (emission - offset));
          if (!(score > -kInfinity<double>) && rank + 1 < k) next[state * k + rank + 1] = -kInfinity<double>;
          chosen[rank] = place;
        };
        if (scores.is_graph()) {
          merge_best(
              team, lists, count, k, heads + begin, [&](int list) { return sources.state(begin + list) * k; },
              [&](int list) { return sources.score(begin + list); }, keep);
        } else {
          const Column<T>& column = sources.column;
          merge_best(
              team, lists, count, k, heads, [&](int list) { return static_cast<int>(begin + list) * k; },
              [&](int list) { return column.scores[(begin + list) * column.stride]; }, keep);
        }
      }
      block.sync();
      double* const spent = lists;
      lists = next, next = spent;
    }
    if (block.index == 0 && last >= 0) {
      // This merge is over all states, so its heads lie in the idle lists.
      merge_best(
          team, lists, states, k, reinterpret_cast<int*>(next), [&](int state) { return state * k; },
          [&](int state) { return scores.boundary(true, sequence, state); },
          [&](int rank, double score, int place) {
            totals(0, sequence, rank) = static_cast<T>(note(score) + offsets);
            choices(sequence, first, rank) = place;
            if (!(score > -kInfinity<double>)) outcome.count = rank;
          });
    }
    block.sync();
    for (int64_t rank = member; rank < totals.columns; rank += members) {
      if (outcome.is_nan != 0) {
        totals(0, sequence, rank) = kNaN<T>;
      } else if (rank < outcome.count) {
        follow(sequence, rank);
      } else {
        totals(0, sequence, rank) = last < 0 && rank == 0 ? 0 : -kInfinity<T>;
      }
    }
  }

 private:
  struct Outcome {
    int count;
    int16_t is_nan, has_offsets;
  };

  SPARRING_INLINE void follow(int64_t sequence, int64_t rank) const {
    const int64_t first = scores.first_live(sequence);
    int place = choices(sequence, first, rank);
    for (int64_t step = scores.last_live(sequence); step >= first; --step) {
      if (!scores.is_live(sequence, step)) continue;
      // The next place is on its way during the division.
      const int own = place;
      if (step > first) place = choices(sequence, step, own);
      paths(sequence, rank, step) = own / k;
    }
  }
};

}  // namespace sparring::chains
