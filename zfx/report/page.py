"""The report as one HTML page. Its script draws the data that is embedded here, and treats all names as text."""

import json
import re
from html import escape
from pathlib import Path
from typing import Any

from zfx.ir import ops
from zfx.ir.graph import info
from zfx.planning.simulate import Kind
from zfx.planning.simulate.work import bytes_moved
from zfx.report.listing import Line, changes, short_op_name
from zfx.report.step import Step
from zfx.report.summary import (
    Table,
    describe,
    duration,
    exposure,
    largest_table,
    memory_table,
    opaque_remarks,
    size,
    traffic_table,
)

MARKS = " -+"


def page(step: Step, listings: dict[str, list[Line]]) -> str:
    simulation = step.simulation
    figures = {
        "peak device memory": size(simulation.peak_bytes),
        "model state": size(simulation.state_bytes),
        "sent per step": size(simulation.wire_bytes),
        f"step, simulated on {step.setting.cost.name}": duration(simulation.seconds),
    }
    tables = (memory_table(simulation), largest_table(step, rows=8), traffic_table(simulation))
    data = _timeline(step) | _graphs(listings)
    remarks = [*opaque_remarks(step.opaque, most_names=len(step.opaque)), *step.notes]
    parts = {
        "model": escape(step.model),
        "subject": escape(f"{describe(step)}. Figures are per rank."),
        "figures": "".join(f"<div><b>{value}</b>{escape(name)}</div>" for name, value in figures.items()),
        "exposure": exposure(simulation),
        "tables": "".join(map(_table, tables)),
        "remarks": "".join(f"<li>{escape(remark)}</li>" for remark in remarks),
        "style": _asset("page.css"),
        "script": "\n".join(map(_asset, ("chart.js", "graph.js"))),
        # No "<" remains that could end the script element.
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], _asset("page.html"))


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(table[0], 'th')}{''.join(row(cells, 'td') for cells in table[1:])}</table>"


def _timeline(step: Step) -> dict[str, Any]:
    simulation = step.simulation
    streams = {
        stream: [
            (
                round(start, 9),
                round(stop, 9),
                node.name,
                short_op_name(node),
                info(node).module,
                bytes_moved(node, step.setting) if node.target in ops.ASYNCHRONOUS else None,
            )
            for node, start, stop in tasks
        ]
        for stream, tasks in simulation.timeline.tasks.items()
    }
    return {
        "seconds": simulation.seconds,
        "peak": simulation.peak_bytes,
        "capacity": step.setting.cost.memory_bytes,
        "device": step.setting.cost.name,
        "phases": simulation.timeline.phases,
        "streams": streams,
        "kinds": list(Kind),
        "memory": [(round(time, 9), *map(held.get, Kind)) for time, held in simulation.memory_over_time()],
    }


def _graphs(listings: dict[str, list[Line]]) -> dict[str, Any]:
    """Most lines outlive a pass, so each is stored once. A row is three times a line's number, plus its mark."""
    numbers: dict[Line, int] = {}
    passes, before = [], None
    for name, lines in listings.items():
        marked = changes(lines if before is None else before, lines)
        passes.append((name, [3 * numbers.setdefault(line, len(numbers)) + MARKS.index(mark) for mark, line in marked]))
        before = lines
    owners: dict[tuple[str, ...], int] = {}
    rows = [line._replace(serves=owners.setdefault(line.serves, len(owners))) for line in numbers]  # type: ignore[arg-type]
    return {"passes": passes, "lines": rows, "owners": list(owners)}
