"""Where a program needs the other ranks, and what it asks of them."""

from collections.abc import Mapping

from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import SIZE_NAMESPACE, bucket_of, info, is_inner_exchange, op_name, value_of
from zfx.ir.mesh import COORDINATES, SAME_BATCH
from zfx.ir.traffic import sends_blocks
from zfx.ir.values import Phase
from zfx.lowering.schedule import Action, Schedule
from zfx.runtime.comm.rank_sync import digest
from zfx.runtime.comm.requests import Kind, Request, slots_digest
from zfx.runtime.model_store import ModelStore
from zfx.runtime.operations import describe


class Turns:
    def __init__(self, graph: Graph, plan: Schedule, store: ModelStore, packed: Mapping[int, set[int]]) -> None:
        """`packed` has the slots of each bucket that get a gradient."""
        self._phase, self._store, self._packed = plan.phase, store, packed
        self.kinds = _kinds(plan)
        self.taken = {node: describe(node, store) for node in self.kinds if store.world.size > 1}
        """Those that the program waits for, with what it says that it is doing."""
        axes = {name: axis for axis, name in COORDINATES.items()}
        self.split_axes = [axes[node.name] for node in graph.find_nodes(op="placeholder") if node.name in axes]
        self._entry = [Request(Kind.EXCHANGE, store.id)] if self.split_axes and plan.phase is Phase.FORWARD else []
        """A rank may have failed since all agreed to share this forward."""
        self._sizes: Mapping[str, int] = {}

    def announce(self, doing: str, last: bool, sizes: Mapping[str, int]) -> None:
        sync, self._sizes = self._store.sync, sizes
        sync.announce([*self._entry, *(self._request(node)[0] for node in self.taken)], doing, last)
        for request in self._entry:
            sync.take_turn(request, doing)

    def take(self, node: Node) -> None:
        if node in self.taken:
            request, slots = self._request(node)
            self._store.sync.take_turn(request, self.taken[node], slots)

    def note_failure(self, error: BaseException) -> None:
        if self.split_axes and self._phase is not Phase.UPDATE:
            self._store.sync.give_up(error)  # Other ranks may be waiting for this one's activations.
        else:
            self._store.sync.note_failure(error)

    def _request(self, node: Node) -> tuple[Request, set[int]]:
        """What to ask of the other ranks, and the slots for which this one brings a gradient."""
        kind, bucket = self.kinds[node], bucket_of(node)
        if is_inner_exchange(node):  # Each rank sends the experts another number of rows.
            return Request(kind, self._store.id, 0, digest(self._phase, op_name(node), info(node).module)), set()
        if bucket is None:
            value = value_of(node)
            shape = [
                eval(size, SIZE_NAMESPACE | dict(self._sizes)) for size in value.symbolic_shape or ()
            ] or value.shape
            facts = digest(op_name(node), info(node).axes, node.args[1:], value.dtype, tuple(shape))
            return Request(kind, self._store.id, 0, facts), set()
        slots = self._packed[bucket] if kind.reduces else set()
        slots = slots | self._store.gradient(bucket).used if kind is Kind.REDUCE_HELD else slots
        return Request(kind, self._store.id, bucket, slots_digest(slots), sends_blocks(node)), slots


def _kinds(plan: Schedule) -> dict[Node, Kind]:
    """The nodes before which a rank needs the others. One turn covers all that reduces a bucket.

    The update needs none: ranks agree on the step. Nor do the exchanges of ranks with one batch, which run one program.
    """
    turns: dict[Node, Kind] = {}
    begun: dict[int | None, Node] = {}
    held: set[int | None] = set()
    for instruction in plan.instructions if plan.phase is not Phase.UPDATE else ():
        if (node := instruction.node) is None:
            continue
        bucket = bucket_of(node)
        if instruction.action is Action.BEGIN_REDUCTION:
            begun[bucket] = node
        elif node.target is ops.accumulate_locally:
            held.add(bucket)
            if begun[bucket] in turns:
                turns[begun[bucket]] = Kind.REDUCE_LOCAL
        elif node.target in ops.COLLECTIVES and bucket is None:
            if info(node).axes[0] not in SAME_BATCH:
                turns[node] = Kind.EXCHANGE
        elif node.target in ops.REDUCTIONS:
            turns[begun[bucket]] = Kind.REDUCE_HELD if bucket in held else Kind.REDUCE
        elif node.target is ops.all_gather:
            turns[node] = Kind.GATHER_FOR_BACKWARD if plan.phase is Phase.BACKWARD else Kind.GATHER
    return turns
