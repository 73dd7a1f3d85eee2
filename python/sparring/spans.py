"""Binary trees over a sentence (CKY).

- `scores`: [B, N, N]. Entry [b, i, j] scores the span of words i to j inclusive, single words and the whole sentence
  too. Below the diagonal nothing is read. -inf forbids a span.
- `lengths`: integers [B]: a list, or on the CPU or the scores' device. The words beyond are not read.

NumPy arrays in place of the tensors give NumPy arrays.
"""

import torch
from torch import Tensor

from sparring._operator.arrays import takes_arrays
from sparring._structure.checks import Lengths, checked_draws
from sparring._trees.operators import SPANS, checked_sentences

__all__ = ["entropy", "log_partition", "marginals", "sample", "viterbi"]


@takes_arrays
def log_partition(scores: Tensor, *, lengths: Lengths | None = None) -> Tensor:
    """[B]: the log of the sum of exp(score) over all trees: 0 with no words, and -inf with no possible tree."""
    total: Tensor = SPANS.log_partition(*checked_sentences(scores, lengths))
    return total


@takes_arrays
def marginals(scores: Tensor, *, lengths: Lengths | None = None) -> Tensor:
    """[B, N, N]: the probability of each span. It is 0 below the diagonal, and with no possible tree."""
    out: Tensor = SPANS.marginals(*checked_sentences(scores, lengths))
    return out


@takes_arrays
def viterbi(scores: Tensor, *, lengths: Lengths | None = None) -> tuple[Tensor, Tensor]:
    """The best tree's score [B], which is differentiable, and its spans as bool [B, N, N].

    All are False if no tree is possible. From the top down, ties go to the leftmost split.
    """
    score, trees = SPANS.viterbi(*checked_sentences(scores, lengths))
    return score, trees


@takes_arrays
def sample(
    scores: Tensor, *, lengths: Lengths | None = None, num_samples: int = 1, generator: torch.Generator | None = None
) -> Tensor:
    """bool [num_samples, B, N, N]: independent trees, each drawn in proportion to exp(score)."""
    checked = checked_sentences(scores, lengths)
    trees: Tensor = SPANS.sample(*checked_draws(num_samples, generator, scores), *checked)
    return trees


@takes_arrays
def entropy(scores: Tensor, *, lengths: Lengths | None = None) -> Tensor:
    """[B]: the entropy of the distribution over trees, in nats. It is 0 with no possible tree."""
    out: Tensor = SPANS.entropy(*checked_sentences(scores, lengths))
    return out
