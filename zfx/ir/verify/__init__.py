"""The verifier: a walk over a graph, which rejects whatever it doesn't know to be right."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from zfx import torch_private
from zfx.errors import OptionError
from zfx.ir import ops
from zfx.ir.effects import schema_of, sharing_memory
from zfx.ir.graph import PHASES, find, in_order, info, is_tensor_flight, operands, phase_of, sources_of, value_of
from zfx.ir.op_table import SPECS, Kind, OpSpec
from zfx.ir.pass_spec import BUILT_IN, PassSpec, Property, properties
from zfx.ir.setting import Setting
from zfx.ir.values import Phase
from zfx.ir.verify.collectives import check_axes, check_quantization, check_tensor_collective, check_tensor_transfer
from zfx.ir.verify.flow import Flow
from zfx.ir.verify.infer import infer_types
from zfx.ir.verify.memory import Memory
from zfx.ir.verify.rules import Rule, VerificationError
from zfx.ir.verify.signatures import LOCAL_SIGNATURES, Signatures

__all__ = ["Rule", "Summary", "VerificationError", "infer_types", "verify"]


class Summary(NamedTuple):
    """What the next pass has to keep."""

    gathers: list[tuple[Phase, int]]
    reductions: list[tuple[Phase, int]]
    gradients: frozenset[str]
    graph: Graph
    setting: Setting
    given: Property
    followed: list[Node]
    """The nodes whose checks depend on more than their operands: zfx's own ops, and compute on views of buffers."""


def verify(
    graph: Graph,
    setting: Setting,
    applied: Sequence[PassSpec | str],
    earlier: Summary | None = None,
    edited: set[Node] | None = None,
) -> Summary:
    """Checks the graph that the last of the `applied` passes gave. `earlier` is what the call before it returned.

    If `edited` has all nodes that were edited since, checks that would come out as they did then are left out.
    """
    specs = [BUILT_IN.get(each, PassSpec(each)) if isinstance(each, str) else each for each in applied]
    last, given = specs[-1] if specs else PassSpec("trace"), properties(specs)
    if missing := last.needs & ~properties(specs[:-1]):
        raise OptionError(f"The pass {last.name} needs a graph that is {missing.name}: run it after a later pass.")
    if edited is None or earlier is None or earlier.graph is not graph or earlier.setting is not setting:
        nodes, affected = list(graph.nodes), None
    elif edited or given != earlier.given or find(graph, ops.loop, ops.deferred):  # Bodies are edited in place.
        affected = _affected_by(edited)
        nodes = in_order(itertools.filterfalse(torch_private.is_erased, dict.fromkeys((*earlier.followed, *affected))))
    else:
        return earlier
    try:
        walk = _Walk(setting, given)
        walk.run(nodes, affected)
        collectives = _order(walk.gathers), _order(walk.reductions)
        summary = Summary(*collectives, frozenset(walk.flow.gradients), graph, setting, given, walk.followed)
        if earlier is not None:
            walk.compare(earlier, summary, last)
    except VerificationError as error:
        error.pass_name = last.name
        raise
    return summary


def _affected_by(edited: set[Node]) -> set[Node]:
    """With what reads them, also through views, and with their neighbours, which show whether a phase is in place."""
    left = [node for node in edited if not torch_private.is_erased(node)]
    affected = {user for view in sharing_memory(left) for user in view.users}
    return affected.union(left, (other for node in left for other in (node.prev, node.next) if other.op != "root"))


def _order(collectives: list[Node]) -> list[tuple[Phase, Any]]:
    return [(phase_of(node), value_of(node).bucket) for node in collectives]


def _malformed(node: Node, problem: str) -> VerificationError:
    return VerificationError(Rule.WELL_FORMED, node, problem)


class _Op(NamedTuple):
    checks: list[Callable[..., None]]
    rechecks: list[Callable[..., None]]
    """Those that remain if neither the node nor its operands were edited."""
    is_compute: bool
    may_take_tensor: bool
    spec: OpSpec


class _Walk:
    def __init__(self, setting: Setting, given: Property) -> None:
        self.setting, self.given = setting, given
        self.memory = Memory(setting)
        self.flow = Flow(setting, given, self.memory)
        self.checkers = (Signatures(setting, given), self.memory, self.flow)
        self.gathers: list[Node] = []
        self.reductions: list[Node] = []
        self.results: Node | None = None
        self.followed: list[Node] = []
        self.is_in_update = False

    def run(self, nodes: list[Node], affected: set[Node] | None) -> None:
        """None stands for all. Most nodes are ATen ops that touch no buffer, so their path is kept short."""
        buffers, phase = self.memory.blocks, Phase.FORWARD
        buffer_users: set[Node] = set()
        known: dict[int, _Op | None] = {}
        node = None
        for node in nodes:
            if (about := node.meta.get("zfx")) is None:
                raise _malformed(node, "has no type: add it with zfx.ir.graph.Cursor.add(..., result=...)")
            if about.phase is not phase:
                phase = self._enter(node, phase)
            if is_affected := affected is None or node in affected:
                self._check_sources(node, phase)
            if (key := id(node.target)) not in known:
                known[key] = self._look_up(node)
            if (op := known[key]) is not None:
                self._check(node, op, phase, is_affected)
            elif node not in buffer_users and node.op != "output":
                continue
            self.followed.append(node)
            if node in buffer_users and (op is None or op.is_compute):
                self.memory.compute(node)
            if node in buffers:
                buffer_users.update(node.users)
        if node is None or node.op != "output" or self.results is None:
            raise VerificationError(Rule.WELL_FORMED, "results or output", "is missing")
        self.end = node
        self.memory.end_phase(phase)
        self.flow.finish(node)

    def _enter(self, node: Node, previous: Phase) -> Phase:
        phase = info(node).phase
        if phase not in PHASES[PHASES.index(previous) + 1 :]:
            raise _malformed(node, f"belongs to {phase}, but stands in {previous}")
        self.memory.end_phase(previous)
        self.is_in_update = phase is Phase.UPDATE
        return phase

    def _check_sources(self, node: Node, phase: Phase) -> None:
        for source in sources_of(node):
            is_defined = source.graph is node.graph and source < node and not torch_private.is_erased(source)
            # The update runs once for many micro-batches, so only their gradients reach it.
            if not is_defined or (
                self.is_in_update and source.target is not ops.gradient and phase_of(source) != phase
            ):
                raise _malformed(node, f"uses {source}, which isn't defined before it or doesn't reach {phase}")

    def _look_up(self, node: Node) -> _Op | None:
        target: Any = node.target
        if node.op in ("placeholder", "output") or target is operator.getitem:
            return None
        if node.op == "call_function" and target in ops.ALL:
            checks = [getattr(each, target.__name__) for each in self.checkers if hasattr(each, target.__name__)]
            spec = SPECS[target]
            if spec.kind is not Kind.VALUE and not hasattr(self.memory, target.__name__):
                checks.insert(int(hasattr(self.checkers[0], target.__name__)), self.memory.as_declared)
            is_compute = spec.kind is Kind.VALUE and not hasattr(self.memory, target.__name__)
            may_take_tensor = spec.kind in (Kind.COLLECTIVE, Kind.TRANSFER) or target is ops.wait
            return _Op(checks, checks[1:] if target in LOCAL_SIGNATURES else checks, is_compute, may_take_tensor, spec)
        if node.op != "call_function" or schema_of(target) is None:
            remedy = "call an overload such as torch.ops.aten.add.Tensor, or make one with torch.library.custom_op"
            raise _malformed(node, f"calls something whose effects are unknown: {remedy}")
        if "c10d" in target.namespace:
            raise VerificationError(Rule.SAME_ORDER, node, "communicates outside the order that the ranks agree on")
        return None

    def _is_on_tensor(self, node: Node, spec: OpSpec) -> bool:
        """Checks a collective, a transfer or a wait in full, if it takes an ordinary tensor."""
        if spec.kind is Kind.COLLECTIVE:
            check_axes(node, self.setting)
            check_quantization(node, self.setting, self.given)
            if spec.gives is not None and node.args[spec.gives] is not None:
                return False
            check_tensor_collective(node, self.setting)
        elif spec.kind is Kind.TRANSFER and node.args[1] is None:
            check_tensor_transfer(node)
        else:
            return node.target is ops.wait and isinstance(node.args[0], Node) and is_tensor_flight(node.args[0])
        self.memory.compute(node)
        return True

    def _check(self, node: Node, op: _Op, phase: Phase, is_affected: bool) -> None:
        arity, args = op.spec.arity, operands(node)
        if arity is not None and (torch_private.node_kwargs(node) or len(args) not in arity):
            raise _malformed(node, f"takes {arity[-1]} arguments, by position")
        if op.may_take_tensor and self._is_on_tensor(node, op.spec):
            return
        if op.spec.phase not in (None, phase):
            raise _malformed(node, f"can stand only in {op.spec.phase}")
        for check in op.checks if is_affected else op.rechecks:
            check(node, *args)
        if node.target is ops.all_gather:
            self.gathers.append(node)
        elif node.target in ops.REDUCTIONS:
            self.reductions.append(node)
        elif node.target is ops.results:
            if self.results is not None:
                raise _malformed(node, "ends forward a second time")
            self.results = node

    def compare(self, earlier: Summary, now: Summary, last: PassSpec) -> None:
        lost = earlier.gradients - now.gradients
        if lost and Property.PRUNED not in last.gives:
            raise VerificationError(Rule.REDUCE_ONCE, self.end, f"is reached without the gradient of {min(lost)}")
        if last.places_collectives:
            return
        self._keeps_order(self.gathers, earlier.gathers)
        self._keeps_order(self.reductions, earlier.reductions)

    def _keeps_order(self, collectives: list[Node], earlier: list[tuple[Phase, int]]) -> None:
        for node, expected in itertools.zip_longest(collectives, earlier):
            if node is None or _order([node]) != [expected]:
                was = expected and f"that of {self.setting.layout.buckets[expected[1]].label} in {expected[0]}"
                problem = f"stands where the collective was {was or 'none'} before this pass"
                raise VerificationError(Rule.SAME_ORDER, node or self.end, problem)
