"""Graphs, and the differences between them, as text."""

import bisect
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import info, op_name
from zfx.ir.layout import Layout
from zfx.ir.segment import Segment
from zfx.ir.values import Phase, Result, Value

LONGEST_LIST = 8
CONTEXT = 2  # unchanged lines around a change


class Line(NamedTuple):
    name: str
    code: str
    type: str
    phase: Phase
    module: str
    serves: tuple[str, ...]
    """For a node that works on a bucket, the modules whose parameters are in it."""
    is_zfx_op: bool


def lines_of(graph: Graph, layout: Layout) -> list[Line]:
    owners = [tuple(dict.fromkeys(s.name.rpartition(".")[0] for s in bucket.slots)) for bucket in layout.buckets]
    lines = []
    for node in graph.nodes:
        if node.op != "output":
            about = info(node)
            value = info(node.all_input_nodes[0]).result if node.target is ops.discard else about.result
            serves = owners[value.bucket] if isinstance(value, Value) and value.bucket is not None else ()
            code, kind = _code(node, about.result), _type(about.result)
            lines.append(Line(node.name, code, kind, about.phase, about.module, serves, node.target in ops.ALL))
    return lines


def short_op_name(node: Node) -> str:
    return op_name(node).removesuffix(".default")


def _code(node: Node, result: Result) -> str:
    if node.op == "placeholder":
        return f"{node.name} = input"
    if node.target is operator.getitem:
        return f"{node.name} = {node.args[0]}[{node.args[1]}]"
    arguments = [*map(_argument, node.args), *(f"{name}={_argument(value)}" for name, value in node.kwargs.items())]
    arguments += ["as int8"] * info(node).quantized
    call = f"{short_op_name(node)}({', '.join(arguments)})"
    return f"{node.name} = {call}" if node.users or result is not None else call


def _argument(value: Any) -> str:
    if isinstance(value, list | tuple):
        rest = [f"and {len(value) - LONGEST_LIST} more"] if len(value) > LONGEST_LIST else []
        return f"[{', '.join([*map(_argument, value[:LONGEST_LIST]), *rest])}]"
    if isinstance(value, Segment):
        inner = (node for node in value.graph.nodes if node.op == "call_function")
        return "{" + " ".join(op_name(node).partition(".")[0] for node in inner) + "}"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value).removeprefix("torch.")
    return repr(value) if isinstance(value, str) else str(value)


def _type(result: Result) -> str:
    if isinstance(result, tuple):
        return f"({', '.join(_type(item) or 'None' for item in result)})"
    return "" if result is None else str(result)


def narrowed(lines: list[Line], module: str) -> list[Line]:
    """The lines of a module and its children, with the work on every bucket that holds a parameter of theirs."""
    prefix = f"{module}."
    return [
        line
        for line in lines
        if not module or any(f"{name}.".startswith(prefix) for name in (line.module, *line.serves))
    ]


def changes(before: Sequence[Line], after: Sequence[Line]) -> Iterator[tuple[str, Line]]:
    """Every line, marked " ", "-" or "+". No two lines of a graph are alike, so this takes n log n, unlike difflib."""
    old_position = {line: position for position, line in enumerate(before)}
    kept = _longest_increasing([old_position[line] for line in after if line in old_position])
    next_old = 0
    added: list[Line] = []
    for line in after:
        position = old_position.get(line, -1)
        if position not in kept:
            added.append(line)
            continue
        yield from (("-", old) for old in before[next_old:position])
        yield from (("+", new) for new in added)
        yield " ", line
        next_old, added = position + 1, []
    yield from (("-", old) for old in before[next_old:])
    yield from (("+", new) for new in added)


def _longest_increasing(numbers: list[int]) -> set[int]:
    tails: list[int] = []
    previous: dict[int, int | None] = {}
    for number in numbers:
        length = bisect.bisect_left(tails, number)
        previous[number] = tails[length - 1] if length else None
        tails[length : length + 1] = [number]
    chain, last = set(), tails[-1] if tails else None
    while last is not None:
        chain.add(last)
        last = previous[last]
    return chain


def listing_text(lines: Sequence[Line]) -> str:
    return _text([(" ", line) for line in lines])


def diff_text(before: Sequence[Line], after: Sequence[Line]) -> str:
    marked = list(changes(before, after))
    changed = [position for position, (mark, _) in enumerate(marked) if mark != " "]
    shown = {position + offset for position in changed for offset in range(-CONTEXT, CONTEXT + 1)}
    rows = [
        row if position in shown else None for position, row in enumerate(marked) if {position, position - 1} & shown
    ]
    return _text(rows)


def _text(rows: Sequence[tuple[str, Line] | None]) -> str:
    """None stands for lines that are left out."""
    text, phase = [], None
    for row in rows:
        if row is None:
            text.append("  ...")
            continue
        mark, line = row
        if line.phase is not phase:
            phase = line.phase
            text.append(f"{phase}:")
        typed = f"{line.code}: {line.type}" if line.type else line.code
        text.append(f"{mark} {typed:<96}  # {line.module}" if line.module else f"{mark} {typed}")
    return "\n".join(text)
