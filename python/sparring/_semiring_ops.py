"""The rules of the operators in src/torch/matmul.cpp. Operands are [batch, M, K] and [batch, K, N]."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparring._native import ops
from sparring._operator import Call, MaybeTensor, Operator, add

SELECTIONS = ("max_plus", "min_plus", "max_times")


class Traced(NamedTuple):
    """A product and its `Trace` (sparring/matmul.h). What the semiring does not record is empty."""

    out: Tensor
    value: Tensor
    sum: Tensor
    row_shift: Tensor
    column_shift: Tensor
    indices: Tensor


def _trace_dtype(a: Tensor) -> torch.dtype:
    return torch.promote_types(a.dtype, torch.float32)


def _fake_output(wanted: bool, a: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], rows, columns) if wanted else (a.shape[0], 0, 0), dtype=dtype)


def _fold_mapped_axis(call: Call, size: int, in_dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
    """A vmap over one operand alone: its mapped axis joins its rows or columns, so the other is never repeated."""
    side = 0 if in_dims[1] is None else 1
    axis = side + 1
    operands = list(arguments)
    stacked = operands[side].movedim(in_dims[side], axis)
    operands[side] = stacked.flatten(axis, axis + 1)
    sizes = (size, stacked.shape[axis + 1])
    results = call(*operands)
    if isinstance(results, Tensor):
        return results.unflatten(axis, sizes), axis
    log, with_indices = arguments[2] == "log", arguments[4]
    mapped = (True, True, log, log and side == 0, log and side == 1, with_indices)
    return (
        tuple(result.unflatten(axis, sizes) if flag else result for result, flag in zip(results, mapped, strict=True)),
        tuple(axis if flag else None for flag in mapped),
    )


class Product(Operator):
    """The result alone. It has its own derivatives for "real"; for the others it computes the trace when asked."""

    op = ops.product.default

    @staticmethod
    def fake(*arguments: Any) -> Any:
        a, b = arguments[:2]
        if a.dim() == 3 == b.dim() and a.shape[0] == b.shape[0]:
            return _fake_output(True, a, a.shape[1], b.shape[2], a.dtype)
        return a.new_empty(torch.matmul(a, b).shape)

    @staticmethod
    def keep(ctx: Any, inputs: Sequence[Any], outputs: Any) -> Sequence[MaybeTensor]:
        ctx.semiring, ctx.allow_tf32 = inputs[2:]
        return inputs[:2]

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], *grads: Any) -> Sequence[MaybeTensor]:
        (a, b), (grad,) = kept, grads
        wanted = ctx.needs_input_grad[:2]
        if ctx.semiring == "real":
            return [
                Product.call(*pair, "real", ctx.allow_tf32) if flag else None
                for pair, flag in zip([(grad, b.mT), (a.mT, grad)], wanted, strict=True)
            ]
        return _gradients(ctx.semiring, _late_trace(a, b, ctx.semiring), grad, wanted)

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], *tangents: Any) -> Any:
        if ctx.semiring != "real":
            return TracedProduct.jvp(ctx, _late_trace(kept[0], kept[1], ctx.semiring), *tangents)[0]
        pairs = [(tangents[0], kept[1]), (kept[0], tangents[1])]
        return add(*(None if x is None or y is None else Product.call(x, y, "real", ctx.allow_tf32) for x, y in pairs))

    @classmethod
    def vmap(cls, call: Call, size: int, in_dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        rule = _fold_mapped_axis if None in in_dims[:2] else super().vmap
        return rule(call, size, in_dims, *arguments)


def _kept_trace(a: Tensor, b: Tensor, seeds: MaybeTensor, with_indices: bool, traced: Traced) -> Sequence[MaybeTensor]:
    return a, b, *traced[1:5], traced.indices if with_indices else None, seeds


def _late_trace(a: Tensor, b: Tensor, semiring: str) -> Sequence[MaybeTensor]:
    with_indices = semiring in SELECTIONS
    return _kept_trace(a, b, None, with_indices, Traced(*TracedProduct.call(a, b, semiring, None, with_indices)))


def _gradients(semiring: str, kept: Sequence[Any], grad: Tensor, wanted: Sequence[bool]) -> Sequence[MaybeTensor]:
    a, b, value, *record, indices, seeds = kept
    if semiring == "log":
        return _marginals((a, b, value), record, (None, None, grad), (*wanted, False))[:2]
    deterministic = torch.are_deterministic_algorithms_enabled()
    results = RouteGradient.call(a, b, grad, value, indices, seeds, semiring, *wanted, deterministic)
    return [result if flag else None for result, flag in zip(results, wanted, strict=True)]


class TracedProduct(Operator):
    """For "log", `value` is differentiable too: it is the result as `LogMarginals` sees it."""

    op = ops.traced_product.default

    @staticmethod
    def fake(*arguments: Any) -> Any:
        a, b, semiring, _, with_indices = arguments
        rows, columns, log, dtype = a.shape[1], b.shape[2], semiring == "log", _trace_dtype(a)
        return (
            _fake_output(True, a, rows, columns, a.dtype),
            _fake_output(True, a, rows, columns, dtype),
            _fake_output(log, a, rows, columns, dtype),
            _fake_output(log, a, rows, 1, dtype),
            _fake_output(log, a, 1, columns, dtype),
            _fake_output(with_indices, a, rows, columns, torch.int64),
        )

    @staticmethod
    def keep(ctx: Any, inputs: Sequence[Any], outputs: Any) -> Sequence[MaybeTensor]:
        a, b, ctx.semiring, seeds, with_indices = inputs
        ctx.mark_non_differentiable(*outputs[2 if ctx.semiring == "log" else 1 :])
        return _kept_trace(a, b, seeds, with_indices, Traced(*outputs))

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], *grads: Any) -> Sequence[MaybeTensor]:
        grad = add(*grads[:2]) if ctx.semiring == "log" else grads[0]
        return () if grad is None else _gradients(ctx.semiring, kept, grad, ctx.needs_input_grad[:2])

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], *tangents: Any) -> Any:
        a, b, value, *record, indices, seeds = kept
        if ctx.semiring != "log":
            return _Route(a, b, value, indices, seeds, ctx.semiring).change(*tangents[:2]), *[None] * 5
        total = torch.zeros_like(value)
        for side in (0, 1):
            if tangents[side] is not None:
                factors = _replaced((None, None, None), side, tangents[side])
                total = total + _marginals((a, b, value), record, factors, (False, False, True))[2]
        return total.to(a.dtype, copy=True), total, *[None] * 4

    @classmethod
    def vmap(cls, call: Call, size: int, in_dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        # Each product has its own seed, so samples cannot be folded together.
        rule = _fold_mapped_axis if None in in_dims[:2] and arguments[3] is None else super().vmap
        return rule(call, size, in_dims, *arguments)


class _Route:
    """The term that each output passes its derivatives through."""

    def __init__(
        self, a: Tensor, b: Tensor, value: Tensor, indices: MaybeTensor, seeds: MaybeTensor, semiring: str
    ) -> None:
        if indices is None:
            indices = Traced(*TracedProduct.call(a.detach(), b.detach(), semiring, seeds, True)).indices
        self.operands, self.multiplies = (a, b), semiring == "max_times"
        self.live, self.indices = (indices >= 0) & ~value.isinf(), indices.clamp(min=0)

    def take(self, side: int, source: Tensor) -> Tensor:
        """Each output's entry of an array that is shaped like operand `side`."""
        if source.numel() == 0:
            return torch.zeros_like(self.live, dtype=source.dtype)
        return torch.where(self.live, source.gather(2 - side, self.indices), 0)

    def change(self, *directions: MaybeTensor) -> Tensor:
        """The derivative of each output along these changes to a and b."""
        total = torch.zeros_like(self.live, dtype=self.operands[0].dtype)
        for side, direction in enumerate(directions):
            if direction is not None:
                slope = self.take(1 - side, self.operands[1 - side]) if self.multiplies else 1
                total = total + self.take(side, direction) * slope
        return total


class RouteGradient(Operator):
    """The gradient of a selection or a sample. It is linear in `grad`, and for "max_times" in the operands."""

    op = ops.route_gradient.default

    @staticmethod
    def fake(*arguments: Any) -> Any:
        a, b, *_, want_a, want_b, _ = arguments
        return tuple(_fake_output(flag, a, x.shape[1], x.shape[2], a.dtype) for x, flag in [(a, want_a), (b, want_b)])

    @staticmethod
    def keep(ctx: Any, inputs: Sequence[Any], outputs: Any) -> Sequence[MaybeTensor]:
        ctx.semiring, *ctx.wanted, ctx.deterministic = inputs[6:]
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, ctx.wanted, strict=True) if not flag))
        return inputs[:6]

    @staticmethod
    def _again(ctx: Any, kept: Sequence[Any], replacements: Sequence[MaybeTensor], wanted: Sequence[bool]) -> Any:
        """The operator with other values for a, b and grad. A None among them is zero."""
        leading = [torch.zeros_like(old) if new is None else new for old, new in zip(kept, replacements, strict=False)]
        results = RouteGradient.call(*leading, *kept[3:], ctx.semiring, *wanted, ctx.deterministic)
        return [result if flag else None for result, flag in zip(results, wanted, strict=True)]

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], *grads: Any) -> Sequence[MaybeTensor]:
        a, b, grad, value, indices, seeds = kept
        directions = [direction if flag else None for direction, flag in zip(grads, ctx.wanted, strict=True)]
        to_operands = [None, None]
        if ctx.semiring == "max_times":
            to_operands = RouteGradient._again(ctx, kept, (*directions, grad), ctx.needs_input_grad[:2])
        if not ctx.needs_input_grad[2]:
            return to_operands
        return *to_operands, _Route(a, b, value, indices, seeds, ctx.semiring).change(*directions)

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], *tangents: Any) -> Any:
        a, b, grad = kept[:3]
        total = RouteGradient._again(ctx, kept, (a, b, tangents[2]), ctx.wanted)
        if ctx.semiring == "max_times":
            total = map(add, total, RouteGradient._again(ctx, kept, (*tangents[:2], grad), ctx.wanted))
        return tuple(total)


# The sides of a log product are a, b and the result. A weight is exp(a + b - result).
_SIDES = range(3)
_SIGNS = (1, 1, -1)


def _replaced(values: Sequence[MaybeTensor], side: int, value: MaybeTensor) -> list[MaybeTensor]:
    return [value if index == side else old for index, old in enumerate(values)]


def _times(value: Tensor, factor: MaybeTensor) -> Tensor:
    return value if factor is None else value * factor


def _marginals(
    scores: Sequence[Tensor], record: Sequence[Tensor], factors: Sequence[MaybeTensor], wanted: Sequence[bool]
) -> list[Any]:
    results = LogMarginals.call(*scores, *factors, *record, *wanted)
    return [result if flag else None for result, flag in zip(results, wanted, strict=True)]


class LogMarginals(Operator):
    """`log_marginals` of sparring/matmul.h.

    Each result sums the weights times the other two sides' factors, so each of its derivatives is another such sum.
    """

    op = ops.log_marginals.default

    @staticmethod
    def fake(*arguments: Any) -> Any:
        return tuple(
            _fake_output(flag, score, score.shape[1], score.shape[2], score.dtype)
            for score, flag in zip(arguments[:3], arguments[9:], strict=True)
        )

    @staticmethod
    def keep(ctx: Any, inputs: Sequence[Any], outputs: Any) -> Sequence[MaybeTensor]:
        ctx.wanted = inputs[9:]
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, ctx.wanted, strict=True) if not flag))
        return *inputs[:9], *outputs

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], *grads: Any) -> Sequence[MaybeTensor]:
        scores, factors, record, results = kept[:3], kept[3:6], kept[6:9], kept[9:]
        needs_score, needs_factor = ctx.needs_input_grad[:3], ctx.needs_input_grad[3:6]
        to_scores: list[MaybeTensor] = [None] * 3
        to_factors: list[MaybeTensor] = [None] * 3
        for side in _SIDES:
            if grads[side] is None or not ctx.wanted[side]:
                continue
            wanted = [other != side and (needs_score[other] or needs_factor[other]) for other in _SIDES]
            if any(wanted):
                sums = _marginals(scores, record, _replaced(factors, side, grads[side]), wanted)
                to_factors = list(map(add, to_factors, sums))
            if needs_score[side]:
                to_scores[side] = grads[side] * results[side]
        for side, total in enumerate(to_factors):
            if needs_score[side] and total is not None:
                to_scores[side] = add(to_scores[side], _times(total, factors[side]))
        signed = [x if x is None or sign > 0 else -x for x, sign in zip(to_scores, _SIGNS, strict=True)]
        return *signed, *(total if flag else None for total, flag in zip(to_factors, needs_factor, strict=True))

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], *tangents: Any) -> Any:
        scores, factors, record, results = kept[:3], kept[3:6], kept[6:9], kept[9:]
        totals = [torch.zeros_like(result) if flag else None for result, flag in zip(results, ctx.wanted, strict=True)]
        for side in _SIDES:
            change = tangents[3 + side]
            if tangents[side] is not None:
                signed = tangents[side] * _SIGNS[side]
                change = add(change, _times(signed, factors[side]))
                if ctx.wanted[side]:
                    totals[side] = totals[side] + signed * results[side]
            wanted = [flag and other != side for other, flag in enumerate(ctx.wanted)]
            if change is not None and any(wanted):
                totals = list(map(add, totals, _marginals(scores, record, _replaced(factors, side, change), wanted)))
        return tuple(totals)
