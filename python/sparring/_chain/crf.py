"""A conditional random field with pytorch-crf's interface."""

import math
from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn

from sparring import chain
from sparring._chain.likelihood import REDUCTIONS, CrfLikelihood, constrained, quick_likelihood
from sparring._operator.checks import (
    INTEGERS,
    check_like,
    check_shape,
    check_tensor,
    checked_integer,
    float32_under_autocast,
)
from sparring._operator.modes import hidden_from_dynamo, is_ordinary, is_plainly_trained, is_tracked
from sparring._operator.modules import draw_parameters
from sparring._structure.checks import checked_mask, checked_score
from sparring._structure.functions import promoted

_CONSTRAINTS = {"allowed": "transitions", "allowed_start": "start_transitions", "allowed_end": "end_transitions"}
_SKIPPED = -2
Constraint = Tensor | Sequence[Any] | None


def _constraint_property(name: str) -> Any:
    """Constraints are not buffers, which `to_empty` and `from_pretrained` would replace with raw memory.

    They follow the parameters to any device that holds values.
    """

    def get(crf: "CRF") -> Tensor | None:
        constraint, device = crf._constraints[name], crf.transitions.device
        if constraint is not None and constraint.device != device and device.type != "meta":
            with torch.inference_mode(False):
                constraint = crf._constraints[name] = constraint.to(device)
        return constraint

    def set(crf: "CRF", constraint: Constraint) -> None:
        crf._constraints = {
            **crf._constraints,
            name: _checked_constraint(name, constraint, getattr(crf, _CONSTRAINTS[name]).shape),
        }
        get(crf)

    return property(get, set)


def _checked_constraint(name: str, constraint: Constraint, shape: torch.Size) -> Tensor | None:
    if constraint is None:
        return None
    if isinstance(constraint, (list, tuple)):
        try:
            numbers = torch.tensor(constraint, device="cpu")
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"{name}: expected nested lists of True and False, got others ({error})") from None
        if not torch.equal(numbers, numbers.bool().to(numbers.dtype)):
            raise ValueError(f"{name}: expected nested lists of True and False, got other numbers")
        constraint = numbers.bool()
    check_tensor(name, constraint, (torch.bool,))
    assert isinstance(constraint, Tensor)
    if constraint.is_meta:
        raise ValueError(
            f"{name}: expected a tensor with values, got one on the meta device, as under from_pretrained. "
            "Pass nested lists, or make the tensor with device='cpu'"
        )
    check_shape(name, constraint, ("from tag, to tag" if len(shape) == 2 else "num_tags", shape))
    return constraint


@hidden_from_dynamo
def _likelihood(emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, *others: Any) -> Tensor:
    scores, _ = promoted(emissions, transitions, start, end)
    out: Tensor = CrfLikelihood.dispatch(*scores, *others, is_tracked(*scores))[0]
    return out


def _needs_no_conversion(
    num_tags: int, emissions: Any, transitions: Any, start: Any, end: Any, tags: Any, mask: Any
) -> bool:
    """Whether they are trained through eagerly, and C++ can take them as they are."""
    return (
        is_plainly_trained(transitions)
        and is_ordinary(emissions)
        and type(start) is type(end) is type(transitions)
        and emissions.dtype is transitions.dtype is start.dtype is end.dtype
        and is_ordinary(tags)
        and tags.dtype is torch.int64
        and len(shape := tags.shape) == 2
        and emissions.shape == (*shape, num_tags)
        and (mask is None or (is_ordinary(mask) and mask.dtype is torch.bool and mask.shape == shape))
    )


class CRF(nn.Module):
    """A linear-chain CRF. It has pytorch-crf's interface and state dict, and also takes masks with holes.

    Emissions are `[steps, batch, num_tags]`, or `[batch, steps, num_tags]` if `batch_first`. `allowed`
    `[num_tags, num_tags]`, `allowed_start` and `allowed_end` `[num_tags]` are bool tensors or nested lists, and forbid
    transitions where they are False. They stay out of the state dict, and survive `to_empty` and `from_pretrained`.
    """

    allowed, allowed_start, allowed_end = map(_constraint_property, _CONSTRAINTS)

    def __init__(
        self,
        num_tags: int,
        batch_first: bool = False,
        *,
        allowed: Constraint = None,
        allowed_start: Constraint = None,
        allowed_end: Constraint = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checked_integer("num_tags", num_tags, least=1)
        self.num_tags, self.batch_first = num_tags, batch_first
        self.start_transitions = nn.Parameter(torch.empty(num_tags, device=device, dtype=dtype))
        self.end_transitions = nn.Parameter(self.start_transitions.new_empty(num_tags))
        self.transitions = nn.Parameter(self.start_transitions.new_empty(num_tags, num_tags))
        self._constraints: dict[str, Tensor | None] = {}
        for name, constraint in zip(_CONSTRAINTS, (allowed, allowed_start, allowed_end), strict=True):
            setattr(self, name, constraint.clone() if isinstance(constraint, Tensor) else constraint)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Migrations: version 2 named them otherwise, and version 1 kept them in buffers.
        if "_rules" in state:
            self._constraints = vars(self).pop("_rules")
        elif "_constraints" not in state:
            self._constraints = {name: self._buffers.pop(name) for name in _CONSTRAINTS}
            self._non_persistent_buffers_set -= _CONSTRAINTS.keys()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._constraints = {name: getattr(self, name) for name in _CONSTRAINTS}
        return self

    def _initial_bound(self) -> float:
        return 0.1

    def reset_parameters(self) -> None:
        draw_parameters(self)

    def forward(self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "sum") -> Tensor:
        """The log likelihood of `tags`, reduced by "none", "sum", "mean" over sequences or "token_mean".

        Bool `tags` that are shaped like the emissions are partial labels: the tags that each step allows.

        Tags at masked steps may be anything. One out of range at a live step raises on a CPU, and makes its sequence's
        likelihood NaN on a GPU. Tags that the constraints forbid have the likelihood -inf, and pass no gradient.
        """
        if reduction not in REDUCTIONS:
            raise ValueError(f"reduction: expected one of {', '.join(REDUCTIONS)}, got {reduction!r}")
        given = emissions, self.transitions, self.start_transitions, self.end_transitions
        options = *self._constraints_beside(given[1]), bool(self.batch_first), REDUCTIONS[reduction]
        if _needs_no_conversion(self.num_tags, *given, tags, mask):
            return quick_likelihood(*given, tags, mask, *options, True)
        scores, mask = self._checked(emissions, given[1:], mask)
        if isinstance(tags, Tensor) and tags.dtype == torch.bool:
            check_like(
                "tags", tags, (torch.bool,), (f"{self._axes()}, num_tags", emissions.shape), "emissions", emissions
            )
        else:
            check_like("tags", tags, INTEGERS, (self._axes(), emissions.shape[:2]), "emissions", emissions)
            tags = tags.long()
        return _likelihood(*scores, tags, mask, *options)

    def marginals(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """The probability of each tag at each step, shaped like the emissions. It is 0 at a masked step."""
        return self._batch_first(chain.marginals(**self._chain(emissions, mask)))

    @overload
    def decode(self, emissions: Tensor, mask: Tensor | None = None, nbest: None = None) -> list[list[int]]: ...
    @overload
    def decode(self, emissions: Tensor, mask: Tensor | None = None, *, nbest: int) -> list[list[list[int]]]: ...

    @torch.no_grad()
    def decode(self, emissions: Tensor, mask: Tensor | None = None, nbest: int | None = None) -> list[Any]:
        """The best tags of each sequence's live steps. They are all -1 if no path is possible.

        With `nbest`, each sequence gets a list of up to that many of its possible paths, best first.
        """
        scores = self._chain(emissions, mask)
        if nbest is None:
            totals, paths = (result.unsqueeze(1) for result in chain.viterbi(**scores))
        else:
            totals, paths = chain.topk(k=checked_integer("nbest", nbest, least=1), **scores)
        if scores["mask"] is not None:
            paths = paths.masked_fill(~scores["mask"].unsqueeze(1), _SKIPPED)
        found = []
        for sequence, (own_totals, own_paths) in enumerate(zip(totals.tolist(), paths.tolist(), strict=True)):
            if math.isnan(own_totals[0]):
                raise ValueError(
                    f"emissions: expected no NaN or +inf in a live step or the CRF, got one for sequence {sequence}"
                )
            lists = [[tag for tag in path if tag != _SKIPPED] for path in own_paths]
            # A total of -inf may have overflowed, and its path is then possible.
            possible = (
                tags
                for tags, total in zip(lists, own_totals, strict=True)
                if total > -math.inf or (tags and tags[0] >= 0)
            )
            found.append(lists[0] if nbest is None else list(possible))
        return found

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}" + (", batch_first=True" if self.batch_first else "")

    def _constraints_beside(self, transitions: Tensor) -> list[Tensor | None]:
        allowed, at_start, at_end = self._constraints.values()
        if allowed is None and at_start is None and at_end is None:
            return [None, None, None]
        found = []
        for name in _CONSTRAINTS:
            own = self._constraints[name]
            found.append(
                own if own is None or own.device == transitions.device else getattr(self, name).to(transitions.device)
            )
        return found

    def _axes(self) -> str:
        return "batch, steps" if self.batch_first else "steps, batch"

    def _batch_first(self, value: Tensor) -> Tensor:
        return value if self.batch_first else value.transpose(0, 1)

    def _checked(
        self, emissions: Tensor, parameters: Sequence[Tensor], mask: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """The four scores, and a bool mask. C++ would name their axes in its own order."""
        emissions = checked_score("emissions", emissions)
        if emissions.dim() != 3 or emissions.shape[2] != self.num_tags:
            raise ValueError(
                f"emissions: expected the shape [{self._axes()}, num_tags] with {self.num_tags} tags, "
                f"got {tuple(emissions.shape)}"
            )
        if (mask := checked_mask(mask)) is not None:
            check_shape("mask", mask, (self._axes(), emissions.shape[:2]))
        return [emissions, *map(float32_under_autocast, parameters)], mask

    def _chain(self, emissions: Tensor, mask: Tensor | None) -> dict[str, Any]:
        """The keywords of a function in `sparring.chain`."""
        given = self.transitions, self.start_transitions, self.end_transitions
        (emissions, *parameters), mask = self._checked(emissions, given, mask)
        scores = [self._batch_first(emissions), *constrained(parameters, self._constraints_beside(given[0]))]
        named = dict(zip(("emissions", "transitions", "initial", "final"), scores, strict=True))
        return {**named, "mask": None if mask is None else self._batch_first(mask)}
