"""A graph that notes which of its nodes are edited, so that the verifier needn't look at all after each pass.

It sees what is done through the public methods of torch.fx and through `zfx.ir.graph`, but no write to a node's `meta`.
"""

from typing import Any

from torch.fx import Graph, Node


class LoggedNode(Node):
    def __setattr__(self, name: str, value: Any) -> None:
        """Erasing a node, and most changes to its operands, end up here."""
        super().__setattr__(name, value)
        note_edit(self)

    def prepend(self, x: Node) -> None:
        super().prepend(x)
        note_edit(x)

    def append(self, x: Node) -> None:
        super().append(x)
        note_edit(x)

    def replace_input_with(self, old_input: Node, new_input: Node) -> None:
        super().replace_input_with(old_input, new_input)
        note_edit(self)

    def replace_all_uses_with(self, *args: Any, **kwargs: Any) -> list[Node]:
        users = super().replace_all_uses_with(*args, **kwargs)
        for user in users:
            note_edit(user)
        return users


class LoggedGraph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self.edited: set[Node] = set()
        """Those that were added, changed, moved or erased."""

    def create_node(self, *args: Any, **kwargs: Any) -> Node:
        node = super().create_node(*args, **kwargs)
        object.__setattr__(node, "__class__", LoggedNode)
        note_edit(node)
        return node


def note_edit(node: Node) -> None:
    if type(graph := getattr(node, "graph", None)) is LoggedGraph:
        graph.edited.add(node)


def take_edits(graph: Graph) -> set[Node] | None:
    """The nodes that were edited since the last call, or None if the graph doesn't know."""
    if not isinstance(graph, LoggedGraph):
        return None
    edited, graph.edited = graph.edited, set()
    return edited
