"""The short way to train through a loss in an eager loop, where the general rules cost more than a small batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparring._operator.modes import hidden_from_dynamo, is_plain_backward
from sparring._operator.private import bare_apply


def quick_loss(described: Any, named: Any, gradients: Callable[..., tuple[Any, ...]]) -> Callable[..., Tensor]:
    """A function of the operator's arguments that gives its first result, for calls of which `is_eager` holds.

    The operator's tensors come first, and its other results are what it saves. `gradients(tensors, options, saved,
    grad, needed)` gives those of the first few arguments, where nothing watches the backward pass.
    """
    count = len(described.tensor_names)

    @hidden_from_dynamo
    def general_gradients(tensors: Any, options: Any, saved: Any, grad: Tensor, needed: Any) -> tuple[Any, ...]:
        names = [name for name, flag in zip(described.tensor_names, needed, strict=False) if flag]
        found = described(*tensors, *options).backward(named(None, *saved), named(grad, *[None] * len(saved)), names)
        return tuple(map(found.get, described.tensor_names))

    def forward(ctx: Any, *arguments: Any) -> Any:
        loss, *saved = described.dispatch_below_autograd(*arguments)
        ctx.save_for_backward(*arguments[:count], *saved)
        ctx.set_materialize_grads(False)
        ctx.options = arguments[count:]
        return loss

    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        kept, needed = ctx.saved_tensors, ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needed)
        rule = gradients if is_plain_backward(grad) else general_gradients
        found = rule(kept[:count], ctx.options, kept[count:], grad, needed)
        return (*found, *[None] * (len(needed) - len(found)))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return bare_apply(type(described.__name__, (torch.autograd.Function,), methods))
