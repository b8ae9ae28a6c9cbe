"""What compiling has cost a model, and whether it can afford more.

A step that runs compiled saves a share of its time, and that is what later traces may spend. Each rank decides for
itself, as it does about all of its traces.
"""

import collections
import contextlib
import gc
import time
from collections.abc import Iterator

import torch

from zfx import progress

FREE_CALLS = 10
"""The first calls show what varies, and are traced at any cost."""
SAVED_SHARE = 0.15
WAITING_SHARE = 0.03
"""Of the time of a step that ran eagerly for want of a trace, so that tracing is tried again."""
SMALL_CHANGE = 1.0
"""So many seconds can always be saved up, and otherwise the cost of the dearest compile."""
WINDOW, PATIENCE = 50, 1000
"""A cause that keeps coming back is paid for by the last WINDOW calls alone, or else once in PATIENCE calls."""
USUAL_TRACES = 2  # for one cause


class Ledger:
    _was_frozen = False

    def __init__(self) -> None:
        self.causes: collections.Counter[tuple[str, str]] = collections.Counter()
        """How many traces each value and line has caused."""
        self.seconds = 0.0
        self.saves_memory = False
        """Whether the model may fit only when it is compiled, which is then worth any time."""
        self.steps = 0
        """Of the optimizer."""
        self._calls = 0
        self._costs: dict[str, float] = {}
        """Of each module's last compile."""
        self._credit, self._share = SMALL_CHANGE, SAVED_SHARE
        self._recent: collections.deque[float] = collections.deque([0.0], maxlen=WINDOW)
        """What each of the last calls has saved, less what it has spent."""
        self._last_trace, self._since = 0, time.monotonic()

    @staticmethod
    def _heap_is_frozen() -> bool:
        """By the script. Python counts frozen objects one by one, so a yes is remembered."""
        Ledger._was_frozen = Ledger._was_frozen or gc.get_freeze_count() > 0
        return Ledger._was_frozen

    def begin_call(self) -> None:
        """One from outside the model."""
        now, most = time.monotonic(), max(SMALL_CHANGE, *self._costs.values(), 0.0)
        self._calls += 1
        is_free = self._calls <= FREE_CALLS + 1
        saved = self._share * (now - self._since)
        self._credit = most if is_free else min(self._credit + saved, most)
        self._recent[-1] = 0.0 if is_free else self._recent[-1] + saved
        self._recent.append(0.0)
        self._since, self._share = now, SAVED_SHARE

    def affords(self, module: str, cause: str, source: str) -> bool:
        # Eager code may round otherwise, so a run that is to be repeatable can't go by the clock.
        is_priceless = self.saves_memory or torch.are_deterministic_algorithms_enabled()
        keeps_coming = self.causes[cause, source] >= USUAL_TRACES and self._calls - self._last_trace < PATIENCE
        credit = min(self._credit, sum(self._recent)) if keeps_coming else self._credit
        if is_priceless or self._calls <= FREE_CALLS or credit >= self._costs.get(module, 0.0):
            return True
        self._share = WAITING_SHARE
        return False

    @contextlib.contextmanager
    def tracing(self, module: str, cause: str, source: str) -> Iterator[None]:
        self.causes[cause, source] += 1
        self._costs[module], self._last_trace = 0.0, self._calls
        with self.compiling(module, f"tracing {module or 'the model'} for {cause}"):
            yield

    @contextlib.contextmanager
    def compiling(self, module: str, task: str) -> Iterator[None]:
        # All that compiling makes lives on, so the collector would search a large heap for nothing.
        collects, started, work = gc.isenabled(), time.monotonic(), time.thread_time()
        is_early = collects and self._calls <= FREE_CALLS and not Ledger._heap_is_frozen()
        if is_early:
            gc.collect(1)
        gc.disable()
        try:
            with progress.working(task):
                yield
        finally:
            if is_early:  # Makes it all old, unsearched. Later compiles must count towards a full collection.
                gc.freeze()
                gc.unfreeze()
            if collects:
                gc.enable()
            self.charge(module, time.thread_time() - work, time.monotonic() - started)

    def charge(self, module: str, cost: float, waited: float) -> None:
        """`cost` leaves out the time for which other processes had the core."""
        self._costs[module] = self._costs.get(module, 0.0) + cost
        self._recent[-1] -= cost
        self._credit, self._since, self.seconds = self._credit - cost, self._since + waited, self.seconds + waited
