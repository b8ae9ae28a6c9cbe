"""The activations of a Llama on one long sequence, in bf16 with `use_cache=False` and 4 query heads for each key head.
The same ranks hold the same state in each row, and only the size of the `context` axis differs. *Saved* is the growth
of the live tensors over a forward. *Peak* is the allocator's highest rise in that forward and its backward, which adds
to gradients that exist already. Both are the largest rank's. A ratio is N times a row's figure over that of
`context=1`, so 1 is an even split.
"""

from unittest import mock

import torch
import torch.distributed as dist

import zfx
from benchmarks.harness import models
from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.results import Results
from benchmarks.harness.tables import Cell, median, table
from tests.zfx.report.real_memory import growth_during, live_bytes
from zfx.runtime.device import huge_pages

WHOLE = "context=1"


def ways(system: str) -> int:
    return int(system.removeprefix("context="))


def measure(system: str, case: Case) -> Figures:
    model = models.decoder("llama", case.layers, case.width, case.width * 7 // 2, case.vocabulary, 4, 1)
    model = models.checkpointed(model) if case.checkpointing else model
    generator = torch.Generator().manual_seed(dist.get_rank() // ways(system))
    tokens, saved = torch.randint(case.vocabulary, (1, case.tokens), generator=generator), []

    def step() -> None:
        before = live_bytes()
        loss = model(input_ids=tokens, labels=tokens).loss
        saved.append(live_bytes() - before)
        loss.backward()

    # Mappings of their own would hide large buffers from the profiler.
    with mock.patch.object(huge_pages, "HUGE_PAGE", 1 << 62):
        mesh = {"shard": case.ranks // ways(system), "context": ways(system)}
        zfx.compile(model, stage=3, precision="bf16", mesh=mesh)
        step()
        return {"peak_bytes": growth_during(step), "saved_bytes": saved[-1]}


def ratio(key: str) -> Cell:
    return lambda run: f"{ways(run.system) * run[key] / run.beside(WHOLE)[key]:.2f}"


def report(runs: Results) -> list:
    saved = {"saved, MB": median("saved_bytes", 1e6), "saved, ratio": ratio("saved_bytes")}
    return [table(runs, saved | {"peak, MB": median("peak_bytes", 1e6), "peak, ratio": ratio("peak_bytes")}, "mesh")]


JOB = Job(
    measure,
    report,
    {"systems": [WHOLE, "context=2", "context=4"], "ranks": 4}
    | {"layers": 6, "width": 256, "vocabulary": 8000, "tokens": 8192},
    cases={"plain": {"checkpointing": False}, "checkpointing": {"checkpointing": True}},
    quick={"layers": 1, "width": 64, "vocabulary": 256, "tokens": 128},
)
