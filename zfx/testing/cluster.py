"""Runs simulated ranks in one process. Each goes on until it needs a collective that another hasn't issued."""

import math
from collections import Counter
from collections.abc import Collection, Iterable

import torch
from torch import Tensor
from torch.fx import Graph

from zfx.ir import ops
from zfx.ir.graph import phase_of
from zfx.ir.layout import Bucket
from zfx.ir.values import Phase, Tier
from zfx.testing.case import CheckFailure
from zfx.testing.memory import view_of
from zfx.testing.rank import Blocked, Rank, Streams
from zfx.testing.subject import Named, Observed, Subject


class Cluster:
    def __init__(self, subject: Subject, graphs: list[Graph], size: int) -> None:
        """`graphs` has one graph for each of the subject's traces, and then as many for under no_sync."""
        self.subject, self.case, self.layout = subject, subject.case, subject.setting.layout
        self.graphs = graphs
        self.phases = [
            {phase: [n for n in graph.nodes if n.op == "call_function" and phase_of(n) is phase] for phase in Phase}
            for graph in graphs
        ]
        self.streams: Streams = {}
        self.ranks = [Rank(index, size, self.case, self.layout, subject.initial, self.streams) for index in range(size)]

    def step(self, number: int, trained: Collection[str]) -> Observed:
        """`trained` are the parameters that get a gradient in plain PyTorch."""
        observed = Observed()
        self._in_lockstep([self._rank_step(rank, number, trained, observed) for rank in self.ranks])
        for bucket in self.layout.buckets:
            parts = [part for rank in self.ranks for part in rank.applied[bucket.index]]
            gradients = _assemble(bucket, parts, "gradient")
            observed.gradients |= {name: gradients[name] for name in gradients if name in self.ranks[0].used}
        return observed

    def settle(self) -> None:
        self._in_lockstep([rank.settle() for rank in self.ranks])

    def _rank_step(self, rank: Rank, step: int, trained: Collection[str], observed: Observed) -> Blocked:
        traces, batch = self.subject.traces, self.case.batch_of(rank.index)
        trace = traces[batch % len(traces)]
        rank.begin_step()
        for micro_batch in range(self.case.micro_batches):
            is_local = self.case.no_sync and micro_batch + 1 < self.case.micro_batches
            which = batch % len(traces) + is_local * len(traces)
            phases, placeholders = self.phases[which], self.graphs[which].find_nodes(op="placeholder")
            seed = self.case.seed(step, micro_batch, rank.index)
            arguments = self.subject.arguments(seed, rank.index)
            sizes = trace.sizes_for(arguments).values()
            held = [tensor.clone() for tensor in trace.held]
            values = [*arguments.tensors, *sizes, *held]
            values += [rank.coordinates[node.name.removesuffix("_rank")] for node in placeholders[len(values) :]]
            rank.values = dict(zip(placeholders, values, strict=True))
            torch.default_generator.manual_seed(seed)
            yield from rank.run(phases[Phase.FORWARD])
            yield from rank.settle()
            loss, rank.tangents = self.subject.loss_and_tangents(trace, rank.outputs, arguments)
            yield from rank.run(phases[Phase.BACKWARD])
            names = (self.subject.buffer_names.get(id(tensor)) for tensor in trace.held)
            observed.buffers[micro_batch, rank.index] = {name: t for name, t in zip(names, held, strict=True) if name}
            observed.losses[micro_batch, rank.index] = loss
        if any(node.target is ops.tangent and node.args[0] not in rank.tangents for node in phases[Phase.BACKWARD]):
            # Until it is pruned, a graph gives zeros where plain PyTorch gives no gradient.
            rank.used.intersection_update(trained)
        yield from rank.run(phases[Phase.UPDATE])

    def _in_lockstep(self, work: list[Blocked]) -> None:
        """Each rank has a random generator of its own."""
        running = {index: torch.get_rng_state() for index in range(len(work))}
        while running:
            issued, awaited = sum(map(len, self.streams.values())), {}
            for index, random_state in list(running.items()):
                torch.set_rng_state(random_state)
                awaited[index] = next(work[index], None)
                running[index] = torch.get_rng_state()
                if awaited[index] is None:
                    del running[index]
            if None not in awaited.values() and issued == sum(map(len, self.streams.values())):
                raise CheckFailure("the ranks hang: " + ", ".join(f"{i} waits for {w}" for i, w in awaited.items()))

    def weights(self, kind: str) -> Named:
        """The whole "master" or "weight" of each parameter, as the ranks hold it now."""
        found: Named = {}
        for bucket in self.layout.buckets:
            own = (
                kind if (kind, bucket.index) in self.ranks[0].states else {"master": "weight", "weight": "master"}[kind]
            )
            parts = [part for rank in self.ranks for part in rank.holding(own, bucket.index)]
            parts = [(places, values.to(bucket.dtype) if kind == "weight" else values) for places, values in parts]
            initial = {slot.name: self.subject.initial[slot.name].to(bucket.dtype) for slot in bucket.slots}
            found |= _assemble(bucket, parts, kind) if parts else initial
        return found

    def state_bytes(self) -> list[Counter[Tier]]:
        totals: list[Counter[Tier]] = [Counter() for _ in self.ranks]
        for total, rank in zip(totals, self.ranks, strict=True):
            for block in rank.states.values():
                total[block.value.tier] += block.tensor.nbytes
        return totals


def _assemble(bucket: Bucket, parts: Iterable[tuple[Tensor, Tensor]], what: str) -> Named:
    """What no rank holds is NaN. What several hold has to be the same on all."""
    parts = list(parts)
    dtype = parts[0][1].dtype if parts else torch.float32
    whole = torch.full((bucket.whole_numel,), math.nan if dtype.is_floating_point else 0, dtype=dtype)
    for places, values in parts:
        whole[places] = values
    if not all(torch.allclose(whole[places], values, 0, 0, equal_nan=True) for places, values in parts):
        raise CheckFailure(f"the ranks disagree on the {what} of {bucket.label}")
    return {slot.name: view_of(whole, bucket, slot.name) for slot in bucket.slots}
