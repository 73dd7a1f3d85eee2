"""The operators that pack and unpack weights. src/core/linear/formats.h has the layouts."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from sparring._operator.description import Axes, MaybeTensor, Operator, Size
from sparring._operator.native import number_of, ops
from sparring._operator.registration import operator

SPARSE24, BITMAP, MASKED = (number_of("Format", name) for name in ("sparse24", "bitmap", "masked"))
SPARE_VALUES = 16  # after a bitmap's last value


def stored_pairs_shape(rows: int, columns: int) -> tuple[int, int]:
    return rows, -(-columns // 4) * 2


def stored_bitmask_shape(rows: int, columns: int) -> tuple[int, int]:
    return rows, -(-columns // 8)


def packed_lengths(format: int, rows: int, columns: int, kept: int) -> tuple[int, int]:
    """Of the values and of the pattern."""
    values = rows * -(-columns // 32) * 16 if format == SPARSE24 else kept + SPARE_VALUES
    return values, ops.pattern_bytes(format, rows, columns)


class Parts(NamedTuple):
    values: Tensor
    pattern: Tensor

    @classmethod
    def empty(cls, like: Tensor, format: int, rows: int, columns: int, kept: int) -> "Parts":
        values, pattern = packed_lengths(format, int(rows), int(columns), kept)
        return cls(like.new_empty(values), like.new_empty(pattern, dtype=torch.uint8))


@operator("pack_dense", Parts)
class PackDense(Operator[Parts]):
    weight: Tensor
    mask: MaybeTensor
    format: int

    def outputs(self) -> Parts:
        is_counted = self.format == BITMAP and not self.weight.is_meta
        kept = torch.library.get_ctx().new_dynamic_size() if is_counted else self.weight.numel()
        return Parts.empty(self.weight, self.format, self.weight.shape[0], self.weight.shape[1], kept)  # type: ignore[arg-type]


@operator("pack_stored", Parts)
class PackStored(Operator[Parts]):
    compressed: Tensor
    bitmask: Tensor
    row_offsets: MaybeTensor
    format: int
    columns: int

    def outputs(self) -> Parts:
        return Parts.empty(self.compressed, self.format, self.bitmask.shape[0], self.columns, self.compressed.numel())


class Stored(NamedTuple):
    compressed: Tensor
    bitmask: Tensor
    row_offsets: Tensor  # 2:4 has none


@operator("store", Stored)
class Store(Operator[Stored]):
    values: Tensor
    pattern: Tensor
    format: int
    rows: int
    columns: int

    def outputs(self) -> Stored:
        is_2_4, shape = self.format == SPARSE24, (self.rows, self.columns)
        return Stored(
            self.values.new_empty(stored_pairs_shape(*shape) if is_2_4 else self.values.shape[0] - SPARE_VALUES),
            self.values.new_empty(stored_bitmask_shape(*shape), dtype=torch.uint8),
            self.values.new_empty(0 if is_2_4 else self.rows, dtype=torch.int64),
        )


class Dense(NamedTuple):
    weight: Tensor


@operator("expand", Dense)
class Expand(Operator[Dense]):
    values: Tensor
    pattern: Tensor
    format: int
    rows: Size
    columns: Size

    def outputs(self) -> Dense:
        return Dense(self.values.new_empty((self.rows, self.columns)))


class Mask(NamedTuple):
    mask: Annotated[Tensor, Axes("rows")]


@operator("mask_2_4", Mask)
class ChooseTwoOfFour(Operator[Mask]):
    scores: Annotated[Tensor, Axes("rows")]

    def outputs(self) -> Mask:
        return Mask(self.scores.new_empty(self.scores.shape, dtype=torch.bool))
