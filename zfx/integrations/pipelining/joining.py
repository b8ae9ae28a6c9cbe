"""Finds the other stages of a pipeline, and refuses those that don't make up one model."""

import weakref
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zfx.engine.compiled_model import Engine
from zfx.engine.pipelines import Pipeline
from zfx.errors import OptionError
from zfx.runtime.comm.groups import World, local_group
from zfx.runtime.loss_scale import LossScaler

DOING = "zfx.PipelineStage"
_WORLDS: "weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], World]]" = weakref.WeakKeyDictionary()
_INCOMPLETE: "weakref.WeakKeyDictionary[Any, Pipeline]" = weakref.WeakKeyDictionary()
"""By torch's group. With several stages on a rank, they join one after another."""


class Stage(NamedTuple):
    """What the other ranks learn of one."""

    number: int
    total: int
    is_fp16: bool
    names: list[str]


def join(module: torch.nn.Module, index: int, count: int, device: torch.device, group: Any) -> Pipeline:
    """All ranks of all stages call it, once for each of their stages."""
    earlier = _INCOMPLETE.pop(group, None)
    engine, lines = _ranks_of_places(module, group)
    world = _world_of(lines, engine, group)
    leaders = [list(world.hosts).index(line[0]) for line in lines]
    pipeline = Pipeline(world, engine.world, leaders, group, count)
    if earlier is not None and earlier.stages == count and index not in earlier.parts:
        pipeline.parts = dict(earlier.parts)
    pipeline.parts[index] = engine
    own = [Stage(number, count, _is_fp16(part), _names(part)) for number, part in pipeline.parts.items()]
    world.sync.together(DOING)
    places = pipeline.from_each_place(own, DOING)
    indexes = engine.world.sync.exchange(index, DOING)
    with world.all_or_none(DOING):
        _check_own(pipeline, engine, torch.device(device), indexes)
        _check_together([stage for stages in places for stage in stages], group.size())
    if engine.setting.strategy.stage >= 2:
        engine.place(engine.setting.but(strategy=replace(engine.setting.strategy, sums_locally=True)))
    for number, part in pipeline.parts.items():
        part.pipeline = pipeline
        if _is_fp16(part):
            # A frozen stage needs one too, since the gradients of those before it pass through it.
            with torch.inference_mode(False):
                part.store.scaler = part.store.scaler or LossScaler(part.options.loss_scale, part.world.device, False)
            part.store.scaler.logs = number == 0 and part.world.rank == 0
    if not pipeline.is_complete:
        _INCOMPLETE[group] = pipeline
    return pipeline


def _is_fp16(engine: Engine) -> bool:
    return any(bucket.dtype is torch.float16 for bucket in engine.layout.buckets)


def _names(engine: Engine) -> list[str]:
    return [name for name, _ in engine.model.named_parameters(remove_duplicate=False)]


def _ranks_of_places(module: torch.nn.Module, group: Any) -> tuple[Engine, list[list[int]]]:
    """For each rank of torch's group, the ranks over which its stage is compiled."""
    try:
        engine: Engine | None = Engine.of(module)
    except OptionError:
        engine = None
    lines: list[Any] = [None] * group.size()
    with torch.inference_mode(False):
        dist.all_gather_object(lines, engine and list(engine.world.hosts), group=group)
    if engine is None or None in lines:
        raise OptionError(
            f"The module of rank {dist.get_process_group_ranks(group)[lines.index(None)]} isn't compiled: pass what "
            "zfx.compile returned to zfx.PipelineStage."
        )
    seen = engine.world.sync.exchange(lines, DOING)
    ranks = [rank for line in lines for rank in line]
    if any(other != lines for other in seen) or len(set(ranks)) < len(ranks) or len(set(map(len, lines))) > 1:
        raise OptionError(
            f"The pipeline group has the ranks {dist.get_process_group_ranks(group)}, whose stages are compiled over "
            f'{lines}. Take both from one DeviceMesh, as in mesh=mesh["shard"] and group=mesh.get_group("pipeline").'
        )
    return engine, lines


def _world_of(lines: list[list[int]], engine: Engine, group: Any) -> World:
    if len(lines) == 1:
        return engine.world
    ranks = sorted(rank for line in lines for rank in line)
    worlds, key = _WORLDS.setdefault(dist.group.WORLD, {}), (engine.device, *ranks)
    if key not in worlds:
        links = [link for link in (engine.world.sync.group, group) if link is not None]
        worlds[key] = World(engine.device, local_group(ranks, links, backend="gloo"))
    worlds[key].set_timeout(engine.options.timeout)
    return worlds[key]


def _check_own(pipeline: Pipeline, engine: Engine, device: torch.device, indexes: list[int]) -> None:
    if len(set(indexes)) > 1:
        raise OptionError(
            f"The ranks that share a compiled module give it the stage indexes {indexes}. Compile it over the ranks of "
            'one stage, as in mesh=mesh["shard"].'
        )
    if any(part.world is not engine.world for part in pipeline.engines):
        raise OptionError("A rank's stages are compiled over different meshes: pass zfx.compile the same for each.")
    if device.type != engine.device.type or device.index not in (None, engine.device.index or 0):
        raise OptionError(f"The stage's device is {device}, but its module is on {engine.device}: pass that.")
    if engine.options.memory_budget is not None or engine.options.stage == "auto":
        raise OptionError(
            'memory_budget and stage="auto" count the activations of one call, and a pipeline holds those of several '
            "micro-batches. Leave them out, and choose the stage yourself."
        )


def _check_together(stages: list[Stage], places: int) -> None:
    numbers, counts = sorted(stage.number for stage in stages), sorted({stage.total for stage in stages})
    if len(counts) > 1 or counts[0] % places:
        raise OptionError(
            f"num_stages is {' and '.join(map(str, counts))}: it must be the same on all ranks, and a multiple of the "
            f"{places} ranks in the pipeline group."
        )
    if len(set(numbers)) < len(numbers) or not set(numbers) <= set(range(counts[0])):
        raise OptionError(f"The stages have the indexes {numbers}: give each of 0 to {counts[0] - 1} to one of them.")
    if len({stage.is_fp16 for stage in stages}) > 1:
        raise OptionError("Only some stages are in fp16, but an overflow concerns all: give them the same precision.")
    homes: dict[str, int] = {}
    for stage in sorted(stages):
        for name in stage.names:
            if homes.setdefault(name, stage.number) != stage.number:
                raise OptionError(
                    f"Stages {homes[name]} and {stage.number} both have a parameter {name}. Keep each parameter in one "
                    "stage, under its name in the whole model: replace the other stages' layers with modules that pass "
                    "their input on, since deleting from a list renumbers the rest."
                )
