"""The optimizer and the scheduler that a config describes."""

import importlib
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zfx.integrations.deepspeed import schedulers
from zfx.integrations.deepspeed.config import Config, log_warnings
from zfx.integrations.deepspeed.entries import Entries
from zfx.integrations.deepspeed.keys import SCHEDULER


def build_optimizer(config: Config, parameters: Iterable[Any]) -> Optimizer | None:
    """Over the parameters (or groups) of a compiled model, with the config's clipping. None without the section."""
    if config.optimizer is None:
        return None
    optimizer_class = getattr(importlib.import_module("zfx.optim"), config.optimizer.name)
    return optimizer_class(parameters, **config.optimizer.arguments, max_grad_norm=config.max_grad_norm)


def build_scheduler(
    config: Config, optimizer: Optimizer, *, num_training_steps: int | None = None, warmup_steps: int | None = None
) -> LRScheduler | None:
    """None without the section. A Trainer gives its step counts, which resolve "auto" and must match the config's."""
    if config.scheduler is None:
        return None
    arguments = dict(config.scheduler.arguments)
    entries = Entries({"scheduler": {"params": arguments}}, config.name)
    entries.accept(*(SCHEDULER + key for key in arguments))
    if warmup_steps is not None and arguments.get("warmup_num_steps") != 0:
        warmup_steps = max(1, warmup_steps)
    arguments["warmup_num_steps"] = entries.match(SCHEDULER + "warmup_num_steps", "warmup_steps", warmup_steps, 1000)
    if "total_num_steps" in arguments:
        arguments["total_num_steps"] = entries.match(SCHEDULER + "total_num_steps", "step count", num_training_steps)
    log_warnings(entries.finish())
    return getattr(schedulers, config.scheduler.name)(optimizer, **arguments)
