"""A conditional random field with pytorch-crf's interface."""

from typing import Any

import torch
from torch import Tensor, nn

from sparring import chain
from sparring._chain.paths import path_scores
from sparring._chain.scores import Chain
from sparring._checks import (
    check_float_tensor,
    check_like,
    check_shape,
    check_tensor,
    checked_integer,
    compute_dtype,
    float32_under_autocast,
)
from sparring._operator import is_captured, is_transformed

_REDUCTIONS = ("none", "sum", "mean", "token_mean")
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class CRF(nn.Module):
    """A linear-chain CRF. It has pytorch-crf's interface and state dict, and also takes masks with holes.

    Emissions are `[steps, batch, num_tags]`, or `[batch, steps, num_tags]` if `batch_first`. The bool tensors `allowed`
    `[num_tags, num_tags]`, `allowed_start` and `allowed_end` `[num_tags]` forbid transitions where they are False. They
    stay out of the state dict.
    """

    allowed: Tensor | None
    allowed_start: Tensor | None
    allowed_end: Tensor | None

    def __init__(
        self,
        num_tags: int,
        batch_first: bool = False,
        *,
        allowed: Tensor | None = None,
        allowed_start: Tensor | None = None,
        allowed_end: Tensor | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checked_integer("num_tags", num_tags, least=1)
        self.num_tags, self.batch_first = num_tags, batch_first
        self.start_transitions = nn.Parameter(torch.empty(num_tags, device=device, dtype=dtype))
        self.end_transitions = nn.Parameter(self.start_transitions.new_empty(num_tags))
        self.transitions = nn.Parameter(self.start_transitions.new_empty(num_tags, num_tags))
        rules = {"allowed": allowed, "allowed_start": allowed_start, "allowed_end": allowed_end}
        for (name, rule), scores in zip(rules.items(), self._parameter_list(), strict=True):
            if rule is not None:
                check_tensor(name, rule, (torch.bool,))
                check_shape(name, rule, scores.shape)
            self.register_buffer(name, None if rule is None else rule.to(scores.device, copy=True), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -0.1, 0.1)

    def forward(self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "sum") -> Tensor:
        """The log likelihood of `tags`, reduced by "none", "sum", "mean" over sequences or "token_mean".

        Tags at masked steps may be anything. One out of range at a live step raises on a CPU, and makes its sequence's
        likelihood NaN on a GPU. Tags that the rules forbid have the likelihood -inf, and pass no gradient.
        """
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduction: expected one of {', '.join(_REDUCTIONS)}, got {reduction!r}")
        scores = self._chain(emissions, mask)
        check_like("tags", tags, _INTEGERS, emissions.shape[:2], "emissions", emissions)
        tags = self._batch_first(tags).long()
        known = tags.clamp(0, self.num_tags - 1)
        is_bad = known != tags if scores.mask is None else (known != tags) & scores.mask
        if tags.is_cpu and not (is_captured(tags) or is_transformed()) and is_bad.any():
            sequence, step = is_bad.nonzero()[0].tolist()
            raise ValueError(
                f"tags: expected 0 to {self.num_tags - 1} at each live step, "
                f"got {int(tags[sequence, step])} in sequence {sequence}, step {step}"
            )
        # In a transform on a CPU, looking a bad tag up is what raises.
        own = path_scores(scores, tags if tags.is_cpu else known)
        likelihood = torch.where(own == -torch.inf, -torch.inf, own - self._run(chain.log_partition, scores))
        likelihood = torch.where(is_bad.any(1), torch.nan, likelihood)
        if reduction == "token_mean":
            likelihood = likelihood.sum() / (tags.numel() if scores.mask is None else scores.mask.sum())
        elif reduction != "none":
            likelihood = likelihood.sum() if reduction == "sum" else likelihood.mean()
        return likelihood.to(float32_under_autocast(self.transitions).dtype)

    @torch.no_grad()
    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """The best tags of each sequence's live steps. They are all -1 if no path is possible."""
        scores = self._chain(emissions, mask)
        paths = self._run(chain.viterbi, scores)[1]
        if scores.mask is not None:
            paths = paths.masked_fill(~scores.mask, -2)
        return [[tag for tag in path if tag != -2] for path in paths.tolist()]

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}" + (", batch_first=True" if self.batch_first else "")

    def _parameter_list(self) -> list[Tensor]:
        return [self.transitions, self.start_transitions, self.end_transitions]

    def _batch_first(self, value: Tensor) -> Tensor:
        return value if self.batch_first else value.transpose(0, 1)

    @staticmethod
    def _run(function: Any, scores: Chain) -> Any:
        return function(
            scores.emissions, scores.transitions, initial=scores.initial, final=scores.final, mask=scores.mask
        )

    def _chain(self, emissions: Tensor, mask: Tensor | None) -> Chain:
        """In float32 for half types, in which the difference of two totals would lose everything."""
        check_float_tensor("emissions", emissions)
        emissions = float32_under_autocast(emissions)
        check_like(
            "emissions", emissions, (float32_under_autocast(self.transitions).dtype,), None, "the CRF", self.transitions
        )
        if emissions.dim() != 3 or emissions.shape[2] != self.num_tags:
            leading = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(
                f"emissions: expected the shape [{leading}, {self.num_tags}], got {tuple(emissions.shape)}"
            )
        if mask is not None:
            check_like("mask", mask, (torch.bool, *_INTEGERS), emissions.shape[:2], "emissions", emissions)
            mask = self._batch_first(mask).bool()
        dtype, rules = compute_dtype(emissions.dtype), (self.allowed, self.allowed_start, self.allowed_end)
        transitions, *ends = (
            scores.to(dtype) if rule is None else torch.where(rule, scores.to(dtype), -torch.inf)
            for scores, rule in zip(self._parameter_list(), rules, strict=True)
        )
        emissions = self._batch_first(emissions).to(dtype)
        initial, final = (end.expand(emissions.shape[0], -1) for end in ends)
        return Chain(emissions, transitions.view(1, 1, *transitions.shape), initial, final, mask, None)
