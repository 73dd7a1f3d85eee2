"""The operators of CTC and the transducer: one forward, and one backward."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sparring._align.saved import CTC, GRID
from sparring._operator.checks import compute_dtype
from sparring._operator.description import Gradients, MaybeTensor, Operator, Size
from sparring._operator.modes import hidden_from_dynamo, is_tracked
from sparring._operator.native import number_of
from sparring._operator.quick_losses import quick_loss
from sparring._operator.registration import operator
from sparring._structure.description import Items, MaybeItems, empty_saved

REDUCTIONS = {name: number_of("Reduction", name) for name in ("none", "sum", "mean")}


class Loss(NamedTuple):
    loss: Tensor
    saved: MaybeTensor


class Gradient(NamedTuple):
    gradient: Tensor


@dataclass(eq=False)
class _Utterances:
    scores: Tensor  # [T, B, C] or [B, T, U + 1, C]
    targets: Tensor
    input_lengths: Tensor
    target_lengths: Tensor
    blank: int
    holds_logits: bool
    longest_target: Size
    reduction: int


class _Loss(_Utterances, Operator[Loss]):
    ITEM_AXIS: ClassVar[int]
    saving: bool  # the last field: whether it saves what the gradient reads

    def _saved_bytes(self) -> int:
        raise NotImplementedError

    def _gradient(self, *arguments: Any) -> Tensor:
        """From the fields of `_Utterances`, what was saved, and the loss's gradient."""
        raise NotImplementedError

    def outputs(self) -> Loss:
        items = self.scores.shape[self.ITEM_AXIS]
        shape = (items,) if self.reduction == REDUCTIONS["none"] else ()
        loss = self.scores.new_empty(shape, dtype=compute_dtype(self.scores.dtype))
        return Loss(loss, empty_saved(loss, items, self._saved_bytes()) if self.saving else None)

    def saves(self) -> Iterable[str]:
        return *self.tensor_names, "saved"

    def backward(self, results: Loss, grads: Loss, needed: Collection[str]) -> Gradients:
        saved = self.changed(saving=True).call().saved if results.saved is None else results.saved
        return {"scores": self._gradient(*tuple(vars(self).values())[:-2], saved, grads.loss)}

    def jvp(self, results: Loss, tangents: _Utterances) -> Gradients:
        gradient: Any = self.backward(results, Loss(torch.ones_like(results.loss), None), ())["scores"]
        terms = torch.where(gradient != 0, gradient.to(results.loss.dtype) * tangents.scores, 0)
        return {"loss": terms.movedim(self.ITEM_AXIS, 0).flatten(1).sum(1) if results.loss.dim() else terms.sum()}


class _Gradient(_Utterances, Operator[Gradient]):
    no_rule = "sparring.align: the gradient of a CTC or transducer loss cannot be differentiated again"

    def outputs(self) -> Gradient:
        return Gradient(self.scores.new_empty(self.scores.shape))

    def saves(self) -> Iterable[str]:
        return ()


@operator("ctc_loss", Loss)
class CtcLoss(_Loss):
    zero_infinity: bool
    saving: bool

    ITEM_AXIS = 1

    def _saved_bytes(self) -> int:
        frames = self.scores.shape[0]
        labels = torch.sym_min(torch.sym_min(self.targets.shape[-1], frames), self.longest_target)
        return CTC.saved_bytes(self.scores, labels + 1, frames, normalisers=frames if self.holds_logits else 0)

    def _gradient(self, *arguments: Any) -> Any:
        return CtcGradient.dispatch(*arguments)


@operator("ctc_gradient", Gradient)
class CtcGradient(_Gradient):
    saved: Tensor
    grad: Tensor


@operator("rnnt_loss", Loss)
class TransducerLoss(_Loss):
    clamp: float
    saving: bool

    ITEM_AXIS = 0

    def _saved_bytes(self) -> int:
        _, frames, rows, _ = self.scores.shape
        return GRID.saved_bytes(self.scores, rows, frames + 1, normalisers=frames * rows if self.holds_logits else 0)

    def _gradient(self, *arguments: Any) -> Any:
        return TransducerGradient.dispatch(*arguments, self.clamp)


@operator("rnnt_gradient", Gradient)
class TransducerGradient(_Gradient):
    saved: Tensor
    grad: Tensor
    clamp: float


class Alignment(NamedTuple):
    labels: Items
    scores: Items


@operator("forced_align", Alignment)
class ForcedAlign(Operator[Alignment]):
    log_probs: Items
    targets: Items
    input_lengths: MaybeItems
    target_lengths: MaybeItems
    blank: int

    def outputs(self) -> Alignment:
        shape = self.log_probs.shape[:2]
        return Alignment(self.log_probs.new_empty(shape, dtype=torch.int64), self.log_probs.new_empty(shape))

    def saves(self) -> Iterable[str]:
        return "log_probs", "labels"

    def backward(self, results: Alignment, grads: Alignment, needed: Collection[str]) -> Gradients:
        labels, seeds = results.labels.unsqueeze(2), grads.scores.unsqueeze(2)
        classes = torch.arange(self.log_probs.shape[2], device=labels.device)
        return {"log_probs": torch.where(labels == classes, seeds, 0)}

    def jvp(self, results: Alignment, tangents: "ForcedAlign") -> Gradients:
        taken = tangents.log_probs.gather(2, results.labels.clamp(min=0).unsqueeze(2)).squeeze(2)
        return {"scores": torch.where(results.labels < 0, 0, taken)}


def _ctc_gradient(tensors: Any, options: Any, saved: Any, grad: Tensor, _: Any) -> tuple[Tensor]:
    return (CtcGradient.dispatch_below_autograd(*tensors, *options[:-2], *saved, grad),)


quick_ctc = quick_loss(CtcLoss, Loss, _ctc_gradient)


@hidden_from_dynamo
def ctc(*arguments: Any) -> Any:
    return CtcLoss.dispatch(*arguments, is_tracked(arguments[0]))[0]


@hidden_from_dynamo
def transducer(*arguments: Any) -> Any:
    return TransducerLoss.dispatch(*arguments, is_tracked(arguments[0]))[0]


@hidden_from_dynamo
def best_labels(*arguments: Any) -> Any:
    return ForcedAlign.dispatch(*arguments)
