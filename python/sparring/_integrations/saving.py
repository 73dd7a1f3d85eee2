"""What `save_pretrained` writes for a model with masked or compressed layers. docs/models.md gives the format."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from sparring._integrations import wrap_once
from sparring._linear.masked_state import put_as_stored
from sparring._linear.modules import MaskedLinear, SparseLinear

METHOD = "sparring"
VERSION = 2


def install(modeling: Any) -> None:
    # A quantizer's own hook only serves the object that it is set on, and `prune` may be given any part of a model.
    wrap_once(modeling.PreTrainedModel, "save_pretrained", _save_pretrained)


def _save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: layer for name, layer in modules if isinstance(layer, (MaskedLinear, SparseLinear))}
    saves_adapters_alone = getattr(model, "_hf_peft_config_loaded", False)
    if not layers or saves_adapters_alone:
        return original(model, *args, **kwargs)
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            "save_pretrained: expected a model that is either quantised or sparse, got a quantised one in which "
            f"{next(iter(layers))} is sparse. Call sparring.decompress first"
        )
    call = inspect.signature(original).bind(model, *args, **kwargs)
    given = call.arguments.get("state_dict")
    state = dict(model.state_dict(keep_vars=True) if given is None else given)
    for name, layer in layers.items():
        if isinstance(layer, MaskedLinear) and {f"{name}.weight", f"{name}.mask"} <= state.keys():
            _store_masked(state, name + ".", layer)
    # The older layouts join and cut up tensors by their names, which would garble masks and packed weights.
    call.arguments.update(state_dict=state, save_original_format=False)
    scheme: dict[str, Any] = {"quant_method": METHOD, "version": VERSION}
    if activations := {name: layer.activation for name, layer in layers.items() if layer.activation}:
        scheme["activations"] = activations
    with _marked(model.config, scheme):
        return original(*call.args, **call.kwargs)


def _store_masked(state: dict[str, Tensor], prefix: str, layer: MaskedLinear) -> None:
    """A dense model loads these files, so weights are zeroed under `dense_grad` too."""
    if state[prefix + "weight"].is_meta and hasattr(layer, "_hf_hook"):
        from accelerate.utils import align_module_device

        with align_module_device(layer, "cpu"):
            state.update(layer.state_dict(prefix=prefix))
    state[prefix + "weight"] = held = state[prefix + "weight"].detach()
    put_as_stored(state, prefix, layer.transposed, zeroes=True)
    if state[prefix + "weight"] is not held:
        state[prefix + "weight"] = state[prefix + "weight"].cpu()  # which has more room for copies


@contextmanager
def _marked(config: Any, scheme: dict[str, Any]) -> Iterator[None]:
    """Only for the length of the save, because other models may share the config, and layers may change again."""
    earlier = vars(config).get("quantization_config")
    config.quantization_config = scheme
    try:
        yield
    finally:
        if earlier is None:
            del config.quantization_config
        else:
            config.quantization_config = earlier
