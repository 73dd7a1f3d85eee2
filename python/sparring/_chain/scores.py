"""A chain as the operators take it."""

from typing import NamedTuple

from torch import Tensor

from sparring._operator import MaybeTensor


class Chain(NamedTuple):
    """The arguments that every chain operator begins with."""

    emissions: Tensor
    transitions: Tensor  # [B or 1, T - 1 or 1, S, S or width]
    initial: MaybeTensor  # [B, S]
    final: MaybeTensor
    mask: MaybeTensor
    lower: int | None
