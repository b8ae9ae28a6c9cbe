"""Looks for the options that make a job fit, and for the largest size that does."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zfx.cli.plan.job import Estimator, Job, Stage
from zfx.errors import OptionError
from zfx.ir.mesh import SAME_BATCH
from zfx.ir.values import Phase, StreamName
from zfx.planning.budget.search import BudgetError
from zfx.planning.simulate import Kind

SEQUENCE_MULTIPLE = 64
LONGEST_WITHOUT_A_LIMIT = 1 << 20
INDISTINGUISHABLE = 1.01
"""The simulation can't tell apart times within this ratio."""
MOST_ADVICE = 3
Changes = dict[str, Any]


def largest_within(sizes: Sequence[int], peak_at: Callable[[int], float], limit: float) -> int | None:
    """Each try costs a trace. The peak grows almost linearly, so the line through the last two tries picks the next."""
    low, high = -1, len(sizes)  # the largest known to fit, and the smallest known not to
    index, tried = high - 1, []
    while high - low > 1:
        tried.append((sizes[index], peak_at(sizes[index])))
        low, high = (index, high) if tried[-1][1] <= limit else (low, index)
        (size, peak), (earlier_size, earlier_peak) = tried[-1], tried[max(len(tried) - 2, 0)]
        slope = (peak - earlier_peak) / (size - earlier_size) if len(tried) > 1 else peak / size
        if 0 < slope < math.inf and len(tried) < 8:
            index = bisect.bisect_right(sizes, size + (limit - peak) / slope) - 1
        else:
            index = (low + high) // 2
        index = min(max(index, low + 1), high - 1)
    return sizes[low] if low >= 0 else None


def longest_sequence(
    estimator: Estimator, job: Job, stages: Sequence[Stage], limit: float, up_to: int | None = None
) -> int | None:
    """At any of the stages, and by default up to the model's positions."""
    longest = up_to or estimator.positions or LONGEST_WITHOUT_A_LIMIT
    budget = estimator.options(job).memory_budget
    if budget is not None and budget <= limit:
        # The refusal of a budget of one byte names the least that any plan needs.
        job, limit = job.but(memory_budget="1"), budget
    else:
        stages = [3 if stage == "auto" else stage for stage in stages]  # "auto" would fill the device to the brim
    at_longest = job.but(seq=longest)
    leanest = min((at_longest.but(stage=stage) for stage in stages), key=lambda job: peak_of(estimator, job))
    multiples = range(SEQUENCE_MULTIPLE, longest + SEQUENCE_MULTIPLE, SEQUENCE_MULTIPLE)
    found = largest_within(multiples, lambda seq: peak_of(estimator, leanest.but(seq=min(seq, longest))), limit)
    return found and min(found, longest)


def peak_of(estimator: Estimator, job: Job) -> float:
    try:
        return estimator.step(job).simulation.peak_bytes
    except BudgetError as error:
        return error.smallest or math.inf


class Adviser:
    """Tries the options that leave the training as it is: the same tokens in a step, in the same precision."""

    def __init__(self, estimator: Estimator, given: Job, limit: float) -> None:
        self.estimator, self.limit = estimator, limit
        self._budget = f"{limit // 1e8 / 10:g}GB" if limit >= 1e9 else str(int(limit))
        budget = estimator.options(given).memory_budget
        self._has_budget = budget is not None
        self.given = given.but(memory_budget=self._budget) if budget is not None and budget > limit else given
        lowest = min((stage for stage in estimator.stages if isinstance(stage, int)), default=3)
        self._stages = list(range(3, lowest - 1, -1))
        self._activations: dict[tuple, int] = {}

    def remedies(self) -> list[Changes]:
        """Those that the job lacks, and its model allows."""
        job, options = self.given, self.estimator.options(self.given.but(stage=3))
        model = self.estimator.model
        table: list[tuple[Changes, object]] = [
            ({"fuse": True}, not options.fuse),
            ({"batch": 1, "accumulate": True}, job.batch > 1),
            ({"checkpointing": True}, not job.checkpointing and _can_checkpoint(model)),
            ({"offload_optimizer": "cpu"}, not options.offload_optimizer),
            ({"offload_params": "cpu"}, not options.offload_params),
        ]
        return [changes for changes, applies in table if applies]

    def with_every_remedy(self, offloading: bool = True) -> Job:
        remedies = [changes for changes in self.remedies() if offloading or "cpu" not in changes.values()]
        return self._applied(remedies).but(stage=3)

    def cheapest(self) -> list[Job]:
        """The fastest jobs that fit, and that need each of their remedies."""
        remedies = self.remedies()
        found: list[tuple[tuple[Changes, ...], Job]] = []
        for number in range(len(remedies) + 1):
            for chosen in itertools.combinations(remedies, number):
                is_needless = any(all(changes in chosen for changes in enough) for enough, _ in found)
                if not is_needless and (job := self.best_stage(self._applied(chosen))):
                    found.append((chosen, job))
        jobs = sorted((self._with_largest_batch(job) for _, job in found), key=self.seconds)
        return sorted([*jobs, *self._within_budget(jobs[:1])], key=self.seconds)[:MOST_ADVICE]

    def seconds(self, job: Job) -> float:
        """For the tokens of one given batch, and one update."""
        simulation = self.estimator.step(job).simulation
        more_micro_batches = self.estimator.tokens(self.given) // self.estimator.tokens(job) - 1
        return simulation.seconds + more_micro_batches * simulation.timeline.phases[Phase.UPDATE][0]

    def _applied(self, remedies: Sequence[Changes]) -> Job:
        return self.given.but(**{name: value for changes in remedies for name, value in changes.items()})

    def best_stage(self, job: Job, stages: Sequence[Stage] = ()) -> Job | None:
        """Of stages that are equally fast, one that was asked for comes first, and then the smallest."""
        fitting: list[Job] = []
        for staged in (job.but(stage=stage) for stage in stages or self._stages):
            # A lower stage takes more memory, and can save only the time spent waiting.
            is_wanted = staged.stage in self.estimator.named_stages or not fitting or self.waits(fitting[-1])
            if is_wanted and self.fits(staged):
                fitting.append(staged)
        fastest = min(map(self.seconds, fitting), default=0.0)
        return min(
            (job for job in fitting if self.seconds(job) <= fastest * INDISTINGUISHABLE),
            key=lambda job: (job.stage not in self.estimator.stages, peak_of(self.estimator, job)),
            default=None,
        )

    def waits(self, job: Job) -> bool:
        return self.estimator.step(job).simulation.seconds > self.least_seconds(job) * INDISTINGUISHABLE

    def least_seconds(self, job: Job) -> float:
        """If it never waited for state. Where that lives doesn't change the exchanges of activations."""
        simulation = self.estimator.step(job).simulation
        return simulation.seconds - simulation.exposed_seconds + simulation.timeline.stalls.get(StreamName.EXCHANGE, 0)

    def fits(self, job: Job) -> bool:
        """Where state lives doesn't change activations, so most jobs are ruled out without being simulated."""
        splits = tuple(dict(job.mesh or ()).get(axis, 1) for axis in SAME_BATCH)
        compute = (job.batch, job.checkpointing, job.fuse, splits, job.expert_parallel)
        try:
            room = math.inf if self._has_budget else self.limit - self._activations.get(compute, 0)
            if room < 0 or (not self.estimator.has_step(job) and self.estimator.lasting_bytes(job) > room):
                return False
            simulation = self.estimator.step(job).simulation
        except OptionError:  # a stage without this offload, or a budget that it can't meet
            return False
        self._activations[compute] = max(simulation.memory.on_device[Kind.ACTIVATIONS])
        return simulation.peak_bytes <= self.limit

    def _with_largest_batch(self, job: Job) -> Job:
        whole = self.given.batch
        if job.batch == whole or self._has_budget:
            return job
        small = [size for size in range(1, math.isqrt(whole) + 1) if whole % size == 0]
        divisors = sorted({*small, *(whole // size for size in small)} - {whole})
        batch = largest_within(divisors, lambda size: peak_of(self.estimator, job.but(batch=size)), self.limit)
        return job.but(batch=batch or job.batch)

    def _within_budget(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """A memory budget recomputes and offloads only as much as it must, which may be faster than doing all."""
        for job in () if self._has_budget else jobs:
            recomputes = job.checkpointing != self.given.checkpointing
            offloads = job.offload_optimizer != self.given.offload_optimizer
            if (recomputes or offloads) and not self.estimator.step(job).opaque:
                partial = job.but(checkpointing=self.given.checkpointing, memory_budget=self._budget)
                fits = peak_of(self.estimator, partial) <= self.limit
                if fits and self.seconds(partial) * INDISTINGUISHABLE < self.seconds(job):
                    yield partial


def _can_checkpoint(model: Any) -> bool:
    return any(getattr(model, f"supports_{kind}_checkpointing", False) for kind in ("activation", "gradient"))
