"""DeepSpeed's top-level functions, so that `import zfx as deepspeed` runs a script that was written for it."""

import argparse
import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from zfx.compiler import compile as compile_model
from zfx.errors import OptionError
from zfx.integrations.deepspeed.builders import build_optimizer, build_scheduler
from zfx.integrations.deepspeed.config import Config, log_warnings, read_config
from zfx.integrations.deepspeed.document import Source
from zfx.integrations.deepspeed.engine import ScriptEngine
from zfx.optim.rebind import follow_compile
from zfx.parameters.references import master_of
from zfx.runtime.comm.groups import World, join_world, start_process_group


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config`, which `initialize(args=...)` reads."""
    group = parser.add_argument_group("zfx", "DeepSpeed's arguments")
    group.add_argument("--deepspeed", action="store_true", help="a flag for the script itself to read")
    group.add_argument("--deepspeed_config", metavar="FILE", help="a config in DeepSpeed's JSON format")
    return parser


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts the default process group, unless there is one: from the launcher's variables, else with one rank.

    The backend follows the device, whatever `dist_backend` says, so a script that names NCCL also runs on CPU ranks.
    """
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise OptionError("dist_init_required is False, but there is no process group: start one, or leave it out.")
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    if init_method is not None:
        dist.init_process_group(backend, init_method, timeout, world_size, rank)
        return
    start_process_group()
    if dist.is_initialized():
        return
    started = {int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")}
    if max(*started, world_size) > 1:
        raise OptionError("Several ranks need RANK, WORLD_SIZE and MASTER_ADDR: start them with `zfx run` or torchrun.")
    dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)


def initialize(
    args: Any = None,
    model: torch.nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset | None = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: None = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: Source | None = None,
    mesh_param: None = None,
    config_params: Source | None = None,
) -> tuple[ScriptEngine, Optimizer | None, DataLoader | None, Any]:
    """Compiles `model` as a DeepSpeed config asks, and returns the engine, optimizer, data loader and scheduler.

    An `optimizer` or `lr_scheduler` replaces the config's section. Either may be a function that builds one, from the
    parameters or from the optimizer.
    """
    init_distributed(dist_init_required=dist_init_required)
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"zfx.initialize needs model=, a torch.nn.Module, not {type(model).__name__}.")
    world, _ = join_world(None, next((parameter.device for parameter in model.parameters()), None))
    with world.all_or_none("zfx.initialize"):
        if mpu is not None or mesh_param is not None:
            raise OptionError("zfx has data parallelism only: leave out mpu and mesh_param.")
        settings = read_config(_only_config(args, config, config_params), world_size=world.size)
        _check_sections(settings, optimizer, lr_scheduler)
        loader = None if training_data is None else _build_loader(training_data, collate_fn, settings, world)
    compile_model(model, **settings.compile_options())

    if isinstance(optimizer, Optimizer):
        follow_compile(optimizer)
    else:
        parameters = _compiled_parameters(model.parameters() if model_parameters is None else model_parameters)
        optimizer = optimizer(parameters) if optimizer else build_optimizer(settings, parameters)
    if optimizer is not None and lr_scheduler is None:
        lr_scheduler = build_scheduler(settings, optimizer)
    elif callable(lr_scheduler) and not hasattr(lr_scheduler, "step"):
        lr_scheduler = lr_scheduler(optimizer)
    return ScriptEngine(model, settings, optimizer, lr_scheduler, loader), optimizer, loader, lr_scheduler


def _only_config(args: Any, *keywords: Source | None) -> Source:
    given = [source for source in (*keywords, getattr(args, "deepspeed_config", None)) if source is not None]
    if not given:
        raise OptionError("zfx.initialize needs a config: pass config=, or args= with --deepspeed_config.")
    if any(source != given[0] for source in given):
        raise OptionError("zfx.initialize was given two configs: keep one of config=, config_params= and args.")
    return given[0]


def _check_sections(config: Config, optimizer: Any, scheduler: Any) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer) and not callable(optimizer):
        raise OptionError(f"optimizer is a {type(optimizer).__name__}: pass a torch optimizer, or a function for one.")
    if optimizer is None and config.optimizer is None and (scheduler or config.scheduler):
        raise OptionError(f'A scheduler needs an optimizer: pass optimizer=, or add an "optimizer" to {config.name}.')
    warn_of_replaced_sections(config, optimizer, scheduler)


def warn_of_replaced_sections(config: Config, optimizer: Any, scheduler: Any) -> None:
    sections = {"optimizer": (config.optimizer, optimizer), "scheduler": (config.scheduler, scheduler)}
    log_warnings(
        f"{config.name}: the {name} section has no effect, since the script brings its own {name}."
        for name, (section, own) in sections.items()
        if section is not None and own is not None
    )


def _compiled_parameters(given: Iterable[Any]) -> list[Any]:
    """A script lists its parameters, or groups of them, before compiling replaces them."""

    def compiled(item: Any) -> Any:
        if not isinstance(item, dict):
            return master_of(item)
        members = [item["params"]] if isinstance(item["params"], torch.Tensor) else item["params"]
        return item | {"params": _compiled_parameters(members)}

    return [compiled(item) for item in given]


def _build_loader(data: Dataset, collate_fn: Callable[..., Any] | None, config: Config, world: World) -> DataLoader:
    if config.micro_batch_size is None:
        raise OptionError(f"training_data needs a batch size: add train_micro_batch_size_per_gpu to {config.name}.")
    if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
        raise OptionError("training_data needs a length to be split over ranks: for a stream, build your own loader.")
    return DataLoader(
        data,
        batch_size=config.micro_batch_size,
        sampler=DistributedSampler(data, num_replicas=world.size, rank=world.rank),
        collate_fn=collate_fn,
        drop_last=config.dataloader_drop_last,
        pin_memory=world.device.torch_device.type == "cuda",
    )
