"""Compiles segments with Inductor when they first run. One that fails runs unfused, and reports say so.

The ranks of a machine need the same kernels at the same moments, so all but one would wait for the compiler. Once one
kernel isn't in Inductor's cache, each rank therefore builds a share of the program's kernels, and finds the rest there.
"""

import contextlib
import gc
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from zfx import progress, torch_private
from zfx.ir.segment import Segment
from zfx.runtime.layouts import layout_of
from zfx.torch_private import Kernel

logger = logging.getLogger("zfx")
MOST_KERNELS, MOST_LAYOUTS = 8, 64  # for each segment

Calls = Callable[[], Iterable[tuple[Segment, Sequence[Any]]]]


class _Kernels:
    """Those of one segment. Where its sizes are symbolic, one serves many layouts."""

    def __init__(self) -> None:
        self.built: list[torch_private.Built] = []
        self.by_layout: dict[tuple, Kernel] = {}

    def find(self, segment: Segment, inputs: Sequence[Any], only_cached: bool = False) -> Kernel:
        for built in self.built:
            if kernel := built(inputs):
                return kernel
        if len(self.built) == MOST_KERNELS:
            raise RuntimeError(f"its inputs need more than {MOST_KERNELS} different kernels")
        with _building():
            self.built.append(torch_private.inductor(segment.module(), inputs, segment.is_symbolic, only_cached))
        if (kernel := self.built[-1](inputs)) is None:
            raise RuntimeError("its kernel doesn't take the inputs for which it was built")
        return kernel


_KERNELS: dict[str, _Kernels] = defaultdict(_Kernels)
_REFUSALS: dict[str, str] = {}
_EXPECTED: ContextVar[Calls | None] = ContextVar("expected", default=None)


def refusal(segment: Segment) -> str | None:
    """Why Inductor couldn't compile the segment, if it has tried and failed."""
    return _REFUSALS.get(segment.key)


@contextlib.contextmanager
def expecting(calls: Calls) -> Iterator[None]:
    """Surrounds a program. `calls` guesses with which inputs it will run its segments."""
    token = _EXPECTED.set(calls)
    try:
        yield
    finally:
        _EXPECTED.reset(token)


def run_segment(segment: Segment, *inputs: Any) -> Any:
    kernel = _KERNELS[segment.key].by_layout.get(layout_of(inputs)) or _choose(segment, inputs)
    return kernel(inputs) if kernel else segment.eager(*inputs)


def _choose(segment: Segment, inputs: Sequence[Any]) -> Kernel | None:
    # A batch of gradients has no memory that a kernel could read.
    if segment.key in _REFUSALS or not all(torch_private.has_storage(x) for x in inputs if torch.is_tensor(x)):
        return None
    kernels = _KERNELS[segment.key]
    try:
        kernel = _find_together(segment, inputs)
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {str(error).strip()}".splitlines()[:2]).strip()
        if not _REFUSALS:
            logger.warning("Inductor failed on a segment, which runs unfused; zfx.explain lists them all. %s", reason)
        _REFUSALS[segment.key] = reason
        kernels.by_layout.clear()
        return None
    if len(kernels.by_layout) == MOST_LAYOUTS:
        kernels.by_layout.clear()
    kernels.by_layout[layout_of(inputs)] = kernel
    return kernel


def _find_together(segment: Segment, inputs: Sequence[Any]) -> Kernel:
    """No rank depends on another: what it doesn't find on disk, it builds itself."""
    rank, ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks > 1 and (calls := _EXPECTED.get()):
        with contextlib.suppress(torch_private.NotCached):
            return _KERNELS[segment.key].find(segment, inputs, only_cached=True)
        _EXPECTED.set(None)
        with _building():
            for other, fakes in [call for call in calls() if call[0].key not in _REFUSALS][rank::ranks]:
                with contextlib.suppress(Exception):  # The guess may be at fault, so only a real call is refused.
                    _KERNELS[other.key].find(other, fakes)
    return _KERNELS[segment.key].find(segment, inputs)


@contextlib.contextmanager
def _building() -> Iterator[None]:
    # Inductor makes so many objects that the collector would search the whole heap again and again.
    collects = gc.isenabled()
    gc.disable()
    try:
        with (
            progress.working("building fused kernels, which later runs find on disk"),
            torch_private.without_dispatch_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield
    finally:
        if collects:
            gc.enable()
