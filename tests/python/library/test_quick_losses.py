"""Eager training through a CRF or CTC takes a shorter way to the kernels, which must behave like the general one."""

import pytest
import torch
from torch.autograd import forward_ad, grad
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint

from sparring import align, matmul, nn

each_loss = pytest.mark.parametrize("name", ["crf", "ctc"])


def loss_of(name, reduction="sum"):
    """Its leaves, and a function of the scores and of the labels' type. Only int64 labels need no conversion."""
    scores = torch.randn(5, 3, 4, dtype=torch.float64, requires_grad=True)
    labels, lengths = torch.randint(1, 4, (5, 3)), torch.tensor([5, 4, 2])
    if name == "ctc":
        return [scores], lambda own, dtype=torch.int64: align.ctc_loss(
            own, labels[:2].T.to(dtype), lengths, lengths // 2, reduction=reduction, fused_log_softmax=True
        )
    crf = nn.CRF(4, allowed_start=[False, True, True, True], dtype=torch.float64)
    crf.end_transitions.requires_grad_(False)
    return [scores, crf.transitions, crf.start_transitions], lambda own, dtype=torch.int64: crf(
        own, labels.to(dtype), torch.arange(5)[:, None] < lengths, reduction
    )


@each_loss
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_agrees_with_the_general_way(device, name, reduction):
    leaves, loss = loss_of(name, reduction)
    quick, general = loss(leaves[0]), loss(leaves[0], torch.uint8)
    assert type(quick.grad_fn) is not type(general.grad_fn)
    assert torch.equal(quick, general)
    seed = torch.randn_like(general)
    for wanted in (leaves[:1], leaves[-1:], leaves):
        torch.testing.assert_close(*(grad(out, wanted, seed, retain_graph=True) for out in (quick, general)))


@each_loss
def test_a_backward_pass_that_is_transformed(device, name):
    leaves, loss = loss_of(name, "none")
    out, seeds = loss(leaves[0]), torch.randn(2, 3, dtype=torch.float64)
    want = torch.stack([grad(out, leaves[0], seed, retain_graph=True)[0] for seed in seeds])
    torch.testing.assert_close(torch.vmap(lambda seed: grad(out, leaves[0], seed, retain_graph=True)[0])(seeds), want)
    if name == "crf":
        with forward_ad.dual_level():
            (dual,) = grad(out, leaves[0], forward_ad.make_dual(*seeds))
            torch.testing.assert_close(torch.stack(forward_ad.unpack_dual(dual)), want)


@each_loss
def test_the_loss_may_be_changed_in_place_but_not_the_scores(device, name):
    leaves, loss = loss_of(name)
    want = grad(loss(leaves[0]), leaves)
    torch.testing.assert_close(grad(loss(leaves[0]).add_(100), leaves), want)
    torch.testing.assert_close(grad(checkpoint(loss, leaves[0], use_reentrant=False), leaves), want)
    copy = leaves[0].clone()
    out = loss(copy)
    copy += 1
    with pytest.raises(RuntimeError, match="inplace"):
        out.backward()


@each_loss
def test_no_gradient_stays_none(device, name):
    class Blocked(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value: value.clone())
        backward = staticmethod(lambda ctx, _: None)

    leaves, loss = loss_of(name)
    (Blocked.apply(loss(leaves[0])) + Blocked.apply(matmul(leaves[0], leaves[0].mT, "log")).sum()).backward()
    assert all(own.grad is None for own in leaves)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_a_parametrized_crf_is_read_once(device, dtype):
    crf, calls = nn.CRF(4, allowed_end=[True] * 4), []
    register_parametrization(crf, "transitions", (identity := torch.nn.Identity()))
    identity.register_forward_hook(lambda *_: calls.append(1))
    crf(torch.randn(5, 3, 4), torch.zeros(5, 3, dtype=dtype))
    assert calls == [1]
