"""Every public operation behind one interface, beside its float64 definition."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import alignments
import block_layers
import chains
import expert_layers
import graphs
import reference
import structures
from layers import KINDS, Layer
from sparring import (
    Banded,
    align,
    arcs,
    block_sparse_linear,
    chain,
    closure,
    experts,
    masked_linear,
    matmul,
    segments,
    spans,
)


class Operation(NamedTuple):
    ours: Callable
    definition: Callable
    inputs: list  # float tensors
    specials: dict  # the special values that each input may hold, where the result is defined
    is_linear: bool = False
    is_total: bool = False  # its result is float32 for half types


ALL = (reference.INF, -reference.INF, reference.NAN, 0.0)


def _product(semiring, banded, rows, depth, columns, dtype):
    inputs = [torch.randn(2, depth if banded else rows, 4 if banded else depth), torch.randn(depth, columns)]

    def ours(a, b):
        return matmul(Banded(a, 1, 2) if banded else a, b, semiring)

    def definition(a, b):
        if not banded:
            return reference.product(a, b, semiring)
        present = Banded(torch.ones_like(a), 1, 2).to_dense()[..., None] > 0
        terms = reference.terms(Banded(a, 1, 2).to_dense(), b, semiring).masked_fill(
            ~present, reference.EMPTY[semiring]
        )
        if semiring in reference.SELECTIONS:
            return reference.select(terms, semiring, torch.float64)[0]
        return terms.sum(-2) if semiring == "real" else terms.logsumexp(-2)

    return Operation(ours, definition, [value.to(dtype) for value in inputs], {0: ALL, 1: ALL})


def _linear(kind, tokens, columns, rows, dtype):
    layer = Layer(kind, rows, columns, dtype)
    inputs = [torch.randn(tokens, columns).to(dtype), torch.randn(rows).to(dtype)]

    def ours(x, bias, weight=None):
        return layer(x, bias, "relu") if weight is None else masked_linear(x, weight, layer.mask, bias, "relu")

    def definition(x, bias, weight=None):
        dense = layer.dense if weight is None else (weight * layer.mask).to(dtype)
        return reference.linear(x, dense, bias, "relu")

    return Operation(ours, definition, inputs + [layer.weight.nan_to_num()] * (layer.packed is None), {1: ALL}, True)


def _gated(examples, in_size, out_size, dtype):
    made = block_layers.arguments((examples, (3, in_size, 2), (4, out_size, 2)), dtype, empty=0)

    def call(function, *floats):
        return function(**{**made, **dict(zip(block_layers.FLOAT_NAMES, floats, strict=True))}, activation="relu")

    inputs = [made[name] for name in block_layers.FLOAT_NAMES]
    specials = {0: (reference.NAN,), 2: ALL, 3: (0.0,), 4: (0.0, reference.NAN)}
    return Operation(partial(call, block_sparse_linear), partial(call, block_layers.definition), inputs, specials, True)


def _chain_marginals(emissions, transitions, mask):
    with torch.enable_grad():
        emissions = emissions.detach().requires_grad_()
        return torch.autograd.grad(chains.log_partition(emissions, transitions, mask=mask).sum(), emissions)[0]


def _chain(name, sequences, steps, states, dtype):
    mask = torch.rand(sequences, steps) > 0.2
    ours, definition = {
        "log_partition": (chain.log_partition, chains.log_partition),
        "marginals": (chain.marginals, _chain_marginals),
        "viterbi": (lambda *a, **k: chain.viterbi(*a, **k)[0], lambda *a, **k: chains.viterbi(*a, **k)[0]),
    }[name]
    inputs = [torch.randn(sequences, steps, states).to(dtype), torch.randn(states, states).to(dtype)]
    # The definitions follow IEEE arithmetic, and so do not always make NaN of +inf. test_extremes.py has that.
    totals = [value for value in ALL if value != torch.inf]
    specials = {0: ALL[1:2] if name == "marginals" else totals, 1: ALL[1:2]}
    return Operation(
        partial(ours, mask=mask), partial(definition, mask=mask), inputs, specials, is_total=name != "marginals"
    )


def _closure(semiring, batch, nodes, _, dtype):
    lengths = torch.rand(batch, nodes, nodes) + 0.5
    inputs = [((lengths.log_softmax(-1) - 0.3) if semiring == "log" else lengths).to(dtype)]
    specials = {0: (reference.EMPTY[semiring],)}
    return Operation(partial(closure, semiring=semiring), partial(graphs.closure, semiring=semiring), inputs, specials)


def _alignment(name, items, rows, columns, dtype):
    items, columns = min(items, 2), columns + 1
    targets, lengths = torch.randint(1, columns, (items, 3)), (torch.full((items,), rows), torch.full((items,), 3))
    labels = targets.cpu()

    def joined(x):
        return x[..., None, :].expand(*x.shape[:-1], 4, -1)

    ours, definition = {
        "grid": (partial(align.log_partition, right=-1.0), lambda x, _: alignments.grid(x, right=-1.0)),
        "soft_dtw": (align.soft_dtw, lambda x, _: -alignments.grid(-x)),
        "smith_waterman": (lambda x: align.smith_waterman(x, -2, -1), lambda x, _: alignments.local(x, -2, -1)),
        "ctc": (
            lambda x: align.ctc_loss(x.transpose(0, 1), targets, *lengths, reduction="none", fused_log_softmax=True),
            lambda x, own: -alignments.ctc(x.log_softmax(-1), own, 0),
        ),
        "rnnt": (
            lambda x: align.rnnt_loss(joined(x), targets, *lengths, 0, reduction="none"),
            lambda x, own: -alignments.transducer(joined(x).log_softmax(-1), own, 0),
        ),
    }[name]

    def of_each(x):
        return torch.stack([definition(*item) for item in zip(x.cpu(), labels, strict=True)]).to(x.device)

    return Operation(ours, of_each, [torch.randn(items, rows, columns).to(dtype)], {}, is_total=True)


def _structure(name, items, length, labels, dtype):
    items, length, labels = min(items, 2), min(length, 20), min(labels, 12)
    module = {"segments": segments, "spans": spans, "arcs": arcs}[name]
    shapes = (
        [(items, length, labels), (labels, labels), (4, labels)] if name == "segments" else [(items, length, length)]
    )

    def of_each(first, *rest):
        return torch.stack([getattr(structures, name)(torch.logsumexp, own, *rest) for own in first])

    return Operation(
        module.log_partition, of_each, [torch.randn(shape).to(dtype) for shape in shapes], {}, is_total=True
    )


def _experts(tokens, hidden, inner, dtype):
    made = expert_layers.arguments((tokens, hidden, inner, 4, 2), dtype, empty=0)

    def call(function, *floats):
        return function(**{**made, **dict(zip(expert_layers.FLOAT_NAMES, floats, strict=True))})

    inputs = [made[name] for name in expert_layers.FLOAT_NAMES]
    return Operation(partial(call, experts), partial(call, expert_layers.definition), inputs, {}, True)


# Each takes three sizes and a dtype.
OPERATIONS = {
    **{semiring: partial(_product, semiring, False) for semiring in reference.SEMIRINGS},
    **{f"band_{semiring}": partial(_product, semiring, True) for semiring in reference.SEMIRINGS},
    **{kind: partial(_linear, kind) for kind in KINDS},
    "gated": _gated,
    "experts": _experts,
    **{name: partial(_structure, name) for name in ("segments", "spans", "arcs")},
    **{f"closure_{semiring}": partial(_closure, semiring) for semiring in ("min_plus", "log")},
    **{name: partial(_chain, name) for name in ("log_partition", "marginals", "viterbi")},
    **{name: partial(_alignment, name) for name in ("grid", "soft_dtw", "smith_waterman", "ctc", "rnnt")},
}
