"""`zfx.plan` against the real peak of tensor memory in a Llama's second step, in bf16. The real figure is the live
tensors before the step, plus the allocator's highest rise during it. The head runs in tiles in each row, and the blocks
do too with checkpointing.
"""

from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.results import Results
from benchmarks.harness.tables import median, table
from tests.zfx.report.real_memory import compare

VARIANTS = {
    "stage-1": {"stage": 1},
    "stage-2-accumulating": {"stage": 2, "micro_batches": 2},
    "stage-3-checkpointing": {"stage": 3, "checkpointing": True},
    "stage-3-checkpointing-fused": {"stage": 3, "checkpointing": True, "fuse": True},
}


def measure(variant: str, case: Case) -> Figures:
    shape = {"layers": case.layers, "width": case.width, "vocab_size": case.vocabulary}
    measured, planned, _ = compare(shape, (1, case.tokens), precision="bf16", **VARIANTS[variant])
    return {"planned_bytes": planned, "measured_bytes": measured}


def report(runs: Results) -> list:
    columns = {
        "planned, MB": median("planned_bytes", 1e6),
        "measured, MB": median("measured_bytes", 1e6),
        "difference": lambda run: f"{run['planned_bytes'] / run['measured_bytes'] - 1:+.1%}",
    }
    return [table(runs, columns, system="run")]


JOB = Job(
    measure,
    report,
    {"systems": list(VARIANTS), "layers": 3, "width": 128, "vocabulary": 8192, "tokens": 4096},
    quick={"systems": ["stage-3-checkpointing"], "layers": 1, "tokens": 64},
)
