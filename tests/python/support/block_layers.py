"""Gated layers by their definition, and the shapes that reach each kernel."""

import torch

from reference import ACTIVATIONS
from remembered import remembered
from sparring import block_sparse_linear

# examples, then (blocks, size, slots) for the input and the output. No slots means no index.
GATED_SHAPES = {
    "stream": (9, (20, 32, 5), (24, 32, 3)),
    "stream_odd": (5, (3, 301, 2), (4, 37, 2)),
    "stream_many_slots": (3, (50, 8, 70), (2, 136, 1)),
    "few_tokens": (3, (1, 2056, None), (6, 520, 2)),
    "experts_up": (1100, (1, 264, None), (5, 552, 2)),
    "experts_down": (700, (3, 328, 2), (1, 264, None)),
    "experts_odd": (900, (2, 259, 1), (2, 301, 3)),
    "small_blocks": (2500, (3, 64, 3), (4, 56, 2)),
    "many_blocks": (2600, (36, 64, 4), (30, 72, 4)),
    "dense": (2100, (1, 200, None), (1, 520, None)),
    "sorted_stream": (3000, (120, 32, 6), (200, 32, 6)),
}
FLOAT_NAMES = ("x", "weight", "bias", "in_scale", "out_scale")


def arguments(shape, dtype=torch.float32, bias="outside", empty=0.1):
    """Keywords for `block_sparse_linear`. Indices repeat, and empty slots hold NaN."""
    examples, (in_blocks, in_size, ins), (out_blocks, out_size, outs) = shape
    depth = max(in_size * (ins or 1), 1)
    made = {
        "x": torch.randn(examples, *[ins] * (ins is not None), in_size),
        "weight": torch.randn(out_blocks, in_blocks, out_size, in_size) / depth**0.5,
    }
    if bias:
        made["bias"] = torch.randn(out_blocks, *[in_blocks] * (bias == "inside"), out_size)
    for side, blocks, slots in [("in", in_blocks, ins), ("out", out_blocks, outs)]:
        if slots is not None:
            is_empty = (torch.rand(examples, slots) < empty) | (blocks == 0)
            made[f"{side}_index"] = torch.randint(max(blocks, 1), (examples, slots)).masked_fill(is_empty, -1)
            made[f"{side}_scale"] = (torch.rand(examples, slots) * 2 - 0.5).masked_fill(is_empty, torch.nan)
            if side == "in":
                made["x"][is_empty] = torch.nan
    return {name: value.to(dtype) if name in FLOAT_NAMES else value for name, value in made.items()}


def definition(x, weight, bias=None, *, in_index=None, in_scale=None, out_index=None, out_scale=None, activation=None):
    """In float64, for one leading axis."""

    def side(index, scale):
        index = torch.zeros(len(x), 1, dtype=torch.int64, device=x.device) if index is None else index
        return index.long().clamp(min=0), torch.where(index < 0, 0, 1.0 if scale is None else scale.double()).double()

    (columns, column_scale), (rows, row_scale) = side(in_index, in_scale), side(out_index, out_scale)
    inputs = x[:, None].double() if in_index is None else torch.where(in_index[..., None] < 0, 0, x.double())
    out_blocks, in_blocks, out_size, _ = weight.shape
    z = inputs.new_zeros(*rows.shape, out_size)
    # Gathering takes a block for each triple. The dense product takes every block for each example, 50 times as fast.
    if 50 * rows.shape[1] * columns.shape[1] < out_blocks * in_blocks:
        pairs = rows[:, :, None], columns[:, None]
        terms = (weight.double()[pairs] @ inputs[:, None, :, :, None])[..., 0]
        if bias is not None and bias.dim() == 3:
            terms = terms + bias.double()[pairs]
        z = (terms * column_scale[:, None, :, None]).sum(2)
    elif out_blocks and in_blocks:
        chosen = torch.nn.functional.one_hot(columns, in_blocks) * column_scale[..., None]
        every = torch.einsum("bik,oirk->bor", chosen.mT @ inputs, weight.double())
        if bias is not None and bias.dim() == 3:
            every = every + torch.einsum("bli,oir->bor", chosen, bias.double())
        z = every.gather(1, rows[..., None].expand_as(z))
    if out_blocks and bias is not None and bias.dim() == 2:
        z = z + bias.double()[rows]
    out = row_scale[..., None] * ACTIVATIONS[activation](z)
    return out[:, 0] if out_index is None else out


def with_gradients(function, given, activation, seed=None):
    """The result and each gradient by name, and the seed."""
    floats = {name: given[name].detach().requires_grad_() for name in FLOAT_NAMES if name in given}
    out = function(**{**given, **floats}, activation=activation)
    seed = torch.randn_like(out) if seed is None else seed.to(out.dtype)
    gradients = [torch.zeros_like(value) for value in floats.values()]
    if out.requires_grad:
        gradients = torch.autograd.grad(out, list(floats.values()), seed, materialize_grads=True)
    return {"out": out.detach(), **dict(zip(floats, gradients, strict=True))}, seed


@remembered
def _defined(given, activation, seed):
    """The results, and the summed sizes of their terms."""
    wide = {name: value.double() if name in FLOAT_NAMES else value for name, value in given.items()}
    magnitudes = {name: value.abs() if name in FLOAT_NAMES else value for name, value in wide.items()}
    return with_gradients(definition, wide, activation, seed)[0], with_gradients(
        definition, magnitudes, None, seed.abs()
    )[0]


def assert_matches(given, activation=None):
    """The result is rounded once. A gradient's terms may each be rounded twice: the slope, and the scaled operand."""
    got, seed = with_gradients(block_sparse_linear, given, activation)
    want, sizes = _defined(given, activation, seed)
    info = torch.finfo(seed.dtype)
    drift = 4e-15 if seed.dtype == torch.float64 else 2e-6
    for name, value in got.items():
        assert (value.shape, value.dtype) == (want[name].shape, given.get(name, seed).dtype), name
        error = (value.double() - want[name]).abs() - 0.51 * info.eps * want[name].abs() - info.tiny * info.eps
        bound = drift * sizes[name]
        if name != "out" and value.numel():
            # Roundings are independent, so they also stay small beside a typical element.
            typical = want[name][sizes[name] > 0].square().mean().sqrt().nan_to_num()
            bound = 4 * bound + 4 * info.eps * (sizes[name].minimum(4 * typical + want[name].abs()) + 2 * info.tiny)
        wrong = ~(error <= bound)
        assert not wrong.any(), (
            f"{name}: {int(wrong.sum())} of {wrong.numel()} wrong; at {wrong.nonzero()[0].tolist()}: "
            f"{value[wrong][0]} for {want[name][wrong][0]}"
        )
