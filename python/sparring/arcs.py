"""Projective dependency trees (Eisner's algorithm).

- `scores`: [B, N, N]. Entry [b, h, d] scores head h for word d. Entry [b, d, d] makes d a child of the root, which
  stands left of word 0; in a result, such a word is its own head. -inf forbids an arc.
- `single_root`: whether the root has just one child.
- `lengths`: integers [B]: a list, or on the CPU or the scores' device. The words beyond are not read.

NumPy arrays in place of the tensors give NumPy arrays.
"""

import torch
from torch import Tensor

from sparring._operator.arrays import takes_arrays
from sparring._structure.checks import Lengths, checked_draws
from sparring._trees.operators import ARCS, checked_arcs

__all__ = ["entropy", "log_partition", "marginals", "sample", "viterbi"]


@takes_arrays
def log_partition(scores: Tensor, *, lengths: Lengths | None = None, single_root: bool = True) -> Tensor:
    """[B]: the log of the sum of exp(score) over all trees: 0 with no words, and -inf with no possible tree."""
    total: Tensor = ARCS.log_partition(*checked_arcs(scores, lengths, single_root))
    return total


@takes_arrays
def marginals(scores: Tensor, *, lengths: Lengths | None = None, single_root: bool = True) -> Tensor:
    """[B, N, N]: the probability of each arc. A word's column sums to 1, or to 0 with no possible tree."""
    out: Tensor = ARCS.marginals(*checked_arcs(scores, lengths, single_root))
    return out


@takes_arrays
def viterbi(scores: Tensor, *, lengths: Lengths | None = None, single_root: bool = True) -> tuple[Tensor, Tensor]:
    """The best tree's score [B], which is differentiable, and each word's head [B, N].

    A head is -1 beyond the length, and throughout if no tree is possible.
    """
    score, heads = ARCS.viterbi(*checked_arcs(scores, lengths, single_root))
    return score, heads


@takes_arrays
def sample(
    scores: Tensor,
    *,
    lengths: Lengths | None = None,
    single_root: bool = True,
    num_samples: int = 1,
    generator: torch.Generator | None = None,
) -> Tensor:
    """[num_samples, B, N]: the heads of independent trees, each drawn in proportion to exp(score)."""
    checked = checked_arcs(scores, lengths, single_root)
    heads: Tensor = ARCS.sample(*checked_draws(num_samples, generator, scores), *checked)
    return heads


@takes_arrays
def entropy(scores: Tensor, *, lengths: Lengths | None = None, single_root: bool = True) -> Tensor:
    """[B]: the entropy of the distribution over trees, in nats. It is 0 with no possible tree."""
    out: Tensor = ARCS.entropy(*checked_arcs(scores, lengths, single_root))
    return out
