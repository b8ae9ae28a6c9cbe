import sys
import types

import pytest
import torch

from zfx.errors import OptionError
from zfx.integrations.deepspeed.builders import build_optimizer, build_scheduler
from zfx.integrations.deepspeed.config import read_config

# The rates of DeepSpeed 0.20.3's schedulers over the first nine steps, for an optimizer whose own rate is 0.3.
RECORDED = [
    ("WarmupLR", {"warmup_min_lr": 0.01, "warmup_num_steps": 4}, [0.01, 0.01, 0.155, 0.23981956, *[0.3] * 5]),
    ("WarmupLR", {"warmup_num_steps": 1, "warmup_type": "linear"}, [0, 0, 0.15, *[0.3] * 6]),
    (
        "WarmupDecayLR",
        {"total_num_steps": 6, "warmup_min_lr": 0.01, "warmup_max_lr": 0.1, "warmup_num_steps": 3},
        [0.01, 0.01, 0.06678368, 0.1, 0.1, 0.07, 0.04, 0.01, 0.01],
    ),
    (
        "WarmupCosineLR",
        {"total_num_steps": 7, "warmup_num_steps": 3, "warmup_min_ratio": 0.1, "warmup_type": "linear"},
        [0, 0.03, 0.12, 0.21, 0.25607041, 0.150015, 0.04395959, 3e-05, 3e-05],
    ),
]


def build(name, params, trainer=None, groups=1, **steps):
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)]} for _ in range(groups)], lr=0.3)
    config = read_config({"scheduler": {"type": name, "params": params}}, trainer=trainer)
    return build_scheduler(config, optimizer, **steps)


def rates(scheduler, steps):
    used = []
    for _ in range(steps):
        used.append(scheduler.optimizer.param_groups[0]["lr"])
        assert scheduler.get_last_lr()[0] == used[-1]
        scheduler.step()
    return used


@pytest.mark.parametrize(("name", "params", "expected"), RECORDED)
@pytest.mark.parametrize("resume_at", [0, 2, 5])
def test_rates_are_deepspeeds_across_a_resume(name, params, expected, resume_at):
    first, resumed = build(name, params), build(name, params)
    used = rates(first, resume_at)
    resumed.load_state_dict(first.state_dict())
    assert used + rates(resumed, 9 - resume_at) == pytest.approx(expected, abs=1e-8)


def test_each_group_can_have_its_own_rate():
    scheduler = build("WarmupLR", {"warmup_max_lr": [0.1, 0.2]}, groups=2)
    scheduler.step(1000)
    assert [group["lr"] for group in scheduler.optimizer.param_groups] == [0.1, 0.2]
    with pytest.raises(OptionError, match="2 rates for 3 parameter groups"):
        build("WarmupLR", {"warmup_max_lr": [0.1, 0.2]}, groups=3)


def test_another_schedulers_state_is_refused():
    with pytest.raises(OptionError, match="not a WarmupLR's"):
        build("WarmupLR", {}).load_state_dict({"last_epoch": 3})


def test_a_trainers_step_counts_resolve_auto_and_must_match(caplog):
    trainer = {"learning_rate": 0.1}
    auto = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    scheduler = build("WarmupDecayLR", auto, trainer, num_training_steps=4, warmup_steps=0)
    assert rates(scheduler, 6) == pytest.approx([0, 0, 0.1, 0.1, 0.05, 0])
    assert not caplog.messages
    with pytest.raises(OptionError, match="total_num_steps is 9, but the Trainer's step count is 4"):
        build("WarmupDecayLR", auto | {"total_num_steps": 9}, trainer, num_training_steps=4, warmup_steps=0)
    with pytest.raises(OptionError, match='warmup_num_steps is "auto"'):
        build("WarmupDecayLR", auto, trainer)
    assert build("WarmupLR", {}, trainer, num_training_steps=4, warmup_steps=3).warmup_num_steps == 1000
    assert "warmup_num_steps is absent, so it is 1000, but warmup_steps is 3" in caplog.text


@pytest.mark.parametrize(
    ("section", "built", "settings"),
    [
        ({"type": "Adam", "params": {"betas": [0.8, 0.9]}}, torch.optim.AdamW, {"betas": (0.8, 0.9), "lr": 1e-3}),
        ({"type": "SGD", "params": {"momentum": 0.9, "nesterov": True}}, torch.optim.SGD, {"nesterov": True}),
    ],
)
def test_the_optimizer_gets_torchs_arguments_and_the_clipping(monkeypatch, section, built, settings):
    def with_clipping(parameters, max_grad_norm, **arguments):
        return built(parameters, **arguments), max_grad_norm

    monkeypatch.setitem(sys.modules, "zfx.optim", types.SimpleNamespace(**{built.__name__: with_clipping}))
    optimizer, norm = build_optimizer(read_config({"optimizer": section, "gradient_clipping": 2}), [torch.zeros(1)])
    assert norm == 2
    assert optimizer.defaults.items() >= (settings | {"weight_decay": 0}).items()


def test_absent_sections_build_nothing():
    assert build_optimizer(read_config({}), []) is None
    assert build_scheduler(read_config({}), None) is None
