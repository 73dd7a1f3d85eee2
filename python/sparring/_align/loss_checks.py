"""The checks of the arguments of CTC and the transducer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparring._align.losses import REDUCTIONS
from sparring._operator.checks import (
    FLOATS,
    check_axes,
    check_float_tensor,
    check_tensor,
    checked_integer,
    float32_under_autocast,
)
from sparring._structure.checks import INTEGERS, check_range, integers_beside, is_readable, listed_integers


def checked_scores(name: str, scores: Tensor, axes: str) -> Tensor:
    check_float_tensor(name, scores)
    check_axes(name, scores, axes)
    return float32_under_autocast(scores)


def checked_reduction(reduction: Any) -> int:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(f"reduction: expected 'none', 'mean' or 'sum', got {reduction!r}")
    return REDUCTIONS[reduction]


def checked_blank(blank: Any, classes: int, least: int = 0) -> int:
    number = checked_integer("blank", blank)
    if not least <= number < classes:
        raise ValueError(f"blank: expected {least} to {classes - 1}, as there are {classes} classes, got {blank}")
    return number if number >= 0 else int(number + classes)


def checked_counts(
    name: str, lengths: Any, items: int, most: int, scores_name: str, scores: Tensor
) -> tuple[Tensor, list[int] | None]:
    """One for each item on the scores' device, and their values where those can be read without waiting."""
    if isinstance(lengths, int | Sequence):
        lengths = listed_integers(name, [lengths] if isinstance(lengths, int) else list(lengths))
    check_tensor(name, lengths, INTEGERS)
    if lengths.numel() != items:
        raise ValueError(
            f"{name}: expected one for each of the {items} utterances, got the shape {tuple(lengths.shape)}"
        )
    lengths = lengths if lengths.dim() == 1 else lengths.reshape(items)
    values = lengths.tolist() if is_readable(lengths) else None
    if values:
        check_range(name, min(values), max(values), most)
    return integers_beside(name, lengths, scores_name, scores), values


def check_padded_targets(targets: Tensor, items: int, dtypes: Sequence[torch.dtype] = INTEGERS) -> None:
    check_tensor("targets", targets, dtypes)
    if targets.dim() != 2 or targets.shape[0] != items:
        raise ValueError(
            f"targets: expected the shape [utterances, labels] = ({items}, any), got {tuple(targets.shape)}"
        )


def checked_ctc(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The targets, the two lengths, and a bound on the targets' lengths. Float targets count, as for PyTorch."""
    frames, items, _ = log_probs.shape
    check_tensor("targets", targets, INTEGERS + FLOATS)
    if targets.dim() != 1:
        check_padded_targets(targets, items, INTEGERS + FLOATS)
    stored = targets.shape[-1]
    input_lengths, _ = checked_counts("input_lengths", input_lengths, items, frames, "log_probs", log_probs)
    target_lengths, known = checked_counts("target_lengths", target_lengths, items, stored, "log_probs", log_probs)
    if targets.dim() == 1 and known is not None and items != 1 and sum(known) != stored:
        raise ValueError(f"targets: expected the sum of target_lengths, {sum(known)} labels, end to end, got {stored}")
    longest = stored if known is None else max(known, default=0)
    return integers_beside("targets", targets, "log_probs", log_probs), input_lengths, target_lengths, longest
