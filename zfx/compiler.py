"""`zfx.compile`."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DeviceMesh, DTensor

from zfx import access, torch_private
from zfx.access.copying import Additions
from zfx.access.paging import paged_copy
from zfx.access.parallelized import Parallelized
from zfx.capture.interception import Interception
from zfx.engine.check import Check, check_interval
from zfx.engine.compiled_model import Engine
from zfx.engine.generation import as_one_call, rank_memory
from zfx.engine.replanning import initial_setting
from zfx.engine.wrappers import watch_wrappers
from zfx.errors import OptionError
from zfx.ir.layout import describe_parameters, plan_layout
from zfx.ir.setting import Pass, Setting, Strategy
from zfx.optim.foreign import watch_optimizers
from zfx.options import Options
from zfx.parameters.device_mesh import axis_sizes, state_mesh
from zfx.parameters.full_tensor import gather_whole
from zfx.parameters.sharded import user_attributes
from zfx.pipeline import passes_for
from zfx.planning.simulate.profiles import cost_model, profile_for
from zfx.quantized.detection import packed_format, quantized_weights, refuse_wrapped_buffers
from zfx.runtime.comm.groups import World, join_world
from zfx.runtime.comm.rank_sync import digest

Model = TypeVar("Model", bound=torch.nn.Module)


def compile(
    model: Model,
    stage: int | str = 2,
    *,
    precision: str | None = None,
    grad_dtype: str | None = None,
    mesh: Mapping[str, int] | DeviceMesh | None = None,
    expert_parallel: int | None = None,
    tp_plan: Mapping[str, str] | str | None = None,
    reduce_dtype: str | None = None,
    quantize_traffic: bool | str = False,
    fuse: bool = False,
    offload_optimizer: str | None = None,
    offload_params: str | None = None,
    offload_activations: str | None = None,
    offload_dir: str | os.PathLike[str] | None = None,
    memory_budget: int | str | None = None,
    passes: Sequence[Pass] | None = None,
    **tuning: Any,
) -> Model:
    """Shards `model` in place at a ZeRO stage, and returns it. The model is traced at its first call.

    Call this on every rank. All start from rank 0's weights, and gradients are averaged over the ranks. The model gains
    a `no_sync()` context manager, as under DDP. `tuning` takes the remaining options, such as `bucket_size` and
    `timeout`.
    """
    first = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
    split = Parallelized.of(model)
    given = split.world_mesh(mesh) if split else mesh if isinstance(mesh, DeviceMesh) else None
    world, device_mesh = join_world(given, None if first is None else first.device)
    del first
    with world.all_or_none("zfx.compile"):
        options = Options.from_keywords(
            stage=stage,
            precision=precision,
            grad_dtype=grad_dtype,
            mesh=split.axis_sizes(mesh) if split else axis_sizes(mesh),
            expert_parallel=expert_parallel,
            tp_plan=split.plan if split and tp_plan is None else tp_plan,
            reduce_dtype=reduce_dtype,
            quantize_traffic=quantize_traffic,
            fuse=fuse,
            offload_optimizer=offload_optimizer,
            offload_params=offload_params,
            offload_activations=offload_activations,
            offload_dir=offload_dir,
            memory_budget=memory_budget,
            passes=passes,
            **tuning,
        )
        _check_model(model, split)
        interval = check_interval()
        layout = plan_layout(describe_parameters(model, options), options, world.size)
        if interval and layout.inner:
            raise OptionError(
                f"ZFX_CHECK compares a rank's step with an eager run, but the {layout.inner[0][0]} axis splits it "
                "among ranks: check the model on a mesh without that axis."
            )
        cost = replace(cost_model(profile_for(world.device.torch_device), world.size), native_collectives=world.native)
        setting = Setting(options, layout, Strategy.as_asked(options, layout), cost)
        passes_for(setting)
    _check_agreement(model, options, world)
    # Ranks must choose alike, even on different devices.
    setting = setting.but(cost=world.sync.exchange(cost, "zfx.compile")[0])
    world.set_timeout(options.timeout)
    if split:
        split.join()
    on_meta = {name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta}
    additions = {id(module): Additions(module) for module in model.modules()}
    device_mesh = state_mesh(device_mesh, layout.mesh, world)
    if device_mesh is not None and (options.offload_optimizer or options.offload_params or options.memory_budget):
        device_mesh = world.with_host_collectives(device_mesh)  # for clip_grad_norm_ and the like
    engine = Engine(model, initial_setting(setting, world), world, device_mesh)
    engine.check = Check(interval, world) if interval else None
    access.install(engine, on_meta)
    if split:
        split.hand_over(engine)
    vars(model)["no_sync"] = engine.no_sync
    vars(model)["zfx_uncompile"] = functools.partial(_uncompile, engine, list(additions.values()))
    memory = rank_memory(engine)
    for entry in engine.interception.entries:
        if callable(getattr(type(entry.module), "generate", None)):
            vars(entry.module)["generate"] = as_one_call(engine, entry.module.generate, memory)  # type: ignore[arg-type]
        additions[id(entry.module)].allow_copies(engine)
    watch_optimizers()
    watch_wrappers()
    return model


def uncompile(model: torch.nn.Module) -> None:
    """Makes it a plain model again, for other options. Its whole weights wait in temporary files. All ranks call it."""
    vars(model)["zfx_uncompile"]()


def _uncompile(engine: Engine, additions: list[Additions]) -> None:
    engine.store.check_health()
    engine.world.sync.together("compiling a model again")
    wholes = {}
    for master in engine.masters.values():
        if (quantized := packed_format(master)) is not None:
            wholes[id(master)] = quantized.unpack(gather_whole(master, engine.world))
            continue
        whole = wholes[id(master)] = paged_copy(gather_whole(master, engine.world))
        vars(whole.requires_grad_(master.requires_grad)).update(user_attributes(master))
    for entry in engine.interception.entries:
        parameters = torch_private.parameter_dict(entry.module)
        dict.update(parameters, {name: wholes[id(p)] for name, p in dict.items(parameters) if p is not None})
    engine.interception.remove()
    for added in additions:
        added.remove()


def _check_model(model: Any, split: Parallelized | None) -> None:
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"zfx.compile takes a torch.nn.Module, not a {type(model).__name__}.")
    for name, module in model.named_modules():
        what = name or "The model"
        if Interception.of(module) is not None:
            raise OptionError(f"{what} is compiled already: call zfx.compile once, on the whole model.")
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            raise OptionError(f"{what} is wrapped in {type(module).__name__}: compile the plain module instead.")
        if isinstance(module, torch.jit.ScriptModule) and (module is model or list(module.parameters())):
            raise OptionError(f"{what} is TorchScript: compile the plain torch.nn.Module instead.")
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "zfx_engine"):
            raise OptionError(f"{name} belongs to a compiled model already: compile both models as one module.")
        if isinstance(parameter, DTensor) and not (split and split.covers(name)):
            raise OptionError(
                f"{name} is sharded already: compile the plain model, without fully_shard or from_pretrained's tp_plan."
            )
    refuse_wrapped_buffers(model)
    for found in quantized_weights(model):
        if found.weight.is_meta:
            raise OptionError(f"{found.name} is quantized but has no values: load the model on every rank.")


def _check_agreement(model: torch.nn.Module, options: Options, world: World) -> None:
    facts: dict[str, Any] = {f"the option {field.name}": getattr(options, field.name) for field in fields(options)}
    del facts["the option offload_dir"], facts["the option timeout"]
    facts["the option passes"] = [getattr(rewrite, "__name__", type(rewrite).__name__) for rewrite in options.passes]
    facts["ZFX_CHECK"] = check_interval()
    tensors = [*model.named_parameters(), *model.named_buffers()]
    for name, tensor in tensors:
        kind = ("trainable" if tensor.requires_grad else "fixed") + (", on the meta device" if tensor.is_meta else "")
        facts[f"the model's {name}"] = f"{tensor.dtype}{list(tensor.shape)}, {kind}"
    facts |= {f"the format of {found.name}": found.format.description for found in quantized_weights(model)}
    facts["the order of the model's parameters"] = digest([name for name, _ in tensors])
    if len(set(world.sync.exchange(digest(facts), "zfx.compile"))) == 1:
        return
    first, *others = world.sync.exchange(facts, "zfx.compile")
    for rank, other in enumerate(others, 1):
        for subject in first | other:
            if first.get(subject, "nothing") != other.get(subject, "nothing"):
                raise OptionError(
                    f"The ranks disagree on {subject}: rank 0 has {first.get(subject, 'nothing')}, and rank {rank} has "
                    f"{other.get(subject, 'nothing')}. Build the same model and pass the same options on every rank."
                )
