"""Prunes one weight so that it keeps its outputs on given inputs (SparseGPT: Frantar and Alistarh, 2023).

The inputs are taken in order. What each one's dropped weights contributed is moved, by least squares, to later inputs.
"""

import torch
from torch import Tensor

from sparring._linear.packed import mask_2_4

# A share of zeros is chosen among this many inputs at a time, and their corrections are applied as one product.
_BLOCK = 128
# Of the mean squared input. It makes up for dead inputs and few samples. The later ones are for rounding's sake.
_DAMPINGS = (0.01, 0.1, 1.0)


def inverse_factor(products: Tensor) -> Tensor:
    """The upper triangle U for which UᵀU is the inverse of the inputs' damped products XᵀX, up to a scale."""
    flipped = products.flip(0, 1)
    if (mean := flipped.diagonal().mean()) > 0:
        flipped /= mean
    for damping in _DAMPINGS:
        flipped.diagonal().add_(damping)
        lower, has_failed = torch.linalg.cholesky_ex(flipped)
        if not has_failed:
            identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
            return torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1)  # type: ignore[no-any-return]
    raise ValueError("calibration: expected inputs whose products can be factored, got ones that rounding has spoilt")


def corrected(weight: Tensor, factor: Tensor, allowed: Tensor, share: float | None) -> tuple[Tensor, Tensor]:
    """The new weight and its mask, [outputs, inputs]. It keeps only what is `allowed`. A `share` of None means 2:4."""
    by_inputs = weight.T.to(factor.dtype, copy=True, memory_format=torch.contiguous_format)
    dropped, sizes = (~allowed).T.contiguous(), factor.diagonal()[:, None]
    inputs, outputs = by_inputs.shape

    def losses(own: slice) -> Tensor:
        return (by_inputs[own] / sizes[own]).abs_().masked_fill_(dropped[own], -1)

    for start in range(0, inputs, _BLOCK):
        end = min(start + _BLOCK, inputs)
        block = slice(start, end)
        if share is not None:
            count = round(share * end * outputs) - round(share * start * outputs)
            dropped[block].view(-1)[losses(block).flatten().topk(count, largest=False, sorted=False).indices] = True
        slopes, removed = factor[block] / sizes[block], torch.empty_like(by_inputs[block])
        for own, (lost, slope) in enumerate(zip(removed, slopes, strict=True), start):
            if share is None and own % 4 == 0:
                dropped[own : own + 4] |= ~mask_2_4(losses(slice(own, own + 4)).T).T
            torch.mul(by_inputs[own], dropped[own], out=lost)
            by_inputs[own:end].addr_(slope[own:end], lost, alpha=-1)
        by_inputs[end:].addmm_(slopes[:, end:].T, removed, alpha=-1)
    return by_inputs.masked_fill_(dropped, 0).T, (~dropped).T.contiguous()
