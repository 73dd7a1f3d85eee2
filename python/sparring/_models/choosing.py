"""Chooses the layers that `prune` and `compress` work on."""

from collections.abc import Callable

from torch import nn

from sparring._linear.modules import SparseLinear
from sparring._models import layers
from sparring._models.obstacles import find_obstacles
from sparring._models.report import Report, stacked_experts
from sparring._models.roles import protected_role

Include = Callable[[str, nn.Module], bool]


def check_layer_function(name: str, function: object) -> None:
    if function is not None and not callable(function):
        raise TypeError(f"{name}: expected a function of a layer's name and the layer, got {type(function).__name__}")


def choose_layers(model: nn.Module, include: Include | None, report: Report, spares_roles: bool = False) -> list[str]:
    """Their names. The others go into the report as skipped, as may heads and routers if there is no `include`."""
    check_layer_function("include", include)
    chosen = []
    for name, obstacle in find_obstacles(model).items():
        layer = model.get_submodule(name)
        if include is not None and not include(name, layer):
            obstacle = "not included"
        elif isinstance(layer, SparseLinear):
            obstacle = "it is compressed already"
        elif obstacle is None and layers.held_weight(layer).is_meta:
            obstacle = "its weight is on the meta device, and has no values"
        elif obstacle is None and include is None and spares_roles:
            obstacle = protected_role(model, name)
        if obstacle is None:
            chosen.append(name)
        else:
            report.skipped[name] = obstacle
    report.skipped |= stacked_experts(model)
    return chosen
