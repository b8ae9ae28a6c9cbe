"""The memory of temporary buffers."""

import weakref
from collections.abc import Iterable
from typing import Protocol

import torch

from zfx import torch_private
from zfx.ir.values import Tier
from zfx.runtime.device.streams import Device
from zfx.runtime.memory.disk import ALIGNMENT


class Tenant(Protocol):
    views: dict[int, list[torch.Tensor]]

    def unbind(self) -> None:
        """Lets go of every view of the arena."""


def by_storage(views: Iterable[object]) -> dict[int, list[torch.Tensor]]:
    found: dict[int, list[torch.Tensor]] = {}
    for view in (view for view in views if isinstance(view, torch.Tensor)):
        found.setdefault(torch_private.storage_id(view), []).append(view)
    return found


def new_block(device: Device, tier: Tier, nbytes: int) -> torch.Tensor:
    if tier is Tier.DEVICE:
        return device.empty(nbytes, torch.uint8)
    block = device.empty(nbytes + ALIGNMENT, torch.uint8, host=True, pinned=True)
    return block[-block.data_ptr() % ALIGNMENT :][:nbytes]


class Arena:
    """All of a model's programs share one block for each tier, since their phases never overlap."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self._blocks: dict[Tier, torch.Tensor] = {}

    def block(self, tier: Tier, nbytes: int) -> torch.Tensor:
        if tier not in self._blocks or self._blocks[tier].numel() < nbytes:
            self.release(tier)
            self._blocks[tier] = new_block(self.device, tier, nbytes)
        return self._blocks[tier]

    def views_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Those that the programs hold of some state."""
        storage = torch_private.storage_id(tensor)
        return [view for tenant in self.tenants for view in tenant.views.get(storage, ())]

    def release(self, *tiers: Tier) -> None:
        for tenant in self.tenants:
            tenant.unbind()
        for tier in tiers:
            self._blocks.pop(tier, None)
