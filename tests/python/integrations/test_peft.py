"""LoRA on pruned and compressed models."""

import copy

import peft
import pytest
import torch
from torch.testing import assert_close

import sparring
from sparring.nn import MaskedLinear, SparseLinear
from tiny_models import build, classes, outputs, train

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def make_sparse(model, compresses):
    report = sparring.prune(model, "2:4", include=lambda name, _: "lm_head" not in name)
    if compresses:
        sparring.compress(model)
    return report


@pytest.mark.parametrize("family, layers", [("gpt2", 8), ("llama", 14)])
@pytest.mark.parametrize("compresses", [False, True])
@pytest.mark.parametrize("lora_first", [False, True])
def test_lora_trains_saves_and_merges(device, tmp_path, family, layers, compresses, lora_first):
    model, config = build(family), peft.LoraConfig(target_modules="all-linear")
    base = copy.deepcopy(model)
    model = peft.get_peft_model(model, config) if lora_first else model
    assert len(make_sparse(model, compresses).changed) == layers
    model = (model if lora_first else peft.get_peft_model(model, config)).eval()
    assert count(model, SparseLinear if compresses else MaskedLinear) == count(model, peft.tuners.lora.Linear) == layers
    adapters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert len(adapters) == 2 * layers
    assert all(parameter.all() for name, parameter in adapters.items() if "lora_A" in name)
    optimizer = torch.optim.AdamW(adapters.values(), 0.01)
    assert train(model, optimizer, 1) > train(model, optimizer, 3)

    want = outputs(model)
    model.save_pretrained(tmp_path)
    make_sparse(base, compresses)
    assert_close(outputs(peft.PeftModel.from_pretrained(base, tmp_path, torch_device=device)), want)
    decompressed = copy.deepcopy(model)
    sparring.decompress(decompressed)
    assert_close(outputs(decompressed.merge_and_unload()), want)
    with pytest.warns(UserWarning, match="dense again"):
        merged = model.merge_and_unload()
    assert classes(merged) == classes(build(family))
    assert_close(outputs(merged), want)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        {"kasa_config": {"beta": 0.1}},
        {"velora_config": {"num_groups": 2}},
        {"use_bdlora": peft.BdLoraConfig(target_modules_bd_a=["q_proj"])},
    ],
)
def test_what_needs_a_dense_weight_is_refused(options):
    model = build("llama")
    make_sparse(model, True)
    with pytest.raises(ValueError, match=f"{next(iter(options))}.*decompress"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **options))


def test_other_adapters_are_left_alone():
    config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True, modules_to_save=["k_proj"])
    model = peft.get_peft_model(build("llama"), config)
    skipped = make_sparse(model, True).skipped
    attention = "base_model.model.model.layers.0.self_attn."
    assert "other than plain LoRA" in skipped[attention + "q_proj.base_layer"]
    assert "adapter" in skipped[attention + "k_proj.modules_to_save.default"]
    assert outputs(model).isfinite().all()
