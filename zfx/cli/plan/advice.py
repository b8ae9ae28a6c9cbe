"""Words what the search found, as flags and code to paste."""

import json
import math
from dataclasses import asdict
from typing import Any

from zfx.cli.plan.deepspeed import as_config_keys
from zfx.cli.plan.job import COMFORTABLE_SHARE, COMPILE_FLAGS, Estimator, Job
from zfx.cli.plan.meshes import MeshSearch
from zfx.cli.plan.model import checkpointing_method
from zfx.cli.plan.search import MOST_ADVICE, Adviser, longest_sequence
from zfx.ir.values import Tier
from zfx.report.summary import aligned, duration, size


def advise(estimator: Estimator, given: Job, capacity: float, is_tight: bool) -> list[str]:
    """For a job that fits tightly or not at all."""
    adviser = Adviser(estimator, given, capacity * COMFORTABLE_SHARE)
    if jobs := _cheapest(adviser):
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
    if estimator.deepspeed and estimator.ranks > 1:
        lines.append("With a DeepSpeed config no axis is tried: plan one with --mesh or --expert-parallel.")
    if seq := longest_sequence(estimator, leanest, [leanest.stage], adviser.limit, up_to=given.seq):
        flags = _flags(estimator, given, leanest.but(seq=seq))
        return [*lines, f"The longest sequence that can fit has {seq:,} tokens. Add:", "", f"  {flags}"]
    return [*lines, "Nor does a shorter sequence: use a device with more memory."]


def _cheapest(adviser: Adviser) -> list[Job]:
    """An axis is tried alone. It is combined with other remedies only if nothing else helps."""
    estimator, jobs = adviser.estimator, adviser.cheapest()
    if estimator.deepspeed is None and not estimator.planner(adviser.given).opaque:
        search, bases = MeshSearch(adviser), (adviser.with_every_remedy(offloading) for offloading in (False, True))
        jobs += [*search.with_fewer_replicas(adviser.given), *search.remedies(adviser.given)]
        for base in dict.fromkeys(bases):
            jobs = jobs or search.remedies(base)
    return sorted(jobs, key=adviser.seconds)[:MOST_ADVICE]


def rank_meshes(estimator: Estimator, given: Job, capacity: float | None, with_script: bool) -> list[str]:
    if estimator.planner(given).opaque:
        return ["Meshes aren't ranked, since the time of opaque code is unknown. Plan one with --mesh."]
    limit = capacity * COMFORTABLE_SHARE if capacity else math.inf
    if not (jobs := MeshSearch(Adviser(estimator, given, limit)).ranked()):
        return ["No mesh fits with room to spare."]
    table = [["mesh", "stage", "peak", "sent", "step", "tokens", "tokens/s"]]
    for job in jobs:
        simulation, experts = estimator.step(job).simulation, job.expert_parallel != given.expert_parallel
        flags = flag("mesh", job.mesh) + f" {flag('expert_parallel', job.expert_parallel)}" * experts
        sizes = map(size, (simulation.peak_bytes, simulation.wire_bytes))
        tokens = (f"{number:,.0f}" for number in (estimator.tokens(job), estimator.tokens_per_second(job)))
        table.append([flags, str(job.stage), *sizes, duration(simulation.seconds), *tokens])
    script = (f"  {line}" for line in _script(estimator, given, jobs[0], keeps_tokens=False))
    heading = "These meshes fit, with the fastest first. Tokens are those of all ranks."
    ending = ["", "For the first, in the training script:", "", *script] if with_script else []
    return [heading, "", *aligned(table), *ending]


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
    return " ".join(flag(name, value) for name, value in _changes(estimator, given, job).items())


def flag(name: str, value: Any) -> str:
    value = ",".join(f"{axis}={ranks}" for axis, ranks in value) if name == "mesh" else value
    return f"--{'stages' if name == 'stage' else name.replace('_', '-')}" + ("" if value is True else f" {value}")


def _script(estimator: Estimator, given: Job, job: Job, keeps_tokens: bool = True) -> list[str]:
    lines = []
    if (mates := estimator.mates(job)) != estimator.mates(given):
        lines.append(f"# give each {mates} neighbouring ranks the same batch")
    if keeps_tokens and (times := estimator.tokens(given) // estimator.tokens(job)) > 1:
        lines.append(f"# micro-batches of {job.batch}, and {times} times the accumulation steps")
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
    return json.dumps(value) if isinstance(value, str | dict) else repr(value)
