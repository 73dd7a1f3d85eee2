"""Stops `Trainer` from resuming into other kinds of layer: it would only warn about the keys that it drops."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparring._integrations import wrap_once
from sparring._integrations.saved_layers import saved_modules
from sparring._linear.modules import SparseLinear
from sparring._models.layers import linear_classes


def install(trainer: Any) -> None:
    wrap_once(trainer.Trainer, "_load_from_checkpoint", _load_from_checkpoint)


def _load_from_checkpoint(
    original: Callable[..., Any], trainer: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any
) -> Any:
    saved = saved_modules(Path(resume_from_checkpoint).glob("model*.safetensors"))
    for name, layer in trainer.model.named_modules():
        if not isinstance(layer, linear_classes()) or name not in saved:
            continue
        stored = "compressed" if "compressed" in saved[name] else "masked" if "mask" in saved[name] else "dense"
        held = "compressed" if isinstance(layer, SparseLinear) else "masked" if hasattr(layer, "mask") else "dense"
        if stored != held:
            raise ValueError(
                f"resume_from_checkpoint: expected the model's kinds of layer, got {name} {stored} in the checkpoint "
                f"and {held} in the model. Build the model with from_pretrained({str(resume_from_checkpoint)!r}), or "
                "prune and compress it as the first run did"
            )
    return original(trainer, resume_from_checkpoint, *args, **kwargs)
