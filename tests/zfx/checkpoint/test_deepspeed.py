"""Checkpoints that real DeepSpeed wrote, and the curve that it went on to give."""

import json
import shutil
import types

import pytest
import torch

import zfx
from tests.training import rank_and_size
from tests.zfx.checkpoint.deepspeed import job
from zfx.checkpoint import CheckpointError


def resume_each():
    for case in job.CASES:
        expected = json.loads((job.HERE / case / "expected.json").read_text())
        engine = job.start(zfx, case, rank_and_size()[1], seed=1)
        assert engine.load_checkpoint(job.HERE / case)[1] == {"epoch": 7}
        weights = zfx.full_state_dict(engine.module)
        assert {name: weights[name].tolist() for name in expected["weights"]} == expected["weights"]
        tolerance = 0.02 if "bf16" in case else 1e-5
        assert job.train(engine, job.STEPS) == pytest.approx(expected["losses"], rel=tolerance)


@pytest.mark.parametrize("size", [2, 3])
def test_every_stage_continues_deepspeeds_curve_on_any_world_size(ranks, size):
    ranks(size).run(resume_each)


def test_what_is_incomplete_or_could_run_code_is_refused(tmp_path):
    model = zfx.compile(job.Model(1))
    folder = shutil.copytree(job.HERE / "stage-3/global_step3", tmp_path / "copy")
    zfx.load(folder, model)
    with pytest.raises(CheckpointError, match="state of AdamW, not of SGD"):
        zfx.load(folder, model, torch.optim.SGD(model.parameters()))
    file = folder / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(CheckpointError, match="can't be read"):
        zfx.load(folder, model)
    torch.save(types.SimpleNamespace(), file)
    with pytest.raises(CheckpointError, match=r"pickle of types\.SimpleNamespace"):
        zfx.load(folder, model)
    file.unlink()
    with pytest.raises(CheckpointError, match="lacks the files of rank 1"):
        zfx.load(folder, model)
