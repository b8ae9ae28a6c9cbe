"""What a block of code issues to the stub driver, with the memory that each launch touches."""

import contextlib
import ctypes
import functools
import json
import os
import threading
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.cuda.stub import VARIABLE
from zfx.ir.blocks import BLOCK, BLOCK_BYTES
from zfx.runtime.kernels.compiled import FORMATS, LAYOUTS, TILE, WORK
from zfx.runtime.kernels.cpu import CpuKernels
from zfx.runtime.kernels.table import FULL_UPDATE_WIDTH

LAUNCHES = ("kernel", "copy", "collective")
ITEM_SIZES = {name: dtype.itemsize for dtype, name in FORMATS.items()}
TRITON_SCRATCH_POINTERS = 2  # They end every kernel's parameters, and are null unless it needs them.


@dataclass
class Entry:
    kind: str
    """One of `LAUNCHES`, "host" for work on the host, or "record", "wait" or "sync"."""
    thread: int
    name: str = ""
    stream: int | None = None
    event: int | None = None
    communicator: int | None = None
    ranks: int = 0
    arguments: str = ""
    reads: list = field(default_factory=list)
    writes: list = field(default_factory=list)
    pointers: list = field(default_factory=list)
    """Like `reads` and `writes` these are pairs of address and bytes, but how far they reach isn't known."""
    op: str = ""

    def __str__(self):
        return f"{self.op or self.name} on {'the host' if self.stream is None else f'stream {self.stream}'}"


class Log(list):
    def of(self, *kinds):
        return [entry for entry in self if entry.kind in kinds]

    def launches(self, *words):
        return [entry for entry in self.of(*LAUNCHES) if not words or any(word in entry.name for word in words)]

    def null_pointers(self):
        def ranges(entry):
            is_triton = entry.arguments and entry.name not in LAYOUTS
            return entry.reads + entry.writes + entry.pointers[: -TRITON_SCRATCH_POINTERS if is_triton else None]

        return [str(entry) for entry in self if any(size and start < 1 << 32 for start, size in ranges(entry))]


@functools.cache
def driver():
    library = ctypes.CDLL(os.environ[VARIABLE])
    library.stub_stop_log.restype, library.stub_log_length.restype = ctypes.c_char_p, ctypes.c_long
    return library


@contextlib.contextmanager
def logged(operands=False):
    """The log is filled when the block ends. `operands` adds the memory of torch's own kernels, and of zfx's."""
    log, watch = Log(), _Operands()
    with contextlib.ExitStack() as stack:
        if operands:
            stack.enter_context(watch)
            stack.enter_context(mock.patch.object(CpuKernels, "_run", watch.around_host_kernel(CpuKernels._run)))
        driver().stub_start_log()
        try:
            yield log
        finally:
            text = driver().stub_stop_log()
    log.extend(Entry(**json.loads(line)) for line in text.splitlines())
    for start, stop, thread, op, reads, writes in watch.ops:
        for entry in log[start:stop]:
            if entry.thread == thread and entry.kind in ("kernel", "host"):
                entry.op, entry.reads, entry.writes = op, reads, writes
    for entry in log.launches(*LAYOUTS) if operands else ():
        if entry.name in LAYOUTS:
            arguments = bytes.fromhex(entry.arguments)
            tiles, count, norm, _ = WORK.unpack_from(arguments)
            job = entry.name.split("_")[0]
            width = 3 if "quantize" in job else {"combine": 3, "norm": 2}.get(job, FULL_UPDATE_WIDTH)
            rows = (ctypes.c_int64 * width * count).from_address(tiles)
            entry.reads, entry.writes = _touched_by(entry.name, rows, arguments[WORK.size :], norm)


def _touched_by(kernel, rows, arguments, norm):
    """What one of zfx's kernels reads and writes, by csrc/arguments.h."""
    job, *formats = kernel.split("_")
    values, sizes = LAYOUTS[kernel].unpack(arguments), [ITEM_SIZES[name] for name in formats]

    def column(index, address, size):
        return [(address + row[index] * size, row[0] * size) for row in rows]

    def blocks(index, address, count=1, stride=0):
        starts = [address + part * stride * BLOCK_BYTES for part in range(count)]
        return [
            (at + row[index] // BLOCK * BLOCK_BYTES, -(-row[0] // BLOCK) * BLOCK_BYTES) for at in starts for row in rows
        ]

    if job in ("quantize", "requantize"):
        return column(1, values[0], *sizes) if sizes else blocks(1, *values[:3]), blocks(2, values[3])
    if job == "dequantize":
        reads, writes = blocks(2, *values[:3]), column(1, values[3], *sizes)
        return reads + [(values[4], 4)] * bool(values[4]), writes + [(norm, 4)] * bool(norm)
    if job == "norm":
        return column(1, values[0], sizes[0]), [(norm, 4)]
    if job == "combine":
        source, target, *_, scale_by, _, _ = values
        reads, writes = column(1, source, sizes[0]), column(2, target, sizes[1])
        return reads + [(scale_by, 4)] * bool(scale_by), writes + [(norm, 4)] * bool(norm)
    master, grad, *moments, weight, weight_format, steps, rate, control = values[:10]
    width = 1 if job == "adam8" else 4
    writes = column(1, master, 4) + [each for moment in moments if moment for each in column(5, moment, width)]
    for floors in values[-2:] if job == "adam8" else ():
        writes += [(floors + 2 * (row[4] + row[5] // 256), 2 * -(-(row[5] % 256 + row[0]) // 256)) for row in rows]
    writes += column(3, weight, list(ITEM_SIZES.values())[weight_format]) if weight else []
    return [*column(2, grad, sizes[0]), *((steps + 4 * row[4], 4) for row in rows), (rate, 4), (control, 12)], writes


def _ranges(values):
    tensors = (x for x in tree_leaves(values) if type(x) in (torch.Tensor, torch.nn.Parameter) and x.numel())
    return [
        (
            x.data_ptr(),
            x.itemsize * (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))),
        )
        for x in tensors
        if x.is_cuda or (x.is_cpu and x.is_pinned())
    ]


class _Operands(TorchDispatchMode):
    """The driver gets the parameters of torch's kernels as opaque bytes, so their ops say what they touch."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def _note(self, start, name, reads, writes, on_host):
        if on_host:
            driver().stub_log_host_work()
        self.ops.append((start, driver().stub_log_length(), threading.get_ident(), name, reads, writes))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        start, kwargs = driver().stub_log_length(), kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if func.namespace in ("aten", "zfx") and not func.is_view and "empty" not in name and name != "is_pinned":
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
            written = [given.get(each.name) for each in func._schema.arguments if each.is_write]
            on_host = not any(getattr(x, "is_cuda", False) for x in tree_leaves((given, result)))
            self._note(start, str(func), _ranges(given), _ranges((written, result)), on_host)
        return result

    def around_host_kernel(self, run):
        def watched(kernels, kernel, table, arguments, norm):
            start = driver().stub_log_length()
            run(kernels, kernel, table, arguments, norm)
            self._note(start, kernel, *_touched_by(kernel, table.split(TILE).tolist(), arguments, norm), on_host=True)

        return watched
