"""Lets the runs on several instruction sets share the definitions' results, which do not depend on the set."""

import hashlib
import os
import time
from functools import wraps
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

# `make test` gives each of its runs a new folder, so nothing in it is older than the definitions.
_FOLDER = os.environ.get("SPARRING_TEST_REFERENCES")
_LEAST_SECONDS, _BYTES_WORTH_A_SECOND = 0.01, 30e6


def _is_plain(tensor):
    return tensor.is_cpu and not tensor.requires_grad and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _digest(name, leaves, structure):
    digest = hashlib.sha256(f"{name} {structure}".encode())
    for leaf in leaves:
        is_tensor = isinstance(leaf, torch.Tensor)
        digest.update(repr((leaf.dtype, leaf.shape) if is_tensor else leaf).encode())
        if is_tensor:
            digest.update(leaf.new_empty(leaf.numel()).copy_(leaf.flatten()).view(torch.uint8).numpy())
    return digest.hexdigest()


def remembered(definition):
    """For a function of its arguments alone that returns tensors, and never calls a kernel."""

    @wraps(definition)
    def run(*given, **named):
        leaves, structure = tree_flatten((given, named))
        if _FOLDER is None or not all(_is_plain(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)):
            return definition(*given, **named)
        path = Path(_FOLDER, _digest(f"{definition.__module__}.{definition.__name__}", leaves, structure))
        if path.exists():
            return torch.load(path)
        start = time.perf_counter()
        found = definition(*given, **named)
        size = sum(tensor.nbytes for tensor in tree_leaves(found))
        if time.perf_counter() - start > _LEAST_SECONDS + size / _BYTES_WORTH_A_SECOND:
            unfinished = path.with_suffix(f".{os.getpid()}")
            torch.save(found, unfinished)
            unfinished.replace(path)
        return found

    return run
