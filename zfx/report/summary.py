"""The report's text, which fits one screen."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence

from rich.filesize import decimal

from zfx.capture.untraceable import Opaque
from zfx.ir.layout import Layout
from zfx.ir.mesh import EXPERT, REPLICATE, SAME_BATCH, SHARD
from zfx.ir.values import StreamName, Tier
from zfx.planning.simulate import Kind, Simulation
from zfx.report.largest import largest_at_peak
from zfx.report.step import Step

WIDTH = 100
LINES_OF_REMARKS = 12
ROWS = (Kind.WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER, Kind.BUFFERS, Kind.ACTIVATIONS)
Table = list[list[str]]
"""The first row is the heading."""


def size(nbytes: float) -> str:
    return decimal(round(nbytes)).replace("bytes", "B").replace("byte", "B")


def duration(seconds: float) -> str:
    if not seconds:
        return "0"
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{1 if seconds >= 0.01 else 2}f} ms"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe(step: Step) -> str:
    layout = step.setting.layout
    parameters = sum(slot.numel for bucket in layout.buckets for slot in bucket.slots)
    dtypes = dict.fromkeys(str(bucket.dtype).removeprefix("torch.") for bucket in layout.buckets)
    return (
        f"stage {step.setting.strategy.stage} on {counted(layout.world_size, 'rank')}{_axes(layout)}, "
        f"{counted(parameters, 'parameter')}" + (f" in {' and '.join(dtypes)}" if dtypes else "")
    )


def _axes(layout: Layout) -> str:
    """As the options give them, unless all ranks just shard."""
    mesh = layout.mesh
    sizes = {REPLICATE: layout.replicas, SHARD: mesh.size(SHARD) // mesh.size(*SAME_BATCH)}
    sizes |= {axis: mesh.size(axis) for axis in SAME_BATCH} | {"expert_parallel": mesh.size(EXPERT)}
    named = ", ".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1)
    return f" ({named})" if layout.inner or layout.replicas > 1 else ""


def memory_table(simulation: Simulation) -> Table:
    memory = simulation.memory
    tiers = [tier for tier in Tier if tier is Tier.DEVICE or simulation.peak_bytes_in(tier)]
    rows = [[memory.state.get((kind, tier), 0) for tier in tiers] for kind in ROWS]
    peak = memory.at_peak(Tier.DEVICE)
    table = [["memory", *(f"state on {tier}" for tier in tiers), "device at peak"]]
    for kind, row in zip(ROWS, rows, strict=True):
        table.append([kind, *(size(nbytes) if nbytes else "-" for nbytes in (*row, peak[kind]))])
    table.append(["total", *(size(sum(column)) for column in zip(*rows, strict=True)), size(simulation.peak_bytes)])
    if offloaded := memory.offloaded_activations:
        table.append(["and activations", *(size(offloaded) if tier is Tier.CPU else "" for tier in tiers), ""])
    if staging := memory.buffers[Tier.CPU]:
        table.append(["and staging", *(size(staging) if tier is Tier.CPU else "" for tier in tiers), ""])
    return table


def traffic_table(simulation: Simulation) -> Table:
    transfers = {f"{source} to {target}": traffic for (source, target), traffic in simulation.transfers.items()}
    rows = [
        [name, f"{count:,}", size(nbytes)] for name, (count, nbytes) in (simulation.collectives | transfers).items()
    ]
    return [["traffic", "count", "bytes"], *rows]


def largest_table(step: Step, rows: int) -> Table:
    tensors = largest_at_peak(step)[:rows]
    cells = ([group.module or "the root", f"{group.number:,} x {group.what}", size(group.nbytes)] for group in tensors)
    return [["largest at the peak", "tensors", "bytes"], *cells]


def exposure(simulation: Simulation) -> str:
    stalls = simulation.timeline.stalls
    exchanges = stalls.get(StreamName.EXCHANGE, 0.0)
    communication = stalls.get(StreamName.GATHER, 0.0) + stalls.get(StreamName.REDUCE, 0.0) + exchanges
    text = f"exposed communication {duration(communication)} ({communication / simulation.seconds:.0%})"
    if exchanges:
        text += f", {duration(exchanges)} of it for activations"
    if simulation.transfers:
        offload = simulation.exposed_seconds - communication
        text += f", offload {duration(offload)} ({offload / simulation.seconds:.0%})"
    return text


def opaque_remarks(regions: Sequence[Opaque], most_names: int = 3) -> list[str]:
    """Layers that are opaque for the same line of code share a remark."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for region in regions:
        groups[region.reason, region.source].append(region.module or "the root")
    remarks = []
    for (reason, source), modules in groups.items():
        names = ", ".join(modules[:most_names]) + f" and {len(modules) - most_names} more" * (len(modules) > most_names)
        remarks.append(
            f"Opaque: {names}{', each of which' * (len(modules) > 1)} {reason}" + f" ({source})" * bool(source)
        )
    return remarks


def summary(step: Step) -> str:
    simulation, gap = step.simulation, "\n" if step.setting.layout.inner else " "
    return "\n".join(
        [
            f"{step.model}: {describe(step)}.{gap}Figures are per rank and step.",
            "",
            *aligned(memory_table(simulation)),
            "",
            *aligned(largest_table(step, rows=2)),
            "",
            *aligned(traffic_table(simulation)),
            "",
            f"Simulated on {step.setting.cost.name}: {duration(simulation.seconds)}, with {exposure(simulation)}.",
            *_fitted([*opaque_remarks(step.opaque), *step.notes]),
        ]
    )


def aligned(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        f"{name:<{max(widths[0], 16)}}"
        + "".join(f"{cell:>{width + 3}}" for cell, width in zip(cells, widths[1:], strict=True)).rstrip()
        for name, *cells in table
    ]


def _fitted(remarks: list[str]) -> list[str]:
    lines: list[str] = []
    for shown, remark in enumerate(remarks):
        wrapped = textwrap.wrap(remark, WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        if lines and len(lines) + len(wrapped) > LINES_OF_REMARKS:
            return [*lines, f"And {len(remarks) - shown} more: save the report as .html to see all."]
        lines += wrapped
    return lines
