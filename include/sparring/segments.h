// Semi-Markov models. A derivation cuts an item's steps into segments of 1 to K steps, and labels each.
//
// Scores and results are all float32, or all float64. Every function throws std::invalid_argument on bad input, before
// it writes anything. A length out of range on a GPU makes its item's results NaN, -1 or false instead.
#pragma once

#include <optional>

#include "sparring/context.h"

namespace sparring {

// Scores that the items share have a stride of 0 along B. Their gradients are written for each item.
struct Segments {
  View emissions;                 // [B, T, S]
  View transitions;               // [B, S, S]: (i, j) scores a segment with label j after one with label i
  View durations;                 // [B, T or 1, K, S]: (t, k, s) scores k + 1 steps from step t with label s
  std::optional<View> initial{};  // [B, S]
  std::optional<View> final{};    // [B, S]
  std::optional<View> lengths{};  // int64 [B]
};

// One array shaped like each score. An absent result is not written, and an absent direction is 0.
struct SegmentScores {
  std::optional<View> emissions{}, transitions{}, durations{}, initial{}, final{};
};

struct Segmentations {
  View labels;  // int64: each step's label
  View starts;  // boolean: whether a segment starts at the step
};

// What a gradient reads is [B, saved_size], row-major.
SPARRING_API int64_t saved_size(const Segments& segments);

// `total` is [B].
SPARRING_API void log_partition(const Context& context, const Segments& segments, const View& total,
                                const std::optional<View>& saved = {});

// The gradients of sum(grad_total * total), where an absent `grad_total` is 1. Without `saved` it walks forward first.
// An item with no derivation passes none.
SPARRING_API void marginals(const Context& context, const Segments& segments, const std::optional<View>& saved,
                            const std::optional<View>& grad_total, const SegmentScores& gradients);

// The derivatives along `direction`: of those gradients in `changes`, and of the totals in `slope` [B].
SPARRING_API void hessian_product(const Context& context, const Segments& segments, const SegmentScores& direction,
                                  const std::optional<View>& grad_total, const SegmentScores& changes,
                                  const std::optional<View>& slope = {});

// `out` [B] is in nats, and 0 where there is no derivation.
SPARRING_API void entropy(const Context& context, const Segments& segments, const View& out);

// `score` is [B], and `best` [B, T] without gaps: all -1 and false if the score is -inf or NaN. From the end back, ties
// go to the lowest label and then to the shortest segment.
SPARRING_API void viterbi(const Context& context, const Segments& segments, const View& score,
                          const Segmentations& best);

// `drawn` is [B, samples, T] without gaps, and `seeds` int64 [B].
SPARRING_API void sample_derivations(const Context& context, const Segments& segments, const View& seeds,
                                     const Segmentations& drawn);

// The `scores` [B, N] of `given` [B, N, T]. A segment whose label is out of range counts for nothing.
SPARRING_API void derivation_scores(const Context& context, const Segments& segments, const Segmentations& given,
                                    const View& scores);

// The gradients of sum(weights * those scores).
SPARRING_API void derivation_counts(const Context& context, const Segments& segments, const Segmentations& given,
                                    const View& weights, const SegmentScores& counts);

}  // namespace sparring
