"""The nodes that zfx adds to ATen's. They describe work; lowering decides how it runs.

Flat buffers come from `state` or `allocate` and are changed in place, in graph order. Collectives and transfers are
asynchronous: they give a value in flight, and neither buffer may be written, nor the target read, before its `wait`.
"""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.fx

from zfx.errors import ZfxError

Function = TypeVar("Function", bound=Callable[..., Any])
ALL: set[Callable[..., Any]] = set()


def _op(declaration: Function) -> Function:
    @functools.wraps(declaration)
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ZfxError(f"A step graph can't be called ({declaration.__name__} needs ranks): run it with zfx.testing.")

    ALL.add(refuse)
    torch.fx.node.has_side_effect(refuse)
    return typing.cast(Function, refuse)


# The trace.


@_op
def parameter(name: str) -> Any:
    """A whole weight in its working dtype."""


@_op
def size(expression: str, **symbols: int) -> Any:
    """A number computed from the dimensions that vary."""


@_op
def zeros(shape: Sequence[int], dtype: torch.dtype) -> Any:
    """Zeros on the model's device, for an absent gradient that an op still wants."""


@_op
def random_state(device: str) -> Any:
    """The generator's state, just before a random op that backward repeats."""


@_op
def replay(state: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a random op from a recorded `random_state`, and leaves the generator as it was."""


@_op
def opaque(reason: str, *inputs: Any) -> Any:
    """Code that runs eagerly. It stands in graphs that are read, never in one that runs."""


@_op
def results(outputs: Sequence[Any], saved: Sequence[Any]) -> Any:
    """Ends forward. `saved` is what any backward may need, whichever outputs get a gradient."""


@_op
def tangent(output: int) -> Any:
    """The gradient that arrives for one of the outputs."""


@_op
def output_gradient(value: Any, output: int) -> Any:
    """Gives `value`: all of the gradient of an output from which others are made. A probe hands it over."""


@_op
def reached(value: Any, outputs: Sequence[int]) -> Any:
    """Gives `value`: a gradient that exists if and only if one of `outputs` gets one, whatever it is computed from."""


@_op
def gradient(value: Any, name: str) -> Any:
    """Hands over a parameter's gradient."""


@_op
def input_gradient(value: Any, position: int) -> Any:
    """Hands over the gradient of an input."""


# Buffers.


@_op
def state(kind: str, bucket: int) -> Any:
    """A buffer that outlives the step: "weight", "gradient", "master", or "moment0" and so on."""


@_op
def allocate(bucket: int) -> Any:
    """A temporary buffer of undefined content. Its type says how large it is, and where."""


@_op
def discard(buffer: Any) -> Any:
    """Ends the life of a temporary buffer and of every view of it."""


@_op
def piece(buffer: Any, start: int, stop: int) -> Any:
    """A view of elements `start` to `stop` of this rank's shard, within a whole buffer or a shard."""


@_op
def unpack(buffer: Any, name: str) -> Any:
    """A view of one weight in a whole buffer."""


@_op
def pack(value: Any, buffer: Any, name: str) -> Any:
    """Writes one gradient into its place in a whole buffer, or zeros if `value` is None."""


@_op
def pack_rows(value: Any, buffer: Any, name: str, rows: Any) -> Any:
    """Adds `value[i]` to row `rows[i]` of a gradient that was packed before."""


@_op
def accumulate(source: Any, target: Any, scale: float = 1.0) -> Any:
    """Adds `source * scale`, less the loss scale, to the gradients gathered since they were last cleared."""


@_op
def cast(source: Any, target: Any) -> Any:
    """Writes updated master weights to `target`, in its dtype."""


# Communication and transfers.


@_op
def all_gather(shard: Any, target: Any) -> Any:
    """Fills the whole buffer `target` with every rank's shard."""


@_op
def reduce_scatter(partial: Any, target: Any, scale: float = 1.0) -> Any:
    """Sums this rank's shard over ranks. It accumulates into gradient state, and overwrites a temporary."""


@_op
def all_reduce(partial: Any, target: Any, scale: float = 1.0) -> Any:
    """Sums a whole buffer over ranks, and accumulates it into gradient state."""


@_op
def prefetch(source: Any, target: Any) -> Any:
    """Copies one tier towards the device."""


@_op
def offload(source: Any, target: Any) -> Any:
    """Copies one tier away from the device."""


@_op
def wait(in_flight: Any) -> Any:
    """Completes a collective or a transfer, and gives its target."""


# The update.


@_op
def grad_norm(gradients: Sequence[Any]) -> Any:
    """The global norm, from which follow the clip factor and whether to skip. Shards cost a scalar all-reduce."""


@_op
def update(master: Any, gradient: Any, moments: Sequence[Any], norm: Any) -> Any:
    """The optimizer's rule, applied in place to `master` and `moments`. Gives `master`."""


# Compute.


@_op
def fused(segment: Any, *inputs: Any) -> Any:
    """A run of compute nodes that Inductor compiles. Gives a tuple of new tensors."""


REDUCTIONS = (reduce_scatter, all_reduce)
COLLECTIVES = (all_gather, *REDUCTIONS)
TRANSFERS = (prefetch, offload)
ASYNCHRONOUS = (*COLLECTIVES, *TRANSFERS)
