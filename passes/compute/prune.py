"""Removes the parts of backward that serve outputs without a gradient, or gradients nobody asked for.

ATen's derivatives are linear in the tangents, so a node that depends on absent ones alone is zero. Around code that
need not be linear, `reached` says what autograd would run. Forward stays as it is: which outputs get a gradient is
known only once it has run.
"""

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, remove_dead_code, writers, written_by
from zfx.ir.graph import Cursor, erase, find, info, nodes_in, operands, phase_of, sources_of, substitute, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.sizes import sizes_of
from zfx.ir.values import Phase, Value
from zfx.passes.memory.shaping import Shaper

aten = torch.ops.aten


@declare(gives=Property.PRUNED)
def prune(graph: Graph, setting: Setting) -> Graph:
    _choose(graph, setting)
    _cut_at_outputs(graph, setting)
    zero = _zero_nodes(graph, setting.tangents) if setting.tangents is not None else set()
    wanted = setting.gradients if setting.probe is None else frozenset()
    unwanted = [
        node
        for node in find(graph, ops.gradient)
        if node in zero or (wanted is not None and node.args[1] not in wanted)
    ]
    for gradient in unwanted:
        erase(user for user in gradient.users if user.target is ops.update)
    for norm in find(graph, ops.grad_norm):
        dropped = set(unwanted)
        norm.args = ([gradient for gradient in norm.all_input_nodes if gradient not in dropped],)
    zero.update(unwanted)
    for node in sorted({user for source in zero for user in source.users} - zero):
        _bypass_zeros(node, zero)
    erase(sorted(zero))
    for mark in find(graph, ops.reached):
        substitute(mark, operands(mark)[0])
    return remove_dead_code(graph)


def _choose(graph: Graph, setting: Setting) -> None:
    for node in find(graph, ops.either):
        usual, general, outputs = operands(node)
        touched = {*(outputs if setting.tangents is None else setting.tangents), *setting.settled, setting.probe}
        substitute(node, usual if touched.isdisjoint(outputs) else general)


def _cut_at_outputs(graph: Graph, setting: Setting) -> None:
    tangents = {node.args[0]: node for node in find(graph, ops.tangent)}
    for mark in find(graph, ops.output_gradient):
        total, output = operands(mark)
        mark.replace_all_uses_with(tangents[output] if output in setting.settled else total)
        if output != setting.probe:
            graph.erase_node(mark)
    if setting.probe is None:
        return
    # A whole backward follows the probe, and makes the changes to buffers.
    aliases = Aliases(graph)
    for node in reversed(graph.nodes):
        writes_buffer = any(aliases.root(target).op == "placeholder" for target in written_by(node))
        if phase_of(node) is Phase.BACKWARD and not node.users and (writes_buffer or node.target is ops.input_gradient):
            graph.erase_node(node)


def _zero_nodes(graph: Graph, tangents: frozenset[int]) -> set[Node]:
    aliases = Aliases(graph)
    backward = nodes_in(graph, Phase.BACKWARD)
    live_memory: set[Node] = set()
    while True:
        live: set[Node] = set()
        zero: set[Node] = set()
        for node in backward:
            sources = sources_of(node)
            if node.target is ops.tangent:
                (live if node.args[0] in tangents else zero).add(node)
            elif node.target is ops.reached:
                (zero if tangents.isdisjoint(operands(node)[1]) else live).add(node)
            elif not live.isdisjoint(sources) or (live_memory and aliases.root(node) in live_memory):
                live.add(node)
            elif not zero.isdisjoint(sources):
                zero.add(node)
        # Memory that a live node writes is live, and so is memory that exists without any tangent.
        written = {
            aliases.root(target)
            for node in writers(graph)
            for target in written_by(node)
            if node in live or (node in zero and target not in zero)
        }
        if written <= live_memory:
            return zero
        live_memory |= written


def _bypass_zeros(node: Node, zero: set[Node]) -> None:
    rest = [source for source in node.all_input_nodes if source not in zero]
    is_sum = node.target is aten.add.Tensor and not node.kwargs
    if is_sum and len(rest) == 1 and info(rest[0]).result == info(node).result:
        substitute(node, rest[0])
        return
    for source in node.all_input_nodes:
        if source in zero:
            node.replace_input_with(source, _zeros(Cursor.before(node), value_of(source)))


def _zeros(cursor: Cursor, value: Value) -> Node:
    return cursor.add(ops.zeros, Shaper(cursor).numbers(sizes_of(value)), value.dtype, result=value)
