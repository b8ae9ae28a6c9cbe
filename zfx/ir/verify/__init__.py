"""The verifier: one walk over a graph, which rejects whatever it doesn't know to be right."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from zfx.errors import OptionError
from zfx.ir import ops
from zfx.ir.effects import schema_of
from zfx.ir.graph import PHASES, info, is_tensor_flight, phase_of, sources_of, value_of
from zfx.ir.op_table import SPECS, Kind, OpSpec
from zfx.ir.pass_spec import BUILT_IN, PassSpec, Property, properties
from zfx.ir.setting import Setting
from zfx.ir.values import Phase
from zfx.ir.verify.collectives import check_axes, check_quantization, check_tensor_collective, check_tensor_transfer
from zfx.ir.verify.flow import Flow
from zfx.ir.verify.infer import infer_types
from zfx.ir.verify.memory import Memory
from zfx.ir.verify.rules import Rule, VerificationError
from zfx.ir.verify.signatures import Signatures
from zfx.ir.verify.snapshot import Snapshot

__all__ = ["Rule", "Summary", "VerificationError", "infer_types", "verify"]


class Summary(NamedTuple):
    """What the next pass has to keep."""

    gathers: list[tuple[Phase, int]]
    reductions: list[tuple[Phase, int]]
    gradients: frozenset[str]
    checked: Snapshot


def verify(
    graph: Graph, setting: Setting, applied: Sequence[PassSpec | str], earlier: Summary | None = None
) -> Summary:
    """Checks the graph that the last of the `applied` passes gave. `earlier` is what the call before it returned."""
    specs = [BUILT_IN.get(each, PassSpec(each)) if isinstance(each, str) else each for each in applied]
    last = specs[-1] if specs else PassSpec("trace")
    if missing := last.needs & ~properties(specs[:-1]):
        raise OptionError(f"The pass {last.name} needs a graph that is {missing.name}: run it after a later pass.")
    seen = Snapshot(graph, setting, properties(specs))
    if earlier is not None and seen.repeats(earlier.checked):
        return earlier
    try:
        walk = _Walk(setting, seen.given)
        walk.run(seen)
        summary = Summary(_order(walk.gathers), _order(walk.reductions), frozenset(walk.flow.gradients), seen)
        if earlier is not None:
            walk.compare(earlier, summary, last)
    except VerificationError as error:
        error.pass_name = last.name
        raise
    return summary


def _order(collectives: list[Node]) -> list[tuple[Phase, Any]]:
    return [(phase_of(node), value_of(node).bucket) for node in collectives]


def _malformed(node: Node, problem: str) -> VerificationError:
    return VerificationError(Rule.WELL_FORMED, node, problem)


class _Op(NamedTuple):
    checks: list[Callable[..., None]]
    is_compute: bool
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

    def run(self, seen: Snapshot) -> None:
        """Most nodes are ATen ops that touch no buffer, so their path is kept short."""
        has_no_buffer, phase = self.memory.blocks.keys().isdisjoint, Phase.FORWARD
        defined: set[Node] = set()
        known: dict[int, _Op | None] = {}
        node = None
        for node, about, key in zip(seen.nodes, seen.infos, map(id, seen.targets), strict=True):
            if about is None:
                raise _malformed(node, "has no type: add it with zfx.ir.graph.Cursor.add(..., result=...)")
            if about.phase is not phase:
                phase = self._enter(node, phase, defined)
            sources = sources_of(node)
            if not defined.issuperset(sources):
                source = next(source for source in sources if source not in defined)
                raise _malformed(node, f"uses {source}, which isn't defined before it or doesn't reach {phase}")
            defined.add(node)
            if key not in known:
                known[key] = self._look_up(node)
            op = known[key]
            if op is not None:
                self._check(node, op, phase)
            if (op is None or op.is_compute) and not has_no_buffer(sources):
                self.memory.compute(node)
        if node is None or node.op != "output" or self.results is None:
            raise VerificationError(Rule.WELL_FORMED, "results or output", "is missing")
        self.end = node
        self.memory.end_phase(phase)
        self.flow.finish(node)

    def _enter(self, node: Node, previous: Phase, defined: set[Node]) -> Phase:
        phase = info(node).phase
        if phase not in PHASES[PHASES.index(previous) + 1 :]:
            raise _malformed(node, f"belongs to {phase}, but stands in {previous}")
        self.memory.end_phase(previous)
        if phase is Phase.UPDATE:
            # The update runs once for many micro-batches, so only their gradients reach it.
            defined.intersection_update(item for item in self.flow.gradients.values() if item.target is ops.gradient)
        return phase

    def _look_up(self, node: Node) -> _Op | None:
        target: Any = node.target
        if node.op in ("placeholder", "output") or target is operator.getitem:
            return None
        if node.op == "call_function" and target in ops.ALL:
            checks = [getattr(each, target.__name__) for each in self.checkers if hasattr(each, target.__name__)]
            spec = SPECS[target]
            if spec.kind is not Kind.VALUE and not hasattr(self.memory, target.__name__):
                checks.insert(int(hasattr(self.checkers[0], target.__name__)), self.memory.as_declared)
            return _Op(checks, spec.kind is Kind.VALUE and not hasattr(self.memory, target.__name__), spec)
        if node.op != "call_function" or schema_of(target) is None:
            remedy = "call an overload such as torch.ops.aten.add.Tensor, or make one with torch.library.custom_op"
            raise _malformed(node, f"calls something whose effects are unknown: {remedy}")
        if "c10d" in target.namespace:
            raise VerificationError(Rule.SAME_ORDER, node, "communicates outside the order that the ranks agree on")
        return None

    def _check(self, node: Node, op: _Op, phase: Phase) -> None:
        arity = op.spec.arity
        if arity is not None and (node.kwargs or len(node.args) not in arity):
            raise _malformed(node, f"takes {arity[-1]} arguments, by position")
        if op.spec.kind is Kind.COLLECTIVE:
            check_axes(node, self.setting)
            check_quantization(node, self.setting, self.given)
            if op.spec.gives is None or node.args[op.spec.gives] is None:
                check_tensor_collective(node, self.setting)
                self.memory.compute(node)
                return
        if op.spec.kind is Kind.TRANSFER and node.args[1] is None:
            check_tensor_transfer(node)
            self.memory.compute(node)
            return
        if node.target is ops.wait and isinstance(node.args[0], Node) and is_tensor_flight(node.args[0]):
            return
        if op.spec.phase not in (None, phase):
            raise _malformed(node, f"can stand only in {op.spec.phase}")
        for check in op.checks:
            check(node, *node.args)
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
