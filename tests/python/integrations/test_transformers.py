"""Pruned and compressed models, and CRF heads, through `save_pretrained` and `from_pretrained`."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import sparring
from sparring.nn import CRF, MaskedLinear, SparseLinear
from tiny_models import FAMILIES, auto_class, build, classes, outputs, sparse, train

stages = pytest.mark.parametrize("compresses", [False, True])


def reload(family, folder, **options):
    home = torch.get_default_device()
    with torch.device("cpu"):
        model, info = auto_class(family).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values())
    return model if "device_map" in options else model.to(home)


def assert_alike(got, want):
    assert classes(got) == classes(want)
    assert_close(outputs(got), outputs(want))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("pattern, compresses, shard", [("2:4", True, "1GB"), (0.6, True, "9KB"), (0.6, False, "9KB")])
def test_round_trips(device, tmp_path, family, pattern, compresses, shard):
    model, fresh = sparse(family, compresses, pattern), build(family)
    model.save_pretrained(tmp_path, max_shard_size=shard)
    assert not hasattr(model.config, "quantization_config")
    sparring.load_compressed(fresh, tmp_path)
    again = reload(family, tmp_path)
    assert not again.training
    for other in (fresh, again):
        assert_alike(other, model)
        sparring.decompress(other)
        assert classes(other) == classes(build(family))
        assert_close(outputs(other), outputs(model))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("pattern, compresses", [("2:4", True), (0.6, True), (0.6, False)])
def test_saves_of_version_1_load(tmp_path, family, pattern, compresses):
    model, fresh = sparse(family, compresses, pattern), build(family)
    state = model.state_dict(keep_vars=True)
    first = {key: tensor.detach() for key, tensor in state.items() if tensor.numel() or not key.endswith(".weight")}
    hf.PreTrainedModel.save_pretrained.__wrapped__(model, tmp_path, state_dict=first)
    sparring.load_compressed(fresh, tmp_path)
    assert_alike(fresh, model)
    if family in ("gpt2", "llama", "bert", "t5"):
        assert_alike(reload(family, tmp_path), model)
    else:
        try:
            assert_alike(reload(family, tmp_path), model)
        except ValueError as error:
            assert "load_compressed" in str(error)  # noqa: PT017


@stages
@pytest.mark.parametrize("family", ["gpt2", "nomic_bert"])
def test_some_layers_alone(tmp_path, family, compresses):
    model = sparse(family, compresses, include=lambda name, _: name.endswith(("k_proj", "attn.c_proj")))
    model.save_pretrained(tmp_path)
    assert_alike(reload(family, tmp_path), model)


def test_a_part_of_a_model_and_a_second_save(tmp_path):
    model = build("gpt2")
    sparring.prune(model.transformer.h[0], "2:4")
    for step in (sparring.compress, lambda model: sparring.prune(model, 0.5), sparring.decompress):
        model.save_pretrained(tmp_path)
        again = reload("gpt2", tmp_path)
        assert_alike(again, model)
        model = pickle.loads(pickle.dumps(again))
        step(model)
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert load_file(tmp_path / "model.safetensors").keys() <= build("gpt2").state_dict().keys()


def test_without_sparring_a_pruned_save_is_dense_and_a_compressed_one_fails(tmp_path):
    cases = [(family, compresses) for family in ("gpt2", "llama", "nomic_bert", "mixtral") for compresses in (0, 1)]
    for family, compresses in cases:
        model = sparse(family, compresses)
        model.save_pretrained(tmp_path / f"{family}-{compresses}")
        torch.save(outputs(model), tmp_path / f"{family}-{compresses}" / "want.pt")
    code = f"""
import sys, pytest, torch
sys.path[:0] = {sys.path!r}
from tiny_models import auto_class, outputs
for family, compresses in {cases!r}:
    folder = f"{tmp_path}/{{family}}-{{compresses}}"
    if compresses:
        pytest.raises(RuntimeError, auto_class(family).from_pretrained, folder)
    else:
        torch.testing.assert_close(outputs(auto_class(family).from_pretrained(folder)), torch.load(folder + "/want.pt"))
assert "sparring" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@stages
@pytest.mark.parametrize("offloads", [False, True])
def test_device_maps(device, tmp_path, compresses, offloads):
    model = sparse("gpt2", compresses)
    model.save_pretrained(tmp_path / "first")
    home = 0 if device == "cuda" else "cpu"
    places = dict.fromkeys(
        ["transformer.wte", "transformer.wpe", "transformer.ln_f", "lm_head", "transformer.h.0"], home
    )
    places["transformer.h.1"] = "disk" if offloads else "cpu"
    again = reload("gpt2", tmp_path / "first", device_map=places, offload_folder=tmp_path / "disk")
    assert_alike(again, model)
    again.save_pretrained(tmp_path / "second")
    assert_alike(reload("gpt2", tmp_path / "second", device_map="auto" if device == "cuda" else "cpu"), model)


@stages
def test_other_dtypes_and_heads(tmp_path, compresses):
    model = sparse("gpt2", compresses)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path / "whole")
    model.transformer.save_pretrained(tmp_path / "base")
    again = reload("gpt2", tmp_path / "whole", dtype=torch.float64)
    assert again.generation_config.max_new_tokens == 3
    assert_close(outputs(again), outputs(copy.deepcopy(model).double()))
    assert_alike(again.half().float(), copy.deepcopy(model).half().float())
    assert_alike(hf.AutoModel.from_pretrained(tmp_path / "whole"), model.transformer)
    assert_alike(reload("gpt2", tmp_path / "base"), model)


@stages
def test_trainer_trains_and_resumes(tmp_path, compresses):
    def trained(model, steps, resume=None):
        options = {"max_steps": steps, "save_steps": 2, "use_cpu": True, "lr_scheduler_type": "constant"}
        arguments = hf.TrainingArguments(tmp_path / "run", learning_rate=0.01, disable_tqdm=True, **options)
        tokens = torch.arange(3, 11)
        hf.Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 32).train(resume)
        return model.eval()

    sparse("gpt2", compresses).save_pretrained(tmp_path / "start")
    start, whole = reload("gpt2", tmp_path / "start"), trained(reload("gpt2", tmp_path / "start"), 3)
    assert not torch.allclose(outputs(whole), outputs(start), atol=1e-3)
    assert_alike(trained(start, 3, str(tmp_path / "run" / "checkpoint-2")), whole)


@pytest.mark.parametrize("key", ["bitmask", "compressed", "row_offsets", "shape"])
@pytest.mark.parametrize("how", ["gone", "shorter"])
def test_a_damaged_save_is_refused(tmp_path, key, how):
    sparse("llama", True).save_pretrained(tmp_path)
    state, key = load_file(tmp_path / "model.safetensors"), f"model.layers.0.mlp.up_proj.{key}"
    tensor = state.pop(key)
    save_file(state | ({} if how == "gone" else {key: tensor[:-1]}), tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises((ValueError, TypeError, RuntimeError)):
        hf.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.Adafactor])
def test_an_earlier_optimizer_trains_transposed_layers(device, optimizer_class):
    model = build("gpt2").double()
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = (optimizer_class(each.parameters(), 0.01) for each in (model, twin))
    for change in (lambda model: None, lambda model: sparring.prune(model, 0.0), sparring.decompress):
        change(model)
        before = copy.deepcopy(model)
        _held_loss = train(model, optimizer)
        train(twin, twin_optimizer)
        assert not any(torch.equal(*pair) for pair in zip(model.parameters(), before.parameters(), strict=True))
        if optimizer_class is not torch.optim.Adafactor:  # its factored state starts afresh
            assert_close(outputs(model), outputs(twin), rtol=1e-5, atol=1e-5)


def test_a_pruned_conv1d_is_outputs_by_inputs():
    model = build("gpt2")
    want = model.transformer.h[0].mlp.c_fc.weight.detach().clone()
    sparring.prune(model, 0.5, scores=lambda name, layer: layer.weight)
    layer = model.transformer.h[0].mlp.c_fc
    assert_close((layer.weight, layer.state_dict()["weight"].T), (want.T.where(want.median() < want.T, 0),) * 2)
    with pytest.raises(ValueError, match=r"c_attn: .*\[inputs, outputs\] = \(32, 96\), got \(96, 32\)"):
        sparring.prune(build("gpt2"), 0.5, scores=lambda name, layer: layer.weight.T)


def test_the_report_counts_the_whole_model():
    model = build("qwen3_moe")
    total = sum(parameter.numel() for parameter in model.parameters())
    report = sparring.prune(model, "2:4")
    zeros = sum(int((parameter == 0).sum()) for parameter in model.parameters())
    assert (report.parameters, report.zeros) == (total, zeros)
    assert f"{zeros / total:.1%} of the model's" in str(report)
    assert "stacked experts" in report.skipped["model.layers.1.mlp.experts.gate_up_proj"]
    assert sparring.compress(model).zeros == zeros


class Tagger(hf.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert, self.head = hf.BertModel(config), MaskedLinear(32, 3)
        self.crf = CRF(3, True, allowed=[[1, 1, 0], [1, 1, 1], [1, 1, 1]], allowed_start=[True, True, False])
        self.post_init()


def test_a_new_crf_head_is_initialised_and_keeps_its_rules(device, deterministic, tmp_path):
    def loaded(folder):
        with torch.device("cpu"):
            return Tagger.from_pretrained(tmp_path / folder, device_map=device)

    build("bert").save_pretrained(tmp_path / "encoder")
    first = loaded("encoder")  # new memory is NaN and True here
    assert all(0 < parameter.abs().max() <= 0.2 for parameter in (*first.crf.parameters(), *first.head.parameters()))
    assert first.head.mask.all()
    first.head.mask[0], first.head.weight.data[0] = False, 0
    sparring.prune(first.bert, "2:4")
    sparring.compress(first.bert)
    first.save_pretrained(tmp_path / "tagger")
    second = loaded("tagger")
    assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
    assert any(isinstance(module, SparseLinear) for module in second.modules())
    with torch.device("meta"):
        third = Tagger(first.config)
    sparring.load_compressed(third, tmp_path / "tagger")
    for crf in (first.crf, second.crf, third.crf.to(device)):
        assert crf.decode(torch.tensor([[[0.0, 2, 9], [30, 0, 0], [0, 2, 9]]])) == [[1, 0, 1]]


def test_ordinary_keys_may_end_in_scale(tmp_path):
    def network():
        model = nn.Sequential(nn.Linear(8, 8))
        model.hc_scale = nn.Parameter(torch.randn(3))
        model.base_model_prefix = "model"
        return model

    model, fresh = network(), nn.ModuleDict({"model": network()})
    fresh.base_model_prefix = "model"
    save_file(model.state_dict(), tmp_path / "m.safetensors")
    sparring.load_compressed(fresh, tmp_path)
    assert torch.equal(fresh.model.hc_scale, model.hc_scale)
