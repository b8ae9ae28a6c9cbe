"""Locks on folders, between jobs that may run on different hosts.

Network file systems may lack `flock`, or grant it on each host separately. So a lock is an empty file of its holder's
own: whoever has made one and then sees no other holds the folder. The holder keeps touching the file. Others take it
for a crashed job's if its process is gone, or if they watch it stand still. No two clocks are compared.
"""

import contextlib
import functools
import os
import re
import socket
import threading
import time
import uuid
from pathlib import Path

from zfx.checkpoint.errors import CheckpointError, disk_errors
from zfx.runtime.comm.rank_sync import digest

SECONDS_BETWEEN_TOUCHES = 0.25
SECONDS_UNTIL_STALE = 15.0
LOCK = re.compile(r"\.zfx-lock-(?P<purpose>\w+)-(?P<job>\w+)-(?P<host>\w+)-(?P<pid>\d{1,9})")


def new_job() -> str:
    return uuid.uuid4().hex[:16]


@functools.cache
def _host() -> str:
    """The same for processes that can look each other up by their ids."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    except OSError:
        kernel = None
    return f"{digest(socket.gethostname(), kernel):x}"


class Lock:
    """Held from when it is made. All ranks of a job make their own, since any of them may be the last to finish."""

    def __init__(self, folder: Path, purpose: str, job: str) -> None:
        self.folder, self.purpose, self.job = folder, purpose, job
        self.file = folder / f".zfx-lock-{purpose}-{job}-{_host()}-{os.getpid()}"
        self.file.touch()
        self._released = threading.Event()
        self._toucher = threading.Thread(target=self._keep_touching, name="zfx-lock", daemon=True)
        self._toucher.start()

    def _keep_touching(self) -> None:
        while not self._released.wait(SECONDS_BETWEEN_TOUCHES):
            with contextlib.suppress(OSError):
                os.utime(self.file)

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._toucher.join()
        with contextlib.suppress(OSError):
            self.file.unlink()

    def is_exclusive(self) -> bool:
        """Of two jobs that lock at the same moment, one looks again, by when the other has given way."""
        rivals = holders(self.folder, self.purpose, besides=self.job)
        if rivals and self.job < min(rivals):
            time.sleep(SECONDS_BETWEEN_TOUCHES)
            rivals = holders(self.folder, self.purpose, besides=self.job)
        return not rivals

    def check(self) -> None:
        if _touched_at(self.file) is None:
            raise CheckpointError(
                f"The lock on {self.folder} was removed, as another job does if this one stands still for "
                f"{SECONDS_UNTIL_STALE:.0f} s: let only one job save there."
            )


def holders(folder: Path, purpose: str, besides: str = "") -> set[str]:
    """The live jobs that have locked a folder for a purpose, or some of them. It removes the locks of dead ones."""
    found = _locks_in(folder)
    locks = {file: lock for file, lock in found.items() if lock["purpose"] == purpose and lock["job"] != besides}
    watched = {file: _touched_at(file) for file, lock in locks.items() if not _has_exited(lock)}
    deadline = time.monotonic() + SECONDS_UNTIL_STALE
    while watched and time.monotonic() < deadline:
        time.sleep(SECONDS_BETWEEN_TOUCHES / 5)
        now = {file: touched for file in watched if (touched := _touched_at(file)) is not None}
        if alive := {locks[file]["job"] for file in now if now[file] != watched[file]}:
            return alive
        watched = {file: watched[file] for file in now}
    for file in locks:
        with contextlib.suppress(OSError):
            file.unlink()
    # The rank that was watched may have finished, while its job's other ranks have come since.
    return holders(folder, purpose, besides) if locks and _locks_in(folder).keys() - found.keys() else set()


def _locks_in(folder: Path) -> dict[Path, re.Match[str]]:
    with disk_errors("list", folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return {folder / match[0]: match for match in map(LOCK.fullmatch, os.listdir(folder)) if match}
    return {}


def has_locks(folder: Path) -> bool:
    return bool(_locks_in(folder))


def _has_exited(lock: re.Match[str]) -> bool:
    if lock["host"] == _host():
        try:
            os.kill(int(lock["pid"]), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


def _touched_at(file: Path) -> int | None:
    """Opening asks the file server, where looking may ask only a cache."""
    try:
        with contextlib.suppress(PermissionError), open(file, "rb") as opened:
            return os.fstat(opened.fileno()).st_mtime_ns
        return file.stat().st_mtime_ns
    except OSError:
        return None
