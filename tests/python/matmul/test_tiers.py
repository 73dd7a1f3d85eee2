"""Log products whose outputs the first tier cannot certify: wide scores and finite masks."""

import math

import pytest
import torch
from torch.autograd import grad

import reference
from reference import INF, NAN, assert_exact, assert_gradient, assert_same, operands, relaid
from remembered import remembered
from sparring import matmul

pytestmark = pytest.mark.usefixtures("device")

# The GPU's tiles, its shallow kernel, and tiles split along the depth.
SHAPES = [(2, 170, 150, 165), (3, 133, 70, 90), (1, 40, 270, 1030)]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
LOWEST = torch.finfo(torch.float32).min


def masked(shape, masks, adds=False, scale=1.0, dtype=torch.float32):
    """Few enough scores are left that outputs have terms under no mask, one, or both."""
    a, b = operands(shape, scale=scale)
    a[:, 1], b[..., 2] = a[:, 1] + 7, b[..., 2] - 9
    for scores, mask in zip((a, b), masks, strict=True):
        hidden = torch.rand(scores.shape) > 0.8 * shape[2] ** -0.5
        hidden[:, 3], hidden[..., 3] = True, True
        if mask is not None:
            scores[hidden] = mask + scores[hidden] * adds
    return a.to(dtype), b.to(dtype)


def gradients(a, b, seed, function=matmul):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    return grad(function(a, b, "log"), (a, b), seed)


@remembered
def defined_gradients(a, b, seed):
    """For each operand, its gradient and the summed sizes of the contributions."""
    scores = reference.terms(a, b, "log")
    shares = scores.softmax(-2).masked_fill_(scores.amax(-2, keepdim=True).isinf(), 0).mul_(seed.double().unsqueeze(-2))
    wanted = shares.sum(-1), shares.sum(-3)
    return wanted, (shares.abs_().sum(-1), shares.sum(-3))


def check_gradients(a, b, seed, slack=1, function=matmul):
    # A weight below 2^-36 may count as 0.
    dropped = seed.double().abs() * 2.0**-36 / 2e-4
    floors = dropped.sum(-1, keepdim=True), dropped.sum(-2, keepdim=True)
    for got, want, size, floor in zip(
        gradients(a, b, seed, function), *defined_gradients(a, b, seed), floors, strict=True
    ):
        assert_gradient(got, want, slack * size + floor)


def seed_for(a, b):
    return torch.randn(*a.shape[:-1], b.shape[-1]).to(a.dtype)


@each_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [17, 30, 100, 250, 1000])
def test_wide_scores(scale, dtype, shape):
    a, b = operands(shape, dtype, scale)
    assert_exact(matmul(a, b, "log"), reference.product(a, b, "log"))
    check_gradients(a, b, seed_for(a, b), max(1, scale / 25))


@each_shape
@pytest.mark.parametrize("layout", reference.LAYOUTS)
def test_wide_scores_with_special_values(layout, shape):
    a, b = operands(shape, scale=60)
    a[torch.rand(a.shape) < 0.7], b[torch.rand(b.shape) < 0.7] = -INF, -INF
    a[0, 5], b[0, :, 6] = -INF, -INF
    check_gradients(relaid(a, layout), relaid(b, layout), relaid(seed_for(a, b), layout), 3)
    a[0, 7, 1], a[0, 8, 2], b[-1, 3, 9], b[-1, 4, 10] = NAN, INF, NAN, INF
    assert_exact(matmul(relaid(a, layout), relaid(b, layout), "log"), reference.product(a, b, "log"))


@pytest.mark.parametrize("offset", [0, 3e4, 1e7])
def test_deep_single_terms_whose_shifts_cancel(offset):
    """The tolerance is at its tightest where the true value is near 0."""
    a, b = torch.full((2, 200, 32), -INF)
    a[:, 0], b[:, 1] = torch.rand(2, 200) * 450
    a[:, 2], b[:, 2] = torch.randn(2, 200)
    a, b = a + offset, b.T - offset
    assert_exact(matmul(a, b, "log"), reference.product(a, b, "log"))


MASKS = [
    (-1e4, -1e4),
    (-1e9, -1e9),
    (-1e3, -1e3),
    (-1e4, -1e9),
    (-1e5, -1e4),
    (-1e4, -10_100),
    (-1e4, -10_300),
    (-1e4, -INF),
    (-INF, -1e9),
    (-1e4, None),
    (-1e30, -1e30),
    (LOWEST, LOWEST),
]


@each_shape
@pytest.mark.parametrize("adds, scale", [(False, 1), (True, 8), (True, 40)])
@pytest.mark.parametrize("masks", MASKS, ids=str)
def test_finite_masks(masks, adds, scale, shape):
    a, b = masked(shape, masks, adds, scale)
    out = matmul(a, b, "log")
    assert_exact(out, reference.product(a, b, "log"))
    seed = seed_for(a, b).abs()
    check_gradients(a, b, seed * (out > -700), 3)
    # Under a mask, float32 has too few digits to say which weights are right.
    to_a, to_b = gradients(a, b, seed)
    passed = seed.double() * out.isfinite()
    torch.testing.assert_close(to_a.double().sum(-1), passed.sum(-1), rtol=2e-4, atol=0)
    torch.testing.assert_close(to_b.double().sum(-2), passed.sum(-2), rtol=2e-4, atol=0)
    torch.testing.assert_close(to_a.double().sum(-2), to_b.double().sum(-1), rtol=2e-4, atol=1e-6)


@each_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("masks", [(-1e4, -1e4), (-3e3, -1e4)], ids=str)
def test_gradients_under_a_mask(masks, dtype, shape):
    a, b = masked(shape, masks, adds=True, dtype=dtype)
    assert_exact(matmul(a, b, "log"), reference.product(a, b, "log"))
    check_gradients(a, b, seed_for(a, b), 15)


@each_shape
def test_scores_that_the_sample_misses(shape):
    """A few scores lie between the levels, above the lower one, and far below it."""
    a, b = masked(shape, (-1e4, -1e4))
    for n, score in enumerate([-150, -240, -400, -4999, -5001, -9800, -9950, -10_200, -2e4]):
        a[:, 10 + n, n], b[:, 20 + n, n] = score, score
    assert_exact(matmul(a, b, "log"), reference.product(a, b, "log"))
    check_gradients(a, b, seed_for(a, b), 15)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_gradients_of_any_size(size):
    a, b = operands(SHAPES[0], scale=70)
    seed = seed_for(a, b)
    for got, want in zip(gradients(a, b, seed * size), gradients(a, b, seed), strict=True):
        torch.testing.assert_close(got / size, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("masks", [None, (-3e3, -3e3)], ids=str)
def test_second_order(masks):
    pair = operands(SHAPES[1], scale=40) if masks is None else masked(SHAPES[1], masks)
    seed, directions = seed_for(*pair), [torch.randn_like(x) for x in pair]
    results = []
    for function, dtype in [(matmul, torch.float32), (reference.product, torch.float64)]:
        leaves = [x.detach().to(dtype).requires_grad_() for x in (*pair, seed)]
        first = grad(function(*leaves[:2], "log"), leaves[:2], leaves[2], create_graph=True)
        results.append(grad(first, leaves, [x.to(dtype) for x in directions]))
    torch.testing.assert_close(*results, rtol=2e-3, atol=5e-3, check_dtype=False)


@pytest.mark.parametrize("masks", [None, (-3e3, -3e3)], ids=str)
def test_the_backward_pass_may_have_another_shape(masks):
    """vmap joins the rows and the columns of the forward pass, and then takes each output's gradient on its own."""
    a, b = (x[0] for x in (operands(SHAPES[1], scale=40) if masks is None else masked(SHAPES[1], masks)))
    each_pair = torch.vmap(torch.vmap(torch.func.grad(lambda x, y: matmul(x, y, "log")), (None, 1)), (0, None))
    want = reference.terms(a, b, "log").softmax(-2).mT
    torch.testing.assert_close(each_pair(a, b).double(), want, rtol=1e-3, atol=1e-8)


@each_shape
def test_repeatable(shape):
    a, b = masked(shape, (-1e4, -1e9), scale=5)
    seed = seed_for(a, b)
    assert_same(matmul(a, b, "log"), matmul(a, b, "log"))
    assert_same(gradients(a, b, seed), gradients(a, b, seed))


@pytest.mark.parametrize("depth", [96, 256, 1500])
@pytest.mark.parametrize("side", [144, 400])
def test_the_worst_split_beside_terms_that_truncate(side, depth):
    """The leading factors lose the most that bf16x3 can, and equal small terms each lose their last bits."""
    worst = math.log(1 + 2**-8 - 2**-16 - 2**-17 - 2**-22) - 40 * math.log(2)
    a, b = (worst - torch.linspace(4, 10, side)[:, None].repeat(1, depth) for _ in range(2))
    a[:, 0], b[:, 0] = worst, worst
    a[:, -2], b[:, -2], a[:, -1], b[:, -1] = 0, -INF, -INF, 0
    a = a - 2 * worst
    want = (a.double().exp() @ b.double().exp().T).log()
    assert_exact(matmul(a, b.T.repeat(8, 1, 1), "log")[-1], want)
