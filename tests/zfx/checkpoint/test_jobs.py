"""Several jobs in one folder, and clocks that lie."""

import contextlib
import json
import os
import shutil
import threading
import zlib
from pathlib import Path

import pytest

import zfx
from tests.zfx.checkpoint.test_faults import hold_writing, load_mark, save_marked, tiny
from zfx.checkpoint import CheckpointError, folder, locks, shards
from zfx.cli import main

RELEASED = Path(__file__).parent / "formats/1"
HOUR = 3600 * 10**9


def names(path):
    return sorted(os.listdir(path))


def begin_save(path, mark, keep):
    """Rank 1 goes on writing after rank 0 is done, until `end_save`."""
    begin_save.may_write, begin_save.patches = threading.Event(), contextlib.ExitStack()
    if os.environ["RANK"] == "1":
        begin_save.patches.enter_context(hold_writing(begin_save.may_write.wait))
    save_marked(path, tiny(), mark, keep=keep, background=True)


def end_save():
    begin_save.may_write.set()
    with begin_save.patches:
        zfx.checkpoint.wait()


@pytest.mark.parametrize("keep", [None, 1])
def test_a_second_job_can_not_harm_a_save_under_way(ranks, tmp_path, keep):
    subject = tiny()
    save_marked(tmp_path / "step-1", subject, 1)
    ranks(2).run(begin_save, tmp_path / "step-2", 2, keep)
    try:
        with pytest.raises(CheckpointError, match=r"Another job is saving to .*step-2"):
            save_marked(tmp_path / "step-2", subject, 0)
        with pytest.raises(CheckpointError, match="Another job") if keep else contextlib.nullcontext():
            save_marked(tmp_path / "step-3", subject, 3, keep=1)
        save_marked(tmp_path / "other-1", subject, 4, keep=1)
    finally:
        ranks(2).run(end_save)
    assert load_mark(tmp_path / "step-2") == 2
    assert names(tmp_path) == ["other-1", "step-2"] + ([] if keep else ["step-3"])
    assert not list(tmp_path.rglob(".zfx-lock-*"))


def test_a_lock_from_another_host_counts_while_it_is_touched(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(locks, "_host", lambda: "elsewhere")
        lock = locks.Lock(tmp_path, "save", locks.new_job())
    with lock, pytest.raises(CheckpointError, match="Another job"):
        save_marked(tmp_path, tiny(), 1)
    lock.file.touch()  # As a crash leaves it.
    monkeypatch.setattr(locks, "SECONDS_UNTIL_STALE", 0.3)
    save_marked(tmp_path, tiny(), 2)
    assert load_mark(tmp_path) == 2
    assert not lock.file.exists()


def test_a_job_that_lost_its_lock_completes_nothing(tmp_path):
    save_marked(tmp_path, tiny(), 1)
    with (
        hold_writing(lambda: next(tmp_path.glob(".zfx-lock-*")).unlink()),
        pytest.raises(CheckpointError, match="lock"),
    ):
        save_marked(tmp_path, tiny(), 2)
    assert load_mark(tmp_path) == 1


def save_next(path, mark):
    save_marked(path, tiny(), mark, keep=1)


@pytest.mark.parametrize("name", ["step-1", "step-2"], ids=["replaced", "thinned out"])
@pytest.mark.parametrize("exports", [False, True])
def test_a_checkpoint_stays_while_it_is_read(ranks, tmp_path, monkeypatch, name, exports):
    run, verify_file = tmp_path / "run", shards.verify_file
    save_next(run / "step-1", 1)

    def verify_after_a_save(*arguments):
        ranks(2).run(save_next, run / name, 2)
        verify_file(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(shards, "verify_file", verify_after_a_save)
        assert main(["export", str(run), str(tmp_path / "out")]) == 0 if exports else load_mark(run) == 1
    assert load_mark(run) == 2
    save_next(run / "step-3", 3)
    assert names(run) == ["step-3"]


def released_at(path, nanoseconds):
    manifest = json.loads((shutil.copytree(RELEASED, path) / folder.MANIFEST).read_text())
    del manifest["crc32"]
    manifest["saved_at_ns"] = nanoseconds
    (path / folder.MANIFEST).write_text(json.dumps(manifest | {"crc32": zlib.crc32(json.dumps(manifest).encode())}))


def test_the_order_is_that_of_saving_whatever_the_clock_says(tmp_path, monkeypatch):
    released_at(tmp_path / "step-9", 10**6 * HOUR)
    released_at(tmp_path / "step-8", 10**6 * HOUR + 5)
    assert zfx.checkpoint.latest(tmp_path).name == "step-8"
    subject, saved = tiny(), ["step-9", "step-8"]
    for step, hours in ((3, 5), (2, 5), (7, 10**7), (1, 0)):
        with monkeypatch.context() as patch:
            patch.setattr("time.time_ns", lambda hours=hours: hours * HOUR)
            save_marked(tmp_path / f"step-{step}", subject, step, keep=2)
        saved.append(f"step-{step}")
        assert names(tmp_path) == sorted(saved[-2:])
        assert load_mark(tmp_path) == step


@pytest.mark.parametrize(("damaged", "written"), [(1, 10**6 * HOUR), (2, 0)])
def test_a_damaged_checkpoint_keeps_its_place_whatever_its_files_times(tmp_path, damaged, written):
    for step in (1, 2):
        save_marked(tmp_path / f"step-{step}", tiny(), step)
    manifest = tmp_path / f"step-{damaged}" / folder.MANIFEST
    manifest.write_text("{")
    os.utime(manifest, ns=(written, written))
    assert zfx.checkpoint.latest(tmp_path).name == "step-2"
