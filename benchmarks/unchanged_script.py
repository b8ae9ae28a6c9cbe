"""Runs one unchanged TRL script on real DeepSpeed and on zfx, and compares curves, step time and peak memory.

python benchmarks/unchanged_script.py --stage 3 --out results.json

The script is `train` below. The only difference between the runs is the `zfx as-deepspeed` before torchrun. The systems
alternate, and a step's time is the median after the first steps, in which zfx traces.
"""

import argparse
import itertools
import json
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from step_launch import execute, rank_environment

LAUNCHERS = {"deepspeed": [], "zfx": [sys.executable, "-m", "zfx", "as-deepspeed"]}
WARM_UP, VOCABULARY = 3, 8192


def train(options: argparse.Namespace) -> None:
    import datasets
    import tokenizers
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter())

    on_gpu, times = options.device == "cuda", [time.perf_counter()]
    torch.manual_seed(0)
    shape = {"hidden_size": options.width, "intermediate_size": 4 * options.width, "num_hidden_layers": options.layers}
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), options.width // 64)
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=VOCABULARY, **shape, **heads))
    parameters = model.num_parameters()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<end>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
    rows = (
        2 + (torch.rand(256, options.length) ** 4 * (VOCABULARY - 2)).long()
    )  # Skewed, so there is something to learn.
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    args = trl.SFTConfig(
        output_dir=str(options.folder),
        deepspeed=dict.fromkeys(automatic, "auto")
        | {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": options.stage, "reduce_bucket_size": "auto"}},
        use_cpu=not on_gpu,
        bf16=options.precision == "bf16",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=options.steps,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_dict({"input_ids": rows.tolist()})
    trainer = trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, callbacks=[Clock()])
    times[0] = time.perf_counter()
    trainer.train()
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result = {
        "version": sys.modules["deepspeed"].__version__,
        "parameters": parameters,
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "seconds": [end - start for start, end in itertools.pairwise(times)],
        "peak_bytes": peak,
    }
    (options.folder / f"{args.process_index}.json").write_text(json.dumps(result))


def measure(system: str, options: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={options.ranks}"]
        command = [*LAUNCHERS[system], *torchrun, __file__, *sys.argv[1:], f"--folder={folder}"]
        execute(command, rank_environment(options.device, None), options.timeout)
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(options.ranks)]
    if ("zfx" in ranks[0]["version"]) != (system == "zfx"):
        raise SystemExit(f"The run on {system} imported deepspeed {ranks[0]['version']}.")
    step = statistics.median(ranks[0]["seconds"][WARM_UP:])
    return ranks[0] | {"step_seconds": step, "peak_bytes": max(rank["peak_bytes"] for rank in ranks)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    numbers = {"ranks": 2, "stage": 2, "steps": 10, "width": 384, "layers": 4, "length": 128, "rounds": 1}
    for name, default in (numbers | {"timeout": 600}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, help="a file for the results, as JSON")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps <= WARM_UP:
        parser.error(f"--steps must be above {WARM_UP}, since the first steps aren't timed")
    if options.folder:
        return train(options)

    runs: dict[str, list[dict]] = {system: [] for system in LAUNCHERS}
    for _, system in itertools.product(range(options.rounds), LAUNCHERS):
        runs[system].append(measure(system, options))
    print("step  DeepSpeed        zfx")
    for step, losses in enumerate(zip(*(results[0]["losses"] for results in runs.values()), strict=True), 1):
        print(f"{step:4}", *(f"{loss:10.5f}" for loss in losses))
    for system, results in runs.items():
        steps = ", ".join(f"{result['step_seconds']:.3f}" for result in results)
        first, peak = results[0]["seconds"][0], max(result["peak_bytes"] for result in results) / 2**20
        print(f"{system}: {steps} s a step, {first:.1f} s until the first ends, {peak:.0f} MiB at the peak")
    if options.out:
        settings = {name: getattr(options, name) for name in (*numbers, "precision", "device")}
        options.out.write_text(json.dumps({"settings": settings, "runs": runs}, indent=1) + "\n")


if __name__ == "__main__":
    main()
