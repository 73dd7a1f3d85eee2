"""The size of what a walk saves, as src/core/align/lattice.h lays it out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparring._operator.checks import compute_dtype

_STRIP, _CHUNK, _LINE_BYTES = 32, 16, 128


class Pattern(NamedTuple):
    skew: int
    tail: int
    choices: int

    def empty_saved(
        self, scores: Tensor, items: Any, rows: Any, columns: Any, is_best: bool = False, normalisers: Any = None
    ) -> Tensor:
        """Only a loss has `normalisers`, if only 0. It also saves a line of lengths, and one of labels a strip."""
        dtype = compute_dtype(scores.dtype)
        strips = torch.sym_max((rows + _STRIP - 1) // _STRIP, 1)
        chunks = (columns + self.tail + self.skew * torch.sym_min(rows, _STRIP) + 2 * _CHUNK - 2) // _CHUNK
        lines = 1 + strips * chunks * (
            self.choices * _STRIP * (2 if is_best else _CHUNK * dtype.itemsize) // _LINE_BYTES
        )
        if normalisers is not None:
            lines += 1 + strips + (2 * normalisers * dtype.itemsize + _LINE_BYTES - 1) // _LINE_BYTES
        return scores.new_empty((items, lines * (_LINE_BYTES // dtype.itemsize)), dtype=dtype)


GRID, LOCAL, CTC = Pattern(1, 0, 2), Pattern(1, 1, 6), Pattern(0, 1, 2)
