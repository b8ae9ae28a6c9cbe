"""Makes backward derive weights and views again, so that forward saves neither.

A saved transpose or cast of a weight would keep it whole from forward to backward.
"""

import operator
from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, is_pure, is_view, remove_dead_code
from zfx.ir.graph import Cursor, find, info, nodes_in, phase_of, read_by_backward, sources_of, symbols_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Phase


@declare(gives=Property.SAVES_LISTED)
def rematerialize(graph: Graph, setting: Setting) -> Graph:
    aliases = Aliases(graph)
    derived = weight_derived(graph, aliases) if setting.gathers_weights else set()
    return repeat_in_backward(graph, lambda node: node in derived or is_free(node, aliases))


def is_free(node: Node, aliases: Aliases) -> bool:
    return node.target in (ops.parameter, ops.size) or (is_view(node) and aliases.is_stable(node))


def weight_derived(graph: Graph, aliases: Aliases) -> set[Node]:
    """Forward values that follow from weights and buffers alone."""
    derived = set(find(graph, ops.parameter, phase=Phase.FORWARD))
    pending = list(derived)
    while pending:
        for node in pending.pop().users:
            if (
                node not in derived
                and phase_of(node) is Phase.FORWARD
                and all(source in derived or source.name.startswith("held") for source in sources_of(node))
                and is_pure(node)
                and aliases.is_stable(node)
            ):
                derived.add(node)
                pending.append(node)
    return derived


def repeat_in_backward(graph: Graph, repeats: Callable[[Node], bool]) -> Graph:
    """Copies the chosen forward nodes to just before their first use in backward, and updates what is saved."""
    copies: dict[Node, Node] = {}
    forward = set(nodes_in(graph, Phase.FORWARD))
    aliases = Aliases(graph)
    read_anyway = {aliases.root(node) for node in read_by_backward(graph)}

    def is_missing(node: Node) -> bool:
        chosen = node.args[0] if node.target is operator.getitem else node
        return node in forward and node not in copies and isinstance(chosen, Node) and repeats(chosen)

    for user in [node for node in nodes_in(graph, Phase.BACKWARD) if not forward.isdisjoint(sources_of(node))]:
        missing: set[Node] = set()
        frontier = [user]
        while frontier:
            found = [source for source in sources_of(frontier.pop()) if source not in missing and is_missing(source)]
            frontier += found
            missing.update(found)
        for node in sorted(missing):
            copies[node] = Cursor.before(user).copy(node, lambda source: copies.get(source, source))
        for source in user.all_input_nodes:
            if source in copies:
                user.replace_input_with(source, copies[source])

    (end,) = find(graph, ops.results)
    end.update_arg(1, [])
    remove_dead_code(graph)
    # The caller is free to change a buffer that autograd wouldn't have saved.
    for node in sorted(read_by_backward(graph)):
        if aliases.root(node).name.startswith("held") and aliases.root(node) not in read_anyway:
            kept = Cursor.before(end, "").add(torch.ops.aten.clone.default, node, result=info(node).result)
            node.replace_all_uses_with(kept, lambda user: phase_of(user) is Phase.BACKWARD)
    # A later pass may need any symbol in one backward and not in another, and all follow the same forward.
    end.update_arg(1, sorted({*read_by_backward(graph), *symbols_of(graph).values()}))
    return graph
