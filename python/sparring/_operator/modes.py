"""What PyTorch is doing around a call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from wrapt import register_post_import_hook

from sparring._operator.private import (
    count_dispatch_modes,
    is_any_autocast_enabled,
    is_in_forward_mode,
    is_tracing,
    is_transformed,
)

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_captured(tensor: Tensor) -> bool:
    """Whether a compiler may be recording. Up to PyTorch 2.11, only the tensor's type shows it in a back end."""
    return type(tensor) not in PLAIN_TYPES or is_compiling()


def is_tracked(*arguments: object) -> bool:
    """Whether a derivative of a result of these arguments could be asked for."""
    if is_transformed() or is_in_forward_mode():
        return True
    if is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def is_eager() -> bool:
    """Whether nothing but ordinary autograd watches a call on plain tensors."""
    return not (is_compiling() or is_transformed() or is_in_forward_mode() or count_dispatch_modes() or is_tracing())


def is_ordinary(value: Any) -> bool:
    """Whether it is a dense tensor with values, and of no subclass that changes calls."""
    return type(value) in PLAIN_TYPES and value.layout is torch.strided and not value.is_meta and not value.is_nested


def is_plain(*required: Any, optional: tuple[Any, ...] = ()) -> bool:
    """Whether these tensors may go straight to C++, which checks them: no rule and no cast applies."""
    if not is_eager():
        return False
    records = is_grad_enabled()
    for argument in (*required, *[own for own in optional if own is not None]):
        if not is_ordinary(argument) or (records and argument.requires_grad):
            return False
    return not is_any_autocast_enabled()


def is_plainly_trained(scores: Any) -> bool:
    """Whether ordinary autograd, and nothing else, records a call on these scores, which need no cast."""
    if not (is_eager() and is_grad_enabled() and is_ordinary(scores) and scores.requires_grad):
        return False
    return scores.dtype in (torch.float32, torch.float64)


def is_plain_backward(grad: Tensor) -> bool:
    """Whether nothing differentiates, transforms or records the backward pass that brings this gradient."""
    return not is_grad_enabled() and is_eager() and type(grad) in PLAIN_TYPES


def hidden_from_dynamo(function: _Function) -> _Function:
    """For a function that asks whether derivatives are wanted, which is only known once the transforms have run."""
    # Importing Dynamo takes seconds, so it is told once something else has imported it.
    register_post_import_hook(lambda dynamo: dynamo.allow_in_graph(function), "torch._dynamo")
    return function
