"""What the ops on buffers do. Each method binds a node of its name, and gives the function that issues its work.

Ordering between streams is the schedule's job, and keeping ranks in step the program's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from zfx.ir import ops
from zfx.ir.effects import Aliases
from zfx.ir.graph import bucket_of, info, op_name, operands, phase_of, value_of
from zfx.ir.mesh import SHARD
from zfx.ir.traffic import sends_blocks
from zfx.ir.values import Phase, Role, Tier
from zfx.ir.waves import Wave
from zfx.lowering.schedule import Instruction, fused_cast, stream_of
from zfx.runtime import muon
from zfx.runtime.comm.blocks import BlockChannel
from zfx.runtime.comm.collectives import Exchange, RaggedExchange
from zfx.runtime.comm.quantized import QuantizedChannel
from zfx.runtime.kernels import kernels_for
from zfx.runtime.memory.buffers import Buffer, transfer
from zfx.runtime.memory.moves import Move
from zfx.runtime.model_store import ModelStore
from zfx.runtime.optimizer_step import Step

Issue = Callable[..., Any]


def describe(node: Node, store: ModelStore) -> str:
    bucket = bucket_of(node)
    in_update = "the gradient norm" if node.target is ops.all_reduce else "Muon's directions"
    unnamed = in_update if phase_of(node) is Phase.UPDATE else f"a tensor in {info(node).module or 'the model'}"
    return f"the {op_name(node)} of {unnamed if bucket is None else store.states[bucket].bucket.label}"


class Operations:
    def __init__(
        self,
        instruction: Instruction,
        store: ModelStore,
        aliases: Aliases,
        operand: Callable[[Node], Callable[[], Buffer]],
        step: Callable[[], Step],
    ) -> None:
        assert instruction.node is not None
        self.node, self.store, self.aliases, self.operand, self.step = instruction.node, store, aliases, operand, step
        self.carries, self.on = instruction.carries, instruction.stream
        self.stream = store.device.streams[self.on]
        if (bucket := bucket_of(self.node)) is not None:
            self.bucket, self.state, self.tables = bucket, store.states[bucket], store.states[bucket].tables
        if self.node.target in ops.COLLECTIVES:
            self.channel = store.channels[stream_of(self.node), info(self.node).axes]
            self.collectives: Any = QuantizedChannel(self.channel) if info(self.node).quantized else self.channel
            if sends_blocks(self.node):
                holders = store.channels[stream_of(self.node), (SHARD, str(self.state.bucket.axis))]
                self.collectives = BlockChannel(self.channel, holders, store.mesh, self.state.bucket)
            self.communicate = functools.partial(self.channel.submit, describe(self.node, store))

    def bind(self) -> Issue:
        if self.node.target in ops.COLLECTIVES and bucket_of(self.node) is None:
            return lambda exchange: self.communicate(exchange.run)
        if self.node.target in ops.TRANSFERS and bucket_of(self.node) is None:
            return lambda move: self.stream.submit(move.run)
        issue = getattr(self, op_name(self.node))(*self.node.args)
        return issue if self.carries is None else functools.partial(self._carrying, issue)

    def _carrying(self, issue: Issue) -> None:
        """What writes new weights outlasts its step, and the model may be dropped meanwhile."""
        issue()
        self.stream.submit(functools.partial(self.store.device.hold, self.state.weight.tensor))
        self.state.ready = self.stream.record()

    def begin_exchange(self, *tensors: torch.Tensor) -> Exchange | RaggedExchange | Move:
        if len(tensors) > 1:
            return RaggedExchange(self.channel, *tensors)
        (tensor,) = tensors
        if self.node.target in ops.TRANSFERS:
            return Move(tensor, self.store.device.torch_device, to_host=self.node.target is ops.offload)
        return Exchange(self.channel, op_name(self.node), tensor, *operands(self.node)[1:])

    def _combine(self, source: Buffer, target: Buffer, **how: Any) -> None:
        table, combine = (
            self.tables.table(source.span, source.base, target.base),
            kernels_for(target.tensor.device).combine,
        )
        self.stream.submit(functools.partial(combine, table, source.tensor, target.tensor, **how))

    # Weights.

    def cast(self, source: Node, target: Node) -> Issue:
        master, rounded = self.operand(source), self.operand(target)
        return lambda: self._combine(master(), rounded())

    def all_gather(self, shard: Node, target: Node) -> Issue:
        own, whole = self.operand(shard), self.operand(target)
        return lambda: self.communicate(self.collectives.all_gather, own(), whole(), self.tables)

    # Gradients.

    def _is_state(self, buffer: Node) -> bool:
        return self.aliases.root(buffer).target is ops.state

    def _adding(self, target: Buffer) -> dict[str, Any]:
        """How a kernel adds new gradients to their state."""
        gradient, scaler = self.store.gradient(self.bucket), self.store.scaler
        unscale = scaler and (scaler.inverse if gradient.on_device else scaler.inverse_on_host())
        return {"scale_by": unscale, "add": not gradient.overwrites, "norm": gradient.square(target.span)}

    def rescale(self, partial: Node, scale: float) -> Issue:
        buffer = self.operand(partial)
        return lambda: buffer().tensor.mul_(scale)

    def accumulate(self, source: Node, target: Node, scale: float = 1.0) -> Issue:
        term, total = self.operand(source), self.operand(target)
        return lambda: self._combine(term(), total(), scale=scale, **self._adding(total()))

    def accumulate_locally(self, partial: Node, target: Node, scale: float = 1.0) -> Issue:
        term, total, combine = (
            self.operand(partial),
            self.operand(target),
            kernels_for(self.store.device.torch_device).combine,
        )

        def issue() -> None:
            gradient = self.store.gradient(self.bucket)
            how: dict[str, Any] = self._adding(total()) | {"scale": scale, "norm": None}
            self._combine(term(), total(), **how)
            if term().base is None:  # The other ranks' rows lie beside this one's, in the order in which they travel.
                others, how = self.tables.rank_major(packing=True, own=False), how | {"add": gradient.holds_local_sums}
                self.stream.submit(functools.partial(combine, others, term().tensor, gradient.whole, **how))
            gradient.holds_local_sums = True

        return issue

    def _reduction(self, partial: Node, target: Node, scale: float = 1.0) -> Issue:
        term, total, channel = self.operand(partial), self.operand(target), self.collectives
        reduce, in_place, is_state = getattr(channel, op_name(self.node)), *map(self._is_state, (partial, target))

        def issue() -> None:
            how = self._adding(total()) if is_state else {}
            self.communicate(reduce, term(), total(), self.tables, scale=scale, **how)

        def issue_in_place() -> None:
            gradient = self.store.gradient(self.bucket)
            work = (
                (channel.reduce_rank_major, gradient.whole)
                if self.node.target is ops.reduce_scatter
                else (reduce, term())
            )
            self.communicate(*work, total(), self.tables, scale=scale, norm=gradient.square(total().span))
            gradient.holds_local_sums = False

        return issue_in_place if in_place else issue

    all_reduce = reduce_scatter = _reduction

    def _transfer(self, source: Node, target: Node) -> Issue:
        sent, arrives, value = self.operand(source), self.operand(target), value_of(source)
        reads_earlier_sum = (phase_of(source), value.role, value.tier) == (Phase.BACKWARD, Role.GRADIENT, Tier.NVME)

        def issue() -> None:
            if not (reads_earlier_sum and self.store.gradient(self.bucket).overwrites):
                self.stream.submit(functools.partial(transfer, sent(), arrives(), self.tables))

        return issue

    prefetch = offload = _transfer

    # The update.

    def squared_norm(self, gradients: list[Node]) -> Issue:
        return lambda: self.step().squared_norm()

    def grad_norm(self, gradients: list[Node], squares: Node) -> Issue:
        return lambda squares: self.step().grad_norm(squares)

    def update(self, master: Node, gradient: Node, moments: list[Node], norm: Node) -> Issue:
        own, total, *state = map(self.operand, (master, gradient, *moments))
        cast = fused_cast(self.node)
        weight = self.operand(operands(cast)[1]) if cast else lambda: None
        return lambda: self.step().update(self.bucket, own(), total(), [m() for m in state], weight(), self.on)

    def directions(self, wave: Wave, gradients: list[Node], momenta: list[Node], norm: Node) -> Issue:
        return lambda: muon.directions(self.step(), wave)

    def orthogonalize(self, wave: Wave, parts: Node) -> Issue:
        return lambda parts: muon.orthogonalize(self.step(), wave, parts)

    def descend(self, wave: Wave, parts: Node, masters: list[Node], norm: Node) -> Issue:
        return lambda parts: muon.descend(self.step(), wave, parts)
