"""What the lossy options cost. SmolLM2-135M is fine-tuned in bf16 on Python's reference manual, with clipping and a
learning rate that falls linearly. All runs see the same batches, which are very short to keep the job cheap.
`zfx-int8` has `quantize_traffic=True` at stage 3, so both weights and gradients travel as int8. `zfx-adamw8bit` uses
`zfx.optim.AdamW8bit`. It and the exact run are at stage 2, which sends less and computes the same. The losses before
and after are those of the plain model with the run's weights, on other windows of the text. There is one seed.
"""

import statistics
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import charts, models, systems
from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.results import Results, Run
from benchmarks.harness.tables import table

SMOOTHED = 10  # steps


def windows(case: Case) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's batches and its rows for evaluation. No two overlap."""
    tokens = torch.tensor(models.download(case.model)[1]).unfold(0, case.tokens, case.tokens)
    order = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))
    own = tokens[order[dist.get_rank() :: case.ranks]].to(case.device)
    return own[: case.steps * case.batch].view(case.steps, case.batch, -1), own[-case.evaluated :]


@torch.no_grad()
def evaluate(model: Any, rows: torch.Tensor) -> float:
    return statistics.fmean(float(model(input_ids=part, labels=part).loss) for part in rows.split(8))


def measure(system: str, case: Case) -> Figures:
    import zfx

    (batches, rows), plain = windows(case), models.pretrained(case.model).to(case.device)
    before = evaluate(plain, rows)
    options = {"stage": 3, "quantize_traffic": True} if system == "zfx-int8" else {"stage": 2}
    model = zfx.compile(models.pretrained(case.model), precision="bf16", **options)
    kind = zfx.optim.AdamW8bit if system == "zfx-adamw8bit" else zfx.optim.AdamW
    optimizer = kind(model.parameters(), lr=case.lr, max_grad_norm=systems.MAX_GRAD_NORM)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, case.steps)
    step = systems.stepper(model, optimizer.step, schedule.step, optimizer.zero_grad)
    losses = [float(step(batch)) for batch in batches]
    plain.load_state_dict(zfx.full_state_dict(model))
    return {"losses": losses, "before": before, "after": evaluate(plain, rows)}


def report(runs: Results) -> list:
    def loss(run: Run, key: str) -> float:
        return run.curve(key)[0]

    def gap(run: Run) -> str:
        return "" if run.system == "zfx" else f"{loss(run, 'after') / loss(run.beside('zfx'), 'after') - 1:+.2%}"

    columns = {
        "loss before": lambda run: f"{loss(run, 'before'):.4f}",
        "loss after": lambda run: f"{loss(run, 'after'):.4f}",
        "against exact": gap,
        "training loss, last quarter": lambda run: f"{statistics.fmean(_last_quarter(run.curve('losses'))):.4f}",
    }
    curves = {run.system: _means(run.curve("losses")) for run in runs if not run.error}
    steps = [SMOOTHED * (index + 1) for index in range(max(map(len, curves.values()), default=0))]
    return [table(runs, columns), charts.lines(f"Training loss, means of {SMOOTHED} steps", curves, steps)]


def _last_quarter(losses: list[float]) -> list[float]:
    return losses[len(losses) * 3 // 4 :]


def _means(losses: list[float]) -> list[float]:
    return [statistics.fmean(losses[start : start + SMOOTHED]) for start in range(0, len(losses), SMOOTHED)]


JOB = Job(
    measure,
    report,
    {
        "systems": ["zfx", "zfx-int8", "zfx-adamw8bit"],
        "model": models.SMOLLM2,
        "steps": 200,
        "batch": 1,
        "tokens": 32,
        "evaluated": 64,
        "lr": 5e-5,
    },
    quick={"model": models.TINY, "steps": 10, "evaluated": 8},
    prepare=lambda case: models.download(case.model),
)
