"""The compiled models that are the stages of one pipeline, and what they decide together: the norm, and overflows.

Each stage is a model of its own, on a world of its own. Wherever all stages take part, they meet in the world of all
their ranks before anything else, so that a rank that is elsewhere gives an error and no hang.
"""

import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from zfx.errors import CollectiveError, OptionError
from zfx.runtime.comm.groups import World
from zfx.runtime.comm.rounds import hang_up, lost_contact
from zfx.runtime.interrupts import Hold

if TYPE_CHECKING:
    from zfx.engine.compiled_model import Engine

Value = TypeVar("Value")


class Pipeline:
    def __init__(self, world: World, inner: World, leaders: list[int], pipe: Any, stages: int) -> None:
        self.world, self.inner = world, inner
        """The ranks of all stages, and those that share this rank's."""
        self.pipe, self.place, self.stages = pipe, 0 if pipe is None else pipe.rank(), stages
        """torch's pipeline group, whose ranks are the *places*."""
        self.leaders = leaders
        """For each place, the first rank in `world` that has its stages."""
        self.chunks_left = 0
        """How often this rank's stages have yet to finish a micro-batch in the schedule's step."""
        self.parts: dict[int, Engine] = {}
        """This rank's stages, by index."""

    @staticmethod
    def around(engine: "Engine") -> "Pipeline":
        """A model that is no stage is a pipeline of one."""
        if engine.pipeline is not None:
            engine.pipeline.check()
            return engine.pipeline
        alone = Pipeline(engine.world, engine.world, [0], None, 1)
        alone.parts[0] = engine
        return alone

    @property
    def engines(self) -> list["Engine"]:
        return [self.parts[index] for index in sorted(self.parts)]

    @property
    def rank(self) -> int:
        """This rank's number if the places followed each other, whichever way the mesh lies."""
        return self.place * self.inner.size + self.inner.rank

    @property
    def is_complete(self) -> bool:
        return len(self.parts) * len(self.leaders) == self.stages

    def check(self) -> None:
        """Comes before the ranks meet."""
        if self.chunks_left:
            self.give_up(
                error := CollectiveError(
                    "A step of the pipeline's schedule has begun and not ended, and other stages wait for its tensors. "
                    "Make this call between steps. If the step failed, start again from the last checkpoint."
                )
            )
            raise error
        if not self.is_complete:
            raise OptionError(
                f"Only {len(self.parts) * len(self.leaders)} of the pipeline's {self.stages} stages exist: make each "
                "a zfx.PipelineStage first."
            )

    def from_each_place(self, value: Value, doing: str) -> list[Value]:
        """What the leaders give, and for its own place what this rank gives. All ranks call it."""
        if len(self.leaders) == 1:
            return [value]
        values = self.world.sync.exchange(value if self.inner.rank == 0 else None, doing)
        return [value if place == self.place else values[rank] for place, rank in enumerate(self.leaders)]

    # The optimizer's step.

    @property
    def scales_loss(self) -> bool:
        return any(engine.store.scaler is not None for engine in self.engines)

    def meet(self, doing: str, given: Collection["Engine"], needs_all: bool) -> None:
        """Comes before a call on the parameters of `given`, which `needs_all` stages if one decision spans them."""
        self.check()
        self.world.sync.together(doing)
        if not needs_all or len(self.parts) == 1:
            return
        has_all = all(engine in given or not engine.weights.trainable for engine in self.engines)
        if not self.world.sync.vote(0, 1, has_all, doing) or not has_all:
            raise OptionError(
                f"{doing} needs the gradients of the whole pipeline, to clip them or to look for an overflow, but on "
                "some rank it lacks a stage. Give it the parameters of all the rank's stages at once."
            )

    def _numbers_of_places(self, own: torch.Tensor) -> torch.Tensor:
        """A row of the numbers from each place, whose ranks all have the same. They stay on the device."""
        table = torch.zeros(len(self.leaders), own.numel(), dtype=torch.float32, device=self.world.device.torch_device)
        if self.inner.rank == 0 or len(self.leaders) == 1:
            table[self.place] = own
        if len(self.leaders) > 1:
            try:
                self.world.admit(self.world.reduce_group, "norm", own.numel())
                dist.all_reduce(table, group=self.world.reduce_group)
            except RuntimeError as error:
                self.world.sync.give_up(reported := lost_contact("the pipeline's gradient norm", error))
                raise reported from error
        return table

    def other_squares(
        self, measured: Mapping["Engine", tuple[torch.Tensor, torch.Tensor]], outside: list[torch.Tensor]
    ) -> torch.Tensor:
        """The squared norm of the other places' gradients, given each local model's with whether it has overflowed.

        In fp16 it is infinite if any stage has overflowed, and every stage's loss scale follows.
        """
        squares, overflows = zip(*measured.values(), strict=True)
        own = torch.stack([torch.stack([*squares, *outside]).sum(), torch.stack(overflows).any().float()])
        table = self._numbers_of_places(own)
        table[self.place, 0].zero_()
        others, overflowed = table[:, 0].sum(), table[:, 1].any()
        for engine in dict.fromkeys((*self.engines, *measured)):
            if engine.store.scaler is not None:
                engine.store.scaler.adjust(overflowed)
        return others.masked_fill(overflowed, math.inf) if self.scales_loss else others

    def overflowed(self, engines: Collection["Engine"]) -> bool:
        """For an optimizer that measures no norm."""
        return self.scales_loss and bool(self.other_squares({e: e.buckets.measure({}) for e in engines}, []).isinf())

    def total_norm(self, own: torch.Tensor, order: float, owners: list[Any]) -> torch.Tensor:
        with Hold():
            self.meet("clip_grad_norm_", owners, needs_all=True)
            norms = self._numbers_of_places(own)
        return (norms.sum() if order == 0 else torch.linalg.vector_norm(norms, order)).to(own)

    def give_up(self, cause: BaseException) -> None:
        """The other ranks raise at once, rather than at their timeout."""
        for world in (self.inner, self.world):
            world.sync.give_up(cause)
        if self.pipe is not None and "gloo" in dist.get_backend_config(self.pipe):
            hang_up(self.pipe)


def meet_at_step(engines: Collection["Engine"], clips: bool) -> Pipeline | None:
    """Begins the step of an optimizer of these models. Gives their pipeline, if they are in one."""
    pipelines = list(dict.fromkeys(engine.pipeline for engine in engines if engine.pipeline is not None))
    if len(pipelines) > 1:
        raise OptionError("The optimizer has the parameters of several pipelines: give each its own optimizer.")
    for pipeline in pipelines:
        pipeline.meet("optimizer.step()" + " with max_grad_norm" * clips, engines, clips or pipeline.scales_loss)
    return next(iter(pipelines), None)
