"""What the linear and gated layers have in common."""

from typing import Any

from torch import nn


def start_as_linear(layer: nn.Module, inputs: int) -> None:
    """Draws the layer's own parameters as `torch.nn.Linear` does for this many inputs."""
    bound = inputs**-0.5 if inputs else 0
    for parameter in layer.parameters(recurse=False):
        nn.init.uniform_(parameter, -bound, bound)


def describe(layer: Any, *sizes: str) -> str:
    """For `extra_repr`: the attributes that `sizes` names, the bias and the activation."""
    fields = [*(f"{name}={getattr(layer, name)}" for name in sizes), f"bias={layer.bias is not None}"]
    return ", ".join(fields) + (f", activation={layer.activation!r}" if layer.activation else "")
