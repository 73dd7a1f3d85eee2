"""Keeps a checkpoint's fp8 or mxfp4 experts packed, on every device, if the model's experts are Sparring's.

transformers' quantizers decide to widen before they see the model. These put that off, and are otherwise the same.
"""

from importlib import import_module
from math import ceil
from typing import Any

import torch
from torch import nn
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from sparring._integrations.formulas import formula_of
from sparring._integrations.mxfp4_experts import Mxfp4Experts
from sparring._integrations.saved_layers import saved_dtypes, saved_modules


def install(library: Any) -> None:
    mapping = library.AUTO_QUANTIZER_MAPPING
    for name, theirs, ours in (
        ("fp8", FineGrainedFP8HfQuantizer, Float8Quantizer),
        ("mxfp4", Mxfp4HfQuantizer, Mxfp4Quantizer),
    ):
        if mapping.get(name) is theirs:
            mapping[name] = ours


def _our_experts(model: Any) -> dict[str, Any]:
    return {
        name: layer
        for name, layer in model.named_modules()
        if "down_proj" in layer._parameters
        and getattr(getattr(layer, "config", None), "_experts_implementation", None) == "sparring"
    }


class _Deciding:
    """A base before one of transformers' quantizers."""

    pre_quantized: bool
    quantization_config: Any
    keeps_packed = False
    _put_off: tuple[Any, Any] | None = None

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if self.pre_quantized and not self.quantization_config.dequantize:
            self._put_off = args, kwargs
        else:
            super().validate_environment(*args, **kwargs)  # type: ignore[misc]

    def _decide(self, can_keep: bool) -> bool:
        if self._put_off is not None:
            (args, kwargs), self._put_off, self.keeps_packed = self._put_off, None, can_keep
            if not can_keep:
                super().validate_environment(*args, **kwargs)  # type: ignore[misc]
        return self.keeps_packed

    @property
    def is_trainable(self) -> bool:
        return self.keeps_packed or super().is_trainable  # type: ignore[misc]

    @property
    def is_qat_trainable(self) -> bool:
        """`Trainer` asks this of a model without adapters."""
        return self.keeps_packed or super().is_qat_trainable  # type: ignore[misc]

    @property
    def is_compileable(self) -> bool:
        return self.keeps_packed or super().is_compileable  # type: ignore[misc]


class Float8Quantizer(_Deciding, FineGrainedFP8HfQuantizer):
    _has_bfloat16_scales = False

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # The first releases of transformers 5 cannot hand float8 experts to another implementation.
        is_offered = hasattr(import_module("transformers.integrations.finegrained_fp8"), "ALL_FP8_EXPERTS_FUNCTIONS")
        has_experts, block = is_offered and bool(_our_experts(model)), self.quantization_config.weight_block_size
        files = (has_experts and kwargs.get("checkpoint_files")) or []
        saved = saved_modules(files)
        self._has_bfloat16_scales = saved_dtypes(files, "*.experts.*scale_inv") == {"BF16"}
        is_joined = bool(saved) and not any("down_proj_scale_inv" in names for names in saved.values())
        # Where the load joins the experts' tensors, it cannot join scales that have no axes.
        must_widen = block is None and is_joined
        self.quantization_config.dequantize |= must_widen
        self._decide(has_experts and not must_widen)
        super()._process_model_before_weight_loading(model, **kwargs)
        for layer in _our_experts(model).values() if self.keeps_packed and is_joined else ():
            if (scales := layer._parameters.get("gate_up_proj_scale_inv")) is not None:
                # transformers makes room for the blocks of one matrix, which can be fewer than those of its halves.
                rows = 2 * ceil(layer.intermediate_dim / block[0])
                layer.gate_up_proj_scale_inv = nn.Parameter(scales.new_empty(len(scales), rows, scales.shape[2]))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        done = super()._process_model_after_weight_loading(model, **kwargs)
        if not self.keeps_packed:
            return done
        from sparring._integrations.float8_layers import Float8Experts, Float8Linear, quantized_tensors

        ours = {kind.__bases__[-1]: kind for kind in (Float8Experts, Float8Linear)}
        for layer in _our_experts(model).values() if self._has_bfloat16_scales else ():
            for name in [name for name in layer._parameters if name.endswith("scale_inv")]:
                # The load widened it.
                layer._parameters[name] = nn.Parameter(layer._parameters[name].to(torch.bfloat16))
        for layer in model.modules():
            for parameter in quantized_tensors(layer):
                parameter.requires_grad_(False)
            if kind := ours.get(type(layer)):
                layer.__class__ = kind
                if hasattr(layer, "_old_forward"):  # where a device map's hook goes on
                    layer._old_forward = kind.forward.__get__(layer)
        return done


class Mxfp4Quantizer(_Deciding, Mxfp4HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> None:
        skipped = self.quantization_config.modules_to_not_convert
        formulas = {
            name: formula_of(layer) if type(layer).__name__ == "GptOssExperts" else None
            for name, layer in _our_experts(model).items()
            if should_convert_module(name, skipped)
        }
        if not self._decide(bool(formulas) and all(formulas.values())):
            super()._process_model_before_weight_loading(model, *args, **kwargs)
            return
        for name, formula in formulas.items():
            model.set_submodule(name, Mxfp4Experts(model.get_submodule(name), formula or ()))

    def get_weight_conversions(self) -> Any:
        return [] if self.keeps_packed else super().get_weight_conversions()

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        return (None, {}) if self.keeps_packed else super().get_state_dict_and_metadata(model)
