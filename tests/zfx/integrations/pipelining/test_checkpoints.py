"""One checkpoint holds the whole model, whatever its cuts."""

import copy
import signal

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import zfx
from tests.training import seeded
from tests.zfx.integrations.pipelining.runs import (
    ADAMW,
    Run,
    batch,
    chain,
    loss_of,
    mesh_of,
    optimizer_for,
    plain_step,
)
from zfx import cli
from zfx.checkpoint import CheckpointError


def other_values():
    torch.manual_seed(1)
    return chain()


def through_meshes(folder, kind):
    """Each takes one step from the checkpoint of the one before."""
    reference, rank = seeded(chain), dist.get_rank()
    plain = optimizer_for([reference], kind, torch.optim)

    def next_step(step, model, optimizers, backward):
        if step:
            zfx.load(folder, model, optimizers)
        backward(batch(step))
        for optimizer in optimizers:
            optimizer.step()
        zfx.save(folder / f"step-{step}", model, optimizers, rank, background=step == 1, keep=2)
        plain_step(reference, plain, batch(step))
        torch.testing.assert_close(zfx.full_state_dict(model), dict(reference.state_dict()), atol=2e-5, rtol=2e-5)

    run = Run(cuts=(1,), stage=1)
    next_step(0, run.parts[0], [optimizer_for(run.parts, kind)], run.step)
    transposed = mesh_of(2, ("shard", "pipeline"))
    run = Run(cuts=(1, 2, 3), schedule="LoopedBFS", model=other_values(), mesh=transposed, stage=0)
    next_step(1, run.parts[1], [optimizer_for([part], kind, torch.optim) for part in run.parts], run.step)
    whole = zfx.compile(other_values(), stage=3)

    def backward(data):
        tokens, target = data.chunk(4, 1)[rank]
        loss_of(whole(tokens), target).backward()

    next_step(2, whole, [optimizer_for([whole], kind)], backward)
    optimizer = optimizer_for(run.parts, kind)
    zfx.load(folder, run.parts[0], optimizer)
    zfx.save(folder / "step-3", run.parts[0], optimizer, rank)
    assert zfx.load(folder, run.parts[0]) == rank
    assert bool(zfx.full_state_dict(run.parts[0], rank0_only=True)) == (rank == 0)
    weights = copy.deepcopy(reference.state_dict())
    plain_step(reference, plain, batch(3))
    return weights, reference.state_dict()


def resume_on_fewer(folder, kind, expected):
    run = Run(cuts=(3,), model=other_values())
    optimizer = optimizer_for(run.parts, kind)
    assert zfx.load(folder, run.parts[0], optimizer) == 0
    run.train(optimizer, [3])
    torch.testing.assert_close(zfx.full_state_dict(run.parts[0]), dict(expected), atol=2e-5, rtol=2e-5)
    del optimizer.param_groups[0]["params"][: run.stages[0].is_last]
    with pytest.raises(CheckpointError, match=r"it also has 3\.weight"):
        zfx.load(folder, run.parts[0], optimizer)
    run = Run(cuts=(2,), model=other_values()[:3])
    with pytest.raises(CheckpointError, match=r"it also has 3\.bias, 3\.weight\."):
        zfx.load(folder, run.parts[0])


def test_it_resumes_on_other_meshes_and_exports_whole(ranks, tmp_path):
    expected, later = ranks(4).run(through_meshes, tmp_path / "run", ADAMW, timeout=90)[0]
    ranks(2).run(resume_on_fewer, tmp_path / "run", ADAMW, later, timeout=60)
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "out.safetensors")]) == 0
    exported = safetensors.torch.load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(exported, dict(expected), atol=2e-5, rtol=2e-5)


def own_options(path):
    """Stages may differ in their groups, and a tensor as the rate is told apart by its value."""

    def build(rate):
        run = Run(stage=1)
        return run.parts[0], torch.optim.SGD(run.parameters(), torch.tensor(rate), momentum=0.5)

    (part, optimizer), place = build(1.0 + dist.get_rank()), dist.get_rank()
    average = [parameter.detach() + 1 for parameter in part.parameters() if parameter.ndim]
    zfx.save(path, part, optimizer, average)
    part, optimizer = build(0.0)
    loaded = zfx.load(path, part, optimizer)
    assert optimizer.param_groups[0]["lr"] == 1 + place
    torch.testing.assert_close(*([each.full_tensor() for each in tensors] for tensors in (loaded, average)))


def test_each_stage_gets_its_own_options_and_extra_back(ranks, tmp_path):
    ranks(2).run(own_options, tmp_path, timeout=60)


def interrupted(path):
    run, reference = Run(), seeded(chain)
    optimizer = optimizer_for(run.parts)
    hook = run.parts[0].register_forward_hook(lambda *_: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run.train(optimizer, range(2))
    signal.signal(signal.SIGUSR1, before)
    hook.remove()
    zfx.save(path, run.parts[0], optimizer)
    plain_step(reference, optimizer_for([reference], family=torch.optim), batch(0))
    run.assert_equals(reference)


def test_a_signal_within_a_step_waits_for_the_update(ranks, tmp_path):
    ranks(2).run(interrupted, tmp_path, timeout=60)
