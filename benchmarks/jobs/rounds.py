"""One round of agreement between local ranks, beside gloo's all-gather of as many bytes, which is a ring. A sample is
the mean of 20. With more ranks than cores this measures the work of all ranks together, not the latency between hosts.
"""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.measure import now
from benchmarks.harness.results import Results
from benchmarks.harness.tables import count, speed, spread, table
from zfx.runtime.comm.rank_sync import RankSync
from zfx.runtime.comm.rounds import hops

REPEATS, NUMBERS = 20, 19


@functools.cache
def build(system: str) -> Callable[[], object]:
    if system == "zfx":
        return functools.partial(RankSync(dist.new_group()).together, "a round")
    rows = list(torch.zeros(dist.get_world_size(), NUMBERS, dtype=torch.int64))
    return functools.partial(dist.all_gather, rows, rows[0].clone())


def measure(system: str, case: Case) -> Figures:
    (run := build(system))()
    dist.barrier()
    start = now()
    for _ in range(REPEATS):
        run()
    return {"seconds": (now() - start) / REPEATS, "hops": len(hops(case.ranks)) if system == "zfx" else case.ranks - 1}


def report(runs: Results) -> list:
    return [table(runs, {"hops": count("hops"), "ms": spread("seconds", 1e-3), "speed": speed("seconds")})]


JOB = Job(
    measure,
    report,
    {"systems": ["zfx", "ring"], "rounds": 5},
    cases={f"{ranks}-ranks": {"ranks": ranks} for ranks in (2, 8, 32)},
    quick={"ranks": 2},
    shared=True,
)
