"""What ranks agree on before they share the work of a call along the context, tensor or expert axis.

No rank can stand in for another's part of the activations. So a region runs split only once all ranks are known to be
about to run it, with the same exchanges. Otherwise each runs all of it, on whole weights, which gives the same result.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.fx import Graph

from zfx.capture.trees import Arguments
from zfx.capture.untraceable import Opaque
from zfx.engine.fingerprint import Fingerprint
from zfx.errors import OptionError
from zfx.ir.graph import info, is_inner_exchange, op_name, phase_of, value_of
from zfx.ir.mesh import EXPERT, SAME_BATCH, Mesh
from zfx.ir.values import Phase
from zfx.runtime.comm.rank_sync import digest
from zfx.runtime.comm.requests import Kind, Request
from zfx.runtime.model_store import ModelStore

CALL, REGION = 3, 4  # the questions of the votes
DOING = "a call that ranks share"
ADVICE = {
    EXPERT: "no grouped matmul reads the experts' weights (transformers calls that 'grouped_mm')",
}


class Exchanges(NamedTuple):
    """What a graph needs of other ranks."""

    of_experts: int
    """A digest of those among ranks with batches of their own."""
    of_mates: int
    axes: set[str]
    has_backward: bool

    @classmethod
    def of(cls, graph: Graph) -> "Exchanges":
        nodes = list(filter(is_inner_exchange, graph.nodes))
        facts: dict[bool, list[Any]] = {True: [], False: []}
        for node in nodes:
            value, about, is_ragged = value_of(node), info(node), info(node).axes == (EXPERT,)
            shape = value.shape[1:] if is_ragged else value.symbolic_shape or value.shape
            facts[is_ragged].append((about.phase, op_name(node), about.axes, about.module, value.dtype, shape))
        axes, phases = {info(node).axes[0] for node in nodes}, set(map(phase_of, nodes))
        return cls(digest(facts[True]), digest(facts[False]), axes, Phase.BACKWARD in phases)


class Team:
    def __init__(self, store: ModelStore, mesh: Mesh) -> None:
        self._store, self._mesh = store, mesh
        self._mates = mesh.group(store.world.rank, *SAME_BATCH)
        """The ranks that have this one's batch."""
        self._axes = " and ".join(axis for axis in SAME_BATCH if mesh.size(axis) > 1)
        self.regions = 0
        """How many have run split."""
        self._exchanges: WeakKeyDictionary[Graph, Exchanges] = WeakKeyDictionary()
        self._has_warned: set[str] = set()
        self.is_together = False
        """Whether all ranks have begun the latest call."""
        self._unused: set[str] = set()
        self._has_differed = False

    def begin_call(self, args: tuple, kwargs: dict[str, Any]) -> None:
        sync = self._store.sync
        self._unused, self._has_differed = {axis for axis, _ in self._mesh.inner}, False
        self.is_together = sync.vote(self._store.id, CALL, 0, DOING)
        if not self.is_together or len(self._mates) == 1:
            return
        arguments, states = Arguments(args, kwargs), self._random_states()
        batch = Fingerprint.of(arguments.tensors, arguments.numbers)
        same_batch, same_draws = self._alike([batch.digest, Fingerprint.of(states).digest])
        if not same_batch and (pair := self._differing(batch)):
            count, ranks = len(self._mates), self._store.world.size
            raise OptionError(
                f"Ranks {pair[0]} and {pair[1]} were given different batches, but they share the work of one along the "
                f"{self._axes} axis. Give each group of {count} neighbouring ranks the same batch: split the data into "
                f"{ranks // count} parts, and take part rank // {count}."
            )
        if not same_draws:  # They compute one dropout, so they have to draw one mask.
            states = sync.exchange(states, DOING)[self._mates[0]]
            torch.set_rng_state(states[0])
            for state in states[1:]:
                torch.cuda.set_rng_state(state, self._store.device.torch_device)

    def can_split(self, module: str, graph: Graph, sizes: dict[str, int], inputs: Sequence[torch.Tensor]) -> bool:
        """`inputs` are those that eager code has made, perhaps with random numbers of its own."""
        found = self._exchanges_in(graph)
        question = digest(module, found.of_experts)
        agrees = self.is_together and self._store.sync.vote(self._store.id, REGION, question, DOING)
        if agrees and len(self._mates) > 1:
            (agrees,) = self._alike([digest(found.of_mates, sizes, Fingerprint.of(inputs).digest)])
        self._unused -= found.axes if agrees else set()
        self._has_differed |= not agrees
        self.regions += agrees
        return agrees

    def begin_backward(self, region: int, where: str, graph: Graph, tangents: dict[int, Any], is_probe: bool) -> None:
        """All ranks must run the backward of the same split call, with the same exchanges."""
        found, sync = self._exchanges_in(graph), self._store.sync
        if is_probe and not found.has_backward:
            return
        doing = f"the backward {where}, from the outputs {sorted(tangents)} of split call {region}"
        sync.take_turn(Request(Kind.EXCHANGE, self._store.id, 0, digest(region, found.of_experts)), doing)
        if len(self._mates) > 1:
            own = Fingerprint.of([tangents[output] for output in sorted(tangents)], [found.of_mates], may_round=True)
            if not self._alike([own.digest])[0] and (pair := self._differing(own)):
                raise sync.abandon(
                    f"Ranks {pair[0]} and {pair[1]} share a batch along the {self._axes} axis, but differ in {doing}. "
                    "Compute the same loss on both, with the same targets, hooks and calls of retain_grad."
                )

    def end_training_call(self, opaque: Sequence[Opaque]) -> None:
        for axis in sorted(self._unused - self._has_warned):
            self._has_warned.add(axis)
            cause = ADVICE.get(axis, "the graph has nothing to split along it")
            cause = f"{opaque[-1].module or 'the model'} {opaque[-1].reason}" if opaque else cause
            cause = "the ranks differ in their code, hooks or values" if self._has_differed else cause
            warnings.warn(
                f"The {axis} axis saved no work in this call, since {cause}. The result is right.", stacklevel=2
            )

    def _random_states(self) -> list[torch.Tensor]:
        device = self._store.device.torch_device
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]

    def _alike(self, facts: list[int]) -> list[bool]:
        """For each, whether it is the same within every group of mates. Their terms then cancel in one sum."""
        is_first = self._store.world.rank == self._mates[0]
        terms = [digest(fact, self._mates[0]) >> 16 for fact in facts]
        factor = 1 - len(self._mates) if is_first else 1
        return [not total for total in self._store.sync.total([term * factor for term in terms], DOING)]

    def _differing(self, own: Fingerprint) -> tuple[int, int] | None:
        """The first two mates that differ by more than rounding. All ranks call it."""
        prints = self._store.sync.exchange(own, DOING)
        pairs = ((group[0], rank) for group in self._mesh.groups(*SAME_BATCH) for rank in group)
        return next((pair for pair in pairs if not prints[pair[0]].is_like(prints[pair[1]])), None)

    def _exchanges_in(self, graph: Graph) -> Exchanges:
        if graph not in self._exchanges:
            self._exchanges[graph] = Exchanges.of(graph)
        return self._exchanges[graph]
