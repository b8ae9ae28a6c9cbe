"""TRL's own trainers run whole, compiling included: padded SFT, packed SFT, LoRA with checkpointing and accumulation,
DPO with a reference model, and GRPO. zfx enters through `ZeroMixin`. The model is a small Llama with random weights.
The words are random too, and the turns have log-normal lengths, as a chat data set's do; `length` is the median of a
prompt with its answer. accelerate offers FSDP2 only on accelerators, so the job applies it to the trainer's model.
The systems take turns of 5 steps, and are frozen in between.
"""

import importlib.util
import random
import tempfile
from typing import Any

import tokenizers
import transformers

from benchmarks.harness import models, systems
from benchmarks.harness.job import Case, Figures, Job, is_ours
from benchmarks.harness.measure import now, peak_memory
from benchmarks.harness.ranks import give_way
from benchmarks.harness.results import Results
from benchmarks.harness.tables import median, speed, spread, table

VOCABULARY, BATCH, ACCUMULATED, WARM_UP, TURN = 4096, 4, 2, 10, 5


def prepare(case: Case) -> None:
    from trl import DPOTrainer, GRPOTrainer, SFTTrainer  # noqa: F401

    if importlib.util.find_spec("deepspeed"):  # accelerate would import it during the first step of any system
        import deepspeed  # noqa: F401


def words(draw: random.Random, median: int) -> str:
    """Turns of a chat have roughly log-normal lengths."""
    length = min(max(round(draw.lognormvariate(0, 0.7) * median), 2), 4 * median)
    return "".join(f" w{draw.randrange(2, VOCABULARY)}" for _ in range(length))


def make_dataset(case: Case) -> Any:
    import datasets

    draw, answers = random.Random(0), {"dpo": ("chosen", "rejected"), "grpo": ()}.get(case.task, ("completion",))
    rows = range(case.steps * BATCH * ACCUMULATED * case.ranks)
    lengths = {"prompt": case.length // 3} | dict.fromkeys(answers, 2 * case.length // 3)
    return datasets.Dataset.from_list([{key: words(draw, median) for key, median in lengths.items()} for _ in rows])


def make_tokenizer() -> Any:
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w2"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0", eos_token="w1")


def make_model(case: Case) -> Any:
    sizes = (case.layers, case.width, 3 * case.width, VOCABULARY)
    return models.decoder("llama", *sizes, use_cache=True, pad_token_id=0, eos_token_id=1)


def make_trainer(system: str, case: Case, folder: str) -> Any:
    import peft
    import trl

    arguments: dict[str, Any] = {
        "output_dir": folder,
        "use_cpu": case.device == "cpu",
        "bf16": case.bf16,
        "max_steps": case.steps,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATED if case.task == "lora" else 1,
        "gradient_checkpointing": case.task == "lora",
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    keywords: dict[str, Any] = {"train_dataset": make_dataset(case), "processing_class": make_tokenizer()}
    cls, config = trl.SFTTrainer, trl.SFTConfig
    if case.task == "packed":
        arguments |= {"packing": True, "max_length": 4 * case.length, "per_device_train_batch_size": 1}
    elif case.task == "lora":
        keywords["peft_config"] = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    elif case.task == "dpo":
        cls, config, keywords["ref_model"] = trl.DPOTrainer, trl.DPOConfig, make_model(case)
    elif case.task == "grpo":
        cls, config = trl.GRPOTrainer, trl.GRPOConfig
        arguments |= {"num_generations": 2, "max_completion_length": case.length // 4}
        keywords["reward_funcs"] = lambda completions, **_: [float(text.count("7")) for text in completions]
    zero = {"zero_optimization": {"stage": case.stage}}
    if is_ours(system):
        import zfx

        cls = type("Trainer", (zfx.hf.ZeroMixin, cls), {})
        keywords |= {"zero_config": zero | {"zfx": {"fuse": system == "zfx-fused"}}}
    elif system == "deepspeed":
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        arguments["deepspeed"] = zero | dict.fromkeys(automatic, "auto") | {"bf16": {"enabled": "auto"}}
    trainer = cls(make_model(case), args=config(**arguments), **keywords)
    if system == "fsdp2":
        from torch.distributed.fsdp import register_fsdp_forward_method

        systems.shard(trainer.model, case.stage, case.device)
        register_fsdp_forward_method(trainer.model, "generate")
        trainer.accelerator.prepare_model = lambda model, *args, **kwargs: model
    return trainer


def measure(system: str, case: Case) -> Figures:
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            nonlocal start
            steps.append(round(now(case.device) - start, 4))
            if len(steps) % TURN == 0:
                give_way()
            start = now(case.device)

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(system, case, folder)
        trainer.add_callback(Clock())
        steps, start = [], now(case.device)
        loss = trainer.train().training_loss
    return {
        "run_seconds": sum(steps),
        "first_seconds": steps[:WARM_UP],
        "seconds": steps[WARM_UP:] or steps[-1:],
        "peak_bytes": peak_memory(case.device),
        "loss": loss,
    }


def report(runs: Results) -> list:
    columns = {
        "whole run, s": spread("run_seconds"),
        "speed": speed("run_seconds"),
        f"a step after the first {WARM_UP}, ms": spread("seconds", 1e-3),
        "speed of that step": speed("seconds"),
        "mean loss": median("loss"),
    }
    return [table(runs, columns)]


JOB = Job(
    measure,
    report,
    {"systems": ["zfx", "ddp", "fsdp2", "deepspeed"], "stage": 2, "bf16": False, "steps": 100}
    | {"layers": 2, "width": 256, "length": 64},
    cases={task: {"task": task} for task in ("padded", "packed", "lora", "dpo", "grpo")},
    quick={"steps": 2, "layers": 1, "width": 32, "length": 16},
    prepare=prepare,
)
