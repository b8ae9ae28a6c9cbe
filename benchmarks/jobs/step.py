"""SmolLM2-135M trains on Python's reference manual, with 2 x 128 or 2 x 512 tokens on each rank. `no-update` is plain
forward and backward, with no communication and no optimizer, and is not counted as a peer. The first step of
`zfx-fused` and `fsdp2-compiled` depends on what Inductor's cache holds.
"""

from benchmarks.harness import models, systems
from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.measure import train
from benchmarks.harness.results import Results
from benchmarks.harness.tables import table, training_columns

PEERS = ["fsdp2", "fsdp2-compiled", "deepspeed", "ddp"]
SHARDED = ["zfx", "zfx-fused", "fsdp2", "fsdp2-compiled", "deepspeed"]


def measure(system: str, case: Case) -> Figures:
    return train(systems.build(system, models.pretrained(case.model), case), models.text_batches(case), case)


def report(runs: Results) -> list:
    return [table(runs, training_columns(PEERS))]


JOB = Job(
    measure,
    report,
    {"systems": SHARDED, "model": models.SMOLLM2, "stage": 2, "batch": 2, "tokens": 128, "steps": 3},
    cases={
        "stage-0": {"stage": 0, "systems": ["zfx", "ddp"]},
        "stage-2": {"systems": [*SHARDED, "no-update"]},
        "stage-3": {"stage": 3},
        "stage-2-512-tokens": {"tokens": 512},
    },
    quick={"model": models.TINY, "tokens": 16, "steps": 2},
    prepare=lambda case: models.download(case.model),
)
