"""Paths through a grid, and the alignments that are known by name.

A path runs from the first cell of `scores` [B, N, M] to the last, and collects the score of each cell and of each move.

- `down`, `right`, `diagonal`: a move's score. It is a number, a tensor that broadcasts to [B, N, M] and is read at the
  cell that the move enters, or None to forbid the move.
- `lengths`: integers [B, 2]: a list, or on the CPU or the scores' device. One side of 0 leaves no path.
- `band`: keeps the cells with min(0, m - n) - band <= j - i <= max(0, m - n) + band. Time then follows the band.

Scores of different float types are promoted. NumPy arrays in place of the tensors give NumPy arrays.
"""

import torch
from torch import Tensor

from sparring._align.grid_checks import checked_band, checked_cells, checked_gap, checked_grid, checked_temperature
from sparring._align.grids import GRID, LOCAL
from sparring._align.loss_functions import ctc_loss, forced_align, rnnt_loss
from sparring._operator.arrays import takes_arrays
from sparring._structure.checks import Lengths, checked_draws

__all__ = [
    "ctc_loss",
    "entropy",
    "forced_align",
    "log_partition",
    "marginals",
    "rnnt_loss",
    "sample",
    "smith_waterman",
    "soft_dtw",
    "viterbi",
]

_Move = Tensor | float | None


@takes_arrays
def log_partition(
    scores: Tensor,
    *,
    down: _Move = 0.0,
    right: _Move = 0.0,
    diagonal: _Move = 0.0,
    lengths: Lengths | None = None,
    band: int | None = None,
) -> Tensor:
    """[B]: the log of the sum of exp(score) over all paths."""
    total: Tensor = GRID.log_partition(*checked_grid(scores, (down, right, diagonal), lengths, band))
    return total


@takes_arrays
def marginals(
    scores: Tensor,
    *,
    down: _Move = 0.0,
    right: _Move = 0.0,
    diagonal: _Move = 0.0,
    lengths: Lengths | None = None,
    band: int | None = None,
) -> Tensor:
    """[B, N, M]: the probability that a path visits each cell."""
    out: Tensor = GRID.marginals(*checked_grid(scores, (down, right, diagonal), lengths, band))
    return out


@takes_arrays
def viterbi(
    scores: Tensor,
    *,
    down: _Move = 0.0,
    right: _Move = 0.0,
    diagonal: _Move = 0.0,
    lengths: Lengths | None = None,
    band: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The best path's score [B], which is differentiable, and its cells, bool [B, N, M].

    Going back from the last cell, ties go to the diagonal move, and then to the move right.
    """
    score, path = GRID.viterbi(*checked_grid(scores, (down, right, diagonal), lengths, band))
    return score, path


@takes_arrays
def sample(
    scores: Tensor,
    *,
    down: _Move = 0.0,
    right: _Move = 0.0,
    diagonal: _Move = 0.0,
    lengths: Lengths | None = None,
    band: int | None = None,
    num_samples: int = 1,
    generator: torch.Generator | None = None,
) -> Tensor:
    """bool [num_samples, B, N, M]: independent paths, each drawn in proportion to exp(score)."""
    grid = checked_grid(scores, (down, right, diagonal), lengths, band)
    paths: Tensor = GRID.sample(*checked_draws(num_samples, generator, scores), *grid)
    return paths


@takes_arrays
def entropy(
    scores: Tensor,
    *,
    down: _Move = 0.0,
    right: _Move = 0.0,
    diagonal: _Move = 0.0,
    lengths: Lengths | None = None,
    band: int | None = None,
) -> Tensor:
    """[B]: the entropy of the distribution over paths, in nats."""
    out: Tensor = GRID.entropy(*checked_grid(scores, (down, right, diagonal), lengths, band))
    return out


@takes_arrays
def soft_dtw(cost: Tensor, gamma: float = 1.0, *, lengths: Lengths | None = None, band: int | None = None) -> Tensor:
    """[B]: -gamma * log_partition(-cost / gamma), which at gamma=0 is plain DTW. Its gradient is the alignment."""
    cost, lengths = checked_cells("cost", cost, lengths)
    options = lengths, checked_band(band), checked_temperature("gamma", gamma), True
    loss: Tensor = GRID.loss(cost, None, None, None, 0.0, 0.0, 0.0, *options)
    return loss


@takes_arrays
def smith_waterman(
    similarity: Tensor,
    gap_open: Tensor | float,
    gap_extend: Tensor | float,
    *,
    temperature: float = 1.0,
    lengths: Lengths | None = None,
) -> Tensor:
    """[B]: the soft maximum over all non-empty, increasing chains of matched pairs; at temperature=0, the best score.

    A chain scores its `similarity` [B, N, M], plus gap_open + (g - 1) * gap_extend for each run of g items that it
    skips in either sequence between two matches. The two are scores, not penalties: a positive number is refused. The
    gradient for `similarity` is the alignment.
    """
    similarity, lengths = checked_cells("similarity", similarity, lengths)
    opens, open_score = checked_gap("gap_open", gap_open, similarity)
    extends, extend_score = checked_gap("gap_extend", gap_extend, similarity)
    options = open_score, extend_score, lengths, checked_temperature("temperature", temperature)
    total: Tensor = LOCAL.loss(similarity, opens, extends, *options)
    return total
