"""The tensors that make up a step's peak."""

import operator
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from zfx.ir.graph import info, tensors_in
from zfx.ir.skeleton import declared_state
from zfx.ir.values import Tier
from zfx.planning.simulate.memory import STATE_KINDS, TILE_BLOCK, WORKSPACE_BLOCK, Kind
from zfx.report.step import Step

INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class Group(NamedTuple):
    """Tensors of one type in one module, or in the same module of repeated layers."""

    module: str
    what: str
    number: int
    nbytes: int


def largest_at_peak(step: Step) -> list[Group]:
    """Activations, weights and optimizer state on the device, largest first."""
    alike: dict[tuple[str, str], list[tuple[str, int]]] = defaultdict(list)
    for module, what, nbytes in (*_activations(step), *_state(step)):
        alike[INDEX.sub("*", module), what].append((module, nbytes))
    groups = []
    for (pattern, what), members in alike.items():
        modules, sizes = zip(*members, strict=True)
        groups.append(Group(modules[0] if len(set(modules)) == 1 else pattern, what, len(sizes), sum(sizes)))
    return sorted(groups, key=lambda group: -group.nbytes)


def _activations(step: Step) -> Iterator[tuple[str, str, int]]:
    for (node, index), nbytes in step.simulation.memory.activations_at_peak.items():
        result = info(node).result
        if index == TILE_BLOCK:
            yield info(node).module, "one tile of a loop", nbytes
        elif index == WORKSPACE_BLOCK:
            yield info(node).module, "attention's workspace", nbytes
        elif nbytes:
            values = tensors_in(result[index] if isinstance(result, tuple) else result)
            # A fused segment spans modules, so the node that picks its result knows better.
            pickers = (user for user in node.users if user.target is operator.getitem and user.args[1] == index)
            yield (
                info(next(pickers, node)).module,
                ", ".join(str(value.but(symbolic_shape=None)) for value in values),
                nbytes,
            )


def _state(step: Step) -> Iterator[tuple[str, str, int]]:
    for (_, index), value in declared_state(step.rewritten).items():
        bucket, kind = step.setting.layout.buckets[index], STATE_KINDS[value.role]
        if value.tier is Tier.DEVICE and kind is not Kind.GRADIENTS:
            is_whole = value.numel == bucket.whole_numel
            for slot in bucket.slots:
                held = value.but(shape=slot.shape if is_whole else slot.shard_shape(0))
                what = f"{str(held.dtype).removeprefix('torch.')}{list(held.shape)} {kind}"
                yield slot.name.rpartition(".")[0], what, held.nbytes
