"""Structures at the edges of their range: finite padding, long items, half types, +inf and absurd counts."""

import itertools
import math

import pytest
import torch
from torch.autograd import grad

import chains
from chains import CHAIN_SHAPES, LONG_SHAPES
from reference import INF
from sparring import Banded, align, arcs, chain, nn, segments, spans

LOWEST = torch.finfo().min
FILLS = [-1e4, -1e9, LOWEST, 1e9]


def assert_within(got, want, bound):
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=bound)


def assert_total(got, want):
    torch.testing.assert_close(got.double(), torch.as_tensor(want).double().expand_as(got), rtol=1e-3, atol=1e-3)


def results_of(module, call, scores):
    """All that a constant must not change, and then the two totals."""
    scores = [own.detach().requires_grad_() for own in scores]
    total, entropy = call(module.log_partition, *scores), call(module.entropy, *scores)
    best, *derivation = call(module.viterbi, *scores)
    torch.manual_seed(1)
    drawn = call(lambda *given, **others: module.sample(*given, num_samples=2, **others), *scores)
    gradients = [own for out in (total, entropy, best) for own in grad(out, scores, torch.ones_like(out))]
    return [call(module.marginals, *scores), entropy, *derivation, drawn, *gradients], total.detach(), best.detach()


def assert_only_totals_move(module, call, scores, is_padded, fill, counts):
    """`counts` says how many padded parts each item's derivations take."""
    level, padded = (
        results_of(module, call, [scores[0].masked_fill(is_padded, value), *scores[1:]]) for value in (0, fill)
    )
    torch.testing.assert_close(padded[0], level[0], rtol=1e-4, atol=1e-4)
    for got, plain in zip(padded[1:], level[1:], strict=True):
        torch.testing.assert_close(got, (plain.double() + counts.double() * fill).to(got.dtype))


@pytest.mark.parametrize("name", CHAIN_SHAPES | LONG_SHAPES)
def test_a_chains_padding_moves_only_its_totals(device, name):
    shape = (CHAIN_SHAPES | LONG_SHAPES)[name]
    for fill, dtype in [
        (-1e9, torch.float32),
        (LOWEST, torch.float32),
        (torch.finfo(torch.float64).min, torch.float64),
    ]:
        made = chains.arguments(shape, dtype, masked=0.2)
        is_padded = (torch.rand(shape[:2]) < 0.4) & made["mask"]

        def call(function, emissions, transitions, made=made):
            band = made["transitions"]
            transitions = Banded(transitions, band.lower, band.upper) if shape[4] else transitions
            return function(**{**made, "emissions": emissions, "transitions": transitions})

        scores = [made["emissions"], chains.stored(made["transitions"])]
        assert_only_totals_move(chain, call, scores, is_padded[..., None], fill, is_padded.sum(1))


@pytest.mark.parametrize("fill", FILLS)
def test_padding_in_a_chains_other_queries(device, fill):
    level, transitions = torch.randn(2, 9, 4), torch.randn(4, 4)
    padded = level.clone()
    level[:, [0, 5, 6]], padded[:, [0, 5, 6]] = 0, fill
    assert_within(chain.filter(padded, transitions), chain.filter(level, transitions), 1e-6)
    assert torch.equal(chain.topk(padded, transitions, 5)[1], chain.topk(level, transitions, 5)[1])
    crf, tags = nn.CRF(4, batch_first=True), torch.randint(4, (2, 9))
    assert crf.decode(padded) == crf.decode(level)
    assert crf.decode(padded, nbest=3) == crf.decode(level, nbest=3)
    assert_within(crf(padded, tags), crf(level, tags), 1e-5)


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("size", [7, 70])
def test_padding_in_segments_and_trees(device, fill, size):
    lengths = torch.tensor([size, size - 2, 3])
    is_padded = torch.rand(3, size) < 0.4
    counts = (is_padded & (torch.arange(size) < lengths[:, None])).sum(1)

    def call(function, *scores):
        return function(*scores, lengths=lengths)

    scores = [torch.randn(3, size, 5), torch.randn(5, 5), torch.randn(3, 5)]
    assert_only_totals_move(segments, call, scores, is_padded[..., None], fill, counts)
    scores = [torch.randn(3, size, size)]
    assert_only_totals_move(spans, call, scores, is_padded.diag_embed(), fill, counts)
    is_live = torch.arange(size)[:, None] < lengths[:, None, None]
    assert_only_totals_move(arcs, call, scores, is_padded[:, None] & is_live, fill, counts)


@pytest.mark.parametrize("rows, columns", [(7, 9), (70, 45)])
@pytest.mark.parametrize("has_moves", [False, True])
def test_a_grid_whose_every_path_crosses_padding(device, rows, columns, has_moves):
    scores, moves = torch.randn(3, rows, columns), torch.randn(3, rows, columns)
    scores[0, 3], scores[2, :, 4:6] = -1e9, -1e9

    def results(scores):
        scores = scores.requires_grad_()
        down = moves.to(scores.dtype) if has_moves else -0.5
        totals = align.log_partition(scores, down=down), align.entropy(scores, down=down), align.soft_dtw(-scores, 0.5)
        gradients = [grad(total.sum(), scores)[0] for total in totals]
        return [*totals, *gradients, align.marginals(scores, down=down), *align.viterbi(scores, down=down)]

    torch.testing.assert_close(
        results(scores.clone()), results(scores.double()), rtol=1e-6, atol=2e-4, check_dtype=False
    )
    assert (align.sample(scores, num_samples=20)[:, 0, 3].sum(1) == 1).all()


def test_a_grids_total_may_overflow_and_leave_its_path(device):
    scores = torch.randn(1, 6, 6)
    scores[:, 2:4] = LOWEST
    best, path = align.viterbi(scores)
    assert best == -INF
    assert path[0, 2:4].sum() == 2
    assert_within(align.marginals(scores)[0, [0, -1], [0, -1]], torch.ones(2), 1e-5)


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("fused", [False, True])
def test_padded_frames_in_ctc(device, fill, fused):
    level, rest = torch.randn(90, 2, 6), (torch.randint(1, 6, (2, 36)), [90, 50], [36, 4])
    padded = level.clone()
    level[[6, 40, 80]], padded[[6, 40, 80]] = 0, fill
    losses = [
        align.ctc_loss(x.requires_grad_(), *rest, reduction="none", fused_log_softmax=fused) for x in (padded, level)
    ]
    moved = losses[1].double() - (0 if fused else fill) * torch.tensor([3, 2]).double()
    torch.testing.assert_close(losses[0], moved.float())
    assert_within(*(grad(loss, x, torch.ones(2))[0] for loss, x in zip(losses, (padded, level), strict=True)), 1e-5)
    assert torch.equal(*(align.forced_align(x.transpose(0, 1), *rest)[0] for x in (padded, level)))


def test_a_ctc_loss_that_overflows_is_zeroed_with_its_gradient(device):
    frames = torch.full((3, 1, 2), LOWEST, requires_grad=True)
    loss = align.ctc_loss(frames, torch.tensor([[1]]), [3], [1], zero_infinity=True)
    assert loss == 0
    assert not grad(loss, frames)[0].any()


def test_padded_frames_in_a_transducer(device):
    log_probs, rest = torch.randn(2, 9, 5, 4), (torch.randint(3, (2, 4)), [9, 7], [4, 2])
    log_probs[:, 3] = -1e9
    found = [
        grad(align.rnnt_loss(x.requires_grad_(), *rest, fused_log_softmax=False), x)[0]
        for x in (log_probs.clone(), log_probs.double())
    ]
    assert_within(*found, 1e-5)


@pytest.mark.parametrize(
    "states, steps, switch, form",
    [
        (2, 300_000, -17, "shared"),
        (40, 20_000, -18, "shared"),
        (300, 2000, -17.5, "shared"),
        (3, 100_000, -17, "steps"),
        (3, 100_000, -17, "sequences"),
        (3, 100_000, -17, "band"),
    ],
)
def test_a_long_chain_that_rarely_switches(device, states, steps, switch, form):
    """The first sequence is in no doubt, and the second loses a step to the mask."""
    transitions = torch.full((states, states), float(switch)).fill_diagonal_(0)
    if form == "band":
        transitions = Banded.from_dense(transitions, 2, 2)
    elif form != "shared":
        transitions = transitions.repeat(2, steps - 1 if form == "steps" else 1, 1, 1)
    emissions = torch.zeros(2, steps, states)
    emissions[0] = 1
    others = {"initial": torch.full((states,), -math.log(states)), "lengths": [steps, steps - 1]}
    away, moves = (states - 1) * math.exp(switch), torch.tensor([steps - 1, steps - 2]).double()
    total = moves * math.log1p(away)
    assert_total(chain.log_partition(emissions, transitions, **others), total + torch.tensor([steps, 0]))
    entropy = math.log(states) + total - moves * switch * away / (1 + away)
    assert_total(chain.entropy(emissions, transitions, **others), entropy)


def test_other_long_items_whose_terms_are_rare(device):
    steps, rare = 100_000, math.log1p(math.exp(-17))
    emissions = torch.tensor([0.0, -17]).repeat(1, steps, 1)
    assert_total(chain.log_partition(emissions, torch.zeros(2, 2)), steps * rare)
    assert_total(segments.log_partition(emissions, torch.zeros(2, 2), torch.zeros(1, 2)), steps * rare)
    crf = nn.CRF(2, batch_first=True).requires_grad_(False)
    for parameter in crf.parameters():
        parameter.fill_(0.3)
    assert_total(crf(emissions, torch.zeros(1, steps, dtype=torch.int64)), -steps * rare)
    assert_total(crf(emissions, emissions == 0), -steps * rare)
    # One path for each column in which it can go down, and all but the first are rare.
    down = torch.full((1, 2, steps), -17.0)
    down[..., 0] = 0
    assert_total(align.log_partition(torch.zeros(1, 2, steps), down=down, diagonal=None), math.log1p(steps * rare))


def small_structures(scores):
    yield chain, (scores, torch.zeros_like(scores[0]))
    yield segments, (scores, torch.zeros_like(scores[0]), torch.zeros_like(scores[0]))
    yield from ((module, (scores,)) for module in (spans, arcs, align))


@pytest.mark.glue
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_totals_of_half_types_are_float32(device, dtype):
    scores = (torch.randn(1, 40, 40) - 3000).to(dtype)
    for module, own in small_structures(scores):
        for function in (module.log_partition, module.entropy, lambda *own, module=module: module.viterbi(*own)[0]):
            torch.testing.assert_close(function(*own), function(*(part.float() for part in own)))
        assert module.marginals(*own).dtype == dtype
    assert chain.topk(scores, scores[0], 2)[0].dtype == torch.float32
    assert nn.CRF(40, True, dtype=dtype)(scores, torch.zeros(1, 40, dtype=torch.int64)).dtype == torch.float32


@pytest.mark.parametrize("forbidden", [0, 0.3])
def test_plus_infinity_is_nan_wherever_it_lies(device, forbidden):
    for row, column in itertools.combinations_with_replacement(range(3), 2):
        scores = torch.randn(2, 3, 3).masked_fill(torch.rand(2, 3, 3) < forbidden, -INF)
        scores[0, row, column] = INF
        for module, own in small_structures(scores):
            best, derivation, *_ = module.viterbi(*own)
            for total in (module.log_partition(*own), module.entropy(*own), best):
                assert total.isnan().tolist() == [True, False], module
            assert (derivation[0] == (0 if derivation.dtype == torch.bool else -1)).all()
            assert module.marginals(*own)[0].isnan().any()
        zeros = torch.zeros(2, 3, 3)
        for total in (
            chain.log_partition(zeros, scores[:, None]),
            chain.viterbi(zeros, zeros[0], final=scores[:, row])[0],
            chain.topk(scores, zeros[0], 2)[0][:, 1],
            chain.filter(scores, zeros[0])[:, -1, 0],
            align.soft_dtw(-scores),
            align.smith_waterman(scores, -1, -1),
        ):
            assert total.isnan().tolist() == [True, False]


def test_a_loss_on_logits_is_never_negative(device):
    logits = torch.randn(500, 2, 2, 2)
    logits[:, 1, 0, 0] += 40
    logits[:, :, 1, 1] += 40
    targets, twos, ones = torch.zeros(500, 1, dtype=torch.int64), [2] * 500, [1] * 500
    assert (align.rnnt_loss(logits, targets, twos, ones, reduction="none") >= 0).all()
    frames = logits[:, :, 0].transpose(0, 1)
    assert (align.ctc_loss(frames, targets, twos, ones, 1, "none", fused_log_softmax=True) >= 0).all()


@pytest.mark.parametrize("gamma", [1e-20, 1e-39, 5e-324])
def test_a_tiny_gamma_is_plain_dtw(device, gamma):
    cost = torch.rand(2, 40, 9).masked_fill(torch.eye(40, 9) == 1, 0).requires_grad_()
    got, want = align.soft_dtw(cost, gamma), align.soft_dtw(cost, 0)
    torch.testing.assert_close([got, *grad(got.sum(), cost)], [want, *grad(want.sum(), cost)])


@pytest.mark.glue
def test_values_that_would_mislead_are_refused(device):
    for name, gaps in [("gap_open", (11, -1)), ("gap_extend", (-11, 1))]:
        with pytest.raises(ValueError, match=f"{name}: expected a score of 0 or less"):
            align.smith_waterman(torch.randn(1, 5, 5), *gaps)
    with pytest.raises(ValueError, match="blank: expected one that the targets' type"):
        align.forced_align(torch.zeros(1, 4, 300), torch.tensor([[1]], dtype=torch.int8), blank=299)
    blank_as_label = torch.zeros(1, 4, 2, 3), torch.tensor([[2]]), [4], [1]
    if device == "cuda":
        assert align.rnnt_loss(*blank_as_label).isnan()
    else:
        with pytest.raises((ValueError, RuntimeError), match="other than the blank"):
            align.rnnt_loss(*blank_as_label)


@pytest.mark.glue
def test_lengths_may_be_lists_and_masks_integers(device):
    scores = torch.randn(2, 3, 3)
    for module, own in small_structures(scores):
        lengths = [[3, 3], [1, 2]] if module is align else [3, 1]
        want = module.log_partition(*own, lengths=torch.tensor(lengths))
        assert torch.equal(module.log_partition(*own, lengths=lengths), want)
        assert module.log_partition(own[0][:0], *own[1:], lengths=[]).shape == (0,)
        for bad in ([1.5, 2], [[1], 2], [True, True], [1], "12"):
            with pytest.raises((TypeError, ValueError), match="lengths: expected"):
                module.log_partition(*own, lengths=bad)
    masked = chain.log_partition(scores, scores[0], mask=torch.tensor([[1, 1, 1], [1, 0, 0]]))
    assert torch.equal(masked, chain.log_partition(scores, scores[0], lengths=(3, 1)))
    compiled = torch.compile(
        lambda x: chain.log_partition(x, x[0], lengths=[3, 1]), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(compiled(scores), masked)


@pytest.mark.glue
def test_counts_beyond_the_derivations(device):
    emissions, square = torch.randn(1, 6, 3), torch.randn(3, 3)
    assert segments.sample(emissions[:, :0], square, square, num_samples=10**12)[0].shape == (10**12, 1, 0)
    assert align.sample(emissions[:, :0], num_samples=10**12).shape == (10**12, 1, 0, 3)
    with pytest.raises(torch.OutOfMemoryError, match=r"out of memory\. Tried to allocate [\d.e+]+ GiB"):
        chain.sample(emissions, square, num_samples=2**61)
    for transitions, count in [(square, 3**6), (square.triu().where(square.triu() != 0, -INF), math.comb(8, 2))]:
        scores, paths = chain.topk(emissions, transitions, 10**5)
        assert scores.isfinite().sum() == len(paths[0, :count].unique(dim=0)) == count
        assert (paths[0, count:] == -1).all()
