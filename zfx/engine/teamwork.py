"""What ranks agree on before they share the work of a call along the context, tensor or expert axis.

No rank can stand in for another's part of the activations. So a region runs split only once all ranks are known to be
about to run it, with the same exchanges. Otherwise each runs all of it, on whole weights, which gives the same result.
"""

import warnings
import zlib
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import Graph

from zfx.capture.trees import Arguments
from zfx.capture.untraceable import Opaque
from zfx.errors import OptionError
from zfx.ir.graph import info, is_inner_exchange, op_name, phase_of, value_of
from zfx.ir.mesh import EXPERT, SAME_BATCH, Mesh
from zfx.runtime.comm.rank_sync import digest
from zfx.runtime.model_store import ModelStore

CALL, REGION = 3, 4  # the questions of the votes
DOING = "a call that ranks share"
ADVICE = {
    EXPERT: "no grouped matmul reads the experts' weights (in transformers, set experts_implementation='grouped_mm')",
}


class Team:
    def __init__(self, store: ModelStore, mesh: Mesh) -> None:
        self._store, self._mesh = store, mesh
        self._mates = mesh.group(store.world.rank, *SAME_BATCH)
        """The ranks that have this one's batch."""
        self._exchanges: WeakKeyDictionary[Graph, tuple[int, int, set[str]]] = WeakKeyDictionary()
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
        batch, states = _fingerprint(Arguments(args, kwargs)), self._random_states()
        same_batch, same_draws = self._alike([batch, digest(*map(_checksum, states))])
        if not same_batch:
            raise self._different_batches(sync.exchange(batch, DOING))
        if not same_draws:  # They compute one dropout, so they have to draw one mask.
            states = sync.exchange(states, DOING)[self._mates[0]]
            torch.set_rng_state(states[0])
            for state in states[1:]:
                torch.cuda.set_rng_state(state, self._store.device.torch_device)

    def can_split(self, module: str, graph: Graph, sizes: dict[str, int], inputs: Sequence[torch.Tensor]) -> bool:
        """`inputs` are those that eager code has made, perhaps with random numbers of its own."""
        if graph not in self._exchanges:
            self._exchanges[graph] = _exchanges_in(graph)
        of_experts, of_mates, axes = self._exchanges[graph]
        agrees = self.is_together and self._store.sync.vote(self._store.id, REGION, digest(module, of_experts), DOING)
        agrees = agrees and (
            len(self._mates) == 1 or self._alike([digest(of_mates, sizes, *map(_checksum, inputs))])[0]
        )
        self._unused -= axes if agrees else set()
        self._has_differed |= not agrees
        return agrees

    def end_training_call(self, opaque: Sequence[Opaque]) -> None:
        for axis in sorted(self._unused - self._has_warned):
            self._has_warned.add(axis)
            cause = ADVICE.get(axis, "the graph has nothing to split along it")
            cause = f"{opaque[-1].module or 'the model'} {opaque[-1].reason}" if opaque else cause
            cause = "the ranks ran different code, or on different values" if self._has_differed else cause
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

    def _different_batches(self, batches: list[int]) -> OptionError:
        pairs = ((group[0], rank) for group in self._mesh.groups(*SAME_BATCH) for rank in group)
        first, other = next(pair for pair in pairs if batches[pair[0]] != batches[pair[1]])
        count = len(self._mates)
        axes = " and ".join(axis for axis in SAME_BATCH if self._mesh.size(axis) > 1)
        return OptionError(
            f"Ranks {first} and {other} were given different batches, but they share the work of one along the {axes} "
            f"axis. Give each group of {count} neighbouring ranks the same batch: split the data into "
            f"{len(batches) // count} parts, and take part rank // {count}."
        )


def _checksum(tensor: torch.Tensor) -> int:
    tensor = tensor.detach().to_dense()
    if tensor.is_floating_point() and tensor.dim() > 1:  # so that little goes to the host
        tensor = tensor.sum(-1, dtype=torch.float32)
    return zlib.crc32(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)


def _fingerprint(arguments: Arguments) -> int:
    """Another model's outputs may differ in their rounding, and show themselves by needing a gradient."""
    tensors = [(t.shape, t.dtype, t.requires_grad or _checksum(t)) for t in arguments.tensors]
    return digest(tensors, arguments.numbers)


def _exchanges_in(graph: Graph) -> tuple[int, int, set[str]]:
    """Digests of those among ranks with batches of their own and of the others, and the axes that any runs along."""
    nodes = list(filter(is_inner_exchange, graph.nodes))
    facts: dict[bool, list[Any]] = {True: [], False: []}
    for node in nodes:
        value, about, is_ragged = value_of(node), info(node), info(node).axes == (EXPERT,)
        shape = value.shape[1:] if is_ragged else value.symbolic_shape or value.shape
        facts[is_ragged].append((phase_of(node), op_name(node), about.axes, about.module, value.dtype, shape))
    return digest(facts[True]), digest(facts[False]), {info(node).axes[0] for node in nodes}
