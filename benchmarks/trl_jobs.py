"""Times whole runs of TRL's own trainers, compiling included, on zfx and its peers, with a chat data set's lengths.

    python benchmarks/trl_jobs.py --out results.json                   # 100 steps of each job on each system
    python benchmarks/trl_jobs.py --jobs lora --steps 30 --layers 2    # a quick look

The model is a Llama with random weights, and the words are random too, so nothing is downloaded.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

JOBS = ("padded", "packed", "lora", "dpo", "grpo")
SYSTEMS = ("zfx", "zfx-fused", "ddp", "fsdp2", "deepspeed")
VOCABULARY, BATCH, ACCUMULATED, WARM_UP = 4096, 4, 2, 10


def words(draw: random.Random, median: int) -> str:
    """Turns of a chat have roughly log-normal lengths."""
    length = min(max(round(draw.lognormvariate(0, 0.7) * median), 2), 4 * median)
    return "".join(f" w{draw.randrange(2, VOCABULARY)}" for _ in range(length))


def make_dataset(options: argparse.Namespace, job: str) -> Any:
    import datasets

    draw, answers = random.Random(0), {"dpo": ("chosen", "rejected"), "grpo": ()}.get(job, ("completion",))
    rows = range(options.steps * BATCH * ACCUMULATED * options.ranks)
    lengths = {"prompt": options.length // 3} | dict.fromkeys(answers, 2 * options.length // 3)
    return datasets.Dataset.from_list([{key: words(draw, median) for key, median in lengths.items()} for _ in rows])


def make_tokenizer() -> Any:
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w2"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0", eos_token="w1")


def make_model(options: argparse.Namespace) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=options.width,
        intermediate_size=3 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        pad_token_id=0,
        eos_token_id=1,
    )
    return transformers.LlamaForCausalLM(config)


def shard_by_hand(trainer: Any, stage: int) -> None:
    """Accelerate offers FSDP2 only on accelerators."""
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    model = trainer.model
    mesh = dist.init_device_mesh(trainer.args.device.type, (dist.get_world_size(),))
    for block in [module for module in model.modules() if type(module).__name__ == "LlamaDecoderLayer"]:
        fully_shard(block, mesh=mesh, reshard_after_forward=stage == 3)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    register_fsdp_forward_method(model, "generate")
    trainer.accelerator.prepare_model = lambda model, *args, **kwargs: model


def make_trainer(options: argparse.Namespace, job: str, system: str, folder: str) -> Any:
    import peft
    import trl

    arguments: dict[str, Any] = {
        "output_dir": folder,
        "use_cpu": options.device == "cpu",
        "bf16": options.bf16,
        "max_steps": options.steps,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATED if job == "lora" else 1,
        "gradient_checkpointing": job == "lora",
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    keywords: dict[str, Any] = {"train_dataset": make_dataset(options, job), "processing_class": make_tokenizer()}
    cls, config = trl.SFTTrainer, trl.SFTConfig
    if job == "packed":
        arguments |= {"packing": True, "max_length": 4 * options.length, "per_device_train_batch_size": 1}
    elif job == "lora":
        keywords["peft_config"] = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    elif job == "dpo":
        cls, config, keywords["ref_model"] = trl.DPOTrainer, trl.DPOConfig, make_model(options)
    elif job == "grpo":
        cls, config = trl.GRPOTrainer, trl.GRPOConfig
        arguments |= {"num_generations": 2, "max_completion_length": options.length // 4}
        keywords["reward_funcs"] = lambda completions, **_: [float(text.count("7")) for text in completions]
    zero = {"zero_optimization": {"stage": options.stage}}
    if system.startswith("zfx"):
        import zfx

        cls = type("Trainer", (zfx.hf.ZeroMixin, cls), {})
        keywords |= {"zero_config": zero | {"zfx": {"fuse": system == "zfx-fused"}}}
    elif system == "deepspeed":
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        arguments["deepspeed"] = zero | dict.fromkeys(automatic, "auto") | {"bf16": {"enabled": "auto"}}
    trainer = cls(make_model(options), args=config(**arguments), **keywords)
    if system == "fsdp2":
        shard_by_hand(trainer, options.stage)
    return trainer


def run_rank(options: argparse.Namespace) -> None:
    import transformers

    (job,), (system,), ends = options.jobs, options.systems, []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    trainer = make_trainer(options, job, system, options.folder)
    trainer.add_callback(Clock())
    start, work = time.perf_counter(), time.process_time()
    loss = trainer.train().training_loss
    steps = [end - begin for begin, end in zip([start, *ends], ends, strict=False)]
    result = {
        "seconds": ends[-1] - start,
        "cpu_seconds": time.process_time() - work,
        "median_step_seconds": statistics.median(steps[WARM_UP:] or steps),
        "loss": loss,
        "step_seconds": [round(step, 4) for step in steps],
    }
    if system.startswith("zfx"):
        import zfx

        report = zfx.explain(trainer.model)
        result |= {"opaque": list(map(str, report.opaque)), "report": str(report)}
    if trainer.is_world_process_zero():
        Path(options.folder, "result.json").write_text(json.dumps(result))


def run_job(options: argparse.Namespace, job: str, system: str) -> dict[str, Any]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": options.device}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={options.ranks}"]
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, __file__, *sys.argv[1:], "--jobs", job, "--systems", system, "--folder", folder]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            try:
                output = process.communicate(timeout=options.timeout)[0].decode(errors="replace")
            except subprocess.TimeoutExpired:
                process.terminate()  # The launcher ends its ranks.
                return {"error": f"no result after {options.timeout} s"}
        result = Path(folder, "result.json")
        errors = [line for line in output.splitlines() if line.startswith("[rank0]")] or output.splitlines()
        return json.loads(result.read_text()) if result.exists() else {"error": "\n".join(errors[-12:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=[s for s in SYSTEMS if s != "zfx-fused"])
    for name, default in {"steps": 100, "ranks": 2, "stage": 2, "layers": 4, "width": 256, "timeout": 1800}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--length", type=int, default=96, help="the median tokens of a prompt and its answer")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        return run_rank(options)
    results: dict[str, dict[str, Any]] = {job: {} for job in options.jobs}
    for job, runs in results.items():
        for system in options.systems:
            run = runs[system] = run_job(options, job, system)
            text = "{seconds:.1f} s, {median_step_seconds:.3f} s a later step, loss {loss:.4f}"
            print(f"{job:7}{system:10}", run["error"] if "error" in run else text.format(**run), flush=True)
            if options.out:
                options.out.write_text(json.dumps({"options": vars(options), "results": results}, default=str))
        seconds = {system: run["seconds"] for system, run in runs.items() if "seconds" in run}
        peers = [system for system in seconds if not system.startswith("zfx")]
        if peers and "zfx" in seconds:
            best = min(peers, key=seconds.__getitem__)
            print(f"{job:7}zfx is {seconds[best] / seconds['zfx']:.2f}x as fast as {best}, the fastest peer")


if __name__ == "__main__":
    main()
