"""Gives a model on the meta device the layers that `from_pretrained` would, for a config that is quantized."""

import importlib.util
from typing import Any

import torch

BLOCK, SCALE_BLOCK = 64, 256  # bitsandbytes' defaults, which transformers keeps


def quantize_as_configured(model: Any) -> None:
    """Only bitsandbytes' formats follow from a config. Call it under the meta device."""
    given = getattr(model.config, "quantization_config", None)
    if not isinstance(given, dict) or not (given.get("load_in_4bit") or given.get("load_in_8bit")):
        return
    if importlib.util.find_spec("bitsandbytes") is None:
        return
    import transformers

    settings = transformers.BitsAndBytesConfig.from_dict(given)
    skipped = settings.llm_int8_skip_modules or ()
    for name, module in list(model.named_modules()):
        is_skipped = module is model.get_output_embeddings() or any(f".{part}." in f".{name}." for part in skipped)
        if type(module) is torch.nn.Linear and not is_skipped:
            model.set_submodule(name, _quantized(module, settings))
    setattr(model, "is_loaded_in_4bit" if settings.load_in_4bit else "is_loaded_in_8bit", True)


def _quantized(plain: torch.nn.Linear, settings: Any) -> torch.nn.Module:
    import bitsandbytes as bnb

    sizes = (plain.in_features, plain.out_features, plain.bias is not None)
    if settings.load_in_8bit:
        layer = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=settings.llm_int8_threshold)
        codes = torch.empty(plain.weight.shape, dtype=torch.int8)
        layer.weight = bnb.nn.Int8Params(codes, requires_grad=False, SCB=torch.empty(plain.out_features))
        return layer
    kind = {"compress_statistics": settings.bnb_4bit_use_double_quant, "quant_type": settings.bnb_4bit_quant_type}
    layer = bnb.nn.Linear4bit(*sizes, settings.bnb_4bit_compute_dtype, **kind)
    codes = torch.empty(-(-plain.weight.numel() // 2), 1, dtype=torch.uint8)
    state = _state(bnb.functional.QuantState, plain.weight, settings)
    layer.weight = bnb.nn.Params4bit(codes, quant_state=state, bnb_quantized=True, **kind)
    return layer


def _state(new: Any, weight: torch.Tensor, settings: Any) -> Any:
    """Made by hand, since quantizing a meta tensor would leave a meta table in bitsandbytes' cache."""
    blocks, nested = -(-weight.numel() // BLOCK), {}
    if settings.bnb_4bit_use_double_quant:
        inner = new(torch.empty(-(-blocks // SCALE_BLOCK)), None, torch.empty(256), SCALE_BLOCK, dtype=torch.float32)
        nested = {"offset": torch.empty(()), "state2": inner}
    scales = torch.empty(blocks, dtype=torch.uint8 if nested else torch.float32)
    return new(scales, weight.shape, torch.empty(16), BLOCK, settings.bnb_4bit_quant_type, weight.dtype, **nested)
