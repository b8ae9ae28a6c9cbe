"""A bucket's parameters, and which of them have been edited since the working weights were derived."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DeviceMesh

from zfx.ir.layout import Bucket
from zfx.ir.values import Value
from zfx.parameters.grads import Gradient
from zfx.parameters.mirrors import versions
from zfx.parameters.sharded import Wrapper
from zfx.runtime.memory.bucket_store import BucketStore, Storage
from zfx.runtime.memory.buffers import Buffer

MOST_ROUNDINGS = 8


class BucketState(BucketStore):
    gradient: Gradient | None

    def __init__(
        self,
        bucket: Bucket,
        types: dict[str, Value],
        storage: Storage,
        part: int,
        mesh: DeviceMesh | None,
        sharded: bool,
    ) -> None:
        super().__init__(bucket, types, storage, part)
        self.wrappers = [Wrapper(slot, mesh, sharded) for slot in bucket.slots]
        self.parameters = self.views(self.master, Wrapper.master)
        for index, parameter in enumerate(self.parameters):
            parameter.zfx_home = self, index
        whole = torch.empty(bucket.whole_numel, dtype=bucket.dtype, device="meta")
        self.weight_shapes = [slot.view(whole) for slot in bucket.slots]
        self._versions: list[int] = []
        self._mirrored: dict[int, int] = {}
        """The versions of slots whose edits reached the whole weights too."""
        self._roundings: collections.Counter[int] = collections.Counter()
        self.gradient = Gradient(self) if "gradient" in types else None

    def views(self, buffer: Buffer, wrap: Callable[[Wrapper, torch.Tensor], torch.Tensor]) -> list[Any]:
        with torch.inference_mode(False):
            # Each has a version counter of its own, which the runtime's writes leave alone.
            locals_ = (self.tables.view(buffer, index, buffer.tensor).data for index in range(len(self.wrappers)))
            return [wrap(wrapper, local) for wrapper, local in zip(self.wrappers, locals_, strict=True)]

    def was_edited(self) -> bool:
        return versions(self.parameters) != self._versions

    def edited_slots(self) -> list[int]:
        """All of them, if the edit left no mark."""
        now = versions(self.parameters)
        edited = [i for i, v in enumerate(now) if [v] != self._versions[i : i + 1]]
        return [i for i in edited if self._mirrored.get(i) != now[i]] if edited else list(range(len(now)))

    def mark_current(self) -> None:
        self._versions, self._mirrored = versions(self.parameters), {}
        self._roundings.clear()

    def is_current(self, index: int) -> bool:
        """Whether the working weights of a slot follow from its master."""
        (version,) = versions([self.parameters[index]])
        return version in (*self._versions[index : index + 1], self._mirrored.get(index))

    def is_mirrored(self) -> bool:
        """Whether every edit has reached the whole weights."""
        return bool(self._mirrored) and all(map(self.is_current, range(len(self.parameters))))

    def holds(self, whole: torch.Tensor) -> bool:
        """Whether the whole weights equal these, apart from padding."""
        return all(torch.equal(slot.view(whole), slot.view(self.weight.tensor)) for slot in self.bucket.slots)

    def mark_mirrored(self, index: int) -> None:
        """The next refresh still makes the ranks' copies equal to the last bit."""
        (self._mirrored[index],) = versions([self.parameters[index]])
        self._roundings[index] += self.master is not self.weight
        self.note_change([index])

    def has_drifted(self) -> bool:
        """Each edit rounds the other ranks' rows of the working weights again, and small ones never add up."""
        return max(self._roundings.values(), default=0) > MOST_ROUNDINGS
