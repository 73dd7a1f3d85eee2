"""`prune`, `compress` and `decompress`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sparring._models import layers
from sparring._models.obstacles import WHOLE_MODEL, find_obstacles
from sparring._models.progress import track
from sparring._packed import Bitmap, Sparse24, mask_2_4
from sparring.nn._linear import MaskedLinear, SparseLinear

Include = Callable[[str, nn.Module], bool]
_FEWEST_ZEROS = 0.4


@dataclass(repr=False)
class Report:
    """What a call did to each linear layer, or why it did nothing, by the layer's name."""

    action: str
    changed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"{self.action} {len(self.changed)} of {len(self.changed) + len(self.skipped)} linear layers"]
        width = max(map(len, [*self.changed, *self.skipped]), default=0)
        lines += [f"  {name:{width}}  {text}" for name, text in self.changed.items()]
        lines += [f"  {name:{width}}  skipped: {text}" for name, text in self.skipped.items()]
        return "\n".join(lines)


def _convert(
    model: nn.Module, include: Include | None, action: str, convert: Callable[[Any], tuple[nn.Module | None, str]]
) -> Report:
    """Layers are swapped one by one, so that memory is freed on the way. The model works after each."""
    if include is not None and not callable(include):
        raise TypeError(f"include: expected a function of a layer's name and the layer, got {type(include).__name__}")
    report, chosen = Report(action), []
    for name, obstacle in find_obstacles(model).items():
        layer = model.get_submodule(name)
        if include is not None and not include(name, layer):
            obstacle = "not included"
        elif isinstance(layer, SparseLinear):
            obstacle = "it is compressed already"
        elif obstacle is None and layers.held_weight(layer).is_meta:
            obstacle = "its weight is on the meta device, and has no values"
        if obstacle is None:
            chosen.append(name)
        else:
            report.skipped[name] = obstacle
    for name in track(chosen, action.removesuffix("ed") + "ing"):
        replacement, text = convert(model.get_submodule(name))
        if replacement is None:
            report.skipped[name] = text
        else:
            layers.replace(model, name, replacement)
            report.changed[name] = text
    return report


def _largest(sizes: Tensor, share_of_zeros: float) -> Tensor:
    """A mask that drops exactly this share. On a tie, the lowest indices stay."""
    dropped = round(share_of_zeros * sizes.numel())
    if dropped == 0:
        return torch.ones_like(sizes, dtype=torch.bool)
    flat = sizes.nan_to_num(torch.inf, torch.inf).flatten()
    threshold = flat.topk(dropped, largest=False, sorted=False).values.max()
    mask = flat > threshold
    mask[(flat == threshold).nonzero()[: flat.numel() - dropped - int(mask.count_nonzero()), 0]] = True
    return mask.view(sizes.shape)


def _share_of_zeros(kept: Tensor) -> float:
    return (kept.numel() - int(kept.count_nonzero())) / max(kept.numel(), 1)


def prune(model: nn.Module, pattern: str | float, *, include: Include | None = None) -> Report:
    """Swaps each linear layer for a `MaskedLinear` that keeps its largest weights, and zeroes the others.

    `pattern` is "2:4", or each layer's share of zeros, such as 0.7. `include(name, layer)` chooses layers. Tied
    weights, and layers whose `.weight` the model reads directly, are left alone, as the report says.
    """
    is_share = isinstance(pattern, Real) and not isinstance(pattern, bool) and 0 <= float(pattern) <= 1
    if not (is_share or (isinstance(pattern, str) and pattern == "2:4")):
        raise ValueError(f"pattern: expected '2:4' or a share of zeros from 0 to 1, got {pattern!r}")

    def convert(layer: Any) -> tuple[nn.Module, str]:
        weight = layers.weight_of(layer).contiguous()
        mask = _largest(weight.abs(), float(pattern)) if is_share else mask_2_4(weight.abs())
        if isinstance(layer, MaskedLinear):
            mask &= layer.mask
        # The same parameter where its layout allows, so that an optimizer keeps it.
        parameter: Any = layers.held_weight(layer)
        if isinstance(layer, layers.conv1d_classes()) or not isinstance(parameter, nn.Parameter):
            parameter = nn.Parameter(torch.empty_like(weight), parameter.requires_grad)
        elif parameter.data_ptr() % 16:
            parameter.data = torch.empty_like(weight)  # as mapped from some files; it would be copied at every call
        with torch.no_grad():
            parameter.copy_(weight).masked_fill_(~mask, 0)
        text = f"{_share_of_zeros(mask):.0%} zeros" if is_share else "2:4"
        if not isinstance(layer, MaskedLinear):
            return layers.as_masked(layer, parameter, mask, layers.bias_of(layer)), text
        layer.mask.copy_(mask)
        return layer, text

    return _convert(model, include, "Pruned", convert)


def _is_2_4(kept: Tensor) -> bool:
    groups = pad(kept, (0, -kept.shape[1] % 4)).reshape(-1, 4)
    return not (groups.sum(1, dtype=torch.uint8) > 2).any()


def compress(model: nn.Module, *, include: Include | None = None) -> Report:
    """Swaps each linear layer that is 2:4, or has at least 40% zeros, for a `SparseLinear` with the same outputs.

    A layer may be plain, a `MaskedLinear`, or pruned by `torch.nn.utils.prune`. The rest is as in `prune`.
    """

    def convert(layer: Any) -> tuple[nn.Module | None, str]:
        weight = layers.weight_of(layer).contiguous()
        kept = weight != 0
        is_2_4, zeros = _is_2_4(kept), _share_of_zeros(kept)
        # Half an entry of slack: pruning to a share rounds to a whole number of entries.
        if not is_2_4 and zeros + 0.5 / kept.numel() < _FEWEST_ZEROS:
            return None, f"it is not 2:4, and has only {zeros:.1%} zeros"
        packed = (Sparse24 if is_2_4 else Bitmap).from_dense(weight, kept)
        text = f"{'2:4' if is_2_4 else f'bitmap, {zeros:.0%} zeros'}, {weight.nbytes:,} -> {packed.nbytes:,} bytes"
        return layers.as_sparse(layer, packed, layers.bias_of(layer)), text

    return _convert(model, include, "Compressed", convert)


def decompress(model: nn.Module) -> Report:
    """Undoes `prune`, `compress` and `load_compressed`: layers go back to their classes, and keep their zeros."""
    report = Report("Decompressed")
    names = [
        name for name in find_obstacles(model) if isinstance(model.get_submodule(name), (MaskedLinear, SparseLinear))
    ]
    places = [(name, id(module)) for name, module in model.named_modules(remove_duplicate=False)]
    for name in track(names, "Decompressing"):
        layer: Any = model.get_submodule(name)
        if not name:
            report.skipped[name] = WHOLE_MODEL
        elif isinstance(layer, MaskedLinear) and not hasattr(layer, "_origin"):
            report.skipped[name] = "it was built as a MaskedLinear"
        elif not layers.held_weight(layer).is_floating_point():
            report.skipped[name] = "its weight is int8"
        else:
            original = layers.as_original(layer)
            for place in [place for place, identity in places if identity == id(layer)]:
                layers.replace(model, place, original)
            report.changed[name] = type(original).__name__
    return report
