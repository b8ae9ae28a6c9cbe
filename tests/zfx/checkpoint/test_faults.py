"""Kills, full disks and background saves."""

import contextlib
import ctypes
import itertools
import mmap
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import zfx
from tests.ranks import CONTEXT, fresh_ranks
from tests.training import rank_and_size
from tests.zfx.checkpoint.runs import build, nudge, state_of
from zfx.checkpoint import CheckpointError, folder, saving, shards
from zfx.cli import main
from zfx.errors import CollectiveError
from zfx.runtime.memory.host import HostMemoryError

CHANGES_THE_DISK = {"open", "write", "fsync", "mkdir", "rename", "replace", "unlink", "rmdir"}


def tiny():
    model = zfx.compile(nn.Linear(2, 3, bias=False), stage=3)
    return model, zfx.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def save_marked(path, subject, mark, **keywords):
    """Everything in the checkpoint has the same value, so a mix of two saves shows."""
    model, optimizer = subject
    optimizer.materialize_state(model.parameters())
    for tensor in (model.weight, *optimizer.state[model.weight].values()):
        tensor.detach().fill_(mark)
    zfx.save(path, model, optimizer, mark, **keywords)


def load_mark(path):
    model, optimizer = tiny()
    mark = zfx.load(path, model, optimizer)
    assert (model.weight == mark).all()
    assert (optimizer.state[model.weight]["momentum_buffer"] == mark).all()
    return mark


@contextlib.contextmanager
def hold_writing(until):
    """Stands in for a slow disk."""
    write_file = shards.write_file

    def held(*arguments):
        until()
        return write_file(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "write_file", held)
        yield


def die_while_saving(path, victim, point):
    """The victim writes last, so it also commits. It is killed at its `point`th call that changes the disk."""
    subject, calls = tiny(), itertools.count()

    def count(frame, event, function):
        if event == "c_call" and function.__name__ in CHANGES_THE_DISK and next(calls) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def other_is_done():
        sys.setprofile(None)
        while not any(path.glob("*/*.receipt")):
            time.sleep(0.002)
        sys.setprofile(count)

    is_victim = rank_and_size()[0] == victim
    try:
        with hold_writing(other_is_done) if is_victim else contextlib.nullcontext():
            sys.setprofile(count if is_victim else None)
            save_marked(path, subject, 2, keep=1)
    except CollectiveError:
        return "lost contact"
    sys.setprofile(None)
    return "saved"


def save_once(path, mark):
    save_marked(path, tiny(), mark, keep=1)


@pytest.mark.parametrize(("name", "stride"), [("step-1", 1), ("step-2", 5)], ids=["over the last", "beside it"])
def test_a_kill_at_any_point_leaves_a_whole_checkpoint(ranks, tmp_path, name, stride):
    ranks(2).run(save_once, tmp_path / "original/step-1", 1)
    marks = []
    for point in itertools.count(0, stride):
        run = shutil.copytree(tmp_path / "original", tmp_path / str(point))
        with fresh_ranks(2) as group:
            outcomes = group.run(die_while_saving, run / name, point % 2, point, may_die=True)
        if outcomes == ["saved", "saved"]:
            break
        assert set(outcomes) == {None, "lost contact"}
        marks.append(load_mark(run))
        save_once(run / name, 3)
        assert load_mark(run) == 3
        assert sorted(file.name for file in run.rglob("*.*")) == ["rank-00000.safetensors", folder.MANIFEST]
    assert len(marks) * stride >= 20
    assert set(marks) == {1, 2}


def save_without_room(path, background):
    """A limit on the size of files is a full disk for one rank."""
    subject, limits = tiny(), resource.getrlimit(resource.RLIMIT_FSIZE)
    save_marked(path, subject, 1)
    before = sorted(path.rglob("*"))
    if rank_and_size()[0] == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        if background:
            save_marked(path, subject, 2, background=True)
        with pytest.raises(CheckpointError, match=r"rank-00001.safetensors.*Free some space"):
            save_marked(path, subject, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.rglob("*")) == before
    assert zfx.load(path, *subject) == 1
    save_marked(path, subject, 3)


@pytest.mark.parametrize("background", [False, True])
def test_one_ranks_failure_to_write_is_raised_on_all(ranks, tmp_path, background):
    ranks(2).run(save_without_room, tmp_path, background)
    assert load_mark(tmp_path) == 3


def fill_a_disk(path, pipe):
    """Mounts a tiny disk that only this process sees, and saves with ever more of it free."""
    flags = 0x10000000 | 0x20000  # CLONE_NEWUSER | CLONE_NEWNS
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    try:
        assert libc.unshare(flags) == 0
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
        assert libc.mount(b"tmpfs", bytes(path), b"tmpfs", 0, b"size=256k") == 0
    except (AssertionError, OSError, AttributeError):
        return pipe.send(None)
    subject, failures = tiny(), []
    save_marked(path / "saved", subject, 1)
    room = shutil.disk_usage(path).free
    for free in range(0, room, mmap.PAGESIZE):
        (path / "ballast").write_bytes(bytes(room - free))
        try:
            save_marked(path / "saved", subject, 2)
            break
        except CheckpointError as error:
            failures.append((str(error), load_mark(path / "saved"), shutil.disk_usage(path).free - free))
    pipe.send((failures, load_mark(path / "saved")))


def test_a_full_disk_leaves_the_last_checkpoint_and_no_litter(tmp_path):
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=fill_a_disk, args=(tmp_path, theirs))
    process.start()
    theirs.close()
    outcome = ours.recv()
    process.join()
    if outcome is None:
        pytest.skip("needs user namespaces, to mount a small disk")
    failures, final = outcome
    assert final == 2
    assert all("No space left" in message and (mark, lost) == (1, 0) for message, mark, lost in failures)
    for file in (".safetensors", ".receipt", folder.MANIFEST):
        assert any(file in message for message, _, _ in failures)


def save_to_local_disks(path):
    """One path that leads to another folder on each rank."""
    own = path / str(rank_and_size()[0])
    own.mkdir()
    with contextlib.chdir(own), pytest.raises(CheckpointError, match="all hosts share"):
        save_marked("/proc/self/cwd/saved", tiny(), 1, background=True)


def test_a_folder_that_ranks_do_not_share_is_refused_at_once(ranks, tmp_path):
    ranks(2).run(save_to_local_disks, tmp_path)


def test_a_save_works_after_an_interrupted_one(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    with hold_writing(interrupt), pytest.raises(KeyboardInterrupt):
        save_marked(tmp_path, tiny(), 1)
    save_marked(tmp_path, tiny(), 2)
    assert load_mark(tmp_path) == 2


def train_while_saving(path):
    (model, optimizer), may_write = build(stage=3), threading.Event()
    nudge(model, optimizer)
    expected, extra = state_of(model, optimizer), {"seen": [1], "sum": torch.ones(2)}
    with hold_writing(may_write.wait):
        zfx.save(path, model, optimizer, extra, background=True)
        nudge(model, optimizer)
        extra["seen"].append(2)
        extra["sum"] += 1
        assert zfx.checkpoint.latest(path) is None
        torch.distributed.barrier()
        may_write.set()
        loaded = zfx.load(path, model, optimizer)
    assert state_of(model, optimizer) == expected
    assert (loaded["seen"], loaded["sum"].tolist()) == ([1], [1, 1])


def test_a_background_save_holds_the_state_of_its_call(ranks, tmp_path):
    ranks(2).run(train_while_saving, tmp_path)


def test_a_save_stays_in_the_foreground_without_room_for_a_copy(tmp_path, monkeypatch, caplog):
    def refuse(nbytes):
        raise HostMemoryError

    monkeypatch.setattr(saving, "require_host_memory", refuse)
    save_marked(tmp_path, tiny(), 1, background=True)
    assert zfx.checkpoint.latest(tmp_path) == tmp_path
    assert "foreground" in caplog.text
    zfx.checkpoint.wait()


SCRIPT = """
import resource, sys, torch, zfx.checkpoint
model = zfx.compile(torch.nn.Linear(2, 2))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
zfx.save(sys.argv[1], model, background=True)
"""


def test_a_background_error_fails_the_process_at_exit(tmp_path):
    result = subprocess.run([sys.executable, "-Bc", SCRIPT, tmp_path], capture_output=True, text=True)
    assert result.returncode == 1
    assert f"saving {tmp_path} in the background failed" in result.stderr


def leave_while_saving(path):
    may_write = threading.Event()
    with hold_writing(may_write.wait):
        save_marked(path, tiny(), 1, background=True)
        torch.distributed.destroy_process_group()
        may_write.set()
        for thread in threading.enumerate():
            if thread.name == "zfx-save":
                assert not thread.daemon
                thread.join()


def test_a_background_save_outlives_the_process_group(tmp_path):
    with fresh_ranks(2) as group:
        group.run(leave_while_saving, tmp_path)
    assert load_mark(tmp_path) == 1


def test_keep_thins_out_only_its_own_series(tmp_path):
    subject = tiny()
    assert zfx.checkpoint.latest(tmp_path / "absent") is None
    for mark, name in enumerate(["best", "run2-step-1", "run1-step-900", "run1-step-9"], 1):
        save_marked(tmp_path / name, subject, mark)
    (tmp_path / "run1-step-900/notes.txt").touch()
    (tmp_path / "run1-step-5").mkdir()
    for step in (10, 11, 12):
        save_marked(tmp_path / f"run1-step-{step}", subject, step, keep=2, background=True)
    zfx.checkpoint.wait()
    kept = {path.parent.name for path in tmp_path.glob(f"*/{folder.MANIFEST}")}
    assert kept == {"best", "run2-step-1", "run1-step-11", "run1-step-12"}
    assert {path.name for path in tmp_path.iterdir()} == kept | {"run1-step-900", "run1-step-5"}
    assert os.listdir(tmp_path / "run1-step-900") == ["notes.txt"]
    assert main(["export", str(tmp_path / "best"), str(tmp_path)]) == 0
    assert load_mark(tmp_path) == 12


def test_a_damaged_latest_checkpoint_is_not_passed_over(tmp_path):
    for step in (1, 2):
        save_marked(tmp_path / f"step-{step}", tiny(), step)
    (tmp_path / "step-2" / folder.MANIFEST).write_text("{")
    with pytest.raises(CheckpointError, match="step-2"):
        load_mark(tmp_path)
