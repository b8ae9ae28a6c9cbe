"""The simulated step in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from typing import Any

from zfx.ir import ops
from zfx.ir.graph import info
from zfx.planning.simulate.work import bytes_moved
from zfx.report.listing import short_op_name
from zfx.report.step import Step
from zfx.report.summary import describe

NANOSECONDS = 1e9


def perfetto_trace(step: Step) -> str:
    simulation = step.simulation
    timeline = simulation.timeline
    title = f"{step.model}, {describe(step)}, simulated on {step.setting.cost.name}"
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": title}}]
    for track, name in enumerate(["phase", *timeline.tasks], 1):
        events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}})
    events += [_slice(phase, 1, *span, {}) for phase, span in timeline.phases.items()]
    for track, tasks in enumerate(timeline.tasks.values(), 2):
        for node, start, stop in tasks:
            details: dict[str, Any] = {"node": node.name, "module": info(node).module}
            if node.target in ops.ASYNCHRONOUS:
                details["bytes"] = bytes_moved(node, step.setting)
            events.append(_slice(short_op_name(node), track, start, stop, details))
    for time, held in simulation.memory_over_time():
        events.append(
            {"ph": "C", "name": "device bytes", "pid": 1, "ts": round(time * NANOSECONDS) / 1e3, "args": held}
        )
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events})


def _slice(name: str, track: int, start: float, stop: float, details: dict[str, Any]) -> dict[str, Any]:
    # Perfetto counts whole nanoseconds, and drops a slice that overlaps its neighbour by one.
    first, last = round(start * NANOSECONDS), round(stop * NANOSECONDS)
    length = max(last - first - 1, 0)
    return {"ph": "X", "name": name, "pid": 1, "tid": track, "ts": first / 1e3, "dur": length / 1e3, "args": details}
