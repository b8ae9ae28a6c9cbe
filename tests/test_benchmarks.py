import json
import os
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from benchmarks import gpu
from benchmarks.harness import charts, pages, results, runner, tables
from benchmarks.harness.job import DEFAULTS, NAMES, ROOT, Case, Job, load
from benchmarks.harness.ranks import RankFailed, Ranks, give_way


def record(**seconds):
    """For each system, each rank's samples."""
    systems = {name: {"rounds": [[{"seconds": samples} for samples in ranks]]} for name, ranks in seconds.items()}
    return {"machine": "a machine", "versions": {}, "settings": {}, "systems": systems}


def test_the_pages_match_the_data():
    files = pages.render()
    assert [path for path, text in files.items() if path.read_text() != text] == [], "run `python -m benchmarks`"
    assert set(pages.CHARTS.glob("*")) <= set(files)


def test_each_job_imports_and_has_a_place_for_its_results():
    assert sorted(pages.REGION.findall((ROOT / "docs/benchmarks.md").read_text())) == NAMES
    assert {path.stem for path in results.PUBLISHED.glob("*")} <= set(NAMES)
    for name in NAMES:
        assert set(results.read(results.PUBLISHED, name)) <= set(load(name)[0].cases)


@pytest.mark.parametrize("name", NAMES)
def test_a_job_shows_no_figure_without_results_and_shows_its_failures(name, tmp_path):
    assert pages.preview(name, tmp_path) == ""
    job, _ = load(name)
    settings = job.settings | next(iter(job.cases.values()))
    failed = {system: {"rounds": [], "error": "it broke"} for system in settings["systems"]}
    results.save(tmp_path, name, next(iter(job.cases)), record() | {"systems": failed, "settings": settings})
    assert "it broke" in pages.preview(name, tmp_path)


def test_ratios_are_to_the_best_peer_of_the_same_run(tmp_path):
    def rows():
        runs = results.runs_of(results.read(tmp_path, "job"), ["a", "b"])
        return tables.table(runs, {"s": tables.spread("seconds"), "speed": tables.speed("seconds")}).splitlines()

    results.save(tmp_path, "job", "a", record(zfx=[[1, 2, 1], [1, 1, 4]], ddp=[[3]], fsdp2=[[5]]))
    results.save(tmp_path, "job", "b", record(zfx=[[1]], ddp=[[2]]))
    assert "| a | zfx | 2.00 (1.00 to 4.00) | 1.50x |" in rows()
    results.save(tmp_path, "job", "a", record(zfx=[[1]]))
    assert rows()[2:] == ["| a | zfx | 1.00 |  |", "| b | zfx | 1.00 | 2.00x |", "| b | ddp | 2.00 |  |"]


def test_charts_are_to_scale():
    def shapes(chart, tag):
        return ElementTree.fromstring(chart.svg).findall(f"{{*}}{tag}")

    _, short, long = shapes(charts.bars("a < b", {"zfx": 1, "ddp": 4}), "rect")
    assert float(long.get("width")) == 4 * float(short.get("width"))
    (line,) = shapes(charts.lines("loss", {"zfx": [4, 1, 0]}), "polyline")
    top, middle, bottom = (float(point.split(",")[1]) for point in line.get("points").split())
    assert middle - top == 3 * (bottom - middle) > 0


@pytest.mark.parametrize(
    ("measure", "cause"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: os._exit(1), "died"),
        (lambda *_: os.read(os.pipe()[0], 1), "not done"),
    ],
)
def test_a_rank_that_fails_or_hangs_is_reported(measure, cause):
    with Ranks(measure, Case(ranks=0, device="cpu")) as ranks, pytest.raises(RankFailed, match=cause):
        ranks.measure("zfx", timeout=0.1 if cause == "not done" else 60)


def test_systems_that_give_way_take_turns(tmp_path):
    def measure(system, case):
        times = []
        for _ in range(2):
            times.append(time.monotonic())
            give_way()
        return {"times": times}

    case = Case(ranks=0, device="cpu", rounds=1, systems=["zfx", "ddp"])
    assert not runner.run_case("job", Job(measure, list, {}), "a", case, tmp_path, timeout=60)
    ours, theirs = (run.samples("times") for run in results.runs_of(results.read(tmp_path, "job"), ["a"]))
    assert ours[0] < theirs[0] < ours[1] < theirs[1]


def test_the_command_runs_a_job_and_writes_every_sample(tmp_path):
    command = ["-m", "benchmarks", "rounds", "--cases", "2-ranks", "--set", "rounds=3", "--out", tmp_path]
    output = subprocess.run([sys.executable, *command], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    systems = json.loads((tmp_path / "rounds.json").read_text())["2-ranks"]["systems"]
    assert {name: list(map(len, run["rounds"])) for name, run in systems.items()} == {"zfx": [2] * 3, "ring": [2] * 3}
    assert "| zfx | 1 | " in output


def test_the_script_for_a_gpu_asks_for_no_more_ranks_than_there_are_gpus():
    for part in gpu.parts(1)[1:]:
        job, words = load(part.arguments[2])[0], " ".join(part.arguments)
        names = words.partition("--cases ")[2].partition(" --")[0].split() or job.cases
        ranks = [(DEFAULTS | job.settings | job.cases[name])["ranks"] for name in names]
        assert "ranks=1" in part.arguments or max(ranks) <= 1, part.name
