"""Words what the search found, as flags and code to paste."""

import json
from dataclasses import asdict
from typing import Any

from zfx.cli.plan.deepspeed import as_config_keys
from zfx.cli.plan.job import COMFORTABLE_SHARE, COMPILE_FLAGS, Estimator, Job
from zfx.cli.plan.model import checkpointing_method
from zfx.cli.plan.search import Adviser, longest_sequence
from zfx.ir.values import Tier
from zfx.report.summary import aligned, duration, size


def advise(estimator: Estimator, given: Job, capacity: float, is_tight: bool) -> list[str]:
    """For a job that fits tightly or not at all."""
    adviser = Adviser(estimator, given, capacity * COMFORTABLE_SHARE)
    if jobs := adviser.cheapest():
        return [
            "Add one of these to the command, and it fits. The first is the cheapest.",
            *_ways(adviser, given, jobs),
        ]
    if is_tight:
        return ["No option gives it more room."]
    squeezed = Adviser(estimator, given, capacity)
    if jobs := squeezed.cheapest():
        return ["Add one of these to the command, and it fits, but tightly.", *_ways(squeezed, given, jobs)]
    leanest = adviser.with_every_remedy()
    lines = ["No option makes it fit."]
    if seq := longest_sequence(estimator, leanest, [leanest.stage], adviser.limit, up_to=given.seq):
        flags = _flags(estimator, given, leanest.but(seq=seq))
        return [*lines, f"The longest sequence that can fit has {seq:,} tokens. Add:", "", f"  {flags}"]
    return [*lines, "Nor does a shorter sequence: use a device with more memory."]


def _ways(adviser: Adviser, given: Job, jobs: list[Job]) -> list[str]:
    estimator = adviser.estimator
    simulations = [estimator.step(job).simulation for job in jobs]
    tiers = [t for t in Tier if t is Tier.DEVICE or any(simulation.peak_bytes_in(t) for simulation in simulations)]
    table = [["add", "stage", "peak", *tiers[1:], "step"]]
    for job, simulation in zip(jobs, simulations, strict=True):
        peaks = (size(simulation.peak_bytes_in(tier)) for tier in tiers)
        table.append([_flags(estimator, given, job), str(job.stage), *peaks, duration(adviser.seconds(job))])
    script = (f"  {line}" for line in _script(estimator, given, jobs[0]))
    return ["", *aligned(table), "", "For the first, in the training script:", "", *script]


def _changes(estimator: Estimator, given: Job, job: Job) -> dict[str, Any]:
    changes = {name: value for name, value in asdict(job).items() if value != getattr(given, name) and name != "stage"}
    # The command compares the stages that are named, or all. One that is named may rule an offload out.
    named, offloads = estimator.named_stages, changes.keys() & {"offload_optimizer", "offload_params"}
    is_compared = named in ([], [job.stage]) or (job.stage in named and not offloads)
    return changes if is_compared else {"stage": job.stage} | changes


def _flags(estimator: Estimator, given: Job, job: Job) -> str:
    return " ".join(
        f"--{'stages' if name == 'stage' else name.replace('_', '-')}" + ("" if value is True else f" {value}")
        for name, value in _changes(estimator, given, job).items()
    )


def _script(estimator: Estimator, given: Job, job: Job) -> list[str]:
    lines = []
    if job.batch != given.batch:
        lines.append(f"# micro-batches of {job.batch}, and {given.batch // job.batch} times the accumulation steps")
    if job.checkpointing:
        lines.append(f"model.{checkpointing_method(estimator.model)}()")
    if estimator.deepspeed is None:
        keywords = ", ".join(f"{name}={_literal(value)}" for name, value in estimator.keywords(job).items())
        return [*lines, f"model = zfx.compile(model, {keywords})"]
    options = {name: value for name in COMPILE_FLAGS if (value := getattr(job, name))}
    if keys := as_config_keys(
        options | ({} if job.stage == estimator.deepspeed.config.stage else {"stage": job.stage})
    ):
        lines.append(f"# merge into the DeepSpeed config: {json.dumps(keys)}")
    return lines


def _literal(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)
