// Parse trees: binary trees of spans (CKY), and projective dependency trees (Eisner).
//
// Scores and results are all float32, or all float64. Every function throws std::invalid_argument on bad input, before
// it writes anything. A length out of range on a GPU makes its item's results NaN, -1 or false instead.
#pragma once

#include <optional>

#include "sparring/context.h"

namespace sparring {

enum class TreeKind {
  // Entry (i, j) scores the span of words i to j inclusive. A tree is boolean [N, N], and marks its spans.
  spans,
  // Entry (h, d) scores head h for word d, and (d, d) makes d the one child of the root. A tree is int64 [N], and holds
  // each word's head.
  arcs,
  // The same, with any number of the root's children.
  forest,
};

struct Sentences {
  TreeKind kind;
  View scores;                    // [B, N, N]
  std::optional<View> lengths{};  // int64 [B]
};

// What a gradient reads is [B, saved_size], row-major.
SPARRING_API int64_t saved_size(const Sentences& sentences);

// `total` is [B].
SPARRING_API void log_partition(const Context& context, const Sentences& sentences, const View& total,
                                const std::optional<View>& saved = {});

// The gradient of sum(grad_total * total), where an absent `grad_total` is 1. Without `saved` it fills the chart first.
// An item with no derivation passes none.
SPARRING_API void marginals(const Context& context, const Sentences& sentences, const std::optional<View>& saved,
                            const std::optional<View>& grad_total, const std::optional<View>& gradient);

// The derivatives along `direction`: of that gradient in `change`, and of the totals in `slope` [B].
SPARRING_API void hessian_product(const Context& context, const Sentences& sentences,
                                  const std::optional<View>& direction, const std::optional<View>& grad_total,
                                  const std::optional<View>& change, const std::optional<View>& slope = {});

// `out` [B] is in nats, and 0 where there is no derivation.
SPARRING_API void entropy(const Context& context, const Sentences& sentences, const View& out);

// `score` is [B], and `trees` [B, ...] without gaps: all false or -1 if the score is -inf or NaN. From the top down,
// ties go to the leftmost split.
SPARRING_API void viterbi(const Context& context, const Sentences& sentences, const View& score, const View& trees);

// Draws `trees`, [B, samples, ...] without gaps. `seeds` is int64 [B].
SPARRING_API void sample_derivations(const Context& context, const Sentences& sentences, const View& seeds,
                                     const View& trees);

// The `scores` [B, K] of given `trees` [B, K, ...]: the sums of the parts that they name.
SPARRING_API void derivation_scores(const Context& context, const Sentences& sentences, const View& trees,
                                    const View& scores);

// The gradient of sum(weights * those scores).
SPARRING_API void derivation_counts(const Context& context, const Sentences& sentences, const View& trees,
                                    const View& weights, const std::optional<View>& counts);

}  // namespace sparring
