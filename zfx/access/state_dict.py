"""Whole weights of a compiled model."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist

from zfx.access.pages import release_pages
from zfx.engine.compiled_model import Engine
from zfx.engine.pipelines import Pipeline
from zfx.parameters.full_tensor import gather_whole
from zfx.parameters.sharded import Master
from zfx.quantized.detection import plain_entries
from zfx.runtime.comm.rank_sync import lost_contact

DOING = "zfx.full_state_dict"


def full_state_dict(model: torch.nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """Returns full fp32 tensors on the CPU, under the plain model's names. Call it on every rank.

    With `rank0_only` the other ranks get an empty dict. Tied weights share one tensor. Given a stage of a pipeline, it
    returns those of all stages.
    """
    pipeline = Pipeline.around(Engine.of(model))
    for engine in pipeline.engines:
        engine.store.check_health()
    pipeline.world.sync.together(DOING)
    keeps, is_alone = pipeline.world.rank == 0 or not rank0_only, pipeline.world is pipeline.inner
    parts = {
        index: _entries(engine, keeps if is_alone else pipeline.inner.rank == 0)
        for index, engine in sorted(pipeline.parts.items())
    }
    parts = parts if is_alone else _from_leaders(parts, pipeline, keeps)
    return {name: value for index in sorted(parts) for name, value in parts[index].items()} if keeps else {}


def _entries(engine: Engine, keeps: bool) -> dict[str, Any]:
    wholes: dict[int, torch.Tensor | None] = {}
    result: dict[str, Any] = {}
    for name, value in engine.model.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor) and id(value) not in wholes:
            whole = value.detach().to("cpu", copy=True) if not isinstance(value, Master) else _whole(value, engine)
            wholes[id(value)] = whole if keeps else None
        result |= plain_entries(name, value, wholes.get(id(value), value))
    return result


def _from_leaders(parts: dict[int, dict[str, Any]], pipeline: Pipeline, keeps: bool) -> dict[int, dict[str, Any]]:
    """The entries of every stage. They travel one by one, so that a rank that keeps none holds few."""
    world, result = pipeline.world, defaultdict[int, dict[str, Any]](dict)
    values = {id(value): value for entries in parts.values() for value in entries.values()}
    names = [(index, name, id(value)) for index, entries in parts.items() for name, value in entries.items()]
    everyones = world.sync.exchange(names if pipeline.inner.rank == 0 else None, DOING)
    for leader in pipeline.leaders:
        arrived = {}
        for index, name, key in everyones[leader]:
            if key not in arrived:
                box = [values[key] if world.rank == leader else None]
                try:
                    with torch.inference_mode(False):
                        dist.broadcast_object_list(box, group=world.sync.group, group_src=leader)
                except RuntimeError as error:
                    raise lost_contact(DOING, error) from error
                arrived[key] = box[0] if keeps else None
            result[index][name] = arrived[key]
    return result


def _whole(master: Any, engine: Engine) -> torch.Tensor:
    whole = gather_whole(master, engine.world).cpu()
    release_pages(engine, [engine.weights.names[id(master)]])
    return whole.to(torch.promote_types(whole.dtype, torch.float32)) if whole.is_floating_point() else whole
