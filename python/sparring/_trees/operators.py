"""The descriptions of binary trees and of dependency trees, and the checks of their arguments."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparring._operator.checks import check_float_tensor, float32_under_autocast
from sparring._structure.checks import Lengths, checked_lengths
from sparring._structure.description import Items, Kernels, MaybeItems, Structure, offsets_of
from sparring._structure.functions import Functions


def checked_sentences(scores: Tensor, lengths: Lengths | None) -> tuple[Any, ...]:
    check_float_tensor("scores", scores)
    if scores.dim() != 3 or scores.shape[1] != scores.shape[2]:
        raise ValueError(f"scores: expected the shape [sentences, words, words], got {tuple(scores.shape)}")
    if lengths is not None:
        lengths, _ = checked_lengths(lengths, ("sentences", scores.shape[:1]), scores.shape[1:2], "scores", scores)
    return float32_under_autocast(scores), lengths


def checked_arcs(scores: Tensor, lengths: Lengths | None, single_root: bool) -> tuple[Any, ...]:
    if not isinstance(single_root, bool):
        raise TypeError(f"single_root: expected True or False, got {type(single_root).__name__}")
    return *checked_sentences(scores, lengths), single_root


def _empty_chart(scores: Tensor, positions: int, entries: int) -> Tensor:
    """As `chart_size` in src/core/trees/trees.cpp."""
    return scores.new_empty(scores.shape[0], positions * (positions + 1) * entries + 16)


@dataclass(eq=False)
class Spans(Structure):
    scores: Items
    lengths: MaybeItems

    NAME = "spans"
    SCORES = ("scores",)
    DERIVATION = ("tree",)
    KERNELS = Kernels.named("spans")

    def first_without_offsets(self) -> Tensor:
        words = torch.arange(self.scores.shape[1], device=self.scores.device)
        return self.scores.masked_fill(words == words.unsqueeze(1), 0)

    def empty_messages(self) -> Tensor:
        return _empty_chart(self.scores, self.scores.shape[1], entries=2)

    def empty_derivations(self, *count: int) -> tuple[Tensor, ...]:
        sentences, words, _ = self.scores.shape
        return (self.scores.new_empty((sentences, *count, words, words), dtype=torch.bool),)


@dataclass(eq=False)
class Arcs(Structure):
    scores: Items
    lengths: MaybeItems
    single_root: bool

    NAME = "arcs"
    SCORES = ("scores",)
    DERIVATION = ("heads",)
    KERNELS = Kernels.named("arcs")

    def first_without_offsets(self) -> Tensor:
        live = self.scores
        if self.lengths is not None:
            heads = torch.arange(live.shape[1], device=live.device).unsqueeze(1)
            live = live.masked_fill(heads >= self.lengths[:, None, None], -torch.inf)
        return self.scores - offsets_of(live, 1)

    def empty_messages(self) -> Tensor:
        return _empty_chart(self.scores, self.scores.shape[1] + 1, entries=7)

    def empty_derivations(self, *count: int) -> tuple[Tensor, ...]:
        sentences, words, _ = self.scores.shape
        return (self.scores.new_empty((sentences, *count, words), dtype=torch.int64),)


SPANS, ARCS = Functions(Spans), Functions(Arcs)
