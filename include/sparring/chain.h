// HMMs and linear-chain CRFs. A path has one of S states at each live step, and its score is the sum of its parts.
//
// All scores are float32, or all float64. Every function throws std::invalid_argument on bad input, before it writes
// anything.
#pragma once

#include "sparring/matmul.h"

namespace sparring {

struct Chain {
  View emissions;  // [B, T, S]
  // Entry (i, j) scores the step from state i to j. [S, S], or [B or 1, T - 1 or 1, S, S] where matrix t - 1 leads into
  // step t. A band's last axis is its width.
  Operand transitions;
  std::optional<View> initial{};  // [S] or [B, S]
  std::optional<View> final{};    // [S] or [B, S]
  std::optional<View> mask{};     // boolean [B, T]: false skips a step
};

// `total` [B] is 0 for a sequence with no live step, and -inf for one with no possible path.
// `messages` [B, 2, T, S], row-major, is what `log_partition_backward` reads.
SPARRING_API void log_partition(const Context& context, const Chain& chain, const View& total,
                                const std::optional<View>& messages = {});

// Those that are given are overwritten.
struct ChainGradients {
  std::optional<View> emissions{};
  std::optional<View> transitions{};  // the transitions' shape, row-major
  std::optional<View> initial{};      // [B, S], even if the sequences share theirs
  std::optional<View> final{};        // [B, S]
};

// The gradients of sum(grad_total * total). An absent `grad_total` is 1, which makes them the marginals. A sequence
// with no path passes none.
SPARRING_API void log_partition_backward(const Context& context, const Chain& chain, const View& messages,
                                         const std::optional<View>& grad_total, const ChainGradients& gradients);

// The same without saved messages.
SPARRING_API void marginals(const Context& context, const Chain& chain, const std::optional<View>& grad_total,
                            const ChainGradients& gradients);

// A change of the scores, each shaped like its own. An absent one is 0, and so is the change of an infinite score.
struct ChainDirection {
  std::optional<View> emissions{}, transitions{}, initial{}, final{};
};

// The derivatives along `direction`: of those gradients in `changes`, and of the totals in `slope` [B].
SPARRING_API void hessian_product(const Context& context, const Chain& chain, const ChainDirection& direction,
                                  const std::optional<View>& grad_total, const ChainGradients& changes,
                                  const std::optional<View>& slope = {});

// `out` [B] is in nats, and 0 where there is no path. Its gradient is minus the `hessian_product` along the
// scores.
SPARRING_API void entropy(const Context& context, const Chain& chain, const View& out);

// `out` [B, T, S] is log p(state at t | steps up to t): -inf at a skipped step, and once nothing is possible. The chain
// has no `final`.
SPARRING_API void filter(const Context& context, const Chain& chain, const View& out);
SPARRING_API void filter_backward(const Context& context, const Chain& chain, const View& grad_out,
                                  const ChainGradients& gradients);
// The derivative of `filter` along `direction`.
SPARRING_API void filter_tangent(const Context& context, const Chain& chain, const ChainDirection& direction,
                                 const View& out);

// `score` is [B], and `path` int64 [B, T]. A path has -1 at skipped steps, and throughout if its score is -inf or NaN.
// Ties go to the lowest last state, and then to the lowest predecessor.
SPARRING_API void viterbi(const Context& context, const Chain& chain, const View& score, const View& path);

// Draws `paths`, int64 [B, samples, T], each with the probability exp(score - total). `seeds` is int64 [B].
SPARRING_API void sample_paths(const Context& context, const Chain& chain, const View& seeds, const View& paths);

// The k best paths, best first: `scores` is [B, k], and `paths` int64 [B, k, T]. If there are fewer, the rest are -inf
// and -1.
SPARRING_API void top_paths(const Context& context, const Chain& chain, const View& scores, const View& paths);

// The `scores` [B, K] of given `paths`, int64 [B, K, T]. A step that holds no state, such as -1, scores nothing.
SPARRING_API void path_scores(const Context& context, const Chain& chain, const View& paths, const View& scores);

// The gradients of sum(weights * those scores): how often the paths take each part.
SPARRING_API void path_counts(const Context& context, const Chain& chain, const View& paths, const View& weights,
                              const ChainGradients& counts);

}  // namespace sparring
