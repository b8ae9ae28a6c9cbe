"""The optimizer, the scheduler and the data loader that a config describes."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from zfx.errors import OptionError
from zfx.integrations.deepspeed import schedulers
from zfx.integrations.deepspeed.config import Config, log_warnings
from zfx.integrations.deepspeed.entries import Entries
from zfx.integrations.deepspeed.keys import SCHEDULER
from zfx.runtime.comm.groups import World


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


def build_loader(
    data: Dataset,
    collate_fn: Callable[..., Any] | None,
    config: Config,
    world: World,
    *,
    shuffle: bool = True,
    sampler: Any = None,
    workers: int = 0,
) -> DataLoader:
    if config.micro_batch_size is None:
        raise OptionError(f"training_data needs a batch size: add train_micro_batch_size_per_gpu to {config.name}.")
    if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
        raise OptionError("training_data needs a length to be split over ranks: for a stream, build your own loader.")
    parts, part = world.size // config.group_size, world.rank // config.group_size
    return DataLoader(
        data,
        batch_size=config.micro_batch_size,
        num_workers=workers,
        sampler=sampler or DistributedSampler(data, num_replicas=parts, rank=part, shuffle=shuffle),
        collate_fn=collate_fn,
        drop_last=config.dataloader_drop_last,
        pin_memory=world.device.torch_device.type == "cuda",
    )
