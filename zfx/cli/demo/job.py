"""One rank's part of the demo: an ordinary training loop, once for each stage."""

import gc
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

import zfx
from zfx.cli.demo.tasks import Task


@dataclass(frozen=True)
class Job:
    task: Task
    stages: tuple[int, ...]
    steps: int
    ranks: int
    precision: str
    device: str


@dataclass(frozen=True)
class StepDone:
    stage: int
    loss: float


@dataclass(frozen=True)
class StageDone:
    stage: int
    parameters: int
    losses: list[float]
    seconds: list[float]
    state_bytes: int
    peak_bytes: int
    wire_bytes: int


Listener = Callable[[StepDone | StageDone], None]


def train(job: Job, listener: Listener) -> None:
    """Every stage starts from the same weights and sees the same batches, so their losses can be compared."""
    for stage in job.stages:
        listener(train_stage(job, stage, listener))
        gc.collect()


def train_stage(job: Job, stage: int, listener: Listener) -> StageDone:
    task = job.task
    model = task.build_model().to(job.device)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    model = zfx.compile(model, stage=stage, precision=job.precision)
    optimizer = zfx.optim.AdamW(model.parameters(), lr=task.learning_rate, max_grad_norm=1.0)
    losses, seconds = [], []
    for tokens in itertools.islice(task.batches(dist.get_rank()), job.steps):
        start = time.perf_counter()
        loss = task.loss(model, tokens.to(job.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach().float() / job.ranks
        dist.all_reduce(mean)
        losses.append(mean.item())
        seconds.append(time.perf_counter() - start)
        listener(StepDone(stage, losses[-1]))
    report = zfx.explain(model)
    return StageDone(stage, parameters, losses, seconds, report.state_bytes, report.peak_bytes, report.wire_bytes)
