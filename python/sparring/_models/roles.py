"""Finds a transformers model's heads and routers, which are small or sensitive, and so not pruned by default."""

import re
import sys
from typing import Any

from torch import nn

_ROUTER_NAME = re.compile(r"(.*_)?(router|gating)(_.*)?")
_ROUTER_CLASS = re.compile(r".*(Router|Gating|Mo[Ee]Gate|Top[kK]Gate)")
_GATE_NAME = re.compile(r"(.*_)?gate|wg|coefficient")


def protected_role(model: nn.Module, name: str) -> str | None:
    """Why this linear layer is best left dense, or None."""
    modeling = sys.modules.get("transformers.modeling_utils")
    path = name.split(".")
    line = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    owners = [depth for depth, module in enumerate(line) if modeling and isinstance(module, modeling.PreTrainedModel)]
    if not owners or modeling is None:
        return None
    owner: Any = line[owners[-1]]
    inside, names = line[owners[-1] + 1 :], path[owners[-1] :]
    for parent, own, module in zip(line[owners[-1] :], names, inside, strict=False):
        is_beside_experts = any("expert" in other for other in parent._modules if other != own)
        if (
            _ROUTER_NAME.fullmatch(own)
            or _ROUTER_CLASS.fullmatch(type(module).__name__)
            or (is_beside_experts and _GATE_NAME.fullmatch(own))
        ):
            return "it is a router"
    if _output_embeddings(owner) in inside:
        return "it is the output head"
    if owner.base_model is not owner:
        is_outside = owner.base_model not in inside
    else:
        has_parts = any(isinstance(part, modeling.PreTrainedModel) for part in owner.children())
        is_outside = (has_parts or "head" in names[0]) and not any(isinstance(part, nn.ModuleList) for part in inside)
    return "it is a task head, or lies outside the model's body as one does" if is_outside else None


def _output_embeddings(model: Any) -> Any:
    try:
        return model.get_output_embeddings()
    except (NotImplementedError, AttributeError):
        return None
