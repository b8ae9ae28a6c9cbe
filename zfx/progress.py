"""Tells the user of rank 0 that a long wait is zfx compiling."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

import torch.distributed as dist

FIRST_NOTICE, LATER_NOTICES = 2.0, 10.0  # seconds
log = logging.getLogger("zfx")


class _Spell:
    """Pieces of work with short gaps between them, which the user sees as one wait."""

    def __init__(self) -> None:
        self.seconds, self.due, self.ended = 0.0, FIRST_NOTICE, time.monotonic()

    def watch(self, task: str, started: float, done: threading.Event) -> None:
        while not done.wait(max(self.due - self.seconds - (time.monotonic() - started), 0.0)):
            log.warning("zfx has been compiling for %.0f s, and is %s.", self.due, task)
            self.due += LATER_NOTICES


_spell = _Spell()
seconds = 0.0
"""All that this process has spent so. Work within other work counts once."""


@contextlib.contextmanager
def working(task: str) -> Iterator[None]:
    """`task` completes "zfx is ..."."""
    global seconds
    before, started = seconds, time.monotonic()
    try:
        with _announcing(task):
            yield
    finally:
        seconds = before + time.monotonic() - started


@contextlib.contextmanager
def _announcing(task: str) -> Iterator[None]:
    global _spell
    if dist.is_initialized() and dist.get_rank():
        yield
        return
    started, done = time.monotonic(), threading.Event()
    spell = _spell = _spell if started - _spell.ended < FIRST_NOTICE / 2 and _spell.seconds else _Spell()
    watcher = threading.Thread(target=spell.watch, args=(task, started, done), name="zfx progress", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        spell.ended = time.monotonic()
        spell.seconds += spell.ended - started
