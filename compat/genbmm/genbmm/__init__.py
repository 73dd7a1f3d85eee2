"""The interface of harvardnlp/genbmm, over Sparring."""

from torch import Tensor

import sparring
from genbmm._banded import BandedMatrix, banddiag

__all__ = ["BandedMatrix", "banddiag", "logbmm", "maxbmm", "prodmaxbmm", "samplebmm"]


def logbmm(a: Tensor, b: Tensor) -> Tensor:
    return sparring.matmul(a, b, "log")


def maxbmm(a: Tensor, b: Tensor) -> Tensor:
    return sparring.matmul(a, b, "max_plus")


def samplebmm(a: Tensor, b: Tensor) -> Tensor:
    return sparring.matmul(a, b, "sample")


def prodmaxbmm(a: Tensor, b: Tensor) -> Tensor:
    return sparring.matmul(a, b, "max_times")
