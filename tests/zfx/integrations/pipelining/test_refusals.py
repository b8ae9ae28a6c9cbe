"""What doesn't fit a pipeline is an error on every rank."""

import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import zfx
from tests.ranks import fresh_ranks
from tests.training import seeded
from tests.zfx.integrations.pipelining.runs import CPU, Run, batch, chain, loss_of, mesh_of, optimizer_for, plain_step
from zfx.errors import CollectiveError, OptionError


def bad_stages():
    mesh = mesh_of(2)
    place = mesh.get_local_rank("pipeline")

    def compiled(**options):
        return zfx.compile(nn.ModuleDict({str(place): nn.Linear(2, 2)}), mesh=mesh["shard"], **options)

    usual = compiled()

    def stage(module=usual, index=place, count=2, device=CPU, group="pipeline", **options):
        module = compiled(**options) if options else module
        return zfx.PipelineStage(module, index, count, device, group=mesh.get_group(group))

    cases = {
        "isn't compiled": {"module": nn.Linear(2, 2) if place else usual},
        "Take both from one DeviceMesh": {"group": "shard"},
        "both have a parameter weight": {"module": zfx.compile(nn.Linear(2, 2), mesh=mesh["shard"])},
        r"the indexes \[0, 0\]": {"index": 0},
        r"the indexes \[0, 2\]": {"index": 2 * place},
        "give it the stage indexes": {"index": dist.get_rank() % 2},
        "a multiple of the 2 ranks": {"count": 3},
        "device is meta": {"device": "meta" if place else CPU},
        "Only some stages are in fp16": {"precision": "fp16" if place else None},
        "memory_budget": {"memory_budget": None if place else "1GB"},
    }
    for message, changes in cases.items():
        with pytest.raises(OptionError, match=message):
            stage(**changes)
    with pytest.raises(OptionError, match="Only 2 of the pipeline's 4 stages exist"):
        zfx.full_state_dict(stage(count=4).submod)
    torch.manual_seed(0)
    tied = zfx.compile(nn.ModuleDict({["embed", "head"][place]: nn.Embedding(8, 8)}), mesh=mesh["shard"])
    with mock.patch.object(logging.getLogger("zfx"), "warning") as warning:
        stage(tied)
    assert [call.args[1] for call in warning.mock_calls] == ["embed.weight and head.weight"] * (dist.get_rank() == 0)


def test_stages_that_make_no_pipeline(ranks):
    ranks(4).run(bad_stages, timeout=60)


def bad_steps(folder):
    """Training goes on after each."""
    run, reference = Run(cuts=(1, 2, 3), schedule="LoopedBFS"), seeded(chain)
    for rows in (1, 3):
        with pytest.raises(OptionError, match="doesn't split into 2 micro-batches of one shape"):
            run.step(batch(0)[:, :rows])
    with pytest.raises(CollectiveError, match=r"rank 0 is in zfx.save; rank 1 is in ScheduleLoopedBFS.step\(\) of 2"):
        run.step(batch(0)) if dist.get_rank() else zfx.save(folder, run.parts[0])
    run.step(batch(0))
    some = run.parts[: 1 + dist.get_rank()]
    with pytest.raises(OptionError, match=r"optimizer.step\(\) with max_grad_norm needs the gradients of the whole"):
        optimizer_for(some, max_grad_norm=1.0).step()
    with pytest.raises(OptionError, match="clip_grad_norm_ needs the gradients of the whole"):
        nn.utils.clip_grad_norm_([p for part in some for p in part.parameters()], 1.0)
    with pytest.raises(CollectiveError, match="out of step"):
        optimizer_for(run.parts, max_grad_norm=1.0 if dist.get_rank() else None).step()
    optimizer_for(run.parts).step()
    plain_step(reference, optimizer_for([reference], family=torch.optim), batch(0))
    run.assert_equals(reference)


def test_steps_that_are_refused_change_nothing(ranks, tmp_path):
    ranks(2).run(bad_steps, tmp_path, timeout=60)


def wrong_given_shapes():
    place, hidden = dist.get_rank(), torch.zeros(4, 5, 8, requires_grad=True)
    part = zfx.compile(seeded(chain)[2 * place : 2 * place + 2], mesh=mesh_of(2)["shard"])

    def schedule_with(received):
        shapes = (received, torch.zeros(4, 5, 11)) if place else (batch(0)[0][:4], hidden)
        stage = zfx.PipelineStage(part, place, 2, CPU, *shapes, group=mesh_of(2).get_group("pipeline"))
        return pipelining.ScheduleGPipe(stage, 2, loss_of)

    with pytest.raises(OptionError, match=r"but the input_args of the next are float32\[3, 5, 8\]"):
        schedule_with(hidden[1:]).step(*batch(0)[place:1], target=batch(0)[1])
    schedule = schedule_with(hidden)
    with pytest.raises(OptionError, match=r"is int64\[4, 3\], but input_args is int64\[4, 5\]"):
        schedule.step(*batch(0, 3)[place:1], target=batch(0, 3)[1])
    with pytest.raises(RuntimeError) as caught:
        schedule.step(*batch(0)[place:1], target=batch(0)[1])
    with pytest.raises(CollectiveError):
        zfx.full_state_dict(part)
    return str(caught.value.__cause__)


def test_a_stage_that_fails_within_a_step_stops_the_others():
    with fresh_ranks(2) as group:
        first, _ = group.run(wrong_given_shapes, timeout=60)
    assert "Stage 0 gives float32[4, 5, 7], but the next has room for float32[4, 5, 8]" in first


def failing_loss(folder):
    run = Run(loss=lambda *pair: 1 / 0)
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        run.step(batch(0))
    with pytest.raises(CollectiveError, match="has begun and not ended"):
        zfx.save(folder, run.parts[0])


def test_saving_after_the_loss_failed_is_no_hang(tmp_path):
    with fresh_ranks(2) as group:
        group.run(failing_loss, tmp_path, timeout=60)
