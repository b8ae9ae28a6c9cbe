"""`zfx.explain` and `zfx.metrics`."""

from collections import Counter
from dataclasses import replace

import torch
from torch.fx import Graph

from zfx.capture.ledger import Ledger
from zfx.engine.call_scope import EagerRead, Record, RegionRun
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError
from zfx.ir import ops
from zfx.ir.graph import find, info, operands
from zfx.ir.mesh import SAME_BATCH
from zfx.pipeline import rewrite
from zfx.report.report import Report
from zfx.report.step import Step
from zfx.report.stitch import Part, Read, Region, causes, stitch
from zfx.report.summary import counted, duration
from zfx.runtime.fusion import refusal
from zfx.runtime.kernels import kernels_for
from zfx.runtime.kernels.compiled import CompiledKernels

ESTIMATED = (
    "The call wasn't one graph, so the peak, traffic and time are estimates. "
    "They leave out the activations and arithmetic of the code that ran eagerly."
)
HOOKED = "Buckets with gradient hooks are gathered and reduced outside the graph, so the peak and time are estimates."
WITHOUT_GRADIENTS = "The last call ran without gradients, so there is no backward. The update is the next one to run."


def explain(model: torch.nn.Module) -> Report:
    """Returns the `Report` of the step that last ran. It doesn't communicate, so one rank may call it alone."""
    engine = Engine.of(model)
    record = engine.last_call
    if record is None:
        raise ZfxError("This model hasn't run yet, so there is no step to explain: call it first, or use zfx.plan.")
    step = _whole(engine, record.whole) if record.whole else _stitched(engine, record)
    step.accumulating = record.accumulating
    if not record.with_gradients:
        step.notes.append(WITHOUT_GRADIENTS)
    graphs = [event.compiled.latest.graph for event in record.events if isinstance(event, RegionRun)]
    step.notes += [*engine.budget.notes, *_slow_kernels(engine), *_refusals(graphs)]
    step.notes += _traces(engine.interception.ledger)
    return Report(step)


def metrics(model: torch.nn.Module) -> dict[str, float]:
    """Returns a dict of this rank's `step_seconds`, `tokens`, `tokens_per_second` and `peak_bytes` in the last step.

    It doesn't communicate. It waits for the device to finish that step, and resets the peak memory counter, so the peak
    is the highest since the step that was last asked about. Ranks that share a batch each count their share of it.
    """
    engine = Engine.of(model)
    figures, mates = engine.meter.read(), engine.layout.mesh.size(*SAME_BATCH)
    return figures | {name: figures[name] / mates for name in ("tokens", "tokens_per_second") if mates > 1}


def _whole(engine: Engine, run: RegionRun) -> Step:
    variant, name = run.compiled.latest, type(engine.model).__name__
    setting = variant.setting.but(owned=None, optimizer_state=engine.setting.optimizer_state)
    graph = variant.graph if setting == variant.setting else rewrite(variant.trace, setting)
    return Step(name, variant.trace, graph, setting, run.sizes, notes=[HOOKED] if run.compiled.borrowed else [])


def _stitched(engine: Engine, record: Record) -> Step:
    runs = [event for event in record.events if isinstance(event, RegionRun)]
    splits = any(run.compiled.latest.setting.strategy.splits for run in runs)
    setting = engine.setting.but(strategy=replace(engine.setting.strategy, splits=splits))
    trainable = engine.weights.trainable if record.with_gradients else ()
    trace = stitch(list(map(_part, record.events)), setting, trainable)
    name = type(engine.model).__name__
    return Step(name, trace, rewrite(trace, setting), setting, opaque=causes(record.opaque), notes=[ESTIMATED])


def _part(event: RegionRun | EagerRead) -> Part:
    if isinstance(event, EagerRead):
        return Read(event.module, event.name)
    variant = event.compiled.latest
    return Region(event.module, variant.trace, variant.setting.tangents, event.sizes)


def _slow_kernels(engine: Engine) -> list[str]:
    offloads = engine.setting.strategy.offloaded_optimizer
    devices = dict.fromkeys([engine.device.type, *(["cpu"] if offloads else [])])
    return [
        f"Slow path: packing and the update use torch's ops on {kind}, not zfx's kernels. `zfx doctor` says why."
        for kind in devices
        if not isinstance(
            kernels_for(engine.device if kind == engine.device.type else torch.device(kind)), CompiledKernels
        )
    ]


def _traces(ledger: Ledger) -> list[str]:
    causes = [f"{n} for {cause}" + f" ({line})" * bool(line) for (cause, line), n in ledger.causes.most_common()]
    total = counted(ledger.causes.total(), "trace")
    return (
        [f"{total}, compiled in {duration(ledger.seconds)}: {'; '.join(causes)}."] if ledger.causes.total() > 1 else []
    )


def _refusals(graphs: list[Graph]) -> list[str]:
    counts: Counter[str] = Counter()
    first_module: dict[str, str] = {}
    for node in (node for graph in dict.fromkeys(graphs) for node in find(graph, ops.fused)):
        if reason := refusal(operands(node)[0]):
            counts[reason] += 1
            first_module.setdefault(reason, info(node).module or "the root")
    return [
        f"Not fused: {counted(count, 'segment')}, first in {first_module[reason]}. {reason}"
        for reason, count in counts.items()
    ]
