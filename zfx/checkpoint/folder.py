"""A checkpoint's folder. Each save writes new shards beside the old ones, and one rename of the manifest switches."""

import contextlib
import json
import logging
import os
import re
import shutil
import time
import zlib
from pathlib import Path
from typing import Any

import safetensors

from zfx.checkpoint.errors import CheckpointError, as_path, damaged, disk_errors
from zfx.checkpoint.locks import Lock, has_locks, holders, new_job
from zfx.runtime.comm.rank_sync import digest

logger = logging.getLogger("zfx")

FORMAT = 2
MANIFEST = "zfx-checkpoint.json"
SHARDS = re.compile(r"zfx-shards-[0-9a-f]{16}")
LAST_NUMBER = re.compile(r"(.*?)(\d+)(\D*)")
PLACE = "saved_at_ns"
ATTEMPTS = 10  # at what another job's save may get in the way of


def shards_of(path: Path, job: str) -> Path:
    return path / f"zfx-shards-{job}"


def rank_file(shards: Path, rank: int) -> Path:
    return shards / f"rank-{rank:05d}.safetensors"


def is_checkpoint(path: Path) -> bool:
    return os.path.isfile(path / MANIFEST)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Network and object file systems may not offer it.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes, draft: Path) -> None:
    with disk_errors("write", path):
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
        sync_folder(path.parent)


def _sealed(manifest: dict[str, Any]) -> bytes:
    """One spelling only, so that a change to any byte shows."""
    body = {key: value for key, value in manifest.items() if key != "crc32"}
    return json.dumps(body | {"crc32": zlib.crc32(json.dumps(body).encode())}).encode()


def write_manifest(shards: Path, contents: dict[str, Any]) -> None:
    with disk_errors("write", shards):
        for folder in (shards, shards.parent, shards.parent.parent):
            with contextlib.suppress(PermissionError):
                sync_folder(folder)
    # The oldest format that can say it, so that earlier releases read what they can.
    is_split = any("split" in entry for entry in contents["tensors"].values())
    has_newer_keys = not contents.keys().isdisjoint(("left_out", "quantized"))
    version = 2 if is_split or has_newer_keys or isinstance(contents["optimizer"], list) else 1
    manifest = {"format": version, "shards": shards.name, **contents}
    write_atomically(shards.parent / MANIFEST, _sealed(manifest), shards / "manifest.draft")


def read_manifest(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    with disk_errors("read", file):
        data = file.read_bytes()
    try:
        manifest = json.loads(data)
        is_newer = manifest["format"] > FORMAT
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(file, "was cut short or altered: it can't be parsed") from error
    if is_newer:
        raise CheckpointError(
            f"{file} has format {manifest['format']}, and this zfx reads up to {FORMAT}: upgrade zfx."
        )
    if data != _sealed(manifest) or not SHARDS.fullmatch(manifest["shards"]):
        raise damaged(file, "was altered: its checksum is wrong")
    return manifest


def shard_folders(path: Path) -> list[Path]:
    return [child for child in _children(path) if SHARDS.fullmatch(child.name)]


def _children(path: Path) -> list[Path]:
    with disk_errors("list", path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(path.iterdir())
    return []


def remove_if_unused(shards: Path) -> None:
    """The caller has locked the checkpoint, or these shards are its own."""
    try:
        is_current = is_checkpoint(shards.parent) and read_manifest(shards.parent)["shards"] == shards.name
        if not is_current and not holders(shards, "read"):
            shutil.rmtree(shards, ignore_errors=True)
    except CheckpointError:
        pass  # They may be what a repaired manifest needs.


def remove_unused_shards(path: Path) -> None:
    """Those of the checkpoint that was replaced, and of saves that failed."""
    for shards in shard_folders(path):
        remove_if_unused(shards)


# The order of checkpoints.


def _place(path: Path) -> int | None:
    """None if there is no checkpoint. A damaged one keeps its place, so that nobody resumes from an older one."""
    if not is_checkpoint(path):
        return None
    with contextlib.suppress(CheckpointError):
        return read_manifest(path)[PLACE]
    copies = []
    for shards in shard_folders(path):
        unreadable = contextlib.suppress(OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError)
        with unreadable, safetensors.safe_open(rank_file(shards, 0), "numpy") as file:
            copies.append(int(file.metadata()[PLACE]))
    with disk_errors("read", path), contextlib.suppress(FileNotFoundError):
        written = (path / MANIFEST).stat().st_mtime_ns  # All that tells the place of one without a copy.
        return max(copies, default=written)
    return None


def _in_order(paths: list[Path]) -> list[tuple[int, Path]]:
    return sorted((place, path) for path in paths if (place := _place(path)) is not None)


def next_place(path: Path) -> int:
    """After every checkpoint beside `path`, whatever the clocks said then or say now."""
    try:
        earlier = _in_order(_children(path.parent))
    except CheckpointError:  # Nobody can ask for the latest in a folder that can't be listed.
        earlier = []
    return max([time.time_ns(), *(place + 1 for place, _ in earlier)])


def latest(folder: str | os.PathLike[str]) -> Path | None:
    """`folder` if it is a checkpoint, or else the complete one in it that was saved last, or else None."""
    root = as_path(folder)
    if is_checkpoint(root):
        return root
    for _ in range(ATTEMPTS):  # A look may come too early for a new checkpoint, and too late for the one it replaces.
        if found := _in_order(_children(root)):
            return found[-1][1]
    return None


# Other jobs.


def lock_for_saving(path: Path, job: str, thins_out: bool, *, first: bool) -> tuple[Lock, contextlib.ExitStack]:
    """The lock on `path`, and what releases all locks. The `first` rank makes sure that no other job has them."""
    with contextlib.ExitStack() as stack:

        def take(folder: Path, purpose: str) -> Lock:
            lock = stack.enter_context(_lock_new_folder(folder, purpose, job))
            if first and not lock.is_exclusive():
                raise CheckpointError(f"Another job is saving to {folder}: stop it, or give each job its own folder.")
            return lock

        if thins_out:
            with contextlib.suppress(PermissionError):  # Then nothing there can be removed either.
                take(path.parent, f"keep{digest(series_of(path)):x}")
        return take(path, "save"), stack.pop_all()


def _lock_new_folder(folder: Path, purpose: str, job: str) -> Lock:
    for _ in range(ATTEMPTS):
        with contextlib.suppress(FileNotFoundError):  # Another job has thinned it out in between.
            folder.mkdir(parents=True, exist_ok=True)
            return Lock(folder, purpose, job)
    return Lock(folder, purpose, job)


def lock_for_reading(path: Path, stack: contextlib.ExitStack) -> dict[str, Any] | None:
    """The manifest, whose shards no job removes until the stack closes. None if one has just done so."""
    try:
        manifest = read_manifest(path)
        with contextlib.suppress(OSError):  # The folder may be read-only.
            stack.enter_context(Lock(path / manifest["shards"], "read", new_job()))
        return manifest if read_manifest(path)["shards"] == manifest["shards"] else None
    except CheckpointError:
        if is_checkpoint(path):
            raise
        return None


def series_of(path: Path) -> tuple[str, str] | None:
    """What stands around the last number in the name."""
    match = LAST_NUMBER.fullmatch(path.name)
    return (match[1], match[3]) if match else None


def keep_last(path: Path, count: int) -> None:
    """Thins out the series that `path` belongs to. Files that zfx didn't write stay."""
    try:
        others = [p for p in _children(path.parent) if series_of(p) == series_of(path) and p.name != path.name]
        others = [other for other in others if not other.is_symlink() and (shard_folders(other) or has_locks(other))]
        own = read_manifest(path)[PLACE]
        older = [entry for entry in _in_order(others) if entry < (own, path)]
        oldest_kept = [*older, (own, path)][-count:][0]
        for other in others:
            if (place := _place(other)) is None or (place, other) < oldest_kept:
                _remove(other, place)
    except (OSError, CheckpointError) as error:
        logger.warning("%s is saved, but older checkpoints could not be removed: %s", path, error)


def _remove(path: Path, place: int | None) -> None:
    """What another job is writing, reading or has just saved stays for a later time."""
    with Lock(path, "save", new_job()) as lock:
        is_read = any(holders(shards, "read") for shards in shard_folders(path))
        if not is_read and lock.is_exclusive() and _place(path) == place:
            (path / MANIFEST).unlink(missing_ok=True)  # First, so that half a checkpoint never looks complete.
            remove_unused_shards(path)
    with contextlib.suppress(OSError):
        path.rmdir()
