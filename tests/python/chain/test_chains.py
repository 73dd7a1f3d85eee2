"""The chains' values and first derivatives."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import chains
from cases import layouts
from chains import CHAIN_SHAPES, FLOAT_NAMES, arguments, changed, with_gradients
from reference import FLOATS, INF, NAN, assert_same, relaid
from sparring import Banded, chain


def assert_matches(made, scale=1.0):
    """Each step may add the log product's error, at the size of the scores that meet in it."""
    got, seed = with_gradients(chain.log_partition, made)
    want = chains.defined("log_partition", made, seed)
    dtype = made["emissions"].dtype
    assert seed.dtype == torch.promote_types(dtype, torch.float32)
    steps, rounding = made["emissions"].shape[1], torch.finfo(dtype).eps
    error = (1e-13 if seed.dtype == torch.float64 else 2e-6) * (2 + scale) * (steps + 1) ** 0.5
    torch.testing.assert_close(got["total"].double(), want["total"], rtol=torch.finfo(seed.dtype).eps, atol=error)
    for name in got.keys() - {"total"}:
        assert got[name].dtype == dtype
        torch.testing.assert_close(
            got[name].double(),
            want[name],
            rtol=rounding + 4 * error,
            atol=1e-7,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    weights = want["emissions"] / seed[:, None, None]
    torch.testing.assert_close(chain.marginals(**made).double(), weights, rtol=rounding + 4 * error, atol=1e-7)
    assert_same(chain.log_partition(**made), got["total"])


def assert_best_paths(made):
    """Whole numbers make every sum exact, and ties common."""
    made = changed(made, torch.round)
    score, path = chain.viterbi(**made)
    want = chains.viterbi(**made)
    assert_same((score, path), (want[0].to(score.dtype), want[1]))
    drawn = chain.sample(**made, num_samples=2)
    assert torch.equal(drawn >= 0, (path >= 0).expand_as(drawn))
    if made["emissions"].shape[2]:
        others = torch.arange(made["emissions"].shape[2]) != drawn[0, ..., None]
        only = chain.log_partition(**{**made, "emissions": made["emissions"].masked_fill(others, -INF)})
        assert torch.equal(only > -INF, score > -INF)


@pytest.mark.parametrize("name", CHAIN_SHAPES)
@pytest.mark.parametrize(
    "dtype, scale, forbidden, masked",
    [
        (torch.float32, 1, 0, 0),
        (torch.float32, 25, 0.3, 0.25),
        (torch.float32, 300, 0.9, 0.25),
        (torch.float64, 400, 0.2, 0.4),
    ],
)
def test_every_kernel(device, name, dtype, scale, forbidden, masked):
    made = arguments(CHAIN_SHAPES[name], dtype, scale, forbidden, masked)
    assert_matches(made, scale)
    assert_best_paths(made)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(3001, 17, 3, None), (1501, 140, 7, (1501, 1)), (801, 27, 13, None), (400, 41, 19, None), (400, 67, 31, (400, 1))],
)
@pytest.mark.parametrize("scale, forbidden, masked", [(1, 0, 0), (25, 0.3, 0.25), (300, 0.9, 0.25)])
def test_walks_that_make_their_own_gradients(shape, scale, forbidden, masked):
    """They take many sequences, which here end, or begin, at every step."""
    with torch.device("cuda"):
        made = arguments((*shape, None), torch.float32, scale, forbidden, masked)
        spans = torch.arange(shape[1]) < (torch.arange(shape[0]) % (shape[1] + 1))[:, None]
        spans[::3] = spans[::3].flip(1)
        assert_matches({**made, "mask": made["mask"] & spans} if masked else made, scale)


@pytest.mark.parametrize("sequences", [3, 4000])
@pytest.mark.parametrize("score", [-1e9, torch.finfo(torch.float32).min / 32])
def test_huge_transitions_share_out_each_step(device, sequences, score):
    transitions = torch.full((8, 8), score, requires_grad=True)
    chain.log_partition(torch.zeros(sequences, 20, 8), transitions).sum().backward()
    torch.testing.assert_close(transitions.grad, torch.full((8, 8), sequences * 19 / 64), rtol=1e-4, atol=0)


@given(
    sizes=st.tuples(st.integers(0, 5), st.sampled_from([0, 1, 2, 3, 9, 35]), st.sampled_from([1, 2, 5, 16, 33])),
    dtype=st.sampled_from(FLOATS),
    band=st.sampled_from([None, None, (0, 0), (2, 1), (-1, 3), (40, -38)]),
    data=st.data(),
)
def test_any_shape_and_strides(device, sizes, dtype, band, data):
    torch.manual_seed(0)
    leading = data.draw(st.sampled_from([None, *itertools.product([1, sizes[0]], [1, max(sizes[1] - 1, 0)])]))
    made = arguments(
        (*sizes, leading, band), dtype, 3, data.draw(st.sampled_from([0, 0.5])), data.draw(st.sampled_from([0, 0.5]))
    )
    for name in data.draw(st.sets(st.sampled_from(["initial", "final"]))):
        del made[name]
    made = changed(made, lambda value: relaid(value, data.draw(layouts)))
    if made["emissions"].numel():
        assert_matches(made, 3)
    else:
        assert not any(value.any() for value in with_gradients(chain.log_partition, made)[0].values())
    assert_best_paths(made)


@pytest.mark.parametrize("states", [20, 100, 300])
def test_a_path_far_below_the_rest_comes_back(device, states):
    """The states never meet, and the one that ends best falls 1000 behind first."""
    emissions, transitions = torch.zeros(1, 20, states), torch.full((states, states), -INF).fill_diagonal_(0)
    emissions[0, :10, 3], emissions[0, 10:, 3] = -100, 101
    want = torch.tensor([states - 1 + torch.e**10], dtype=torch.float64).log().float()
    for form in (transitions, Banded.from_dense(transitions, 1, 1)):
        torch.testing.assert_close(chain.log_partition(emissions, form), want)
        assert chain.viterbi(emissions, form)[1].tolist() == [[3] * 20]


@pytest.mark.parametrize("name", ["eighths_of_a_warp", "warp", "block_of_pairs", "cluster", "steps", "band", "grid"])
@pytest.mark.parametrize("special", [NAN, INF, -INF])
def test_a_special_value_stays_in_its_sequence(device, name, special):
    made = arguments(CHAIN_SHAPES[name], masked=0)
    want, seed = with_gradients(chain.log_partition, made)
    made["emissions"][1, 2, slice(None) if special < 0 else 2] = special
    got, _ = with_gradients(chain.log_partition, made, seed)
    is_nan = special != -INF
    want["total"][1], want["emissions"][1] = (NAN, NAN) if is_nan else (-INF, 0)
    assert_same(got["total"], want["total"])
    if name != "band" or not is_nan:
        assert_same(got["emissions"], want["emissions"])
    assert is_nan or got["transitions"].isfinite().all()
    score, path = chain.viterbi(**made)
    assert_same(score[1], want["total"][1])
    assert (path[1] == -1).all()


@pytest.mark.parametrize("states", [2, 40])
@pytest.mark.parametrize("drift", [0, 50])
def test_states_that_never_mix_keep_their_odds(device, states, drift):
    """The second half of the steps undoes the first, so each state has the same probability."""
    half = torch.randn(300, 1000, states)[: 300 if states == 2 else 1] * 10 + drift * (torch.arange(states) % 2)
    emissions, stay = torch.cat([half, -half], 1), torch.eye(states).log()
    assert (chain.marginals(emissions, stay) - 1 / states).abs().max() < 3e-5
    torch.testing.assert_close(
        chain.entropy(emissions, stay), torch.tensor(float(states)).log().expand(len(half)), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("name", ["warp", "block", "steps", "band"])
@pytest.mark.parametrize("low", [-1e4, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("function", [chain.log_partition, chain.marginals, chain.entropy])
def test_a_finite_mask_forbids(device, name, low, function):
    made = arguments(CHAIN_SHAPES[name], forbidden=0.2)
    want, seed = with_gradients(function, made)
    assert chain.log_partition(**made).isfinite().all()
    masked = changed(made, lambda scores: scores.masked_fill(scores == -INF, low))
    torch.testing.assert_close(with_gradients(function, masked, seed)[0], want)


@pytest.mark.parametrize(
    "shape", [(3, 2100, 90, None, None), (150, 400, 11, (150, 1), None), (2, 1300, 210, None, None)]
)
def test_gradients_that_come_a_window_at_a_time(device, shape):
    made = arguments(shape, masked=0.05)
    got, seed = with_gradients(chain.log_partition, made)
    first = {name: value[:1] if value.dim() > 1 and len(value) == shape[0] else value for name, value in made.items()}
    want, _ = with_gradients(chains.log_partition, changed(first, torch.Tensor.double), seed[:1])
    torch.testing.assert_close(got["emissions"][:1].double(), want["emissions"], rtol=1e-4, atol=1e-7)
    # Each edge leaves one live step and enters the next.
    visits, edges = got["emissions"].sum((0, 1)), got["transitions"].view(-1, shape[2], shape[2]).sum(0)
    torch.testing.assert_close(edges.sum(1), visits - got["final"].sum(0), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(edges.sum(0), visits - got["initial"], rtol=1e-4, atol=1e-4)


def test_no_states(device):
    emissions, mask = torch.zeros(2, 3, 0), torch.tensor([[True] * 3, [False] * 3])
    assert chain.log_partition(emissions, torch.zeros(0, 0), mask=mask).tolist() == [-INF, 0]
    assert chain.viterbi(emissions, torch.zeros(0, 0), mask=mask)[1].tolist() == [[-1] * 3] * 2


def test_100_000_steps(device):
    emissions, transitions = torch.randn(1, 100_000, 5) * 3 + 50, torch.randn(5, 5) * 3
    wide = emissions.double(), transitions.double()
    torch.testing.assert_close(
        chain.log_partition(emissions, transitions).double(), chain.log_partition(*wide), rtol=2e-7, atol=0
    )
    marginals = chain.marginals(emissions, transitions)
    assert (marginals.sum(-1) - 1).abs().max() < 1e-6
    torch.testing.assert_close(marginals.double(), chain.marginals(*wide), rtol=0, atol=2e-5)


def test_many_sequences_and_many_states(device):
    assert_matches(arguments((70_000, 3, 2, None, None)))
    emissions, band = torch.randn(1, 3, 7000), Banded(torch.randn(7000, 1), 0, 0)
    want = (emissions.sum(1) + 2 * band.data[:, 0]).logsumexp(1)
    torch.testing.assert_close(chain.log_partition(emissions, band), want)


def test_expanded_transitions(device):
    made = arguments((3, 6, 5, None, None))
    assert_matches({**made, "transitions": made["transitions"].expand(3, 5, 5, 5)})


@pytest.mark.parametrize("band", [None, (1, 0)])
def test_whole_paths_are_drawn_by_their_probability(device, band):
    made = arguments((2, 4, 3, (2, 3), band), torch.float32, masked=0)
    made["mask"] = torch.tensor([True, False, True, True]).expand(2, 4)
    drawn = chain.sample(**made, num_samples=40_000)
    assert (drawn[..., 1] == -1).all()
    for path in itertools.product(range(3), repeat=3):
        states = torch.tensor([path[0], -1, *path[1:]])
        only = made["emissions"].masked_fill(torch.arange(3) != states[:, None], -INF)
        want = (chains.log_partition(**{**made, "emissions": only}) - chains.log_partition(**made)).exp()
        share = (drawn == states).all(-1).double().mean(0)
        assert ((share - want).abs() <= 5 * (want / len(drawn)).sqrt() + 3e-5 * (want > 0)).all()


def test_draws_follow_the_generator(device):
    scores = torch.full((2, 50, 40), 1e9), torch.zeros(40, 40)
    first, second = (chain.sample(*scores, generator=torch.Generator(device).manual_seed(3)) for _ in range(2))
    assert torch.equal(first, second)
    assert len(first.unique()) > 25
    assert not torch.equal(first[0, 0], first[0, 1])
    assert not torch.equal(chain.sample(*scores), chain.sample(*scores))


@pytest.mark.glue
def test_an_hmm_agrees_with_hmmlearn(device, peer):
    model = peer("hmmlearn.hmm").CategoricalHMM(6)
    tables = [(torch.randn(shape) * 2).double().softmax(-1) for shape in [(6,), (6, 6), (6, 9)]]
    model.startprob_, model.transmat_, model.emissionprob_ = (table.cpu().numpy() for table in tables)
    symbols = torch.randint(9, (300, 1))
    scores = {
        "emissions": tables[2].log().T[symbols[:, 0]][None],
        "transitions": tables[1].log(),
        "initial": tables[0].log(),
    }
    (total, posterior), (best, path) = (run(symbols.cpu().numpy()) for run in (model.score_samples, model.decode))
    assert chain.log_partition(**scores).item() == pytest.approx(total, rel=1e-12)
    torch.testing.assert_close(chain.marginals(**scores)[0], torch.tensor(posterior))
    assert chain.viterbi(**scores)[0].item() == pytest.approx(best, rel=1e-12)
    assert chain.viterbi(**scores)[1][0].tolist() == path.tolist()


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("emissions", torch.zeros(4, 3), r"emissions: expected 3 axes, \[sequences"),
        ("emissions", torch.zeros(2, 4, 3).long(), "emissions: expected float32"),
        (
            "transitions",
            torch.zeros(3, 4),
            r"transitions: .*\[states, states\] = \(3, 3\) or .* = \(2 or 1, 3 or 1, 3, 3\)",
        ),
        ("transitions", torch.zeros(3, 3, 3), "transitions: expected the shape"),
        ("transitions", torch.zeros(2, 4, 3, 3), "transitions: expected the shape"),
        ("transitions", torch.zeros(3, 3).long(), "transitions: expected float32"),
        ("lengths", [4, 3.5], "lengths: expected an integer"),
        ("lengths", torch.ones(2), "lengths: expected int64"),
        ("lengths", torch.ones(3).long(), r"lengths: expected the shape \[sequences\]"),
        ("lengths", torch.tensor([4, 5]), "lengths: expected 0 to 4, got 5"),
        ("lengths", torch.tensor([-1, 4]), "lengths: expected 0 to 4, got -1"),
        ("initial", torch.zeros(3, 3), r"initial: .*\[states\] = \(3,\) or \[sequences, states\] = \(2, 3\)"),
        ("final", [0.0] * 3, "final: expected a tensor"),
        ("mask", torch.ones(2, 4), "mask: expected bool"),
        ("mask", torch.ones(2, 3).bool(), "mask: expected the shape"),
        ("num_samples", -1, "num_samples: expected 0 or more"),
        ("generator", 3, "generator: expected a torch.Generator"),
    ],
)
def test_bad_arguments(name, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        chain.sample(**{"emissions": torch.zeros(2, 4, 3), "transitions": torch.zeros(3, 3), name: value})


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["warp", "steps", "cluster", "grid"])
def test_a_graph_replays_with_new_scores(name):
    with torch.device("cuda"):
        made, later = (arguments(CHAIN_SHAPES[name]) for _ in range(2))
        _, seed = with_gradients(chain.log_partition, made)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got = with_gradients(chain.log_partition, made, seed)[0], chain.viterbi(**made)
        for key in (*FLOAT_NAMES, "mask"):
            made[key].copy_(later[key])
        graph.replay()
        assert_same(got, (with_gradients(chain.log_partition, later, seed)[0], chain.viterbi(**later)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("states, per_step", [(2, False), (70, False), (3, True), (200, False)])
@pytest.mark.parametrize("sign", [-1, 1])
def test_a_total_that_overflows_keeps_its_gradient(device, dtype, states, per_step, sign):
    emissions = torch.randn(2, 5, states).to(dtype)
    emissions[0] = sign * 0.4 * torch.finfo(dtype).max
    transitions = torch.randn(2, 4 if per_step else 1, states, states)[: 2 if per_step else 1].to(dtype)
    scores = [tensor.requires_grad_() for tensor in (emissions, transitions, torch.zeros(states, dtype=dtype))]
    mask = torch.tensor([[True] * 4 + [False]] * 2)
    for function in (chain.log_partition, lambda *given, **named: chain.viterbi(*given, **named)[0]):
        total = function(*scores[:2], initial=scores[2], mask=mask)
        assert total[0] == sign * torch.inf
        level = function(torch.zeros_like(emissions).requires_grad_(), scores[1], initial=scores[2], mask=mask)
        torch.testing.assert_close(
            *(torch.autograd.grad(own[0], scores[1:], retain_graph=True) for own in (total, level))
        )
        assert torch.autograd.grad(total[1], emissions)[0].float().sum().item() == pytest.approx(4, rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(64, 2000, 20), (32, 500, 130), (16, 256, 1100), (1, 500_000, 8), (2, 40_000, 60)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_stays_near_five_times_the_scores(sizes, dtype):
    """A float32 copy of half types, the saved messages and a second walk's float64 copy make 5 times."""
    scores = [torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in (sizes, sizes[2:] * 2)]
    torch.autograd.grad(chain.log_partition(*scores).sum(), scores)  # cuBLAS keeps its workspace
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_stats()["requested_bytes.all.current"]  # a cached block may be larger than its request
    torch.autograd.grad(chain.log_partition(*scores).sum(), scores)
    times = 5 if dtype == torch.float32 else 5.1
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - held <= times * 4 * sum(
        own.numel() for own in scores
    )


@pytest.mark.parametrize("states", [3, 37])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_rows_of_a_piece_agree_on_its_offsets(device, states, dtype):
    """Large scores move some of the rows far and not others, and from state 0 nothing is possible."""
    emissions, transitions = (torch.randn(size, states, dtype=dtype).mul(500).round() for size in (5000, states))
    transitions[0], emissions[1234] = -INF, 0
    want = chains.viterbi(emissions[None], transitions)
    assert_same(chain.viterbi(emissions[None], transitions), (want[0].to(dtype), want[1]))
    total = chain.log_partition(emissions[None], transitions)
    emissions[1234] = -(2**20)
    torch.testing.assert_close(chain.log_partition(emissions[None], transitions), total - 2**20, rtol=1e-6, atol=0)
