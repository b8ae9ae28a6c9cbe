"""A config under a training loop that owns the batches, the optimizer and the schedule: accelerate's or Lightning's."""

from typing import Any

from zfx.integrations.deepspeed.config import Config, log_warnings, read_config
from zfx.integrations.deepspeed.document import Source, load_document, source_name
from zfx.integrations.deepspeed.values import AUTO, is_auto


def read_loop_config(
    source: Source, world_size: int, accumulation: int, precision: str | None, max_grad_norm: float | None = None
) -> Config:
    """The loop's values resolve "auto". Unlike in DeepSpeed, nothing is clipped unless someone asks."""
    document = load_document(source)
    for key in ("train_batch_size", "train_micro_batch_size_per_gpu"):
        document.pop(key, None)
    log_warnings(
        f"{source_name(source)}: the {name} section has no effect, since the script brings its own {name}."
        for name in ("optimizer", "scheduler")
        if document.pop(name, None)
    )
    known: dict[str, Any] = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": accumulation}
    known["max_grad_norm"] = max_grad_norm
    if document.get("gradient_clipping") is None or is_auto(document["gradient_clipping"]):
        document["gradient_clipping"], known["max_grad_norm"] = AUTO, max_grad_norm or 0.0
    for name in ("fp16", "bf16"):
        section = document.get(name)
        if precision is not None or (isinstance(section, dict) and is_auto(section.get("enabled"))):
            known[name] = precision == name
    return read_config(document, world_size=world_size, trainer=known)
