import random
import re
import shutil

import pytest
import torch
from torch import nn

import zfx
from tests.training import Awkward, rank_and_size
from tests.zfx.checkpoint.runs import SGD, build, nudge, refusal, state_of
from zfx.checkpoint import CheckpointError
from zfx.checkpoint.folder import MANIFEST, read_manifest
from zfx.errors import OptionError


def save_once(path):
    model, optimizer = build()
    nudge(model, optimizer)
    zfx.save(path, model, optimizer, "saved")


@pytest.fixture(scope="module")
def original(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    ranks(3).run(save_once, path)
    return path


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


def refuses_all_damage(path):
    model, optimizer = build(seed=1)
    before, draw = state_of(model, optimizer), random.Random(0)
    files = sorted(file for file in path.rglob("*") if file.is_file())
    assert len(files) == 4
    for file, data in [(file, file.read_bytes()) for file in files]:
        bits = [0, len(data) * 8 - 1, *(draw.randrange(len(data) * 8) for _ in range(6))]
        for damaged in [None, b"", data[:-1], data + b" ", *(flipped(data, bit) for bit in bits), data]:
            torch.distributed.barrier()
            if rank_and_size()[0] == 0:
                file.unlink() if damaged is None else file.write_bytes(damaged)
            if damaged is not data:
                with pytest.raises(CheckpointError, match=file.name):
                    zfx.load(path, model, optimizer)
    assert state_of(model, optimizer) == before
    assert zfx.load(path, model, optimizer) == "saved"


def test_a_missing_cut_or_altered_file_is_named_on_every_rank(ranks, saved):
    ranks(2).run(refuses_all_damage, saved)


def test_every_bit_of_the_manifest_counts(tmp_path):
    model = zfx.compile(nn.Linear(1, 1, bias=False))
    zfx.save(tmp_path, model, torch.optim.SGD(model.parameters(), lr=1e-8))
    data = (tmp_path / MANIFEST).read_bytes()
    assert b"1e-08" in data  # which means the same with a capital
    with open(tmp_path / MANIFEST, "r+b", buffering=0) as file:
        for bit in range(len(data) * 8):
            file.seek(0)
            file.write(flipped(data, bit))
            with pytest.raises(CheckpointError, match=MANIFEST):
                read_manifest(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(ranks, saved):
    (saved / MANIFEST).write_text('{"format": 99, "anything": "else"}')
    assert all("has format 99" in message and "upgrade" in message for message in ranks(2).run(refusal, saved))


def wider():
    model = Awkward()
    model.gate, model.added = nn.Linear(7, 2), nn.Linear(1, 1, bias=False)
    del model.unused
    return model


def test_another_models_checkpoint_names_the_parameters(ranks, saved):
    for message in ranks(2).run(refusal, saved, make_model=wider):
        assert "gate.weight ([1, 7], not [2, 7])" in message
        assert "lacks added.weight" in message
        assert "also has unused.bias, unused.weight" in message


def test_another_optimizer_is_refused(saved, tmp_path):
    assert "state of AdamW, not of SGD" in refusal(saved, optimizer=SGD)
    model, optimizer = build()
    with pytest.raises(CheckpointError, match="2 parameter groups, not 1"):
        zfx.load(saved, model, zfx.optim.AdamW(model.parameters()))
    with pytest.raises(OptionError, match="none of this model's parameters"):
        zfx.load(saved, model, build()[1])
    optimizer.param_groups[1]["params"].append(optimizer.param_groups[0]["params"].pop(0))
    with pytest.raises(CheckpointError, match=re.escape("group 0 has embed.weight")):
        zfx.load(saved, model, optimizer)
    zfx.save(tmp_path / "weights", model)
    assert "saved without one" in refusal(tmp_path / "weights")


def test_a_folder_without_a_checkpoint_is_named(tmp_path):
    assert f"{tmp_path / 'absent'} doesn't exist" in refusal(tmp_path / "absent")
    assert f"{tmp_path} has no {MANIFEST}" in refusal(tmp_path)


def refuses_arguments(path):
    (model, optimizer), rank = build(), rank_and_size()[0]
    loop = []
    loop.append(loop)
    for words, arguments in {
        "extra/hook, a function": {"extra": {"hook": refuses_arguments if rank else None}},
        "contains itself": {"extra": loop},
        "sparse": {"extra": torch.eye(2).to_sparse()},
        "disagree on the path": {"path": path / str(rank)},
        "disagree on having an optimizer": {"optimizer": optimizer if rank else None},
        "keep must be": {"keep": 0},
        "keep needs numbered": {"keep": 2},
        "is a URL": {"path": "s3://bucket/run"},
        "must be a path": {"path": None},
        "must be a torch.optim.Optimizer": {"optimizer": {"step": 1}},
    }.items():
        with pytest.raises(OptionError, match=words):
            zfx.save(**{"path": path, "model": model} | arguments)
    with pytest.raises(CheckpointError, match="Can't create"):
        zfx.save(path / MANIFEST, model)
    with zfx.gathered(model.gate), pytest.raises(CheckpointError, match=re.escape("outside zfx.gathered")):
        zfx.save(path, model)
    with pytest.raises(OptionError, match=r"rank 0 loads .* without an optimizer, rank 1 loads .* with an optimizer"):
        zfx.load(path, model, optimizer if rank else None)
    assert zfx.load(path, model, optimizer) == "saved"


def test_bad_arguments_on_any_rank_leave_the_checkpoint_intact(ranks, saved):
    ranks(2).run(refuses_arguments, saved)
