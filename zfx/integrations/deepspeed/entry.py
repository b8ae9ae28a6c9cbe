"""DeepSpeed's top-level functions, so that `import zfx as deepspeed` runs a script that was written for it."""

import argparse
import contextlib
import os
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from zfx.capture.interception import Interception
from zfx.compiler import compile as compile_model
from zfx.compiler import uncompile
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError
from zfx.integrations.deepspeed.autotp import read_config_for
from zfx.integrations.deepspeed.builders import build_loader, build_optimizer, build_scheduler
from zfx.integrations.deepspeed.config import Config, log_warnings
from zfx.integrations.deepspeed.document import Source
from zfx.integrations.deepspeed.engine import ScriptEngine, frozen_for_now
from zfx.integrations.deepspeed.in_graph import move_into_graph
from zfx.parameters.references import master_of
from zfx.runtime.comm.groups import join_world, start_process_group

_OPTIONS: "weakref.WeakKeyDictionary[Engine, dict[str, Any]]" = weakref.WeakKeyDictionary()
"""What `initialize` compiled each model with."""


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
            raise OptionError(
                "zfx makes its own groups of ranks: leave out mpu and mesh_param, and set tensor_parallel.autotp_size "
                "or zfx.context_parallel in the config."
            )
        settings = read_config_for(model, _without_strays(only_config(args, config, config_params)), world.size)
        _check_sections(settings, optimizer, lr_scheduler)
        loader = None if training_data is None else build_loader(training_data, collate_fn, settings, world)
    given = _listed(model.parameters() if model_parameters is None else model_parameters)
    trains = optimizer is not None or settings.optimizer is not None or model_parameters is not None
    current = _compile(model, settings, only_runs=not trains and not model.training)

    if isinstance(optimizer, Optimizer):
        for group in optimizer.param_groups:
            group["params"][:] = map(current, group["params"])
        move_into_graph(optimizer)
    else:
        parameters = _listed(given, lambda parameter: master_of(current(parameter)))
        optimizer = optimizer(parameters) if optimizer else build_optimizer(settings, parameters)
        if isinstance(optimizer, Optimizer):
            move_into_graph(optimizer)
    if optimizer is not None and lr_scheduler is None:
        lr_scheduler = build_scheduler(settings, optimizer)
    elif callable(lr_scheduler) and not hasattr(lr_scheduler, "step"):
        lr_scheduler = lr_scheduler(optimizer)
    return ScriptEngine(model, settings, optimizer, lr_scheduler, loader), optimizer, loader, lr_scheduler


def _compile(model: torch.nn.Module, config: Config, only_runs: bool) -> Callable[[Any], Any]:
    """Trainers initialize a model again, as from evaluating to training. Gives what maps a parameter to today's."""
    options, earlier = config.compile_options(), {}
    interception = Interception.of(model)
    if interception is not None and interception.owner in _OPTIONS and interception.owner.model is model:
        model.zero_grad()
        if _OPTIONS[interception.owner] == options:
            if not only_runs:
                interception.owner.follow_requires_grad()
            return lambda parameter: parameter
        earlier = {id(master): (name, master) for name, master in model.named_parameters()}
        uncompile(model)
    with frozen_for_now(model) if only_runs else contextlib.nullcontext():
        compile_model(model, **options)
    engine = Engine.of(model)
    _OPTIONS[engine] = options

    def current(parameter: Any) -> Any:
        # `move_into_graph` follows a reference itself, along with its state.
        return engine.masters[earlier[key][0]] if (key := id(master_of(parameter))) in earlier else parameter

    return current


def only_config(args: Any, *keywords: Source | None) -> Source:
    given = [source for source in (*keywords, getattr(args, "deepspeed_config", None)) if source is not None]
    if not given:
        raise OptionError("zfx.initialize needs a config: pass config=, or args= with --deepspeed_config.")
    if any(source != given[0] for source in given):
        raise OptionError("zfx.initialize was given two configs: keep one of config=, config_params= and args.")
    return given[0]


def _without_strays(source: Source) -> Source:
    """TRL gives a reference model its sizes under dotted keys, which DeepSpeed ignores. Its user can't mend that."""
    if not isinstance(source, dict) or "optimizer" in source:
        return source
    return {key: value for key, value in source.items() if not str(key).startswith("zero_optimization.")}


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


def _listed(given: Iterable[Any], convert: Callable[[Any], Any] = lambda parameter: parameter) -> list[Any]:
    """A script lists its parameters, or groups of them, before compiling replaces them."""

    def converted(item: Any) -> Any:
        if not isinstance(item, dict):
            return convert(item)
        members = [item["params"]] if isinstance(item["params"], torch.Tensor) else item["params"]
        return item | {"params": _listed(members, convert)}

    return [converted(item) for item in given]
