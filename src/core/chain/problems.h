// What a back end does for chains. docs/internals/chains.md describes the method.
#pragma once

#include <bit>

#include "core/base/functors.h"
#include "core/chain/walks.h"

namespace sparring {
namespace chains {

// Which edges add to which matrix of the transitions' gradient. An *owner* is such a matrix, and its *items* are the
// steps of the sequences that use it. They are cut into parts, which are summed side by side.
struct EdgeGroups {
  int64_t sequences, places;  // lines, unless by sequence; a place is one of the steps at hand
  bool by_sequence, by_step;
  int64_t parts;  // 1 if by step
  // For packed sequences that are owners: their first and last steps, and the step of the first place.
  Matrices<const int64_t> spans{};
  int64_t first_step = 0;

  struct Item {
    int64_t sequence, place;
  };

  [[nodiscard]] SPARRING_INLINE int64_t owners() const {
    return (by_sequence ? sequences : 1) * (by_step ? places : 1);
  }
  [[nodiscard]] SPARRING_INLINE int64_t items() const { return (by_sequence ? 1 : sequences) * (by_step ? 1 : places); }
  [[nodiscard]] SPARRING_INLINE Interval items_of(int64_t owner, int64_t part) const {
    Interval all{0, items()};
    if (spans) all = all & Interval{spans(0, owner, 0) - first_step, spans(0, owner, 1) + 1 - first_step};
    return parts > 1 ? piece_of(all, part, parts) : all;
  }
  [[nodiscard]] SPARRING_INLINE Item item(int64_t owner, int64_t index) const {
    if (by_step) return {by_sequence ? owner / places : index, owner % places};
    return by_sequence ? Item{owner, index} : Item{index / places, index % places};
  }
  [[nodiscard]] SPARRING_INLINE Item after(Item item) const {
    return by_step                   ? Item{item.sequence + 1, item.place}
           : item.place + 1 < places ? Item{item.sequence, item.place + 1}
                                     : Item{item.sequence + 1, 0};
  }
  // Where a part's sum goes, given the step of its first item.
  [[nodiscard]] SPARRING_INLINE int64_t matrix(int64_t owner, int64_t part, int64_t step, int64_t steps) const {
    return by_step ? owner / places * (steps - 1) + step - 1 : owner * parts + part;
  }
};

// An edge's marginal is its target's, times the edge's share of all that arrives there. With tangents, the result is
// the derivative of that.
template <class T>
struct EdgeSums {
  Scores<T> scores;
  ValueKind kind;
  Window<T> window;
  Matrices<const T> marginals, slopes;  // like the emissions; only tangents have the second
  EdgeGroups groups;
  Matrices<T> sums;  // unfolded
  bool adds;         // to what `sums` holds

  template <class Value>
  [[nodiscard]] SPARRING_INLINE typename Value::Linear marginal(int64_t line, int64_t step, int target) const {
    if constexpr (kHasMean<Value>) {
      return {marginals(line, step, target), slopes(line, step, target)};
    } else {
      return marginals(line, step, target);
    }
  }
};

template <class Linear>
SPARRING_INLINE bool is_nonzero(const Linear& x) {
  return value_of(x) != 0 || last_part_of(x) != 0;
}

// Whether a target hands anything to its sources. A NaN always does.
template <class Linear>
SPARRING_INLINE bool hands_on(const Linear& marginal, const Linear& sum) {
  return is_nonzero(marginal) && (value_of(sum) != 0 || is_nan(value_of(marginal)));
}

// All the outward walks of sums at once, which make the gradients as they go.
template <class T>
struct GradientWalks {
  Walks<T> walks;
  Cells<const T> saved;
  Matrices<const T> grad;  // [0, 0, sequence], which multiplies all results; absent means 1
  Gradients<T> gradients;  // the emissions' must be there
  Matrices<T> edges{};     // [sequence, one of its walks, slot]: the parts of the transitions', if that is wanted
  // [sequence, 0, state]: those of the step that leads a walk, where no other walk overwrites them.
  Matrices<const T> lead_emissions{};
};

// Follows paths back through the forward messages: the best one, or draws if there are `seeds`.
template <class T>
struct Paths {
  Scores<T> scores;
  Matrices<const uint8_t> has_path;  // [0, 0, sequence]
  Matrices<const T> forward;         // the messages' logarithms
  Matrices<const int64_t> seeds;     // [0, 0, sequence]
  Matrices<int64_t> paths;           // [sequence, sample, step]
};

// The functors, which functors.h includes.
struct LiveSteps;
struct PackedSpans;
struct StepOwners;
struct PairProducts;
struct SpreadVectors;
struct ComposeMaps;
struct WidenScores;
struct FoldPieces;
template <class T>
struct ReachLeaves;
template <class T>
struct EmitStates;
template <class T>
struct SumClasses;
template <class T>
struct ArcArrivals;
template <class T>
struct ArcMarginals;
template <class T>
struct Predecessors;
template <class T>
struct FollowArcs;
template <class T>
struct PathTotals;
template <class T>
struct StepOffsets;
template <class T>
struct SeedVectors;
template <class T>
struct NarrowVectors;
template <class T>
struct Totals;
template <class T>
struct Posterior;
template <class T>
struct Arrivals;
template <class T>
struct EdgeOperands;
template <class T>
struct AddParts;
template <class T>
struct FilteredLogs;
template <class T>
struct FilterSeeds;
template <class T>
struct CarryBack;
template <class T>
struct FollowPieces;
template <class T>
struct PathSteps;
template <class T>
struct CountStates;
template <class T>
struct CountEdges;
template <class T>
struct TopPaths;
template <class T>
struct ApplyConstraints;
template <class T>
struct ShiftEmissions;
template <class T>
struct Likelihoods;
template <class T>
struct ReduceLikelihoods;
template <class T>
struct WeighTotals;

template <class T>
using ChainRunners =
    Runners<LiveSteps, PackedSpans, StepOwners, ReachLeaves<T>, EmitStates<T>, SumClasses<T>, ArcArrivals<T>,
            ArcMarginals<T>, Predecessors<T>, FollowArcs<T>, PairProducts, SpreadVectors, ComposeMaps, WidenScores,
            FoldPieces, StepOffsets<T>, SeedVectors<T>, NarrowVectors<T>, Totals<T>, Posterior<T>, Arrivals<T>,
            EdgeOperands<T>, AddParts<T>, FilteredLogs<T>, FilterSeeds<T>, CarryBack<T>, FollowPieces<T>, PathSteps<T>,
            PathTotals<T>, CountStates<T>, CountEdges<T>, TopPaths<T>, ApplyConstraints<T>, ShiftEmissions<T>,
            Likelihoods<T>, ReduceLikelihoods<T>, WeighTotals<T>>;

// No problem is without sequences, steps or states.
template <class T>
struct Kernels {
  // How many pieces each half of a sequence is cut into, to run parallel in time: a power of two, or 1 for none.
  // Otherwise a walk would have `steps_in_a_row`. On a GPU it follows from the sizes alone.
  int64_t (*pieces)(const Call&, const Scores<T>&, ValueKind, int64_t steps_in_a_row);
  void (*walk)(const Call&, const Walks<T>&);
  // A graph's edges are for `sum_edges` only if it `holds_arcs`, and they are sums. It adds to their gradient.
  bool (*holds_arcs)(const Call&, const Scores<T>&);
  void (*sum_edges)(const Call&, const EdgeSums<T>&);
  void (*follow)(const Call&, const Paths<T>&);  // not through a graph
  ChainRunners<T> run;
  // A back end may lack these. The first says whether the second takes such walks, and is faster than windows.
  bool (*fuses_gradients)(const Call&, const Walks<T>&) = nullptr;
  void (*walk_gradients)(const Call&, const GradientWalks<T>&) = nullptr;
};

// The most pieces whose matrices take no more memory than the emissions.
inline int64_t most_pieces(int64_t steps, int64_t states, ValueKind kind) {
  constexpr int64_t kMostStates = 64, kShortestPiece = 32;
  if (states > kMostStates) return 1;
  return static_cast<int64_t>(std::bit_floor<uint64_t>(
      at_least<int64_t>(steps / 2 / at_least(4 * parts_of(kind) * states, kShortestPiece), 1)));
}

}  // namespace chains

struct ChainKernels : chains::Kernels<float>, chains::Kernels<double> {};

namespace chains {

template <class T>
const Kernels<T>& kernels(const Call& call) {
  return call.kernels<ChainKernels>();
}

// Uninitialised memory whose first axis may be the lines.
template <class T>
Held<Matrices<T>> scratch_lines(const Call& call, Shape shape) {
  auto lines = call.scratch<T>(shape);
  if (shape.batch == 1) lines.batch_stride = 0;
  return lines;
}

// The same for values of one kind.
template <class T>
Held<Cells<T>> scratch_cells(const Call& call, ValueKind kind, Shape shape) {
  const auto planes = call.scratch<T>({parts_of(kind) * shape.batch, shape.rows, shape.columns});
  return {{{{shape, shape.batch == 1 ? 0 : planes.batch_stride, shape.columns, 1}, planes.data}, shape.count()},
          planes.memory};
}

}  // namespace chains
}  // namespace sparring
