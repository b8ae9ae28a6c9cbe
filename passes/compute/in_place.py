"""Lets an op write its result over an operand that nothing reads afterwards.

That spares an allocation, and on the CPU its page faults. An `addmm` also spares the copy of what it adds to.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, is_pointwise, is_pure, schema_of
from zfx.ir.graph import find, info, operands, phase_of, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting

aten = torch.ops.aten
COMMUTE = (aten.add.Tensor, aten.mul.Tensor)
OTHERS = (aten.sub.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar, aten.addmm.default)
UNARY = (aten.neg.default, aten.exp.default, aten.silu.default, aten.sigmoid.default, aten.tanh.default)
IN_PLACE: dict[Any, Any] = {
    op: getattr(getattr(aten, f"{op.overloadpacket.__name__}_"), op.__name__.partition(".")[2])
    for op in (*COMMUTE, *OTHERS, *UNARY)
}
MAKE_DENSE = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten._to_copy.default, aten.cat.default)
KEEP_DENSE = (aten.view.default, aten.reshape.default, aten.t.default, aten.transpose.int, aten.permute.default)
SMALLEST = 1 << 17  # bytes, from which malloc may give memory back to the system


@declare(needs=Property.PRUNED, optional=True)
def in_place(graph: Graph, setting: Setting) -> Graph:
    large = [n for n in find(graph, *IN_PLACE) if value_of(n).nbytes >= SMALLEST or n.target is aten.addmm.default]
    uses = _Uses(graph) if large else None
    # All are chosen first, so that each result counts as memory of its own.
    for node, args in [(node, args) for node in large if uses and (args := uses.overwriting(node))]:
        node.target, node.args = IN_PLACE[node.target], args
    return graph


class _Uses:
    def __init__(self, graph: Graph) -> None:
        self.roots = roots = Aliases(graph).roots
        self.last: dict[Node, Node] = {}
        self.escaped: set[Node] = set()
        """Memory that an op from outside ATen sees, which may keep it or read it on another stream."""
        self.batched: set[Node] = set()
        """Under `is_grads_batched` these have one more dimension, which no other tensor has room for."""
        for node in graph.nodes:
            sources, op = node.all_input_nodes, node.target
            self.last.update((roots[source], node) for source in sources)
            if not schema_of(op) or op.namespace != "aten":
                self.escaped.update(map(roots.__getitem__, sources))
            if op is ops.tangent or not self.batched.isdisjoint(sources):
                self.batched.add(node)

    def overwriting(self, node: Node) -> tuple[Any, ...] | None:
        """Its arguments, with the one to write over first."""
        if node.target is aten.addmm.default and node.next.target is ops.pack:  # It writes into the bucket.
            return None
        if self._is_spare(node.args[0], node):
            return node.args
        # A result is laid out like the first operand that has a layout, which a row or a column hasn't.
        first: Any = node.args[0]
        may_swap = node.target in COMMUTE and not node.kwargs and isinstance(first, Node) and info(first).result
        is_thin = may_swap and not _has_layout(first)
        return node.args[::-1] if is_thin and self._is_spare(node.args[1], node) else None

    def _is_spare(self, operand: Any, node: Node) -> bool:
        if not isinstance(operand, Node) or info(operand).result != value_of(node):
            return False
        root, source = self.roots[operand], operand
        while source.target in KEEP_DENSE:
            source = operands(source)[0]
        is_own = source is root and (root.target in MAKE_DENSE or (is_pointwise(root) and is_pure(root)))
        is_last = self.last[root] is node and root not in self.escaped and phase_of(root) is phase_of(node)
        readers = sum(isinstance(arg, Node) and self.roots[arg] is root for arg in node.args)
        return is_own and is_last and readers == 1 and (operand in self.batched or node not in self.batched)


def _has_layout(node: Node) -> bool:
    value = value_of(node)
    return sum(str(size) != "1" for size in value.symbolic_shape or value.shape) > 1
