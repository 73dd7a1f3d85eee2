"""transformers' expert layers as `sparring.experts`, or where their formula is another as two block-sparse layers."""

from functools import cache
from math import ceil
from typing import Any

import torch
from torch import Tensor

from sparring._blocks.experts import FLOAT8, SCALE_BLOCK, experts
from sparring._blocks.functions import block_sparse_linear
from sparring._integrations.formulas import formula_of


def install(library: Any) -> None:
    _watch_new_layers()
    # The first releases of transformers 5 have no table for float8.
    for name in ("ALL_EXPERTS_FUNCTIONS", "ALL_FP8_EXPERTS_FUNCTIONS"):
        if hasattr(library, name):
            getattr(library, name).register("sparring", run_experts)


@cache
def _watch_new_layers() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_find_formula_early)


def note_how_scales_came(model: Any) -> None:
    """After a load. Gate and up were quantised as one matrix unless the load joined them."""
    conversions = getattr(model, "_weight_conversions", None) or []
    is_joined = any(len(own.source_patterns) > 1 and "gate_up_proj" in str(own.target_patterns) for own in conversions)
    for layer in model.modules():
        if "gate_up_proj_scale_inv" in layer._parameters:
            layer._sparring_has_joint_scales = not is_joined


def _has_scales_for_each_half(layer: Any, rows: int, count: int) -> bool:
    """At some widths, such as 96, both ways of quantising give the same number of scales."""
    if not layer.block_size or rows // 2 % layer.block_size[0] == 0:
        return False
    apart, joint = 2 * ceil(rows / 2 / layer.block_size[0]), ceil(rows / layer.block_size[0])
    return count == apart and (count != joint or not getattr(layer, "_sparring_has_joint_scales", False))


def _find_formula_early(_parent: Any, _name: str, layer: Any) -> None:
    """Runs as a layer joins its model, so that a model which is compiled before its first call has its formulas."""
    is_ours = getattr(getattr(layer, "config", None), "_experts_implementation", None) == "sparring"
    if is_ours and hasattr(layer, "is_transposed") and isinstance(getattr(layer, "down_proj", None), Tensor):
        formula_of(layer)


def _projection(layer: Any, name: str, dtype: torch.dtype, takes_float8: bool) -> tuple[Tensor, Any, Any]:
    """A view of the weight as [experts, out, in], its bias or None, and its scales or None."""
    weight = getattr(layer, name)
    bias = getattr(layer, f"{name}_bias") if layer.has_bias else None
    if weight.dtype.itemsize > 1:
        return weight.mT if layer.is_transposed else weight, bias, None
    if weight.dtype != FLOAT8:
        raise TypeError(f"{name}: expected float8_e4m3fn or a wider float for 'sparring' experts, got {weight.dtype}")
    scales, sizes = getattr(layer, f"{name}_scale_inv").detach(), weight.shape[1:]
    scales = scales if scales.dtype in (torch.float32, torch.bfloat16) else scales.float()
    if name == "gate_up_proj" and _has_scales_for_each_half(layer, sizes[0], scales.shape[1]):
        halves = zip(weight.chunk(2, 1), scales.chunk(2, 1), strict=True)
        return torch.cat([_widened(*half, layer.block_size, dtype) for half in halves], 1), bias, None
    blocks = _blocks_of(weight, scales, layer.block_size)
    if takes_float8 and all(
        block % SCALE_BLOCK == 0 or block >= size for block, size in zip(blocks, sizes, strict=True)
    ):
        return weight, bias, _for_each(SCALE_BLOCK, scales, blocks, sizes)
    return _widened(weight, scales, layer.block_size, dtype), bias, None


def _blocks_of(weight: Tensor, scales: Tensor, declared: Any) -> list[int]:
    """The rows and the columns that one scale serves."""
    return [
        block if (size + block - 1) // block == count else (size + count - 1) // count
        for size, block, count in zip(weight.shape[1:], declared or weight.shape[1:], scales.shape[1:], strict=True)
    ]


def _widened(weight: Tensor, scales: Tensor, declared: Any, dtype: torch.dtype) -> Tensor:
    each = _for_each(1, scales, _blocks_of(weight, scales, declared), weight.shape[1:])
    return (weight.detach().float() * each).to(dtype)


def _for_each(step: int, scales: Tensor, blocks: list[int], sizes: torch.Size) -> Tensor:
    """The scales of `blocks`, repeated for each `step` rows and columns."""
    for axis, (block, size) in enumerate(zip(blocks, sizes, strict=True), 1):
        if block != step:
            scales = scales.index_select(axis, torch.arange(0, size, step, device=scales.device) // block)
    return scales


def run_experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if (
        self.down_proj.dtype.itemsize > 1
        and self.down_proj.dtype != hidden_states.dtype
        and not torch.is_autocast_enabled(hidden_states.device.type)
    ):
        return run_experts(self, hidden_states.to(self.down_proj.dtype), top_k_index, top_k_weights).to(
            hidden_states.dtype
        )
    has_gate, has_norm = getattr(self, "has_gate", True), getattr(self, "has_post_expert_norm", False)
    formula = None if has_norm else formula_of(self)
    (up, up_bias, up_scale), (down, down_bias, down_scale) = (
        _projection(self, name, hidden_states.dtype, formula is not None)
        for name in ("gate_up_proj" if has_gate else "up_proj", "down_proj")
    )
    index = top_k_index.masked_fill(top_k_index == self.num_experts, -1)
    weights = top_k_weights if top_k_weights.dtype == hidden_states.dtype else top_k_weights.float()
    if formula is not None:
        rest = {"up_bias": up_bias, "down_bias": down_bias, "up_scale": up_scale, "down_scale": down_scale}
        return experts(hidden_states, up, down, index, weights, **rest, **dict(formula)).to(hidden_states.dtype)

    # Not `[:, None]`, whose backward pass copies the weight's gradient in some releases of PyTorch.
    inner = block_sparse_linear(hidden_states, up.unsqueeze(1), up_bias, out_index=index).flatten(0, 1)
    inner = self._apply_gate(inner) if has_gate else self.act_fn(inner)
    if has_norm:
        # The norm comes between the product and the sum, so each of a token's experts is an example of its own.
        own = index.reshape(-1, 1)
        out = block_sparse_linear(inner.to(down.dtype), down.unsqueeze(1), down_bias, out_index=own)[:, 0]
        out = self._apply_post_expert_norm(out, own[:, 0].clamp(min=0)) * top_k_weights.reshape(-1, 1)
        out = torch.unflatten(torch.where(own == -1, 0, out), 0, index.shape).sum(1)
    else:
        inner = torch.unflatten(inner, 0, index.shape).to(down.dtype)
        bias = None if down_bias is None else down_bias[None]
        out = block_sparse_linear(inner, down[None], bias, in_index=index, in_scale=weights)
    return out.to(hidden_states.dtype)
