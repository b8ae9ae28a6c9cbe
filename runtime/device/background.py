"""Updates that are still running after `optimizer.step()` has returned.

A forward waits for them bucket by bucket. Whatever else touches model state calls `finish_updates` first. There is one
list for the process, since a tensor doesn't always know its model.
"""

import atexit
import contextlib
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol


class Owner(Protocol):
    fault: BaseException | None

    def stop(self, error: BaseException) -> None: ...

    def note_finished(self) -> None: ...


class _Update(NamedTuple):
    owner: "weakref.ref[Owner]"
    device: Any
    events: Sequence[Any]
    training_stream: Any


RUNNING: dict[int, _Update] = {}


def leave_running(owner: Owner, device: Any, events: Sequence[Any]) -> None:
    update = _Update(weakref.ref(owner), device, events, device.present_compute())
    RUNNING[id(update)] = update


def finish_updates() -> None:
    """Makes compute follow them. If one has failed, its model is stopped and the error raised."""
    for key, (reference, device, events, training_stream) in list(RUNNING.items()):
        owner = reference()
        try:
            for event in events:
                device.compute.wait(event)
                training_stream.wait(event)  # The caller may be on a side stream, and nobody will wait again.
        except BaseException as error:
            if error is not device.failure.error:  # An interrupt, after which it is still running.
                raise
            if owner is not None:
                owner.stop(error)
                raise
            device.recover()  # Its files may have been removed along with the model.
        if RUNNING.pop(key, None) and owner is not None:
            owner.note_finished()


def abandon_updates(device: Any, error: BaseException) -> None:
    """A device's threads have dropped their work, whichever model's it was."""
    for key, update in list(RUNNING.items()):
        if update.device is device:
            RUNNING.pop(key, None)
            if (owner := update.owner()) is not None:
                owner.fault = owner.fault or error


@atexit.register
def _finish_before_exit() -> None:
    with contextlib.suppress(Exception):  # Nothing will read the state.
        finish_updates()


os.register_at_fork(before=finish_updates)  # A child has none of the threads.
