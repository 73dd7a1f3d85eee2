"""The operations by their definitions, and the shapes that reach each kernel."""

import itertools
import math

import torch

from remembered import remembered

INF = math.inf
NAN = math.nan
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SELECTIONS = ["max_plus", "min_plus", "max_times", "max_min"]
SEMIRINGS = ["log", *SELECTIONS, "sample", "real"]
EMPTY = {
    "log": -INF,
    "sample": -INF,
    "max_plus": -INF,
    "max_times": -INF,
    "max_min": -INF,
    "min_plus": INF,
    "real": 0.0,
}

# batch, M, K, N. The names are the GPU's kernels; the same shapes cover the CPU's edges, blocks and threads.
KERNEL_SHAPES = {
    "tiny": (3, 5, 7, 4),
    "tiny_batch": (11_003, 3, 2, 4),
    "short_dots": (45, 1, 21, 1),
    "dot": (2, 1, 40_000, 2),
    "row_vector": (1, 1, 700, 1100),
    "column_vector": (2, 900, 530, 3),
    "outer": (1, 300, 1, 200),
    "small": (611, 19, 21, 18),
    "small_widest": (37, 47, 64, 63),
    "shallow": (2, 150, 133, 121),
    "shallow_widest": (2, 141, 143, 157),
    "fitted": (125, 66, 17, 69),
    "tiles": (2, 170, 74, 180),
    "tiles_fringed": (2, 131, 147, 129),
    "tiles_odd": (1, 577, 35, 531),
    "tiles_packed": (2, 660, 7, 700),
    "tiles_deep": (1, 12, 700, 650),
    "tiles_split": (1, 70, 1301, 50),
    "tiles_tall": (1, 9000, 30, 20),
}


def operands(shape, dtype=torch.float32, scale=1.0):
    batch, rows, depth, columns = shape
    return [(torch.randn(batch, *sides) * scale).to(dtype) for sides in [(rows, depth), (depth, columns)]]


def times(a, b, semiring):
    return {"real": torch.mul, "max_times": torch.mul, "max_min": torch.minimum}.get(semiring, torch.add)(a, b)


def terms(a, b, semiring, dtype=torch.float64):
    """[..., M, K, N]"""
    a, b = a.to(dtype).unsqueeze(-1), b.to(dtype).unsqueeze(-3)
    return times(a, b, semiring)


def log_sum(scores, axis):
    """logsumexp whose infinite results pass no gradient, at any order."""
    if scores.shape[axis] == 0:
        return scores.logsumexp(axis)
    highest = scores.detach().amax(axis, keepdim=True)
    shifted = (scores - highest).masked_fill_(highest.isinf(), 0)
    # exp is slow where it underflows, and a term of e^-700 changes no sum that holds a 1.
    return highest.squeeze(axis) + shifted.clamp_min_(-700).exp_().sum(axis).log()


def select(all_terms, semiring, dtype):
    """The best term rounded to `dtype`, and the lowest k that has it."""
    if all_terms.shape[-2] == 0:
        best = all_terms.sum(-2) + EMPTY[semiring]
        return best.to(dtype), torch.full_like(best, -1, dtype=torch.int64)
    best, first = all_terms.min(-2) if semiring == "min_plus" else all_terms.max(-2)
    best = best.to(dtype)
    return best, torch.where(best.isnan() | (best == EMPTY[semiring]), -1, first)


@remembered
def selection(a, b, semiring):
    """The terms are formed in the type that the product computes in, so the result is exact."""
    return select(terms(a, b, semiring, torch.promote_types(a.dtype, torch.float32)), semiring, a.dtype)


@remembered
def product(a, b, semiring):
    all_terms = terms(a, b, semiring)
    if semiring == "real":
        return all_terms.sum(-2)
    if semiring in ("log", "sample"):
        return log_sum(all_terms, -2)
    return select(all_terms, semiring, torch.float64)[0]


def routed(a, b, semiring, out, indices):
    """A float64 expression with the gradient that these indices call for."""
    live = (indices >= 0) & ~out.isinf()
    left = torch.where(live, a.double().gather(-1, indices.clamp(min=0)), 0)
    right = torch.where(live, b.double().gather(-2, indices.clamp(min=0)), 0)
    return times(left, right, semiring)


def assert_exact(got, want):
    """The documented accuracy of a sum; for half types, one rounding more."""
    rtol, atol = (1e-12, 1e-12) if got.dtype == torch.float64 else (2e-6, 5e-5)
    if got.dtype.itemsize == 2:
        rtol += torch.finfo(got.dtype).eps / 2
    rounded = want.to(got.dtype)
    want = torch.where(rounded.isinf(), rounded.double(), want.double())
    torch.testing.assert_close(got.double(), want, rtol=rtol, atol=atol, equal_nan=True)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def assert_gradient(got, want, size):
    """Each element is within the documented share of `size`, the summed sizes of its contributions."""
    share = 1e-11 if got.dtype == torch.float64 else 2e-4
    floor = 1e-18
    if got.dtype.itemsize == 2:
        share, floor = share + torch.finfo(got.dtype).eps / 2, max(floor, torch.finfo(got.dtype).tiny)
    excess = (got.double() - want).abs() - share * size - floor
    assert got.shape == want.shape
    assert (excess <= 0).all(), f"{(~(excess <= 0)).sum()} elements are wrong, by up to {excess.max()}"


def _within(tensor, width, columns):
    """The same values in those `columns` of rows that are `width` long. The others hold NaN, or 1 if they cannot."""
    wide = tensor.new_full((*tensor.shape[:-1], width), NAN if tensor.is_floating_point() else 1)
    return wide[..., columns].copy_(tensor)


def _swapped(tensor, axis):
    return tensor.transpose(axis, -1).contiguous().transpose(axis, -1)


# Each gives the same values in other memory, for any dtype and one axis or more.
ARRANGEMENTS = {
    "plain": lambda x: x,
    "transposed": lambda x: _swapped(x, max(x.dim() - 2, 0)),
    "unaligned": lambda x: _within(x, x.shape[-1] + 3, slice(1, -2)),
    "strided": lambda x: _within(x, 2 * x.shape[-1], slice(None, None, 2)),
    "first axis innermost": lambda x: _swapped(x, 0),
    "shifted": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
    "in aligned rows": lambda x: _within(x, -(-x.shape[-1] // 16) * 16 + 16, slice(x.shape[-1])),
}
# Those that are tried with each kernel's shape. Random shapes draw from them all.
LAYOUTS = ["plain", "transposed", "unaligned", "strided"]


def relaid(tensor, layout):
    return ARRANGEMENTS[layout](tensor)


# batch, n, then for each operand its (lower, upper), or the free size of a dense one. Named for the GPU's schedules.
BAND_CASES = {
    "strips": (2, 75, (4, 4), (3, 6)),
    "strips_many": (140, 21, (-2, 5), (25, -1)),
    "strips_wide": (1, 110, (16, 16), (20, 33)),
    "diagonals": (1, 150, (9, 2), (-3, 21)),
    "band_tiles": (1, 170, (90, 70), (17, 150)),
    "band_by_dense": (2, 100, (3, 9), 70),
    "dense_by_band": (1, 140, 67, (40, -5)),
    "band_by_vector": (2, 200, (5, 30), 1),
    "vector_by_band": (2, 90, 1, (1, 1)),
}


def band_operands(case, dtype, scale):
    """The two stored operands, and their bands."""
    batch, n, left, right = case
    bands = tuple(side if isinstance(side, tuple) else None for side in (left, right))
    shapes = [(n, sum(left) + 1) if bands[0] else (left, n), (n, sum(right) + 1 if bands[1] else right)]
    return *((torch.randn(batch, *shape) * scale).to(dtype) for shape in shapes), bands


ACTIVATIONS = {
    None: lambda z: z,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
}


def linear(x, weight, bias=None, activation=None):
    z = x.double() @ weight.double().T
    return ACTIVATIONS[activation](z if bias is None else z + bias.double())


def assert_linear_close(got, x, weight, bias=None, activation=None, roundings=0):
    """Within one rounding of the result, plus the drift of a wide sum and `roundings` of each term."""
    unit = torch.finfo(got.dtype).eps / 2
    drift = 1e-15 if got.dtype == torch.float64 else 1e-6
    want = linear(x, weight, bias, activation)
    sizes = linear(x.abs(), weight.abs(), None if bias is None else bias.abs())
    bound = 1.01 * unit * want.abs() + 1.2 * (drift + roundings * unit) * sizes + torch.finfo(got.dtype).tiny * 2 * unit
    assert got.shape == want.shape
    wrong = ~((got.double() - want).abs() <= bound)
    assert not wrong.any(), (
        f"{int(wrong.sum())} wrong; at {wrong.nonzero()[0].tolist()}: {got[wrong][0]} for {want[wrong][0]}"
    )


def random_2_4(rows, columns):
    groups = torch.tensor([[n in pair for n in range(4)] for pair in itertools.combinations(range(4), 2)])
    return groups[torch.randint(len(groups), (rows, -(-columns // 4)))].flatten(1)[:, :columns]
