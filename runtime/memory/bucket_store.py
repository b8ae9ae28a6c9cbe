"""What a rank holds of one bucket between steps: exactly the `state` that the rewritten graph names."""

from collections.abc import Iterable

import torch

from zfx import torch_private
from zfx.ir.cost import SMALLEST_KEPT_GRADIENT
from zfx.ir.layout import Bucket
from zfx.ir.values import Form, Role, Span, Tier, Value
from zfx.runtime.device.background import finish_updates
from zfx.runtime.device.streams import Device, Event
from zfx.runtime.memory.buffers import Buffer, Tables
from zfx.runtime.memory.disk import DiskFolder
from zfx.runtime.memory.loan import Loan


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


class BucketStore:
    def __init__(self, bucket: Bucket, types: dict[str, Value], storage: Storage, part: int) -> None:
        self.bucket, self.types, self.storage = bucket, types, storage
        self.tables = Tables(bucket, part)
        self.weight = storage.allocate(weight := types.get("weight") or types["master"], bucket)
        """What is gathered or computed with. It may be the master itself."""
        self.master = (
            storage.allocate(types["master"], bucket) if types.get("master", weight) is not weight else self.weight
        )
        self.keeps_weights_whole = weight.form is Form.WHOLE
        self.is_shared = self.keeps_weights_whole and bucket.ways > 1
        """Whether the working weights hold rows that other ranks update."""
        self.ready: Event | None = None
        """The gather or the update that fills the weights, if it may still run."""
        self.loan: Loan | None = None
        """The gradient that an update on the device may still read."""
        self.generation = 0
        """Counts changes of the weights, which must not happen between a forward and its backward."""
        self.stepped: dict[int, int] = {}
        """For each slot, the generation that last changed it."""
        self.gradient: GradientStore | None = None

    def end_loan(self) -> None:
        """Comes once compute has waited for the update."""
        if self.loan is not None:
            self.loan.end()
            self.loan = None

    def note_change(self, slots: Iterable[int]) -> None:
        self.generation += 1
        self.stepped.update(dict.fromkeys(slots, self.generation))

    def moment_type(self, dtype: torch.dtype) -> Value:
        """All of an optimizer's tensors lie alike."""
        return next(value for value in self.types.values() if value.role is Role.MOMENT).but(dtype=dtype)

    def release_pages(self) -> None:
        """Drops what reading or writing through a file's mapping has made resident."""
        for buffer in (self.weight, self.master, self.gradient and self.gradient.buffer):
            if buffer and buffer.file is not None:
                buffer.file.release()


class GradientStore:
    """A bucket's accumulated gradient. It has memory from its first reduction until it is cleared."""

    def __init__(self, state: BucketStore) -> None:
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
        self.overwrites = True
        """Whether the reduction that is being issued is the first since the gradient was cleared."""
        self.is_open = False
        """Whether reductions may still be writing it."""

    def _allocate(self) -> Buffer:
        finish_updates()  # They read the last step's gradients.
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

    def give_back(self) -> None:
        """Lets activations have the memory of a gradient that was cleared."""
        if self.on_device and self.buffer is None:
            self._memory = None

    def square(self, span: Span) -> torch.Tensor:
        if span not in self.squares:
            self.squares[span] = self.state.storage.device.empty(1, torch.float32, host=not self.on_device)
        return self.squares[span]

    def prepare(self) -> None:
        self._allocate()

    def open(self, used: set[int], is_counted: bool) -> None:
        """Comes before one more reduction, to which this rank brings gradients for the slots in `used`."""
        self.prepare()
        self.overwrites = not (self.used or self.is_open)
        self.reductions += is_counted
        self.used |= used
        self.edited, self.is_open = False, True

    def clear(self) -> None:
        self.used, self.holds_local_sums, self.reductions = set(), False, 0
        if self.on_device:  # Activations can have the memory until the next backward.
            self.buffer = self.whole = None
            if self.state.storage.device.torch_device.type != "cpu" or self.value.nbytes < SMALLEST_KEPT_GRADIENT:
                self._memory = None
