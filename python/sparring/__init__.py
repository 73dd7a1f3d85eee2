"""Exact, fast semiring matrix products."""

from sparring import _native
from sparring._matmul import matmul

__all__ = ["matmul"]
__version__: str = _native.describe("version")
