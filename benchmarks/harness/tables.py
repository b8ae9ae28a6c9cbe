"""Markdown tables with a row for each run. A column is a heading and a function from a run to its cell."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from benchmarks.harness.job import is_ours
from benchmarks.harness.results import Results, Run

Cell = Callable[[Run], str]
MIB = 2**20


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def table(runs: Results, columns: dict[str, Cell], system: str = "system", names: dict[str, str] | None = None) -> str:
    """Columns that are empty throughout are left out, and so is a lone case's name."""
    labels: dict[str, Cell] = {"case": lambda run: run.case} if len({run.case for run in runs}) > 1 else {}
    failure: Cell = lambda run: (run.error or "")[:100].replace("|", "/")  # noqa: E731
    columns = labels | {system: lambda run: (names or {}).get(run.system, run.system)} | columns | {"failure": failure}
    cells = {heading: [cell_of(column, run) for run in runs] for heading, column in columns.items()}
    cells = {heading: texts for heading, texts in cells.items() if any(texts)}
    return markdown(list(cells), zip(*cells.values(), strict=True)) if runs else ""


def cell_of(column: Cell, run: Run) -> str:
    try:
        return column(run)
    except KeyError:
        return ""


def number(value: float) -> str:
    """Three significant digits, or all before the point."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0}f}"


def median(key: str, unit: float = 1) -> Cell:
    return lambda run: number(run[key] / unit)


def count(key: str, unit: float = 1) -> Cell:
    return lambda run: f"{run[key] / unit:,.0f}"


def spread(key: str, unit: float = 1) -> Cell:
    """The median, with the least and the most."""

    def cell(run: Run) -> str:
        samples = [sample / unit for sample in run.samples(key)]
        return number(run[key] / unit) + f" ({number(min(samples))} to {number(max(samples))})" * (len(samples) > 1)

    return cell


def speed(key: str, peers: Collection[str] | None = None) -> Cell:
    """How many times as fast zfx is as the fastest peer."""
    return lambda run: f"{run.best_peer(key, peers)[key] / run[key]:.2f}x" if is_ours(run.system) else ""


def share(key: str, peers: Collection[str] | None = None) -> Cell:
    """zfx's figure over the least of a peer."""
    return lambda run: f"{run[key] / run.best_peer(key, peers)[key]:.2f}x" if is_ours(run.system) else ""


def loss_gap(run: Run, reference: str) -> float:
    """The largest difference between two curves."""
    return max(abs(a - b) for a, b in zip(run.curve("losses"), run.beside(reference).curve("losses"), strict=True))


def training_columns(peers: Collection[str] | None = None) -> dict[str, Cell]:
    """For what `measure.train` returns."""
    return {
        "step, s": spread("seconds"),
        "speed": speed("seconds", peers),
        "peak, MiB": count("peak_bytes", MIB),
        "memory": share("peak_bytes", peers),
        "sent, MiB": count("sent_bytes", MIB),
        "first step, s": median("first_seconds"),
        "last loss": lambda run: f"{run.curve('losses')[-1]:.3f}",
    }
