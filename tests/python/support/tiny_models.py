"""Small transformers models of many architectures."""

import torch
import transformers as hf

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DENSE = {**SMALL, **TOKENS, "intermediate_size": 44}
EXPERTS = {**DENSE, "num_key_value_heads": 2, "num_experts_per_tok": 2}
CAUSAL = {
    "gpt2": {**SMALL, **TOKENS},
    "llama": DENSE,
    "gpt_neox": DENSE,
    "mixtral": {**EXPERTS, "num_local_experts": 3},
    "qwen3_moe": {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 64},
}
# transformers joins or renames the layers of the first four when it saves them. T5's `_init_weights` reads its layers'.
OTHERS = {
    "nomic_bert": DENSE,
    "jina_embeddings_v3": DENSE,
    "gte": DENSE,
    "dinov2": {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "use_swiglu_ffn": True},
    "bert": DENSE,
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 1, "num_heads": 2},
}
FAMILIES = [family for family in (*CAUSAL, *OTHERS) if family in hf.CONFIG_MAPPING]


def auto_class(family):
    return hf.AutoModelForCausalLM if family in CAUSAL else hf.AutoModel


def build(family):
    return auto_class(family).from_config(hf.AutoConfig.for_model(family, **(CAUSAL | OTHERS)[family])).eval()


def sparse(family, compresses, pattern=0.6, **options):
    import sparring  # the rest of this file also serves a process without it

    model = build(family)
    sparring.prune(model, pattern, **options)
    for layer in model.modules():
        if isinstance(layer, sparring.nn.MaskedLinear):
            layer.weight.data.masked_fill_(~layer.mask, 0.3)  # as momentum would
    if compresses:
        sparring.compress(model)
    return model


def outputs(model):
    """The same input each time."""
    generator, home = torch.Generator().manual_seed(0), torch.get_default_device()
    if model.main_input_name == "pixel_values":
        return model(torch.randn(1, 3, 28, 28, generator=generator, device="cpu").to(home))[0]
    tokens = torch.randint(3, 50, (2, 7), generator=generator, device="cpu").to(home)
    return model(input_ids=tokens, **({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}))[0]


def classes(model):
    return [type(module) for module in model.modules()]


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (outputs(model) - 1).square().mean()
        loss.backward()
        optimizer.step()
    return loss
