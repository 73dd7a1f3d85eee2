"""`prune(..., calibration=)`."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import sparring
from tiny_models import build, classes, outputs


def by_definition(weight, x, mask):
    """For each output and each input in turn, the damped least squares of dropping it, over the later inputs."""
    products = x.T @ x
    products += 0.01 * products.diagonal().mean() * torch.eye(len(products), dtype=x.dtype)
    weight = weight.clone()
    for column in range(weight.shape[1]):
        slope = torch.linalg.solve(products[column + 1 :, column + 1 :], products[column + 1 :, column])
        weight[:, column + 1 :] += (weight[:, column] * ~mask[:, column])[:, None] * slope
    return weight * mask


@given(
    sizes=st.tuples(st.integers(1, 9), st.sampled_from([1, 3, 4, 10, 131]), st.sampled_from([1, 5, 300])),
    pattern=st.sampled_from(["2:4", 0.0, 0.37, 1.0]),
    has_dead_inputs=st.booleans(),
)
def test_one_layer_against_the_definition(device, sizes, pattern, has_dead_inputs):
    torch.manual_seed(0)
    rows, columns, tokens = sizes
    model = nn.Sequential(nn.Linear(columns, rows)).double()
    x = (torch.randn(tokens, columns) @ torch.randn(columns, columns)).double()
    x[:, 1::3] *= not has_dead_inputs
    weight, parameter = model[0].weight.detach().clone(), model[0].weight
    sparring.prune(model, pattern, calibration=x.split(64))
    mask = model[0].mask
    assert model[0].weight is parameter
    assert_close(parameter, by_definition(weight, x, mask))
    if pattern == "2:4":
        assert all((group.sum(1) == min(2, group.shape[1])).all() for group in mask.split(4, 1))
    else:
        assert (~mask).sum() == round(pattern * mask.numel())


def inputs_of(model, layer, batches):
    seen = []
    with (
        layer.register_forward_pre_hook(lambda _, given: seen.append(given[0].flatten(0, -2).clone())),
        torch.no_grad(),
    ):
        for batch in batches:
            model(**batch)
    return torch.cat(seen)


class Tangle(nn.Module):
    """Its blocks are no plain chain. One layer runs twice, one for some batches alone, and one never."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.last, self.twice, self.seldom, self.never = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        skipped = 0
        for block in self.blocks:
            x = block(x).relu_()
            skipped = skipped + x
        out = self.last(skipped)
        return self.seldom(out) if len(x) == 7 else self.twice(x) + self.twice(out)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bert", "tangle"])
def test_each_layer_sees_the_pruned_layers_before_it(device, family):
    model = (Tangle() if family == "tangle" else build(family)).double()
    names = ["input_ids", "decoder_input_ids"][: 1 + (family == "t5")]
    batches = [{name: torch.randint(3, 50, (4, size)) for name in names} for size in (20, 9)]
    if family == "tangle":
        batches = [{"x": torch.randn(size, 8).double()} for size in (20, 7)]
    dense = copy.deepcopy(model)
    report = sparring.prune(model.train(), "2:4", calibration=iter(batches))
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert [name for name, text in report.changed.items() if "not calibrated" in text] == ["never"] * (
        family == "tangle"
    )
    for name in report.changed.keys() - {"never"}:
        layer, weight = model.get_submodule(name), dense.get_submodule(name).weight.detach()
        x = inputs_of(model.eval(), layer, batches)
        assert_close(
            layer.weight, by_definition(weight.T if family == "gpt2" else weight, x, layer.mask), rtol=1e-5, atol=1e-6
        )


def test_each_block_runs_a_few_times_and_padding_is_ignored(device):
    model, tokens = build("llama").double(), torch.randint(3, 50, (1, 30))
    padded, calls = copy.deepcopy(model), []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    sparring.prune(model, 0.5, calibration=[tokens[:, :20]])
    assert len(calls) == 2
    sparring.prune(padded, 0.5, calibration=[{"input_ids": tokens, "attention_mask": (torch.arange(30) < 20)[None]}])
    assert_close(outputs(padded), outputs(model), rtol=1e-4, atol=1e-5)


def test_scores_choose_the_mask_and_an_earlier_mask_stays(device):
    model, x = nn.Sequential(nn.Linear(8, 5)).double(), torch.randn(30, 8).double()
    weight = model[0].weight.detach().clone()
    sparring.prune(model, "2:4", scores=lambda *_: weight, calibration=[x])
    first = model[0].mask.clone()
    assert torch.equal(first, sparring.mask_2_4(weight))
    assert_close(model[0].weight, by_definition(weight, x, first))
    sparring.prune(model, 0.75, calibration=[(x,)])
    assert (model[0].mask.sum(), (model[0].mask & ~first).any()) == (10, False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_and_inputs_that_are_all_dead(device, dtype):
    model = nn.Sequential(nn.Linear(8, 5)).to(dtype)
    by_size = copy.deepcopy(model)
    sparring.prune(by_size, "2:4")
    sparring.prune(model, "2:4", calibration=[torch.zeros(3, 8, dtype=dtype)])
    assert_close(model.state_dict(), by_size.state_dict(), rtol=0, atol=0)


class Failing(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.calls = fault, 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 1 and self.fault is not ValueError:
            raise self.fault
        return x * torch.inf


@pytest.mark.parametrize("fault", [ValueError, KeyboardInterrupt, RuntimeError])
def test_a_failure_leaves_the_model_as_it_was(device, fault):
    model = nn.Sequential(nn.Linear(8, 8), Failing(fault), nn.Linear(8, 8))
    before = copy.deepcopy(model)
    with pytest.raises(fault):
        sparring.prune(model, "2:4", calibration=[torch.randn(20, 8)])
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert classes(model) == classes(before)
    assert all(
        module.training and not (module._forward_hooks or module._forward_pre_hooks) for module in model.modules()
    )


@pytest.mark.parametrize("calibration", [[], {"x": 1}, ["text"], 3])
def test_bad_calibration(calibration):
    with pytest.raises((TypeError, ValueError), match="calibration: expected"):
        sparring.prune(nn.Sequential(nn.Linear(4, 4)), "2:4", calibration=calibration)
