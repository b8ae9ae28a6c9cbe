"""One optimizer's state for one model: flat buffers for the kernels, seen through `optimizer.state` as torch has it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from zfx import torch_private
from zfx.engine.compiled_model import Engine
from zfx.parameters.bucket import BucketState
from zfx.parameters.sharded import distribute_like
from zfx.runtime.kernels import AdamRule, SgdRule
from zfx.runtime.memory.buffers import Buffer
from zfx.runtime.optimizer_step import Members


def steps_taken(entry: dict[str, Any], names: Sequence[str]) -> Any:
    """torch's SGD counts no steps. Only the one that makes its momentum buffer differs, whenever that comes."""
    has_moments = any(entry.get(name) is not None for name in names)
    return entry.get("step", float(has_moments)) if has_moments or "momentum_buffer" not in names else 0.0


class Moments:
    def __init__(self, engine: Engine, names: tuple[str, ...]) -> None:
        self.engine, self.names = engine, names
        buckets = engine.layout.buckets
        *self.first_slots, total = itertools.accumulate((len(bucket.slots) for bucket in buckets), initial=0)
        self.steps = torch.zeros(total, dtype=torch.float32, device=engine.device)
        self.takes_part = torch.zeros_like(self.steps)
        self._places = {
            id(engine.masters[slot.name]): (bucket.index, index)
            for bucket in buckets
            for index, slot in enumerate(bucket.slots)
        }
        self._buffers: dict[tuple[int, str], tuple[BucketState, Buffer]] = {}
        self._entries: dict[int, tuple[BucketState, dict[str, torch.Tensor]]] = {}
        self._members: Members = {}

    def buffer(self, bucket: int, name: str) -> Buffer:
        state = self.engine.store.states[bucket]
        if self._buffers.get((bucket, name), (None,))[0] is not state:
            self._buffers[bucket, name] = (
                state,
                state.storage.allocate(state.moment_type(state.bucket.master_dtype), state.bucket, zero=True),
            )
        return self._buffers[bucket, name][1]

    def allocated(self) -> list[Buffer]:
        return [buffer for _, buffer in self._buffers.values()]

    def members(self, state: Any, parameters: list[tuple[int, Any]], rules: Sequence[AdamRule | SgdRule]) -> Members:
        """Sorts the parameters that have a gradient into their buckets, and makes sure that they have state."""
        found: dict[int, dict[int, list[int]]] = {}
        for group, parameter in parameters:
            if parameter.grad is not None:
                bucket, index = self._places[id(parameter)]
                found.setdefault(bucket, {}).setdefault(group, []).append(index)
                self.bind(state, parameter, rules[group].moment_count)
        members = {bucket: {group: tuple(slots) for group, slots in groups.items()} for bucket, groups in found.items()}
        if members != self._members:
            self._members = members
            places = [
                self.first_slots[b] + i for b, groups in members.items() for slots in groups.values() for i in slots
            ]
            self.takes_part.zero_()[places] = 1
        return members

    def bind(self, state: Any, parameter: torch.Tensor, count: int) -> None:
        """Takes in whatever was loaded into, assigned to or cleared from `state[parameter]`."""
        bucket, index = self._places[id(parameter)]
        home, entry = self.engine.store.states[bucket], state[parameter]
        bound_home, bound = self._entries.get(id(parameter), (None, {}))
        if bound_home is home and len(bound) == count + 1 and all(entry.get(k) is view for k, view in bound.items()):
            return
        with torch.no_grad(), torch_private.without_torch_function():
            views = {"step": self.steps[self.first_slots[bucket] + index]}
            views["step"].fill_(float(steps_taken(entry, self.names)))
            for name in self.names[:count]:
                buffer = self.buffer(bucket, name)
                rows = home.tables.view(buffer, index, buffer.tensor)
                if entry.get(name) is not None:
                    rows.copy_(torch_private.local_tensor(distribute_like(entry[name], parameter)))
                elif name in bound:
                    rows.zero_()
                if buffer.file is not None and (name in bound or name in entry):
                    buffer.file.release()
                views[name] = home.wrappers[index].plain(rows)
        entry.update(views)
        self._entries[id(parameter)] = home, views
