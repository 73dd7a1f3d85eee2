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
// `messages` [B, 2, T, S], row-major, is what the derivatives read. With it, the call also walks each sequence
// backwards.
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
// with an infinite total passes none.
SPARRING_API void log_partition_backward(const Context& context, const Chain& chain, const View& messages,
                                         const std::optional<View>& grad_total, const ChainGradients& gradients);

// `score` is [B], and `path` int64 [B, T]. A path has -1 at skipped steps, and throughout if its score is -inf or NaN.
// Ties go to the lowest last state, and then to the lowest predecessor.
SPARRING_API void viterbi(const Context& context, const Chain& chain, const View& score, const View& path);

// Draws `paths`, int64 [B, samples, T], each with the probability exp(score - total). `seeds` is int64 [B].
SPARRING_API void sample_paths(const Context& context, const Chain& chain, const View& seeds, const View& paths);

}  // namespace sparring
