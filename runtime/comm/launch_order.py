"""Keeps NCCL's communicators on one GPU from blocking each other.

A collective's kernel spins until its peers' kernels run. If two ranks start those of two communicators in opposite
orders, and the second can't run beside the first, both wait for ever. Ranks issue collectives in one order, so it is
enough that each device keeps to it.
"""

import functools
import os
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from zfx import torch_private

ORDERED_BY_NCCL = "NCCL_LAUNCH_ORDER_IMPLICIT"


class LaunchOrder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # NCCL can order the starts alone, so that the kernels still overlap. An event orders them end to start.
        self._is_implicit = os.environ.get(ORDERED_BY_NCCL) == "1" and torch.cuda.nccl.version() >= (2, 26)
        self._latest: torch.cuda.Stream | None = None
        self._known: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()

    def admit(self, group: Any, kind: Hashable) -> None:
        """Comes just before a collective on the current stream. Those of one `kind` take the same algorithm."""
        known, stream = self._known.setdefault(group, set()), torch_private.current_stream(self._device.index)
        if kind not in known:
            # NCCL connects an algorithm at its first use. That allocates, and must not meet another group's kernels.
            known.add(kind)
            torch.cuda.synchronize(self._device)
        elif not self._is_implicit and self._latest is not None and self._latest is not stream:
            stream.wait_stream(self._latest)
        self._latest = stream


@functools.cache
def launch_order(device: torch.device) -> LaunchOrder:
    return LaunchOrder(device)
