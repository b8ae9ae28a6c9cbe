"""One rank of one run: trains, measures itself and leaves its figures in the run's folder."""

import ctypes
import gc
import json
import os
import re
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from step_cases import OURS, TINY_MODEL, Case
from step_matmuls import share_matmuls
from step_systems import BUILDERS
from step_workload import DTYPES, draw_batches, load_model


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def forget_peak(device: torch.device) -> int:
    """Returns the peak so far, and drops what loading and compiling left behind in the allocator."""
    peak = peak_memory(device)
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return peak


def loopback_bytes() -> int:
    """All that the ranks have sent, once transfers that were left in flight have ended."""
    dist.barrier()
    previous, sent = None, 0
    while sent != previous:
        time.sleep(0.05)
        counters = Path("/proc/net/dev").read_text().partition(" lo:")[2]
        previous, sent = sent, int(counters.split()[8])
    dist.barrier()
    return sent


def measure(job: dict, folder: Path, rank: int, device: torch.device) -> dict:
    case = Case(**job["case"])
    batches = draw_batches(case, torch.load(folder / "tokens.pt"), rank).to(device)
    step = BUILDERS[job["system"]](load_model(case).to(device), case, job["stage"], device)
    losses = []

    def timed_step(tokens: torch.Tensor) -> float:
        start = time.perf_counter()
        losses.append(step(tokens))
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    dist.barrier()
    first_seconds = timed_step(batches[0])
    setup_peak = forget_peak(device)
    dist.barrier()
    sent_before = loopback_bytes() if job["isolated"] else 0
    seconds = [timed_step(tokens) for tokens in batches[1:]]
    return {
        "first_step_seconds": first_seconds,
        "seconds": seconds,
        "setup_peak_bytes": setup_peak,
        "peak_bytes": peak_memory(device),
        "loopback_bytes": loopback_bytes() - sent_before if job["isolated"] else None,
        "losses": [float(loss) for loss in losses],
    }


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    rank, on_gpu = int(os.environ["RANK"]), job["device"] == "cuda"
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=job["case"]["ranks"],
        device_id=device if on_gpu else None,
    )
    # The tiny model's matmuls are too small to widen, so there the peers would only pay for the detour.
    borrows = not on_gpu and job["system"] not in OURS and job["case"]["model"] != TINY_MODEL
    _kernels = share_matmuls(DTYPES[job["case"]["precision"]]) if borrows else None
    (folder / f"rank{rank}.json").write_text(json.dumps(measure(job, folder, rank, device)))
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # tearing the interpreter down takes a second per run, and measures nothing
