"""Reads the linear layers of a model, whatever their class, and builds their replacements."""

import copy
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from sparring._packed import Packed
from sparring.nn._linear import MaskedLinear, SparseLinear


def conv1d_classes() -> tuple[type, ...]:
    """transformers' `Conv1D`, a linear layer with a transposed weight. A model that has one has imported it."""
    module = sys.modules.get("transformers.pytorch_utils")
    return (module.Conv1D,) if module else ()


def linear_classes() -> tuple[Any, ...]:
    return (nn.Linear, MaskedLinear, SparseLinear, *conv1d_classes())


def shape_of(layer: Any) -> tuple[int, int]:
    """Outputs, inputs."""
    if isinstance(layer, SparseLinear):
        return layer.out_features, layer.in_features
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, conv1d_classes()) else (rows, columns)


def held_weight(layer: Any) -> Tensor:
    """The tensor that has the weight's dtype, device and `requires_grad`."""
    tensor: Tensor = layer._values if isinstance(layer, SparseLinear) else getattr(layer, "weight_orig", layer.weight)
    return tensor


def _current(layer: Any, name: str) -> Any:
    # torch.nn.utils.prune only brings the attribute up to date in a forward pass.
    if hasattr(layer, name + "_orig"):
        return getattr(layer, name + "_orig").detach() * getattr(layer, name + "_mask")
    return getattr(layer, name).detach()


def weight_of(layer: Any) -> Tensor:
    """The `[outputs, inputs]` weight that the layer computes with."""
    if isinstance(layer, SparseLinear):
        return layer.packed.to_dense()
    weight: Tensor = _current(layer, "weight")
    if isinstance(layer, MaskedLinear):
        return torch.where(layer.mask, weight, 0)
    return weight.T if isinstance(layer, conv1d_classes()) else weight


def bias_of(layer: Any) -> Any:
    if hasattr(layer, "bias_orig"):
        return nn.Parameter(_current(layer, "bias"), layer.bias_orig.requires_grad)
    return layer.bias


def has_own_hooks(layer: nn.Module) -> bool:
    hooks = (layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks)
    return any(not isinstance(hook, BasePruningMethod) for kind in hooks for hook in kind.values())


class Origin(NamedTuple):
    """What `decompress` goes back to: the first layer, without its tensors."""

    shell: Any
    requires_grad: bool


def origin_of(layer: Any) -> Origin | None:
    if hasattr(layer, "_origin") or isinstance(layer, SparseLinear):
        return getattr(layer, "_origin", None)
    shell = copy.copy(layer)
    shell.__dict__ = {name: value for name, value in vars(layer).items() if name not in ("weight", "bias")}
    shell.__dict__.update(vars(nn.Module()))
    return Origin(shell, held_weight(layer).requires_grad)


def _in_place_of(old: Any, new: Any) -> Any:
    new._origin = origin_of(old)
    return new.train(old.training)


def as_sparse(layer: Any, packed: Packed, bias: Any) -> Any:
    return _in_place_of(layer, SparseLinear(packed, bias, getattr(layer, "activation", None)))


def as_masked(layer: Any, weight: nn.Parameter, mask: Tensor, bias: Any) -> Any:
    rows, columns = weight.shape
    masked = MaskedLinear(columns, rows, False, getattr(layer, "activation", None), device="meta")
    masked.weight, masked.mask, masked.bias = weight, mask, bias
    return _in_place_of(layer, masked)


def as_original(layer: Any) -> Any:
    weight, origin = weight_of(layer), origin_of(layer)
    if origin is None:
        # Built by hand. A plain layer has no place for an activation.
        sizes = (layer.in_features, layer.out_features, False)
        plain = MaskedLinear(*sizes, layer.activation, device="meta") if layer.activation else nn.Linear(*sizes, "meta")
        origin = Origin(plain, True)
    original = copy.deepcopy(origin.shell)
    if isinstance(original, MaskedLinear):
        original.register_buffer("mask", weight != 0)
    weight = weight.T.contiguous() if isinstance(original, conv1d_classes()) else weight
    trains = layer.weight.requires_grad if isinstance(layer, MaskedLinear) else origin.requires_grad
    original.register_parameter("weight", nn.Parameter(weight, trains))
    original.register_parameter("bias", layer.bias)
    return original.train(layer.training)


def replace(model: nn.Module, name: str, layer: nn.Module) -> None:
    parent, _, own = name.rpartition(".")
    setattr(model.get_submodule(parent), own, layer)
