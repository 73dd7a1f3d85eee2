"""Finds what a transformers expert layer does between its two products, by trying it. Some models' flags are wrong."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from math import isfinite
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# The keywords of `sparring.experts`, as pairs.
Formula = tuple[tuple[str, Any], ...]
Gated = Callable[[Tensor, Tensor], Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "relu": lambda g, _: g.relu(),
    "relu2": lambda g, _: g.relu().square(),
    "gelu": lambda g, _: functional.gelu(g),
    "gelu_tanh": lambda g, _: functional.gelu(g, approximate="tanh"),
    "silu": lambda g, alpha: g * (alpha * g).sigmoid(),
}
_LAYOUTS: dict[str, Gated] = {
    "first": lambda g, u: torch.cat([g, u], -1),
    "interleaved": lambda g, u: torch.stack([g, u], -1).flatten(-2),
}
_SMALL, _LARGE = 2.0**-12, 2.0**40


def formula_of(experts: Any) -> Formula | None:
    """None if `sparring.experts` has no such formula. It is found again once a number or the activation changes.

    Dynamo cannot search, so there a formula that is not yet known is None too. What is known lies on the layer as plain
    values, on which Dynamo guards: layers that are alike share one compilation, and others never do.
    """
    known: tuple[Any, Any, Any, Formula | None] = getattr(experts, "_sparring_formula", ((), None, None, None))
    numbers, activation, callables, formula = known
    if torch.compiler.is_dynamo_compiling():
        is_known = activation == type(getattr(experts, "act_fn", None)).__name__
        return formula if is_known and all(getattr(experts, name) == own for name, own in numbers) else None

    state = _state(experts)
    if state != (numbers, activation, callables):
        # A new thread is free of the caller's default device, autocast, transforms and tracing.
        with ThreadPoolExecutor(1) as pool:
            formula = pool.submit(_search, experts).result()
        experts._sparring_formula = (*state, formula)
    return formula


def _state(experts: Any) -> tuple[Any, ...]:
    """Callables count by their identities, as a bound method would keep its layer alive."""
    act_fn, attributes = getattr(experts, "act_fn", None), vars(experts)
    numbers = tuple((name, own) for name, own in attributes.items() if type(own) in (float, int))
    return numbers, type(act_fn).__name__, (id(act_fn), *(id(own) for own in attributes.values() if callable(own)))


def _search(experts: Any) -> Formula | None:
    inner = experts.down_proj.shape[1 if experts.is_transposed else 2]
    tensors = [*experts.named_parameters(), *experts.named_buffers()] if isinstance(experts, torch.nn.Module) else []
    if inner == 0 or any("_proj" not in name for name, _ in tensors):
        return None  # the formula may have tensors of its own
    try:
        if not getattr(experts, "has_gate", True):
            return _fitted(lambda g, _: experts.act_fn(g), inner, None)
        for gate, join in _LAYOUTS.items():
            if formula := _fitted(lambda g, u, join=join: experts._apply_gate(join(g, u)), inner, gate):  # type: ignore[misc]
                return formula
    except (RuntimeError, TypeError, ValueError):
        pass  # it runs on a GPU alone, for example
    return None


def _fitted(gated: Gated, inner: int, gate: str | None) -> Formula | None:
    """Reads the numbers off a few values, and then tests each activation on many."""

    def at(g: float, u: float) -> Tensor:
        return gated(*(torch.full((1, inner), own, dtype=torch.float64, device="cpu") for own in (g, u))).double()[0, 0]

    limit, offset, at_one = None, 0.0, at(1, 0)
    if gate is not None:
        at_one = (at(1, _SMALL) - at(1, -_SMALL)) / (2 * _SMALL)
        reach, offset = _tidy((at(1, _LARGE) - at(1, -_LARGE)) / (2 * at_one)), _tidy(at(1, 0) / at_one)
        limit = reach if reach < _LARGE / 2 else None
        if not (isfinite(offset) and reach > 0):
            return None
    clamped = min(1.0, limit or 1.0)
    alpha = _tidy((at_one / clamped).logit() / clamped)

    sizes = torch.logspace(-2, 4, max(13, 1024 // inner), dtype=torch.float64, device="cpu")[:, None]
    g, u = torch.randn(2, len(sizes), inner, generator=torch.Generator().manual_seed(0), device="cpu") * sizes
    got = gated(g.clone(), u.clone()).double()
    if limit is not None:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    factor = torch.ones_like(u) if gate is None else u + offset
    for name, activate in _ACTIVATIONS.items():
        want = activate(g, alpha) * factor
        # Some layers work in float32 whatever they are given.
        if got.shape == want.shape and ((got - want).abs() <= 1e-6 * (want.abs() + (g * factor).abs())).all():
            numbers = {"limit": limit, "alpha": alpha if name == "silu" else 1.0, "offset": offset}
            return (
                (("activation", name), ("gate", gate), *numbers.items()) if isfinite(alpha) or name != "silu" else None
            )
    return None


def _tidy(measured: Tensor) -> float:
    """The short decimal that a measured number stands for, if there is one."""
    number = float(measured)
    return round(number, 3) if abs(round(number, 3) - number) <= 1e-6 * abs(number) else number
