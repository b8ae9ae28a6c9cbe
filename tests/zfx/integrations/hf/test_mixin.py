"""Trainer and SFTTrainer on zfx, against the same trainers on DDP."""

import contextlib
import functools
import io
import json
import re

import peft
import pytest
import safetensors.torch
import torch
import transformers

import zfx
from tests.ranks import fresh_ranks
from tests.zfx.integrations.hf import jobs
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError

EVALUATED = {"eval_strategy": "epoch"}
SAVED = {"save_strategy": "steps", "save_steps": 2}


@pytest.fixture(scope="module")
def pair():
    """Accelerate keeps process-wide state, so these ranks aren't shared with other tests."""
    with fresh_ranks(2) as group:
        yield group


def run(make, folder, zero_config, resume=None, **changes):
    trainer = make(folder, zero_config, **changes)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return jobs.logs(trainer), jobs.weights(trainer)


@pytest.fixture(scope="module")
def on_ddp(pair, tmp_path_factory):
    @functools.cache
    def result(make, **changes):
        return pair.run(run, make, tmp_path_factory.mktemp("ddp"), None, **changes)[0]

    return result


def assert_same(result, expected, tolerance=1e-4):
    (logs, weights), (expected_logs, expected_weights) = result, expected
    assert len(logs["loss"]) == 6
    assert logs == {name: pytest.approx(values, rel=tolerance, abs=0) for name, values in expected_logs.items()}
    torch.testing.assert_close(weights, expected_weights, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("zero_config", "changes"),
    [
        (jobs.zero(0), {}),
        (jobs.zero(1), {}),
        (jobs.zero(2, offload_optimizer={"device": "cpu"}), {}),
        (jobs.zero(3), {}),
        (jobs.zero(2), {"optim": "sgd", "max_grad_norm": 0.0, "lr_scheduler_type": "polynomial"}),
        (jobs.zero(3, offload_param={"device": "cpu"}), {"optim": "adagrad", "weight_decay": 0.5}),
    ],
    ids=["0", "1", "2-offload", "3", "2-sgd-unclipped", "3-offload-adagrad"],
)
def test_trainer_logs_what_it_logs_on_ddp(pair, on_ddp, tmp_path, zero_config, changes):
    result = pair.run(run, jobs.make_trainer, tmp_path, zero_config, **changes)[0]
    assert_same(result, on_ddp(jobs.make_trainer, **changes))
    assert min(result[0]["grad_norm"]) > 0.5  # So clipping matters.


def optimizers_by_name(folder):
    found = {}
    for name in ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "paged_adamw_32bit"):
        found[name] = type(jobs.make_trainer(folder, jobs.zero(2), optim=name).create_optimizer())
    for name in ("lion_8bit", "adamw_torch_4bit"):
        with pytest.raises(OptionError, match=r"has no equal in zfx\.optim"):
            jobs.make_trainer(folder, jobs.zero(2), optim=name).create_optimizer()
    return found


def test_8_bit_names_give_adamw8bit(pair, on_ddp, tmp_path):
    for library in ("bitsandbytes", "torchao"):
        pytest.importorskip(library)
    assert list(pair.run(optimizers_by_name, tmp_path)[0].values()) == [zfx.optim.AdamW8bit] * 4 + [zfx.optim.AdamW]
    logs = pair.run(run, jobs.make_trainer, tmp_path, jobs.zero(3), optim="paged_adamw_8bit")[0][0]
    assert logs["loss"] == pytest.approx(on_ddp(jobs.make_trainer)[0]["loss"], rel=0.01)


def test_a_resumed_run_equals_an_unbroken_one(pair, on_ddp, tmp_path):
    warmup = {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}
    config = jobs.zero(2) | {"scheduler": warmup}
    changes = SAVED | {"warmup_steps": 2, "model": jobs.make_model(attention_dropout=0.2)}
    unbroken = pair.run(run, jobs.make_trainer, tmp_path, config, **changes)[0]
    assert unbroken[0]["learning_rate"] == pytest.approx([0, 0, 0.01, 0.01, 0.0075, 0.005])
    resumed = pair.run(run, jobs.make_trainer, tmp_path, config, tmp_path / "checkpoint-4", **changes)[0]
    assert_same(resumed, unbroken, tolerance=0)


def test_a_run_resumes_on_another_world_size_and_stage_and_from_ddp(pair, tmp_path):
    unbroken = pair.run(run, jobs.make_trainer, tmp_path / "ddp", None, **SAVED)[0]
    from_ddp = pair.run(run, jobs.make_trainer, tmp_path, jobs.zero(3), tmp_path / "ddp/checkpoint-2", **SAVED)[0]
    assert_same(from_ddp, unbroken)
    with fresh_ranks(1) as alone:
        checkpoint = tmp_path / "checkpoint-4"
        [resumed] = alone.run(run, jobs.make_trainer, tmp_path, jobs.zero(1), checkpoint, per_device_train_batch_size=4)
    assert_same(resumed, unbroken)


class Classifier(torch.nn.Module):
    """No transformers class, and a loss that the Trainer must divide by the length of each window."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(len(jobs.WORDS), 6), torch.nn.Linear(6, len(jobs.WORDS))

    def forward(self, input_ids, labels):
        return {"loss": 5 * torch.nn.functional.cross_entropy(self.head(self.embed(input_ids)).mT, labels)}


def plain_module(folder, zero_config, own_optimizer):
    torch.manual_seed(0)
    model = Classifier()
    optimizers = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), None
    keywords = {"optimizers": optimizers} if own_optimizer else {"model_init": lambda: Classifier()}
    trainer = jobs.make_trainer(folder, zero_config, model, keywords)
    if zero_config:  # A plain Trainer that has evaluated no longer wraps the model in DDP.
        trainer.evaluate()
    trainer.train()
    trainer.train()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    return jobs.logs(trainer), safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize("own_optimizer", [True, False], ids=["own optimizer", "model_init"])
def test_a_plain_module_trains_and_saves_as_on_ddp(pair, tmp_path, own_optimizer):
    config = jobs.zero(3, reduce_bucket_size="auto")
    assert_same(*(pair.run(plain_module, tmp_path, zero_config, own_optimizer)[0] for zero_config in (config, None)))


class Spoil(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 5:
            with torch.no_grad():
                model.model.norm.weight.mul_(20)


def best_model_saved_and_generating(folder, stage, save_only_model):
    changes = SAVED | {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    trainer = jobs.make_trainer(
        folder, jobs.zero(stage), keywords={"callbacks": [Spoil()]}, save_only_model=save_only_model, **changes
    )
    trainer.train()
    losses = jobs.logs(trainer)["eval_loss"]
    assert losses[-1] > 2 * min(losses)
    assert trainer.evaluate()["eval_loss"] == min(losses)
    trainer.save_model(folder / "final")
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder / "final")
    torch.testing.assert_close(plain.state_dict(), jobs.weights(trainer), rtol=0, atol=0)
    assert plain.lm_head.weight is plain.model.embed_tokens.weight

    rows = jobs.token_rows(5, seed=2)
    tokens = torch.stack([row["input_ids"] for row in rows])
    torch.testing.assert_close(torch.tensor(trainer.predict(rows).predictions), plain(tokens).logits)
    length = {"max_new_tokens": 2 + trainer.args.process_index}
    assert torch.equal(trainer.model.generate(tokens, **length), plain.generate(tokens, **length))


@pytest.mark.parametrize(("stage", "save_only_model"), [(1, True), (3, False)])
def test_the_best_model_is_loaded_saved_and_generates(pair, tmp_path, stage, save_only_model):
    pair.run(best_model_saved_and_generating, tmp_path, stage, save_only_model)


def saved_before_training(folder):
    for stage in range(4):
        trainer = jobs.make_trainer(folder, jobs.zero(stage), jobs.make_model(torch.bfloat16), bf16=True)
        trainer.create_optimizer()
        trainer.save_model(folder / str(stage))
        plain = transformers.AutoModelForCausalLM.from_pretrained(folder / str(stage))
        torch.testing.assert_close(plain.state_dict(), jobs.make_model(torch.bfloat16).state_dict(), rtol=0, atol=0)


def test_save_model_keeps_the_models_dtype_at_every_stage(pair, tmp_path):
    pair.run(saved_before_training, tmp_path)


def lora_saved(folder):
    trainer = jobs.make_sft_trainer(folder, jobs.zero(3), lora=True, **SAVED)
    trainer.train()
    plain = peft.PeftModel.from_pretrained(jobs.make_model(), folder / "checkpoint-6")
    torch.testing.assert_close(plain.state_dict(), jobs.weights(trainer), rtol=0, atol=0)
    assert not (folder / "checkpoint-6/model.safetensors").exists()
    saved = json.loads((folder / "checkpoint-6/zfx/zfx-checkpoint.json").read_text())["parameters"]
    assert saved and all("lora_" in name for name in saved)
    return jobs.logs(trainer), jobs.weights(trainer)


def test_sft_with_lora_equals_ddp_and_saves_the_adapter(pair, on_ddp, tmp_path):
    assert_same(pair.run(lora_saved, tmp_path)[0], on_ddp(jobs.make_sft_trainer, lora=True))


def compiled_sft(folder):
    trainer = jobs.make_sft_trainer(folder, jobs.zero(2), **EVALUATED)
    trainer.train()
    assert not (opaque := zfx.explain(trainer.model).opaque), opaque
    # For training and for evaluation, one trace for the first length and one for all others.
    [cache] = Engine.of(trainer.model)._caches.values()
    assert cache.traces_made <= 4
    return jobs.logs(trainer), jobs.weights(trainer)


def test_sft_with_checkpointing_and_varying_lengths_stays_compiled_and_equals_ddp(pair, on_ddp, tmp_path):
    result = pair.run(compiled_sft, tmp_path)[0]
    assert_same(result, on_ddp(jobs.make_sft_trainer, **EVALUATED))


def with_reference(make, folder, stage, **changes):
    trainer = make(folder, jobs.zero(stage), **changes)
    trainer.train()
    assert not any(parameter.requires_grad for parameter in trainer.ref_model.parameters())
    assert Engine.of(trainer.ref_model).shards_weights == (stage == 3)
    return jobs.logs(trainer), jobs.weights(trainer)


SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 2}


@pytest.mark.parametrize(
    ("make", "stage", "changes"),
    [(jobs.make_dpo_trainer, 2, SYNCED), (jobs.make_grpo_trainer, 3, {})],
    ids=["dpo-2", "grpo-3"],
)
def test_a_reference_model_is_frozen_and_sharded_and_gives_ddps_result(pair, on_ddp, tmp_path, make, stage, changes):
    assert_same(pair.run(with_reference, make, tmp_path, stage, **changes)[0], on_ddp(make, **changes), 1e-3)


PACKED = {"packing": True, "max_length": 20, "per_device_train_batch_size": 1, "max_steps": 6}


def packed_and_saved(folder):
    trainer = jobs.make_sft_trainer(folder, jobs.zero(3), **PACKED, **SAVED)
    trainer.train()
    trainer.save_model()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    chats_in_a_row = {len(lengths) for lengths in trainer.train_dataset["seq_lengths"]}
    assert chats_in_a_row >= {1, 2}  # The model takes another path for a row of one chat.
    return jobs.logs(trainer), dict(saved)


def test_sft_with_packing_at_stage_3_equals_ddp_and_is_saved(pair, on_ddp, tmp_path):
    assert_same(pair.run(packed_and_saved, tmp_path)[0], on_ddp(jobs.make_sft_trainer, **PACKED))


AUTO = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"),
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "initial_scale_power": 20, "hysteresis": 1},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
}


def printed(folder):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        jobs.make_trainer(folder, jobs.zero(1) | {"steps_per_print": 3, "wall_clock_breakdown": True}).train()
    return output.getvalue()


def test_the_configs_progress_lines_are_printed(pair, tmp_path):
    output = pair.run(printed, tmp_path)[0]
    assert re.findall(r"step=(\d) skipped=0", output) == ["3", "6"]
    timings = re.findall(r"forward=(.*)ms backward=(.*)ms step=(.*)ms", output)
    assert len(timings) == 6
    assert all(float(spent) > 0 for step in timings for spent in step)


def sixteen_bits(folder, **precision):
    (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(AUTO))
    trainer = jobs.make_trainer(folder, folder / f"{torch.distributed.get_rank()}.json", **precision)
    trainer.train()
    [group] = trainer.optimizer.param_groups
    assert (group["initial_lr"], group["eps"], group["weight_decay"]) == (0.01, 1e-5, 0.1)
    assert (trainer.zero_config.bucket_size, trainer.zero_config.train_batch_size) == (16 * 16, 8)
    return jobs.logs(trainer)


def test_auto_follows_the_arguments_in_bf16(pair, on_ddp, tmp_path):
    losses, expected = pair.run(sixteen_bits, tmp_path, bf16=True)[0]["loss"], on_ddp(jobs.make_trainer)[0]["loss"]
    assert losses == pytest.approx(expected, rel=0.01)
    assert losses[0] != pytest.approx(expected[0], rel=1e-6)


def test_the_scheduler_waits_while_fp16_overflows(pair, tmp_path):
    logs = pair.run(sixteen_bits, tmp_path, fp16=True)[0]
    applied = torch.tensor(logs["grad_norm"]).isfinite().tolist()
    assert any(applied[:-1]) and not applied[0]
    assert logs["learning_rate"] == pytest.approx([0.01 * (1 - sum(applied[:step]) / 6) for step in range(6)])


def refusals(folder):
    with pytest.raises(OptionError, match="needs zero_config="):
        jobs.ZeroTrainer(jobs.make_model())
    with pytest.raises(OptionError, match=r"gradient_clipping is 2.*max_grad_norm is 0\.5"):
        jobs.make_trainer(folder, {"gradient_clipping": 2})
    with pytest.raises(OptionError, match="auto_find_batch_size can't be used"):
        jobs.make_trainer(folder, jobs.zero(1), auto_find_batch_size=True)
    with pytest.raises(OptionError, match="ZeroMixin must come first"):
        type("Backwards", (transformers.Trainer, zfx.hf.ZeroMixin), {})
    trainer = jobs.make_trainer(folder, jobs.zero(1))
    trainer.create_optimizer()
    (folder / "file").touch()
    with pytest.raises((OSError, zfx.errors.ZfxError), match="Not a directory"):
        trainer.save_model(folder / "file/model")


def test_misuse_is_refused_on_every_rank(pair, tmp_path):
    pair.run(refusals, tmp_path)
