"""Runs a model on calibration batches, to find the order of its layers and the statistics of their inputs.

Each pass calls the whole model, so any model will do, and stops once it has what it wants. A *block* is a member of an
outermost list of modules. One that is finished does not run again: its output is replayed.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparring._operator.private import pytree

_TOKENS_AT_ONCE = 8192


@dataclass
class Stage:
    """Layers that are called one after another on the same input."""

    names: list[str]
    blocks_before: tuple[nn.Module, ...]


class _Stop(BaseException):
    """Ends a pass. A model's own handlers do not catch it."""


def _blocks_of(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each with its list."""
    for child in module.children():
        is_listed = isinstance(module, (nn.ModuleList, nn.Sequential))
        if is_listed and not isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield child, module
        else:
            yield from _blocks_of(child)


def _input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return next(iter((*args, *kwargs.values())))  # type: ignore[no-any-return]


def _copy(output: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda own: own if 0 in own.stride() else own.clone(), output)


def _nans_like(output: Any) -> Any:
    """They take no memory, and show in the statistics if anything but the next block reads them."""

    def one(own: Tensor) -> Tensor:
        return own.new_full((), torch.nan).expand(own.shape) if own.is_floating_point() else own

    return pytree.tree_map_only(Tensor, one, output)


@contextmanager
def _forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


class Watcher:
    def __init__(self, model: nn.Module, batches: Sequence[Any], names: Sequence[str]) -> None:
        self._model, self._batches = model, batches
        self._layers = {name: model.get_submodule(name) for name in names}
        self._lists = dict(_blocks_of(model))
        self._device = next(model.parameters()).device
        self._repeated: set[nn.Module] = set()  # those that one forward pass calls more than once
        self._outputs: list[dict[nn.Module, Any]] | None = [{} for _ in batches]

    def find_stages(self) -> list[Stage]:
        """In the order of their calls. A layer that no batch reaches is in none."""
        stages: list[Stage] = []
        for batch in self._batches:
            if (known := {name for stage in stages for name in stage.names}) != self._layers.keys():
                stages += self._survey(batch, known)
        apart = []
        for stage in stages:
            is_alike = not any(self._layers[name] in self._repeated for name in stage.names)
            apart += [stage] if is_alike else [Stage([name], stage.blocks_before) for name in stage.names]
        return sorted(apart, key=lambda stage: len(stage.blocks_before))

    def products(self, stage: Stage) -> Tensor | None:
        """XᵀX of the stage's inputs, or None if it gets none. All earlier stages must be finished."""
        if self._outputs is not None:
            with suppress(Exception):
                products = self._sum_products(stage)
                if products is None or products.isfinite().all():
                    return products
            # This model's blocks do not form a plain chain, so they must run each time.
            self._outputs = None
        products = self._sum_products(stage)
        if products is not None and not products.isfinite().all():
            raise ValueError(f"calibration: expected finite inputs for {stage.names[0]}, got NaN or infinity")
        return products

    def _call(self, batch: Any) -> None:
        def moved(value: Any) -> Any:
            return pytree.tree_map_only(Tensor, lambda own: own.to(self._device, copy=True), value)

        with suppress(_Stop):
            if isinstance(batch, Mapping):
                self._model(**moved(dict(batch)))
            else:
                self._model(*moved(tuple(batch) if isinstance(batch, (tuple, list)) else (batch,)))

    def _survey(self, batch: Any, known: set[str]) -> list[Stage]:
        stages: list[Stage] = []
        blocks: list[nn.Module] = []
        calls: Counter[nn.Module] = Counter()
        last: tuple[Any, Any] = None, None

        def before_layer(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
            nonlocal last
            calls[layer] += 1
            if name in known or calls[layer] > 1:
                return
            x = _input_of(args, kwargs)
            version = None if x.is_inference() else x._version
            if x is not last[0] or version != last[1]:
                stages.append(Stage([], tuple(blocks)))
            stages[-1].names.append(name)
            last = x, version

        with ExitStack() as hooks:
            for name, layer in self._layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(before_layer, name), with_kwargs=True))
            for block in self._lists:
                hooks.enter_context(block.register_forward_hook(lambda block, *_: blocks.append(block)))
            self._call(batch)
        self._repeated |= {module for counts in (calls, Counter(blocks)) for module in counts if counts[module] > 1}
        return stages

    def _replay(self, outputs: dict[nn.Module, Any], block: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if block not in outputs:
            output = forward(*args, **kwargs)
            if outputs and self._lists[previous := next(reversed(outputs))] is self._lists[block]:
                outputs[previous] = _nans_like(outputs[previous])
            outputs[block] = output
        return _copy(outputs[block])

    def _real_tokens(self, batch: Any, x: Tensor) -> Tensor:
        """[tokens, inputs], without transformers' padding."""
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        has_two_sides = getattr(getattr(self._model, "config", None), "is_encoder_decoder", False)
        if isinstance(mask, Tensor) and mask.shape == x.shape[:-1] and not has_two_sides and not mask.all():
            x = x[mask.to(x.device) != 0]
        return x.flatten(0, -2) if x.dim() > 1 else x[None]

    def _sum_products(self, stage: Stage) -> Tensor | None:
        layer, total = self._layers[stage.names[0]], None
        own_blocks = [block for block in self._lists if block not in self._repeated and layer in block.modules()]

        def add(batch: Any, _layer: nn.Module, args: Any, kwargs: Any) -> None:
            nonlocal total
            x = self._real_tokens(batch, _input_of(args, kwargs))
            dtype = torch.promote_types(x.dtype, torch.float32)
            total = x.new_zeros(x.shape[1], x.shape[1], dtype=dtype) if total is None else total
            for part in x.split(_TOKENS_AT_ONCE):
                wide = part.to(dtype)
                total.addmm_(wide.T, wide)
            if layer not in self._repeated:
                raise _Stop

        def stop(*_: Any) -> None:
            raise _Stop

        for index, batch in enumerate(self._batches):
            with ExitStack() as changes:
                changes.enter_context(layer.register_forward_pre_hook(partial(add, batch), with_kwargs=True))
                for block in own_blocks:
                    changes.enter_context(block.register_forward_hook(stop))
                for block in stage.blocks_before:
                    if block not in self._repeated and self._outputs is not None:
                        replay = partial(self._replay, self._outputs[index], block, block.forward)
                        changes.enter_context(_forward_replaced(block, replay))
                self._call(batch)
        return total
