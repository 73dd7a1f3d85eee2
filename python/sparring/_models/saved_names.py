"""Undoes what transformers' `save_pretrained` does to keys: it saves some models in an older layout."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

State = dict[str, Tensor]
_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def restore_own_names(model: Any, state: State, targets: State, layer_keys: Iterable[str]) -> None:
    """Changes `state` to the model's own keys where it can. `layer_keys` are those that a sparse layer may add.

    transformers is only asked what it would save, for stand-ins of the tensors. What is left over stays unknown.
    """
    own = {*targets, *layer_keys}
    if state.keys() <= own or not hasattr(model, "base_model_prefix"):
        return
    loading = sys.modules.get("transformers.core_model_loading")
    save = getattr(loading, "revert_weight_conversion", lambda _model, tensors: tensors)
    probes = {key: torch.empty(targets[key].shape if key in targets else (), device="meta") for key in own}
    own_name = {id(probe): key for key, probe in probes.items()}
    try:
        saved = save(model, dict(probes))
    except (RuntimeError, IndexError, ValueError, KeyError):
        return  # it would cut up a sparse layer's tensors
    renames = {name: own_name[id(probe)] for name, probe in saved.items() if id(probe) in own_name}

    for name in state.keys() - own:
        modern = next((name.removesuffix(old) + new for old, new in _OLD_ENDINGS.items() if name.endswith(old)), name)
        for guess in (modern, f"{model.base_model_prefix}.{modern}"):
            if (key := renames.get(guess, guess)) in own and key not in state:
                state[key] = state.pop(name)
                break
    for key in sorted(targets.keys() - renames.values() - state.keys()):
        _reassemble(state, key, targets[key], lambda tensors: save(model, tensors))


def _reassemble(state: State, key: str, target: Tensor, save: Callable[[State], State]) -> None:
    """Saving each element's number shows which piece of the file holds it, and where."""
    count = target.numel()
    numbers = torch.arange(count, dtype=torch.int32 if count < 2**31 else torch.int64, device="cpu")
    try:
        places = save({key: numbers.view(target.shape)})
    except (RuntimeError, IndexError, ValueError, KeyError):
        return
    if sum(place.numel() for place in places.values()) != count or not places.keys() & state.keys():
        return
    whole = torch.empty(count, dtype=target.dtype, device="cpu")
    for name, place in places.items():
        piece = state.pop(name, None)
        if piece is None or piece.shape != place.shape or piece.is_floating_point() != whole.is_floating_point():
            got = "nothing" if piece is None else f"{piece.dtype} {tuple(piece.shape)}"
            raise ValueError(f"{name}: expected a part of {key} with the shape {tuple(place.shape)}, got {got}")
        whole[place.flatten()] = piece.flatten().to(whole.dtype)
    state[key] = whole.view(target.shape)
