"""Gives a failure to allocate the type that PyTorch's own have."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

# How src/torch/tensors.cpp and PyTorch's CPU allocator say it.
_PHRASES = ("sparring: out of memory.", "DefaultCPUAllocator: can't allocate memory")


def raise_typed(error: RuntimeError) -> NoReturn:
    """Raises `torch.OutOfMemoryError` if that is what the error means, and otherwise the error itself."""
    message = str(error)
    for phrase in _PHRASES:
        if phrase in message and not isinstance(error, torch.OutOfMemoryError):
            raise torch.OutOfMemoryError(message[message.index(phrase) :].partition("\n")[0]) from None
    raise error


def call_typed(operator: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return operator(*arguments)
    except RuntimeError as error:
        raise_typed(error)
