"""Prunes a model's layers in order, each on the inputs that the pruned layers before it give."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparring._models import layers
from sparring._models.correcting import corrected, inverse_factor
from sparring._models.progress import track
from sparring._models.watching import Watcher


def checked_batches(calibration: Iterable[Any]) -> list[Any]:
    if isinstance(calibration, (str, Mapping)) or not isinstance(calibration, Iterable):
        raise TypeError(f"calibration: expected an iterable of batches, got {type(calibration).__name__}")
    batches = list(calibration)
    if not batches:
        raise ValueError("calibration: expected at least one batch, got none")
    for batch in batches:
        if not isinstance(batch, (Tensor, tuple, list, Mapping)):
            raise TypeError(f"calibration: expected a tensor, a tuple or a dict as a batch, got {type(batch).__name__}")
    return batches


@torch.no_grad()
def calibrate(
    model: nn.Module, batches: Sequence[Any], names: Sequence[str], share: float | None, chosen: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Corrects the weights of the layers that the batches reach, and gives their masks. A `chosen` mask is kept.

    If it fails, it puts the weights back.
    """
    modes = {module: module.training for module in model.modules()}
    originals: dict[Tensor, Tensor] = {}
    masks: dict[str, Tensor] = {}
    try:
        model.eval()
        watcher = Watcher(model, batches, names)
        stages = {stage.names[0]: stage for stage in watcher.find_stages()}
        for first in track(list(stages), "Calibrating"):
            if (products := watcher.products(stages[first])) is None:
                continue
            with torch.autocast(products.device.type, enabled=False):
                factor = inverse_factor(products)
                for name in stages[first].names:
                    layer = model.get_submodule(name)
                    held = layers.held_weight(layer)
                    originals[held] = held.to("cpu", copy=True)
                    masks[name] = _correct(name, layer, factor, share, chosen.get(name))
            del products, factor
    except BaseException:
        for held, values in originals.items():
            held.copy_(values)
        raise
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    return masks


def _correct(name: str, layer: Any, factor: Tensor, share: float | None, chosen: Tensor | None) -> Tensor:
    weight = layers.weight_of(layer)
    allowed = layers.earlier_mask(layer) if chosen is None else chosen
    allowed = torch.ones_like(weight, dtype=torch.bool) if allowed is None else allowed
    new, mask = corrected(weight, factor.to(weight.device), allowed, share if chosen is None else 0.0)
    if not (new := new.to(weight.dtype)).isfinite().all():
        raise ValueError(f"model: expected weights that stay finite in {weight.dtype}, got others in {name}")
    layers.by_outputs(layer, layers.held_weight(layer)).copy_(new)
    return mask
