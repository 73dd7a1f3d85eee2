"""The descriptions of a grid and of a local alignment."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from sparring._align import records
from sparring._operator.description import MaybeTensor
from sparring._structure.description import Items, Kernels, MaybeItems, Structure
from sparring._structure.functions import Functions


def _expanded(scores: list[MaybeTensor], shape: torch.Size) -> list[MaybeTensor]:
    return [None if own is None else own.expand(shape) for own in scores]


@dataclass(eq=False)
class Grid(Structure):
    scores: Items
    down: MaybeItems
    right: MaybeItems
    diagonal: MaybeItems
    down_score: float  # where there is no tensor
    right_score: float
    diagonal_score: float
    lengths: MaybeItems
    band: int | None
    temperature: float
    holds_costs: bool

    NAME = "grid"
    SCORES = ("scores", "down", "right", "diagonal")
    DERIVATION = ("path",)
    KERNELS = Kernels.named("grid")

    @classmethod
    def of(cls, *arguments: Any) -> Self:
        scores, *moves = arguments[:4]
        fields: tuple[Any, ...] = (scores, *_expanded(moves, scores.shape), *arguments[4:])
        return cls(*fields)

    def dense_scores(self) -> list[Any]:
        moves = zip(self.all_scores()[1:], (self.down_score, self.right_score, self.diagonal_score), strict=True)
        filled = [
            self.scores.new_full((), number) if own is None and 0 < abs(number) < torch.inf else own
            for own, number in moves
        ]
        return [self.scores, *_expanded(filled, self.scores.shape)]

    def is_piecewise_linear(self) -> bool:
        return self.temperature == 0

    def empty_messages(self) -> Tensor:
        items, rows, columns = self.scores.shape
        return records.GRID.empty_saved(self.scores, items, rows, columns, self.temperature == 0)

    def empty_derivations(self, *count: int) -> tuple[Tensor, ...]:
        items, rows, columns = self.scores.shape
        return (self.scores.new_empty((items, *count, rows, columns), dtype=torch.bool),)


@dataclass(eq=False)
class Local(Structure):
    similarity: Items
    gap_open: MaybeItems  # [B]
    gap_extend: MaybeItems
    open_score: float  # where there is no tensor
    extend_score: float
    lengths: MaybeItems
    temperature: float

    NAME = "local"
    SCORES = ("similarity", "gap_open", "gap_extend")
    DERIVATION = ()
    KERNELS = Kernels.named("local")

    @classmethod
    def of(cls, *arguments: Any) -> Self:
        similarity, *gaps = arguments[:3]
        fields: tuple[Any, ...] = (similarity, *_expanded(gaps, similarity.shape[:1]), *arguments[3:])
        return cls(*fields)

    def is_piecewise_linear(self) -> bool:
        return self.temperature == 0

    def empty_messages(self) -> Tensor:
        items, rows, columns = self.similarity.shape
        return records.LOCAL.empty_saved(self.similarity, items, rows, columns, self.temperature == 0)


GRID, LOCAL = Functions(Grid), Functions(Local)
