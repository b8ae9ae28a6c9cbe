"""The files behind the NVMe tier: a private folder per process, and aligned reads and writes that skip the cache."""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import mmap
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from zfx.errors import ZfxError
from zfx.options import readable_size

ALIGNMENT = 4096

_JOB_NAME = re.compile(r"zfx-job-[0-9a-f]{32}")
_LOCK_NAME = "zfx.lock"
_SUFFIX = ".zfx-state"
_O_DIRECT = getattr(os, "O_DIRECT", 0)


class DiskError(ZfxError):
    """An offload folder or file can't be used."""


class TransferError(DiskError):
    """A read or a write failed, so the state that it was moving may be incomplete."""


class DiskFolder:
    """This process's own folder under `path`. A lock on it tells other jobs that its owner is alive."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        root = Path(path).expanduser().absolute()
        try:
            root.mkdir(parents=True, exist_ok=True)
            _remove_dead_jobs(root)
            self.path, lock = _claim_job_folder(root)
        except OSError as error:
            raise DiskError(
                f"can't keep offloaded state in {root}: {error.strerror}. "
                "Set offload_dir to a writable folder on a local disk."
            ) from error
        self._numbers = itertools.count()
        self._finalizer = weakref.finalize(self, _only_in_process, os.getpid(), _remove_job, self.path, lock)

    def require(self, nbytes: int) -> None:
        """Raise unless the disk has room for `nbytes` more."""
        free = shutil.disk_usage(self.path.parent).free
        if nbytes > free:
            raise DiskError(
                f"offloading needs {readable_size(nbytes)} in {self.path.parent}, which has {readable_size(free)} "
                "free. Free some space, or set offload_dir to a larger disk."
            )

    def create(self, name: str, nbytes: int) -> "DiskFile":
        """A new file of zeros, with its space reserved. `name` is only a label, and may repeat."""
        label = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:100]
        blocks = max(1, -(-nbytes // ALIGNMENT))
        return DiskFile(self, self.path / f"{next(self._numbers)}-{label}{_SUFFIX}", blocks * ALIGNMENT)

    def close(self) -> None:
        """Remove the folder and its files. Tensors from `DiskFile.mapped` stay valid."""
        self._finalizer()


class DiskFile:
    """A file of fixed size, removed when this object is dropped. Made by `DiskFolder.create`.

    Each call opens its own descriptor, so threads share no state, and a model of many files exhausts no limit.
    """

    def __init__(self, folder: DiskFolder, path: Path, nbytes: int) -> None:
        self.path, self.nbytes = path, nbytes
        self._folder = folder  # The folder must outlive its files.
        self._mapping: mmap.mmap | None = None
        remove = weakref.finalize(self, _only_in_process, os.getpid(), _remove_file, path)
        try:
            with self._opened(f"reserve {readable_size(nbytes)} for", os.O_RDWR | os.O_CREAT | os.O_EXCL) as descriptor:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(descriptor, 0, nbytes)
                else:
                    os.ftruncate(descriptor, nbytes)
        except DiskError:
            remove()
            raise
        self.direct = _has_direct_io(path)

    def read(self, offset: int, into: torch.Tensor) -> None:
        """Fill `into` from `offset`. Its address and length, and the offset, are multiples of `ALIGNMENT`."""
        self._transfer("read", os.preadv, offset, into)

    def write(self, offset: int, source: torch.Tensor) -> None:
        """Store `source` at `offset`, aligned as for `read`."""
        self._transfer("write", os.pwritev, offset, source)

    def mapped(self) -> torch.Tensor:
        """The whole file as a writable uint8 tensor, which sees each finished `write` and is seen by `read`."""
        if self._mapping is None:
            with self._opened("map", os.O_RDWR) as descriptor:
                self._check_size(descriptor)
                self._mapping = mmap.mmap(descriptor, self.nbytes)
        return torch.frombuffer(self._mapping, dtype=torch.uint8)

    def release(self) -> None:
        """Flush what was changed through `mapped`, and give its pages back. The tensors stay valid."""
        if self._mapping is not None:
            with self._opened("flush", os.O_RDWR, TransferError) as descriptor:
                self._mapping.madvise(mmap.MADV_DONTNEED)
                os.fsync(descriptor)
                _drop_cache(descriptor, 0, self.nbytes)

    def _transfer(
        self, verb: str, move: Callable[[int, list[memoryview], int], int], offset: int, tensor: torch.Tensor
    ) -> None:
        buffer = self._bytes_of(verb, offset, tensor)
        with self._opened(verb, os.O_RDWR | (_O_DIRECT if self.direct else 0), TransferError) as descriptor:
            # Writing past the end of a cut file would hide the loss behind zeros.
            self._check_size(descriptor)
            if not self.direct and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # Read-ahead would refill the cache.
            done = 0
            while done < len(buffer):
                moved = move(descriptor, [buffer[done:]], offset + done)
                if moved == 0:
                    raise TransferError(
                        f"short {verb} of {self.path}: {done} of {len(buffer)} bytes at offset {offset}. "
                        "Check the disk, and resume from a checkpoint."
                    )
                done += moved
            if not self.direct and done:
                if verb == "write":
                    os.fsync(descriptor)  # Dirty pages can't be dropped, and a delayed error would be lost.
                _drop_cache(descriptor, offset, done)

    def _bytes_of(self, verb: str, offset: int, tensor: torch.Tensor) -> memoryview:
        if tensor.dtype != torch.uint8 or not tensor.is_cpu or tensor.dim() != 1 or not tensor.is_contiguous():
            raise DiskError(f"can't {verb} {self.path}: the buffer must be a flat, contiguous uint8 tensor on the CPU")
        address, length = tensor.data_ptr(), tensor.numel()
        if address % ALIGNMENT or length % ALIGNMENT or offset % ALIGNMENT:
            raise DiskError(f"can't {verb} {self.path}: address, length and offset must be multiples of {ALIGNMENT}")
        if not 0 <= offset <= self.nbytes - length:
            raise DiskError(f"can't {verb} {length} bytes at offset {offset} of {self.path}, which has {self.nbytes}")
        if length and not tensor.untyped_storage().nbytes():
            raise DiskError(f"can't {verb} {self.path}: the buffer's storage was freed")
        # Not tensor.numpy(), which forbids resizing the storage for good.
        return memoryview((ctypes.c_ubyte * length).from_address(address)).cast("B")

    def _check_size(self, descriptor: int) -> None:
        size = os.fstat(descriptor).st_size
        if size < self.nbytes:
            raise TransferError(
                f"{self.path} is short: it has {size} of its {self.nbytes} bytes. "
                "Something else changed it; resume from a checkpoint."
            )

    @contextlib.contextmanager
    def _opened(self, action: str, flags: int, failure: type[DiskError] = DiskError) -> Iterator[int]:
        try:
            descriptor = os.open(self.path, flags, 0o600)
            try:
                yield descriptor
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                remedy = "Free some space, or set offload_dir to a larger disk."
            elif error.errno == errno.ENOENT:
                remedy = "Its folder was closed, or something else removed it."
            else:
                remedy = "Check the disk, and resume from a checkpoint."
            raise failure(f"can't {action} {self.path}: {error.strerror}. {remedy}") from error


def _has_direct_io(path: Path) -> bool:
    """Some file systems take the flag and refuse the transfer, so try a real read."""
    if not _O_DIRECT:
        return False
    try:
        descriptor = os.open(path, os.O_RDWR | _O_DIRECT)
        try:
            with mmap.mmap(-1, ALIGNMENT) as page:
                return os.preadv(descriptor, [page], 0) == ALIGNMENT
        finally:
            os.close(descriptor)
    except OSError:
        return False


def _drop_cache(descriptor: int, offset: int, length: int) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def _claim_job_folder(root: Path) -> tuple[Path, int]:
    """The lock gets its name only once it is held, so a job that is starting never looks dead."""
    job = root / f"zfx-job-{uuid.uuid4().hex}"
    job.mkdir(mode=0o700)
    unnamed = job / f"lock{_SUFFIX}"
    with contextlib.ExitStack() as undo:
        undo.callback(job.rmdir)
        lock = os.open(unnamed, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        undo.callback(unnamed.unlink)
        undo.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        unnamed.rename(job / _LOCK_NAME)
        undo.pop_all()
    return job, lock


def _remove_dead_jobs(root: Path) -> None:
    for job in root.iterdir():
        # A folder that can't be opened or locked is another user's, or a live job's.
        with contextlib.suppress(OSError):
            if not _JOB_NAME.fullmatch(job.name) or job.is_symlink():
                continue
            lock = os.open(job / _LOCK_NAME, os.O_RDWR | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(lock)
            else:
                _remove_job(job, lock)


def _remove_job(job: Path, lock: int) -> None:
    """The lock goes last, so that the next start finishes a removal that was cut off."""
    with contextlib.suppress(OSError):
        try:
            for file in job.glob(f"*{_SUFFIX}"):
                _remove_file(file)
            _remove_file(job / _LOCK_NAME)
        finally:
            os.close(lock)
        job.rmdir()


def _remove_file(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _only_in_process(owner: int, remove: Callable[..., None], *arguments: object) -> None:
    """A forked child, such as a data loader's worker, inherits the finalizers but doesn't own the files."""
    if os.getpid() == owner:
        remove(*arguments)
