"""Fills the pages' marked regions from the results: `<!-- results: JOB -->` ... `<!-- /results -->`."""

import re
import textwrap
from pathlib import Path

from benchmarks.harness import results
from benchmarks.harness.charts import Chart
from benchmarks.harness.job import DEFAULTS, ROOT, load
from benchmarks.harness.results import Results

PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
CHARTS = ROOT / "docs/charts"
REGION = re.compile(r"<!-- results: (\w+) -->.*?<!-- /results -->", re.DOTALL)


def runs_in(folder: Path, name: str) -> Results:
    return results.runs_of(results.read(folder, name), load(name)[0].cases)


def conditions(runs: Results) -> str:
    """The settings that all cases have in common, then each machine with its cases."""
    records, places = {run.case: run.record for run in runs}, {}
    unsaid = DEFAULTS | {"ranks": 0}
    common = [
        f"{key}={value}"
        for key, value in runs[0].record["settings"].items()
        if key != "systems" and value != unsaid.get(key)
        if all(record["settings"].get(key) == value for record in records.values())
    ]
    for case, record in records.items():
        versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items() if name != "zfx")
        places.setdefault(f"{record['machine']}; {versions}", []).append(case)
    where = [
        f"{', '.join(cases)} on {place}." if len(places) > 1 else f"On {place}." for place, cases in places.items()
    ]
    return textwrap.fill(
        " ".join([*where, *[f"Settings: `{' '.join(common)}`."] * bool(common)]), 120, break_on_hyphens=False
    )


def figures(name: str, folder: Path, files: dict[Path, str]) -> list[str]:
    """A job's tables and images, as paragraphs. Its charts are added to `files`."""
    runs, paragraphs = runs_in(folder, name), []
    for block in filter(None, load(name)[0].report(runs)) if runs else ():
        if isinstance(block, Chart):
            path = CHARTS / f"{'-'.join(re.findall('[a-z0-9]+', f'{name} {block.title}'.lower()))}.svg"
            files[path] = block.svg
            block = f"![{block.title}]({CHARTS.name}/{path.name})"
        paragraphs.append(block)
    return [*paragraphs, conditions(runs)] if runs else []


def preview(name: str, folder: Path) -> str:
    return "\n\n".join(paragraph for paragraph in figures(name, folder, {}) if not paragraph.startswith("!["))


def render(folder: Path = results.PUBLISHED) -> dict[Path, str]:
    """What each page and chart should hold."""
    from benchmarks.jobs.long_sequence import headline

    def fill(region: re.Match) -> str:
        if (name := region[1]) == "headline":
            paragraphs = headline(runs_in(folder, "long_sequence"))
        else:
            paragraphs = [load(name)[1], *figures(name, folder, files)]
        return "\n\n".join([f"<!-- results: {name} -->", *paragraphs, "<!-- /results -->"])

    files: dict[Path, str] = {}
    return {page: REGION.sub(fill, page.read_text()) for page in PAGES} | files


def write() -> None:
    files = render()
    for stale in set(CHARTS.glob("*.svg")) - set(files):
        stale.unlink()
    for path, text in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
