"""prune, compress, decompress and load_compressed."""

import copy
import json
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune as torch_prune

import sparring
from sparring.nn import MaskedLinear, SparseLinear

patterns = pytest.mark.parametrize("pattern", ["2:4", 0.7])


def network():
    return nn.Sequential(nn.Linear(21, 70), nn.LayerNorm(70), nn.Sequential(nn.Linear(70, 9, bias=False)))


def classes(model):
    return [type(module) for module in model.modules()]


def compressed_state(pattern):
    model = network()
    sparring.prune(model, pattern)
    sparring.compress(model)
    return model, {key: value.cpu() for key, value in model.state_dict().items()}


@pytest.mark.parametrize("share", [0, 0.4, 0.7, 1])
def test_prune_keeps_the_largest(device, share):
    model = network()
    model[0].weight.data = model[0].weight.mul(20).round()  # with many ties
    parameter, before = model[0].weight, model[0].weight.abs().detach()
    assert list(sparring.prune(model, share).changed) == ["0", "2.0"]
    mask = model[0].mask
    assert model[0].weight is parameter
    assert (~mask).sum() == round(share * mask.numel())
    assert torch.equal(parameter.abs(), before * mask)
    assert share in (0, 1) or before[mask].min() >= before[~mask].max()
    assert ("0" in sparring.compress(model).changed) == (share >= 0.4)


def test_pruning_again_and_training_keep_the_zeros(device):
    model = network()
    sparring.prune(model, 0.5)
    first = model[0].mask.clone()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(8, 21)).square().sum().backward()
    optimizer.step()
    assert torch.equal(model[0].weight != 0, first)
    sparring.prune(model, 0.8)
    assert (model[0].mask <= first).all()
    assert model[0].mask.sum() == round(0.2 * first.numel())


@patterns
def test_there_and_back(device, pattern):
    model, x = network().eval().requires_grad_(False), torch.randn(5, 21)
    sparring.prune(model, pattern, include=lambda name, layer: layer.out_features > 10)
    want = model(x)
    report = sparring.compress(model)
    assert (type(model[0]), type(model[2][0])) == (SparseLinear, nn.Linear)
    assert "1 of 2" in str(report)
    assert "0.0% zeros" in report.skipped["2.0"]
    torch.testing.assert_close(model(x), want)
    model = copy.deepcopy(model)
    sparring.decompress(model)
    assert classes(model) == classes(network())
    assert not any(module.training for module in model.modules())
    assert not any(parameter.requires_grad for parameter in model.parameters())
    network().load_state_dict(model.state_dict())
    torch.testing.assert_close(model(x), want)


def test_layers_built_by_hand(device, tmp_path):
    def build():
        return nn.Sequential(MaskedLinear(8, 12, activation="gelu"), nn.Linear(12, 4))

    model, fresh, x = build(), build(), torch.randn(3, 8)
    model[0].mask.copy_(sparring.mask_2_4(model[0].weight))
    model[1] = SparseLinear(sparring.Bitmap.from_dense(model[1].weight), model[1].bias)
    want = model(x)
    sparring.compress(model)
    save_file(model.state_dict(), tmp_path / "m.safetensors")
    sparring.load_compressed(fresh, tmp_path / "m.safetensors")
    sparring.decompress(model)
    assert classes(model) == classes(build())
    torch.testing.assert_close((model(x), fresh(x)), (want, want))


def test_pytorch_pruning(device, tmp_path):
    model, fresh, x = network(), network(), torch.randn(5, 21)
    torch_prune.l1_unstructured(model[0], "weight", 0.8)
    torch_prune.l1_unstructured(model[0], "bias", 0.5)
    torch_prune.l1_unstructured(model[2][0], "weight", 0.1)
    model[0].weight_orig.data *= 2  # as an optimizer would: `.weight` is now out of date
    want = model(x).detach()
    model[0].weight = model[0].weight.detach() * 0
    assert list(sparring.compress(model).changed) == ["0"]
    save_file(model.state_dict(), tmp_path / "m.safetensors")
    sparring.load_compressed(fresh, tmp_path / "m.safetensors")
    sparring.decompress(model)
    torch.testing.assert_close((model(x), fresh(x)), (want, want))


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.encoder = nn.Embedding(8, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.tied, self.read, self.hooked, self.free, self.shared = (nn.Linear(8, 8) for _ in range(5))
        self.again, self.scaled = self.shared, Scaled(8, 8)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.tied.weight = self.embedding.weight
        self.hooked.register_forward_hook(lambda _layer, _inputs, out: out + 1)
        nn.init.eye_(self.free.weight)

    def project(self, x):
        return x @ self.read.weight

    def forward(self, tokens):
        x = self.project(self.encoder(self.embedding(tokens)))
        return self.tied(self.normed(self.scaled(self.again(self.shared(self.free(self.hooked(x)))))))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4)])

    def forward(self, x):
        return sum(x @ layer.weight for layer in self.layers)


def test_layers_that_cannot_be_swapped_are_left(device):
    model, tokens = Awkward().eval(), torch.randint(8, (2, 3))
    want, report = model(tokens), sparring.prune(model, "2:4")
    assert list(report.changed) == ["free"] == list(sparring.compress(model).changed)
    reasons = {"tied": "tied", "shared": "tied", "read": "Awkward reads", "hooked": "hooks", "scaled": "forward"}
    reasons |= {"encoder.self_attn.out_proj": "MultiheadAttention reads", "encoder.linear1": "reads", "normed": "param"}
    assert all(word in report.skipped[name] for name, word in reasons.items())
    with torch.no_grad():
        torch.testing.assert_close(model(tokens), want)
    assert "Stack reads" in str(sparring.prune(Stack(), 0.5))
    assert "whole model" in str(sparring.prune(nn.Linear(4, 4), 0.5))


@pytest.mark.parametrize("pattern", ["4:8", 1.5, -0.1, float("nan"), True, None, "0.5"])
def test_bad_patterns(pattern):
    with pytest.raises(ValueError, match="pattern: expected"):
        sparring.prune(network(), pattern)


@given(
    shape=st.sampled_from([(1, 1), (7, 5), (70, 21), (400, 250)]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int32]),
    share=st.floats(0, 1),
    spread=st.sampled_from([0, 0.7, 1000]),
)
def test_scores_rank_like_a_stable_sort(device, shape, dtype, share, spread):
    torch.manual_seed(sum(shape))
    scores = (torch.randn(shape, dtype=torch.float64) * spread).round(decimals=1).to(dtype)
    model = nn.Sequential(nn.Linear(*shape[::-1]))
    sparring.prune(model, share, scores=lambda name, layer: scores)
    order = scores.double().add(0.0).flatten().argsort(descending=True, stable=True)
    assert torch.equal(model[0].mask.flatten(), order.argsort() < scores.numel() - round(share * scores.numel()))


@pytest.mark.parametrize("bad", [None, torch.ones(3), torch.ones(9, 70, device="meta")])
def test_bad_scores_change_nothing(bad):
    model = network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=r"scores of 2\.0: expected"):
        sparring.prune(model, 0.5, scores=lambda name, layer: layer.weight if name == "0" else bad)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@patterns
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prune_takes_little_memory(device, pattern, dtype):
    model = nn.Sequential(nn.Linear(2048, 1024, dtype=dtype))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        sparring.prune(model, pattern)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert 0 < peak < 1.5 * model[0].weight.nbytes


def test_an_earlier_optimizer_trains_what_pytorch_pruned(device):
    model = network()
    for name in ("weight", "bias"):
        torch_prune.l1_unstructured(model[0], name, 0.5)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(8, 21)
    want = model(x).detach()
    for change in (lambda: sparring.prune(model, 0.0), lambda: sparring.compress(model)):
        change()
        torch.testing.assert_close(model(x), want)
        before = copy.deepcopy(list(model.parameters()))
        model(x).square().sum().backward()
        optimizer.step()
        assert not any(torch.equal(*pair) for pair in zip(model.parameters(), before, strict=True))
        want = model(x).detach()


@pytest.mark.parametrize("kept, kind", [(1, sparring.Sparse24), (0.8, sparring.Sparse24), (0.6, sparring.Bitmap)])
def test_compress_takes_a_bitmap_that_is_much_smaller(device, kept, kind):
    model = nn.Sequential(nn.Linear(512, 256))
    sparring.prune(model, "2:4")
    model[0].mask &= torch.rand(256, 512) < kept
    sparring.compress(model)
    assert type(model[0].packed) is kind


@patterns
def test_loads_into_other_dtypes_and_the_meta_device(device, tmp_path, pattern):
    (model, state), x = compressed_state(pattern), torch.randn(3, 21)
    save_file(state, tmp_path / "part-1.safetensors")
    wide, empty = network().double(), network().to("meta")
    sparring.load_compressed(wide, str(tmp_path))
    sparring.load_compressed(empty, tmp_path)
    (tmp_path / "part-1.safetensors").write_bytes(b"")  # nothing may still map the file
    torch.testing.assert_close((wide(x.double()).float(), empty.to(device)(x)), (model(x), model(x)))


def assert_refused(path, message, model=None):
    model = network() if model is None else model
    before, kinds = copy.deepcopy(model.state_dict()), classes(model)
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        sparring.load_compressed(model, path)
    assert classes(model) == kinds
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def damaged(tensor, how, place):
    flat = tensor.clone().flatten()
    if how == "shorter":
        return tensor[:-1].clone()
    if how == "longer":
        return torch.cat([tensor, tensor[:1]])
    if how == "another axis":
        return tensor[None].clone()
    if how == "another dtype" or tensor.is_floating_point():
        return tensor.to(torch.int16 if tensor.is_floating_point() else torch.float32)
    flat[place % len(flat)] ^= 1 << place % (8 * tensor.element_size() - 1)
    return flat.view(tensor.shape)


@patterns
@settings(max_examples=150)
@given(data=st.data(), place=st.integers(0, 10**6))
def test_any_damaged_key_is_refused(device, tmp_path, pattern, data, place):
    state = compressed_state(pattern)[1]
    key = data.draw(st.sampled_from(sorted(key for key in state if state[key].numel())))
    how = data.draw(
        st.sampled_from(["flipped", "shorter", "longer", "another axis", "another dtype", "gone", "renamed"])
    )
    tensor = state.pop(key)
    if how != "gone":
        state[key + "x" * (how == "renamed")] = tensor if how == "renamed" else damaged(tensor, how, place)
    save_file(state, tmp_path / "m.safetensors")
    assert_refused(tmp_path / "m.safetensors", rf"^{key.rpartition('.')[0]}\.\w+")


@patterns
@given(place=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255), cut=st.booleans())
def test_any_damaged_byte_loads_safely_or_is_refused(device, tmp_path, pattern, place, byte, cut):
    path = tmp_path / "m.safetensors"
    save_file(compressed_state(pattern)[1], path)
    content = bytearray(path.read_bytes())
    at = int(place**3 * len(content))
    content[at : None if cut else at + 1] = [byte]
    path.write_bytes(content)
    model = network()
    try:
        sparring.load_compressed(model, path)
    except (ValueError, TypeError):
        assert classes(model) == classes(network())
    else:
        torch.testing.assert_close(model[0].state_dict()["bitmask"].cpu(), load_file(path)["0.bitmask"])
        assert model(torch.randn(20, 21)).shape == (20, 9)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda state: {"0.weight_scale": torch.ones(70, 1)}, r"0\.weight_scale.*quantised"),
        (lambda state: {"0.compressed": state["0.compressed"].to(torch.int8)}, r"0\.compressed.*int8.*quantised"),
        (lambda state: {"0.compressed": state["0.compressed"].to(torch.float8_e4m3fn)}, "float8.*quantised"),
        (lambda state: {"0.weight": torch.ones(70, 21)}, r"0\.weight: .*both"),
        (lambda state: {"3.weight": torch.ones(1)}, r"3\.weight: .*keys that the model has"),
        (lambda state: {"2.0.bias": torch.ones(9)}, r"2\.0\.bias: .*keys that the model has"),
        (lambda state: {"0.shape": torch.empty(2**40, 0, dtype=torch.long)}, r"^0\.shape: .{0,120}$"),
        (lambda state: {"0.mask": torch.ones(70, 21).bool()}, r"0\.mask"),
    ],
)
def test_foreign_keys_are_refused(tmp_path, change, message):
    state = compressed_state("2:4")[1]
    save_file(state | change(state), tmp_path / "m.safetensors")
    assert_refused(tmp_path / "m.safetensors", message)


def test_bad_folders_are_refused(tmp_path):
    assert_refused(tmp_path / "nothing", "missing")
    assert_refused(tmp_path, "has none")
    state = compressed_state(0.5)[1]
    for name in ("a", "b"):
        save_file(state, tmp_path / f"{name}.safetensors")
    assert_refused(tmp_path, "again in .*b.safetensors")
    for places in ({"0.bias": "../a.safetensors"}, {"0.bias": "c.safetensors"}, {"0.bias": 3}, None):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        assert_refused(tmp_path, "index.json: expected")
    scheme = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"group_0": {}}}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    assert_refused(tmp_path, "quantised.*int-quantized")


def test_tied_weights_must_agree(tmp_path):
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    save_file({"0.weight": torch.ones(4, 4), "1.weight": torch.zeros(4, 4)}, tmp_path / "m.safetensors")
    assert_refused(tmp_path, r"1\.weight: .*0\.weight", model)
    save_file({"1.weight": torch.ones(4, 4)}, tmp_path / "m.safetensors")
    sparring.load_compressed(model, tmp_path)
    assert model[0].weight is model[1].weight
    assert (model[0].weight == 1).all()
