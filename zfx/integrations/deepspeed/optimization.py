"""A config's optimizer and scheduler sections, read with DeepSpeed's defaults."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from zfx.integrations.deepspeed.entries import Entries, shown
from zfx.integrations.deepspeed.keys import HONOURED, OPTIMIZER, SCHEDULER
from zfx.integrations.deepspeed.values import AUTO

_SHARED = ("warmup_num_steps", "warmup_type", "last_batch_iteration")
# Each scheduler's keys, and the Trainer's lr_scheduler_type of the same shape.
_SCHEDULERS = {
    "WarmupLR": (("warmup_min_lr", "warmup_max_lr", *_SHARED), "constant_with_warmup"),
    "WarmupDecayLR": (("total_num_steps", "warmup_min_lr", "warmup_max_lr", *_SHARED), "linear"),
    "WarmupCosineLR": (("total_num_steps", "warmup_min_ratio", "cos_min_ratio", *_SHARED), "cosine"),
}


@dataclass(frozen=True)
class Recipe:
    """A class in `zfx.optim` or `zfx.integrations.deepspeed.schedulers`, and the keywords to build it with."""

    name: str
    arguments: Mapping[str, Any]


def read_optimizer(entries: Entries, trainer: Mapping[str, Any]) -> Recipe | None:
    name = _read_type(entries, "optimizer", ("Adam", "AdamW", "SGD"))
    if name is None:
        return None

    def matched(key: str, argument: str, default: float) -> float:
        return entries.match(OPTIMIZER + key, argument, trainer.get(argument), default)

    arguments: dict[str, Any] = {"lr": matched("lr", "learning_rate", 1e-3)}
    default_decay = 0.0
    if name == "SGD":
        arguments |= _given(entries, OPTIMIZER, ("momentum", "dampening", "nesterov", "maximize"))
        if arguments.get("nesterov") and (not arguments.get("momentum") or arguments.get("dampening")):
            entries.reject(OPTIMIZER + "nesterov", "is true. Give it a momentum above 0, and no dampening.")
    else:
        if name == "Adam" and entries.take(OPTIMIZER + "adam_w_mode", True):
            name = "AdamW"
        if entries.take(OPTIMIZER + "torch_adam") and name == "AdamW":
            default_decay = 0.01  # DeepSpeed then builds torch's AdamW, whose default this is.
        betas = (trainer["adam_beta1"], trainer["adam_beta2"]) if "adam_beta1" in trainer else None
        arguments["betas"] = entries.match(OPTIMIZER + "betas", "[adam_beta1, adam_beta2]", betas, (0.9, 0.999))
        arguments["eps"] = matched("eps", "adam_epsilon", 1e-8)
        arguments |= {flag: True for flag in ("amsgrad", "maximize") if entries.take(OPTIMIZER + flag)}
    arguments["weight_decay"] = matched("weight_decay", "weight_decay", default_decay)
    return Recipe(name, arguments)


def read_scheduler(entries: Entries, trainer: Mapping[str, Any]) -> Recipe | None:
    """Under a Trainer the step counts may stay "auto": it learns them late, and gives them to `build_scheduler`."""
    name = _read_type(entries, "scheduler", _SCHEDULERS)
    if name is None:
        return None
    own_keys, same_shape = _SCHEDULERS[name]
    arguments: dict[str, Any] = {}
    for key in own_keys:
        path = SCHEDULER + key
        if key == "warmup_max_lr":
            default = 0.001 if name == "WarmupDecayLR" else None
            value = entries.match(path, "learning_rate", trainer.get("learning_rate"), default)
        elif trainer and key in ("warmup_num_steps", "total_num_steps"):
            value = entries.take(path, AUTO if key == "total_num_steps" else None, auto=AUTO)
        else:
            value = entries.take(path, auto=0.0 if trainer and key == "warmup_min_lr" else None)
            if key == "total_num_steps" and entries.peek(path) is None:
                entries.reject(path, f"is absent, and {name} needs it. Write the number of optimizer steps.")
        if value is not None:
            arguments[key] = value
    shape = trainer.get("lr_scheduler_type", same_shape)
    if shape != same_shape:
        asked = shown(getattr(shape, "value", shape))
        entries.lose(f"scheduler.type is {name}, but lr_scheduler_type is {asked}. Remove the section to use that.")
    return Recipe(name, arguments)


def _read_type(entries: Entries, section: str, names: Collection[str]) -> str | None:
    path = f"{section}.type"
    listed = ", ".join(names)
    if entries.peek(path) is None and any(
        entries.peek(key) is not None for key in HONOURED if key.startswith(f"{section}.")
    ):
        entries.reject(path, f"is absent. Write one of {listed}.")
    written = entries.take(path)
    if written is None:
        return None
    by_spelling = {name.lower(): name for name in names}
    if name := by_spelling.get(written.strip().lower()):
        return name
    close = difflib.get_close_matches(written.lower(), by_spelling, n=1, cutoff=0.8)
    entries.reject(
        path,
        f"is {shown(written)}, which zfx lacks, and another one would change the training. "
        + (f"Did you mean {by_spelling[close[0]]}? " if close else "")
        + f"Write one of {listed}, or remove the section and pass your own {section}.",
    )
    return None


def _given(entries: Entries, prefix: str, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := entries.take(prefix + name)) is not None}
