"""Argument checks. A message names the argument, what was expected and what came."""

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def check_float_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.dtype not in FLOATS:
        raise TypeError(f"{name}: expected float32, float64, float16 or bfloat16, got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name}: expected a dense tensor, got {'a nested one' if value.is_nested else value.layout}")
    if not (value.is_cpu or value.is_cuda or value.is_meta):
        raise ValueError(f"{name}: expected a CPU or CUDA tensor, got one on {value.device}")


def check_alike(a: Tensor, b: Tensor) -> None:
    if a.dtype != b.dtype:
        raise TypeError(f"b: expected a's dtype, {a.dtype}, got {b.dtype}")
    if a.device != b.device:
        raise ValueError(f"b: expected a's device, {a.device}, got {b.device}")


def float32_under_autocast(value: Tensor) -> Tensor:
    if value.dtype.itemsize == 2 and not value.is_meta and torch.is_autocast_enabled(value.device.type):
        return value.float()
    return value
