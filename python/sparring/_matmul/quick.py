"""The short way from Python to the kernel, for a small product in an eager loop, where Python is most of the cost.

It makes one operator call forward and one backward, and leaves the checks to C++.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from sparring._matmul.operators import Matmul, Product
from sparring._operator.checks import allows_tf32
from sparring._operator.errors import call_typed
from sparring._operator.modes import hidden_from_dynamo, is_eager, is_ordinary, is_plain_backward
from sparring._operator.private import bare_apply, is_any_autocast_enabled
from sparring._operator.registration import quick_operator
from sparring._operator.semirings import LOG, REAL, SAMPLE, SEMIRINGS

# Each argument takes time to pass, so the small ones share `options`: the semiring in 4 bits, and then flags.
_product = quick_operator("quick_matmul(Tensor a, Tensor b, int options) -> Tensor")
_saving_product = quick_operator("quick_saving_matmul(Tensor a, Tensor b, int semiring) -> (Tensor, Tensor)")
_gradients = quick_operator(
    "quick_matmul_gradients(Tensor a, Tensor b, Tensor saved, Tensor grad, int options) -> (Tensor, Tensor)"
)
# In elements. Beyond these, folding a broadcast batch pays, and so does saving for second derivatives.
_LARGEST_BROADCAST = 2**16
_LARGEST_RECORDED = 2**21


def quick_product(a: Any, b: Any, name: Any) -> Tensor | None:
    """None if the call needs the general way."""
    if not (is_eager() and is_ordinary(a) and is_ordinary(b) and isinstance(name, str) and name in SEMIRINGS):
        return None
    left, right, semiring = a.dim(), b.dim(), SEMIRINGS[name]
    if left == 0 or right == 0 or (is_any_autocast_enabled() and 2 in (a.dtype.itemsize, b.dtype.itemsize)):
        return None
    if (a.requires_grad or b.requires_grad) and is_grad_enabled():
        return None if semiring in (REAL, SAMPLE) else _recorded(a, b, semiring)
    if left > 3 or right > 3 or a.numel() > _LARGEST_BROADCAST or b.numel() > _LARGEST_BROADCAST:
        return None
    out: Tensor = call_typed(_product, a, b, semiring | (semiring == REAL and allows_tf32(a)) << 4)
    return out


def _recorded(a: Tensor, b: Tensor, semiring: int) -> Any:
    if a.numel() > _LARGEST_RECORDED or b.numel() > _LARGEST_RECORDED:
        return None
    left, right = a.dim(), b.dim()
    if left == right and (left == 2 or (left == 3 and len(a) == len(b))):
        return _apply(a, b, semiring)
    if right == 2 and a.numel() > 0:
        return _apply(a.reshape(-1, a.shape[-1]), b, semiring).view(*a.shape[:-1], b.shape[1])
    return None


class QuickMatmul(torch.autograd.Function):
    """For two matrices, or two batches of one size."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, semiring: int) -> Any:
        out, saved = call_typed(_saving_product, a, b, semiring)
        ctx.save_for_backward(a, b, saved)
        ctx.set_materialize_grads(False)
        ctx.semiring = semiring
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is None:
            return None, None, None
        a, b, saved = ctx.saved_tensors
        want_a, want_b, _ = ctx.needs_input_grad
        semiring = ctx.semiring
        if not is_plain_backward(grad):
            return *_general_gradients(a, b, semiring, grad, want_a, want_b), None
        is_deterministic = semiring != LOG and torch.are_deterministic_algorithms_enabled()
        options = semiring | want_a << 4 | want_b << 5 | is_deterministic << 6
        to_a, to_b = call_typed(_gradients, a, b, saved, grad, options)
        return to_a if want_a else None, to_b if want_b else None, None


_apply = bare_apply(QuickMatmul)


@hidden_from_dynamo
def _general_gradients(a: Tensor, b: Tensor, semiring: int, grad: Tensor, want_a: bool, want_b: bool) -> Any:
    """For gradients that are themselves differentiated or transformed. The product runs again for those."""
    left, right, seed = (tensor if a.dim() == 3 else tensor[None] for tensor in (a, b, grad))
    needed = [name for name, wanted in (("a", want_a), ("b", want_b)) if wanted]
    found = Matmul(left, right, semiring, False).backward(Product(seed), Product(seed), needed)
    return tuple(own if own is None or a.dim() == 3 else own[0] for own in map(found.get, ("a", "b")))
