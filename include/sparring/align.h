// Paths through a grid, and local alignments. losses.h has CTC and the transducer.
//
// The first argument's scores have any float type, and so has their gradient. Every other score and result is float64
// if they are, and otherwise float32. Every function throws std::invalid_argument on bad input, before it writes
// anything. A length out of range on a GPU makes its item's results NaN instead.
#pragma once

#include <optional>

#include "sparring/context.h"

namespace sparring {

// An array of scores if there is one, and otherwise one score for all. -inf forbids.
struct Move {
  double score = 0;
  std::optional<View> scores{};
};

// A path runs from the first cell to the last, and collects the scores of its cells and of its moves.
struct AlignmentGrid {
  View scores;                       // [B, N, M]
  Move down{}, right{}, diagonal{};  // [B, N, M], read at the cell that the move enters
  std::optional<View> lengths{};     // int64 [B, 2]
  // Keeps min(0, m - n) - band <= j - i <= max(0, m - n) + band.
  std::optional<int64_t> band{};
  // The total is temperature * log(sum of exp(score / temperature)). At 0 it is the best score.
  double temperature = 1;
  // If so, low scores are good and +inf forbids: the total is soft-DTW's.
  bool holds_costs = false;
};

// Smith-Waterman: the total is over every non-empty, increasing chain of matched pairs. A chain scores its
// similarities, and gap_open + (g - 1) * gap_extend for each run of g rows or columns that it skips between two
// matches.
struct LocalAlignment {
  View similarity;                // [B, N, M]
  Move gap_open, gap_extend;      // [B]. A plain number is 0 or less
  std::optional<View> lengths{};  // int64 [B, 2]
  double temperature = 1;
};

// An array for each score, in the order above: gradients, which are overwritten, or a direction, where absent is 0.
using GridParts = std::array<std::optional<View>, 4>;
using LocalParts = std::array<std::optional<View>, 3>;

// What a gradient reads is [B, saved_size], of the total's type. Its rows have no gaps, and start at multiples of 16
// bytes.
SPARRING_API int64_t saved_size(const AlignmentGrid& grid);
SPARRING_API int64_t saved_size(const LocalAlignment& alignment);

// `total` is [B]. A grid with no rows and no columns has the total 0.
SPARRING_API void log_partition(const Context& context, const AlignmentGrid& grid, const View& total,
                                const std::optional<View>& saved = {});
SPARRING_API void log_partition(const Context& context, const LocalAlignment& alignment, const View& total,
                                const std::optional<View>& saved = {});

// The gradients of sum(grad_total * total), where an absent `grad_total` is 1. Without `saved` it walks the grid first.
// An item with no path passes none.
SPARRING_API void marginals(const Context& context, const AlignmentGrid& grid, const std::optional<View>& saved,
                            const std::optional<View>& grad_total, const GridParts& gradients);
SPARRING_API void marginals(const Context& context, const LocalAlignment& alignment, const std::optional<View>& saved,
                            const std::optional<View>& grad_total, const LocalParts& gradients);

// The derivatives along `direction`: of those gradients in `changes`, and of the totals in `slope` [B]. The temperature
// is above 0.
SPARRING_API void hessian_product(const Context& context, const AlignmentGrid& grid, const GridParts& direction,
                                  const std::optional<View>& grad_total, const GridParts& changes,
                                  const std::optional<View>& slope = {});
SPARRING_API void hessian_product(const Context& context, const LocalAlignment& alignment, const LocalParts& direction,
                                  const std::optional<View>& grad_total, const LocalParts& changes,
                                  const std::optional<View>& slope = {});

// `out` [B] is in nats, and 0 where there is no path. The temperature is above 0.
SPARRING_API void entropy(const Context& context, const AlignmentGrid& grid, const View& out);

// `score` is [B], and `path` boolean [B, N, M]: all false if the score is not finite. Going back from the last cell,
// ties go to the diagonal move, and then to the move right.
SPARRING_API void viterbi(const Context& context, const AlignmentGrid& grid, const View& score, const View& path);

// Draws `paths`, boolean [B, samples, N, M] without gaps. `seeds` is int64 [B]. The temperature is above 0.
SPARRING_API void sample_paths(const Context& context, const AlignmentGrid& grid, const View& seeds, const View& paths);

// The `scores` [B, K] of given `paths`, boolean [B, K, N, M]. One that lacks the last cell scores 0.
SPARRING_API void path_scores(const Context& context, const AlignmentGrid& grid, const View& paths, const View& scores);

// The gradients of sum(weights * those scores).
SPARRING_API void path_counts(const Context& context, const AlignmentGrid& grid, const View& paths, const View& weights,
                              const GridParts& counts);

}  // namespace sparring
