"""Moves a model's parameters into the runtime's buffers, and between them when the strategy changes."""

import contextlib
import socket
import tempfile
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh

from zfx import torch_private
from zfx.ir.layout import Bucket
from zfx.ir.setting import Setting
from zfx.ir.state import adam_state
from zfx.ir.values import Tier, Value
from zfx.parameters.bucket import BucketState
from zfx.parameters.mirrors import notes
from zfx.parameters.references import take_over
from zfx.parameters.sharded import distribute_like
from zfx.pipeline import state_for
from zfx.quantized.detection import quantized_weights
from zfx.quantized.format import Format
from zfx.runtime.comm.groups import World
from zfx.runtime.memory.bucket_store import Storage
from zfx.runtime.memory.disk import DiskFolder
from zfx.runtime.memory.host import require_host_memory


def allocate_states(
    setting: Setting, world: World, mesh: DeviceMesh | None, storage: Storage, current: list[BucketState]
) -> list[BucketState]:
    """Gives the states that the setting asks for. All ranks call it.

    Those of the `current` states that differ are moved and replaced in that list one by one, the ones that shrink on
    the device first, so that the old and the new never take more than the larger of them and one bucket.
    """
    types: dict[int, dict[str, Value]] = defaultdict(dict)
    for (kind, index), value in state_for(setting.but(optimizer_state=adam_state())).items():
        types[index][kind] = value
    before = {state.bucket.index: state.types for state in current}
    new = [bucket for bucket in setting.layout.buckets if before.get(bucket.index) != types[bucket.index]]

    def growth(bucket: Bucket, tier: Tier) -> int:
        return _bytes_in(types[bucket.index], tier) - _bytes_in(before.get(bucket.index, {}), tier)

    world.sync.together("placing the model's state")
    neighbours = list(world.hosts.values()).count(socket.gethostname())
    on_host, on_disk = (sum(growth(bucket, tier) for bucket in new) * neighbours for tier in (Tier.CPU, Tier.NVME))
    with world.all_or_none("placing the model's state"):
        if on_host > 0:
            require_host_memory(on_host)
        if any(_bytes_in(types[bucket.index], Tier.NVME) for bucket in new):
            storage.folder = storage.folder or DiskFolder(setting.options.offload_dir or tempfile.gettempdir())
            storage.folder.require(on_disk)
    states = dict(enumerate(current))
    with world.all_or_none("allocating the model's state"):
        part, sharded = world.rank % setting.layout.ways, setting.strategy.stage > 0
        for bucket in sorted(new, key=lambda bucket: growth(bucket, Tier.DEVICE)) if current else new:
            states[bucket.index] = BucketState(bucket, types[bucket.index], storage, part, mesh, sharded)
            if current:
                move_parameters(current[bucket.index], states[bucket.index])
                current[bucket.index] = states[bucket.index]
    return list(states.values())


def _bytes_in(types: dict[str, Value], tier: Tier) -> int:
    return sum(value.nbytes for value in types.values() if value.tier is tier)


def pack_quantized(model: torch.nn.Module) -> dict[str, Format]:
    """Replaces each quantized weight with its words, one at a time, and gives the formats by name."""
    homes, formats = _homes(model), {}
    for name, module, weight, found in quantized_weights(model):
        packed: torch.Tensor = torch.nn.Parameter(found.pack(found.parts_of(weight, module)), requires_grad=False)
        # Whoever kept the object then lets go of its memory too. torch refuses while a graph has saved it.
        with contextlib.suppress(RuntimeError):
            torch.utils.swap_tensors(weight, packed)
            packed = weight
        for container, key in homes.pop(id(weight)):
            container[key] = packed
        found.release(module)
        formats[name] = found
    return formats


def adopt_parameters(model: torch.nn.Module, states: list[BucketState], world: World) -> None:
    """Starts all ranks from rank 0's weights and buffers. Each original is let go as soon as it is copied."""
    device = world.device.torch_device
    originals = dict(model.named_parameters())
    homes = _homes(model)
    own = {name for name, original in originals.items() if original.grad is not None}
    with_gradients = set().union(*world.sync.exchange(own, "zfx.compile"))
    for state in states:
        for slot, master in zip(state.bucket.slots, state.parameters, strict=True):
            original = originals.pop(slot.name)
            rows = torch_private.local_tensor(master).detach()
            if original.is_meta:
                rows.zero_()
            else:
                whole = _from_rank_zero(original, world, slot.name)
                rows.copy_(slot.shard_of(whole, state.tables.part))
            if slot.name in with_gradients and state.gradient is not None:
                master.grad = distribute_like(_mean_gradient(original, world).to(master.dtype), master).clone()
            take_over(original, master)
            for container, key in homes.pop(id(original)):
                container[key] = master
        state.release_pages()
    moved: dict[int, torch.Tensor] = {}
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if id(buffer) not in moved and not buffer.is_meta and buffer.layout is torch.strided:
            received = _from_rank_zero(buffer, world, name)
            if buffer.device == device and world.rank and not torch.equal(buffer, received):
                buffer.detach().copy_(received)
            moved[id(buffer)] = buffer if buffer.device == device else received
        if moved.get(id(buffer), buffer) is not buffer:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, moved[id(buffer)])


def _from_rank_zero(tensor: torch.Tensor, world: World, name: str) -> torch.Tensor:
    device = world.device.torch_device
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=device) if world.rank else tensor.detach().to(device)
    whole = whole.contiguous()
    world.broadcast(whole, f"the broadcast of {name}")
    return whole


def _mean_gradient(original: torch.Tensor, world: World) -> torch.Tensor:
    """Of a backward before compiling, which the next step takes in."""
    total = torch.zeros(original.shape, dtype=torch.float32, device=world.device.torch_device)
    if original.grad is not None:
        total += original.grad.detach().to_dense().to(total.device)
    if world.size > 1:
        dist.all_reduce(total, group=world.reduce_group)
    return total / world.size


def _homes(model: torch.nn.Module) -> dict[int, list[tuple[Any, Any]]]:
    """Every place where a module keeps a parameter: registered, or in a plain attribute, list or dict."""
    homes: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
    for module in model.modules():
        for container in (vars(module), *vars(module).values()):
            if isinstance(container, dict | list):
                for key, item in container.items() if isinstance(container, dict) else enumerate(container):
                    if isinstance(item, torch.nn.Parameter):
                        homes[id(item)].append((container, key))
    return homes


def move_parameters(old: BucketState, new: BucketState) -> None:
    """The objects that users and optimizers hold stay the same."""
    with torch_private.without_torch_function(), torch.no_grad():
        for kept, fresh in zip(old.parameters, new.parameters, strict=True):
            torch_private.local_tensor(fresh).copy_(torch_private.local_tensor(kept))
            gradient, kept.grad = kept.grad, None
            fresh.requires_grad_(kept.requires_grad)
            notes(kept).pop("copy", None)
            vars(fresh).update(vars(kept) | {"zfx_home": fresh.zfx_home})
            torch.utils.swap_tensors(kept, fresh)
            kept.grad = gradient
    new.parameters, new.generation = old.parameters, old.generation
    if new.gradient is not None:
        new.gradient.follow_user()
    new.release_pages()
    # Optimizers and cycles keep the old state itself for a while, but not its memory.
    old.weight = old.master = new.weight
    if old.gradient is not None:
        old.gradient.clear()
        old.gradient = None
