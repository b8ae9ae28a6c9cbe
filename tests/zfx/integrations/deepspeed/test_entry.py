"""Scripts written for DeepSpeed, against plain PyTorch on the joined batch."""

import argparse
import contextlib
import io
import json
import logging
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zfx as deepspeed
from tests.training import assert_same_weights, rank_and_size, seeded
from zfx.errors import OptionError, ZfxError

ACCUMULATION, LIMIT = 2, 0.3
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
ADAMW = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-6}


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.nickname = "small"
        nn.init.normal_(self.layers[0].weight, std=0.9)

    def forward(self, rows):
        return (self.layers(rows) * self.gain - rows.sum(1, keepdim=True)).float().square().mean()


def rows_for(micro_step, rank):
    return torch.randn(3, 5, generator=torch.Generator().manual_seed(micro_step * 10 + rank))


def config_for(stage, **more):
    return {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": LIMIT,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": stage},
    } | more


def train(engine, steps):
    norms = []
    for micro_step in range(engine.micro_steps, engine.micro_steps + steps * ACCUMULATION):
        engine.backward(engine(rows_for(micro_step, engine.global_rank)))
        updates = engine.is_gradient_accumulation_boundary()
        engine.step()
        norms += [engine.get_global_grad_norm()] if updates else []
    return norms


def train_plain(model, optimizer, rates):
    norms, size = [], rank_and_size()[1]
    for step, rate in enumerate(rates):
        micro_steps = range(step * ACCUMULATION, (step + 1) * ACCUMULATION)
        model(torch.cat([rows_for(micro_step, rank) for micro_step in micro_steps for rank in range(size)])).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), LIMIT)))
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return norms


def configured_optimizer(stage, name, arguments):
    warmup = {"warmup_min_lr": 0.01, "warmup_max_lr": 0.05, "warmup_num_steps": 2, "warmup_type": "linear"}
    config = config_for(
        stage, optimizer={"type": name, "params": arguments}, scheduler={"type": "WarmupLR", "params": warmup}
    )
    model, reference = seeded(Regression), seeded(Regression)

    def groups(module):
        return [{"params": list(module.layers.parameters())}, {"params": module.gain, "weight_decay": 0.0}]

    engine, optimizer, loader, scheduler = deepspeed.initialize(
        model=model, model_parameters=groups(model), config=config
    )
    assert (engine.module, engine.optimizer, engine.lr_scheduler, loader) == (model, optimizer, scheduler, None)
    assert engine.get_global_grad_norm() is None
    expected = train_plain(
        reference, getattr(torch.optim, name)(groups(reference), **arguments), [0.01, 0.01, 0.03, 0.05]
    )
    assert train(engine, 4) == pytest.approx(expected, rel=1e-4)
    assert min(expected) > LIMIT
    assert_same_weights(model, reference)
    assert (engine.global_steps, engine.get_lr(), engine.zero_optimization_stage()) == (4, [0.05, 0.05], stage)
    assert (engine.train_batch_size(), engine.local_rank, engine.nickname) == (12, dist.get_rank(), "small")


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize(("name", "arguments"), [("SGD", SGD), ("AdamW", ADAMW)])
def test_the_configs_optimizer_and_scheduler_train_as_pytorch(ranks, stage, name, arguments):
    ranks(2).run(configured_optimizer, stage, name, arguments)


def own_optimizer(stage, kind):
    model, reference = seeded(Regression), seeded(Regression)
    build = {"torch": torch.optim.SGD, "zfx": deepspeed.optim.SGD, "function": torch.optim.SGD}[kind]

    def halving(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    if kind == "function":
        optimizer, scheduler = lambda parameters: build(parameters, **SGD), halving
    else:
        optimizer = build(model.parameters(), **SGD)
        scheduler = halving(optimizer)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config_for(stage)
    )
    expected = train_plain(reference, torch.optim.SGD(reference.parameters(), **SGD), [0.1, 0.05, 0.025])
    assert train(engine, 3) == pytest.approx(expected, rel=1e-4)
    assert_same_weights(model, reference)


@pytest.mark.parametrize(("stage", "kind"), [(0, "torch"), (1, "function"), (2, "zfx"), (3, "torch")])
def test_the_scripts_own_optimizer_gets_the_configs_clipping(ranks, stage, kind):
    ranks(2).run(own_optimizer, stage, kind)


def overflow(own):
    model = seeded(Regression)
    config = config_for(2, fp16={"enabled": True, "initial_scale_power": 4, "hysteresis": 1})
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01) if own else None,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        config=config,
    )
    train(engine, 1)
    before = deepspeed.full_state_dict(model)
    for _ in range(ACCUMULATION):
        engine.backward(engine(rows_for(0, 0)) * (1e9 if engine.global_rank else 1))
        engine.step()
    torch.testing.assert_close(deepspeed.full_state_dict(model), before, rtol=0, atol=0)
    assert (engine.global_steps, engine.skipped_steps, engine.get_lr()) == (2, 1, [0.005])
    train(engine, 1)
    assert (engine.skipped_steps, engine.get_lr()) == (1, [0.0025])
    assert all(weight.isfinite().all() for weight in deepspeed.full_state_dict(model).values())


@pytest.mark.parametrize("own", [False, True])
def test_an_fp16_overflow_skips_the_update_and_the_scheduler(ranks, own):
    ranks(2).run(overflow, own)


def resume(folder):
    def start(stage):
        warmup = {"type": "WarmupLR", "params": {"warmup_num_steps": 6}}
        return deepspeed.initialize(model=Regression(), config=config_for(stage, scheduler=warmup))[0]

    unbroken = start(2)
    assert unbroken.load_checkpoint(folder) == (None, None)
    train(unbroken, 1)
    unbroken.save_checkpoint(folder, "early")
    train(unbroken, 2)
    unbroken.save_checkpoint(folder, client_state={"epoch": 7})
    unbroken.save_checkpoint(folder, "aside", save_latest=False)
    saved, expected = deepspeed.full_state_dict(unbroken.module), train(unbroken, 2)

    resumed = start(3)
    assert resumed.load_checkpoint(folder) == (f"{folder}/global_step3", {"epoch": 7})
    assert train(resumed, 2) == pytest.approx(expected, rel=1e-5)
    assert (resumed.global_steps, resumed.get_lr()) == (5, unbroken.get_lr())
    torch.testing.assert_close(*(deepspeed.full_state_dict(engine.module) for engine in (resumed, unbroken)))
    resumed.load_checkpoint(folder, "early")
    assert resumed.global_steps == 1

    fresh = start(1)
    fresh.load_checkpoint(folder, load_module_only=True)
    torch.testing.assert_close(deepspeed.full_state_dict(fresh.module), saved)
    assert (fresh.global_steps, len(fresh.optimizer.state)) == (0, 0)


def test_a_checkpoint_resumes_with_its_client_state(ranks, tmp_path):
    ranks(2).run(resume, tmp_path)


def loaded_batches(drop_last):
    config = config_for(1, dataloader_drop_last=drop_last)
    loader = deepspeed.initialize(model=Regression(), training_data=range(14), collate_fn=list, config=config)[2]
    return list(loader)


def test_the_loader_splits_the_data_and_may_drop_a_short_batch(ranks):
    first, second = ranks(2).run(loaded_batches, False)
    assert [len(batch) for batch in first] == [3, 3, 1]
    assert sorted(item for batch in first + second for item in batch) == list(range(14))
    assert ranks(2).run(loaded_batches, True) == [first[:2], second[:2]]


def printed(**keys):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train(deepspeed.initialize(model=Regression(), config=config_for(1, **keys))[0], 4)
    return output.getvalue()


def test_rank_zero_prints_progress_and_timings_when_asked(ranks):
    assert ranks(2).run(printed) == ["", ""]
    first, second = ranks(2).run(printed, steps_per_print=2, wall_clock_breakdown=True)
    assert second == ""
    assert re.findall(r"step=(\d) skipped=0 lr=\[0.01\]", first) == ["2", "4"]
    timings = re.findall(r"forward=(.*)ms backward=(.*)ms step=(.*)ms", first)
    assert len(timings) == 4
    assert all(float(spent) > 0 for step in timings for spent in step)


def refusals():
    def refused(message, **keywords):
        model = Regression()
        with pytest.raises(OptionError, match=message):
            deepspeed.initialize(**{"model": model, "config": config_for(1)} | keywords)
        assert type(model.gain) is nn.Parameter

    refused("needs model=", model=None)
    refused("needs a config", config=None)
    refused("two configs", args=argparse.Namespace(deepspeed_config="other.json"))
    refused("leave out mpu", mpu=object())
    refused("needs a batch size", config={}, training_data=range(4))
    refused("needs a length", training_data=iter(range(4)))
    refused("needs an optimizer", config={"scheduler": {"type": "WarmupLR"}})
    refused("optimizer is a str", optimizer="AdamW")
    refused("stage", config=config_for(9 if dist.get_rank() else 1))

    with pytest.raises(OptionError, match="needs an optimizer"):
        deepspeed.initialize(model=Regression(), config={})[0].step()
    engine = deepspeed.initialize(model=Regression(), config=config_for(2))[0]
    with pytest.raises(
        AttributeError, match=r"Neither zfx's engine nor its model has 'offload_states'.*offload_optimizer"
    ):
        engine.offload_states()
    engine(rows_for(0, 0)).backward()
    with pytest.raises(ZfxError, match=r"Call engine.backward\(loss\)"):
        engine.step()


def test_misuse_is_refused_on_every_rank_before_the_model_changes(ranks):
    ranks(2).run(refusals)


def warnings_of_lost_work(folder):
    handler = logging.StreamHandler(io.StringIO())
    logging.getLogger("zfx").addHandler(handler)
    engine = deepspeed.initialize(model=Regression(), optimizer=torch.optim.SGD, config=config_for(2))[0]
    train(engine, 2)
    engine.backward(engine(rows_for(0, 0)))
    engine.step()
    engine.save_checkpoint(folder)
    engine.zero_grad()
    engine.backward(engine(rows_for(1, 0)))
    logging.getLogger("zfx").removeHandler(handler)
    return handler.stream.getvalue().splitlines()


def test_what_would_be_lost_silently_gets_a_warning(ranks, tmp_path):
    replaced, saved, dropped = ranks(2).run(warnings_of_lost_work, tmp_path)[0]
    assert "optimizer section has no effect" in replaced
    assert "within an accumulation window" in saved
    assert "dropped the gradients" in dropped


SCRIPT = """
import argparse, sys
sys.modules["deepspeed"] = None
import torch
import zfx as deepspeed

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
deepspeed.init_distributed("nccl")
model = torch.nn.Linear(2, 1, bias=False)
torch.nn.init.ones_(model.weight)
engine, *_ = deepspeed.initialize(args=parser.parse_args(), model=model, model_parameters=model.parameters())
engine.backward(engine(torch.tensor([3.0, 4.0], device=engine.device)).sum())
engine.step()
print(torch.distributed.get_world_size(), engine.get_global_grad_norm(), engine(torch.ones(2)).item())
"""


def test_a_script_runs_without_a_launcher_or_deepspeed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"optimizer": {"type": "SGD", "params": {"lr": 1}}}))
    command = [sys.executable, "-c", SCRIPT, "--deepspeed", "--deepspeed_config", tmp_path / "config.json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert [float(word) for word in output.split()] == pytest.approx([1, 5, 2 - 7 / 5], rel=1e-5)
