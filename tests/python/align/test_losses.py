"""CTC, forced alignment and the transducer, against their definitions."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import alignments
from alignments import assert_near, gradients, in_float64
from cases import layouts
from reference import FLOATS, INF, NAN, assert_same, relaid
from sparring import align

reductions = st.sampled_from(["none", "mean", "sum"])


@st.composite
def utterances(draw, most_frames, rows=False):
    """Scores [B, T, C] or [B, T, U + 1, C], with NaN for padding; targets; the two lengths; the blank."""
    torch.manual_seed(draw(st.integers(0, 99)))
    classes, labels = draw(st.sampled_from([2, 3, 8, 29, 131])), draw(st.sampled_from([0, 1, 5, 31, 32, 40, 66]))
    frames, blank = draw(st.integers(1, most_frames)) + (0 if rows else labels), draw(st.integers(0, classes - 1))
    integers = draw(st.sampled_from([torch.int64, torch.int32, torch.int16]))
    steps = torch.tensor([frames, draw(st.integers(1, frames)), frames], dtype=integers)
    counts = torch.tensor([labels, draw(st.integers(0, labels)), labels // 2], dtype=integers)
    targets = ((torch.randint(1, classes, (3, labels)) + blank) % classes).masked_fill(
        torch.arange(labels) >= counts[:, None], -100
    )
    scores = torch.randn(3, frames, labels + 1 if rows else 1, classes) * draw(st.sampled_from([1, 8]))
    scores[torch.arange(frames) >= steps[:, None]] = NAN
    if rows:
        scores.transpose(1, 2)[torch.arange(labels + 1) > counts[:, None]] = NAN
    scores = (scores if rows else scores[:, :, 0]).to(draw(st.sampled_from(FLOATS)))
    return (
        relaid(scores, draw(layouts)).requires_grad_(),
        relaid(targets.to(integers), draw(layouts)),
        steps,
        counts,
        blank,
    )


def reduced(losses, reduction, divisors=1):
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else (losses / divisors).mean()


def items_of(scores, targets, steps, counts):
    for item, (frames, labels) in enumerate(zip(steps.tolist(), counts.tolist(), strict=True)):
        own = scores[item, :frames]
        yield own if own.dim() == 2 else own[:, : labels + 1], targets[item, :labels].cpu().long()


@settings(max_examples=40)
@given(batch=utterances(50), fused=st.booleans(), reduction=reductions, joined=st.booleans())
def test_ctc(device, batch, fused, reduction, joined):
    scores, targets, steps, counts, blank = batch
    (exact,) = in_float64(scores)
    losses = torch.stack(
        [
            -alignments.ctc(own.log_softmax(-1) if fused else own, labels, blank)
            for own, labels in items_of(exact, targets, steps, counts)
        ]
    )
    want = reduced(losses.masked_fill(losses == INF, 0), reduction, counts.cpu().clamp(min=1))
    arguments = scores.transpose(0, 1), targets[targets >= 0] if joined else targets, steps, counts, blank
    got = align.ctc_loss(*arguments, reduction, True, fused_log_softmax=fused)
    assert got.dtype == torch.promote_types(scores.dtype, torch.float32)
    assert_near(got, want)
    seed = torch.rand(got.shape)
    assert_near(gradients(got, [scores], seed), gradients(want, [exact], seed))
    with torch.no_grad():
        assert_near(align.ctc_loss(*arguments, "none", fused_log_softmax=fused), losses)


@settings(max_examples=30)
@given(batch=utterances(50))
def test_forced_align(device, batch):
    scores, targets, steps, counts, blank = batch
    paths, taken = align.forced_align(*batch)
    assert (paths.dtype, taken.dtype) == (targets.dtype, scores.dtype)
    for (own, labels), path, found in zip(
        items_of(*in_float64(scores), targets, steps, counts), paths.cpu(), taken.cpu(), strict=True
    ):
        frames, best = len(own), alignments.ctc(own, labels, blank, temperature=0)
        assert (path[frames:] == -1).all()
        assert (found[frames:] == 0).all()
        if best == -INF:
            assert (path == -1).all()
            assert (found[:frames] == -INF).all()
            continue
        assert [label for label, _ in itertools.groupby(path[:frames].tolist()) if label != blank] == labels.tolist()
        assert_same(found[:frames].double(), own.gather(1, path[:frames, None].long())[:, 0])
        assert_near(found.double().sum().to(torch.promote_types(scores.dtype, torch.float32)), best, slack=4)


@settings(max_examples=30)
@given(batch=utterances(24, rows=True), fused=st.booleans(), reduction=reductions, clamp=st.sampled_from([-1, 0.2]))
def test_transducer(device, batch, fused, reduction, clamp):
    scores, targets, steps, counts, blank = batch
    (exact,) = in_float64(scores)
    losses = torch.stack(
        [
            -alignments.transducer(own.log_softmax(-1) if fused else own, labels, blank)
            for own, labels in items_of(exact, targets, steps, counts)
        ]
    )
    got = align.rnnt_loss(scores, targets, steps, counts, blank - scores.shape[3], clamp, reduction, fused)
    assert_near(got, reduced(losses, reduction))
    seed, (free,) = torch.rand(got.shape), gradients(losses, [exact])
    weights = gradients(reduced(losses, reduction), [losses], seed)[0][:, None, None, None]
    assert_near(gradients(got, [scores], seed)[0], (free.clamp(-clamp, clamp) if clamp > 0 else free) * weights)


def test_long_utterances_keep_their_precision_and_their_bits(device):
    logits, targets = (torch.randn(4000, 1, 30) * 3).requires_grad_(), torch.randint(1, 30, (1, 900))

    def gradient(scores):
        return gradients(
            align.ctc_loss(scores, targets, [4000], [900], reduction="sum", fused_log_softmax=True), [scores]
        )[0]

    assert_near(gradient(logits), gradient(logits.double()), slack=2)
    assert_same(gradient(logits), gradient(logits))


def test_a_confident_model_has_a_loss_near_0(device):
    logits = (torch.eye(4)[[0, 1, 1, 0, 2, 3]] * 14 + 3000)[:, None]
    got = align.ctc_loss(logits, torch.tensor([[1, 2, 3]]), [6], [3], reduction="sum", fused_log_softmax=True)
    want = -alignments.ctc(logits[:, 0].cpu().double().log_softmax(-1), torch.tensor([1, 2, 3], device="cpu"), 0)
    assert got.item() == pytest.approx(want.item(), abs=2e-6)


@pytest.mark.parametrize("fused", [False, True])
def test_forbidden_classes_get_no_gradient_and_nan_stays_in_its_item(device, fused):
    scores, targets = torch.randn(9, 2, 4), torch.tensor([[1, 2], [3, 3]])
    scores[2, :, 0] = scores[4, :, 1] = -INF
    scores[5, 1, 3] = NAN
    loss = align.ctc_loss(scores.requires_grad_(), targets, [9, 8], [2, 2], reduction="none", fused_log_softmax=fused)
    (gradient,) = gradients(loss, [scores])
    assert loss.isnan().tolist() == [False, True]
    assert gradient[2, 0, 0] == gradient[4, 0, 1] == 0
    assert gradient[:, 0].isfinite().all()
    assert gradient[:8, 1].isnan().all()


@pytest.mark.parametrize("frames", [0, 2])
def test_no_frames_or_no_labels(device, frames):
    targets, steps, counts = torch.ones(2, 1, dtype=torch.int64), [0, 0], [0, 1]
    for loss, scores in [(align.ctc_loss, torch.randn(frames, 2, 3)), (align.rnnt_loss, torch.randn(2, frames, 2, 3))]:
        got = loss(scores.requires_grad_(), targets, steps, counts, reduction="none")
        assert got.tolist() == [0, INF]
        assert (gradients(got, [scores])[0] == 0).all()
    assert (align.forced_align(torch.randn(2, frames, 3), targets, steps, counts)[0] == -1).all()


def test_no_utterances(device):
    targets = torch.ones(0, 1, dtype=torch.int64)
    for loss, scores in [(align.ctc_loss, torch.randn(3, 0, 3)), (align.rnnt_loss, torch.randn(0, 3, 2, 3))]:
        got = loss(scores.requires_grad_(), targets, [], [], reduction="sum")
        assert got == 0
        assert gradients(got, [scores])[0].shape == scores.shape


@pytest.mark.parametrize(
    "label,frames,count,name",
    [
        (3, 4, 2, "targets"),
        (-1, 4, 2, "targets"),
        (2**32 + 1, 4, 2, "targets"),
        (1, 5, 2, "_lengths"),
        (1, 4, 3, "target_lengths"),
        (1, 4, -1, "target_lengths"),
    ],
)
def test_bad_values(device, label, frames, count, name):
    rest = torch.tensor([[1, 1], [1, label]]), torch.tensor([4, frames]), torch.tensor([2, count])
    scores = torch.randn(2, 4, 3, 3, requires_grad=True)
    calls = [
        lambda: align.ctc_loss(scores[:, :, 0].transpose(0, 1), *rest, reduction="none"),
        lambda: align.rnnt_loss(scores, *rest, reduction="none"),
        lambda: align.forced_align(scores[:, :, 0], *rest)[1][:, 0],
    ]
    for call in calls:
        if device == "cuda":
            assert call().isnan().tolist() == [False, True]
            assert gradients(call(), [scores])[0][0].isfinite().all()
        else:
            with pytest.raises((ValueError, RuntimeError), match=f"{name}: expected"):
                call()


@pytest.mark.gpu
def test_more_than_2_to_the_31_logits_and_little_memory_beyond_their_gradient():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB")
    with torch.device("cuda"):
        logits = torch.randn(9, 1200, 201, 1024, dtype=torch.bfloat16, requires_grad=True)
        rest = torch.randint(1023, (9, 200)), torch.full((9,), 1200), torch.full((9,), 200)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (gradient,) = gradients(align.rnnt_loss(logits, *rest, reduction="sum"), [logits])
    assert torch.cuda.max_memory_allocated() - before < 1.05 * logits.nbytes
    last = logits[-1:]
    assert_same(
        gradient[-1:], gradients(align.rnnt_loss(last, *(own[-1:] for own in rest), reduction="sum"), [last])[0]
    )
    assert logits.numel() > 2**31
