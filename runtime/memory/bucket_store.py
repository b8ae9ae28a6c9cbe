"""What a rank holds of one bucket between steps: exactly the `state` that the rewritten graph names."""

import collections
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DeviceMesh

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.ir.cost import SMALLEST_KEPT_GRADIENT
from zfx.ir.layout import Bucket
from zfx.ir.values import Form, Role, Span, Tier, Value
from zfx.parameters.mirrors import versions
from zfx.parameters.sharded import Wrapper, distribute_like
from zfx.runtime.device.streams import Device, Event
from zfx.runtime.memory.buffers import Buffer, Tables
from zfx.runtime.memory.disk import DiskFolder

MOST_ROUNDINGS = 8


class Storage:
    """Allocates state in its tier."""

    def __init__(self, device: Device, folder: DiskFolder | None) -> None:
        self.device, self.folder = device, folder

    def allocate(self, value: Value, bucket: Bucket, *, zero: bool = False) -> Buffer:
        if value.tier is Tier.NVME:
            assert self.folder is not None
            file = self.folder.create(f"{value.role}-{bucket.index}", value.nbytes)
            return Buffer.of(file.mapped()[: value.nbytes].view(value.dtype), value, bucket, file)
        # Of host state only weights are copied to the device without staging.
        tensor = self.device.empty(
            value.numel, value.dtype, host=value.tier is Tier.CPU, pinned=value.role is Role.WEIGHT
        )
        return Buffer.of(tensor.zero_() if zero else tensor, value, bucket)


class BucketState:
    def __init__(
        self,
        bucket: Bucket,
        types: dict[str, Value],
        storage: Storage,
        part: int,
        mesh: DeviceMesh | None,
        sharded: bool,
    ) -> None:
        self.bucket, self.types, self.storage = bucket, types, storage
        self.tables = Tables(bucket, part)
        self.wrappers = [Wrapper(slot, mesh, sharded) for slot in bucket.slots]
        self.weight = storage.allocate(weight := types.get("weight") or types["master"], bucket)
        """What is gathered or computed with. It may be the master itself."""
        self.master = (
            storage.allocate(types["master"], bucket) if types.get("master", weight) is not weight else self.weight
        )
        self.keeps_weights_whole = weight.form is Form.WHOLE
        self.is_shared = self.keeps_weights_whole and bucket.ways > 1
        """Whether the working weights hold rows that other ranks update."""
        self.parameters = self.views(self.master, Wrapper.master)
        for index, parameter in enumerate(self.parameters):
            parameter.zfx_home = self, index
        whole = torch.empty(bucket.whole_numel, dtype=bucket.dtype, device="meta")
        self.weight_shapes = [slot.view(whole) for slot in bucket.slots]
        self.ready: Event | None = None
        """The gather that fills the whole weights, if it may still run."""
        self.generation = 0
        """Counts changes of the weights, which must not happen between a forward and its backward."""
        self.stepped: dict[int, int] = {}
        """For each slot, the generation that last changed it."""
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

    def note_change(self, slots: Any) -> None:
        self.generation += 1
        self.stepped.update(dict.fromkeys(slots, self.generation))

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

    def moment_type(self, dtype: torch.dtype) -> Value:
        """All of an optimizer's tensors lie alike."""
        return next(value for value in self.types.values() if value.role is Role.MOMENT).but(dtype=dtype)

    def release_pages(self) -> None:
        """Drops what reading or writing through a file's mapping has made resident."""
        for buffer in (self.weight, self.master, self.gradient and self.gradient.buffer):
            if buffer and buffer.file is not None:
                buffer.file.release()


class Gradient:
    """A bucket's accumulated gradient, and the `.grad` attributes through which users see, edit and clear it."""

    def __init__(self, state: BucketState) -> None:
        self.state, self.value = state, state.types["gradient"]
        self.on_device = self.value.tier is Tier.DEVICE
        self.has_all_rows = self.value.form is Form.WHOLE
        """Whether there is room for the other ranks' rows, which lie one shard after another."""
        self.whole: torch.Tensor | None = None
        self.buffer: Buffer | None = None
        self._memory: Buffer | None = None
        self.used: set[int] = set()
        """The slots that have a gradient. Without any, the buffer's content means nothing."""
        self.holds_local_sums = False
        self.reductions = 0
        self.squares: dict[Span, torch.Tensor] = {}
        """The squared norm of each span, as of the last reduction."""
        self.edited = False
        self._applied: set[int] = set()
        self.overwrites = True
        """Whether the reduction that is being issued is the first since the gradient was cleared."""
        self.is_open = False
        """From a backward's first reduction until its end, `.grad` is withheld, since it is being written."""
        self._shown: list[Any] = [None] * len(state.parameters)
        self._versions = versions(self._shown)

    def _allocate(self) -> Buffer:
        if self.buffer is None:
            bucket, part = self.state.bucket, self.state.tables.part
            # Someone may still hold an earlier `.grad`.
            if self._memory is None or torch_private.shares_storage(self._memory.tensor):
                self._memory = None
                self._memory = self.state.storage.allocate(self.value, bucket)
            self.buffer = self._memory
            if self.has_all_rows:
                self.whole = self.buffer.tensor
                self.buffer = Buffer(self.whole.view(bucket.ways, -1)[part], self.buffer.span, 0)
        return self.buffer

    def square(self, span: Span) -> torch.Tensor:
        if span not in self.squares:
            self.squares[span] = self.state.storage.device.empty(1, torch.float32, host=not self.on_device)
        return self.squares[span]

    def apply(self, index: int) -> bool:
        """Notes that a slot's weight was edited. Gives whether that goes for all that have a gradient."""
        self._applied.add(index)
        return bool(self.used) and self._applied >= self.used

    def clear(self) -> None:
        self.used, self.holds_local_sums, self.reductions = set(), False, 0
        self._shown = [None] * len(self._shown)
        self._versions = versions(self._shown)
        if self.on_device:  # Activations can have the memory until the next backward.
            self.buffer = self.whole = None
            if self.state.storage.device.torch_device.type != "cpu" or self.value.nbytes < SMALLEST_KEPT_GRADIENT:
                self._memory = None

    def follow_user(self) -> None:
        """Takes in whatever was done to `.grad` since it was last shown."""
        if self.is_open:
            return
        with torch_private.without_torch_function():
            gradients = [parameter.grad for parameter in self.state.parameters]
        if all(gradient is None for gradient in gradients):
            if self.used:
                self.clear()
            return
        is_ours = [gradient is shown for gradient, shown in zip(gradients, self._shown, strict=True)]
        if all(is_ours) and versions(gradients) == self._versions:
            return
        if self.holds_local_sums:
            self._drop_local_sums(gradients)
        buffer = self._allocate()
        for index, stays in enumerate(is_ours):
            if not stays:
                self._let_go(index)
        with torch.no_grad():
            for index, gradient in enumerate(gradients):
                if not is_ours[index] or not self.used:
                    rows = self.state.tables.view(buffer, index, buffer.tensor)
                    rows.zero_() if gradient is None else rows.copy_(self._rows_of(gradient, index))
        self.used = {index for index, gradient in enumerate(gradients) if gradient is not None}
        self.edited = True
        self._show()

    def _let_go(self, index: int) -> None:
        """Whoever still holds a `.grad` that was cleared or replaced gets a copy, since its rows will be reused."""
        if self._shown[index] is None:
            return
        earlier, self._shown[index] = weakref.ref(self._shown[index]), None
        if (held := earlier()) is not None:
            with torch.inference_mode(False), torch.no_grad(), torch_private.without_torch_function():
                rows = torch_private.local_tensor(held)
                rows.set_(rows.clone())  # type: ignore[call-overload]

    def _drop_local_sums(self, gradients: list[Any]) -> None:
        if any(torch_private.local_tensor(gradient).any() for gradient in gradients if gradient is not None):
            if self.state.bucket.ways == 1:
                return  # A rank sees all of its local sums, so an edit means what it does under DDP.
            raise ZfxError(
                f"Gradients of {self.state.bucket.label} were edited after a backward under no_sync(), when they are "
                "not yet summed over ranks. Run the last backward outside no_sync() first."
            )
        self.holds_local_sums = False

    def _rows_of(self, gradient: torch.Tensor, index: int) -> torch.Tensor:
        with torch_private.without_torch_function():
            return torch_private.local_tensor(distribute_like(gradient, self.state.parameters[index]))

    def prepare(self) -> None:
        self.follow_user()
        self._allocate()

    def open(self, used: set[int], is_counted: bool) -> None:
        """Comes before one more reduction, to which this rank brings gradients for the slots in `used`."""
        self.prepare()
        self.overwrites = not (self.used or self.is_open)
        self.reductions += is_counted
        self.used |= used
        self._applied = set()
        self.edited = False
        if not self.is_open:
            self.is_open = True
            if not self.overwrites:
                with torch_private.without_torch_function():
                    for parameter in self.state.parameters:
                        parameter.grad = None

    def close(self) -> None:
        """Shows the gradients, once all reductions are complete."""
        if not self.is_open:
            return
        self.is_open = False
        buffer = self._allocate()
        with torch_private.without_torch_function():
            for index, parameter in enumerate(self.state.parameters):
                # Something was assigned to it during backward.
                if parameter.grad is not None:
                    with torch.no_grad():
                        self.state.tables.view(buffer, index, buffer.tensor).add_(self._rows_of(parameter.grad, index))
                    self.used.add(index)
                    self.edited = True
        self._show() if self.used else self.clear()

    def _show(self) -> None:
        if not self.used:
            return
        if any(self._shown[index] is None for index in self.used):
            views = self.state.views(self._allocate(), Wrapper.gradient)
            self._shown = [view if shown is None else shown for view, shown in zip(views, self._shown, strict=True)]
        self._shown = [shown if index in self.used else None for index, shown in enumerate(self._shown)]
        with torch_private.without_torch_function():
            for parameter, shown in zip(self.state.parameters, self._shown, strict=True):
                parameter.grad = shown
        self._versions = versions(self._shown)
