"""`zfx demo`: train one model at each stage, and compare loss, memory and traffic."""

import argparse
import statistics
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from zfx.cli.demo.job import Job, StageDone, StepDone
from zfx.cli.demo.ranks import choose_device, launch
from zfx.cli.demo.tasks import built_in_task, hugging_face_task, read_text

SHARDED = {0: "nothing", 1: "optimizer", 2: "+ gradients", 3: "+ weights"}


def positive(word: str) -> int:
    if not word.isdecimal() or int(word) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above zero, got {word!r}")
    return int(word)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME_OR_DIR", help="a Hugging Face causal language model (default: a small built-in one)")
    add("--data", metavar="FILE", type=Path, help="UTF-8 text to train on (default: Python's reference manual)")
    add("--stages", nargs="+", type=int, choices=SHARDED, default=list(SHARDED), help="ZeRO stages (default: all)")
    add("--steps", type=positive, help="steps at each stage (default: 60, or 20 with --model)")
    add("--ranks", type=positive, default=2, help="processes, on GPUs if each can have one (default: 2)")
    add("--precision", choices=("bf16", "fp16", "fp32"), default="bf16", help="default: bf16")


def run(arguments: argparse.Namespace) -> int:
    text = read_text(arguments.data)
    task = built_in_task(text) if arguments.model is None else hugging_face_task(arguments.model, text)
    job = Job(
        task=task,
        stages=tuple(dict.fromkeys(arguments.stages)),
        steps=arguments.steps or task.default_steps,
        ranks=arguments.ranks,
        precision=arguments.precision,
        device=choose_device(arguments.ranks),
    )
    console = Console(highlight=False, markup=False)
    console.print(
        f"Training {task.model or 'the built-in transformer'} on {len(task.tokens):,} tokens, in {job.precision}, "
        f"on {job.ranks} {job.device.upper()} rank{'s' * (job.ranks > 1)}."
    )
    results = train_with_progress(job, console)
    console.print(summary(results, job.steps))
    return 0


def train_with_progress(job: Job, console: Console) -> list[StageDone]:
    results = []
    name, status = TextColumn("{task.description}"), TextColumn("{task.fields[status]}")
    columns = (name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), status)
    with Progress(*columns, console=console, disable=not console.is_interactive) as progress:
        bars = {
            stage: progress.add_task(f"stage {stage}", start=False, total=job.steps, status="") for stage in job.stages
        }

        def show(event: StepDone | StageDone) -> None:
            if isinstance(event, StepDone):
                progress.update(bars[event.stage], advance=1, status=f"loss {event.loss:.3f}")
                bar = progress.tasks[bars[event.stage]]
                # A log or a pipe can't redraw a line, so it gets a bar at each third of a stage.
                if progress.disable and 3 * bar.completed % job.steps < 3:
                    console.print(progress.make_tasks_table([bar]))
            else:
                results.append(event)
                start_next_bar()

        def start_next_bar() -> None:
            if len(results) < len(job.stages):
                bar = bars[job.stages[len(results)]]
                progress.start_task(bar)
                progress.update(bar, status="compiling")

        start_next_bar()
        launch(job, show)
    return results


def summary(results: list[StageDone], steps: int) -> Table:
    window = max(1, steps // 5)  # one batch's loss is too noisy to show a trend
    figures = [Column(heading, justify="right") for heading in ("loss", "model state", "peak", "sent", "step")]
    caption = (
        f"{results[0].parameters:,} parameters. Loss: the mean of the first and of the last {window} of {steps} steps. "
        "Memory, and bytes sent in a step, are per rank, as zfx.explain counts them."
    )
    table = Table("stage", "sharded", *figures, caption=caption, caption_justify="left", box=None, pad_edge=False)
    for result in results:
        table.add_row(
            str(result.stage),
            SHARDED[result.stage],
            f"{statistics.fmean(result.losses[:window]):.3f} -> {statistics.fmean(result.losses[-window:]):.3f}",
            *map(decimal, (result.state_bytes, result.peak_bytes, result.wire_bytes)),
            f"{statistics.median(result.seconds[1:] or result.seconds) * 1000:,.0f} ms",
        )
    return table
