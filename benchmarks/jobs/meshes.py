"""`zfx.plan`'s **simulated** step time beside the measured one, for a Llama and a Qwen3-MoE with random weights and
tokens. Each rank, or each group that shares a batch, is given one sequence. Places rank the meshes by tokens a second.
The ranks share one [capped link](#slow-link), so the profile gives each an equal part of the cap. Its other rates are
measured before any model is built, on all ranks at once: a square matmul, an addition of large tensors, an addition of
single numbers, and an all-reduce of one. Nothing is fitted to the steps.
"""

import functools
import itertools
import json
import math
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import zfx
from benchmarks.harness import models, systems
from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.measure import now, train
from benchmarks.harness.results import Results, Run
from benchmarks.harness.tables import MIB, Cell, count, median, spread, table
from zfx.options import MESH_AXES
from zfx.runtime.device import cpu_matmul

SIDE, ELEMENTS = 1024, 1 << 24
STAGES = ["shard=2 stage=2", "shard=2 stage=3"]
DENSE = [*STAGES, "context=2 stage=2", "context=2 stage=3", "tensor=2 stage=3"]
SPARSE = [*STAGES, "shard=2 expert_parallel=2 stage=3", "context=2 stage=3"]
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 128}


def seconds_of(work: Callable[[], object], times: int) -> float:
    samples = []
    for _ in range(7):
        dist.barrier()
        start = now()
        for _ in range(times):
            work()
        samples.append((now() - start) / times)
    return statistics.median(samples)


@functools.cache
def rates() -> dict[str, float]:
    square, large, one = torch.randn(SIDE, SIDE), torch.zeros(3, ELEMENTS), torch.zeros(1)
    narrow, mm = square.bfloat16(), cpu_matmul.mm if torch.bfloat16 in cpu_matmul.widened_dtypes() else torch.mm
    return {
        "flops_16bit": 2 * SIDE**3 / seconds_of(lambda: mm(narrow, narrow), 3),
        "flops_32bit": 2 * SIDE**3 / seconds_of(lambda: torch.mm(square, square), 3),
        "memory_bandwidth": large.nbytes / seconds_of(lambda: torch.add(large[0], large[1], out=large[2]), 3),
        "launch_seconds": seconds_of(lambda: one + one, 1000),
        "link_latency": seconds_of(lambda: dist.all_reduce(one), 10) / math.ceil(math.log2(dist.get_world_size())),
    }


def simulate(model: Any, tokens: torch.Tensor, case: Case, options: dict[str, Any]) -> Figures:
    links = dict.fromkeys(("link_bandwidth", "network_bandwidth"), case.link_gbit * 1e9 / 8 / case.ranks)
    with tempfile.NamedTemporaryFile("w", suffix=".json") as profile:
        print(json.dumps({"base": "cpu"} | rates() | links), file=profile, flush=True)
        inputs = {"input_ids": tokens, "labels": tokens}
        report = zfx.plan(model, inputs, world_size=case.ranks, device=profile.name, precision="bf16", **options)
    return {"simulated_seconds": report._step.simulation.seconds, "planned_bytes": report.wire_bytes}


def measure(system: str, case: Case) -> Figures:
    figures, given = rates(), {name: int(size) for name, size in (word.split("=") for word in system.split())}
    mesh = {axis: given.pop(axis) for axis in MESH_AXES if axis in given}
    mates = mesh.get("context", 1) * mesh.get("tensor", 1)
    more = EXPERTS if case.kind == "qwen3_moe" else {}
    model = models.decoder(case.kind, case.layers, case.width, 3 * case.width, case.vocabulary, 8, 2, **more).bfloat16()
    batches = models.random_batches(case, dist.get_rank() // mates)
    figures = figures | simulate(model, batches[0], case, given | {"mesh": mesh})
    step = systems.build("zfx", model, Case(**vars(case), stage=given.pop("stage")), mesh=mesh, **given)
    return figures | {"tokens": case.tokens * case.ranks // mates} | train(step, batches, case)


def speed(run: Run, key: str) -> float:
    return run["tokens"] / run[key]


def rivals(run: Run) -> Results:
    return [other for other in map(run.beside, run.record["systems"]) if not other.error]


def place(key: str) -> Cell:
    return lambda run: str(1 + sum(map(speed(run, key).__lt__, (speed(other, key) for other in rivals(run)))))


def agreement(run: Run) -> str:
    """Of one case."""
    pairs = list(itertools.combinations(rivals(run), 2))
    alike = sum(len({speed(a, key) > speed(b, key) for key in ("seconds", "simulated_seconds")}) == 1 for a, b in pairs)
    return (
        f"- {run.case}: the rankings agree on {alike} of {len(pairs)} pairs. The profile has "
        f"{run['flops_16bit'] / 1e9:.0f} GFLOP/s in bf16, {run['memory_bandwidth'] / 1e9:.1f} GB/s of memory, "
        f"{run['launch_seconds'] * 1e6:.1f} µs a launch and {run['link_latency'] * 1e6:.0f} µs of latency."
    )


def report(runs: Results) -> list:
    columns = {
        "measured step, s": spread("seconds"),
        "simulated step, s": median("simulated_seconds"),
        "difference": lambda run: f"{run['simulated_seconds'] / run['seconds'] - 1:+.0%}",
        "measured tokens/s": lambda run: f"{speed(run, 'seconds'):,.0f}",
        "measured place": place("seconds"),
        "simulated place": place("simulated_seconds"),
        "sent, MiB": count("sent_bytes", MIB),
        "planned, MiB": count("planned_bytes", MIB),
    }
    cases = {run.case: run for run in runs if not run.error}
    return [table(runs, columns, system="mesh"), "\n".join(map(agreement, cases.values()))]


JOB = Job(
    measure,
    report,
    {"systems": DENSE, "own_network": True, "kind": "llama", "steps": 4}
    | {"layers": 4, "width": 512, "vocabulary": 4096, "tokens": 1024},
    cases={
        "llama-4-gbit": {"link_gbit": 4},
        "llama-1-gbit": {"link_gbit": 1},
        "moe-1-gbit": {"link_gbit": 1, "kind": "qwen3_moe", "systems": SPARSE},
    },
    quick={"layers": 1, "width": 64, "vocabulary": 256, "tokens": 32, "steps": 1},
    shared=True,
)
