"""Time, memory and traffic, as one rank sees them. None of it relies on zfx's own accounts."""

import ctypes
import gc
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness.job import Case, Figures


def now(device: str = "cpu") -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_memory(device: str = "cpu") -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def reset_peak(device: str = "cpu") -> int:
    """Drops what loading and compiling left in the allocator, and returns what is still held."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return peak_memory(device)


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


def train(step: Callable[[torch.Tensor], torch.Tensor], batches: Iterable[torch.Tensor], case: Case) -> Figures:
    """The first step, which compiles, is timed apart. The others run back to back."""
    first, *others = (batch.to(case.device) for batch in batches)
    dist.barrier()
    start = now(case.device)
    losses, seconds = [float(step(first))], []
    figures = {"first_seconds": now(case.device) - start, "setup_peak_bytes": peak_memory(case.device)}
    reset_peak(case.device)
    sent = loopback_bytes() if case.own_network else 0
    dist.barrier()
    for batch in others:
        start = now(case.device)
        losses.append(float(step(batch)))
        seconds.append(now(case.device) - start)
    if case.own_network:
        figures["sent_bytes"] = (loopback_bytes() - sent) / case.ranks / len(others)
    return figures | {"seconds": seconds, "peak_bytes": peak_memory(case.device), "losses": losses}
