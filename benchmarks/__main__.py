"""Runs jobs beside their peers, writes every sample to benchmarks/results/, and remakes the docs' tables and charts.

    python -m benchmarks step trl                # these jobs
    python -m benchmarks step --cases stage-3    # replaces the results of that case, and keeps the others
    python -m benchmarks all --quick             # each job at its smallest
    python -m benchmarks                         # only remakes the pages

A run with --quick, --systems or --set goes to build/benchmarks/ and changes no page, unless --out says otherwise.
The exit status is 1 if zfx failed. A peer's failure is shown in its table.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from typing import Any

# Libraries read these as they are imported.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

from benchmarks.harness import job, pages, results, runner


def setting(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"all, or any of {', '.join(job.NAMES)}")
    parser.add_argument("--cases", nargs="+", help="default: all of each job")
    parser.add_argument("--systems", nargs="+", help="default: all of each case")
    parser.add_argument(
        "--set", nargs="+", type=setting, default=[], metavar="NAME=VALUE", help="such as device=cuda ranks=8 rounds=3"
    )
    parser.add_argument("--quick", action="store_true", help="the smallest size, to see that a job runs")
    parser.add_argument("--out", type=Path, help="the folder for the results")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one system (default: %(default)s)")
    given = parser.parse_args()
    names = job.NAMES if given.jobs == ["all"] else given.jobs
    if unknown := set(names) - set(job.NAMES):
        parser.error(f"there is no job {min(unknown)}: use all, or any of {', '.join(job.NAMES)}")
    changes = dict(given.set) | ({"systems": given.systems} if given.systems else {})
    folder = (given.out or (job.ROOT / "build/benchmarks" if given.quick or changes else results.PUBLISHED)).resolve()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the ranks are ended too
    failed = False
    for name in names:
        # In a process of its own, so that what one job imports is not in the next one's memory.
        arguments = (name, given.cases, given.quick, changes, folder, given.timeout)
        process = multiprocessing.get_context("fork").Process(target=runner.run_job, args=arguments)
        process.start()
        try:
            process.join()
        finally:
            process.terminate()
        failed |= process.exitcode != 0
    if folder == results.PUBLISHED:
        pages.write()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
