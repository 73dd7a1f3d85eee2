"""The grid's five functions, soft-DTW and Smith-Waterman, against their definitions."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import grad

import alignments
from alignments import assert_near, gradients, in_float64
from cases import layouts
from reference import FLOATS, INF, NAN, assert_same, relaid
from sparring import align

# Round the strips of 32 rows and the chunks of 16 steps.
sides = st.sampled_from([1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 48, 64, 65, 75])
MOVES = ("down", "right", "diagonal")


def padded(cells, lengths):
    rows, columns = (torch.arange(size) for size in cells.shape[1:])
    is_live = (rows[:, None] < lengths[:, :1, None]) & (columns < lengths[:, 1:, None])
    return cells.masked_fill(~is_live, NAN)


def each_item(definition, lengths, *cells):
    def corner(own, item, rows, columns):
        return own.expand(cells[0].shape)[item, :rows, :columns] if isinstance(own, torch.Tensor) else own

    return torch.stack(
        [definition(*(corner(own, item, *sizes) for own in cells)) for item, sizes in enumerate(lengths.tolist())]
    )


@st.composite
def grids(draw, dtypes=FLOATS[:2]):
    """Scores with NaN for padding, and their lengths."""
    torch.manual_seed(draw(st.integers(0, 99)))
    rows, columns, scale = draw(sides), draw(sides), draw(st.sampled_from([0.3, 2, 20]))
    lengths = torch.tensor([[rows, columns], [draw(st.integers(1, rows)), draw(st.integers(1, columns))]])
    scores = (torch.randn(2, rows, columns) * scale).masked_fill(
        torch.rand(2, rows, columns) < draw(st.sampled_from([0, 0.05])), -INF
    )
    return relaid(padded(scores, lengths).to(draw(st.sampled_from(dtypes))), draw(layouts)).requires_grad_(), lengths


def draw_moves(data, scores):
    shapes = {"each": scores.shape, "rows": (scores.shape[1], 1), "one": ()}
    kinds = data.draw(st.lists(st.sampled_from([0.0, -0.7, None, *shapes]), min_size=3, max_size=3))
    return [
        torch.randn(shapes[kind], dtype=scores.dtype, requires_grad=True) if kind in shapes else kind for kind in kinds
    ]


def tensors_among(values):
    return [value for value in values if isinstance(value, torch.Tensor)]


@settings(max_examples=40)
@given(grid=grids(), band=st.sampled_from([None, None, 0, 1, 9]), data=st.data())
def test_totals_and_best_paths(device, grid, band, data):
    scores, lengths = grid
    ours = [scores, *draw_moves(data, scores)]
    exact, options = in_float64(*ours), dict(zip(MOVES, ours[1:], strict=True), lengths=lengths, band=band)
    seed = torch.tensor([1.5, -0.5])
    best, path = align.viterbi(scores, **options)
    for temperature, got in ((1, align.log_partition(scores, **options)), (0, best)):
        want = each_item(lambda *cells, at=temperature: alignments.grid(*cells, band, at), lengths, *exact)
        assert_near(got, want, slack=2)
        wanted = gradients(want, tensors_among(exact), seed)
        found = gradients(got, tensors_among(ours), seed)
        if temperature:
            assert_near(found, wanted, slack=2)
            assert_near(align.marginals(scores, **options), wanted[0] / seed.cpu()[:, None, None], slack=2)
        else:
            # Rounding may choose another path, which then scores as much.
            assert_same(found[0], path * seed[:, None, None].to(scores))
            moved = [
                own.detach().masked_fill(gradient == 0, 0) * gradient
                for own, gradient in zip(tensors_among(ours), found, strict=True)
            ]
            if all(isinstance(move, torch.Tensor) or not move for move in ours[1:]):
                assert_near(sum(own.sum() for own in moved), (want.nan_to_num(neginf=0) * seed.cpu()).sum(), slack=40)


@settings(max_examples=12)
@given(grid=grids(), band=st.sampled_from([None, 3]), data=st.data())
def test_second_derivatives_and_entropy(device, grid, band, data):
    scores, lengths = grid
    ours = [scores, *draw_moves(data, scores)]
    exact, options = in_float64(*ours), dict(zip(MOVES, ours[1:], strict=True), lengths=lengths, band=band)
    want = each_item(lambda *cells: alignments.grid(*cells, band), lengths, *exact)
    seed = torch.rand(scores.shape)
    first = gradients(want, exact[:1], torch.ones(2), create_graph=True)[0]
    assert_near(
        gradients(align.marginals(scores, **options), tensors_among(ours), seed),
        gradients(first, tensors_among(exact), seed),
        slack=5,
    )

    # The entropy is the derivative of T log Z(scores / T) for T.
    temperature = torch.ones(2, dtype=torch.float64, device="cpu", requires_grad=True)

    def cooled(own):
        own = (
            own
            if isinstance(own, torch.Tensor) or own is None
            else torch.tensor(own, dtype=torch.float64, device="cpu")
        )
        return (
            own
            if own is None
            else torch.where(own.isfinite(), own.nan_to_num(0, 0, 0) / temperature[:, None, None], own.detach())
        )

    total = each_item(lambda *cells: alignments.grid(*cells, band), lengths, *map(cooled, exact))
    entropy = gradients(total.masked_fill(total.isinf(), 0) * temperature, [temperature], create_graph=True)[0]
    got = align.entropy(scores, **options)
    assert_near(got, entropy, slack=5)
    assert_near(gradients(got, tensors_among(ours)), gradients(entropy, tensors_among(exact)), slack=50)


@settings(max_examples=25)
@given(grid=grids(FLOATS), gamma=st.sampled_from([0.1, 1, 30]), band=st.sampled_from([None, 2]))
def test_soft_dtw(device, grid, gamma, band):
    cost, lengths = (-grid[0]).detach().requires_grad_(), grid[1]
    (exact,) = in_float64(cost)
    want = -each_item(lambda cells: alignments.grid(-cells, band=band, temperature=gamma), lengths, exact)
    got = align.soft_dtw(cost, gamma, lengths=lengths, band=band)
    assert got.dtype == torch.promote_types(cost.dtype, torch.float32)
    assert_near(got, want, slack=5)
    assert_near(gradients(got, [cost], torch.ones(2)), gradients(want, [exact], torch.ones(2)), slack=5)


@settings(max_examples=25)
@given(grid=grids(FLOATS), temperature=st.sampled_from([0, 0.5, 3]))
def test_smith_waterman(device, grid, temperature):
    similarity, lengths = grid
    ours = [similarity, torch.tensor(-2.3, requires_grad=True), torch.tensor(-0.4, requires_grad=True)]
    exact = in_float64(*ours)
    want = each_item(lambda cells: alignments.local(cells, *exact[1:], temperature), lengths, exact[0])
    got = align.smith_waterman(*ours, temperature=temperature, lengths=lengths)
    assert_near(got, want, slack=2)
    assert_same(
        align.smith_waterman(similarity, ours[1].item(), ours[2].item(), temperature=temperature, lengths=lengths), got
    )
    found = gradients(got, ours, torch.ones(2))
    if temperature:
        assert_near(found, gradients(want, exact, torch.ones(2)), slack=2)
    else:
        parts = [
            (own.detach().masked_fill(count == 0, 0).double() * count).sum()
            for own, count in zip(ours, found, strict=True)
        ]
        assert_near(sum(parts).to(got), want.nan_to_num(neginf=0).sum(), slack=4)


def test_the_local_definition_counts_each_chain_once():
    similarity, chains = torch.randn(4, 5, dtype=torch.float64), []
    for size in range(1, 5):
        for sides in itertools.product(*(itertools.combinations(range(n), size) for n in similarity.shape)):
            skips = [b - a - 1 for side in sides for a, b in itertools.pairwise(side) if b > a + 1]
            chains.append(similarity[sides].sum() + sum(-1.5 - 0.25 * (skip - 1) for skip in skips))
    assert_near(alignments.local(similarity, -1.5, -0.25), torch.stack(chains).logsumexp(0))


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_named_alignments_are_twice_differentiable(device, temperature, dtype):
    ours = [
        torch.randn(1, 35, 20).to(dtype).requires_grad_(),
        *(torch.tensor(gap, requires_grad=True) for gap in (-1.1, -0.3)),
    ]
    exact, seed = in_float64(*ours), torch.rand(1, 35, 20).to(dtype)
    pairs = [
        (align.smith_waterman(*ours, temperature=temperature), alignments.local(exact[0][0], *exact[1:], temperature)),
        (align.soft_dtw(ours[0], temperature), -alignments.grid(-exact[0][0], temperature=temperature)),
    ]
    for totals in pairs:
        got, want = (
            gradients(gradients(total, inputs[:1], create_graph=True)[0], inputs, seed)
            for total, inputs in zip(totals, (ours, exact), strict=True)
        )
        assert_near(got, want, slack=5)


def test_plain_dtw_is_the_best_path(device):
    cost = torch.rand(3, 70, 90, requires_grad=True)
    best, path = align.viterbi(-cost)
    total = align.soft_dtw(cost, 0)
    assert_same(total, -best)
    assert_same(gradients(total, [cost])[0], path.float())


def test_ties_go_to_the_diagonal_and_then_right(device):
    assert align.viterbi(torch.zeros(1, 2, 4))[1][0].tolist() == [
        [True, True, True, False],
        [False, False, False, True],
    ]
    assert align.viterbi(torch.zeros(1, 2, 2), diagonal=None)[1][0].tolist() == [[True, False], [True, True]]


@pytest.mark.parametrize("band", [None, 5])
@pytest.mark.parametrize("has_moves", [False, True])
def test_a_tall_grid_breaks_ties_as_on_a_cpu(device, band, has_moves):
    scores, down = torch.randint(-1, 1, (2, 3, 1100, 45)).float()
    lengths = torch.tensor([[1100, 45], [70, 40], [9, 33]])

    def results(place):
        own, moves = scores.to(place), {"down": down.to(place), "right": -1.0} if has_moves else {"diagonal": -1.0}
        found = align.viterbi(own, lengths=lengths.to(place), band=band, **moves)
        return [result.cpu() for result in (*found, align.soft_dtw(-own, 0, lengths=lengths.to(place), band=band))]

    best, path, _ = got = results(device)
    assert_same(got, results("cpu"))
    assert path[:, 0, 0].all()
    assert (best <= 0).all()


@pytest.mark.parametrize("shape", [(9, 2000), (1500, 3), (1, 700), (34, 2400)])
@pytest.mark.parametrize("options", [{}, {"band": 2}, {"down": None, "right": -1.0}, {"diagonal": None}])
def test_a_path_of_long_runs_is_a_cpus(device, shape, options):
    scores = torch.randint(-9, 1, (5, *shape)).float()
    scores[3, :, 2] = -INF
    lengths = torch.tensor([shape, (min(shape[0], 7), min(shape[1], 8)), (0, 2), shape, (1, 1)])

    def results(place):
        own = scores.to(place).requires_grad_()
        best, path = align.viterbi(own, lengths=lengths.to(place), **options)
        return [result.cpu() for result in (best, path, *grad(best, own, torch.arange(1.0, 6, device=place)))]

    _, path, to_scores = got = results(device)
    assert_same(got, results("cpu"))
    assert_same(to_scores, path * torch.arange(1.0, 6, device="cpu")[:, None, None])


def test_samples_follow_the_marginals_of_cells_and_moves(device):
    scores, down = torch.randn(2, 36, 19), torch.randn(2, 36, 19, requires_grad=True)
    options = {"down": down, "right": -0.5, "lengths": torch.tensor([[36, 19], [5, 9]]), "band": 2}
    paths = align.sample(scores, num_samples=3000, **options)
    assert (paths.float().mean(0) - align.marginals(scores, **options)).abs().max() < 0.04
    went_down = (paths[:, :, 1:] & paths[:, :, :-1]).float().mean(0)
    assert (went_down - gradients(align.log_partition(scores, **options), [down])[0][:, 1:]).abs().max() < 0.04


@pytest.mark.parametrize("shape", [(1, 700, 900), (1, 40, 9000), (1, 3000, 5)])
def test_long_paths_keep_their_precision(device, shape):
    scores = torch.randn(shape) * 3 - 20
    assert_near(align.marginals(scores), align.marginals(scores.double()), slack=3)
    rows, columns = shape[1:]
    count = math.log(math.comb(rows + columns - 2, rows - 1))
    for function in (align.log_partition, align.entropy):
        assert_near(function(torch.zeros(shape), diagonal=None), torch.tensor([count], dtype=torch.float64))


def test_a_finite_mask_forbids_and_huge_scores_still_give_one_path(device):
    scores, is_masked = torch.randn(1, 40, 50), torch.rand(1, 40, 50) < 0.1
    is_masked[0, 0, 0] = is_masked[0, -1, -1] = False
    want = align.marginals(scores.masked_fill(is_masked, -INF))
    for mask in (-1e9, torch.finfo(torch.float32).min):
        assert_near(align.marginals(scores.masked_fill(is_masked, mask)), want)
    assert_near(align.marginals(scores * 1e12, down=None).sum(1), torch.ones(1, 50))


def test_moves_are_not_read_where_none_enters(device):
    scores, moves = torch.randn(1, 34, 5), torch.randn(3, 1, 34, 5)
    want = align.log_partition(scores, **dict(zip(MOVES, moves, strict=True)))
    moves[0, :, 0] = moves[1, :, :, 0] = moves[2, :, 0] = moves[2, :, :, 0] = NAN
    assert_same(align.log_partition(scores, **dict(zip(MOVES, moves, strict=True))), want)


def test_nan_stays_in_its_item(device):
    scores = torch.randn(2, 40, 9)
    scores[0, 3, 8] = NAN
    totals = [align.log_partition(scores), align.entropy(scores), align.viterbi(scores)[0], align.soft_dtw(scores)]
    totals += [align.smith_waterman(scores, -1, -1, temperature=temperature) for temperature in (0, 1)]
    assert all(total.isnan().tolist() == [True, False] for total in totals)
    assert align.marginals(scores).isnan().all((1, 2)).tolist() == [True, False]
    assert not align.viterbi(scores)[1][0].any()
    assert not align.sample(scores)[0, 0].any()


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 0), (2, 0, 3), (2, 40, 0)])
def test_empty_grids(device, shape):
    scores, gap = torch.zeros(shape, requires_grad=True), torch.tensor(-1.0, requires_grad=True)
    want = torch.full(shape[:1], 0.0 if shape[1] == shape[2] else -INF)
    for total in (align.log_partition(scores, down=gap), align.viterbi(scores, down=gap)[0], -align.soft_dtw(scores)):
        assert_same(total, want)
        assert all((own == 0).all() for own in gradients(total, [scores, gap]))
    total = align.smith_waterman(scores, gap, gap)
    assert (total == -INF).all()
    assert gradients(total, [gap])[0] == 0
    assert (align.entropy(scores) == 0).all()
    assert align.sample(scores, num_samples=2).shape == (2, *shape)


def test_lengths_out_of_range(device):
    scores, lengths = torch.randn(3, 4, 5), torch.tensor([[4, 5], [5, 4], [2, -1]])
    with pytest.raises(ValueError, match="lengths: expected 0 to 4, got 5"):
        align.log_partition(scores, lengths=lengths.cpu())
    if device == "cuda":
        assert align.log_partition(scores, lengths=lengths).isnan().tolist() == [False, True, True]
        assert align.marginals(scores, lengths=lengths).isnan().all((1, 2)).tolist() == [False, True, True]
        assert align.viterbi(scores, lengths=lengths)[1].any((1, 2)).tolist() == [True, False, False]


def test_an_item_has_the_same_bits_in_any_batch(device):
    scores = torch.randn(3000 if device == "cuda" else 40, 70, 20)
    assert_same(align.marginals(scores)[-1:], align.marginals(scores[-1:]))


@pytest.mark.parametrize("shape", [(23, 13), (9, 30), (1, 200)])
@pytest.mark.parametrize("band", [None, 2])
def test_many_small_grids_are_as_they_are_alone(device, shape, band):
    """So many have a lane each."""
    count = 8 * shape[0] * shape[1] + 5
    scores, down = torch.randn(2, count, *shape).round()
    lengths = torch.stack([torch.randint(side + 1, (count,)) for side in shape], 1)

    def results(some):
        inputs = [scores[some].requires_grad_(), down[some].requires_grad_()]
        options = {"down": inputs[1], "right": -1.0, "lengths": lengths[some], "band": band}
        totals = [function(inputs[0], **options) for function in (align.log_partition, align.entropy)]
        found = [*totals, *align.viterbi(inputs[0], **options), *torch.autograd.grad(sum(totals).sum(), inputs)]
        return [own[-40:] for own in found]

    torch.testing.assert_close(results(slice(None)), results(slice(-40, None)), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [(16, 16), (3, 5), (23, 17), (9, 50), (60, 17), (200, 1)])
@pytest.mark.parametrize("options", [{}, {"band": 2}, {"down": -0.5, "right": -1.0, "diagonal": 0.25}])
def test_sums_over_many_small_grids(device, shape, options):
    count = 8 * shape[0] * shape[1] + 5
    scores, weights = torch.randn(count, *shape), torch.randn(count)
    lengths = torch.stack([torch.randint(side + 1, (count,)) for side in shape], 1)
    lengths[::3] = torch.tensor(shape)

    def results(some, dtype):
        own = scores[some].to(dtype).requires_grad_()
        totals = align.log_partition(own, lengths=lengths[some], **options)
        return [found[-70:].double() for found in (totals, *torch.autograd.grad(totals, own, weights[some].to(dtype)))]

    expected = results(slice(-70, None), torch.float64)
    torch.testing.assert_close(results(slice(None), torch.float32), expected, rtol=1e-5, atol=1e-5)
