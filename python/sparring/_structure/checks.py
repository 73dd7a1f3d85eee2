"""The checks that every structure's arguments share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparring._operator.checks import (
    FLOATS,
    Shape,
    check_generator,
    check_like,
    check_shape,
    check_tensor,
    checked_integer,
    float32_under_autocast,
)
from sparring._operator.modes import is_captured
from sparring._operator.private import is_transformed

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
Lengths = Tensor | Sequence[int] | Sequence[Sequence[int]]


def checked_score(name: str, value: Tensor, first_name: str, first: Tensor) -> Tensor:
    """A tensor of any float type on the device of the first score, as autocast leaves it."""
    check_like(name, value, FLOATS, None, first_name, first)
    return float32_under_autocast(value)


def is_1_or(size: int, other: int) -> bool:
    return size == 1 or size == other


def checked_end(name: str, end: Tensor | None, emissions: Tensor, axis: str = "states") -> Tensor | None:
    """The scores of a sequence's first or last state."""
    if end is None:
        return None
    end = checked_score(name, end, "emissions", emissions)
    sequences, _, states = emissions.shape
    if tuple(end.shape) != ((states,) if end.dim() == 1 else (sequences, states)):
        raise ValueError(
            f"{name}: expected the shape [{axis}] = ({states},) or [sequences, {axis}] = ({sequences}, {states}), "
            f"got {tuple(end.shape)}"
        )
    return end


def checked_mask(mask: Tensor, axes: str, emissions: Tensor) -> Tensor:
    """As bools. It has the emissions' first two axes."""
    check_like("mask", mask, (torch.bool, *INTEGERS), (axes, emissions.shape[:2]), "emissions", emissions)
    return mask.bool()


def listed_integers(name: str, values: Any) -> Tensor:
    """A list of integers, or of such lists, as a tensor on the CPU."""

    def checked(value: Any) -> Any:
        return [*map(checked, value)] if isinstance(value, list | tuple | range) else checked_integer(name, value)

    integers = checked(values)
    try:
        return torch.tensor(integers, dtype=torch.int64, device="cpu")
    except (ValueError, TypeError, RuntimeError):
        raise ValueError(f"{name}: expected rows of one length, and integers of 64 bits, got {values}") from None


def checked_draws(num_samples: int, generator: torch.Generator | None, first: Tensor) -> tuple[int, Any]:
    """What `Functions.sample` takes before the structure's arguments."""
    check_generator(generator, first)
    return checked_integer("num_samples", num_samples, least=0), generator


def is_readable(integers: Tensor) -> bool:
    """Those on a GPU, or in a compiled graph, cannot be read here."""
    return integers.is_cpu and not (is_captured(integers) or is_transformed())


def check_range(name: str, lowest: int, highest: int, most: int) -> None:
    if lowest < 0 or highest > most:
        raise ValueError(f"{name}: expected 0 to {most}, got {lowest if lowest < 0 else highest}")


def integers_beside(name: str, integers: Tensor, first_name: str, first: Tensor) -> Tensor:
    """As int64 or int32, on the device of the first score."""
    if not (integers.is_cpu or integers.device == first.device):
        raise ValueError(f"{name}: expected the CPU or {first_name}'s device, {first.device}, got {integers.device}")
    return integers.to(first.device, torch.int32 if integers.dtype is torch.int32 else torch.int64, non_blocking=True)


def checked_lengths(
    given: Lengths, shape: Shape, most: Sequence[int], first_name: str, first: Tensor
) -> tuple[Tensor, bool]:
    """As int64 on the scores' device, and whether an item's are known to lie from 0 to those in `most`.

    If they are not, a bad one must make its item's results NaN, or on a CPU raise.
    """
    lengths: Any = given
    if isinstance(given, list | tuple | range):
        lengths = listed_integers("lengths", given)
        lengths = lengths if given else lengths.view(0, *shape[1][1:])
    check_tensor("lengths", lengths, INTEGERS)
    check_shape("lengths", lengths, shape)
    is_known = is_readable(lengths)
    if is_known and lengths.numel() > 0:
        lowest, highest = lengths.reshape(-1, len(most)).aminmax(dim=0)
        for bounds in zip(lowest.tolist(), highest.tolist(), most, strict=True):
            check_range("lengths", *bounds)
    return integers_beside("lengths", lengths.long(), first_name, first), is_known
