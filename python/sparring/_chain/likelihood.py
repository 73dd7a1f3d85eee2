"""The operators of a CRF's likelihood: one forward, and one backward."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparring._chain.operators import OPERATORS, Chain, chain_saved_bytes
from sparring._operator.description import Gradients, MaybeTensor, Operator, bits_of
from sparring._operator.modes import is_tracked
from sparring._operator.native import number_of
from sparring._operator.quick_losses import quick_loss
from sparring._operator.registration import operator
from sparring._structure.description import empty_gradients, empty_saved

REDUCTIONS = {name: number_of("Reduction", name) for name in ("none", "sum", "mean", "token_mean")}
_SCORES = ("emissions", "transitions", "start", "end")


def constrained(scores: Iterable[Tensor], constraints: Iterable[MaybeTensor]) -> list[Tensor]:
    """With -inf where they are forbidden."""
    return [
        own if allowed is None else own.masked_fill(~allowed, -torch.inf)
        for own, allowed in zip(scores, constraints, strict=True)
    ]


class Likelihood(NamedTuple):
    out: Tensor
    saved: MaybeTensor
    weights: MaybeTensor  # the derivative of `out` for each sequence's likelihood


class ScoreGradients(NamedTuple):
    to_emissions: MaybeTensor
    to_transitions: MaybeTensor
    to_start: MaybeTensor
    to_end: MaybeTensor


@dataclass(eq=False)
class _Tagged:
    emissions: Tensor
    transitions: Tensor
    start: Tensor
    end: Tensor
    tags: Tensor  # int64, or bool and shaped like the emissions
    mask: MaybeTensor
    allowed: MaybeTensor
    allowed_start: MaybeTensor
    allowed_end: MaybeTensor
    batch_first: bool

    def scores(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.emissions, self.transitions, self.start, self.end


@operator("crf_likelihood", Likelihood)
class CrfLikelihood(_Tagged, Operator[Likelihood]):
    reduction: int
    saving: bool  # whether it saves what the gradients read

    def outputs(self) -> Likelihood:
        emissions = self._turned(self.emissions)
        sequences = emissions.shape[0]
        out = emissions.new_empty((sequences,) if self.reduction == REDUCTIONS["none"] else ())
        if not self.saving:
            return Likelihood(out, None, None)
        saved = empty_saved(out, (self.tags.dim() - 1) * sequences, chain_saved_bytes(emissions))
        return Likelihood(out, saved, out.new_empty(sequences))

    def constant_results(self) -> Iterable[str]:
        return ("weights",)

    def saves(self) -> Iterable[str]:
        return *self.tensor_names, "saved", "weights"

    def backward(self, results: Likelihood, grads: Likelihood, needed: Collection[str]) -> Gradients:
        forward: Any = self._with_saved(results)
        if is_tracked(*self.scores(), grads.out):
            return self._differentiable_gradients(forward.weights * grads.out)
        tagged = tuple(vars(self).values())[:-2]
        found = CrfGradients.dispatch(*tagged, forward.saved, forward.weights, grads.out, bits_of(_SCORES, needed))
        return dict(zip(_SCORES, found, strict=True))

    def jvp(self, results: Likelihood, tangents: _Tagged) -> Gradients:
        pairs = zip(tangents.scores(), self.scores(), strict=True)
        along = self._chain(*(torch.zeros_like(score) if change is None else change for change, score in pairs))

        def slope(chain: Chain) -> Any:
            return OPERATORS.hessian_product(*chain.fields(), None, 0, *along.all_scores()).call().slope

        every, gold = self._chains()
        own = OPERATORS.scores(*along.fields(), self._paths()).call().out[:, 0] if gold is None else slope(gold)
        weights: Any = self._with_saved(results).weights
        changes = torch.where(weights == 0, 0, weights * (own - slope(every)))
        return {"out": changes if self.reduction == REDUCTIONS["none"] else changes.sum()}

    def _differentiable_gradients(self, weights: Tensor) -> Gradients:
        """From the chain's operators, which have derivatives of their own."""
        wanted = bits_of(_SCORES, _SCORES)

        def expected(chain: Chain) -> Any:
            return OPERATORS.marginals(*chain.fields(), None, weights, wanted).call()

        every, gold = self._chains()
        if gold is None:
            own = OPERATORS.counts(*every.detached(), self._paths(), weights.unsqueeze(1), wanted).call()
        else:
            own = expected(gold)
        emissions, transitions, start, end = map(torch.sub, own, expected(every))
        return dict(zip(_SCORES, (self._turned(emissions), transitions[0, 0], start.sum(0), end.sum(0)), strict=True))

    def _with_saved(self, results: Likelihood) -> Likelihood:
        return self.changed(saving=True).call() if results.saved is None else results

    def _turned(self, value: Tensor) -> Tensor:
        """Between the caller's order of axes and the chain's."""
        return value if self.batch_first else value.transpose(0, 1)

    def _paths(self) -> Tensor:
        return self._turned(self.tags).unsqueeze(1)

    def _chain(self, emissions: Tensor, *others: Tensor) -> Chain:
        mask = None if self.mask is None else self._turned(self.mask)
        return Chain.of(self._turned(emissions), *others, mask, *[None] * 5, False)

    def _chains(self) -> tuple[Chain, Chain | None]:
        """Of all paths, and of those that partial labels allow."""
        others = constrained(self.scores()[1:], (self.allowed, self.allowed_start, self.allowed_end))
        gold = self._chain(*constrained([self.emissions], [self.tags]), *others) if self.tags.dim() == 3 else None
        return self._chain(self.emissions, *others), gold


@operator("crf_gradients", ScoreGradients)
class CrfGradients(_Tagged, Operator[ScoreGradients]):
    saved: Tensor
    weights: Tensor
    grad: Tensor
    wanted: int

    def outputs(self) -> ScoreGradients:
        return ScoreGradients(*empty_gradients(self.scores(), self.wanted))


def _score_gradients(tensors: Any, options: Any, saved: Any, grad: Tensor, needed: Any) -> tuple[Any, ...]:
    wanted = needed[0] | needed[1] << 1 | needed[2] << 2 | needed[3] << 3
    found: tuple[Any, ...] = CrfGradients.dispatch_below_autograd(*tensors, options[0], *saved, grad, wanted)
    return found if wanted == 0b1111 else tuple(own if flag else None for own, flag in zip(found, needed, strict=False))


quick_likelihood = quick_loss(CrfLikelihood, Likelihood, _score_gradients)
