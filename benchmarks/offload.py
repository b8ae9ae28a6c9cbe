"""Measures NVMe offload on a model of Qwen2.5-0.5B's shape, and how often an ample budget gathers weights.

    python benchmarks/offload.py [nvme] [gathers] [--dir FOLDER] [--steps N]

Each run has a process of its own, so that its peak resident memory is its own. Bytes on disk are the kernel's count.
The exit status is 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import zfx
from zfx.runtime.device.huge_pages import empty_on_host
from zfx.runtime.memory.disk import DiskFolder

QWEN = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
}
SMALL = QWEN | {"hidden_size": 224, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 2048}
TOKENS, MICRO_BATCHES = 128, 4
GIB = 2**30
RESIDENT_TARGET, STEP_TARGET = 2.5 * GIB, 1.25


class Run(NamedTuple):
    seconds: float
    resident: int
    read: float
    written: float
    losses: list[float]


def build(shape: dict[str, int], **options: Any) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    import transformers

    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**shape, tie_word_embeddings=True))
    model.config.use_cache = False
    zfx.compile(model, stage=3, precision="bf16", grad_dtype="bf16", **options)
    return model, zfx.optim.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0)


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, micro_batches: int = 1) -> float:
    tokens = torch.randint(0, 2048, (1, TOKENS), generator=torch.Generator().manual_seed(1))
    for _ in range(micro_batches):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def disk_bytes() -> tuple[int, int]:
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["read_bytes"]), int(counters["write_bytes"])


def train(steps: int, options: dict[str, Any]) -> Run:
    model, optimizer = build(QWEN, **options)
    losses, times = [step(model, optimizer)], []
    before = disk_bytes()
    for _ in range(steps):
        start = time.perf_counter()
        losses.append(step(model, optimizer))
        times.append(time.perf_counter() - start)
    read, written = ((after - earlier) / steps for after, earlier in zip(disk_bytes(), before, strict=True))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Run(statistics.median(times), resident, read, written, losses)


def disk_speed(folder: str) -> tuple[float, float]:
    """Bytes a second for reading and for overwriting 2 GiB, in direct, sequential requests of 16 MiB."""
    file, block = DiskFolder(folder).create("speed", 2 * GIB), empty_on_host(16 << 20, torch.uint8).random_()

    def sweep(move: Callable[[int, torch.Tensor], None]) -> float:
        start = time.perf_counter()
        for offset in range(0, file.nbytes, len(block)):
            move(offset, block)
        return file.nbytes / (time.perf_counter() - start)

    sweep(file.write)  # The first write to a block also allocates it.
    return sweep(file.read), sweep(file.write)


def in_processes(function: Callable[..., Any], *calls: tuple) -> list[Any]:
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("spawn")) as pool:
        return [future.result() for future in [pool.submit(function, *call) for call in calls]]


def nvme(folder: str, steps: int) -> bool:
    (plain,) = in_processes(train, (steps, {}))
    options = {"offload_optimizer": "nvme", "offload_params": "nvme", "offload_dir": folder}
    (offloaded,) = in_processes(train, (steps, options))
    reading, writing = disk_speed(folder)
    moving = offloaded.read / reading + offloaded.written / writing
    ratio = offloaded.seconds / max(plain.seconds, moving)
    print("| run | step, s | peak resident, GiB | losses |\n|---|---|---|---|")
    for name, run in (("no offload", plain), ("NVMe", offloaded)):
        losses = ", ".join(f"{loss:.3f}" for loss in run.losses)
        print(f"| {name} | {run.seconds:.2f} | {run.resident / GIB:.2f} | {losses} |")
    print(
        f"\nA step reads {offloaded.read / 1e9:.2f} GB and writes {offloaded.written / 1e9:.2f} GB. At the disk's "
        f"{reading / 1e9:.2f} and {writing / 1e9:.2f} GB/s that takes {moving:.2f} s.\n"
        f"Resident: {offloaded.resident / GIB:.2f} GiB (target: under {RESIDENT_TARGET / GIB}). "
        f"Step: {ratio:.2f}x the larger of disk time and the plain step (target: at most {STEP_TARGET}).\n"
    )
    agree = torch.allclose(torch.tensor(offloaded.losses), torch.tensor(plain.losses), rtol=1e-3)
    return agree and offloaded.resident < RESIDENT_TARGET and ratio <= STEP_TARGET


def count_gathers(rank: int, store: str) -> list[float]:
    """Gathers in one optimizer step for each bucket, as the profiler sees them, without and with a budget."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    counts = []
    for budget in (None, "8GiB"):
        model, optimizer = build(SMALL, memory_budget=budget)
        step(model, optimizer, MICRO_BATCHES)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step(model, optimizer, MICRO_BATCHES)
        # A bucket's ranges end in its module's name, and a phase's, such as the whole update, don't.
        names = Counter(event.name.split()[0] for event in profile.events() if " " in event.name)
        counts.append(names["zfx::all_gather"] / names["zfx::update"])
    dist.barrier()
    dist.destroy_process_group()
    return counts


def gathers() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        (without, ample), _ = in_processes(count_gathers, *((rank, os.path.join(folder, "store")) for rank in (0, 1)))
    print(
        f"Gathers per bucket and optimizer step, at stage 3 on 2 ranks with {MICRO_BATCHES} micro-batches: "
        f"{without:.2f} without a budget, {ample:.2f} with an ample one (target: 1)."
    )
    return ample == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="nvme|gathers", help="default: both")
    parser.add_argument("--dir", default=tempfile.gettempdir(), help="a folder on the disk to use, with 9 GB free")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one that warms up")
    arguments = parser.parse_args()
    parts = {"nvme": lambda: nvme(arguments.dir, arguments.steps), "gathers": gathers}
    if arguments.steps < 1 or not set(arguments.parts) <= parts.keys():
        parser.error("the parts are nvme and gathers, and --steps is at least 1")
    met = [parts[name]() for name in arguments.parts or parts]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
