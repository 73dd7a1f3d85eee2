"""CTC, forced alignment and the transducer, as `sparring.align` offers them."""

import torch
from torch import Tensor

from sparring._align import losses
from sparring._align.loss_checks import (
    check_padded_targets,
    checked_blank,
    checked_counts,
    checked_ctc,
    checked_reduction,
    checked_scores,
)
from sparring._operator.arrays import takes_arrays
from sparring._operator.checks import checked_number
from sparring._structure.checks import INTEGERS, Lengths, integers_beside

_SIGNED = tuple(dtype for dtype in INTEGERS if dtype.is_signed)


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

    `log_probs` is [T, B, C] or [T, C], and holds logits if `fused_log_softmax`. `targets` is [B, S], or all of them end
    to end. A target that cannot fit has the loss inf, or 0 with `zero_infinity`, and the gradient 0.
    """
    is_alone = isinstance(log_probs, Tensor) and log_probs.dim() == 2
    scores = checked_scores(
        "log_probs", log_probs.unsqueeze(1) if is_alone else log_probs, "frames, utterances, classes"
    )
    *transcripts, longest = checked_ctc(scores, targets, input_lengths, target_lengths)
    options = checked_blank(blank, scores.shape[2]), bool(fused_log_softmax), longest, checked_reduction(reduction)
    loss: Tensor = losses.ctc(scores, *transcripts, *options, bool(zero_infinity))
    return loss.squeeze(0) if is_alone and reduction == "none" else loss


@takes_arrays
def forced_align(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths | None = None,
    target_lengths: Lengths | None = None,
    blank: int = 0,
) -> tuple[Tensor, Tensor]:
    """The best CTC path of each utterance: each frame's label [B, T], in the targets' type, and that label's score.

    `log_probs` is [B, T, C], and `targets` [B, S]. Padding gets -1 and 0. A target that cannot fit gets -1 and -inf.
    """
    scores = checked_scores("log_probs", log_probs, "utterances, frames, classes")
    items, frames, classes = scores.shape
    check_padded_targets(targets, items, _SIGNED)
    counts = [
        None if given is None else checked_counts(name, given, items, most, "log_probs", scores)[0]
        for name, given, most in (
            ("input_lengths", input_lengths, frames),
            ("target_lengths", target_lengths, targets.shape[1]),
        )
    ]
    blank = checked_blank(blank, classes)
    if blank > torch.iinfo(targets.dtype).max:
        raise ValueError(f"blank: expected one that the targets' type, {targets.dtype}, can hold, got {blank}")
    labels, taken = losses.best_labels(scores, integers_beside("targets", targets, "log_probs", scores), *counts, blank)
    return labels.to(targets.dtype), taken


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
    """torchaudio's transducer loss, for `logits` [B, T, U + 1, C] and `targets` [B, S] with any strides and padding.

    A negative `blank` counts from the last class. A `clamp` above 0 limits each utterance's gradient on both sides,
    before the reduction. A target that is the blank is a bad value.
    """
    scores = checked_scores("logits", logits, "utterances, frames, labels + 1, classes")
    items, frames, rows, classes = scores.shape
    if rows == 0:
        raise ValueError(
            f"logits: expected [utterances, frames, labels + 1, classes], got the shape {tuple(scores.shape)}"
        )
    check_padded_targets(targets, items)
    most = rows - 1 if rows <= targets.shape[1] else targets.shape[1]
    loss: Tensor = losses.transducer(
        scores,
        integers_beside("targets", targets, "logits", scores),
        checked_counts("logit_lengths", logit_lengths, items, frames, "logits", scores)[0],
        checked_counts("target_lengths", target_lengths, items, most, "logits", scores)[0],
        checked_blank(blank, classes, least=-classes),
        bool(fused_log_softmax),
        most,
        checked_reduction(reduction),
        checked_number("clamp", clamp),
    )
    return loss
