"""The nodes that zfx adds to ATen's, each with its entry in the op table. Lowering decides how they run.

Flat buffers come from `state` or `allocate` and are changed in place, in graph order. Collectives and transfers are
asynchronous: they give a value in flight, and neither operand may be written, nor the target read, before its `wait`.
A collective runs along the mesh axes in its node's info. With None for a target it takes an ordinary tensor, which it
joins or splits along dimension 0, and gives a new one.
"""

from collections.abc import Sequence
from typing import Any

import torch

from zfx.ir.op_table import SPECS, Cost, Kind, op, ops_where
from zfx.ir.values import Phase, StreamName

FORWARD, BACKWARD, UPDATE = Phase
GATHER, REDUCE = StreamName.GATHER, StreamName.REDUCE

# The trace.


@op(removable=True)
def parameter(name: str) -> Any:
    """A whole weight in its working dtype."""


@op(removable=True)
def size(expression: str, **symbols: int) -> Any:
    """A number computed from the dimensions that vary."""


@op(cost=Cost.ROOFLINE, removable=True)
def zeros(shape: Sequence[int], dtype: torch.dtype) -> Any:
    """Zeros on the model's device, for an absent gradient that an op still wants."""


@op()
def random_state(device: str) -> Any:
    """The generator's state, just before a random op that backward repeats."""


@op(cost=Cost.ROOFLINE, removable=True)
def replay(state: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a random op from a recorded `random_state`, and leaves the generator as it was."""


@op(cost=Cost.ROOFLINE)
def opaque(reason: str, *inputs: Any) -> Any:
    """Code that runs eagerly. It stands in graphs that are read, never in one that runs."""


@op(phase=FORWARD)
def results(outputs: Sequence[Any], saved: Sequence[Any]) -> Any:
    """Ends forward. `saved` is what any backward may need, whichever outputs get a gradient."""


@op(phase=BACKWARD, removable=True)
def tangent(output: int) -> Any:
    """The gradient that arrives for one of the outputs."""


@op(gives="value", phase=BACKWARD)
def output_gradient(value: Any, output: int) -> Any:
    """Gives `value`: all of the gradient of an output from which others are made. A probe hands it over."""


@op(gives="value", phase=BACKWARD, removable=True)
def reached(value: Any, outputs: Sequence[int]) -> Any:
    """Gives `value`: a gradient that exists if and only if one of `outputs` gets one, whatever it is computed from."""


@op(phase=BACKWARD)
def gradient(value: Any, name: str) -> Any:
    """Hands over a parameter's gradient."""


@op(phase=BACKWARD)
def input_gradient(value: Any, position: int) -> Any:
    """Hands over the gradient of an input."""


# Buffers.


@op(Kind.NAME, removable=True)
def state(kind: str, bucket: int) -> Any:
    """A buffer that outlives the step: "weight", "gradient", "master", or one that the optimizer names."""


@op(Kind.NAME)
def allocate(bucket: int) -> Any:
    """A temporary buffer of undefined content. Its type says how large it is, and where."""


@op(Kind.NAME)
def discard(buffer: Any) -> Any:
    """Ends the life of a temporary buffer and of every view of it."""


@op(Kind.NAME, gives="buffer", removable=True)
def piece(buffer: Any, start: int, stop: int) -> Any:
    """A view of elements `start` to `stop` of this rank's shard, within a whole buffer or a shard."""


@op(gives="buffer", removable=True)
def unpack(buffer: Any, name: str) -> Any:
    """A view of one weight in a whole buffer."""


@op(cost=Cost.SCATTER, writes="buffer", phase=BACKWARD)
def pack(value: Any, buffer: Any, name: str) -> Any:
    """Writes one gradient into its place in a whole buffer, or zeros if `value` is None."""


@op(cost=Cost.SCATTER, changes="buffer", phase=BACKWARD)
def pack_rows(value: Any, buffer: Any, name: str, rows: Any) -> Any:
    """Adds `value[i]` to row `rows[i]` of a gradient that was packed before."""


@op(Kind.BUFFER, Cost.MEMORY, changes="target", gives="target", phase=BACKWARD)
def accumulate(source: Any, target: Any, scale: float = 1.0) -> Any:
    """Adds `source * scale`, less the loss scale, to the gradients gathered since they were last cleared."""


@op(Kind.BUFFER, Cost.MEMORY, changes="target", gives="target", stream=REDUCE, phase=BACKWARD)
def accumulate_locally(partial: Any, target: Any, scale: float = 1.0) -> Any:
    """Like `accumulate`, for terms that aren't summed over ranks yet. Reductions in place complete the sums."""


@op(Kind.BUFFER, Cost.MEMORY, changes="partial", gives="partial", phase=BACKWARD)
def rescale(partial: Any, scale: float) -> Any:
    """Multiplies packed gradients in place."""


@op(Kind.BUFFER, Cost.MEMORY, writes="target", gives="target", phase=UPDATE)
def cast(source: Any, target: Any) -> Any:
    """Writes updated master weights to `target`, in its dtype."""


# Communication and transfers.


@op(Kind.COLLECTIVE, Cost.LINK, writes="target", gives="target", stream=GATHER)
def all_gather(shard: Any, target: Any) -> Any:
    """Fills the whole buffer `target` with every rank's shard. A master is rounded before it is sent."""


@op(Kind.COLLECTIVE, Cost.LINK, writes="target", changes="partial", gives="target", stream=REDUCE, phase=BACKWARD)
def reduce_scatter(partial: Any, target: Any, scale: float = 1.0) -> Any:
    """Sums this rank's shard over ranks. `partial` is work space.

    From a temporary it accumulates into gradient state. Any other target is overwritten.
    """


@op(Kind.COLLECTIVE, Cost.LINK, writes="target", changes="partial", gives="target", stream=REDUCE, phase=BACKWARD)
def all_reduce(partial: Any, target: Any, scale: float = 1.0) -> Any:
    """Sums all of `partial` over ranks, into a target that it treats as `reduce_scatter` does."""


@op(Kind.COLLECTIVE, Cost.LINK, stream=REDUCE)
def all_to_all(tensor: Any, sent: Any = None, received: Any = None) -> Any:
    """Splits a tensor into parts, sends part i to rank i, and joins what arrives.

    The parts are equal, unless tensors on the host give the rows of each. Those end with one more number: the rows at
    the end of `tensor` that stay behind, and the rows of zeros that follow what arrives.
    """


@op(Kind.COLLECTIVE, Cost.LINK, stream=REDUCE)
def send_receive(tensor: Any, shift: int) -> Any:
    """Sends a tensor `shift` ranks on, in a ring, and receives one from as far back. Apart, the two could deadlock."""


@op(Kind.TRANSFER, Cost.LINK, writes="target", gives="target")
def prefetch(source: Any, target: Any) -> Any:
    """Copies one tier towards the device. With None for a target it takes an ordinary tensor, as `offload` does."""


@op(Kind.TRANSFER, Cost.LINK, writes="target", gives="target")
def offload(source: Any, target: Any) -> Any:
    """Copies one tier away from the device."""


@op(Kind.NAME, gives="in_flight")
def wait(in_flight: Any) -> Any:
    """Completes a collective or a transfer, and gives its target."""


# What the passes that split a step ask of the ranks along a mesh axis. The pass `exchange` makes collectives of them.


@op(removable=True)
def joined(part: Any, dim: int, axis: str) -> Any:
    """The whole tensor, from each rank's part along `dim`."""


@op(removable=True)
def summed(partial: Any, dim: int | None, axis: str) -> Any:
    """The sum of the ranks' terms, or with a `dim` this rank's part of it."""


@op(removable=True)
def routed(rows: Any, sent: Any, received: Any) -> Any:
    """An `all_to_all` along the expert axis."""


# The update.


@op(Kind.BUFFER, Cost.LAUNCH, phase=UPDATE)
def squared_norm(gradients: Sequence[Any]) -> Any:
    """Two numbers: the sum of the squares of what this rank updates, and one that isn't finite after an overflow."""


@op(Kind.BUFFER, Cost.LAUNCH, phase=UPDATE)
def grad_norm(gradients: Sequence[Any], squares: Any = None) -> Any:
    """The global norm, from which follow the clip factor and whether to skip. Buckets need their `squared_norm`."""


@op(Kind.BUFFER, Cost.MEMORY, changes="master moments", gives="master", phase=UPDATE)
def update(master: Any, gradient: Any, moments: Sequence[Any], norm: Any) -> Any:
    """The optimizer's rule, applied in place to `master` and `moments`. Gives `master`.

    Muon's rule is in the three ops below, which come first. They leave this one only its cast.
    """


@op(Kind.BUFFER, Cost.SCATTER, changes="momenta", phase=UPDATE)
def directions(wave: Any, gradients: Sequence[Any], momenta: Sequence[Any], norm: Any) -> Any:
    """Advances the momenta of a `zfx.ir.waves.Wave`. Gives its directions, in a row for each owner in this replica."""


@op(Kind.BUFFER, Cost.SCATTER, phase=UPDATE)
def orthogonalize(wave: Any, parts: Any) -> Any:
    """Takes a row from each shard, with its parts of the matrices that this rank owns, and gives one back for each."""


@op(Kind.BUFFER, Cost.SCATTER, changes="masters", phase=UPDATE)
def descend(wave: Any, parts: Any, masters: Sequence[Any], norm: Any) -> Any:
    """Decays this rank's parts of the matrices, and moves them by `parts`, which has a row from each owner."""


# Compute.


@op(cost=Cost.ROOFLINE)
def fused(segment: Any, *inputs: Any) -> Any:
    """A run of compute nodes that Inductor compiles. Gives a tuple of new tensors."""


@op(cost=Cost.ROOFLINE, removable=True)
def loop(body: Any, skipped: Any, *inputs: Any) -> Any:
    """Runs a `zfx.ir.loop.Loop` tile by tile, and gives a tuple of new tensors. Rows in `skipped` give zeros."""


@op(phase=FORWARD)
def deferred(body: Any, *inputs: Any) -> Any:
    """An output that `body` computes if the caller reads it. No node may read it, or change its inputs."""


@op(phase=BACKWARD, removable=True)
def either(usual: Any, general: Any, outputs: Sequence[int]) -> Any:
    """Two ways to one gradient. `usual` holds unless one of `outputs` gets a gradient or is asked for its own."""


ALL = set(SPECS)
REDUCTIONS = (reduce_scatter, all_reduce)
ON_WAVES = (directions, orthogonalize, descend)
COLLECTIVES = ops_where(lambda spec: spec.kind is Kind.COLLECTIVE)
TRANSFERS = ops_where(lambda spec: spec.kind is Kind.TRANSFER)
ASYNCHRONOUS = (*COLLECTIVES, *TRANSFERS)
