"""One optimizer's state for one model: flat buffers for the kernels, seen through `optimizer.state` as torch has it."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from zfx import torch_private
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError
from zfx.ir.state import StateSpec
from zfx.parameters.sharded import distribute_like
from zfx.runtime.memory.buffers import Buffer
from zfx.runtime.memory.moment_store import MomentStore
from zfx.runtime.optimizer_step import Members


def key_of(spec: StateSpec) -> str:
    """In `optimizer.state[parameter]`. Codes aren't values, so they don't go by the values' name."""
    return f"{spec.name}_codes" if spec.is_quantized else spec.name


def steps_taken(entry: dict[str, Any], names: Sequence[str]) -> Any:
    """torch's SGD counts no steps. Only the one that makes its momentum buffer differs, whenever that comes."""
    has_moments = any(entry.get(name) is not None for name in names)
    return entry.get("step", float(has_moments)) if has_moments or "momentum_buffer" not in names else 0.0


class Binding(NamedTuple):
    """Where a parameter's state lies."""

    store: MomentStore
    slot: int
    views: dict[str, torch.Tensor]

    def values(self, spec: StateSpec) -> torch.Tensor:
        """This rank's part of quantised state."""
        values = torch.empty_like(self.store.rows(spec, self.slot), dtype=torch.bfloat16)
        if values.numel():
            torch.cat(list(self.store.decoded(spec, self.slot, 0, values.numel())), out=values.view(-1))
        return values


class Moments:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        buckets = engine.layout.buckets
        *self.first_slots, total = itertools.accumulate((len(bucket.slots) for bucket in buckets), initial=0)
        self.steps = torch.zeros(total, dtype=torch.float32, device=engine.device)
        self.takes_part = torch.zeros_like(self.steps)
        self._places = {
            id(engine.masters[slot.name]): (bucket.index, index)
            for bucket in buckets
            for index, slot in enumerate(bucket.slots)
        }
        self.stores: dict[int, MomentStore] = {}
        self.bindings: dict[int, Binding] = {}
        """By the parameter's id."""
        self._members: Members = {}

    def make_room(self, parameters: Iterable[torch.Tensor]) -> None:
        """Takes all that the optimizer has of this model. State moves to a new store when it is next bound."""
        slots: dict[int, set[int]] = defaultdict(set)
        for bucket, index in (self._places[id(parameter)] for parameter in parameters):
            slots[bucket].add(index)
        for bucket, indices in slots.items():
            home, store = self.engine.store.states[bucket], self.stores.get(bucket)
            if home.bucket.trainable and (store is None or store.home is not home or not store.slots >= indices):
                self.stores[bucket] = MomentStore(home, frozenset(indices))

    def members(self, state: Any, parameters: list[tuple[int, Any]], specs: Sequence[Sequence[StateSpec]]) -> Members:
        """Sorts the parameters that have a gradient into their buckets, and gives them the state of their group."""
        self.make_room(parameter for _, parameter in parameters)
        found: dict[int, dict[int, list[int]]] = {}
        for group, parameter in parameters:
            if parameter.grad is not None:
                bucket, index = self._places[id(parameter)]
                found.setdefault(bucket, {}).setdefault(group, []).append(index)
                self.bind(state, parameter, specs[group])
        members = {bucket: {group: tuple(slots) for group, slots in groups.items()} for bucket, groups in found.items()}
        if members != self._members:
            self._members = members
            places = [
                self.first_slots[b] + i for b, groups in members.items() for slots in groups.values() for i in slots
            ]
            self.takes_part.zero_()[places] = 1
        return members

    def bind(self, state: Any, parameter: torch.Tensor, specs: Sequence[StateSpec]) -> None:
        """Takes in whatever was loaded into, assigned to or cleared from `state[parameter]`."""
        bucket, index = self._places[id(parameter)]
        store, entry, old = self.stores[bucket], state[parameter], self.bindings.get(id(parameter))
        if old and old.store is store and len(old.views) == len(specs) + 1:
            is_assigned = any(spec.is_quantized and spec.name in entry for spec in specs)
            if not is_assigned and all(entry.get(key) is view for key, view in old.views.items()):
                return
        with torch.no_grad(), torch_private.without_torch_function():
            views = {"step": self.steps[self.first_slots[bucket] + index]}
            views["step"].fill_(float(steps_taken(entry, [spec.name for spec in specs])))
            for spec in specs:
                rows, given = store.rows(spec, index), self._given(entry, spec, parameter, old)
                if given is not None and spec.is_quantized:
                    flat = given.reshape(-1)
                    store.encode(spec, index, lambda start, stop: flat[start:stop])  # noqa: B023
                    entry.pop(spec.name, None)
                elif given is not None:
                    rows.copy_(given)
                elif old is not None:
                    rows.zero_()
                views[key_of(spec)] = store.home.wrappers[index].moment(rows, self._may_lag(store))  # type: ignore[attr-defined]
            if old is not None or entry:
                store.release_pages()
        entry.update(views)
        self.bindings[id(parameter)] = Binding(store, index, views)

    def _may_lag(self, store: MomentStore) -> bool:
        """Whether its update may outlast the step."""
        return store.is_offloaded or self.engine.setting.cost.overlaps_kernels

    def is_unaliased(self) -> bool:
        """Whether such state is reached only through zfx's own tensors. An alias wouldn't wait for an update."""
        shown: dict[Any, list[Any]] = defaultdict(list)
        for binding in self.bindings.values():
            for key, view in binding.views.items():
                shown[binding.store, key.removesuffix("_codes")].append(view)
        buffers: list[tuple[Buffer | None, list[Any]]] = []
        for index, store in (item for item in self.stores.items() if self._may_lag(item[1])):
            state = self.engine.store.states[index]
            buffers += [(state.master, state.parameters + self.engine.store.arena.views_of(state.master.tensor))]
            buffers += [(buffer, shown[store, name]) for name, buffer in store.buffers.items()]
            if gradient := state.gradient:
                buffers += [(gradient.buffer, gradient.shown() + ([] if gradient.whole is None else [gradient.whole]))]
        return not any(
            torch_private.has_other_views([buffer.tensor, *map(torch_private.local_tensor, views)])
            for buffer, views in buffers
            if buffer is not None
        )

    @staticmethod
    def _given(entry: Any, spec: StateSpec, parameter: torch.Tensor, old: Binding | None) -> torch.Tensor | None:
        """This rank's part of the values that `entry` stands for."""
        if entry.get(spec.name) is not None:
            return torch_private.local_tensor(distribute_like(entry[spec.name], parameter))
        if entry.get(key_of(spec)) is None:
            return None
        if old is None or entry[key_of(spec)] is not old.views[key_of(spec)]:
            raise ZfxError(
                f"The optimizer's {key_of(spec)} was replaced, but codes mean nothing without their blocks. Assign "
                f"values to state[parameter][{spec.name!r}], or use state_dict() and load_state_dict()."
            )
        return old.values(spec)
