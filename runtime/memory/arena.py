"""The memory of temporary buffers."""

import weakref
from typing import Protocol

import torch

from zfx.ir.values import Tier
from zfx.runtime.device.streams import Device
from zfx.runtime.memory.disk import ALIGNMENT


class Tenant(Protocol):
    def unbind(self) -> None:
        """Lets go of every view of the arena."""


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

    def release(self, *tiers: Tier) -> None:
        for tenant in self.tenants:
            tenant.unbind()
        for tier in tiers:
            self._blocks.pop(tier, None)
