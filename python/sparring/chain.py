"""HMMs and linear-chain CRFs.

Every function takes the same scores. A path has one state at each live step, and its score is the sum of its parts.

- `emissions`: [B, T, S].
- `transitions`: a tensor or a `Banded`, [S, S] or [B or 1, T - 1 or 1, S, S]. Entry [i, j] scores the step from state i
  to j, and matrix t - 1 leads into step t. -inf forbids a transition.
- `initial`, `final`: [S] or [B, S].
- `mask`: bools or integers [B, T]. A step where it is 0 is skipped, wherever it lies and whatever its emissions hold.
- `lengths`: integers [B]: a list, or on the CPU or the scores' device. The steps beyond are skipped.

Scores of different float types are promoted. NumPy arrays in place of the tensors give NumPy arrays.
"""

from typing import Any

import torch
from torch import Tensor

from sparring._chain.checks import checked_chain
from sparring._chain.operators import FUNCTIONS, Chain, filtered, top_paths
from sparring._matmul.banded import Banded
from sparring._operator.arrays import takes_arrays
from sparring._operator.checks import checked_integer, narrowed
from sparring._operator.description import MaybeTensor
from sparring._structure.checks import Lengths, checked_draws

__all__ = ["entropy", "filter", "log_partition", "marginals", "sample", "topk", "viterbi"]


@takes_arrays
def log_partition(
    emissions: Tensor,
    transitions: Tensor | Banded,
    *,
    initial: MaybeTensor = None,
    final: MaybeTensor = None,
    mask: MaybeTensor = None,
    lengths: Lengths | None = None,
) -> Tensor:
    """[B]: the log of the sum of exp(score) over all paths: 0 with no live step, and -inf with no possible path."""
    total: Tensor = FUNCTIONS.log_partition(*checked_chain(emissions, transitions, initial, final, mask, lengths))
    return total


@takes_arrays
def marginals(
    emissions: Tensor,
    transitions: Tensor | Banded,
    *,
    initial: MaybeTensor = None,
    final: MaybeTensor = None,
    mask: MaybeTensor = None,
    lengths: Lengths | None = None,
) -> Tensor:
    """[B, T, S]: the probability of each state at each step. It is 0 at a skipped step, and with no possible path."""
    out: Tensor = FUNCTIONS.marginals(*checked_chain(emissions, transitions, initial, final, mask, lengths))
    return out


@takes_arrays
def viterbi(
    emissions: Tensor,
    transitions: Tensor | Banded,
    *,
    initial: MaybeTensor = None,
    final: MaybeTensor = None,
    mask: MaybeTensor = None,
    lengths: Lengths | None = None,
) -> tuple[Tensor, Tensor]:
    """The best path's score [B], which is differentiable, and its states [B, T].

    A path has -1 at skipped steps, and throughout if none is possible. Ties go to the lowest last state, and then to
    the lowest predecessor.
    """
    score, path = FUNCTIONS.viterbi(*checked_chain(emissions, transitions, initial, final, mask, lengths))
    return score, path


@takes_arrays
def sample(
    emissions: Tensor,
    transitions: Tensor | Banded,
    *,
    initial: MaybeTensor = None,
    final: MaybeTensor = None,
    mask: MaybeTensor = None,
    lengths: Lengths | None = None,
    num_samples: int = 1,
    generator: torch.Generator | None = None,
) -> Tensor:
    """[num_samples, B, T]: independent paths, each drawn in proportion to exp(score), with -1 as in `viterbi`."""
    chain = checked_chain(emissions, transitions, initial, final, mask, lengths)
    paths: Tensor = FUNCTIONS.sample(*checked_draws(num_samples, generator, emissions), *chain)
    return paths


@takes_arrays
def entropy(
    emissions: Tensor,
    transitions: Tensor | Banded,
    *,
    initial: MaybeTensor = None,
    final: MaybeTensor = None,
    mask: MaybeTensor = None,
    lengths: Lengths | None = None,
) -> Tensor:
    """[B]: the entropy of the distribution over paths, in nats. It is 0 with no possible path."""
    out: Tensor = FUNCTIONS.entropy(*checked_chain(emissions, transitions, initial, final, mask, lengths))
    return out


@takes_arrays
def topk(
    emissions: Tensor,
    transitions: Tensor | Banded,
    k: int,
    *,
    initial: MaybeTensor = None,
    final: MaybeTensor = None,
    mask: MaybeTensor = None,
    lengths: Lengths | None = None,
) -> tuple[Tensor, Tensor]:
    """The k best paths, best first: their scores [B, k], which are differentiable, and their states [B, k, T].

    Where there are fewer, the rest are -inf and -1.
    """
    chain = checked_chain(emissions, transitions, initial, final, mask, lengths)
    scores, paths = _topk(checked_integer("k", k, least=0), *chain)
    return scores, paths


@takes_arrays
def filter(
    emissions: Tensor,
    transitions: Tensor | Banded,
    *,
    initial: MaybeTensor = None,
    mask: MaybeTensor = None,
    lengths: Lengths | None = None,
) -> Tensor:
    """[B, T, S]: log p(state at t | steps up to t). It is -inf at a skipped step, and once nothing is possible.

    A stream goes on with `initial=matmul(previous[:, -1], transitions, "log")`.
    """
    out: Tensor = _filter(*checked_chain(emissions, transitions, initial, None, mask, lengths))
    return out


def _run_topk(chain: Chain, _dtype: torch.dtype, k: int) -> Any:
    return tuple(top_paths(*chain.fields(), k).call())


def _run_filter(chain: Chain, dtype: torch.dtype) -> Tensor:
    return narrowed(filtered(*chain.fields()).call().out, dtype)


_topk, _filter = FUNCTIONS.function(_run_topk, leading=1), FUNCTIONS.function(_run_filter)
