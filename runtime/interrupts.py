"""Keeps signal handlers out of forward, backward, update and save.

Python runs a handler between any two bytecodes. One that raises or saves there would leave collectives half issued or
an update half made. So during a `Hold` the handlers are set aside, and a signal's handler runs when the last hold ends.
It is *forced* to run sooner by a second Ctrl-C, or when the rank is stuck.
"""

import contextlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
SECONDS_UNTIL_STUCK = 10.0
SECONDS_OF_ECHO = 1.0  # A terminal and a launcher may both pass on one Ctrl-C.
POLL_SECONDS = 0.05

Handler = Callable[[int, FrameType | None], Any]


class _Pending(NamedTuple):
    handler: Handler
    since: float


_holds: list["Hold"] = []
_pending: dict[int, _Pending] = {}
_replaced: set[int] = set()


def _on_main_thread() -> bool:
    """No other thread runs handlers. While backward runs on a GPU's thread, this one is blocked and runs none."""
    return threading.get_ident() == threading.main_thread().ident


def _stack(frame: FrameType | None) -> list[FrameType]:
    return [caller for caller, _ in traceback.walk_stack(frame)] if frame else []


def _drop_lapsed(frame: FrameType | None) -> None:
    stack = _stack(frame)
    _holds[:] = [hold for hold in _holds if hold.during is None or hold.during in stack]


class Hold:
    """Begins when it is made. With `during`, it lapses if that frame ends without a `release`."""

    def __init__(self, during: FrameType | None = None) -> None:
        self.during = during
        self.patient = False
        """Whether a long wait is to be expected, so that it forces no handler."""
        if _on_main_thread():
            if any(hold.during is not None for hold in _holds):
                _drop_lapsed(sys._getframe())
            _set_handlers_aside()
            _holds.append(self)

    def __enter__(self) -> "Hold":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self, may_raise: bool = True) -> None:
        """Where a handler's exception would be lost, as in a finalizer, it runs a moment later."""
        if self in _holds:
            _holds.remove(self)
            if may_raise and _on_main_thread():
                _resume()
            elif _pending and not _holds:
                threading.Timer(POLL_SECONDS, _signal_again).start()


class _Deferring:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        _drop_lapsed(frame)
        since = _pending.setdefault(number, _Pending(self.handler, now)).since
        if not _holds:
            _resume()
        elif number == signal.SIGINT and now - since > SECONDS_OF_ECHO:
            _force()


def _set_handlers_aside() -> None:
    for number in SIGNALS:
        if callable(handler := signal.getsignal(number)):
            _replaced.add(number)
            if not isinstance(handler, _Deferring):
                signal.signal(number, _Deferring(handler))


def _signal_again() -> None:
    for number in list(_pending):
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def _resume() -> None:
    if not _holds:
        for number in list(_replaced):
            _replaced.discard(number)
            if isinstance(handler := signal.getsignal(number), _Deferring):
                signal.signal(number, handler.handler)
        _run_handlers()


def _run_handlers() -> None:
    """If one raises, the others still run."""
    for number in list(_pending):
        if (pending := _pending.pop(number, None)) is not None:
            try:
                pending.handler(number, sys._getframe())
            finally:
                _run_handlers()


def _force() -> None:
    """Its frame in a stack or a traceback says that a handler cut into a hold."""
    _run_handlers()


def is_pending() -> bool:
    return bool(_pending) and _on_main_thread()


def deliver() -> None:
    """Runs the handlers now. Call it where the state is whole, and no rank counts on this one's next collective."""
    holds, _holds[:] = list(_holds), []
    try:
        _run_handlers()
    finally:
        _holds[:] = holds
        _set_handlers_aside()


def expect(seconds: float) -> bool:
    """Waits for a signal, and gives whether one came."""
    deadline = time.monotonic() + seconds
    while not is_pending() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 10)
    return is_pending()


def wait_for(lock: threading.Lock) -> None:
    """Returns once the lock is free. A signal is held up by no more than `SECONDS_UNTIL_STUCK` of this."""
    began = time.monotonic()
    while not lock.acquire(timeout=POLL_SECONDS):
        if is_pending() and not any(hold.patient for hold in _holds):
            since = max(began, min(pending.since for pending in list(_pending.values())))
            if time.monotonic() - since > SECONDS_UNTIL_STUCK:
                _force()
    lock.release()


def is_forced() -> bool:
    """Whether the caller runs in a handler that cut into a hold."""
    return any(frame.f_code is _force.__code__ for frame in _stack(sys._getframe()))


def was_forced(error: BaseException) -> bool:
    """Whether the error came from such a handler."""
    return any(frame.f_code is _force.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def is_handling() -> bool:
    """Whether the caller runs in a signal handler, or deals with an exception that came from one."""
    codes = {_run_handlers.__code__}
    for handler in map(signal.getsignal, SIGNALS):
        with contextlib.suppress(AttributeError):
            codes.add((handler.handler if isinstance(handler, _Deferring) else handler).__code__)  # type: ignore[union-attr]
    error = sys.exception()
    raised_in = traceback.walk_tb(error.__traceback__ if error else None)
    frames = [*_stack(sys._getframe()), *(frame for frame, _ in raised_in)]
    return isinstance(error, KeyboardInterrupt | SystemExit) or any(frame.f_code in codes for frame in frames)
