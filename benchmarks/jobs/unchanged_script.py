"""One `SFTTrainer` script with a DeepSpeed config, `benchmarks/jobs/_sft_script.py`, trains a small Qwen2. The only
difference between the runs is `zfx as-deepspeed` before the command. Step times leave out the first 3 steps. The peak
is that of the whole process, set-up included.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import charts
from benchmarks.harness.job import ROOT, Case, Figures, Job
from benchmarks.harness.results import Results
from benchmarks.harness.tables import loss_gap, table, training_columns

PREFIXES = {"zfx": [sys.executable, "-m", "zfx", "as-deepspeed"], "deepspeed": []}


def measure(system: str, case: Case) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        script = [sys.executable, "-m", "benchmarks.jobs._sft_script", json.dumps(vars(case)), folder]
        ran = subprocess.run([*PREFIXES[system], *script], cwd=ROOT, stderr=subprocess.PIPE, text=True)
        if ran.returncode:
            raise RuntimeError(f"The script ended with status {ran.returncode}:\n{ran.stderr[-3000:]}")
        figures = json.loads(Path(folder, "figures.json").read_text())
    if ("zfx" in figures["deepspeed"]) != (system == "zfx"):
        raise RuntimeError(f"The run on {system} imported deepspeed {figures['deepspeed']}.")
    return figures


def report(runs: Results) -> list:
    gap = {"loss, from DeepSpeed's": lambda run: f"{loss_gap(run, 'deepspeed'):.1e}" * (run.system == "zfx")}
    curves = {run.system: run.curve("losses") for run in runs if not run.error}
    return [table(runs, training_columns() | gap), charts.lines("Loss", curves)]


JOB = Job(
    measure,
    report,
    {"systems": list(PREFIXES), "stage": 3, "bf16": False, "steps": 20, "layers": 4, "width": 384, "tokens": 128},
    quick={"steps": 4, "layers": 1, "width": 32, "tokens": 16},
)
