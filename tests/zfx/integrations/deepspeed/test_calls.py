"""DeepSpeed's less common calls, against plain PyTorch."""

import enum
import importlib

import pytest
import torch

import zfx
from tests.training import assert_same_weights, rank_and_size, seeded
from tests.zfx.checkpoint.deepspeed import job
from tests.zfx.integrations.deepspeed.test_entry import Regression, rows_for
from zfx.errors import ZfxError
from zfx.integrations.deepspeed.stand_in.modules import module
from zfx.integrations.deepspeed.stand_in.names import MODULES

deepspeed = module("deepspeed")
Device = enum.Enum("Device", {"cpu": "cpu"}, type=str)


def config(stage, **more):
    zero = {"stage": stage, "offload_optimizer": {"device": Device.cpu if stage == 2 else "none"}}
    return {"train_micro_batch_size_per_gpu": 3, "gradient_clipping": 0, "zero_optimization": zero} | more


def plain_step(model, optimizer, micro_steps, divisor):
    size = rank_and_size()[1]
    for rows in (rows_for(step, rank) for step in micro_steps for rank in range(size)):
        (model(rows) / divisor / size).backward()
    optimizer.step()
    optimizer.zero_grad()


def feed(engine, micro_steps, steps=True):
    for step in micro_steps:
        engine.backward(engine(rows_for(step, engine.global_rank)))
        if steps:
            engine.step()


def windows(stage, folder):
    plain, model = seeded(Regression), seeded(Regression)
    reference = torch.optim.SGD(plain.parameters(), lr=0.1)
    engine, optimizer, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config(stage)
    )
    feed(engine, [0])
    engine.set_train_batch_size(3 * 3 * engine.world_size)
    feed(engine, [1, 2])
    assert not engine.was_step_applied()
    feed(engine, [3])
    engine.set_gradient_accumulation_boundary(True)
    feed(engine, [4])
    assert (engine.global_steps, engine.global_samples, optimizer.overflow) == (3, 5 * 3 * engine.world_size, False)
    with pytest.raises(ValueError, match="multiple of"):
        engine.set_train_batch_size(7)

    engine.destroy()
    unmanaged = config(stage % 3 + 1, managed_gradient_accumulation=False, gradient_accumulation_steps=4)
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=unmanaged)[0]
    with engine.no_sync():
        feed(engine, [5], steps=False)
    feed(engine, [6])
    for micro_steps, divisor in (([0], 1), ([1, 2, 3], 3), ([4], 3), ([5, 6], 4)):
        plain_step(plain, reference, micro_steps, divisor)
    assert engine.zero_optimization_stage() == stage % 3 + 1
    assert_same_weights(model, plain)

    engine.save_16bit_model(folder)
    torch.testing.assert_close(torch.load(folder / "pytorch_model.bin"), dict(plain.state_dict()))
    engine.save_checkpoint(folder)
    converted = deepspeed.utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder)
    torch.testing.assert_close(converted, dict(plain.state_dict()))


@pytest.mark.parametrize("stage", [1, 3])
def test_windows_follow_the_script_and_a_model_is_initialized_again(ranks, tmp_path, stage):
    ranks(2).run(windows, stage, tmp_path)


def fragments(stage):
    utils, plain, model = deepspeed.utils, seeded(Regression), seeded(Regression)
    reference = torch.optim.AdamW(plain.parameters(), lr=0.01, weight_decay=0.1)
    optimizer = deepspeed.ops.adam.FusedAdam(model.parameters(), lr=0.01, weight_decay=0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config(stage))[0]
    ours, theirs = model.layers[0].weight, plain.layers[0].weight
    feed(engine, [0])
    plain_step(plain, reference, [0], 1)
    moment = reference.state[theirs]["exp_avg"]
    torch.testing.assert_close(utils.safe_get_full_optimizer_state(ours, "exp_avg"), moment)
    utils.safe_set_full_optimizer_state(ours, moment.mul_(-2), "exp_avg")
    utils.safe_set_full_fp32_param(ours, utils.safe_get_full_fp32_param(ours) + 1)
    utils.safe_set_local_fp32_param(ours, utils.safe_get_local_fp32_param(ours) / 2)
    theirs.data.add_(1).div_(2)
    feed(engine, [1], steps=False)
    utils.safe_set_full_grad(ours, utils.safe_get_full_grad(ours) * 3)
    engine.step()
    theirs.register_hook(lambda gradient: gradient * 3)
    plain_step(plain, reference, [1], 1)
    assert_same_weights(model, plain)
    with pytest.raises(ZfxError, match="has 2 elements"):
        utils.safe_set_full_fp32_param(ours, torch.ones(2))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_weights_gradients_and_moments_are_read_and_set(ranks, stage):
    ranks(2).run(fragments, stage)


def shared_optimizer():
    def pair():
        models = torch.nn.ModuleList([seeded(Regression), seeded(Regression)])
        return models, torch.optim.Adagrad(models.parameters(), lr=0.1, initial_accumulator_value=1.0)

    (plain, reference), (models, optimizer) = pair(), pair()
    zfx.compile(models[1], stage=1)
    engine = deepspeed.initialize(model=models[0], optimizer=optimizer, config=config(1, gradient_clipping=0.1))[0]
    rows = rows_for(0, 0)
    engine.backward(engine(rows) + 2 * models[1](rows))
    engine.step()
    (plain[0](rows) + 2 * plain[1](rows)).backward()
    assert engine.get_global_grad_norm() == pytest.approx(
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1).item()
    )
    reference.step()
    assert_same_weights(models[1], plain[1])


def test_clipping_spans_all_models_of_an_optimizer(ranks):
    ranks(2).run(shared_optimizer)


class FirstOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, student, teacher):
        return student + teacher.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def teacher_in_a_loss():
    teacher = deepspeed.initialize(model=seeded(Regression).eval(), config=config(3))[0]
    weight = teacher.module.layers[0].weight
    FirstOnly.apply(torch.ones((), requires_grad=True), weight.full_tensor()).backward()
    assert weight.grad is None


def test_a_teachers_full_weight_gets_no_gradient_if_the_loss_gives_none(ranks):
    ranks(2).run(teacher_in_a_loss)


def test_zero_to_fp32_converts_deepspeeds_own_checkpoints(tmp_path):
    convert = deepspeed.utils.zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict
    convert(job.HERE / "stage-3", tmp_path, safe_serialization=True)
    model, expected = zfx.compile(job.Model(1)), job.Model(2)
    zfx.load(tmp_path, model)
    deepspeed.utils.zero_to_fp32.load_state_dict_from_zero_checkpoint(expected, job.HERE / "stage-1")
    assert_same_weights(model, expected)


def test_every_listed_name_exists_and_any_other_names_a_remedy():
    for names in MODULES.values():
        for name, home in names.items():
            assert hasattr(importlib.import_module(home), name), name
    with pytest.raises(ZfxError, match=r"deepspeed\.init_inference is unsupported in zfx\. Call model\.generate"):
        deepspeed.init_inference  # noqa: B018
    assert zfx.ops.adam.FusedAdam is deepspeed.ops.adam.FusedAdam
