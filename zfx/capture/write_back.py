"""Traced code changes copies of the objects that it is passed, such as a KV cache. Each call repeats those changes."""

from collections.abc import Container, Sequence
from typing import Any

import networkx

from zfx.capture.guards import ABSENT, put_contents
from zfx.capture.trees import Builder, attributes_of, entries_of, set_attributes
from zfx.capture.untraceable import Untraceable

Change = tuple[Any, dict[Any, Any] | None, dict[str, Any], list[str]]
"""An object or container, its entries if any have changed, the attributes that were set and those that were deleted."""


class Before:
    """What these held before the traced code ran."""

    def __init__(self, copies: Sequence[Any]) -> None:
        self._held = [(copy, type(copy), entries_of(copy), attributes_of(copy)) for copy in copies]

    def changes(self) -> list[Change]:
        found = []
        for copy, cls, entries, attributes in self._held:
            if type(copy) is not cls:
                raise Untraceable("changes the class of an argument")
            now, named = entries_of(copy), attributes_of(copy)
            is_same = list(now) == list(entries) and all(now[key] is item for key, item in entries.items())
            new = {name: item for name, item in named.items() if attributes.get(name, ABSENT) is not item}
            gone = [name for name in attributes if name not in named]
            if new or gone or not is_same:
                found.append((copy, None if is_same else now, new, gone))
        return found


def refuse_separate_graphs(outputs: Sequence[Any], weights: Container[int]) -> None:
    """A region has one backward, and the caller may run one for a loss that it finds in an object."""
    graphs: networkx.Graph[Any] = networkx.Graph()
    roots = [output.grad_fn for output in outputs if getattr(output, "grad_fn", None) is not None]
    pending = list(roots)
    graphs.add_nodes_from(roots)
    while pending:
        for source, _ in (node := pending.pop()).next_functions:
            if source is not None and id(getattr(source, "variable", None)) not in weights:
                pending += [] if source in graphs else [source]
                graphs.add_edge(node, source)
    if roots and not networkx.is_connected(graphs):
        raise Untraceable("leaves a result in an argument that could have a backward of its own")


def writing_back(build: Builder) -> Builder:
    """`build` makes a call's result and its changes."""

    def build_result(values: list[Any], given: list[Any]) -> Any:
        result, changes = build(values, given)
        for target, entries, new, gone in changes:
            if entries is not None:
                put_contents(target, (*(entries if isinstance(target, dict) else ()), *entries.values()))
            set_attributes(target, new)
            for name in gone:
                vars(target).pop(name) if name in getattr(target, "__dict__", ()) else object.__delattr__(target, name)
        return result

    return build_result
