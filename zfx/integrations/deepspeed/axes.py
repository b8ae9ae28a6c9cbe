"""The keys that lay the ranks out: replicas, and the expert, context and tensor axes."""

import math
from collections.abc import Mapping
from typing import Any

from zfx.integrations.deepspeed.entries import Entries
from zfx.integrations.deepspeed.keys import SPLIT_RULES, TENSORS, ZERO
from zfx.integrations.deepspeed.values import AUTO

AUTOTP, CONTEXT, EXPERTS, PLAN = TENSORS + "autotp_size", "zfx.context_parallel", "zfx.expert_parallel", "zfx.tp_plan"


def group_size(mesh: Mapping[str, int] | None) -> int:
    """How many neighbouring ranks are given the same batch."""
    return math.prod((mesh or {}).get(axis, 1) for axis in ("context", "tensor"))


def read_axes(entries: Entries, stage: int | str, world_size: int) -> dict[str, Any]:
    sizes = {path: size for path in (EXPERTS, CONTEXT, AUTOTP) if (size := entries.take(path, 1)) > 1}
    plan = _read_plan(entries, sizes.get(AUTOTP, 1))
    ranks, source = _read_replica(entries, stage, world_size)
    if ranks % (needed := math.prod(sizes.values())):
        path, size = sizes.popitem()
        times = "".join(f" x {other} ({factor})" for other, factor in sizes.items())
        entries.reject(path, f"is {size}, and {size}{times} doesn't divide {source} ({ranks}). Change one of them.")
        return {}
    if stage == 0 and AUTOTP in sizes:  # DeepSpeed still splits the weights, which takes zfx's stage 1.
        ranks = needed
    inner = {axis: sizes[path] for axis, path in (("context", CONTEXT), ("tensor", AUTOTP)) if path in sizes}
    mesh = {"replicate": world_size // ranks, "shard": ranks // group_size(inner)} | inner
    return {
        "mesh": mesh if inner or ranks < world_size else None,
        "expert_parallel": sizes.get(EXPERTS),
        "tp_plan": plan,
    }


def _read_replica(entries: Entries, stage: int | str, world_size: int) -> tuple[int, str]:
    """The ranks that hold one copy of the state, and what says so.

    As in DeepSpeed, these keys count at stage 3 only. If both are on, the one about all state is used.
    """
    for path, smallest in ((ZERO + "mics_shard_size", 1), (ZERO + "zero_hpz_partition_size", 2)):
        if stage in (3, AUTO) and smallest <= (size := entries.take(path, 0)) < world_size:
            if not world_size % size:
                return size, path
            entries.reject(path, f"is {size}, which doesn't divide the ranks ({world_size}). Change or remove it.")
    return world_size, "the ranks"


def _read_plan(entries: Entries, size: int) -> dict[str, str] | None:
    plan = None if entries.peek(PLAN) == AUTO else entries.peek(PLAN)  # transformers' word for the model's own
    entries.accept(PLAN)
    if size == 1:
        if plan:
            entries.reject(PLAN, f"needs {AUTOTP} above 1. Set that, or remove the plan.")
        return None
    if (repeated := entries.take(TENSORS + "tp.tp_size", 1)) not in (1, size):
        entries.reject(TENSORS + "tp.tp_size", f"is {repeated}, but autotp_size is {size}. Remove it.")
    for path, remedy in SPLIT_RULES.items():
        if entries.peek(path):
            entries.reject(path, f"is set, which zfx lacks. {remedy}.")
    return plan
