"""Two stand-ins for a GPU's streams, on which the real executor runs.

`DelayedDevice` runs streams on threads that sleep at random, and fills unused memory with NaN. Its compute stream is
the caller's thread, which can't lag. `WatchedDevice` covers that: it runs all work at once, and checks each op's bytes
against vector clocks in which every stream may lag, and freed memory is reused as by CUDA's caching allocator.
"""

import collections
import contextlib
import functools
import operator
import random
import time
import weakref

import pytest
import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from zfx.ir import ops
from zfx.ir.values import StreamName, Tier
from zfx.lowering.schedule import Action
from zfx.passes.overlap import overlap_update
from zfx.runtime import executor, kernels
from zfx.runtime.comm.groups import join_world
from zfx.runtime.device.streams import CallerStream, Device, ThreadStream
from zfx.runtime.memory.bucket_store import Storage

CPU = torch.device("cpu")
NAN_BYTE = 0xFF


@contextlib.contextmanager
def installed(device, native=False):
    """Models that are compiled in this block run on `device`."""
    world, _ = join_world(None, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(world, "device", device)
        patch.setattr(world, "native", native)
        patch.setattr(overlap_update, "LAUNCHES_PER_BUCKET", 0)  # so that it pays for a tiny model
        patch.setattr(overlap_update, "FEWEST_RANKS", 1)
        with device.watching(patch):
            yield device
            device.finish()


class DelayedStream(ThreadStream):
    def __init__(self, name, failure, delays):
        super().__init__(name, failure, CPU)
        self.delays, self.longest = delays, delays.choice([0, 0.001, 0.004])

    def submit(self, work):
        delay = self.delays.random() ** 2 * self.longest
        super().submit(lambda: (time.sleep(delay), work()))


class DelayedDevice(Device):
    def __init__(self, seed):
        self.delays = random.Random(seed)
        super().__init__(CPU)

    def _new_stream(self, name):
        is_compute = name is StreamName.COMPUTE
        return CallerStream(self.failure) if is_compute else DelayedStream(name, self.failure, self.delays)

    def empty(self, *args, **kwargs):
        tensor = super().empty(*args, **kwargs)
        tensor.view(torch.uint8).fill_(NAN_BYTE)
        return tensor

    @contextlib.contextmanager
    def watching(self, patch):
        """A temporary buffer's old content turns to NaN just before its next owner's first use, and after a phase."""
        bind, call = executor.Program._operation, executor.Program._call

        def poisoning(self, instruction, node):
            operation = bind(self, instruction, node)
            stream = self.store.device.streams[instruction.stream]
            fresh = [self._temporary(root) for root in _first_written(self, instruction)]

            def run(*tensors):
                for tensor in [buffer().tensor for buffer in fresh]:
                    stream.submit(lambda tensor=tensor: tensor.view(torch.uint8).fill_(NAN_BYTE))
                return operation(*tensors)

            return run

        def poisoning_call(self, *arguments):
            result = call(self, *arguments)
            for tier, nbytes in self.schedule.arena_bytes.items() if self in self.store.arena.tenants else ():
                self.store.arena.block(tier, nbytes).fill_(NAN_BYTE)
            return result

        patch.setattr(executor.Program, "_operation", poisoning)
        patch.setattr(executor.Program, "_call", poisoning_call)
        yield


def _first_written(owner, instruction):
    if instruction.action is not Action.RUN or instruction.node.target not in ops.ASYNCHRONOUS:
        return []
    target = instruction.node.args[1]
    return [target] if target and target.target is ops.allocate and min(target.users) is instruction.node else []


class Stamp:
    def __init__(self, stream):
        self.stream, self.clock = stream, collections.Counter(stream.clock)

    def query(self):
        return False

    def synchronize(self):
        self.stream.device.host_waits.append(f"an event on {self.stream.name}")
        self.stream.device.host_clock |= self.clock


class WatchedStream:
    def __init__(self, name, device):
        self.name, self.device, self.clock = name, device, collections.Counter({name: 1})
        self.last_op, self.freed = 0, []

    def submit(self, work):
        previous, self.device.current = self.device.current, self
        try:
            with torch.no_grad():
                work()
        finally:
            self.device.current = previous

    def record(self):
        self.clock |= self.device.host_clock
        stamp = Stamp(self)
        self.clock[self.name] += 1
        return stamp

    def wait(self, event):
        if event is not None:
            self.clock |= event.clock


class WatchedDevice(Device):
    def __init__(self):
        super().__init__(CPU)
        self.current, self.host_clock = self.compute, collections.Counter()
        self.races, self.host_waits = [], []
        self.uses, self.held, self.streams_used = {}, collections.defaultdict(set), set()

    def _new_stream(self, name):
        return WatchedStream(name, self)

    def empty(self, numel, dtype, *, host=False, pinned=False):
        return self.track(super().empty(numel, dtype, host=host, pinned=pinned), host)

    def track(self, tensor, host):
        if (key := tensor.untyped_storage()._cdata) in self.uses:
            return tensor
        self.uses[key] = {}
        if not host:  # The block's last owner may still be at work on this stream, and its next may start at once.
            self.uses[key][0, float("inf"), True, self.current.name] = (self.current.last_op, "the last owner")
        weakref.finalize(tensor.untyped_storage(), self._free, key, None if host else self.current).atexit = False
        return tensor

    def hold(self, tensor):
        self.held[tensor.untyped_storage()._cdata].add(self.current.name)

    def _free(self, key, stream):
        held, uses = self.held.pop(key, ()), self.uses.pop(key)
        if stream is not None:  # The allocator waits for the streams that hold it, and so for what they waited for.
            done = functools.reduce(operator.or_, (self.streams[name].clock for name in held), collections.Counter())
            stream.freed.append({use: value for use, value in uses.items() if done[use[3]] < value[0]})

    def begin_op(self):
        """Any op may write its result to memory that was freed on its stream."""
        stream = self.current
        stream.last_op = stream.clock[stream.name]
        while stream.freed:
            self.touch(stream.freed.pop(), 0, float("inf"), True, "the next owner of freed memory")

    def touch(self, uses, start, stop, writes, what):
        stream, clock, known = self.current, self.current.clock, self.host_clock
        self.streams_used.add(stream.name)
        for (first, last, wrote, other), (when, earlier) in uses.items():
            if (writes or wrote) and first < stop and start < last and max(clock[other], known[other]) < when:
                self.races.append(f"{what} on {stream.name} races with {earlier} on {other}")
        uses[start, stop, writes, stream.name] = (clock[stream.name], what)

    @contextlib.contextmanager
    def watching(self, patch):
        patch.setattr(kernels, "_load", kernels.TorchKernels)  # whose accesses pass through the dispatcher
        allocate = Storage.allocate

        def tracked(storage, value, *args, **kwargs):
            buffer = allocate(storage, value, *args, **kwargs)
            self.track(buffer.tensor, host=value.tier is not Tier.DEVICE)
            return buffer

        patch.setattr(Storage, "allocate", tracked)
        with _Accesses(self):
            yield


COLLECTIVE_OUTPUTS = {"recv_", "allreduce_", "broadcast_", "_allgather_base_", "_reduce_scatter_base_"}
WAIT_FOR_THE_DEVICE = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero"}


@functools.cache
def _tensor_arguments(op):
    name = op.overloadpacket.__name__
    return [
        (position, argument.name, argument.is_write or (position == 0 and name in COLLECTIVE_OUTPUTS))
        for position, argument in enumerate(op._schema.arguments)
        if "Tensor" in str(argument.type) and not op.is_view and not name.endswith("_like")
    ]


class _Accesses(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter, FakeTensor) for kind in types):
            return NotImplemented
        kwargs, device, name = kwargs or {}, self.device, func.overloadpacket.__name__
        if name in WAIT_FOR_THE_DEVICE:
            device.host_waits.append(name)
        if FakeTensor not in types and (arguments := _tensor_arguments(func)):
            device.begin_op()
            for position, keyword, writes in arguments:
                value = args[position] if position < len(args) else kwargs.get(keyword)
                for tensor in value if isinstance(value, list | tuple) else (value,):
                    self.note(tensor, writes, name)
        return func(*args, **kwargs)

    def note(self, tensor, writes, name):
        if not isinstance(tensor, torch.Tensor) or not tensor.numel() or tensor.layout is not torch.strided:
            return
        if (key := tensor.untyped_storage()._cdata) in self.device.uses:
            reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            start = tensor.storage_offset() * tensor.itemsize
            self.device.touch(self.device.uses[key], start, start + reach * tensor.itemsize, writes, name)
