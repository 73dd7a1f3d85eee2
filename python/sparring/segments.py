"""Semi-Markov models. A derivation cuts the steps into segments of 1 to K steps, and labels each.

- `emissions`: [B, T, S]. A segment scores those of its steps, at its label.
- `transitions`: [S, S]. Entry [i, j] scores a segment with label j after one with label i, which may be the same.
- `durations`: [K, S] or [B or 1, T or 1, K, S]. Entry [b, t, k, s] scores k + 1 steps from step t with label s.
- `initial`, `final`: [S] or [B, S], for the first and the last label.
- `lengths`: integers [B]: a list, or on the CPU or the scores' device. The steps beyond are not read.

-inf forbids a part. Scores of different float types are promoted. NumPy arrays give NumPy arrays.
"""

import torch
from torch import Tensor

from sparring._operator.arrays import takes_arrays
from sparring._operator.description import MaybeTensor
from sparring._segments.operators import SEGMENTS, checked_segments
from sparring._structure.checks import Lengths, checked_draws

__all__ = ["entropy", "log_partition", "marginals", "sample", "viterbi"]


@takes_arrays
def log_partition(
    emissions: Tensor,
    transitions: Tensor,
    durations: Tensor,
    *,
    initial: MaybeTensor = None,
    final: MaybeTensor = None,
    lengths: Lengths | None = None,
) -> Tensor:
    """[B]: the log of the sum of exp(score) over all derivations: 0 with no steps, and -inf if none is possible."""
    total: Tensor = SEGMENTS.log_partition(
        *checked_segments(emissions, transitions, durations, initial, final, lengths)
    )
    return total


@takes_arrays
def marginals(
    emissions: Tensor,
    transitions: Tensor,
    durations: Tensor,
    *,
    initial: MaybeTensor = None,
    final: MaybeTensor = None,
    lengths: Lengths | None = None,
) -> Tensor:
    """[B, T, S]: the probability of each label at each step. It is 0 beyond the length, and if nothing is possible."""
    out: Tensor = SEGMENTS.marginals(*checked_segments(emissions, transitions, durations, initial, final, lengths))
    return out


@takes_arrays
def viterbi(
    emissions: Tensor,
    transitions: Tensor,
    durations: Tensor,
    *,
    initial: MaybeTensor = None,
    final: MaybeTensor = None,
    lengths: Lengths | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The best score [B], which is differentiable; each step's label [B, T]; and bool [B, T], where segments start.

    They are -1 and False beyond the length, and throughout if nothing is possible. From the end back, ties go to the
    lowest label and then to the shortest segment.
    """
    score, labels, starts = SEGMENTS.viterbi(
        *checked_segments(emissions, transitions, durations, initial, final, lengths)
    )
    return score, labels, starts


@takes_arrays
def sample(
    emissions: Tensor,
    transitions: Tensor,
    durations: Tensor,
    *,
    initial: MaybeTensor = None,
    final: MaybeTensor = None,
    lengths: Lengths | None = None,
    num_samples: int = 1,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Labels and starts as in `viterbi`, [num_samples, B, T]: independent, each drawn in proportion to exp(score)."""
    checked = checked_segments(emissions, transitions, durations, initial, final, lengths)
    labels, starts = SEGMENTS.sample(*checked_draws(num_samples, generator, emissions), *checked)
    return labels, starts


@takes_arrays
def entropy(
    emissions: Tensor,
    transitions: Tensor,
    durations: Tensor,
    *,
    initial: MaybeTensor = None,
    final: MaybeTensor = None,
    lengths: Lengths | None = None,
) -> Tensor:
    """[B]: the entropy of the distribution over derivations, in nats. It is 0 if none is possible."""
    out: Tensor = SEGMENTS.entropy(*checked_segments(emissions, transitions, durations, initial, final, lengths))
    return out
