"""What a checkpoint holds, and who else can read it."""

import argparse
import collections
import json
import math
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import zfx
from tests.training import Awkward, batch_for, own_loss, rank_and_size, seeded, tokens
from tests.zfx.checkpoint.runs import Noisy, assert_weights, build, nudge, state_of, train_and_save, two_groups
from zfx.checkpoint import folder, tensor_file, values
from zfx.cli import main

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
TREES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=10,
)


@settings(max_examples=60)
@given(TREES)
def test_nested_values_come_back_through_strict_json(value):
    text = json.dumps(values.encode(value, "extra", None), allow_nan=False)
    assert repr(values.decode(json.loads(text), None)) == repr(value)


def test_extra_keeps_its_types(tmp_path):
    extra = {
        1: torch.arange(6).view(2, 3).T,
        "1": torch.tensor(0.5, dtype=torch.bfloat16),
        (2, "key"): [torch.zeros(0, 3), torch.tensor([True]), torch.tensor([1 + 2j]).conj(), -math.inf],
        "tensor": {"tensor": "only looks like one"},
        "numpy": (np.float64(0.1), np.int8(3), np.eye(2, dtype=np.float32), np.zeros((0, 2)), np.array(["a", "bc"])),
        "containers": [collections.Counter([3, 3]), collections.OrderedDict(b=1), collections.deque([1], 5), {4}],
        "others": argparse.Namespace(dtype=torch.half, size=torch.Size([2]), home=Path("a/b"), steps=range(1, 9, 2)),
    }
    model, _ = build()
    zfx.save(tmp_path, model, None, extra)
    assert repr(zfx.load(tmp_path, model)) == repr(extra)


def save_own_extra(path):
    model, _ = build(stage=3)
    zfx.save(path, model, None, {"rank": rank_and_size()[0], "average": model.embed.weight.detach() * 2})


def load_own_extra(path):
    model, _ = build(seed=1, stage=3)
    extra = zfx.load(path, model)
    assert torch.equal(extra["average"].to_local(), model.embed.weight.to_local() * 2)
    return extra["rank"]


def test_extra_is_per_rank_and_its_shards_are_split_anew(ranks, tmp_path):
    ranks(2).run(save_own_extra, tmp_path)
    assert ranks(2).run(load_own_extra, tmp_path) == [0, 1]
    assert ranks(3).run(load_own_extra, tmp_path) == [0, 0, 0]


def load_weights_alone(path, expected, **options):
    (model, optimizer), reference = build(seed=1, **options), Awkward()
    reference.load_state_dict(expected)
    batch = batch_for(tokens, 0, 0)
    own_loss(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    random_state = torch.get_rng_state()
    zfx.load(path, model)
    assert torch.equal(torch.get_rng_state(), random_state)
    frozen = {name: p.detach().bfloat16().float() for name, p in reference.named_parameters() if not p.requires_grad}
    assert_weights(model, expected | frozen)
    torch.testing.assert_close(model(batch)["logits"], reference.bfloat16()(batch)["logits"])


@pytest.mark.parametrize("stage", [1, 3])
def test_weights_alone_reach_masters_and_working_copies_in_another_precision(ranks, tmp_path, stage):
    expected = train_and_save(tmp_path, 1)
    ranks(2).run(load_weights_alone, tmp_path, expected, stage=stage, precision="bf16", offload_optimizer="cpu")


@pytest.mark.parametrize("family", ["zfx", "torch"])
def test_a_checkpoint_from_before_the_first_step_clears_the_optimizer(tmp_path, family):
    model, optimizer = build(family=family)
    zfx.save(tmp_path, model, optimizer)
    nudge(model, optimizer)
    expected = state_of(model, optimizer)
    optimizer.param_groups[0]["lr"] = 5.0
    zfx.load(tmp_path, model, optimizer)
    nudge(model, optimizer)
    assert state_of(model, optimizer) == expected


def frozen_gate():
    model = Awkward()
    model.gate.requires_grad_(False)
    return model


def resume_frozen_with_an_early_optimizer(path):
    model, optimizer = build()
    nudge(model, optimizer)
    zfx.save(path, model, optimizer)
    nudge(model, optimizer)
    resumed = frozen_gate()
    early = zfx.optim.AdamW(two_groups(resumed))
    zfx.load(path, zfx.compile(resumed), early)
    resumed.gate.requires_grad_(True)
    nudge(resumed, early)
    assert_weights(resumed, zfx.full_state_dict(model))


def test_state_waits_for_a_frozen_parameter_in_an_optimizer_from_before_compile(ranks, tmp_path):
    ranks(2).run(resume_frozen_with_an_early_optimizer, tmp_path)


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)


def test_a_modules_extra_state_is_loaded_and_exported(tmp_path):
    model, resumed, plain = zfx.compile(Counting(2, 2)), zfx.compile(Counting(2, 2)), Counting(2, 2)
    model.calls = 7
    zfx.save(tmp_path, model)
    zfx.load(tmp_path, resumed)
    assert main(["export", str(tmp_path), str(tmp_path / "out")]) == 0
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "out/model.safetensors"))
    assert resumed.calls == plain.calls == 7


def save_large(path):
    model = zfx.compile(seeded(large), stage=3)
    zfx.save(path, model)


def large():
    """Each rank's rows span several blocks."""
    return nn.Linear(1021, 3 * tensor_file.BLOCK_BYTES // 4000)


def load_large(path):
    model = zfx.compile(large())
    zfx.load(path, model)
    assert_weights(model, seeded(large).state_dict())


def test_tensors_of_many_blocks_are_split_anew(ranks, tmp_path):
    ranks(2).run(save_large, tmp_path)
    ranks(3).run(load_large, tmp_path)


def test_torchs_reader_and_the_documented_layout_agree(ranks, tmp_path):
    expected = ranks(3).run(train_and_save, tmp_path, make_model=Noisy, stage=3)[0]
    manifest = json.loads((tmp_path / "zfx-checkpoint.json").read_text())
    files = sorted((tmp_path / manifest["shards"]).iterdir())
    assert manifest["files"] == [[file.stat().st_size, zlib.crc32(file.read_bytes())] for file in files]
    weights = {key: torch.zeros_like(expected[name]) for name, key in manifest["parameters"].items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(weights, storage_reader=dcp.HuggingFaceStorageReader(str(files[0].parent)), no_dist=True)
    assert all(torch.equal(weights[key], expected[name]) for name, key in manifest["parameters"].items())


def fixture_model(version):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False))
    model[2].weight = model[0].weight
    if version > 1:
        model.append(nn.Linear(61, 1))
    with torch.no_grad():
        for number, tensor in enumerate(model.state_dict().values()):
            tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape) / 8 + number)
    return model


def write_fixture(path):
    """For each new format: `Ranks(2).run(write_fixture, FORMATS / str(FORMAT))`. Never write an old one again."""
    model = zfx.compile(fixture_model(folder.FORMAT), stage=3)
    optimizer = zfx.optim.AdamW(model.parameters(), lr=0.1, betas=(0.8, 0.9))
    nudge(model, optimizer)
    torch.manual_seed(5)
    zfx.save(path, model, optimizer, {"step": 1, 2: (3.5, torch.tensor([4]))})


FORMATS = Path(__file__).with_name("formats")


@pytest.mark.parametrize("version", range(1, folder.FORMAT + 1))
def test_every_format_still_resumes(version):
    reference = fixture_model(version)
    plain = torch.optim.AdamW(reference.parameters(), lr=0.1, betas=(0.8, 0.9))
    model = zfx.compile(fixture_model(version).apply(lambda module: getattr(module, "reset_parameters", int)()))
    optimizer = zfx.optim.AdamW(model.parameters())
    assert zfx.load(FORMATS / str(version), model, optimizer) == {"step": 1, 2: (3.5, torch.tensor([4]))}
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(5)))
    for subject in [(reference, plain), (reference, plain), (model, optimizer)]:
        nudge(*subject)
    assert_weights(model, reference.state_dict(), 1e-5)
