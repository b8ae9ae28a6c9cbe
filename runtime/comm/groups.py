"""The ranks that train together. All models in a process share one set of groups and streams for them."""

import contextlib
import functools
import itertools
import os
import socket
import weakref
from collections.abc import Hashable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh

from zfx import torch_private
from zfx.errors import OptionError, ZfxError
from zfx.ir.mesh import EXPERT, REPLICATE, SHARD, TENSOR, Axes, Mesh
from zfx.ir.values import StreamName
from zfx.runtime import interrupts
from zfx.runtime.comm import network
from zfx.runtime.comm.launch_order import ORDERED_BY_NCCL, launch_order
from zfx.runtime.comm.rank_sync import RankSync, lost_contact
from zfx.runtime.device.streams import Device

GATHER, REDUCE = StreamName.GATHER, StreamName.REDUCE
BOTH_BACKENDS = "cpu:gloo,cuda:nccl"
SECONDS_TO_CONNECT = 60.0
_WORLDS: "weakref.WeakKeyDictionary[Any, dict[torch.device, World]]" = weakref.WeakKeyDictionary()
_SUBGROUPS: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]" = weakref.WeakKeyDictionary()

Lines = Sequence[Sequence[int]]
"""The members of groups that together have each of a world's ranks once."""


def local_group(ranks: list[int], links: Sequence[Any], **options: Any) -> Any:
    """A new group, without the rest of the job. All ranks of the groups `links` call it, which must join `ranks`."""
    # torch names it after the number of groups that a rank is in, which the script's own may have made differ.
    own = most = torch_private.group_count()
    for link in links:
        counts = [most] * link.size()
        with torch.inference_mode(False):
            dist.all_gather_object(counts, most, group=link)
        most = max(counts)
    fillers = [
        dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True) for _ in range(own, most)
    ]
    group = dist.new_group(ranks, use_local_synchronization=True, **options)
    for filler in fillers:
        dist.destroy_process_group(filler)
    return group


class World:
    def __init__(self, device: torch.device, group: Any = None) -> None:
        self.device = Device(device)
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.native = device.type == "cuda"
        self._order = launch_order(device) if self.native and self.size > 1 else None
        self._ranks: list[int] = [0] if group is None else dist.get_process_group_ranks(group)
        self._is_everyone = group is dist.group.WORLD
        self._groups: dict[tuple[StreamName, tuple[int, ...]], Any] = {}
        self._gloo_groups: list[Any] = []
        self._hosts = group
        everyone = [range(self.size)]
        if group is not None and "gloo" not in dist.get_backend_config(group):
            network.choose_interface(dist.get_world_size())
        # Groups of their own let gathers overlap reductions, and keep both apart from the user's collectives.
        self.gather_group, self.reduce_group = (self._group(stream, everyone) for stream in (GATHER, REDUCE))
        # All ranks have just met, so a long wait now means that gloo can't get through.
        patience = timedelta(seconds=SECONDS_TO_CONNECT + self.size / 8)
        with network.connecting():
            self.sync = RankSync(self.new_group(everyone, "gloo", patience) if self.size > 1 else None)
        self._hosts = self.sync.group
        self._gloo_groups = self.sync.gloo_groups = [self.sync.group, *self._gloo_groups]
        self.set_timeout(self.sync.timeout.total_seconds())
        self._host_meshes: dict[DeviceMesh, DeviceMesh] = {}
        self.hosts = dict(zip(self._ranks, self.sync.exchange(socket.gethostname(), "zfx.compile"), strict=True))
        """By rank in the default group."""

    def new_group(self, lines: Lines, backend: str, timeout: timedelta | None = None) -> Any:
        """Gives this rank's. All ranks call it."""
        own = None
        for line in lines:
            ranks = [self._ranks[rank] for rank in line]
            if self._is_everyone:
                group = dist.new_group(ranks, timeout, backend=backend)
                own = group if self.rank in line else own
            elif self.rank in line:
                own = local_group(ranks, [self._hosts], timeout=timeout, backend=backend)
        return own

    def _group(self, stream: StreamName, lines: Lines) -> Any:
        key = stream, next(tuple(line) for line in lines if self.rank in line)
        if key not in self._groups:
            group = self.new_group(lines, "nccl" if self.native else "gloo") if len(key[1]) > 1 else None
            self._groups[key] = group
            if group is not None and self.native:
                self.admit(group, "the first use, which makes the communicator")
                dist.all_reduce(torch.zeros(1, device=self.device.torch_device), group=group)
                torch.cuda.synchronize(self.device.torch_device)
            elif group is not None:
                self._gloo_groups.append(group)
        return self._groups[key]

    def admit(self, group: Any, *kind: Hashable) -> None:
        """Comes before each collective on the device. `kind` is what NCCL chooses its algorithm by."""
        if self._order is not None:
            self._order.admit(group, kind)

    def groups(self, mesh: Mesh) -> dict[tuple[StreamName, Axes], Any]:
        """This rank's group for each stream and set of axes. All ranks call it.

        With the shard axis, an inner one stands for the ranks that have the same place on it.
        """
        summed: list[Axes] = [(SHARD,), (REPLICATE,), (REPLICATE, SHARD)]
        uses = [(GATHER, summed[0]), *((REDUCE, axes) for axes in summed)]
        uses += [(StreamName.EXCHANGE, (axis,)) for axis, _ in mesh.inner]
        groups = {(stream, axes): self._group(stream, mesh.groups(*axes)) for stream, axes in uses}
        for axis, stream in itertools.product((EXPERT, TENSOR), (GATHER, REDUCE)):
            if axis in mesh.axes:
                groups[stream, (SHARD, axis)] = self._group(stream, mesh.holders(axis))
        self.set_timeout(self.sync.timeout.total_seconds())
        return groups

    def ranks_per_host(self, group: Any) -> int:
        """1, unless each host has as many of the group's ranks, one after another."""
        hosts = [""] if group is None else [self.hosts[rank] for rank in dist.get_process_group_ranks(group)]
        count = hosts.count(hosts[0])
        is_even = len(hosts) % count == 0 and all(host == hosts[i - i % count] for i, host in enumerate(hosts))
        return count if is_even else 1

    def shard_group(self, ways: int) -> Any:
        """The ranks among which this one gathers a tensor that is split `ways` ways."""
        return self._group(GATHER, [range(first, first + ways) for first in range(0, self.size, ways)])

    def with_host_collectives(self, mesh: DeviceMesh) -> DeviceMesh:
        """The same ranks, in groups that also take tensors in host memory. All ranks call it."""
        if not self.native or all("gloo" in dist.get_backend_config(group) for group in mesh.get_all_groups()):
            return mesh
        if mesh not in self._host_meshes:
            grid = torch.arange(self.size, device="cpu").view(mesh.shape)
            axes = (grid.movedim(axis, -1).reshape(-1, size).tolist() for axis, size in enumerate(mesh.shape))
            groups = [self.new_group(lines, BOTH_BACKENDS) for lines in axes]
            if mesh.ndim == 1:
                _WORLDS[groups[0]] = {self.device.torch_device: self}
            # DTensor's caches tell meshes of the same ranks apart by their names alone.
            names = mesh.mesh_dim_names or ("offloaded",)
            self._host_meshes[mesh] = DeviceMesh.from_group(groups, mesh.device_type, mesh.mesh, mesh_dim_names=names)
        return self._host_meshes[mesh]

    def set_timeout(self, seconds: float) -> None:
        self.sync.timeout = timedelta(seconds=seconds)
        for group in (self.sync.group, *self._groups.values()):
            if group is not None:
                group.set_timeout(timedelta(seconds=seconds))

    def broadcast(self, tensor: torch.Tensor, doing: str, source: int = 0) -> None:
        """Overwrites a contiguous device tensor with one rank's. The gather stream must be idle."""
        if self.size > 1 and tensor.numel():
            try:
                self.admit(self.gather_group, "broadcast")
                dist.broadcast(tensor.view(-1).view(torch.uint8), group=self.gather_group, group_src=source)
            except RuntimeError as error:
                raise lost_contact(doing, error) from error

    @contextlib.contextmanager
    def all_or_none(self, doing: str) -> Iterator[None]:
        """Runs a block without collectives on all ranks. If it fails on one, it fails on all, with that cause."""
        with interrupts.Hold():
            self.sync.together(doing)
            try:
                yield
            except BaseException as error:
                if interrupts.was_forced(error):
                    self.sync.give_up(error)
                elif self.sync.fault is None:
                    kind = type(error) if isinstance(error, ZfxError) else ZfxError
                    self.sync.exchange((kind, str(error) or type(error).__name__), doing)
                raise
            for rank, failure in enumerate(self.sync.exchange(None, doing)):
                if failure is not None:
                    raise (OptionError if issubclass(failure[0], OptionError) else ZfxError)(
                        f"On rank {rank}: {failure[1]}"
                    )


def _local_device(current: torch.device | None) -> torch.device:
    if "LOCAL_RANK" not in os.environ:
        return current if current and current.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
    index, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if index >= count > 1:
        raise OptionError(f"LOCAL_RANK is {index}, but there are {count} GPUs: start at most one rank for each.")
    return torch.device("cuda", index % count)  # some launchers show each rank only its own GPU


def start_process_group() -> None:
    """Starts the default group from torchrun's variables, if there are any and it hasn't started."""
    if not dist.is_initialized() and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        if torch.cuda.is_available():
            torch.cuda.set_device(_local_device(None))
            os.environ.setdefault(ORDERED_BY_NCCL, "1")  # NCCL reads it once, so later would be too late.
        if os.environ["MASTER_ADDR"] not in ("localhost", "127.0.0.1", "::1"):
            network.choose_interface(int(os.environ["WORLD_SIZE"]))
        with network.connecting():
            dist.init_process_group(BOTH_BACKENDS if torch.cuda.is_available() else "gloo")


@functools.cache
def _alone(device: torch.device) -> World:
    return World(device)


def group_of(mesh: DeviceMesh) -> Any:
    """All its ranks."""
    if mesh.ndim == 1:
        return mesh.get_group()
    everyone: Any = dist.group.WORLD
    ranks = tuple(sorted(mesh.mesh.flatten().tolist()))
    if len(ranks) == everyone.size():
        return everyone
    if mesh.size(0) == len(ranks):
        return mesh.get_group(0)
    if ranks not in (made := _SUBGROUPS.setdefault(everyone, {})):
        made[ranks] = local_group(list(ranks), mesh.get_all_groups())
    return made[ranks]


def join_world(mesh: DeviceMesh | None, current: torch.device | None) -> tuple[World, DeviceMesh | None]:
    """`current` is where the model is now. Without a process group there is no mesh."""
    start_process_group()
    group = group_of(mesh) if mesh is not None else dist.group.WORLD if dist.is_initialized() else None
    if mesh is not None:
        on_cuda = mesh.device_type == "cuda"
    else:
        on_cuda = torch.cuda.is_available() and (group is None or "nccl" in dist.get_backend_config(group))
    device = _local_device(current) if on_cuda else torch.device("cpu")
    if on_cuda:
        torch.cuda.set_device(device)
    if group is None:
        return _alone(device), None
    worlds = _WORLDS.setdefault(group, {})
    if device not in worlds:
        worlds[device] = World(device, group)
    return worlds[device], DeviceMesh.from_group(group, device.type) if mesh is None else mesh
