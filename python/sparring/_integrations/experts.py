"""transformers' expert layers as `sparring.experts`, or where their formula is another as two block-sparse layers."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import finegrained_fp8, moe

from sparring._blocks.experts import FLOAT8, SCALE_BLOCK, experts
from sparring._blocks.functions import block_sparse_linear
from sparring._integrations.formulas import formula_of


@cache
def install() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_find_formula_early)
    moe.ALL_EXPERTS_FUNCTIONS.register("sparring", run_experts)
    if hasattr(finegrained_fp8, "ALL_FP8_EXPERTS_FUNCTIONS"):  # the first releases of transformers 5 lack it
        finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register("sparring", run_experts)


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
    blocks = [
        block if (size + block - 1) // block == count else (size + count - 1) // count
        for size, block, count in zip(sizes, layer.block_size or sizes, scales.shape[1:], strict=True)
    ]
    if takes_float8 and all(
        block % SCALE_BLOCK == 0 or block >= size for block, size in zip(blocks, sizes, strict=True)
    ):
        return weight, bias, _for_each(SCALE_BLOCK, scales, blocks, sizes)
    return (weight.detach().float() * _for_each(1, scales, blocks, sizes)).to(dtype), bias, None


def _for_each(step: int, scales: Tensor, blocks: list[int], sizes: torch.Size) -> Tensor:
    """The scales of `blocks`, repeated for each `step` rows and columns."""
    for axis, (block, size) in enumerate(zip(blocks, sizes, strict=True), 1):
        if block != step:
            scales = scales.index_select(axis, torch.arange(0, size, step, device=scales.device) // block)
    return scales


def run_experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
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
