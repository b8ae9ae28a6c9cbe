"""What a job declares."""

import importlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
NAMES = sorted(path.stem for path in (ROOT / "benchmarks/jobs").glob("[!_]*.py"))
DEFAULTS = {
    "ranks": 2,  # 0 is one process with no process group
    "rounds": 1,  # how often the systems take turns
    "device": "cpu",
    "own_network": False,  # a loopback device of the case's own, on which traffic can be counted
    "link_gbit": None,  # a cap on that device
}

Case = SimpleNamespace
"""Settings, as attributes."""
Figures = dict[str, Any]
"""What one rank measured: numbers, lists of samples, or text."""


@dataclass(frozen=True)
class Job:
    measure: Callable[[str, Case], Figures]
    """Runs one system on one case. Every rank calls it."""
    report: Callable[[Any], Iterable[Any]]
    """Turns `Results` into tables and charts."""
    settings: dict[str, Any]
    """`systems`, any of `DEFAULTS`, and the job's own."""
    cases: dict[str, dict[str, Any]] = field(default_factory=lambda: {"main": {}})
    """How each case differs from `settings`."""
    quick: dict[str, Any] = field(default_factory=dict)
    """What `--quick` changes."""
    shared: bool = False
    """Whether a case's systems share their processes. That is quicker, but spoils resident memory."""
    prepare: Callable[[Case], object] = lambda case: None
    """Downloads and imports, once, before ranks are forked. It raises `Unavailable` to skip the job."""


class Unavailable(Exception):
    """A job can't run here. The message says what it needs."""


def load(name: str) -> tuple[Job, str]:
    """A job and its method."""
    module = importlib.import_module(f"benchmarks.jobs.{name}")
    return module.JOB, module.__doc__.strip()


def is_ours(system: str) -> bool:
    return system.startswith("zfx")


def on_stub() -> bool:
    return "ZFX_STUB_DRIVER" in os.environ


def needs_stub(case: Case) -> None:
    if not on_stub():
        raise Unavailable("it needs the stub driver: python -m tests.cuda.stub -m benchmarks JOB")
