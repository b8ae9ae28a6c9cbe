"""The model to plan, built on the meta device."""

from collections.abc import Sequence
from typing import Any

import torch

from zfx.cli.plan.quantization import quantize_as_configured
from zfx.errors import OptionError, ZfxError
from zfx.model_config import read_model_config, whole_cause

ALL_LINEAR = "all-linear"


def load_without_weights(source: str, checkpointing: bool) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ZfxError("Reading a Hugging Face config needs transformers: pip install 'zfx[hf]'.") from error
    transformers.logging.set_verbosity_error()
    config = read_model_config(source)
    classes = [
        (transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
        (transformers.AutoModelForMaskedLM, transformers.MODEL_FOR_MASKED_LM_MAPPING),
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
    ]
    suitable = [(auto, mapping[type(config)].__name__) for auto, mapping in classes if type(config) in mapping]
    if not suitable:
        raise OptionError(f"{source} is a {config.model_type} model, not a language model: plan it with zfx.plan.")
    auto = next((auto for auto, name in suitable if name in (config.architectures or ())), suitable[0][0])
    config.use_cache = config.get_text_config().use_cache = False
    try:
        with torch.device("meta"):
            model = auto.from_config(config, trust_remote_code=False)
            quantize_as_configured(model)
        if checkpointing:
            getattr(model, checkpointing_method(model))()
    except Exception as error:
        raise OptionError(f"Can't build the model of {source}: {whole_cause(error)}") from error
    return model.train()


def checkpointing_method(model: Any) -> str:
    """It was renamed within transformers 5."""
    newer = "activation_checkpointing_enable"
    return newer if hasattr(model, newer) else "gradient_checkpointing_enable"


def add_lora(model: Any, rank: int, targets: Sequence[str]) -> Any:
    try:
        import peft
    except ImportError as error:
        raise ZfxError("--lora needs peft: pip install 'zfx[hf]'.") from error
    config = peft.LoraConfig(r=rank, target_modules=ALL_LINEAR if ALL_LINEAR in targets else list(targets))
    try:
        with torch.device("meta"):
            adapted = peft.get_peft_model(model, config)
    except Exception as error:
        raise OptionError(f"Can't add LoRA to this model. See --lora-targets. {whole_cause(error)}") from error
    # PEFT is content if one name matches, so a misspelt one would make the plan too small.
    names = [name for name, _ in adapted.named_modules()]
    for target in () if ALL_LINEAR in targets else targets:
        if not any(name.endswith(f".{target}") for name in names):
            raise OptionError(f"--lora-targets names {target}, which is no module of this model.")
    return adapted.train()
