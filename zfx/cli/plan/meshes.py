"""Looks for the meshes worth trying. Each try rewrites the graph, so most are ruled out by reasoning.

Ranks along a context or tensor axis share one batch, so more of them give a step fewer tokens and more exchanges. Only
the smallest such axis that fits can be the fastest. Replicas hold more state, and can save only time spent waiting.
"""

import math
from collections.abc import Callable, Iterator

from zfx.cli.plan.job import Job
from zfx.cli.plan.search import Adviser, peak_of
from zfx.errors import OptionError
from zfx.ir.mesh import CONTEXT, REPLICATE, SHARD, TENSOR
from zfx.options import MESH_AXES


class MeshSearch:
    def __init__(self, adviser: Adviser) -> None:
        self.adviser, self.estimator = adviser, adviser.estimator
        self._node = self.estimator.cost.ranks_per_node

    def ranked(self) -> list[Job]:
        """The meshes that fit, with the most tokens a second first."""
        adviser, speed = self.adviser, self.estimator.tokens_per_second
        stages = sorted(self.estimator.stages, key=str, reverse=True)
        plain = adviser.given.but(stage=stages[0], mesh=((SHARD, self.estimator.ranks),))
        jobs = [plain, *self._with_experts(plain)]
        jobs += self._splits(min(jobs, key=lambda job: peak_of(self.estimator, job)))
        jobs = sorted(filter(adviser.fits, jobs), key=speed, reverse=True)
        if jobs and adviser.waits(jobs[0]):
            jobs += filter(adviser.fits, self._on_one_node(jobs[0]))
        # The table of stages has been through the plain mesh. Others get a second stage, if that may make them first.
        found = {job: adviser.best_stage(job, stages) or job if job == plain else job for job in jobs}
        for job in jobs:
            if job != plain and self.estimator.tokens(job) / adviser.least_seconds(job) > max(
                map(speed, found.values())
            ):
                found[job] = adviser.best_stage(job, stages[:2]) or job
        return sorted(found.values(), key=speed, reverse=True)

    def remedies(self, job: Job) -> list[Job]:
        """Axes that make the job fit. More accumulation keeps the tokens of a step."""
        job = job.but(stage=3)
        if self.estimator.lasting_bytes(job) > self.adviser.limit:  # These axes shard the state no further.
            return []
        with_experts = self._with_experts(job)[:1]
        jobs = list(filter(self.adviser.fits, with_experts))
        return jobs or self._splits([*with_experts, job][0].but(accumulate=True))

    def with_fewer_replicas(self, job: Job) -> list[Job]:
        """As many as fit. Their ranks join the shard axis, and keep their batches."""
        sizes = self._sizes_of(job)
        for factor in (factor for factor in range(2, sizes[REPLICATE] + 1) if not sizes[REPLICATE] % factor):
            merged = sizes | {REPLICATE: sizes[REPLICATE] // factor, SHARD: sizes[SHARD] * factor}
            if fitting := self.adviser.best_stage(self._on_mesh(job, merged)):
                return [fitting]
        return []

    def _with_experts(self, job: Job) -> list[Job]:
        """Over as many ranks as can be, and over as many within a node."""
        if job.expert_parallel:
            return []
        sizes = self._allowed(job, lambda size: job.but(expert_parallel=size))
        near = [size for size in sizes if not self._node % (size * self.estimator.mates(job))]
        jobs = (job.but(expert_parallel=size) for size in dict.fromkeys([*sizes[-1:], *near[-1:]]))
        return list(filter(self._splits_all, jobs))

    def _splits(self, job: Job) -> list[Job]:
        """The smallest context axis that fits, and the smallest tensor axis. Failing that, both together."""
        tensors = self._sizes(job, TENSOR)
        found = [*self._smallest(job, CONTEXT), *self._smallest(job, TENSOR)]
        return found or (list(self._smallest(self._split(job, TENSOR, tensors[-1]), CONTEXT)) if tensors else [])

    def _smallest(self, job: Job, axis: str) -> Iterator[Job]:
        """The peak is convex in a rank's share of the work, so the line through two tries says what can't fit."""
        tried = [(1.0, peak_of(self.estimator, job))]
        for size in self._sizes(job, axis):
            (share, peak), (earlier_share, earlier_peak) = tried[-1], tried[-2] if len(tried) > 1 else (0, 0)
            if peak + (1 / size - share) * (peak - earlier_peak) / (share - earlier_share) > self.adviser.limit:
                continue
            split = self._split(job, axis, size)
            if not self._splits_all(split):
                return
            tried.append((1 / size, peak_of(self.estimator, split)))
            if tried[-1][1] <= self.adviser.limit:
                yield split
                return

    def _sizes(self, job: Job, axis: str) -> list[int]:
        """By which an axis can grow. Every layer waits for the tensor axis, so that stays within a node."""
        most = job.seq if axis == CONTEXT or self._node == 1 else self._node
        is_asked = axis == TENSOR and self.estimator.tp_plan is not None and self._sizes_of(job)[TENSOR] == 1
        sizes = self._allowed(job, lambda size: self._split(job, axis, size), is_asked)
        return [size for size in sizes if size * self._sizes_of(job)[axis] <= most]

    def _allowed(self, job: Job, changed: Callable[[int], Job], is_required: bool = False) -> list[int]:
        """The divisors of the shard axis with which the model can be split."""
        shard, sizes, errors = self._sizes_of(job)[SHARD], [], []
        for size in (size for size in range(2, shard + 1) if not shard % size):
            try:
                self.estimator.planner(job).setting(self.estimator.options(changed(size)))
                sizes.append(size)
            except OptionError as error:
                errors.append(error)
        if is_required and errors and not sizes:
            raise errors[0]
        return sizes

    def _splits_all(self, job: Job) -> bool:
        try:
            return not self.estimator.step(job).idle_axes
        except OptionError:  # a budget that it can't meet, although a further split may
            return True

    def _on_one_node(self, job: Job) -> Iterator[Job]:
        """With a replica on each node, only shards of the gradients cross the network."""
        nodes, rest = divmod(self.estimator.ranks, self._node)
        shard, left_over = divmod(self._node, self.estimator.mates(job))
        if self._node > 1 and nodes > 1 and shard and not rest and not left_over:
            yield self._on_mesh(job, self._sizes_of(job) | {REPLICATE: nodes, SHARD: shard})

    def _split(self, job: Job, axis: str, factor: int) -> Job:
        sizes = self._sizes_of(job)
        return self._on_mesh(job, sizes | {axis: sizes[axis] * factor, SHARD: sizes[SHARD] // factor})

    def _sizes_of(self, job: Job) -> dict[str, int]:
        return dict.fromkeys(MESH_AXES, 1) | dict(job.mesh or {SHARD: self.estimator.ranks})

    @staticmethod
    def _on_mesh(job: Job, sizes: dict[str, int]) -> Job:
        """Experts stay split over as many ranks as the new shard axis allows."""
        mesh = tuple((axis, sizes[axis]) for axis in MESH_AXES if sizes[axis] > 1)
        return job.but(mesh=mesh, expert_parallel=job.expert_parallel and math.gcd(job.expert_parallel, sizes[SHARD]))
