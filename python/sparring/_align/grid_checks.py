"""The checks of a grid's and a local alignment's arguments."""

import math
from typing import Any

from torch import Tensor

from sparring._operator.checks import (
    check_axes,
    check_float_tensor,
    checked_integer,
    checked_number,
    float32_under_autocast,
)
from sparring._operator.description import MaybeTensor
from sparring._structure.checks import Lengths, checked_lengths, checked_score


def checked_cells(name: str, cells: Tensor, lengths: Lengths | None) -> tuple[Tensor, MaybeTensor]:
    check_float_tensor(name, cells)
    check_axes(name, cells, "items, rows, columns")
    shape = "items, rows and columns", (cells.shape[0], 2)
    sizes = None if lengths is None else checked_lengths(lengths, shape, cells.shape[1:], name, cells)[0]
    return float32_under_autocast(cells), sizes


def checked_band(band: Any) -> int | None:
    return None if band is None else min(checked_integer("band", band, least=0), 2**31)


def checked_temperature(name: str, value: Any) -> float:
    temperature = checked_number(name, value)
    if not 0 <= temperature < math.inf:
        raise ValueError(f"{name}: expected a finite number of 0 or more, got {value}")
    return temperature


def checked_grid(scores: Tensor, moves: tuple[Any, Any, Any], lengths: Lengths | None, band: Any) -> tuple[Any, ...]:
    """The arguments of `Grid.of`."""
    scores, lengths = checked_cells("scores", scores, lengths)
    tensors, numbers = zip(
        *(_checked_move(name, move, scores) for name, move in zip(("down", "right", "diagonal"), moves, strict=True)),
        strict=True,
    )
    return scores, *tensors, *numbers, lengths, checked_band(band), 1.0, False


def _checked_move(name: str, move: Any, scores: Tensor) -> tuple[MaybeTensor, float]:
    if not isinstance(move, Tensor):
        return None, -math.inf if move is None else checked_number(name, move, "a number, a tensor or None")
    move = checked_score(name, move, "scores", scores)
    sizes = zip(reversed(move.shape), reversed(scores.shape), strict=False)
    if move.dim() > 3 or any(own != 1 and own != whole for own, whole in sizes):
        raise ValueError(
            f"{name}: expected a shape that broadcasts to [items, rows, columns] = {tuple(scores.shape)}, "
            f"got {tuple(move.shape)}"
        )
    return move, 0.0


def checked_gap(name: str, gap: Any, similarity: Tensor) -> tuple[MaybeTensor, float]:
    if not isinstance(gap, Tensor):
        score = checked_number(name, gap, "a number or a tensor with no axes")
        if score > 0:
            raise ValueError(f"{name}: expected a score of 0 or less, got {gap}. If that is a penalty, pass {-gap}")
        return None, score
    if gap.dim() != 0:
        raise ValueError(f"{name}: expected a number or a tensor with no axes, got the shape {tuple(gap.shape)}")
    return checked_score(name, gap, "similarity", similarity), 0.0
