"""The host's work in a GPU step: CPU time, Python calls and launches of zfx, FSDP2 and the plain model.

    make test-cuda
    .venv/cuda-2.14.1/bin/python -m tests.cuda.stub -m benchmarks.host --out host.json

It runs on the stub driver, where kernels take no time, so a step is all host time. The model is a narrow Llama in bf16
with clipping and AdamW: its width doesn't matter to the host. The systems take turns, step by step.
"""

import argparse
import cProfile
import json
import os
import pstats
import statistics
import sys
import time
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.cuda.jobs import Training, llama, rank_0_of, text
from tests.cuda.log import logged
from tests.cuda.stub import VARIABLE

SYSTEMS = ("plain", "fsdp2", "zfx", "zfx-fused")


def build(system: str, layers: int, stage: int, ranks: int) -> Training:
    model = llama(layers)
    if system.startswith("zfx"):
        block = sum(parameter.numel() for parameter in model.model.layers[0].parameters())
        return Training(model, stage=stage, fuse=system == "zfx-fused", bucket_size=block)  # one for each, as FSDP2
    job = Training(model)
    if system == "fsdp2":
        how = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16), "reshard_after_forward": stage == 3}
        mesh = init_device_mesh("cuda", (ranks,))
        for module in (*model.float().model.layers, model):
            fully_shard(module, mesh=mesh, **how)
        job.optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def clip(*_: object) -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    job.optimizer.register_step_pre_hook(clip)
    return job


def counts(job: Training, batch: dict, profile_to: Path | None) -> dict[str, int]:
    with logged() as log:
        job.step(batch)
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profile:
        job.step(batch)
    if profile_to:
        profile.dump_stats(profile_to)
    calls = pstats.Stats(profile).total_calls
    return {"python_calls": calls, "launches": len(log.launches()), "events": len(log.of("record"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    for flag, default in {"layers": 32, "stage": 3, "ranks": 8, "steps": 15}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--out", type=Path, help="a file for the results, as JSON")
    parser.add_argument("--profiles", type=Path, help="a folder for each system's cProfile of a step")
    args = parser.parse_args()
    if VARIABLE not in os.environ:
        sys.exit("This needs the stub driver: python -m tests.cuda.stub -m benchmarks.host")

    batch, times, results = text(), {system: [] for system in args.systems}, {}
    with rank_0_of(args.ranks):
        jobs = {system: build(system, args.layers, args.stage, args.ranks).warm_up(batch) for system in args.systems}
        for _ in range(args.steps):
            for system, job in jobs.items():
                start = time.process_time()
                job.step(batch)
                times[system].append(1e3 * (time.process_time() - start))
        for system, job in jobs.items():
            low, median, high = statistics.quantiles(times[system])
            results[system] = {"cpu_ms": median, "cpu_ms_quartiles": [low, high]}
            results[system] |= counts(job, batch, args.profiles and args.profiles / system)

    print("| system | CPU ms | quartiles | / FSDP2's | Python calls | launches | events |\n" + "|---" * 7 + "|")
    for system, row in results.items():
        share = f"{row['cpu_ms'] / results['fsdp2']['cpu_ms']:.2f}" if "fsdp2" in results else ""
        spread = "{:.0f} to {:.0f}".format(*row["cpu_ms_quartiles"])
        numbers = (f"{row[key]:,}" for key in ("python_calls", "launches", "events"))
        print(f"| {system}", f"{row['cpu_ms']:.0f}", spread, share, *numbers, sep=" | ", end=" |\n")
    if args.out:
        job = {key: getattr(args, key) for key in ("layers", "stage", "ranks", "steps")}
        args.out.write_text(json.dumps({"torch": torch.__version__, **job, "systems": results}, indent=1))


if __name__ == "__main__":
    main()
