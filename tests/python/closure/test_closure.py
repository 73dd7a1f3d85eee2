"""Closures, their predecessors and their gradients, element by element."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import grad

import graphs
from cases import layouts
from graphs import CLOSURES, GRAPH_SHAPES, follow, graph
from reference import EMPTY, FLOATS, INF, NAN, assert_exact, assert_same, relaid
from sparring import closure

pytestmark = pytest.mark.usefixtures("device")
each_shape = pytest.mark.parametrize("shape", GRAPH_SHAPES.values(), ids=GRAPH_SHAPES)


def check(a, semiring):
    out, want = closure(a, semiring), graphs.closure(a, semiring)
    assert out.dtype == a.dtype
    assert_exact(out, want) if semiring == "log" else assert_same(out, want.to(a.dtype))


def check_paths(a, semiring, tolerance=0.0):
    lengths, before = closure(a, semiring, return_predecessors=True)
    assert_same(lengths, closure(a, semiring))
    assert torch.equal(before == -1, lengths.isinf() | torch.eye(a.shape[-1], dtype=torch.bool))
    walked = follow(a, before).to(a.dtype)
    torch.testing.assert_close(walked[before >= 0], lengths[before >= 0], rtol=tolerance, atol=tolerance)


@each_shape
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("semiring", CLOSURES)
def test_values(semiring, dtype, shape):
    check(graph(semiring, *shape, share=3 / shape[1], dtype=dtype), semiring)


@given(
    semiring=st.sampled_from(CLOSURES),
    dtype=st.sampled_from(FLOATS),
    shape=st.tuples(st.integers(0, 3), st.integers(0, 140)),
    share=st.sampled_from([0, 0.02, 0.3, 1]),
    layout=layouts,
)
def test_anything(semiring, dtype, shape, share, layout):
    torch.manual_seed(sum(shape))
    a = relaid(graph(semiring, *shape, share, dtype), layout)
    check(a, semiring)
    if semiring.endswith("plus"):
        check_paths(a, semiring)


@each_shape
@pytest.mark.parametrize("share", [0.02, 0.5])
@pytest.mark.parametrize("semiring, sign", [("min_plus", 1), ("max_plus", -1)])
def test_predecessors_with_negative_edges_and_cycles_of_length_zero(semiring, sign, share, shape):
    height = torch.randint(9, (shape[1],))
    a = (graph("min_plus", *shape, max(share, 2 / shape[1])) / 10).floor() + height[:, None] - height
    check_paths(sign * a, semiring)


@each_shape
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_predecessors_where_rounding_hides_edges(dtype, shape):
    a = torch.rand(shape[0], shape[1], shape[1], dtype=dtype)
    a = torch.where(torch.rand_like(a) < 0.5, a * 1e-20, a).masked_fill(torch.rand_like(a) > 3 / shape[1], INF)
    check_paths(a, "min_plus", 50 * torch.finfo(dtype).eps)


def test_predecessors_of_a_graph_of_zeros():
    check_paths(torch.zeros(2, 70, 70), "min_plus")


@each_shape
@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("semiring", ["min_plus", "max_plus"])
def test_gradients_go_to_the_edges_of_the_paths(semiring, dtype, shape):
    a = graph(semiring, *shape, share=4 / shape[1], dtype=dtype).requires_grad_()
    seed = torch.randint(-3, 4, a.shape).to(dtype)
    out, before = closure(a, semiring, return_predecessors=True)
    wide = a.detach().double().requires_grad_()
    want = grad(follow(wide, before), wide, seed.double())[0].to(dtype)
    assert_same(grad(out, a, seed)[0], want)
    assert_same(grad(closure(a, semiring), a, seed)[0], want)


@pytest.mark.parametrize("shape", [*GRAPH_SHAPES.values(), (9, 180), (1, 530)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_log_gradients_are_expected_edge_counts(dtype, shape):
    a = graph("log", *shape, share=0.5, dtype=dtype).requires_grad_()
    seed, wide = torch.rand_like(a), a.detach().double().requires_grad_()
    totals = torch.linalg.inv(torch.eye(shape[1]) - wide.exp())
    out = closure(a, "log")
    want = grad(totals.masked_fill(out.isinf(), 1).log(), wide, seed.double())[0]
    torch.testing.assert_close(
        grad(out, a, seed)[0].double(), want, rtol=2e-4 if dtype.itemsize == 4 else 1e-8, atol=1e-9
    )


@pytest.mark.parametrize("nodes", [30, 200])
def test_log_and_its_gradient_do_not_underflow(nodes):
    a = torch.full((nodes, nodes), -INF).diagonal_scatter(torch.full((nodes - 1,), -512.0), 1).requires_grad_()
    out = closure(a, "log")
    assert_exact(out, graphs.closure(a.detach(), "log"))
    starts = torch.arange(1, nodes)
    want = torch.diag_embed((starts * (nodes - starts)).float(), 1)
    # The totals have few digits left for the weights.
    torch.testing.assert_close(grad(out, a, torch.ones_like(out))[0], want, rtol=0.02, atol=0)


@each_shape
@pytest.mark.parametrize("semiring", CLOSURES)
@pytest.mark.parametrize("place", [(0, 0), (0, -1), (-1, 0), (-1, -1), (-1, -2)], ids=str)
def test_a_nan_edge_spoils_its_own_graph(place, semiring, shape):
    a = graph(semiring, 3, shape[1], share=0.01)
    want = closure(a, semiring)
    a[0, place[0], place[1]] = NAN
    a[2, place[0], place[1]] = NAN if semiring == "max_min" else -EMPTY[semiring]
    want[0], want[2] = NAN, NAN
    # A log product chooses its tier for the whole batch.
    torch.testing.assert_close(closure(a, semiring), want, rtol=2e-6 * (semiring == "log"), atol=0, equal_nan=True)
    if semiring.endswith("plus"):
        assert (closure(a, semiring, return_predecessors=True)[1][::2] == -1).all()


@each_shape
@pytest.mark.parametrize("semiring, edge", [("min_plus", -1), ("max_plus", 1), ("log", 0.001)])
def test_a_cycle_that_never_settles(semiring, edge, shape, device):
    nodes = shape[1]
    a = torch.full((2, nodes, nodes), EMPTY[semiring])
    a[:, 0], cycle = 0, [2, nodes - 2, 3]
    a[:, 0, 0], a[1, cycle, cycle[1:] + cycle[:1]] = EMPTY[semiring], edge
    if device == "cuda":
        out = closure(a, semiring)
        assert out[1].isnan().all()
        assert torch.equal(out[0], closure(a[0], semiring))
    else:
        with pytest.raises((ValueError, RuntimeError), match=rf"cycle.* node ({'|'.join(map(str, cycle))}) of graph 1"):
            closure(a, semiring)


@pytest.mark.parametrize("semiring", ["min_plus", "log"])
def test_repeatable(semiring):
    a = (graph("log", 2, 200, share=0.2) * (1 if semiring == "log" else -1)).requires_grad_()
    seed = torch.randn_like(a)
    assert_same(*([(out := closure(a, semiring)).detach(), *grad(out, a, seed)] for _ in range(2)))


def test_many_graphs():
    a = graph("min_plus", 70_001, 3, share=0.5)
    check(a, "min_plus")
    check_paths(a, "min_plus")


@pytest.mark.parametrize("shape", [(3, 50), (1, 100), (5, 300)], ids=str)
def test_a_log_sum_near_divergence(shape):
    edges = torch.randn(*shape, shape[1]).log_softmax(-1) - 1e-3
    want = torch.linalg.inv(torch.eye(shape[1]).double() - edges.double().exp()).log()
    torch.testing.assert_close(closure(edges, "log").double(), want, rtol=0, atol=2e-4)


@pytest.mark.parametrize("others", [INF, 1.0])
def test_predecessors_on_a_shuffled_line_of_length_0(others):
    line = torch.randperm(300)
    a = torch.full((300, 300), others)
    a[line[1:], line[:-1]] = a[line[:-1], line[1:]] = 0
    lengths, before = closure(a, "min_plus", return_predecessors=True)
    places = torch.arange(300)
    towards = line[(places + (places[:, None] - places).sign()).clamp(0, 299)].fill_diagonal_(-1)
    assert not lengths.any()
    assert torch.equal(before[line][:, line], towards)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1500), (300, 90)], ids=str)
@pytest.mark.parametrize("semiring", ["min_plus", "log"])
def test_memory_stays_within_six_times_the_input(semiring, shape, device):
    if device != "cuda":
        pytest.skip("only CUDA's allocator keeps a peak")
    a = graph(semiring, *shape).requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    closure(a, semiring).sum().backward()
    predecessors = 0 if semiring == "log" else 8 * a.numel()
    assert torch.cuda.max_memory_allocated() - held - predecessors <= 5 * a.nbytes
