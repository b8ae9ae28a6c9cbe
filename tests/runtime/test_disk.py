import errno
import gc
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.ranks import CONTEXT
from zfx.runtime.memory import disk
from zfx.runtime.memory.disk import ALIGNMENT, DiskError, DiskFolder


def blocks(count, fill=255):
    spare = torch.empty((count + 1) * ALIGNMENT, dtype=torch.uint8)
    return spare[-spare.data_ptr() % ALIGNMENT :][: count * ALIGNMENT].fill_(fill)


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture(params=["direct", "buffered"])
def file(request, tmp_path, monkeypatch):
    if request.param == "buffered":
        monkeypatch.setattr(disk, "_O_DIRECT", 0)
    file = DiskFolder(tmp_path).create("layer/0 weight", 64 * ALIGNMENT - 5)
    if request.param == "direct" and not file.direct:
        pytest.skip("the temporary folder has no direct I/O")
    return file


def test_a_new_file_is_reserved_and_reads_as_zeros(file):
    into = blocks(64)
    file.read(0, into)
    assert not into.any()
    assert file.path.stat().st_blocks * 512 >= file.nbytes == 64 * ALIGNMENT


def test_threads_write_and_read_their_own_ranges(file):
    def round_trip(index):
        into = blocks(2)
        file.write(2 * index * ALIGNMENT, blocks(2, index))
        file.read(2 * index * ALIGNMENT, into)
        return into.unique().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(round_trip, range(32))) == list(range(32))
    assert file.path.read_bytes() == b"".join(bytes([index]) * 2 * ALIGNMENT for index in range(32))


def test_the_mapping_and_the_calls_see_each_other(file):
    mapped, into = file.mapped(), blocks(2)
    for value in range(1, 5):
        mapped.fill_(value)
        file.write(ALIGNMENT, blocks(1, 100 + value))
        if value % 2:
            file.release()
        file.read(0, into)
        assert into[::ALIGNMENT].tolist() == [value, 100 + value]
        assert mapped[::ALIGNMENT].tolist() == [value, 100 + value] + [value] * 62


def test_release_gives_back_the_resident_pages(file):
    def resident_kib():
        return int(re.search(rf"{file.path.name}\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S)[1])

    mapped = file.mapped().fill_(7)
    assert resident_kib() == 256
    file.release()
    assert resident_kib() == 0
    assert mapped.unique().item() == 7


def test_partial_transfers_are_continued(file, monkeypatch):
    for name, real in (("preadv", os.preadv), ("pwritev", os.pwritev)):
        monkeypatch.setattr(os, name, lambda fd, parts, at, real=real: real(fd, [parts[0][:ALIGNMENT]], at))
    source, into = blocks(3).random_(generator=torch.Generator().manual_seed(0)), blocks(3)
    file.write(ALIGNMENT, source)
    file.read(ALIGNMENT, into)
    assert torch.equal(into, source)


@pytest.mark.parametrize(
    ("verb", "fault", "message"),
    [
        ("read", failing(errno.EIO), "Input/output error"),
        ("read", lambda *_: 0, "short read"),
        ("write", failing(errno.ENOSPC), "larger disk"),
    ],
)
def test_a_fault_names_the_file(file, monkeypatch, verb, fault, message):
    monkeypatch.setattr(os, f"p{verb}v", fault)
    with pytest.raises(DiskError, match=message) as raised:
        getattr(file, verb)(0, blocks(1))
    assert str(file.path) in str(raised.value)


def test_a_cut_file_is_never_read_or_padded(file):
    os.truncate(file.path, ALIGNMENT)
    for transfer in (file.read, file.write):
        with pytest.raises(DiskError, match=f"{file.path.name} is short"):
            transfer(63 * ALIGNMENT, blocks(1))


def test_bad_buffers_and_ranges_are_refused(file):
    for offset, buffer, message in [
        (1, blocks(1), "multiples"),
        (0, blocks(2)[1 : ALIGNMENT + 1], "multiples"),
        (0, blocks(2)[::2], "contiguous"),
        (63 * ALIGNMENT, blocks(2), "which has"),
    ]:
        with pytest.raises(DiskError, match=message):
            file.write(offset, buffer)


def test_too_little_disk_is_reported_with_the_amount(tmp_path, monkeypatch):
    folder = DiskFolder(tmp_path)
    folder.require(ALIGNMENT)
    with pytest.raises(DiskError, match=r"needs 1048576\.00 TiB"):
        folder.require(2**60)
    monkeypatch.setattr(os, "posix_fallocate", failing(errno.ENOSPC))
    with pytest.raises(DiskError, match=r"reserve 1\.00 MiB for .*momentum"):
        folder.create("momentum", 2**20)
    assert not list(folder.path.glob("*momentum*"))


def test_an_unusable_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DiskError, match=r"file/offload.*offload_dir"):
        DiskFolder(tmp_path / "file" / "offload")


def test_files_go_with_their_objects_and_mappings_outlive_them(tmp_path):
    folder = DiskFolder(tmp_path)
    first, second = folder.create("same", 1), folder.create("same", 1)
    mapped, path = first.mapped().fill_(3), first.path
    del first, folder
    assert not path.exists()
    assert second.path.exists()
    del second
    gc.collect()
    assert not list(tmp_path.iterdir())
    assert mapped.unique().item() == 3


def test_a_closed_folder_is_gone_and_says_so(tmp_path):
    folder = DiskFolder(tmp_path)
    file = folder.create("state", 1)
    folder.close()
    assert not list(tmp_path.iterdir())
    with pytest.raises(DiskError, match="closed"):
        file.write(0, blocks(1))


def job_that_forks_and_is_killed(root):
    folder = DiskFolder(root)
    file = folder.create("killed", 1)
    if os.fork() == 0:
        del file
        folder.close()
        os._exit(0)
    os.wait()
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_next_start_removes_a_killed_jobs_files_and_nothing_else(tmp_path):
    live = DiskFolder(tmp_path).create("live", 1)
    lookalike = tmp_path / f"zfx-job-{'0' * 32}"
    lookalike.mkdir()
    (lookalike / "0-mine.zfx-state").touch()
    (tmp_path / "notes.txt").touch()
    before = set(tmp_path.rglob("*"))
    job = CONTEXT.Process(target=job_that_forks_and_is_killed, args=(tmp_path,))
    job.start()
    job.join()
    assert len(list(tmp_path.rglob("*killed.zfx-state"))) == 1
    DiskFolder(tmp_path).close()
    assert set(tmp_path.rglob("*")) == before
    assert live.path in before
