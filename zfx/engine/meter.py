"""Times a model's optimizer steps and counts their tokens, without waiting for the device."""

import contextlib
import re
import resource
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zfx import torch_private
from zfx.errors import ZfxError

Moment = float | torch.cuda.Event


@dataclass
class _Step:
    start: Moment
    end: Moment
    tokens: int
    peak_bytes: int | None = None


class Meter:
    """A step lasts from the end of one update to the end of the next, so the steps' times add up to the run's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start: Moment | None = None
        self._last: _Step | None = None
        self._ids = self._rows = 0

    def count(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Takes in a call of the model. Evaluation and recomputation train on nothing."""
        if not torch.is_grad_enabled() or torch_private.in_backward():
            return
        if self._start is None:
            self._start = self._now()
        batch = _main_input(args, kwargs)
        if batch is None:
            return
        if batch.dtype in (torch.int64, torch.int32):
            self._ids += batch.numel()
        else:
            self._rows += batch.shape[: 2 if batch.dim() == 3 else 1].numel()

    def end_step(self) -> None:
        now = self._now()
        # A loop that calls the body with ids, and then the head with their hidden states, has each token once.
        tokens = self._ids or self._rows
        if tokens or self._last is None:
            self._last = _Step(now if self._start is None else self._start, now, tokens)
        else:  # a second optimizer, for other parameters of the model
            self._last.end = now
        self._start, self._ids, self._rows = now, 0, 0

    def read(self) -> dict[str, float]:
        step = self._last
        if step is None:
            raise ZfxError("This model has no step to measure yet: call zfx.metrics after optimizer.step().")
        if step.peak_bytes is None:
            step.peak_bytes = _take_peak(self._device)
        seconds = _seconds_between(step.start, step.end)
        return {
            "step_seconds": seconds,
            "tokens": step.tokens,
            "tokens_per_second": step.tokens / seconds if seconds else 0.0,
            "peak_bytes": step.peak_bytes,
        }

    def _now(self) -> Moment:
        if self._device.type != "cuda":
            return time.perf_counter()
        # The host runs ahead of the device, so only the device's clock tells when the work ended.
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))


def _main_input(args: tuple, kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    for value in (kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args, *kwargs.values()):
        if isinstance(value, Mapping):
            value = _main_input((), value)
        elif isinstance(value, tuple | list):
            value = _main_input(tuple(value[:1]), {})
        if isinstance(value, torch.Tensor) and not value.is_nested:
            return value
    return None


def _seconds_between(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _take_peak(device: torch.device) -> int:
    """The high-water mark, which then starts anew."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak
    with contextlib.suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            Path("/proc/self/clear_refs").write_text("5")  # Linux's code for resetting that mark
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
