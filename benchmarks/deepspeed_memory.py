"""Model state per rank for Qwen2.5-0.5B's shape under a DeepSpeed config: measured, planned and by ZeRO's formula.

python benchmarks/deepspeed_memory.py --ranks 4 --stages 1 2 3

Each figure is the fullest rank's after an update, with the gradients still held. State is the memory behind the
weights, gradients, masters and moments. All tensors adds the buffers that are kept for the next step. System is
the memory allocated on a GPU, or on a CPU what has become resident. The weights are random: nothing is downloaded.
"""

import argparse
import ctypes
import gc
import json
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import transformers
from step_launch import execute, rank_environment

import zfx
from zfx import torch_private
from zfx.engine.compiled_model import Engine
from zfx.integrations.deepspeed.config import read_config

SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "use_cache": False,
}
COLUMNS = ("formula", "planned state", "state", "all tensors", "system", "planned peak")
INTERPRETER_BYTES = 0.7e9


def config_for(stage: int) -> dict:
    return {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": stage}}


def empty_model() -> torch.nn.Module:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.Qwen2Config(**SHAPE), dtype=torch.bfloat16)


def inputs(length: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(SHAPE["vocab_size"], (1, length))
    return {"input_ids": tokens, "labels": tokens}


def kernel_figure(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+) kB", Path(file).read_text())[0]) * 1024


def system_bytes() -> int:
    gc.collect()
    if torch.cuda.is_available():
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    return kernel_figure("/proc/self/status", "RssAnon")


def storage_bytes(tensors: Iterable[torch.Tensor]) -> int:
    storages = (torch_private.local_tensor(tensor).untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def model_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    for master in model.parameters():
        yield from (master, master.grad, *optimizer.state[master].values())
    yield from (state.weight.tensor for state in Engine.of(model).store.states)


def all_tensors() -> Iterator[torch.Tensor]:
    """Found through the garbage collector, so that they owe nothing to zfx's own accounts."""
    return (item for item in gc.get_objects() if type(item) is torch.Tensor and not item.is_meta)


def measure(stage: int, length: int, folder: Path) -> None:
    model, start = empty_model(), system_bytes()
    engine, optimizer, *_ = zfx.initialize(model=model, config=config_for(stage))
    engine.backward(engine(**inputs(length)).loss)
    optimizer.step()  # engine.step() would also free the gradients.
    system = system_bytes() - start
    figures = [storage_bytes(model_state(model, optimizer)), storage_bytes(all_tensors()), system]
    (folder / f"{engine.global_rank}.json").write_text(json.dumps(figures))
    torch.distributed.barrier()


def run(stage: int, options: argparse.Namespace) -> list[int]:
    with tempfile.TemporaryDirectory() as name:
        launcher = [sys.executable, "-m", "zfx", "run", f"--num_gpus={options.ranks}", "--no_local_rank"]
        command = [*launcher, __file__, f"--stages={stage}", f"--length={options.length}", f"--folder={name}"]
        execute(command, rank_environment("cuda" if torch.cuda.is_available() else "cpu", None), 3600)
        ranks = [json.loads(path.read_text()) for path in Path(name).glob("*.json")]
    return [max(figures) for figures in zip(*ranks, strict=True)]


def compare(options: argparse.Namespace) -> None:
    print("GB per rank\nstage", *(f"{column:>13}" for column in COLUMNS), flush=True)
    for stage in options.stages:
        model, keywords = empty_model(), read_config(config_for(stage)).compile_options()
        plan = zfx.plan(model, inputs(options.length), world_size=options.ranks, **keywords)
        needed = options.ranks * (plan.peak_bytes + INTERPRETER_BYTES)
        if not torch.cuda.is_available() and needed > (free := kernel_figure("/proc/meminfo", "MemAvailable")):
            print(f"{stage:5}  not run: it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free", flush=True)
            continue
        sharded = (0, 12, 14, 16)[stage]
        formula = model.num_parameters() * (16 - sharded + sharded / options.ranks)
        sizes = (formula, plan.state_bytes, *run(stage, options), plan.peak_bytes)
        print(f"{stage:5}", *(f"{size / 1e9:13.3f}" for size in sizes), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2, 3], choices=range(4))
    parser.add_argument("--length", type=int, default=16, help="tokens in a micro-batch")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        measure(options.stages[0], options.length, options.folder)
    else:
        compare(options)


if __name__ == "__main__":
    main()
