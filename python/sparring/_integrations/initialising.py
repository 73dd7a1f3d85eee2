"""Makes `from_pretrained` initialise the modules of Sparring that a checkpoint lacks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from sparring._integrations import wrap_once
from sparring.nn import CRF, BlockSparseLinear, MaskedLinear


def install(modeling: Any) -> None:
    wrap_once(modeling.PreTrainedModel, "_initialize_missing_keys", _initialize_missing_keys)


def _is_loaded(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


def _initialize_missing_keys(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Comes before the model's own `_init_weights`, which then has the last word."""
    for module in model.modules():
        if isinstance(module, (CRF, BlockSparseLinear, MaskedLinear)):
            bound = module._initial_bound()
            for parameter in module.parameters(recurse=False):
                if not _is_loaded(parameter):
                    nn.init.uniform_(parameter, -bound, bound)
        if isinstance(module, MaskedLinear) and not _is_loaded(module.mask):
            module.mask.fill_(True)
    return original(model, *args, **kwargs)
