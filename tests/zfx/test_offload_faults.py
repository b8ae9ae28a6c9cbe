"""Bad folders, full disks and failing reads and writes, as a user meets them."""

import errno
import gc
import os
import shutil
import signal
from unittest import mock

import pytest
import torch

import zfx
from tests.ranks import CONTEXT, fresh_ranks
from tests.training import batch_for, rank_and_size, seeded
from tests.zfx.test_offload import IN_PIECES, MODES, Branching, Wide, tokens
from zfx.errors import OptionError, ZfxError
from zfx.runtime.device.background import finish_updates
from zfx.runtime.memory import host


def on_disk(folder, make_model=Wide, family=zfx.optim):
    model = zfx.compile(seeded(make_model), precision="bf16", offload_dir=folder, **MODES["3, nvme"], **IN_PIECES)
    return model, family.AdamW(model.parameters(), lr=0.01)


def step(model, optimizer, number=0):
    model(batch_for(tokens, number, rank_and_size()[0])).backward()
    optimizer.step()
    optimizer.zero_grad()
    finish_updates()


def failing(code):
    return mock.Mock(side_effect=OSError(code, os.strerror(code)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 0, "offload_optimizer": "cpu"}, "use stage 1, 2 or 3"),
        ({"stage": 2, "offload_params": "cpu"}, "use stage 3"),
        ({"offload_optimizer": "disk"}, "'cpu', 'nvme'"),
        ({"offload_optimizer": "cpu", "staging_size": 0}, "staging_size"),
        ({"memory_budget": "lots"}, "20GiB"),
        ({"memory_budget": -1}, "memory_budget"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(OptionError, match=message):
        zfx.compile(Wide(), **options)


def compile_with_a_bad_folder_on_rank_one(folder):
    model = seeded(Wide)
    with pytest.raises(ZfxError, match=r"file/offload.*writable folder"):
        zfx.compile(model, offload_optimizer="nvme", offload_dir=folder / ("good", "file/offload")[rank_and_size()[0]])
    zfx.compile(model, offload_optimizer="nvme", offload_dir=folder / "good")
    torch.testing.assert_close(zfx.full_state_dict(model), dict(seeded(Wide).state_dict()))


def test_an_unusable_folder_stops_every_rank_and_leaves_the_model(ranks, tmp_path):
    (tmp_path / "file").touch()
    ranks(2).run(compile_with_a_bad_folder_on_rank_one, tmp_path)


def test_too_little_disk_or_memory_is_reported_up_front_with_the_amount(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=1000))
    monkeypatch.setattr(host, "_machine_headroom", lambda: [(1000, "on this machine")])
    for tier in ("cpu", "nvme"):
        # Master, gradient and two moments of 2**16 weights.
        with pytest.raises(ZfxError, match=r"needs 1\.00 MiB.*1000 bytes"):
            zfx.compile(torch.nn.Linear(256, 256, bias=False), offload_optimizer=tier, offload_dir=tmp_path)


def test_a_disk_that_fills_before_the_first_update_loses_nothing(tmp_path):
    expected, optimizer = on_disk(tmp_path)
    step(expected, optimizer)
    model, optimizer = on_disk(tmp_path)
    model(batch_for(tokens, 0, 0)).backward()
    with mock.patch("os.posix_fallocate", failing(errno.ENOSPC)), pytest.raises(ZfxError, match=r"moment.*Free some"):
        optimizer.step()
    optimizer.step()
    torch.testing.assert_close(zfx.full_state_dict(model), zfx.full_state_dict(expected), atol=0, rtol=0)


FAULTS = {
    "read error": ("os.preadv", failing(errno.EIO), "Input/output error"),
    "short read": ("os.preadv", lambda *_: 0, "short read"),
    "full disk": ("os.pwritev", failing(errno.ENOSPC), "No space left"),
}


def assert_stops_for_good(action, model, optimizer, message):
    with pytest.raises(ZfxError, match=message) as caught:
        action()
    assert ".zfx-state" in str(caught.value)
    mock.patch.stopall()
    for later in (lambda: step(model, optimizer), optimizer.step, lambda: zfx.full_state_dict(model)):
        with pytest.raises(ZfxError, match="last checkpoint"):
            later()


@pytest.mark.parametrize("make_model", [Wide, Branching])
@pytest.mark.parametrize("phase", ["backward", "update"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_transfer_names_the_file_and_stops_the_model(tmp_path, fault, phase, make_model):
    target, replacement, message = FAULTS[fault]
    model, optimizer = on_disk(tmp_path, make_model)
    step(model, optimizer)
    loss = model(batch_for(tokens, 1, 0))
    if phase == "update":
        loss.backward()

    def step_and_go_on():
        optimizer.step()
        model(batch_for(tokens, 2, 0)) if fault == "read error" else model.gain.item()

    mock.patch(target, replacement).start()
    try:
        assert_stops_for_good(loss.backward if phase == "backward" else step_and_go_on, model, optimizer, message)
    finally:
        mock.patch.stopall()


def train_on_a_damaged_file(folder, kind, damage, make_model):
    model, optimizer = on_disk(folder, make_model)
    step(model, optimizer)
    file = next(folder.glob(f"*/*{kind}-0*"))
    os.truncate(file, 4096) if damage == "is short" else file.unlink()
    assert_stops_for_good(lambda: step(model, optimizer), model, optimizer, damage)


@pytest.mark.parametrize("make_model", [Wide, Branching])
@pytest.mark.parametrize(("kind", "damage"), [("weight", "is short"), ("gradient", "is short"), ("moment", "removed")])
def test_a_file_that_something_else_damaged(ranks, tmp_path, kind, damage, make_model):
    # In a process of its own: touching a cut file's mapping would be a bus error.
    ranks(1).run(train_on_a_damaged_file, tmp_path, kind, damage, make_model)


def fail_on_rank_one(folder):
    model, optimizer = on_disk(folder)
    step(model, optimizer)
    if rank_and_size()[0] == 1:
        with mock.patch("os.preadv", failing(errno.EIO)), pytest.raises(ZfxError, match="zfx-state"):
            step(model, optimizer)
        os._exit(1)
    with pytest.raises(ZfxError, match="Lost contact"):
        step(model, optimizer)
    return "stopped"


def test_one_ranks_failure_stops_the_others(tmp_path):
    with fresh_ranks(2) as group:
        assert group.run(fail_on_rank_one, tmp_path, may_die=True, timeout=60) == ["stopped", None]


def get_killed(folder):
    step(*(job := on_disk(folder)))
    assert job
    os.kill(os.getpid(), signal.SIGKILL)


def test_jobs_share_a_folder_and_clear_only_a_dead_jobs_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    killed = CONTEXT.Process(target=get_killed, args=(tmp_path,))
    killed.start()
    killed.join()
    (leftovers,) = tmp_path.glob("zfx-job-*")
    assert list(leftovers.glob("*moment*"))

    jobs = [on_disk(tmp_path), on_disk(tmp_path)]
    assert not leftovers.exists()
    for number in range(2):
        step(*jobs[0], number)
        step(*jobs[1], number)
    torch.testing.assert_close(*(zfx.full_state_dict(model) for model, _ in jobs), atol=0, rtol=0)

    del jobs
    gc.collect()
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
