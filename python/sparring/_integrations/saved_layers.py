"""Finds what layers a checkpoint has, without reading their tensors."""

import fnmatch
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from safetensors import safe_open

Shapes = dict[str, list[int]]  # of one layer's tensors, by the last part of their keys


def is_sparse(names: Collection[str]) -> bool:
    """`names` are the last parts of a module's keys."""
    return "mask" in names or "compressed" in names or "bitmask" in names


def _shapes_in(file: str) -> Iterator[tuple[str, list[int]]]:
    if not file.endswith(".safetensors"):
        yield from _shapes_of(torch.load(file, map_location="meta", weights_only=True))
        return
    with safe_open(file, "pt") as tensors:
        yield from ((key, tensors.get_slice(key).get_shape()) for key in tensors.keys())  # noqa: SIM118


def _shapes_of(state: Mapping[str, Any]) -> Iterator[tuple[str, list[int]]]:
    return ((key, [*value.shape]) for key, value in state.items() if isinstance(value, torch.Tensor))


def saved_modules(files: Iterable[Any], state: Mapping[str, Any] | None = None) -> dict[str, Shapes]:
    """By their saved names. A `state` takes the place of the files."""
    found: dict[str, Shapes] = defaultdict(dict)
    for key, shape in (
        (pair for file in files for pair in _shapes_in(str(file))) if state is None else _shapes_of(state)
    ):
        module, _, name = key.rpartition(".")
        found[module][name] = shape
    return dict(found)


def saved_dtypes(files: Iterable[Any], pattern: str) -> set[str]:
    """safetensors' names for the dtypes of the tensors whose keys match a glob."""
    found: set[str] = set()
    for file in (str(file) for file in files if str(file).endswith(".safetensors")):
        with safe_open(file, "pt") as tensors:
            found.update(tensors.get_slice(key).get_dtype() for key in fnmatch.filter(tensors.keys(), pattern))
    return found
