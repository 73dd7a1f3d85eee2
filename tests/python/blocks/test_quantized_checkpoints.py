"""fp8 and mxfp4 checkpoints through `from_pretrained`."""

import copy
from functools import partial

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from expert_layers import FLOAT8, random_mxfp4, scaled
from reference import assert_same

SIZES = {"vocab_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
pytestmark = pytest.mark.glue


def write_mxfp4(_folder):
    config = transformers.GptOssConfig(
        **SIZES, hidden_size=64, intermediate_size=96, num_local_experts=4, num_experts_per_tok=2
    )
    wide = transformers.GptOssForCausalLM._from_config(config, experts_implementation="eager")
    state = dict(wide.state_dict())
    for name in [name for name in state if name.endswith("_proj")]:
        codes, scales = random_mxfp4(*state[name].mT.shape)
        state.pop(name).copy_(scaled(codes, scales).mT)
        state[f"{name}_bias"].normal_(std=0.1)
        state |= {f"{name}_blocks": codes.unflatten(2, (-1, 16)), f"{name}_scales": scales}
    return wide, state, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def write_float8(folder, inner=256, block=128, expert_scales=torch.float32):
    config = transformers.Qwen3MoeConfig(
        **SIZES, hidden_size=256, moe_intermediate_size=inner, num_experts=4, num_experts_per_tok=2
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
    dense = load_file(folder / "model.safetensors")
    state = dict(dense)
    for name in [name for name in state if name.endswith("_proj.weight")]:
        codes = state[name] = (dense[name] * 1000).to(FLOAT8)
        scales = torch.rand([-(-size // block) for size in codes.shape if block]) / 500
        scales = state[f"{name}_scale_inv"] = scales.to(expert_scales if "experts" in name else torch.float32)
        dense[name] = scaled(codes[None], scales[None])[0].float() if block else codes.float() * scales
    save_file(dense, folder / "model.safetensors")
    wide = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    return (
        wide,
        state,
        {"quant_method": "fp8", "weight_block_size": block and [block, block], "activation_scheme": "dynamic"},
    )


def written(folder, write, **options):
    """A checkpoint's folder, its tensors, and the wide model that they stand for."""
    with torch.device("cpu"):
        wide, state, quantization = write(folder, **options)
    config = copy.deepcopy(wide.config)
    config.quantization_config = quantization
    config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors")
    return folder, state, wide.eval()


@pytest.fixture(params=[write_mxfp4, write_float8, partial(write_float8, expert_scales=torch.bfloat16)])
def checkpoint(request, tmp_path):
    return written(tmp_path, request.param)


def load(folder, **options):
    with torch.device("cpu"):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def test_it_stays_packed_and_is_saved_unchanged(device, checkpoint):
    folder, state, wide = checkpoint
    packed = load(folder, experts_implementation="sparring", device_map=device)
    stored = [own for own in packed.model.layers[0].mlp.experts.parameters() if own.dim() > 2]
    assert sum(own.nbytes for own in stored) < sum(own.numel() for own in stored) * 1.01
    assert not any(own.requires_grad for own in stored)
    ids, wide = torch.randint(64, (2, 9)), wide.to(device)
    with torch.inference_mode():
        torch.testing.assert_close(packed(ids).logits, wide(ids).logits, rtol=1e-4, atol=1e-5)
    found = [torch.autograd.grad(own(ids, labels=ids).loss, own.model.embed_tokens.weight) for own in (packed, wide)]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)
    packed.save_pretrained(folder / "again")
    again = load_file(folder / "again" / "model.safetensors")
    assert again.keys() == state.keys()
    assert all(torch.equal(again[name].view(torch.uint8), own.view(torch.uint8)) for name, own in state.items())
    reloaded = load(folder / "again", experts_implementation="sparring").to(device)
    assert_same(reloaded(ids).logits, packed(ids).logits)


@pytest.mark.parametrize(("inner", "block"), [(96, 128), (192, 128), (130, 128), (128, None)])
def test_other_layouts_of_scales_load(tmp_path, inner, block):
    folder, _, wide = written(tmp_path, write_float8, inner=inner, block=block)
    with torch.device("cpu"):
        model, ids = load(folder, experts_implementation="sparring"), torch.randint(64, (2, 9))
        torch.testing.assert_close(model(ids).logits, wide(ids).logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_cast_leaves_the_codes_and_scales(device, checkpoint, dtype):
    folder, state, wide = checkpoint
    packed, ids = load(folder, experts_implementation="sparring").to(device, dtype), torch.randint(64, (2, 9))
    assert packed.lm_head.weight.dtype == dtype
    packed.save_pretrained(folder / "again")
    again = load_file(folder / "again" / "model.safetensors")
    for name in (name for name, own in state.items() if own.itemsize == 1 or "scale" in name):
        assert torch.equal(again[name].view(torch.uint8), state[name].view(torch.uint8)), name
    rounded = wide.to(device).state_dict()
    for name in rounded.keys() & {name for name, own in packed.state_dict().items() if own.dtype == dtype}:
        rounded[name].copy_(rounded[name].to(dtype))
    torch.testing.assert_close(packed.to(torch.float32)(ids).logits, wide(ids).logits, rtol=1e-2, atol=1e-3)


def test_codes_without_their_scales_are_refused(checkpoint):
    folder, state, _ = checkpoint
    kept = {name: own for name, own in state.items() if not ("down_proj" in name and "scale" in name)}
    save_file(kept, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"down_proj_scale\w+: expected the scales"):
        load(folder, experts_implementation="sparring")


def test_an_adapter_on_the_experts_is_refused(checkpoint):
    packed = load(checkpoint[0], experts_implementation="sparring")
    with pytest.raises(ValueError, match=r"frozen, got model\.layers\.0\.mlp\.experts\.down_proj"):
        get_peft_model(packed, LoraConfig(target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"]))


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"])
def test_lora_trains_through_it(device, checkpoint, targets):
    packed = load(checkpoint[0], experts_implementation="sparring").to(device)
    model = get_peft_model(packed, LoraConfig(target_modules=targets))
    optimizer, ids, losses = torch.optim.Adam(model.parameters(), 1e-2), torch.randint(64, (2, 9)), []
    for _ in range(8):
        losses.append(model(ids, labels=ids).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.05
    assert all(own.grad is not None for own in model.parameters() if own.requires_grad)


def test_trainer_takes_it_without_adapters(checkpoint):
    options = transformers.TrainingArguments(
        checkpoint[0] / "run", max_steps=2, use_cpu=True, report_to=[], save_strategy="no"
    )
    model, ids = load(checkpoint[0], experts_implementation="sparring"), torch.randint(64, (9,))
    transformers.Trainer(model, options, train_dataset=[{"input_ids": ids, "labels": ids}] * 16).train()
    assert not torch.equal(model.lm_head.weight, checkpoint[2].lm_head.weight)


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would fetch its own kernels")
def test_other_implementations_widen_as_ever(checkpoint):
    folder, _, wide = checkpoint
    model = load(folder, experts_implementation="eager")
    assert not hasattr(model.config, "quantization_config")
    name = "model.layers.0.mlp.experts.down_proj"
    torch.testing.assert_close(model.get_parameter(name).float(), wide.get_parameter(name), rtol=2**-8, atol=0)
