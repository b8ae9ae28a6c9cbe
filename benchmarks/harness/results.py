"""Results as data: a JSON file for each job, with a record for each case.

A record is one run, and a later run replaces it whole. Ratios are taken within a record, so they never mix runs.
"""

import json
import os
import platform
import re
import statistics
import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.job import ROOT, Case, is_ours, on_stub

PUBLISHED = ROOT / "benchmarks/results"
PACKAGES = ("zfx", "torch", "transformers", "trl", "deepspeed")


def describe_machine(device: str) -> str:
    processor = Path("/proc/cpuinfo").read_text()
    name = [*re.findall(r"model name\s*: (.*)", processor), platform.machine()][0]
    has_bf16 = "with" if "bf16" in processor else "without"
    host = f"{len(os.sched_getaffinity(0))} cores of {name} {has_bf16} bf16 instructions"
    if on_stub():
        return f"the stub driver on {host}"
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()} and {host}" if device == "cuda" else host


def new_record(case: Case) -> dict[str, Any]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in PACKAGES}
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": commit.stdout.strip(),
        "machine": describe_machine(case.device),
        "versions": {name: package.version for name, package in found.items() if package},
        "settings": vars(case),
        "systems": {},  # for each, "rounds" with the figures of each rank, and an "error" if it failed
    }


def read(folder: Path, job: str) -> dict[str, Any]:
    path = folder / f"{job}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def save(folder: Path, job: str, case: str, record: dict[str, Any]) -> None:
    text = json.dumps(read(folder, job) | {case: record}, indent=1)
    text = re.sub(r"\[\n[-+.,e\d\s]+\]", lambda samples: json.dumps(json.loads(samples[0])), text)  # on one line
    folder.mkdir(parents=True, exist_ok=True)
    (partial := folder / f"{job}.partial").write_text(text + "\n")
    partial.replace(folder / f"{job}.json")


@dataclass(frozen=True)
class Run:
    """One system in one case. A figure that it lacks raises `KeyError`, which leaves a table's cell empty."""

    case: str
    system: str
    record: dict[str, Any]

    @property
    def settings(self) -> Case:
        return Case(**self.record["settings"])

    @property
    def error(self) -> str | None:
        return self.record["systems"][self.system].get("error")

    def _ranks(self, key: str) -> list[list[list[Any]]]:
        """Samples, by round and rank."""
        if self.error:
            raise KeyError(key)
        rounds = self.record["systems"][self.system]["rounds"]
        return [[rank[key] if isinstance(rank[key], list) else [rank[key]] for rank in ranks] for ranks in rounds]

    def samples(self, key: str) -> list[Any]:
        """Those of all rounds, each from its worst rank."""
        return [max(sample) for ranks in self._ranks(key) for sample in zip(*ranks, strict=True)]

    def __getitem__(self, key: str) -> float:
        return statistics.median(self.samples(key))

    def curve(self, key: str) -> list[float]:
        """The first round's samples, as means over ranks."""
        return [statistics.fmean(sample) for sample in zip(*self._ranks(key)[0], strict=True)]

    def beside(self, system: str) -> "Run":
        """Another system of the same run."""
        return Run(self.case, system, self.record)

    def best_peer(self, key: str, peers: Collection[str] | None = None) -> "Run":
        """The one with the least `key` in the same run, of `peers` or else of all systems but zfx's."""
        others = (self.beside(name) for name in self.record["systems"] if not is_ours(name))
        finished = [run for run in others if not run.error and (peers is None or run.system in peers)]
        if not finished:
            raise KeyError(key)
        return min(finished, key=lambda run: run[key])


Results = list[Run]


def runs_of(records: dict[str, Any], cases: Collection[str]) -> Results:
    """In the order of `cases`."""
    return [
        Run(case, system, records[case]) for case in cases if case in records for system in records[case]["systems"]
    ]
