"""Runs a job's cases, with the systems taking turns, and saves each result as it comes."""

import collections
import contextlib
import gc
import sys
import time
from pathlib import Path
from typing import Any

import transformers.modeling_utils  # noqa: F401  (imported once, for all ranks that are forked)

from benchmarks.harness import pages, results
from benchmarks.harness.job import DEFAULTS, Case, Job, Unavailable, is_ours, load
from benchmarks.harness.ranks import RankFailed, Ranks, enter_own_network, set_environment


def choose_cases(job: Job, names: list[str] | None, quick: bool, changes: dict[str, Any]) -> dict[str, Case]:
    settings = DEFAULTS | job.settings
    for kind, given, known in (("case", names or (), job.cases), ("setting", changes, settings)):
        if unknown := set(given) - set(known):
            sys.exit(f"This job has no {kind} {min(unknown)}: use any of {', '.join(known)}.")
    smallest = job.quick | {"rounds": 1} if quick else {}
    return {name: Case(**settings | job.cases[name] | smallest | changes) for name in names or job.cases}


def run_job(name: str, names: list[str] | None, quick: bool, changes: dict, folder: Path, timeout: float) -> None:
    """Takes over the calling process, and exits with 1 if zfx failed."""
    job, _ = load(name)
    cases, failed = choose_cases(job, names, quick, changes), False
    try:
        for case in cases.values():
            set_environment(case)
            job.prepare(case)
        gc.freeze()  # A full collection in a rank would copy every page that it inherited.
        for title, case in cases.items():
            if case.own_network:
                enter_own_network(case.link_gbit)
            failed |= run_case(name, job, title, case, folder, timeout)
    except Unavailable as reason:
        print(f"{name} is skipped: {reason}", file=sys.stderr)
        return
    print(f"\n## {name}\n\n{pages.preview(name, folder)}\n", flush=True)
    sys.exit(int(failed))


def run_case(name: str, job: Job, title: str, case: Case, folder: Path, timeout: float) -> bool:
    record, failed = results.new_record(case), False
    with contextlib.ExitStack() as stack:
        groups = {system: stack.enter_context(Ranks(job.measure, case)) for system in case.systems}
        for turn in range(case.rounds):
            waiting = collections.deque(case.systems[:: -1 if turn % 2 else 1])  # which cancels a steady drift
            spent: collections.Counter[str] = collections.Counter()
            while waiting:
                ranks = groups[case.systems[0] if job.shared else waiting[0]]
                run = record["systems"].setdefault(system := waiting.popleft(), {"rounds": []})
                if "error" in run:
                    continue
                try:
                    start = time.monotonic()
                    figures = ranks.measure(system, timeout)
                    spent[system] += time.monotonic() - start
                    if figures is None:
                        waiting.append(system)
                        continue
                    run["rounds"].append(figures)
                except RankFailed as failure:
                    run["error"] = str(failure).strip().splitlines()[-1]
                    failed |= is_ours(system) or not any(map(is_ours, case.systems))
                    print(failure, file=sys.stderr)
                if "error" in run or not job.shared:
                    ranks.stop()
                if not any(spent[other] for other in waiting):  # None is halfway.
                    results.save(folder, name, title, record)
                if "error" in run or not (job.shared and turn):
                    outcome = "FAILED" if "error" in run else "done"
                    print(f"[{spent[system]:4.0f} s] {name}, {title}, {system}: {outcome}", file=sys.stderr)
    return failed
