"""Runs the GPU tests and the benchmarks of the update, a step and a long sequence, in under 10 minutes.

    python benchmarks/gpu.py

Needs the `dev` extra, and Hugging Face's hub or cache for the model. Logs and results go to build/gpu/.
The exit status is 0 if every part passed, 1 if one failed or ran out of time, and 2 if there is no GPU.
"""

import argparse
import contextlib
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
LOGS = ROOT / "build" / "gpu"
TOTAL_SECONDS = 560
GRACE_SECONDS = 5


@dataclass(frozen=True)
class Part:
    name: str
    arguments: list[str]
    seconds: float  # its limit, within what is left of the total
    shown_lines: int


def parts(gpus: int) -> list[Part]:
    # Unfused systems go first: if compiling uses up the time, their results are already written.
    step, long = f"--set device=cuda ranks={gpus} steps=20", f"--set device=cuda ranks={gpus} steps=5 tokens=32768"
    updates = "zfx zfx-8bit torch torch-scaling-in-kernel copy"
    return [
        Part("tests", ["-m", "pytest", "-m", "gpu", "-q"], 180, 10),
        job("update", f"update --cases fp32-gradient bf16-gradient --systems {updates} --set device=cuda", 50),
        job("step", f"step --cases stage-2 stage-3 --systems zfx fsdp2 {step}", 150),
        job("long", f"long_sequence --systems zfx fsdp2 {long}", 90),
        job("fused", f"step --cases stage-3 --systems zfx-fused fsdp2-compiled {step}", 300),
    ]


def job(name: str, arguments: str, seconds: float) -> Part:
    return Part(name, ["-m", "benchmarks", *arguments.split(), "--out", str(LOGS / name)], seconds, 40)


def run(part: Part, seconds: float) -> str:
    with open(LOGS / f"{part.name}.log", "w") as log:
        process = subprocess.Popen([sys.executable, "-u", *part.arguments], cwd=ROOT, stdout=log, stderr=log)
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # so that it stops its own ranks
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        process.kill()
        return "out of time"
    return "passed" if status == 0 else f"failed with status {status}"


def main() -> int:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    if not torch.cuda.is_available():
        print(
            f"No GPU: torch {torch.__version__} finds no CUDA device, so nothing was run. "
            "On a CPU, use `python -m benchmarks`.",
            file=sys.stderr,
        )
        return 2
    LOGS.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + TOTAL_SECONDS
    outcomes = []
    for part in parts(torch.cuda.device_count()):
        print(f"## {part.name}\n", flush=True)
        start = time.monotonic()
        outcome = run(part, max(0, min(part.seconds, deadline - start)))
        outcomes.append((part.name, outcome, time.monotonic() - start))
        lines = (LOGS / f"{part.name}.log").read_text(errors="replace").splitlines()
        print(*lines[-part.shown_lines :], "", sep="\n", flush=True)
    print("| part | result | seconds |\n| --- | --- | --- |")
    for name, outcome, seconds in outcomes:
        print(f"| {name} | {outcome} | {seconds:.0f} |")
    return int(any(outcome != "passed" for _, outcome, _ in outcomes))


if __name__ == "__main__":
    sys.exit(main())
