"""A model of Qwen2.5-0.5B's shape is built on the meta device, and trains in one process at stage 3 with bf16
gradients. `zfx-nvme` has its weights and optimizer state on disk, under `TMPDIR`, which needs 11 GB. Disk time is the
kernel's count of a step's bytes, at the measured speed of sequential direct reads and writes. With perfect overlap, a
step would take the larger of that and the step without offload. Each step includes what was left of the update before
it. The peak includes set-up.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.harness import models, systems
from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.measure import now, train
from benchmarks.harness.results import Results, Run
from benchmarks.harness.tables import MIB, median, spread, table
from zfx.runtime.device.background import finish_updates
from zfx.runtime.device.huge_pages import empty_on_host
from zfx.runtime.memory.disk import DiskFolder


def disk_bytes() -> tuple[int, int]:
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["read_bytes"]), int(counters["write_bytes"])


def disk_speed(folder: str, nbytes: int) -> tuple[float, float]:
    """Bytes a second for reading and for overwriting, in requests of 16 MiB."""
    file, block = DiskFolder(folder).create("speed", nbytes), empty_on_host(16 * MIB, torch.uint8).random_()

    def sweep(move: Callable[[int, torch.Tensor], None]) -> float:
        start = now()
        for offset in range(0, nbytes, len(block)):
            move(offset, block)
        return nbytes / (now() - start)

    sweep(file.write)  # The first write to a block also allocates it.
    return sweep(file.read), sweep(file.write)


def measure(system: str, case: Case) -> Figures:
    with torch.device("meta"):
        model = models.decoder("qwen2", **models.QWEN_05B | {"layers": case.layers, "vocabulary": case.vocabulary})
    tokens = torch.randint(case.vocabulary, (1, case.tokens), generator=torch.Generator().manual_seed(0))
    tier, moved = "nvme" if system == "zfx-nvme" else None, []
    with tempfile.TemporaryDirectory() as folder:
        offload = {"offload_optimizer": tier, "offload_params": tier, "offload_dir": folder}
        step = systems.build("zfx", model, case, grad_dtype="bf16", **offload)

        def counted(tokens: torch.Tensor) -> torch.Tensor:
            loss = step(tokens)
            moved.append(disk_bytes())
            return loss

        figures = train(counted, [tokens] * (1 + case.steps), case)
        finish_updates()
        if tier:
            # From the second step, since the first may leave transfers in flight.
            read, written = ((last - first) / (case.steps - 1) for first, last in zip(moved[1], moved[-1], strict=True))
            reading, writing = disk_speed(folder, case.probe_mib * MIB)
            figures |= {"read": read, "written": written, "disk_seconds": read / reading + written / writing}
    return figures


def over_the_bound(run: Run) -> str:
    return f"{run['seconds'] / max(run['disk_seconds'], run.beside('zfx')['seconds']):.2f}x"


def report(runs: Results) -> list:
    columns = {
        "step, s": spread("seconds"),
        "disk time, s": median("disk_seconds"),
        "step, over the larger": over_the_bound,
        "read, GB": median("read", 1e9),
        "written, GB": median("written", 1e9),
        "peak, MiB": lambda run: f"{max(run['peak_bytes'], run['setup_peak_bytes']) / MIB:,.0f}",
        "last loss": lambda run: f"{run.curve('losses')[-1]:.3f}",
    }
    return [table(runs, columns)]


JOB = Job(
    measure,
    report,
    {"systems": ["zfx", "zfx-nvme"], "ranks": 1, "stage": 3, "tokens": 128, "steps": 3, "probe_mib": 2048}
    | {"layers": 24, "vocabulary": 151936},
    quick={"layers": 1, "vocabulary": 512, "tokens": 8, "steps": 2, "probe_mib": 32},
)
