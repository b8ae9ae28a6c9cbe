"""torch receives into buffers of fixed shapes, and gloo fills part of one without complaint. So each step begins by
comparing its micro-batches with those that the buffers were made for."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zfx import torch_private
from zfx.capture.trees import map_tensors
from zfx.errors import OptionError

Shapes = list[str]


def shapes_of(tensors: Any) -> Shapes:
    """Of all tensors in a tree."""
    found: Shapes = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(described(tensor))
        return tensor

    map_tensors(tensors, note)
    return found


def described(tensor: Any) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def common_shapes(step: torch_private.ScheduleStep) -> tuple[Shapes, Shapes]:
    """Those of every micro-batch's args, and of its kwargs."""
    first, *others = each = [(shapes_of(args), shapes_of(kwargs)) for args, kwargs in step.microbatches()]
    if len(each) != step.count or any(other != first for other in others):
        listed = "; ".join(dict.fromkeys(", ".join(args + kwargs) for args, kwargs in each))
        raise OptionError(
            f"The batch doesn't split into {step.count} micro-batches of one shape, but into {len(each)} of {listed}. "
            f"Make its size a multiple of {step.count}, by padding it or with drop_last=True."
        )
    return first


class Given(NamedTuple):
    """The shapes of a stage's `input_args` and `output_args`."""

    inputs: Shapes | None
    outputs: Shapes | None

    @staticmethod
    def of(*examples: Any) -> "Given":
        return Given(*(None if each is None else shapes_of(each) for each in examples))


def given_along(pipe: Any, own: dict[int, Given]) -> list[Given]:
    """Those of all stages, in order. All ranks of torch's group call it."""
    places: list[Any] = [None] * pipe.size()
    with torch.inference_mode(False):
        dist.all_gather_object(places, own, group=pipe)
    return [given for _, given in sorted(pair for place in places for pair in place.items())]


def check_given(stages: list[Given]) -> None:
    if len({given.inputs is None for given in stages}) > 1:
        raise OptionError("Only some stages have input_args: give them to all, or to none.")
    for index, (before, after) in enumerate(itertools.pairwise(stages)):
        if before.outputs and after.inputs and before.outputs != after.inputs:
            raise OptionError(
                f"The output_args of stage {index} are {', '.join(before.outputs)}, but the input_args of the next are "
                f"{', '.join(after.inputs)}: give them the same."
            )


class _Rehearsed(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, run: Callable[..., Any], is_first: bool) -> None:
        super().__init__()
        self.module, self.run, self.is_first = module, run, is_first

    def forward(self, *args: torch.Tensor, **kwargs: Any) -> Any:
        for received in () if self.is_first else args:
            received.detach().zero_()  # It may be uninitialised memory.
        return self.run(*args, **kwargs)


@contextlib.contextmanager
def inferring(stage: Any, run: Callable[..., Any]) -> Iterator[None]:
    """torch infers shapes by calling a stage's module. That then goes through `run`, and leaves no trace."""
    module, device = stage.submod, torch.device(stage.device)
    buffers = {name: buffer.detach().clone() for name, buffer in module.named_buffers()}
    stage.submod = _Rehearsed(module, run, stage.is_first)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        stage.submod = module
        for name, buffer in module.named_buffers():
            if name in buffers and buffer.shape == buffers[name].shape and not torch.equal(buffer, buffers[name]):
                buffer.detach().copy_(buffers[name])
