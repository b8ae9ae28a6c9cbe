"""The [step](#step) job at stage 3, in a network namespace whose loopback device `tc` caps. The ranks share that one
link. Bytes sent are the kernel's count for a rank and step, headers included. `zfx-int8` has `quantize_traffic=True`.
At 1 Gbit/s the model keeps only its first 6 blocks of 30. The job needs iproute2, and root or
`unshare --map-root-user`.
"""

from dataclasses import replace

from benchmarks.harness import models, systems
from benchmarks.harness.job import Case, Figures
from benchmarks.harness.measure import train
from benchmarks.harness.results import Results, Run
from benchmarks.harness.tables import table, training_columns
from benchmarks.jobs import step

QUANTIZED = "zfx-int8"


def measure(system: str, case: Case) -> Figures:
    model = models.pretrained(case.model)
    model.model.layers = model.model.layers[: case.blocks]
    name, options = ("zfx", {"quantize_traffic": True}) if system == QUANTIZED else (system, {})
    return train(systems.build(name, model, case, **options), models.text_batches(case), case)


def report(runs: Results) -> list:
    def over_exact(run: Run, key: str, power: int) -> str:
        return f"{(run[key] / run.beside('zfx')[key]) ** power:.2f}x" if run.system == QUANTIZED else ""

    ratios = {
        "bytes against exact": lambda run: over_exact(run, "sent_bytes", 1),
        "speed against exact": lambda run: over_exact(run, "seconds", -1),
    }
    return [table(runs, training_columns(step.PEERS) | ratios)]


JOB = replace(
    step.JOB,
    measure=measure,
    report=report,
    settings=step.JOB.settings | {"stage": 3, "own_network": True, "blocks": None},
    cases={
        "4-gbit": {"link_gbit": 4, "systems": ["zfx", "fsdp2", "deepspeed"]},
        "1-gbit": {"link_gbit": 1, "systems": ["zfx", QUANTIZED], "blocks": 6},
    },
)
