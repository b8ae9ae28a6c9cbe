"""A reference interpreter of zfx.ir.ops for one simulated rank. It shares no code with the runtime or the verifier.

It is as unkind as the ops' contract allows: new, discarded and in-flight memory holds NaN, and a collective or a
transfer whose buffers are touched before its wait delivers NaN. Each op is the method of its name.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from zfx.ir import ops
from zfx.ir.graph import SIZE_NAMESPACE, info, value_of
from zfx.ir.layout import Bucket, Layout
from zfx.ir.values import Role, Tier, Value
from zfx.testing import blocks
from zfx.testing.case import Case, CheckFailure
from zfx.testing.memory import Block, Region, elements_of, identical, view_of, widened
from zfx.testing.optimizers import OPTIMIZERS

Blocked = Generator[str, None, Any]
"""Work that yields what it waits for, until the other ranks have got there."""
Turn = tuple[str, tuple[int, ...], int]
"""A stream, the ranks of a group, and how many collectives the group has issued on it before."""
Streams = dict[Turn, dict[int, tuple[str, Any]]]
"""For each collective, what each rank took it to be and what it sent."""
TIERS = list(Tier)
AXES = ("replicate", "rest", "expert", "context", "tensor")
"""The shard axis is all but the first."""


def _grid(layout: Layout, ranks: int) -> Tensor:
    """Until gradients are averaged, there is one rank."""
    inner = [dict(layout.inner).get(axis, 1) if ranks > 1 else 1 for axis in AXES[2:]]
    return torch.arange(ranks).view(max(ranks * layout.replicas // layout.world_size, 1), -1, *inner)


@dataclass
class Flight:
    source: Region
    target: Region
    sent: Tensor
    marked: Tensor
    """What the target holds until the wait."""
    arrive: Callable[[list[Any]], None]
    turn: Turn | None


@dataclass
class InFlight(Region):
    flight: Flight | None


def _term(partial: Region) -> Tensor:
    """A rank adds nothing to the blocks of others."""
    if not partial.block.value.is_block:
        return partial.block.tensor.clone()
    whole = partial.block.tensor.new_zeros(partial.block.bucket.whole_numel)
    return whole.index_put_((partial.elements.in_whole,), partial.read())


class Rank:
    def __init__(
        self, index: int, size: int, case: Case, layout: Layout, weights: Mapping[str, Tensor], streams: Streams
    ):
        self.index, self.world, self.case, self.layout, self.initial, self.streams = (
            index,
            size,
            case,
            layout,
            weights,
            streams,
        )
        self.part = index % layout.ways
        self.grid = _grid(layout, size)
        self.coordinates = dict(zip(AXES, (self.grid == index).nonzero()[0].tolist(), strict=True))
        self.states: dict[tuple[str, int], Block] = {}
        self.wire_bytes = 0.0
        self.step = 0
        self.used: set[str] = set()
        """The parameters that got a gradient in this step."""
        self.applied: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        """The gradients that this step's updates read: their places in the whole bucket, and their values."""
        self.values: dict[Node, Any] = {}
        self.tangents: dict[int, Tensor] = {}
        self.outputs: list[Any] = []
        self._turns: dict[tuple[str, tuple[int, ...]], int] = defaultdict(int)
        self._flights: dict[int, Flight] = {}
        self._temporaries: dict[Block, Node] = {}

    def begin_step(self) -> None:
        self.step, self.wire_bytes = self.step + 1, 0
        self.used.clear()
        self.applied.clear()
        for block in (block for (kind, _), block in self.states.items() if kind == "gradient"):
            block.region(None).write(torch.zeros(()))

    def run(self, nodes: Iterable[Node]) -> Blocked:
        """Runs one phase."""
        for node in nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
            op: Any = node.target
            self.node = node
            try:
                if op in ops.COLLECTIVES and isinstance(args[0], Tensor):
                    self.values[node] = self._exchange(op, *args)  # type: ignore[arg-type]
                    continue
                result = (getattr(self, op.__name__) if op in ops.ALL else op)(*args, **kwargs)
                self.values[node] = (yield from result) if op is ops.wait else result
            except CheckFailure:
                raise
            except Exception as error:
                raise CheckFailure(f"{node.name} fails on rank {self.index}: {error!r}") from error
        for origin in self._temporaries.values():
            raise CheckFailure(f"{origin.name} outlives its phase")

    def settle(self) -> Blocked:
        """Completes the gathers that the last update left in flight. Any other flight never lands."""
        for flight in list(self._flights.values()):
            if self._is_carried(flight):
                yield from self._complete(flight)

    def holding(self, kind: str, bucket: int) -> list[tuple[Tensor, Tensor]]:
        """What this rank has of a state, with its places in the whole bucket. Of a gather's target, its own shard."""
        block = self.states.get((kind, bucket))
        if block is None:
            return []
        gathers = (f.source for f in self._flights.values() if f.target.block is block and self._is_carried(f))
        region = next(gathers, block.region(None))
        return [(region.elements.in_whole, region.read())]

    def _is_carried(self, flight: Flight) -> bool:
        block = flight.target.block
        return flight.turn is not None and block.is_state and block.value.role is Role.WEIGHT

    # The trace. Until there are buckets, its weights and gradients are kept in whole state all the same.

    def _implied(self, kind: str, name: str) -> Block:
        bucket = self.layout.places[name][0]
        dtype = bucket.dtype if kind == "weight" else bucket.master_dtype
        return self._state(kind, bucket, Value((bucket.whole_numel,), dtype))

    def parameter(self, name: str) -> Tensor:
        block = self._implied("weight", name)
        return view_of(block.tensor, block.bucket, name)

    def size(self, expression: str, **symbols: int) -> Any:
        return eval(expression, SIZE_NAMESPACE | symbols)

    def zeros(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype)

    def random_state(self, device: str) -> Tensor:
        return torch.get_rng_state()

    def replay(self, state: Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            return op(*args, **kwargs)

    def results(self, outputs: list[Any], saved: list[Any]) -> None:
        self.outputs = list(outputs)

    def tangent(self, output: int) -> Tensor:
        given = self.tangents.get(output)
        return torch.zeros_like(self.outputs[output]) if given is None else given.clone()

    def output_gradient(self, value: Tensor, output: int) -> Tensor:
        return value

    def reached(self, value: Tensor, outputs: list[int]) -> Tensor:
        return torch.zeros_like(value) if self.tangents.keys().isdisjoint(outputs) else value

    def gradient(self, value: Tensor, name: str) -> Region:
        total = self._implied("gradient", name).parameter(name)
        total.write(total.read() + value.flatten())
        self.used.add(name)
        return total

    def input_gradient(self, value: Tensor, position: int) -> None:
        pass

    def fused(self, segment: Any, *inputs: Any) -> Any:
        return segment.eager(*inputs)

    def either(self, usual: Tensor, general: Tensor, outputs: list[int]) -> Tensor:
        return usual if self.tangents.keys().isdisjoint(outputs) else general

    def _evaluate(self, body: Any, inputs: Iterable[Any]) -> list[Tensor]:
        values = dict(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in (node for node in body.graph.nodes if node.op == "call_function"):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.target is ops.results:
                break
            values[node] = (getattr(self, node.target.__name__) if node.target in ops.ALL else node.target)(
                *args, **kwargs
            )
        return list(args[0])

    def deferred(self, body: Any, *inputs: Any) -> Tensor:
        return self._evaluate(body, inputs)[0]

    def loop(self, body: Any, skipped: Tensor | None, *inputs: Any) -> list[Tensor]:
        """Tiles are as uneven as they may be. A skipped row runs alone, and has to give nothing to the sums."""
        flags = [False] * len(inputs[0]) if skipped is None else skipped.flatten().tolist()
        ends = {
            *range(0, len(flags), body.tile),
            *(row + step for row, flag in enumerate(flags) if flag for step in (0, 1)),
        }
        terms: list[list[Tensor]] = [[] for _ in body.combines]
        for start, stop in itertools.pairwise(sorted({*ends, len(flags)})) if flags else [(0, 0)]:
            cut = [tensor[start:stop] for tensor in inputs[: body.cut]]
            parts = iter(self._evaluate(body, [*cut, *inputs[body.cut :], stop - start]))
            for combine, found in zip(body.combines, terms, strict=True):
                part = next(parts) if combine.name == "JOIN" else widened(next(parts))
                part = part @ widened(next(parts)) if combine.name == "PRODUCT" else part
                found.append(torch.zeros_like(part) if any(flags[start : start + 1]) else part)
        pairs = zip(body.combines, terms, strict=True)
        return [torch.cat(found) if combine.name == "JOIN" else torch.stack(found).sum(0) for combine, found in pairs]

    # Buffers.

    def _state(self, kind: str, bucket: Bucket, value: Value) -> Block:
        if (kind, bucket.index) not in self.states:
            block = self.states[kind, bucket.index] = Block(value, bucket, self.part, is_state=True)
            whole = torch.zeros(bucket.whole_numel, dtype=value.dtype)
            for slot in bucket.slots if kind in ("weight", "master") else ():
                view_of(whole, bucket, slot.name).copy_(self.initial[slot.name])
            region = block.region(None)
            region.write(whole[region.elements.in_whole])
        return self.states[kind, bucket.index]

    def state(self, kind: str, bucket: int) -> Region:
        value = value_of(self.node)
        region = self._state(kind, self.layout.buckets[bucket], value).region(value.span)
        flights = (flight for flight in self._flights.values() if flight.target.block is region.block)
        return InFlight(**vars(region), flight=next(flights, None)) if value.in_flight else region

    def allocate(self, bucket: int) -> Region:
        home = self.layout.buckets[bucket]
        block = Block(value_of(self.node), home, self.part, False, self.coordinates.get(home.axis or "", 0))
        self._temporaries[block] = self.node
        return block.region(None)

    def discard(self, buffer: Region) -> None:
        if self._temporaries.pop(buffer.block, None) is None:
            raise CheckFailure(f"{self.node.name} discards what is no living temporary")
        buffer.block.poison()
        buffer.block.discarded = True

    def piece(self, buffer: Region, start: int, stop: int) -> Region:
        return buffer.block.region((start, stop))

    def unpack(self, buffer: Region, name: str) -> Tensor:
        self._require(Tier.DEVICE, buffer)
        bucket, slot = self.layout.places[name]
        if buffer.block.value.is_block:
            return bucket.block_view(buffer.block.tensor, bucket.slots.index(slot))
        return view_of(buffer.block.tensor, buffer.block.bucket, name)

    def pack(self, value: Tensor | None, buffer: Region, name: str) -> None:
        place = self.unpack(buffer, name)
        if not buffer.block.discarded:
            place.zero_() if value is None else place.copy_(value)
        self.used.update([] if value is None else [name])

    def pack_rows(self, value: Tensor, buffer: Region, name: str, rows: Tensor) -> None:
        place = self.unpack(buffer, name)
        place.index_add_(0, rows.flatten(), value.reshape(-1, *place.shape[1:]).to(place.dtype))
        self.used.add(name)

    def _require(self, tier: Tier, *buffers: Region) -> None:
        for found in (buffer.block.value.tier for buffer in buffers):
            if found is not tier or found is Tier.NVME:
                raise CheckFailure(f"{self.node.name} can't reach memory on {found}")

    def accumulate(self, source: Region, target: Region, scale: float = 1.0) -> Region:
        self._require(source.block.value.tier, target)
        target.write(widened(target.read()) + widened(source.read()) * scale)
        return target

    accumulate_locally = accumulate

    def rescale(self, partial: Region, scale: float) -> Region:
        partial.write(widened(partial.read()) * scale)
        return partial

    def cast(self, source: Region, target: Region) -> Region:
        self._require(source.block.value.tier, target)
        target.write(source.read())
        return target

    # Communication and transfers.

    def _group(self) -> tuple[int, ...]:
        """The ranks with which this one runs the current collective. A replica's ranks are neighbours."""
        axes = {*info(self.node).axes, *AXES[1:] * ("shard" in info(self.node).axes)}
        line = tuple(slice(None) if axis in axes else place for axis, place in self.coordinates.items())
        return tuple(self.grid[line].flatten().tolist())

    def _issue(self, stream: str, what: str, payload: Any) -> Turn:
        group = self._group()
        turn = (stream, group, self._turns[stream, group])
        self._turns[stream, group] += 1
        issued = self.streams.setdefault(turn, {})
        for other, (theirs, _) in issued.items():
            if theirs != what:
                raise CheckFailure(f"rank {self.index} issues {what} where rank {other} issues {theirs}")
        issued[self.index] = (what, payload)
        return turn

    def _meet(self, turn: Turn) -> Blocked:
        issued, group = self.streams[turn], turn[1]
        while len(issued) < len(group):
            yield issued[self.index][0]
        return [issued[rank][1] for rank in group]

    def _exchange(self, op: Any, tensor: Tensor, other: Any = None, scale: float = 1.0) -> Blocked:
        """Issues a collective on an ordinary tensor, and gives what its wait has to run."""
        if isinstance(other, Tensor):
            return self._exchange_rows(tensor, other.tolist(), torch.as_tensor(scale).tolist())
        sent, stream = tensor.clone(), "reduce" if info(self.node).axes[0] in ("replicate", "shard") else "exchange"
        turn = self._issue(stream, f"the {op.__name__} of {tensor.dtype}{list(tensor.shape)}", sent)
        ranks, own = len(turn[1]), turn[1].index(self.index)

        def arrive() -> Blocked:
            terms = yield from self._meet(turn)
            if not identical(tensor.flatten().contiguous(), sent.flatten()):
                raise CheckFailure(f"what an {op.__name__} sends is changed in flight")
            if op is ops.send_receive:
                return terms[(own - other) % ranks].clone()
            if op in (ops.reduce_scatter, ops.all_to_all):
                terms = [term.chunk(ranks)[own] for term in terms]
            return (
                (widened(torch.stack(terms)).sum(0) * scale).to(sent.dtype)
                if op in ops.REDUCTIONS
                else torch.cat(terms)
            )

        return arrive()

    def _exchange_rows(self, tensor: Tensor, sent: list[int], received: list[int]) -> Blocked:
        turn = self._issue("exchange", f"rows of {tensor.dtype}{list(tensor.shape[1:])}", tensor.clone().split(sent))

        def arrive() -> Blocked:
            parts = [each[turn[1].index(self.index)] for each in (yield from self._meet(turn))]
            if list(map(len, parts)) != received[:-1]:
                raise CheckFailure(f"rank {self.index} expects {received[:-1]} rows, and gets {list(map(len, parts))}")
            return torch.cat([*parts, tensor.new_zeros(received[-1], *tensor.shape[1:])])

        return arrive()

    def _start(self, source: Region, target: Region, arrive: Callable[[list[Any]], None], stream: str = "") -> InFlight:
        sent, turn = source.read(), None
        if stream:
            self._require(Tier.DEVICE, source, target)
            what = f"the {self.node.target.__name__} of bucket {source.block.bucket.index}"  # type: ignore[union-attr]
            turn = self._issue(stream, what, sent if stream == "gather" else _term(source))
        target.poison()
        source.write(sent)  # A gather's shard may lie within its target.
        flight = Flight(source, target, sent, target.read(), arrive, turn)
        self._flights[id(flight)] = flight
        return InFlight(target.block, target.span, target.elements, target.index, flight)

    def _complete(self, flight: Flight) -> Blocked:
        received = (yield from self._meet(flight.turn)) if flight.turn else [flight.sent]
        del self._flights[id(flight)]
        if identical(flight.source.read(), flight.sent) and identical(flight.target.read(), flight.marked):
            flight.arrive(received)
        else:
            flight.target.poison()

    def wait(self, in_flight: InFlight | Blocked) -> Blocked:
        if not isinstance(in_flight, InFlight):
            return (yield from in_flight)
        if in_flight.flight is not None:
            yield from self._complete(in_flight.flight)
        return in_flight.block.region(in_flight.span)

    def all_gather(self, shard: Region, target: Region) -> InFlight:
        def arrive(shards: list[Tensor]) -> None:
            whole = target.block.tensor.new_empty(bucket.whole_numel)
            # Every rank has a copy of a scalar, and keeps its own.
            for part in (*range(len(shards)), self.part):
                whole[elements_of(bucket, part).in_whole] = shards[part].to(whole.dtype)
            for slot in bucket.slots if quantized else ():
                weight = view_of(whole, bucket, slot.name)
                weight.copy_(blocks.gathered(weight, slot))
            target.write(whole[target.elements.in_whole])

        bucket, quantized = target.block.bucket, info(self.node).quantized
        self._count_bytes(target)
        return self._start(shard, target, arrive, "gather")

    def reduce_scatter(self, partial: Region, target: Region, scale: float = 1.0) -> InFlight:
        in_place = partial.block is target.block
        earlier = widened(target.read()) if target.block.is_state and not in_place else 0
        # A term has the layout of what was sent, which is a shard between replicas.
        index = target.elements.in_whole if partial.block.value.is_block else partial.block.region(target.span).index
        quantized, is_gathered = info(self.node).quantized, self.node.target is ops.all_reduce

        def sent(values: Tensor) -> Tensor:
            return blocks.by_slot(values, target.elements.slot) if quantized else values

        def arrive(terms: list[Tensor]) -> None:
            # In the ranks' order, where `sum` would choose one by the width, and round a scalar's copies apart.
            total = functools.reduce(torch.add, (sent(widened(term[index])) for term in terms))
            total = earlier + (sent(total) if is_gathered else total) * scale
            partial.write(torch.zeros(())) if in_place else partial.poison()
            target.write(total)

        self._count_bytes(partial)
        return self._start(partial, target, arrive, "reduce")

    def all_reduce(self, partial: Region, target: Region, scale: float = 1.0) -> InFlight:
        self._count_bytes(partial)
        return self.reduce_scatter(partial, target, scale)

    def _count_bytes(self, buffer: Region) -> None:
        ranks, nbytes = len(self._group()), buffer.nbytes
        if buffer.block.value.is_block:  # The ranks with one block each fetch a piece of it, and then share them.
            bucket, (in_whole, places, _) = buffer.block.bucket, buffer.elements
            line = self.grid.select(AXES.index(bucket.axis), buffer.block.block)[self.coordinates["replicate"]]
            length = len(buffer.block.tensor) // line.numel()
            piece = in_whole[places // length == line.flatten().tolist().index(self.index)]
            fetched = int((~torch.isin(piece, elements_of(bucket, self.part).in_whole)).sum())
            self.wire_bytes += nbytes + (fetched - length) * buffer.block.tensor.itemsize
            return
        if info(self.node).quantized:
            nbytes = ranks * blocks.message_bytes(
                buffer.block.bucket, ranks if self.node.target is ops.all_reduce else 1
            )
        self.wire_bytes += (1 - 1 / ranks) * nbytes

    def _moved(self, source: Tensor, sent: Tensor) -> Blocked:
        yield from ()
        return sent if identical(source.flatten().clone(), sent.flatten().clone()) else torch.full_like(sent, torch.nan)

    def _transfer(self, source: Any, target: Region | None, direction: int) -> Any:
        if target is None:
            return self._moved(source, source.clone())
        start, end = source.block.value, target.block.value
        if TIERS.index(end.tier) - TIERS.index(start.tier) != direction or start.dtype != end.dtype:
            raise CheckFailure(f"{self.node.name} can't copy {start} to {end}")
        return self._start(source, target, lambda sent: target.write(sent[0]))

    def prefetch(self, source: Region, target: Region) -> InFlight:
        return self._transfer(source, target, -1)

    def offload(self, source: Region, target: Region) -> InFlight:
        return self._transfer(source, target, 1)

    # The update.

    def squared_norm(self, gradients: list[Region]) -> Tensor:
        total = torch.zeros(2, dtype=torch.float64)
        for gradient in gradients:
            slots = gradient.block.bucket.slots
            counts = torch.tensor([bool(slot.shape) or self.part == 0 or gradient.span is None for slot in slots])
            total += (gradient.read().double() ** 2)[counts[gradient.elements.slot]].sum()
        return total

    def grad_norm(self, gradients: list[Region], squares: Tensor | None = None) -> float:
        return float((self.squared_norm(gradients) if squares is None else squares)[0].sqrt())

    def update(self, master: Any, gradient: Region, moments: list[Region], norm: float) -> Any:
        optimizer = OPTIMIZERS[self.case.optimizer]
        if isinstance(master, Tensor):
            name = str(self.node.args[0].args[0])  # type: ignore[union-attr]
            kinds = ["master", "weight", *(f"moment{number}" for number in range(optimizer.moments))]
            own, weight, *moments = (self._implied(kind, name).parameter(name) for kind in kinds)
            self.cast(self.update(own, gradient, moments, norm), weight)
            return master
        self._require(master.block.value.tier, gradient, *moments)
        bucket, values = master.block.bucket, widened(gradient.read())
        self.applied[bucket.index].append((master.elements.in_whole, values))
        if self.case.max_grad_norm is not None:
            values = values * torch.tensor(self.case.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        old = [widened(buffer.read()) for buffer in (master, *moments)]
        is_used = torch.tensor([slot.name in self.used for slot in bucket.slots])[master.elements.slot]
        new = optimizer.rule(old[0], values, old[1:], self.step)
        for buffer, before, after in zip((master, *moments), old, new, strict=True):
            buffer.write(after.where(is_used, before))
        return master
