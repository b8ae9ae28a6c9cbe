"""Parameters that shared memory before compiling, as after `b.weight.data = a.weight.data`.

Each has a master, a gradient and optimizer state of its own, as in PyTorch. What changes one is applied to all.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from zfx import torch_private
from zfx.errors import OptionError
from zfx.parameters import mirrors
from zfx.parameters.full_tensor import gather_whole
from zfx.parameters.parts import own_rows
from zfx.runtime.comm.groups import World

if TYPE_CHECKING:
    from zfx.engine.compiled_model import Engine


class Place(NamedTuple):
    """Where a tensor lies in its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    start: int

    @property
    def stop(self) -> int:
        return self.start + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))


Group = dict[str, Place]


def _views(places: list[Place], like: torch.Tensor) -> list[torch.Tensor]:
    """Tensors in new memory that overlap as these do."""
    start = min(place.start for place in places)
    memory = like.new_zeros(max(place.stop for place in places) - start)
    return [memory.as_strided(place.shape, place.stride, place.start - start) for place in places]


def _overlaps(places: list[Place]) -> bool:
    if len(set(places)) < len(places):
        return True
    for marks in _views(places, torch.empty(0, dtype=torch.bool, device="cpu")):
        if marks.any():
            return True
        marks.fill_(True)
    return False


def find_ties(model: torch.nn.Module, world: World) -> list[Group]:
    """As rank 0 has them. All ranks call it."""
    storages: dict[tuple[int, torch.dtype], Group] = defaultdict(dict)
    with torch_private.without_torch_function():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.layout is torch.strided and tensor.numel() and not tensor.is_meta and world.rank == 0:
                place = Place(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
                storages[torch_private.storage_id(tensor), tensor.dtype][name] = place
    runs: list[Group] = []
    for members in storages.values():
        stop = 0
        for name, place in sorted(members.items(), key=lambda item: item[1].start):
            if place.start >= stop:
                runs.append({})
            runs[-1][name], stop = place, max(stop, place.stop)
    found = [run for run in runs if len(run) > 1 and _overlaps(list(run.values()))]
    groups, parameters = world.sync.exchange(found, "zfx.compile")[0], dict(model.named_parameters())
    for group in groups:
        trained = [name for name in group if name in parameters and parameters[name].requires_grad]
        if trained and (buffers := sorted(group.keys() - parameters.keys())):
            raise OptionError(
                f"The buffer {buffers[0]} shares memory with {trained[0]}, and wouldn't follow it once that is "
                "sharded. Clone the buffer, or read the parameter in its place."
            )
    return [group for group in groups if group.keys() <= parameters.keys()]


class Ties:
    def __init__(self, engine: "Engine", groups: list[Group]) -> None:
        self.engine, self.groups = engine, groups
        self._versions = {name: mirrors.versions([engine.masters[name]]) for group in groups for name in group}
        self._is_stepping = False

    def follow_edits(self) -> None:
        for group in () if self._is_stepping else self.groups:
            was_edited = {name: mirrors.versions([self.engine.masters[name]]) != self._versions[name] for name in group}
            if any(was_edited.values()):
                values = self._read(group)
                shared = self._shared(group, values)
                for name in sorted(values, key=was_edited.__getitem__):
                    shared[name].copy_(values[name])
                self._write(shared)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around an optimizer's step, after which each has the updates of all."""
        if not self.groups or self._is_stepping:
            yield
            return
        self.follow_edits()
        before = [self._read(group) for group in self.groups]
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False
        for group, old in zip(self.groups, before, strict=True):
            shared = self._shared(group, old)
            for name, values in old.items():
                shared[name].copy_(values)
            for name, new in self._read(group).items():
                shared[name] += new - old[name]
            self._write(shared)
        self.engine.refresher.refresh_edited()

    def _read(self, group: Group) -> dict[str, torch.Tensor]:
        """Own rows if all lie alike, and otherwise whole tensors. The most precise come last."""
        world = self.engine.world
        masters = {name: self.engine.masters[name] for name in group}
        with torch_private.without_torch_function():
            masters = dict(sorted(masters.items(), key=lambda item: item[1].itemsize))
            if _is_aligned(group):
                world.device.join()
                return {name: _rows(master).to(self.engine.device, copy=True) for name, master in masters.items()}
            world.sync.together(f"updating {', '.join(group)}, which share memory")
            return {name: gather_whole(master, world) for name, master in masters.items()}

    def _shared(self, group: Group, values: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        *_, last = values.values()
        if _is_aligned(group):
            return dict.fromkeys(group, torch.empty_like(last))
        return dict(zip(group, _views(list(group.values()), last), strict=True))

    def _write(self, shared: dict[str, torch.Tensor]) -> None:
        with torch_private.without_torch_function():
            for name, values in shared.items():
                master = self.engine.masters[name]
                rows = _rows(master)
                rows.data.copy_(values if values.shape == rows.shape else own_rows(values, master))
                torch.autograd.graph.increment_version(master)
                self._versions[name] = mirrors.versions([master])


def _is_aligned(group: Group) -> bool:
    return len(set(group.values())) == 1


def _rows(master: Any) -> torch.Tensor:
    return torch_private.local_tensor(master).detach()
