"""Stock Trainer, TRL and accelerate with DeepSpeed's options, against DDP. It runs under `zfx run --as-deepspeed`."""

import ctypes
import os
import re
import sys
import threading
from pathlib import Path

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import zfx
from tests.training import assert_same_weights
from tests.zfx.integrations.hf import jobs
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError

SAVED = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def config(stage, **more):
    return jobs.zero(stage, **{"reduce_bucket_size": "auto"} | more) | dict.fromkeys(BATCH, "auto")


def forget():
    """accelerate and transformers keep the last job's choice of DeepSpeed for the whole process."""
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    unset_hf_deepspeed_config()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def run(make, folder, resume=None, **changes):
    forget()
    trainer = make(folder, None, **changes)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer, jobs.logs(trainer, ("loss", "grad_norm", "eval_loss")), jobs.weights(trainer)


def assert_same(result, expected, tolerance=1e-4):
    assert len(result[1]["loss"]) == 4
    assert result[1] == {name: pytest.approx(values, rel=tolerance, abs=1e-6) for name, values in expected[1].items()}
    torch.testing.assert_close(result[2], expected[2], atol=tolerance, rtol=tolerance)


def assert_saved(trainer, folder, load):
    trainer.save_model(folder)
    trainer.accelerator.wait_for_everyone()
    weights = jobs.weights(trainer)
    forget()
    torch.testing.assert_close(load(folder).state_dict(), weights, rtol=0, atol=0)


def trainer_saves_and_resumes(folder):
    changes = SAVED | {"eval_strategy": "steps", "eval_steps": 4}
    expected = run(jobs.make_trainer, folder / "ddp", **changes)
    result = run(jobs.make_trainer, folder, deepspeed=config(1), **changes)
    assert_same(result, expected)
    assert isinstance(result[0].deepspeed.basic_optimizer, zfx.optim.AdamW)
    assert_saved(result[0], folder / "final", transformers.AutoModelForCausalLM.from_pretrained)
    offloaded = config(2, offload_optimizer={"device": "cpu"})
    resumed = run(jobs.make_trainer, folder / "2", folder / "checkpoint-2", deepspeed=offloaded, **changes)
    assert torch.allclose(torch.tensor(resumed[1]["loss"]), torch.tensor(expected[1]["loss"]), rtol=1e-4)
    split = {"deepspeed": config(0) | {"tensor_parallel": {"autotp_size": 2}}, "per_device_train_batch_size": 4}
    resumed = run(jobs.make_trainer, folder / "0", folder / "checkpoint-2", **split, **SAVED)
    torch.testing.assert_close(resumed[2], expected[2], atol=1e-4, rtol=1e-4)
    assert resumed[0].deepspeed.get_batch_info() == (8, 4, 2) and Engine.of(resumed[0].model).layout.inner
    assert_saved(resumed[0], folder / "final", transformers.AutoModelForCausalLM.from_pretrained)
    resumed = run(jobs.make_trainer, folder / "3", folder / "checkpoint-2", deepspeed=config(3), **changes)
    torch.testing.assert_close(resumed[2], expected[2], atol=1e-4, rtol=1e-4)
    assert resumed[0].evaluate()["eval_loss"] == pytest.approx(expected[1]["eval_loss"][0], rel=1e-4)
    assert_saved(resumed[0], folder / "final", transformers.AutoModelForCausalLM.from_pretrained)


def sft_with_lora(folder):
    expected = run(jobs.make_sft_trainer, folder / "ddp", lora=True, **SAVED)
    result = run(jobs.make_sft_trainer, folder, lora=True, deepspeed=config(3), **SAVED)
    assert_same(result, expected)
    assert not (opaque := zfx.explain(result[0].model).opaque), opaque
    assert_saved(result[0], folder / "final", lambda path: peft.PeftModel.from_pretrained(jobs.make_model(), path))


def dpo(folder):
    changes = {"max_steps": 4, "sync_ref_model": True, "ref_model_sync_steps": 2}
    result = run(jobs.make_dpo_trainer, folder, deepspeed=config(3), **changes)
    assert not any(bucket.trainable for bucket in Engine.of(result[0].ref_model.module).layout.buckets)
    assert_same(result, run(jobs.make_dpo_trainer, folder, **changes), 1e-3)


def grpo(folder):
    expected = run(jobs.make_grpo_trainer, folder, max_steps=4)
    assert_same(run(jobs.make_grpo_trainer, folder, deepspeed=config(3), max_steps=4), expected, 1e-3)


def distillation(folder):
    changes = {"max_steps": 4, "optim": "sgd", "learning_rate": 0.1}
    expected = run(jobs.make_distillation_trainer, folder, **changes)
    assert_same(run(jobs.make_distillation_trainer, folder, deepspeed=config(3), **changes), expected)


def a_second_trainer_trains_what_one_has_evaluated(folder):
    sections = {
        "optimizer": {"type": "SGD", "params": {"lr": "auto", "momentum": 0.9, "weight_decay": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
    }

    def trainer(model=None):
        forget()
        return jobs.make_trainer(folder, None, model, deepspeed=config(3) | sections, max_steps=4)

    (fresh := trainer()).train()
    evaluated = trainer()
    evaluated.evaluate()
    with pytest.raises(ZfxError, match="make a new Trainer"):  # transformers prepares no second engine.
        evaluated.train()
    (second := trainer(evaluated.model)).train()
    torch.testing.assert_close(jobs.weights(second), jobs.weights(fresh))


def own_memory():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def from_pretrained_holds_no_whole_model(folder):
    forget()
    shape = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 12}
    path = jobs.pretrained(folder, **shape)
    size = Path(path, "model.safetensors").stat().st_size
    arguments = transformers.TrainingArguments(**jobs.arguments(folder, deepspeed=config(3)))
    ctypes.CDLL(None).malloc_trim(0)  # Or the model would fit into what was freed.
    samples, done = [own_memory()], threading.Event()

    def sample():
        while not done.wait(0.005):
            samples.append(own_memory())

    (sampler := threading.Thread(target=sample, daemon=True)).start()
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    done.set()
    sampler.join()
    assert max(*samples, own_memory()) - samples[0] < size / 3, (max(samples) - samples[0], size)
    saved = safetensors.torch.load_file(Path(path, "model.safetensors"))
    assert torch.equal(model.model.layers[-1].mlp.up_proj.weight, saved["model.layers.11.mlp.up_proj.weight"])
    del arguments


def plugin(folder):
    def train(stage):
        forget()
        accelerate.PartialState(cpu=True)
        choice = {"deepspeed_plugin": accelerate.DeepSpeedPlugin(zero_stage=stage, gradient_clipping=0.0)}
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, **(choice if stage else {"cpu": True}))
        torch.manual_seed(0)
        model, loader = torch.nn.Linear(3, 3), torch.utils.data.DataLoader(torch.randn(16, 3), batch_size=2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
        for epoch in range(2):
            for rows in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(rows).square().mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            if stage and epoch == 0:
                accelerator.save_state(folder / str(stage))
                with torch.no_grad():
                    accelerator.unwrap_model(model).weight.zero_()
                accelerator.load_state(folder / str(stage))
        return accelerator.unwrap_model(model)

    expected = train(0)
    for stage in (1, 2, 3):
        assert_same_weights(train(stage), expected)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name](Path(sys.argv[1], name))
        print(f"passed {name}", flush=True)  # In one piece, or the ranks' words mix.
