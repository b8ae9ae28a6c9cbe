"""What compiling adds to a step, at stage 3 in a fresh process. The first step has one length. The second has another,
so it is traced again with the length as a symbol. Both are compared with the later steps, which compile nothing. The
`blocks` cases are narrow Llamas that differ only in depth. The fused cases keep one length: `cold` starts with an empty
Inductor cache, and `warm` with the one that `cold` leaves. Inductor's precompiled header, which takes about 5 s to
build once for each installation, is kept outside that cache.
"""

import functools
import os
import statistics
import tempfile

from benchmarks.harness import models, systems
from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.measure import now
from benchmarks.harness.results import Results, Run
from benchmarks.harness.tables import median, spread, table

FEW, MANY = "4-blocks", "40-blocks"


@functools.cache
def inductor_cache() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def prepare(case: Case) -> None:
    import zfx.optim  # noqa: F401

    models.download(case.model)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = inductor_cache().name


def measure(system: str, case: Case) -> Figures:
    narrow = case.blocks and models.decoder("llama", case.blocks, width=64, mlp=128, vocabulary=256).bfloat16()
    step = systems.build("zfx-fused" if case.fuse else "zfx", narrow or models.pretrained(case.model), case)
    seconds = []
    for number, batch in enumerate(models.text_batches(case).to(case.device)):
        start = now(case.device)
        step(batch if case.fuse or number else batch[:, 1:])
        seconds.append(now(case.device) - start)
    later = statistics.median(seconds[2:])
    figures = {"first_seconds": seconds[0] - later, "seconds": later}
    return figures if case.fuse else figures | {"second_seconds": seconds[1] - later}


def report(runs: Results) -> list:
    def growth(run: Run) -> str:
        few = {other.case: other for other in runs}[FEW]
        return f"{run['first_seconds'] / few['first_seconds']:.2f}x" if run.case == MANY else ""

    columns = {
        "added to the first step, s": spread("first_seconds"),
        f"over {FEW}": growth,
        "added to the second, s": median("second_seconds"),
        "a later step, s": median("seconds"),
    }
    return [table(runs, columns)]


JOB = Job(
    measure,
    report,
    {"systems": ["zfx"], "model": models.SMOLLM2, "blocks": None, "fuse": False}
    | {"stage": 3, "batch": 2, "tokens": 128, "steps": 3, "rounds": 3},
    cases={
        FEW: {"model": models.TINY, "blocks": 4},
        MANY: {"model": models.TINY, "blocks": 40},
        "smollm2": {},
        "smollm2-fused-cold": {"fuse": True, "rounds": 1},
        "smollm2-fused-warm": {"fuse": True},
    },
    quick={"model": models.TINY, "tokens": 16, "steps": 2},
    prepare=prepare,
)
