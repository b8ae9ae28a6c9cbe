"""The host's work in a GPU step, as rank 0 of `world_size` on the stub driver, where kernels take no time. The model is
a narrow Llama, since its width doesn't matter to the host. zfx has a bucket for each block, as FSDP2 has. `plain` is
the unsharded model, and is not counted as a peer. The systems take turns, step by step.
"""

import contextlib
import cProfile
import functools
import pstats
import time

import torch

from benchmarks.harness import systems
from benchmarks.harness.job import Case, Figures, Job, is_ours, needs_stub
from benchmarks.harness.results import Results
from benchmarks.harness.tables import count, share, spread, table
from tests.cuda.jobs import llama, rank_0_of, text
from tests.cuda.log import logged

STEPS: dict[str, tuple[systems.Step, Figures]] = {}


@functools.cache
def join(world_size: int) -> contextlib.ExitStack:
    """For the life of the process."""
    (stack := contextlib.ExitStack()).enter_context(rank_0_of(world_size))
    return stack


def build(system: str, case: Case, tokens: torch.Tensor) -> tuple[systems.Step, Figures]:
    """The step, and its counts."""
    model = llama(case.layers, use_cache=False).bfloat16()
    options = {"bucket_size": sum(p.numel() for p in model.model.layers[0].parameters())} if is_ours(system) else {}
    step = systems.torch_stepper(model.cuda()) if system == "plain" else systems.build(system, model, case, **options)
    for _ in range(3):
        step(tokens)
    with logged() as log:
        step(tokens)
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profile:
        step(tokens)
    return step, {"python_calls": pstats.Stats(profile).total_calls, "launches": len(log.launches())}


def measure(system: str, case: Case) -> Figures:
    join(case.world_size)
    tokens = text()["input_ids"]
    if system not in STEPS:
        STEPS[system] = build(system, case, tokens)
    step, counts = STEPS[system]
    start = time.process_time()
    step(tokens)
    return {"cpu_seconds": time.process_time() - start} | counts


def report(runs: Results) -> list:
    columns = {"CPU time, ms": spread("cpu_seconds", 1e-3), "over FSDP2's": share("cpu_seconds", ["fsdp2"])}
    return [table(runs, columns | {"Python calls": count("python_calls"), "launches": count("launches")})]


JOB = Job(
    measure,
    report,
    {"systems": ["zfx", "zfx-fused", "fsdp2", "plain"], "device": "cuda", "ranks": 0, "rounds": 15}
    | {"world_size": 8, "stage": 3, "layers": 32},
    quick={"layers": 1},
    shared=True,
    prepare=needs_stub,
)
