"""The CRF."""

import copy
import pickle

import pytest
import torch
import torchcrf
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.nn.functional import one_hot
from torch.utils._python_dispatch import TorchDispatchMode

import chains
from reference import INF
from sparring.nn import CRF

BIO = torch.tensor([[1, 1, 0], [1, 1, 1], [1, 1, 1]]).bool()


def definition(crf, emissions, allowed, mask=None):
    """Of partial labels, for a CRF that is batch first."""
    transitions = crf.transitions if crf.allowed is None else crf.transitions.masked_fill(~crf.allowed, -INF)
    others = {"initial": crf.start_transitions, "final": crf.end_transitions, "mask": mask}
    gold = chains.log_partition(emissions.masked_fill(~allowed, -INF), transitions, **others)
    return torch.where(gold > -INF, gold - chains.log_partition(emissions, transitions, **others), -INF)


@pytest.mark.parametrize("sizes", [(4, 9, 3), (3, 1, 3), (2, 30, 70), (0, 4, 3), (2, 0, 3), (1, 2300, 3), (2700, 8, 3)])
@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_against_the_definition(device, sizes, partial, batch_first):
    crf = CRF(sizes[2], batch_first, allowed=BIO if sizes[1] == 9 else None)
    crf.transitions.data.normal_()
    emissions, mask = torch.randn(sizes, requires_grad=True), torch.rand(sizes[:2]) > 0.2
    tags = torch.randint(sizes[2], sizes[:2])
    allowed = (tags[..., None] == torch.arange(sizes[2])) | (torch.rand(sizes) < 0.3 * partial)
    given = [
        value if batch_first else value.transpose(0, 1) for value in (emissions, allowed if partial else tags, mask)
    ]
    got, want, seed = crf(*given, "none"), definition(crf, emissions, allowed, mask).float(), torch.rand(sizes[0])
    torch.testing.assert_close(got, want)
    inputs = [emissions, *crf.parameters()]
    torch.testing.assert_close(
        grad(got, inputs, seed),
        grad(want, inputs, seed, materialize_grads=True),
        rtol=1e-4,
        atol=1e-5 + 1e-7 * sizes[1],
    )


@pytest.mark.parametrize("shift", [0, 300, -3e4, 1e7])
@pytest.mark.parametrize("margin", [12, 17, 22, 1e9])
@pytest.mark.parametrize("partial", [False, True])
def test_a_confident_likelihood_is_small_and_never_positive(device, shift, margin, partial):
    crf, tags = CRF(5, True), torch.randint(5, (8, 500))
    crf.transitions.data.normal_()
    allowed = one_hot(tags, 5).bool()
    emissions = torch.randn(8, 500, 5) + margin * allowed + shift
    got = crf(emissions, allowed if partial else tags, reduction="none")
    want = definition(crf, emissions.double() - emissions.double().gather(2, tags[..., None]), allowed)
    assert (got <= 0).all()
    torch.testing.assert_close(got.double(), want, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("reduction", ["none", "token_mean"])
def test_both_modes_and_the_second_order(device, partial, reduction):
    crf = CRF(3, allowed=BIO, dtype=torch.float64)
    tags, mask = torch.tensor([[1, 0], [2, 1], [0, 2]]), torch.tensor([[1, 0], [1, 1], [0, 1]]).bool()
    tags = one_hot(tags, 3).bool() | torch.tensor([True, False, False]) if partial else tags

    def likelihood(emissions, *parameters):
        named = dict(zip(crf.state_dict(), parameters, strict=True))
        return torch.func.functional_call(crf, named, (emissions, tags, mask, reduction))

    inputs = torch.randn(3, 2, 3, dtype=torch.float64, requires_grad=True), *crf.parameters()
    assert gradcheck(likelihood, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(likelihood, inputs, check_fwd_over_rev=True, fast_mode=True)
    each = torch.vmap(torch.func.grad(lambda emissions: likelihood(emissions, *inputs[1:]).sum()))(inputs[0][None])
    torch.testing.assert_close(each[0], grad(likelihood(*inputs).sum(), inputs[0])[0])


def test_a_step_is_one_operator_each_way(device):
    called = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            called.append(function.name().split(".")[0])
            return function(*arguments, **named or {})

    crf, seed = CRF(3, allowed=BIO), torch.ones(())
    inputs = torch.randn(5, 2, 3, requires_grad=True), torch.ones(5, 2).long(), torch.rand(5, 2) > 0.3
    with Watch():
        grad(crf(*inputs, "mean"), [inputs[0], *crf.parameters()], seed)
    assert [name for name in called if "detach" not in name] == ["sparring::crf_likelihood", "sparring::crf_gradients"]


@pytest.mark.parametrize("given, want", [(torch.float64, torch.float64), (torch.bfloat16, torch.float32)])
def test_emissions_of_another_type(device, given, want):
    crf, emissions, tags = CRF(3), torch.randn(5, 2, 3).to(given), torch.randint(3, (5, 2))
    for method, others in [("forward", [tags]), ("marginals", [])]:
        same = getattr(copy.deepcopy(crf).to(want), method)(emissions.to(want), *others)
        assert torch.equal(getattr(crf, method)(emissions, *others), same)
    assert crf.decode(emissions) == crf.decode(emissions.float())


def test_marginals_and_the_n_best(device):
    crf, emissions = CRF(3, allowed=BIO, allowed_start=BIO[0]), torch.randn(3, 2, 3)
    mask = torch.tensor([[1, 0], [0, 0], [1, 0]]).bool()
    paths, empty = crf.decode(emissions, mask, nbest=9)
    assert sorted(paths) == [[0, 0], [0, 1], [1, 0], [1, 1], [1, 2]]
    assert empty == [[]]
    tags = torch.tensor(paths)[:, [0, 0, 1]].T
    shares = crf(emissions[:, :1].expand(3, 5, 3), tags, mask[:, :1].expand(3, 5), "none").exp()
    assert torch.equal(shares, shares.sort(descending=True).values)
    want = (one_hot(tags, 3) * shares[:, None]).sum(1) * mask[:, :1]
    torch.testing.assert_close(crf.marginals(emissions, mask), torch.stack([want, 0 * want], 1))


@pytest.mark.parametrize("nbest", [None, 2])
def test_decode_refuses_nan_at_a_live_step(device, nbest):
    emissions = torch.randn(4, 2, 3)
    emissions[2, 1, 0] = torch.nan
    assert len(CRF(3).decode(emissions, ~emissions.isnan().any(2), nbest=nbest)) == 2
    with pytest.raises(ValueError, match=r"NaN.*sequence 1"):
        CRF(3).decode(emissions, nbest=nbest)


@pytest.mark.filterwarnings("ignore:where received a uint8")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
@pytest.mark.parametrize("masks", [False, True])
def test_the_crf_agrees_with_pytorch_crf(device, batch_first, reduction, masks):
    theirs, ours = torchcrf.CRF(7, batch_first), CRF(7, batch_first)
    theirs.transitions.data.normal_()
    ours.load_state_dict(theirs.state_dict())
    emissions, tags = torch.randn(4, 9, 7), torch.randint(7, (4, 9))
    mask = torch.arange(9) < torch.tensor([[9], [1], [4], [8]])
    emissions, tags, mask = (value if batch_first else value.transpose(0, 1) for value in (emissions, tags, mask))
    emissions.requires_grad_()

    def results(crf, tags):
        likelihood = crf(emissions, tags, mask if masks else None, reduction)
        return likelihood, grad(likelihood.sum(), [emissions, *crf.parameters()])

    torch.testing.assert_close(results(ours, tags.masked_fill(~mask & masks, -100)), results(theirs, tags))
    assert ours.decode(emissions, mask.byte() if masks else None) == theirs.decode(emissions, mask if masks else None)


def test_the_crf_skips_holes(device):
    crf, emissions, tags = CRF(4, True), torch.randn(2, 6, 4), torch.randint(4, (2, 6))
    mask = torch.tensor([[0, 1, 0, 1, 1, 0], [0] * 6]).bool()
    emissions[~mask] = torch.nan
    kept = emissions[mask][None]
    want = torch.stack([crf(kept, tags[mask][None]), torch.zeros(())])
    torch.testing.assert_close(crf(emissions, tags, mask, "none"), want)
    assert crf.decode(emissions, mask) == [*crf.decode(kept), []]


def test_the_crfs_rules(device):
    allowed = torch.tensor([[1, 1, 0], [1, 1, 1], [1, 1, 1]]).bool()  # O, B, I
    crf = CRF(3, True, allowed=allowed, allowed_start=allowed[0])
    assert list(crf.state_dict()) == ["start_transitions", "end_transitions", "transitions"]
    emissions, tags = torch.tensor([[0.0, 0, 9]]).expand(2, 3, 3), torch.tensor([[1, 2, 2], [1, 0, 2]])
    for other in (crf, copy.deepcopy(crf), pickle.loads(pickle.dumps(crf))):
        assert other.decode(emissions) == [[1, 2, 2]] * 2
    likelihood = crf(emissions, tags, reduction="none")
    assert likelihood[0] > -0.01
    assert likelihood[1] == -INF
    gradient = grad(likelihood.sum(), crf.transitions)[0]
    assert gradient.isfinite().all()
    assert gradient[0, 2] == 0
    assert crf.half()(emissions.half(), tags[:1].expand(2, 3)).dtype == torch.float32


@pytest.mark.parametrize("bad", [-100, 3])
def test_a_tag_out_of_range(device, bad):
    crf, emissions, tags = CRF(3, True), torch.randn(2, 3, 3), torch.tensor([[0, 1, 2], [0, 0, bad]])
    if device == "cuda":
        assert crf(emissions, tags, reduction="none").isnan().tolist() == [False, True]
        return
    with pytest.raises(ValueError, match=f"tags: expected 0 to 2 at each live step, got {bad} in sequence 1, step 2"):
        crf(emissions, tags)
    with pytest.raises((ValueError, RuntimeError), match="tags: expected 0 to 2"):
        torch.compile(crf, backend="aot_eager", fullgraph=True)(emissions, tags)


def test_the_crf_compiles_and_exports(device):
    crf, inputs = CRF(3), (torch.randn(5, 2, 3), torch.randint(3, (5, 2)), torch.rand(5, 2) > 0.3)
    torch.compiler.reset()
    for other in (
        torch.compile(crf, backend="aot_eager", fullgraph=True, dynamic=True),
        torch.export.export(crf, inputs).module(),
    ):
        got, want = other(*inputs), crf(*inputs)
        torch.testing.assert_close(
            (got, grad(got, list(other.parameters()))), (want, grad(want, list(crf.parameters())))
        )


@pytest.mark.parametrize("built_on_meta", [False, True])
def test_rules_survive_a_model_without_memory(device, deterministic, built_on_meta):
    rule = [[True, True, False], [True] * 3, [True] * 3]
    with torch.device("meta" if built_on_meta else device):
        crf = CRF(3, True, allowed=rule, allowed_start=rule[0])
    crf = pickle.loads(pickle.dumps(crf.to("meta"))).to_empty(device=device)
    crf.reset_parameters()
    assert (crf.allowed.tolist(), crf.allowed.device.type, crf.allowed_end) == (rule, device, None)
    emissions = torch.tensor([[[0.0, 2, 9], [30, 0, 0], [0, 2, 9]]])
    assert crf.decode(emissions) == [[1, 0, 1]]
    crf.allowed_start = None
    crf.allowed[0, 2] = True
    assert crf.decode(emissions) == [[2, 0, 2]]


@pytest.mark.parametrize(
    "rule, message",
    [
        (torch.ones(2, dtype=torch.bool, device="meta"), "nested lists"),
        ([1, 2], "other numbers"),
        ([[1], [1, 0]], "nested lists"),
        ([True], "shape"),
    ],
)
def test_bad_rules(rule, message):
    with pytest.raises(ValueError, match=f"allowed_end: .*{message}"):
        CRF(2, allowed_end=rule)
