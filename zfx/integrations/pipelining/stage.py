"""`zfx.PipelineStage`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from zfx import torch_private
from zfx.engine.compiled_model import Engine
from zfx.engine.pipelines import Pipeline
from zfx.errors import OptionError, ZfxError
from zfx.integrations.pipelining.joining import DOING, join
from zfx.integrations.pipelining.shapes import (
    Given,
    check_given,
    common_shapes,
    described,
    given_along,
    inferring,
    shapes_of,
)
from zfx.integrations.pipelining.ties import refuse_declared_ties, warn_of_likely_ties
from zfx.runtime.interrupts import Hold


class PipelineStage(pipelining.PipelineStage):
    """torch's `PipelineStage`, for a module that `zfx.compile` returned. It works with any of torch's schedules.

    All ranks of all stages create theirs together. From then on clipping, fp16's skipped steps, `zfx.save`, `zfx.load`
    and `zfx.full_state_dict` span the whole pipeline, and all its ranks call them.
    """

    def __init__(
        self,
        submodule: torch.nn.Module,
        stage_index: int,
        num_stages: int,
        device: torch.device,
        input_args: Any = None,
        output_args: Any = None,
        *,
        group: dist.ProcessGroup | None = None,
        dw_builder: Callable[[], Callable[..., None]] | None = None,
        **more: Any,
    ) -> None:
        if not dist.is_initialized():
            raise OptionError("A pipeline needs a process group: start the script with zfx run or torchrun.")
        pipeline = join(submodule, stage_index, num_stages, device, dist.group.WORLD if group is None else group)
        self._engine = Engine.of(submodule)
        with pipeline.world.all_or_none(DOING):
            refuse_declared_ties(pipeline)
        if pipeline.is_complete:
            warn_of_likely_ties(pipeline, DOING)
        # A compiled backward gives both kinds of gradient at once. With a builder, torch runs it for the inputs' step.
        more |= {"group": group, "dw_builder": dw_builder or _nothing_left}
        super().__init__(submodule, stage_index, num_stages, device, input_args, output_args, **more)
        self._given = Given.of(input_args, output_args)
        self._prepared_for: Any = None
        self._inference = contextlib.ExitStack()

    @property
    def _pipeline(self) -> Pipeline:
        assert self._engine.pipeline is not None
        return self._engine.pipeline

    # The beginning of a step.

    def clear_runtime_states(self) -> None:
        self._inference.close()
        super().clear_runtime_states()
        if (step := torch_private.ScheduleStep.running()) is not None:
            stages = [stage for stage in step.stages if isinstance(stage, PipelineStage)]
            if self is stages[-1]:
                self._pipeline.check()
                # A handler that raised midway would leave the other stages waiting. It runs after the next zfx call.
                hold = Hold(during=step.frame)
                try:
                    self._begin(step, stages)
                except BaseException:
                    hold.release()
                    raise
                self._pipeline.chunks_left = step.count * len(stages)
                if not self.has_backward:  # No such call may follow.
                    hold.release()

    def _begin(self, step: torch_private.ScheduleStep, stages: list["PipelineStage"]) -> None:
        """Nothing has been sent yet, so after an error here all ranks can go on with another batch."""
        world = self._pipeline.world
        doing = (
            f"{type(step.schedule).__name__}.{'step' if self.has_backward else 'eval'}() of {step.count} micro-batches"
        )
        world.sync.together(doing)
        try:
            is_ready = all(stage._prepared_for == stage._needs(step) for stage in stages)
        except Exception:  # It comes again below, where all ranks hear of it.
            is_ready = False
        if world.sync.vote(0, 1, is_ready, doing) and is_ready:
            return
        given = given_along(self._pipeline.pipe, {stage.stage_index: stage._given for stage in stages})
        with world.all_or_none(doing):
            if {stage._engine for stage in stages} != set(self._pipeline.engines) or len(stages) < len(step.stages):
                raise OptionError("The schedule must have all of this rank's stages of one pipeline, and no others.")
            refuse_declared_ties(self._pipeline)
            check_given(given)
            needs = [stage._needs(step) for stage in stages]
        step.start_anew([stage for stage in stages if stage._given.inputs is None])
        inference = contextlib.ExitStack()
        for stage, need in zip(stages, needs, strict=True):
            stage._prepared_for, stage._inference = need, inference
            inference.enter_context(inferring(stage, stage._run))

    def _needs(self, step: torch_private.ScheduleStep) -> Any:
        """All that torch's buffers depend on."""
        args, kwargs = common_shapes(step)
        if self.is_first and self._given.inputs not in (None, args):
            raise OptionError(
                f"A micro-batch is {', '.join(args)}, but input_args is {', '.join(self._given.inputs or ())}. Leave "
                "out input_args and output_args, so that shapes are inferred whenever they change."
            )
        with torch_private.without_torch_function():
            trains = [master.requires_grad for master in self._engine.masters.values()]
        return weakref.ref(step.schedule), self.has_backward, args, kwargs, trains

    # Forward.

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Any:
        self._inference.close()
        with torch.set_grad_enabled(self.has_backward and torch.is_grad_enabled()):
            output = self._run(*args, **kwargs)
        with self._failing_together():
            sent, room = shapes_of(output), [described(each) for each in torch_private.expected_outputs(self)]
            if not self.is_last and sent != room:
                raise ZfxError(
                    f"Stage {self.stage_index} gives {', '.join(sent)}, but the next has room for {', '.join(room)}. "
                    "Its outputs must fit output_args, if given, and their shapes must not depend on values."
                )
        if not self.has_backward:
            self._finish_chunk()
        return output

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._failing_together():
            output = self._engine.model(*args, **kwargs)
            if isinstance(output, Mapping):
                output = tuple(output.values()) if len(output) > 1 else next(iter(output.values()))
            items = output if isinstance(output, tuple | list) else (output,)
            if others := [type(item).__name__ for item in items if not isinstance(item, torch.Tensor)]:
                raise OptionError(
                    f"Stage {self.stage_index} returns a {others[0]}, where torch's pipelines take only tensors. For a "
                    "transformers model, set config.use_cache = False."
                )
        if self._engine.store.scaler is None:
            return output
        # Those with a gradient leave an fp16 model in fp32, and the buffers must do with and without gradients.
        widened = tuple(item.float() if item.dtype is torch.float16 else item for item in items)
        return widened if items is output else widened[0]

    # Backward.

    def backward_maybe_with_nosync(self, backward_type: Any, bwd_kwargs: dict, last_backward: bool = False) -> Any:
        # Other stages reduce after they have passed their gradient on, while those before them still compute.
        reduces = last_backward and self.is_first
        if (scaler := self._engine.store.scaler) is not None:
            scaler.was_used = True
        with self._failing_together(), contextlib.nullcontext() if reduces else self._engine.no_sync():
            gradients = super().backward_maybe_with_nosync(backward_type, bwd_kwargs, last_backward)
        self._finish_chunk()
        return gradients

    # V-shaped schedules pass gradients between a rank's own stages in eval too, where torch's methods would raise.

    def get_local_bwd_output(self, mb_index: int) -> Any:
        return super().get_local_bwd_output(mb_index) if self.has_backward else ()

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None:
        if self.has_backward:
            super().set_local_bwd_input(next_stage_bwd_outputs, mb_index)

    def perform_reduce_grad(self, grad_scale_factor: int) -> None:
        self.scale_grads(grad_scale_factor)

    def scale_grads(self, grad_scale_factor: int) -> None:
        if not self.has_backward:  # torch calls it in eval too.
            return
        with self._failing_together():
            if self._engine.buckets.synchronizes or grad_scale_factor != 1:
                self._engine.backward.reduce_local_sums()
            super().scale_grads(grad_scale_factor)

    def _finish_chunk(self) -> None:
        self._pipeline.chunks_left = max(self._pipeline.chunks_left - 1, 0)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """The other stages wait for this one's tensors."""
        try:
            yield
        except BaseException as error:
            self._pipeline.give_up(error)
            raise


def _nothing_left() -> Callable[..., None]:
    return lambda: None
