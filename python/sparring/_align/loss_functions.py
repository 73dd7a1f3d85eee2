"""CTC, forced alignment and the transducer, as `sparring.align` offers them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparring._align import losses
from sparring._operator.arrays import takes_arrays
from sparring._operator.checks import (
    FLOATS,
    INTEGERS,
    check_axes,
    check_tensor,
    checked_integer,
    checked_integers,
    checked_number,
)
from sparring._operator.modes import is_ordinary, is_plainly_trained
from sparring._structure.checks import Lengths, checked_score, integers_beside, is_readable, lengths_beside

_SIGNED = tuple(dtype for dtype in INTEGERS if dtype.is_signed)
_READ_AS_GIVEN = (torch.int64, torch.int32)


@takes_arrays
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    fused_log_softmax: bool = False,
) -> Tensor:
    """`torch.nn.functional.ctc_loss`, with the true gradient for any scores, and the same bits on every run.

    Args:
        log_probs: `[T, B, C]`, or `[T, C]` for one utterance.
        targets: `[B, S]`, or all of them end to end. None may be the blank.
        input_lengths: `[B]`: each utterance's frames.
        target_lengths: `[B]`: each utterance's labels.
        blank: The blank's class.
        reduction: `"none"`, `"sum"`, or `"mean"`, which first divides each loss by its target's length.
        zero_infinity: Whether a target that cannot fit has the loss 0, and not inf. Its gradient is 0 either way.
        fused_log_softmax: Whether `log_probs` holds logits.

    Returns:
        `[B]` with no reduction, and otherwise one number.
    """
    if _needs_no_conversion(log_probs, targets, input_lengths, target_lengths) and type(blank) is int:
        counts: Any = target_lengths
        longest = max([0, *counts.tolist()]) if counts.is_cpu else targets.shape[1]
        options = blank, bool(fused_log_softmax), longest, checked_reduction(reduction), bool(zero_infinity)
        return losses.quick_ctc(log_probs, targets, input_lengths, target_lengths, *options, True)
    is_alone = isinstance(log_probs, Tensor) and log_probs.dim() == 2
    scores = checked_score(
        "log_probs", log_probs.unsqueeze(1) if is_alone else log_probs, "frames, utterances, classes"
    )
    frames, items, _ = scores.shape
    is_joined = isinstance(targets, Tensor) and targets.dim() == 1
    targets = checked_targets(targets, INTEGERS + FLOATS, scores, is_joined)
    stored, counts = targets.shape[-1], _one_for_each("target_lengths", target_lengths)
    known = counts.tolist() if is_readable(counts) else None
    if is_joined and known is not None and len(known) == items != 1 and sum(known) != stored:
        raise ValueError(f"targets: expected the sum of target_lengths, {sum(known)} labels, end to end, got {stored}")
    loss: Tensor = losses.ctc(
        scores,
        targets,
        checked_counts("input_lengths", input_lengths, frames, scores),
        lengths_beside("target_lengths", counts, (stored,), scores),
        checked_integer("blank", blank),
        bool(fused_log_softmax),
        stored if known is None else max([0, *known]),
        checked_reduction(reduction),
        bool(zero_infinity),
    )
    return loss.squeeze(0) if is_alone and reduction == "none" else loss


@takes_arrays
def forced_align(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths | None = None,
    target_lengths: Lengths | None = None,
    blank: int = 0,
) -> tuple[Tensor, Tensor]:
    """The best CTC path of each utterance.

    Args:
        log_probs: `[B, T, C]`.
        targets: `[B, S]`, of a signed type.
        input_lengths: `[B]`: each utterance's frames. By default it has all.
        target_lengths: `[B]`: each utterance's labels. By default it has all.
        blank: The blank's class.

    Returns:
        Each frame's label `[B, T]`, in the targets' type, and that label's score `[B, T]`. Padding gets -1 and 0. A
            target that cannot fit gets -1 and -inf.
    """
    scores = checked_score("log_probs", log_probs, "utterances, frames, classes")
    labels = checked_targets(targets, _SIGNED, scores)
    counts = [
        None if given is None else checked_counts(name, given, most, scores)
        for name, given, most in (
            ("input_lengths", input_lengths, scores.shape[1]),
            ("target_lengths", target_lengths, targets.shape[1]),
        )
    ]
    if (blank := checked_integer("blank", blank)) > torch.iinfo(targets.dtype).max:
        raise ValueError(f"blank: expected one that the targets' type, {targets.dtype}, can hold, got {blank}")
    path, taken = losses.best_labels(scores, labels, *counts, blank)
    return path.to(targets.dtype), taken


@takes_arrays
def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> Tensor:
    """torchaudio's transducer loss, for any strides, integer types and padding.

    Args:
        logits: `[B, T, U + 1, C]`.
        targets: `[B, S]`. None may be the blank.
        logit_lengths: `[B]`: each utterance's frames.
        target_lengths: `[B]`: each utterance's labels.
        blank: The blank's class. A negative one counts from the end.
        clamp: If above 0, it limits each utterance's gradient on both sides, before the reduction.
        reduction: `"none"`, `"sum"`, or `"mean"` over the batch.
        fused_log_softmax: If False, `logits` holds log probabilities.

    Returns:
        `[B]` with no reduction, and otherwise one number.
    """
    scores = checked_score("logits", logits, "utterances, frames, labels + 1, classes")
    _, frames, rows, _ = scores.shape
    targets = checked_targets(targets, INTEGERS, scores)
    most = torch.sym_max(torch.sym_min(rows - 1, targets.shape[1]), 0)
    loss: Tensor = losses.transducer(
        scores,
        targets,
        checked_counts("logit_lengths", logit_lengths, frames, scores),
        checked_counts("target_lengths", target_lengths, most, scores),
        checked_integer("blank", blank),
        bool(fused_log_softmax),
        most,
        checked_reduction(reduction),
        checked_number("clamp", clamp),
    )
    return loss


def _needs_no_conversion(scores: Any, *integers: Any) -> bool:
    """Whether CTC's tensors are trained through eagerly, and C++ can take them as they are."""
    if not (is_plainly_trained(scores) and scores.dim() == 3):
        return False
    for own, rank in zip(integers, (2, 1, 1), strict=True):
        if not (is_ordinary(own) and own.dtype in _READ_AS_GIVEN and own.dim() == rank and own.is_cpu == scores.is_cpu):
            return False
    return True


def checked_reduction(reduction: Any) -> int:
    if not isinstance(reduction, str) or reduction not in losses.REDUCTIONS:
        raise ValueError(f"reduction: expected 'none', 'mean' or 'sum', got {reduction!r}")
    return losses.REDUCTIONS[reduction]


def checked_targets(targets: Tensor, dtypes: Sequence[torch.dtype], scores: Tensor, is_joined: bool = False) -> Tensor:
    check_tensor("targets", targets, dtypes)
    check_axes("targets", targets, "labels" if is_joined else "utterances, labels")
    return integers_beside(targets, scores)


def _one_for_each(name: str, given: Any) -> Tensor:
    """PyTorch takes a number, and a tensor of any shape."""
    counts = checked_integers(name, [given] if isinstance(given, int) else given)
    return counts if counts.dim() == 1 else counts.reshape(-1)


def checked_counts(name: str, given: Any, most: Any, scores: Tensor) -> Tensor:
    return lengths_beside(name, _one_for_each(name, given), (most,), scores)
