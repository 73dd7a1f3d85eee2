"""Exact, fast semiring matrix products."""

from sparring import _native
from sparring._banded import Banded
from sparring._matmul import matmul
from sparring._native import cuda_is_available

__all__ = ["Banded", "cuda_is_available", "matmul"]
__version__: str = _native.describe("version")
