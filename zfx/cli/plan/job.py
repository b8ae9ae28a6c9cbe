"""A job as the flags describe it, and the step of any variation on it."""

import argparse
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from zfx.cli.plan.deepspeed import DeepSpeedJob
from zfx.cli.plan.model import ALL_LINEAR, add_lora, load_without_weights
from zfx.errors import OptionError
from zfx.ir.mesh import SAME_BATCH, SHARD, TENSOR
from zfx.ir.skeleton import StateTypes
from zfx.ir.values import Role, Tier
from zfx.options import MeshShape, Options
from zfx.pipeline import state_for
from zfx.planning.simulate.profiles import cost_model
from zfx.report.planner import Planner
from zfx.report.step import Step

Stage = int | str
AUTO = "auto"
# The rest goes to the CUDA context, NCCL and fragmentation, which are no tensors.
COMFORTABLE_SHARE = 0.9
COMPILE_FLAGS = ("fuse", "offload_optimizer", "offload_params", "offload_activations", "memory_budget")


@dataclass(frozen=True)
class Job:
    """What advice may change. Each field but `stage` is the flag of that name."""

    stage: Stage
    seq: int
    batch: int
    accumulate: bool
    checkpointing: bool
    fuse: bool | None
    offload_optimizer: str | None
    offload_params: str | None
    offload_activations: str | None
    memory_budget: str | None
    mesh: MeshShape | None
    expert_parallel: int | None

    def but(self, **changes: Any) -> "Job":
        return replace(self, **changes)


class Estimator:
    """Holds what no advice changes. Each size of batch is traced once, and each job simulated once."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self.ranks: int = arguments.ranks
        self.tp_plan: dict[str, str] | None = arguments.tp_plan
        is_open = not (arguments.mesh or arguments.stages or arguments.deepspeed or arguments.memory_budget)
        self.ranks_meshes: bool = arguments.mesh == AUTO or is_open
        self.cost = cost_model(arguments.device, arguments.ranks)
        self.model = load_without_weights(arguments.model, arguments.checkpointing)
        text = self.model.config.get_text_config()
        self.positions: int | None = getattr(text, "max_position_embeddings", None)
        self.deepspeed = None
        if arguments.deepspeed:
            if self.ranks_meshes:
                raise OptionError("--mesh auto ranks options of zfx.compile, not a config's: leave --deepspeed out.")
            hidden = getattr(text, "hidden_size", None)
            self.deepspeed = DeepSpeedJob(
                arguments.deepspeed, arguments.ranks, arguments.batch, arguments.precision, hidden
            )
        config = self.deepspeed.config if self.deepspeed else None
        self.precision: str = (config.precision or "fp32") if config else arguments.precision or "bf16"
        self.optimizer: str = arguments.optimizer or (self.deepspeed and self.deepspeed.optimizer) or "adamw"
        self.named_stages: list[Stage] = [
            stage if stage == "auto" else int(stage) for stage in dict.fromkeys(arguments.stages or ())
        ] or ([config.stage] if config else [])
        lowest = 3 if arguments.offload_params else 1 if arguments.offload_optimizer else 0
        self.stages = self.named_stages or list(range(lowest, 4))
        self.given = Job(
            stage=self.stages[-1],
            seq=arguments.seq if isinstance(arguments.seq, int) else min(2048, self.positions or 2048),
            batch=arguments.batch or (config and config.micro_batch_size) or 1,
            accumulate=arguments.accumulate or bool(config and config.gradient_accumulation_steps > 1),
            checkpointing=arguments.checkpointing,
            mesh=None if arguments.mesh in (None, AUTO) else tuple(arguments.mesh.items()),
            expert_parallel=arguments.expert_parallel,
            **{name: getattr(arguments, name) for name in COMPILE_FLAGS},
        )
        self._planners: dict[tuple[int, int, bool], Planner] = {}
        self._steps: dict[Job, Step] = {}
        self._states: dict[Options, StateTypes] = {}
        for stage in self.stages:
            self.options(self.given.but(stage=stage))

    def keywords(self, job: Job) -> dict[str, Any]:
        """For `zfx.compile`. Flags overrule a DeepSpeed config."""
        flags = {"stage": job.stage, "precision": self.precision, "grad_dtype": self._arguments.grad_dtype}
        mesh = dict(job.mesh or ())
        is_planned = TENSOR in mesh or not self.ranks_meshes  # A ranking has meshes without a tensor axis too.
        flags |= {"mesh": mesh or None, "expert_parallel": job.expert_parallel}
        flags |= {"tp_plan": self.tp_plan if is_planned else None}
        flags |= {name: getattr(self._arguments, name) for name in ("reduce_dtype", "quantize_traffic")}
        flags |= {name: getattr(job, name) for name in COMPILE_FLAGS}
        configured = self.deepspeed.options_at(job.stage) if self.deepspeed else {}
        return configured | {name: value for name, value in flags.items() if value is not None}

    def options(self, job: Job) -> Options:
        return Options.from_keywords(**self.keywords(job))

    def step(self, job: Job) -> Step:
        if (key := self._canonical(job)) not in self._steps:
            if twin := self._steps.get(key.but(accumulate=not job.accumulate)):
                self._steps[key] = twin.with_accumulating(job.accumulate)
            else:
                self._steps[key] = self.planner(job).step(job.stage, job.accumulate, self.options(job))
        return self._steps[key]

    def has_step(self, job: Job) -> bool:
        return self._canonical(job) in self._steps

    def _canonical(self, job: Job) -> Job:
        """The defaults may be spelt out."""
        return job.but(mesh=job.mesh or ((SHARD, self.ranks),), expert_parallel=job.expert_parallel or 1)

    def mates(self, job: Job) -> int:
        """How many ranks share a batch."""
        return math.prod(size for axis, size in self.options(job).mesh or () if axis in SAME_BATCH)

    def tokens(self, job: Job) -> int:
        """In one micro-batch of all ranks."""
        return job.batch * job.seq * self.ranks // self.mates(job)

    def tokens_per_second(self, job: Job) -> float:
        return self.tokens(job) / self.step(job).simulation.seconds

    def lasting_bytes(self, job: Job) -> int:
        """The state that is on the device throughout the step. The trace of any job will do."""
        options = replace(self.options(job), fuse=False)
        if options not in self._states:
            self._states[options] = state_for(next(iter(self._planners.values())).setting(options))
        lasting = (
            value for value in self._states[options].values() if job.accumulate or value.role is not Role.GRADIENT
        )
        return sum(value.nbytes for value in lasting if value.tier is Tier.DEVICE)

    def planner(self, job: Job) -> Planner:
        key, arguments = (job.batch, job.seq, job.checkpointing), self._arguments
        if key not in self._planners:
            model = load_without_weights(arguments.model, job.checkpointing)
            if arguments.lora:
                model = add_lora(model, arguments.lora, arguments.lora_targets or [ALL_LINEAR])
            try:
                tokens = torch.zeros(job.batch, job.seq, dtype=torch.int64, device="meta")
            except (RuntimeError, TypeError) as error:
                raise OptionError("--batch times --seq is more than a tensor holds: plan fewer tokens.") from error
            inputs = {"input_ids": tokens, "labels": tokens.clone()}
            planner = Planner(model, inputs, self.options(job), arguments.ranks, arguments.device, self.optimizer)
            planner.name = type(self.model).__name__
            self._planners[key] = planner
        return self._planners[key]
