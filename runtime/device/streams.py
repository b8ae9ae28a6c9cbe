"""The thin layer in which devices differ: streams, events and memory.

A stream runs what it is given in order. On CUDA that is a CUDA stream. On the CPU compute runs on the caller's thread
and each other stream has a thread, as the streams for host work and for the disk have on every device.
"""

import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from zfx import torch_private
from zfx.ir.values import StreamName
from zfx.runtime import interrupts
from zfx.runtime.device.background import abandon_updates, finish_updates
from zfx.runtime.device.huge_pages import empty_on_host

Work = Callable[[], object]
ON_THREADS = (StreamName.HOST, StreamName.READ, StreamName.UPDATE_READ, StreamName.WRITE)


class Event(Protocol):
    def synchronize(self) -> None:
        """Blocks the calling thread until the event has happened."""


class Stream(Protocol):
    def submit(self, work: Work) -> None: ...

    def record(self) -> Event | None:
        """An event that follows all submitted work. None stands for one that has happened."""

    def wait(self, event: Event | None) -> None:
        """Makes work that is submitted from now on follow the event."""


class Failure:
    """The first error on any thread. Threads skip their work until the caller's thread has seen it."""

    def __init__(self) -> None:
        self.error: BaseException | None = None

    def check(self) -> None:
        if self.error is not None:
            raise self.error


class HostEvent:
    def __init__(self) -> None:
        self._pending = threading.Lock()
        self._pending.acquire()

    def set(self) -> None:
        self._pending.release()

    def synchronize(self) -> None:
        interrupts.wait_for(self._pending)

    def query(self) -> bool:
        return not self._pending.locked()


class CallerStream:
    def __init__(self, failure: Failure) -> None:
        self._failure = failure

    def submit(self, work: Work) -> None:
        work()

    def record(self) -> None:
        return None

    def wait(self, event: Event | None) -> None:
        if event is not None:
            event.synchronize()
            self._failure.check()


class ThreadStream:
    def __init__(self, name: str, failure: Failure, device: torch.device) -> None:
        self._queue: queue.SimpleQueue[Work | HostEvent | None] = queue.SimpleQueue()
        if device.type == "cuda":  # A new thread starts on GPU 0, where its first CUDA call would make a context.
            self._queue.put(functools.partial(torch.cuda.set_device, device))
        self._thread = threading.Thread(target=_serve, args=(self._queue, failure), name=f"zfx-{name}", daemon=True)
        self._started = False
        # Also runs at exit, where a thread that is still inside a collective would abort the process.
        weakref.finalize(self, _stop, self._queue, self._thread)

    def submit(self, work: Work) -> None:
        if not self._started:
            self._started = True
            self._thread.start()
        self._queue.put(work)

    def record(self) -> HostEvent | None:
        if not self._started:
            return None
        event = HostEvent()
        self._queue.put(event)
        return event

    def wait(self, event: Event | None) -> None:
        if event is not None:
            self.submit(event.synchronize)


def _serve(items: "queue.SimpleQueue[Work | HostEvent | None]", failure: Failure) -> None:
    torch.set_grad_enabled(False)
    while (item := items.get()) is not None:
        if isinstance(item, HostEvent):
            item.set()
        elif failure.error is None:
            try:
                item()
            except BaseException as error:
                failure.error = failure.error or error
        del item


def _stop(items: "queue.SimpleQueue[Work | HostEvent | None]", thread: threading.Thread) -> None:
    items.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(timeout=10)


class CudaStream:
    """Without a stream of its own, it is whichever stream the caller made current."""

    def __init__(self, device: torch.device, own: "torch.cuda.Stream | None", failure: Failure) -> None:
        self._device, self._own, self._failure = device, own, failure

    def _stream(self) -> "torch.cuda.Stream":
        return torch_private.current_stream(self._device.index) if self._own is None else self._own

    def submit(self, work: Work) -> None:
        if self._own is None:
            work()
        else:
            torch_private.run_on_stream(self._own, work)

    def record(self) -> Event:
        return self._stream().record_event(_new_event())

    def wait(self, event: Event | None) -> None:
        if isinstance(event, torch.cuda.Event):
            self._stream().wait_event(event)
        elif isinstance(event, LateEvent):
            self.wait(event.recorded)
            self.wait(event.on_device)
        elif event is not None:
            event.synchronize()
            self._failure.check()


def _new_event() -> "torch.cuda.Event":
    """A thread that waits for it sleeps, and leaves its core to the update on the host."""
    return torch.cuda.Event(blocking=True)


class LateEvent(NamedTuple):
    """A CUDA event that a thread has yet to record."""

    recorded: HostEvent | None
    on_device: "torch.cuda.Event"

    def synchronize(self) -> None:
        if self.recorded is not None:
            self.recorded.synchronize()
        self.on_device.synchronize()


class CopyStream:
    """A CUDA stream whose copies may have to wait for the host's or the disk's thread.

    Only a thread can wait for a thread. If the caller did, the GPU would run out of matmuls meanwhile. So from such a
    wait until it has caught up, a thread of this stream's own issues the work.
    """

    def __init__(self, own: "torch.cuda.Stream", name: str, failure: Failure) -> None:
        self._own, self._direct = own, CudaStream(own.device, own, failure)
        self._issuer = ThreadStream(name, failure, own.device)
        self._backlog: HostEvent | None = None

    def _is_behind(self) -> bool:
        return self._backlog is not None and not self._backlog.query()

    def _issue(self, call: Callable[[Any], object], argument: Any, may_block: bool = False) -> None:
        if may_block or self._is_behind():
            self._issuer.submit(functools.partial(call, argument))
            self._backlog = self._issuer.record()
        else:
            call(argument)

    def submit(self, work: Work) -> None:
        self._issue(self._direct.submit, work)

    def record(self) -> Event:
        event = _new_event()
        self._issue(self._own.record_event, event)
        return LateEvent(self._backlog, event) if self._is_behind() else event

    def wait(self, event: Event | None) -> None:
        if event is not None:
            self._issue(self._direct.wait, event, may_block=not isinstance(event, torch.cuda.Event))


class Device:
    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.failure = Failure()
        self.streams = {name: self._new_stream(name) for name in StreamName}
        self.compute = self.streams[StreamName.COMPUTE]
        self._callers: dict[torch.cuda.Stream, Stream] = {}

    def _new_stream(self, name: StreamName) -> Stream:
        device = self.torch_device
        if device.type == "cuda" and name in (StreamName.TO_DEVICE, StreamName.TO_HOST):
            return CopyStream(torch.cuda.Stream(device, priority=-1), name, self.failure)
        if device.type == "cuda" and name not in ON_THREADS:
            # Communication kernels are short, and hold up other ranks while they queue.
            priority = 0 if name is StreamName.DEVICE_UPDATE else -1
            own = None if name is StreamName.COMPUTE else torch.cuda.Stream(device, priority=priority)
            return CudaStream(device, own, self.failure)
        return CallerStream(self.failure) if name is StreamName.COMPUTE else ThreadStream(name, self.failure, device)

    def present_compute(self) -> Stream:
        """Stays the stream that compute is now, whichever the caller makes current later."""
        device = self.torch_device
        if device.type != "cuda":
            return self.compute
        if (current := torch_private.current_stream(device.index)) not in self._callers:
            self._callers[current] = CudaStream(device, current, self.failure)
        return self._callers[current]

    def empty(self, numel: int, dtype: torch.dtype, *, host: bool = False, pinned: bool = False) -> torch.Tensor:
        """Memory that may outlive an inference_mode block."""
        with torch.inference_mode(False):
            if self.torch_device.type == "cuda" and not host:
                return torch.empty(numel, dtype=dtype, device=self.torch_device)
            if self.torch_device.type == "cuda" and pinned:
                return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=True)
            return empty_on_host(numel, dtype)

    def hold(self, tensor: torch.Tensor) -> None:
        """Called from a stream's work: if the tensor is freed, its memory isn't reused before that work ends."""
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))

    def join(self) -> None:
        """Makes compute follow all work on the other streams."""
        finish_updates()
        for stream in self.streams.values():
            if stream is not self.compute:
                self.compute.wait(stream.record())

    def finish(self) -> None:
        """Blocks until all streams are idle. No steady step needs this."""
        self.join()
        if (event := self.compute.record()) is not None:
            event.synchronize()

    def recover(self) -> None:
        """After an error, lets the threads drop what is queued and makes the streams usable again."""
        for stream in self.streams.values():
            with contextlib.suppress(Exception):
                self.compute.wait(stream.record())
        if self.failure.error is not None:
            abandon_updates(self, self.failure.error)
        self.failure.error = None
