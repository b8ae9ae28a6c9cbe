"""Times a training step of zfx beside FSDP2, DeepSpeed and the floor (forward and backward with no communication).

    python benchmarks/step.py                                        # everything
    python benchmarks/step.py --cases main --stages 2 --systems zfx  # one cell

Needs Linux, the `hf` extra and `pip install deepspeed`. Each run has fresh processes of one thread.

step         the median after the first step, on the slowest rank
peak         resident memory (allocated device memory on CUDA) of the largest rank, after the first step
set-up peak  the same, from the start to the end of the first step, so with loading and compiling
sent         per rank and step, headers included, counted on the loopback device of the run's own network namespace
hidden       1 - (step on the capped link - step on the free link) / the time that the bytes take at the cap;
             it is a difference of two timings, so on a small model it is noise
loss         the mean over ranks; the floor has no update, so its last loss is that of the untrained model

On a processor without bf16 instructions, the peers and the floor get zfx's widened matmuls too.
Only the cases "cold" and "warm" control Inductor's cache; elsewhere a first step finds whatever is in it.
The exit status is 1 if a run of zfx failed. A peer's failure is shown in the table.
"""

import argparse
import json
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch
from step_cases import CASES, OURS, SYSTEMS, TINY_MODEL, Cell, plan
from step_launch import RunFailed, can_isolate, run_cell
from step_table import compare, markdown

from zfx.cli.demo import positive


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, help="default: each case's own")
    parser.add_argument("--stages", nargs="+", type=int, choices=range(4), help="default: each case's own")
    parser.add_argument("--steps", type=positive, help="timed steps after the first; default: each case's own")
    parser.add_argument("--model", help=f"a causal language model, or '{TINY_MODEL}', in place of each case's own")
    parser.add_argument("--ranks", type=positive, help="in place of each case's own")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--timeout", type=positive, default=600, help="seconds for one run (default: %(default)s)")
    parser.add_argument(
        "--out", type=Path, default=Path("build/step"), help="writes OUT.md and OUT.json (default: %(default)s)"
    )
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    return arguments


def describe_machine(device: str) -> str:
    if device == "cuda":
        hardware = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, NCCL"
    else:
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware = f"{len(os.sched_getaffinity(0))} cores of {names[0] if names else platform.machine()}, gloo"
    installed = {package.name: package.version for package in metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in ("torch", "transformers", "deepspeed") if name in installed]
    return f"{hardware}; {', '.join(versions)}"


def measure(cells: list[Cell], device: str, timeout: float, scratch: Path) -> Iterator[dict]:
    runs: dict[tuple, dict] = {}
    caches: dict[str, Path] = {}
    for cell in cells:
        case, start = cell.case, time.monotonic()
        if case.name == "cold":
            caches[cell.system] = scratch / f"{cell.system}-{cell.stage}"
        cache = scratch / f"{cell.system}-{cell.stage}" if case.name == "warm" else caches.get(cell.system)
        if cell.run_key not in runs:
            try:
                figures = run_cell(cell, device, cache, timeout)
                outcome = f"{figures['step_seconds']:.3f} s a step" if case.steps else "done"
            except RunFailed as failure:
                figures = {"error": str(failure)}
                outcome = f"FAILED\n{figures['error'][-2000:]}\n"
            runs[cell.run_key] = figures
            elapsed = time.monotonic() - start
            print(f"[{elapsed:3.0f} s] {case.name}, stage {cell.stage}, {cell.system}: {outcome}", file=sys.stderr)
        labels = {"case": case.name, "stage": cell.stage, "system": cell.system, "settings": asdict(case)}
        yield labels | runs[cell.run_key]


def main() -> int:
    arguments = parse_arguments()
    overrides = {"steps": arguments.steps, "model": arguments.model, "ranks": arguments.ranks}
    cells = plan(arguments.cases, arguments.systems, arguments.stages, **overrides)
    if arguments.device == "cpu" and not can_isolate():
        print("Traffic is not counted: that needs iproute2 and the right to run `unshare --net`.", file=sys.stderr)
    machine = describe_machine(arguments.device)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in measure(cells, arguments.device, arguments.timeout, Path(scratch)):
            rows.append(row)
            compared = [compare(each, rows) for each in rows]
            table = f"{machine}\n\n{markdown(compared)}"
            record = {"machine": machine, "arguments": sys.argv[1:], "rows": compared}
            Path(f"{arguments.out}.md").write_text(table)
            Path(f"{arguments.out}.json").write_text(json.dumps(record, indent=1))
    print(table, end="")
    return int(any("error" in row for row in rows if row["system"] in OURS))


if __name__ == "__main__":
    sys.exit(main())
