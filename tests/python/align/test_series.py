"""DTW from series, beside the definition of a grid on their costs."""

import os
import signal
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import grad

import alignments
from reference import FLOATS, INF, NAN, assert_same
from sparring import align
from sparring._align import series

METRICS = {
    "sqeuclidean": lambda x, y: (x - y).square().sum(-1),
    "euclidean": lambda x, y: (x - y).norm(dim=-1),
    "manhattan": lambda x, y: (x - y).abs().sum(-1),
    "cosine": lambda x, y: 1 - (x / x.norm(dim=-1, keepdim=True) * y / y.norm(dim=-1, keepdim=True)).sum(-1),
}


def costs(x, y, metric="sqeuclidean"):
    return METRICS[metric](x.double()[..., :, None, :], y.double()[..., None, :, :])


def by_stored_costs(x, y, x_lengths, y_lengths, metric="sqeuclidean", gamma=0.0, band=None):
    """All pairs. test_grids.py holds `soft_dtw` to its definition."""
    cost = costs(x[:, None], y[None], metric)
    lengths = torch.stack(torch.broadcast_tensors(x_lengths[:, None], y_lengths[None]), 2)
    return align.soft_dtw(cost.flatten(0, 1), gamma, lengths=lengths.flatten(0, 1), band=band).view(len(x), len(y))


def padded(values, lengths):
    return values.masked_fill((torch.arange(values.shape[1]) >= lengths[:, None])[..., None], NAN)


def assert_all_pairs(counts, steps, features, dtype, is_ragged, **options):
    x, y = (
        torch.randn(count, own, features).to(dtype).requires_grad_() for count, own in zip(counts, steps, strict=True)
    )
    ns, ms = (
        torch.randint(0 if is_ragged else own, own + 1, (count,)) for count, own in zip(counts, steps, strict=True)
    )
    lengths = {"x_lengths": ns[:, None].cpu(), "y_lengths": ms} if is_ragged else {}
    want = by_stored_costs(x, y, ns, ms, **options)
    error = 1e-11 if dtype == torch.float64 else 3e-5
    for is_tracked in (False, True):
        with torch.set_grad_enabled(is_tracked):
            got = align.dtw(padded(x, ns)[:, None], padded(y, ms), **lengths, **options)
        torch.testing.assert_close(got.double(), want, rtol=error, atol=error)
    seed = torch.rand_like(got)
    if dtype.itemsize > 2 or options.get("gamma"):  # half types have ties
        for own, wanted in zip(grad(got, (x, y), seed), grad(want, (x, y), seed.double()), strict=True):
            torch.testing.assert_close(
                own,
                wanted,
                rtol=torch.finfo(dtype).eps,
                atol=10 * error * (1 + wanted.abs().sum().item() / wanted.numel()),
            )


@given(
    counts=st.sampled_from([(1, 1), (1, 3), (5, 4), (37, 1)]),
    steps=st.tuples(*[st.sampled_from([1, 2, 7, 8, 33, 70])] * 2),
    features=st.sampled_from([2, 3, 9]),
    dtype=st.sampled_from(FLOATS),
    is_ragged=st.booleans(),
    metric=st.sampled_from(["sqeuclidean", "euclidean", "cosine"]),
    gamma=st.sampled_from([0, 0, 0.5]),
    band=st.sampled_from([None, None, 0, 3, 20]),
)
def test_any_shape(device, counts, steps, features, dtype, is_ragged, metric, gamma, band):
    assert_all_pairs(counts, steps, features, dtype, is_ragged, metric=metric, gamma=gamma, band=band)


@pytest.mark.parametrize(
    "counts, steps",
    [((3, 3), (301, 260)), ((1, 1), (700, 530)), ((1, 1), (4200, 4190)), ((270, 260), (13, 18)), ((60, 50), (50, 45))],
)
@pytest.mark.parametrize("features, metric", [(1, "sqeuclidean"), (1, "manhattan"), (2, "manhattan")])
@pytest.mark.parametrize("band", [None, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_plain_kernel(device, counts, steps, features, metric, band, dtype):
    """Whole numbers make every sum exact."""
    counts = counts if device == "cuda" else [min(count, 12) for count in counts]
    x, y = (torch.randint(-9, 9, (count, own, features)).to(dtype) for count, own in zip(counts, steps, strict=True))
    ns, ms = (torch.randint(own - 9, own + 1, (count,)) for count, own in zip(counts, steps, strict=True))
    options = {"metric": metric, "band": band}
    got = align.dtw(padded(x, ns)[:, None], padded(y, ms), x_lengths=ns[:, None].cpu(), y_lengths=ms.cpu(), **options)
    assert_same(got.double(), by_stored_costs(x, y, ns, ms, **options))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("gamma", [0, 1.0])
@pytest.mark.parametrize("steps, band", [((5, 6), None), ((150, 171), 4), ((90, 40), None)])
def test_values_and_gradients_are_the_definitions(device, metric, gamma, steps, band):
    x, y = (torch.randn(own, 11, dtype=torch.float64, requires_grad=True) for own in steps)
    got = align.dtw(x, y, gamma=gamma, metric=metric, band=band)
    want = -alignments.grid(-costs(x, y, metric).cpu(), band=band, temperature=gamma).to(device)
    torch.testing.assert_close((got, grad(got, (x, y))), (want, grad(want, (x, y))))


@pytest.mark.parametrize("steps, band", [((6, 9), None), ((140, 131), 3), ((40, 90), None)])
def test_paths_are_viterbis(device, steps, band):
    x, y = (torch.randint(3, (4, own, 1)).float() for own in steps)
    lengths = torch.tensor([steps, [3, steps[1]], [0, 2], [0, 0]])
    got, paths = align.dtw(x, y, x_lengths=lengths[:, 0], y_lengths=lengths[:, 1], band=band, return_path=True)
    best, cells = align.viterbi(-costs(x, y), lengths=lengths, band=band)
    assert got.tolist() == (-best).tolist()
    for path, own in zip(paths, cells, strict=True):
        assert path.tolist() == own.nonzero().tolist() + [[-1, -1]] * (sum(steps) - 1 - int(own.sum()))


@pytest.mark.parametrize("gamma", [0, 0.7])
@pytest.mark.parametrize("steps", [(3, 7), (32, 12), (35, 9), (1, 70)])
def test_a_subsequence_sums_over_stretches(device, gamma, steps):
    x, y = (torch.randn(own, 2, dtype=torch.float64, requires_grad=True) for own in steps)
    starts, ends = torch.triu_indices(steps[1], steps[1])
    stretches = y[(starts[:, None] + torch.arange(steps[1])).clamp(max=steps[1] - 1)]
    each = align.dtw(x, stretches, y_lengths=ends + 1 - starts, gamma=gamma)
    want = -gamma * (-each / gamma).logsumexp(0) if gamma else each.min()
    got = align.dtw(x, y, gamma=gamma, subsequence=True)
    torch.testing.assert_close((got, grad(got, (x, y))), (want, grad(want, (x, y))))


@pytest.mark.parametrize("features", [1, 2])
@pytest.mark.parametrize("stretch", [0, 1, 150])
def test_a_match_may_span_many_pieces(device, features, stretch):
    x, y = torch.randint(99, (3, 1, 21, features)).float(), torch.randint(99, (2, 9000, features)).float()
    y[0, 2500 : 2500 + 21 * stretch] = x[0, 0].repeat_interleave(stretch, 0)
    options = {"subsequence": True, "x_lengths": [[21], [10], [1]], "y_lengths": [9000, 4097]}
    want, paths = align.dtw(x, y, **options, return_path=True)
    assert_same(align.dtw(x, y, **options), want)
    rows, columns = paths[0, 0][paths[0, 0, :, 0] >= 0].T
    assert (rows[0], rows[-1], (x[0, 0, rows] - y[0, columns]).square().sum()) == (0, 20, want[0, 0])
    assert (want[0, 0] == 0) == (stretch > 0)


@pytest.mark.parametrize("metric", list(METRICS)[:3])
@pytest.mark.parametrize("features", [1, 64])
def test_series_far_from_zero(device, metric, features):
    x, y = 1e5 + torch.randn(2, 60, features)
    torch.testing.assert_close(
        align.dtw(x, y, metric=metric).double(), align.soft_dtw(costs(x, y, metric)[None], 0)[0], rtol=1e-5, atol=0
    )
    own = align.dtw(x.requires_grad_(), x.detach(), metric=metric)
    assert own == 0
    assert not grad(own, x)[0].any()


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**70])
def test_a_euclidean_gradient_is_a_direction_at_any_scale(device, scale):
    x, y = torch.randn(5, 3), torch.randn(1, 3)
    scaled = (x * scale).requires_grad_()
    got = grad(align.dtw(scaled, y * scale, metric="euclidean"), scaled)[0]
    torch.testing.assert_close(got, (x - y) / (x - y).norm(dim=1, keepdim=True))


@pytest.mark.parametrize("options", [{}, {"gamma": 1.0}, {"subsequence": True}, {"metric": "euclidean"}])
@pytest.mark.parametrize("steps", [4, 40])
@pytest.mark.parametrize("is_tracked", [False, True])
def test_two_infinities_are_infinitely_far_apart(device, options, steps, is_tracked):
    x, y = torch.randn(2, 40, steps, 2)
    x[:, 1, 0] = y[:, 2, 0] = x[:, 3, 1] = INF
    y[:, 3, 1] = -INF
    got = align.dtw(x.requires_grad_(is_tracked)[:, None], y, **options)
    assert (got == INF).all()
    assert not (is_tracked and grad(got.sum(), x)[0].any())


def test_a_tiny_gamma_is_plain_dtw(device):
    x, y = torch.randn(2, 3, 50, 2)
    for steps in (5, 50):
        soft, hard = (align.dtw(x.requires_grad_()[:, :steps], y[:, :steps], gamma=gamma) for gamma in (1e-39, 0))
        torch.testing.assert_close((soft, grad(soft.sum(), x)), (hard, grad(hard.sum(), x)))


def test_a_zero_vector_is_at_1_from_all(device):
    x = torch.tensor([[[0.0, 0]], [[3, 4]]], requires_grad=True)
    got = align.dtw(x[:, None], x[None], metric="cosine")
    assert got.tolist() == [[1, 1], [1, 0]]
    assert not grad(got.sum(), x)[0].any()


@pytest.mark.parametrize("options", [{}, {"gamma": 1.0}, {"subsequence": True}, {"band": 2}])
@pytest.mark.parametrize("steps", [4, 40])
def test_nan_stays_in_its_own_pairs(device, options, steps):
    x, y = torch.randn(2, 4, steps, 1)
    x[1, 0] = y[2, -1] = NAN
    is_bad = (torch.arange(4) == 1)[:, None] | (torch.arange(4) == 2)
    assert torch.equal(align.dtw(x[:, None], y, **options).isnan(), is_bad)
    got = align.dtw(x.requires_grad_()[:, None], y, y_lengths=steps - 1, **options)
    assert grad(got.sum(), x)[0].isnan().all(2).all(1).tolist() == [False, True, False, False]


def test_broadcasting_and_empty_sides(device):
    x, y = torch.randn(2, 1, 3, 1, 5, 2), torch.randn(4, 3, 2, 6, 2).double()
    want = align.soft_dtw(costs(x, y).flatten(0, 3), 0).view(2, 4, 3, 2)
    torch.testing.assert_close(align.dtw(x, y), want)
    torch.testing.assert_close(align.dtw(x.expand(2, 4, 3, 2, 5, 2), y.mT.contiguous().mT), want)
    prefixes = align.dtw(x[0, 0, 0], y[0, 0], x_lengths=[2, 5])
    torch.testing.assert_close(prefixes[0], align.dtw(x[0, 0, 0, 0, :2], y[0, 0, 0]))
    for shapes, wanted in [
        ([(0, 2), (0, 2)], 0),
        ([(0, 2), (3, 2)], INF),
        ([(4, 0), (3, 0)], 0),
        ([(0, 4, 1), (3, 1)], []),
    ]:
        inputs = [torch.ones(shape, requires_grad=True) for shape in shapes]
        assert align.dtw(*(own.detach() for own in inputs)).tolist() == wanted
        assert not any(own.any() for own in grad(align.dtw(*inputs).sum(), inputs))
    assert isinstance(align.dtw(np.ones((3, 1))[::-1], np.zeros((2, 1)), return_path=True)[1], np.ndarray)


def test_very_many_soft_pairs_go_in_batches(device):
    x = torch.randn(70, 33, 1)
    want = align.dtw(x.requires_grad_()[:, None], x, gamma=1.0)
    assert_same(align.dtw(x.detach()[:, None], x.detach(), gamma=1.0), want.detach())


def test_a_long_call_in_parts_is_the_same(monkeypatch):
    x, y = torch.randn(2, 3, 1, 9, 2, requires_grad=True), torch.randn(2, 1, 5, 8, 2)

    def run():
        out, paths = align.dtw(x, y, y_lengths=[8, 1, 2, 3, 4], return_path=True)
        return out, paths, grad(out.sum(), x)

    want = run()
    monkeypatch.setattr(series, "_WORK_BETWEEN_SIGNALS", 1)
    torch.testing.assert_close(run(), want)


def test_ctrl_c_stops_a_call_that_would_take_days(request):
    # A shell's background job starts with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    x = torch.randn(3000, 8000, 1)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        align.dtw(x[:, None], x)
    timer.join()


@pytest.mark.parametrize(
    "message, shapes, options",
    [
        ("y: .*2 features.*got 3", [(4, 2), (5, 3)], {}),
        (r"x and y: .*\(2, 4, 1\) and \(3, 4, 1\)", [(2, 4, 1), (3, 4, 1)], {}),
        (r"x: .*x\[..., None\]", [(4,), (4, 1)], {}),
        ("metric: .*l7", None, {"metric": "l7"}),
        ("gamma: .*return_path", None, {"gamma": 1.0, "return_path": True}),
        ("gamma: .*-1", None, {"gamma": -1}),
        ("band: .*subsequence", None, {"band": 1, "subsequence": True}),
        ("band: .*-1", None, {"band": -1}),
        ("x_lengths: .*0 to 4, got 9", None, {"x_lengths": [9]}),
        (r"y_lengths: .*\(1,\), got \(2,\)", None, {"y_lengths": [1, 2]}),
    ],
)
def test_bad_arguments_are_named(device, message, shapes, options):
    with pytest.raises(ValueError, match=message):
        align.dtw(*map(torch.ones, shapes or [(1, 4, 2), (5, 2)]), **options)


@pytest.mark.gpu
def test_memory_and_bad_lengths_on_a_gpu():
    def peak_of(run):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    with torch.device("cuda"):
        x, long, grids = (
            torch.randn(1000, 256, 1),
            torch.randn(300_000, 1, requires_grad=True),
            torch.randn(100_000, 16, 16),
        )
        assert peak_of(lambda: align.dtw(x[:, None], x)) < 4 + 16
        assert peak_of(lambda: align.dtw(x[:100, None], x, gamma=1.0)) < 16
        assert peak_of(lambda: align.dtw(long, long.detach() + 1, gamma=1.0, band=3).backward()) < 256
        assert peak_of(lambda: align.marginals(grids)) < 3.1 * grids.nbytes / 2**20
        assert align.dtw(x[:3], x[:3], x_lengths=torch.tensor([-1, 5, 10**10])).isnan().tolist() == [True, False, True]
