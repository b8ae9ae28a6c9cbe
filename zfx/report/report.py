"""The report that users hold."""

import os
from functools import cached_property
from pathlib import Path

import torch
from torch.fx import GraphModule

from zfx.capture.untraceable import Opaque
from zfx.errors import OptionError, ZfxError
from zfx.report.listing import Line, diff_text, lines_of, listing_text, narrowed
from zfx.report.page import page
from zfx.report.perfetto import perfetto_trace
from zfx.report.step import Step
from zfx.report.summary import summary


def check_format(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in (".html", ".json", ".txt"):
        raise OptionError(f"Can't tell what to write to {path}: end its name in .html, .json (Perfetto) or .txt.")
    return suffix


class Report:
    """One step's memory, traffic and graphs, for one rank. `zfx.explain` and `zfx.plan` make it."""

    def __init__(self, step: Step) -> None:
        self._step = step

    @property
    def state_bytes(self) -> int:
        """The bytes of weights, gradients, master weights and moments, on the device or offloaded."""
        return self._step.simulation.state_bytes

    @property
    def peak_bytes(self) -> int:
        """The most tensor memory on the device at any point of the step."""
        return self._step.simulation.peak_bytes

    @property
    def wire_bytes(self) -> int:
        """The bytes that a rank sends in one forward, backward and update, with padding but without offload."""
        return self._step.simulation.wire_bytes

    @property
    def opaque(self) -> list[Opaque]:
        """The regions that run eagerly, each with its `module`, `reason` and `source` line."""
        return list(self._step.opaque)

    @cached_property
    def graphs(self) -> dict[str, GraphModule]:
        """A `GraphModule` for `"trace"` and for the graph after each pass, by name. They are not callable."""
        return {name: GraphModule(torch.nn.Module(), graph) for name, graph in self._step.history()}

    def listing(self, after: str | None = None, *, module: str = "") -> str:
        """The graph as text after a pass, by default the last.

        `module` narrows it to that module, its children, and the work on each bucket that holds their parameters.
        """
        return listing_text(narrowed(self._lines_after(after), self._selector(module)))

    def diff(self, of: str, *, module: str = "") -> str:
        """What the pass named `of` changed, as text."""
        after, names = self._lines_after(of), list(self._lines)
        before = self._lines[names[names.index(of) - 1]] if of != names[0] else []
        selector = self._selector(module)
        return diff_text(narrowed(before, selector), narrowed(after, selector)) or f"{of} changes nothing here."

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a self-contained page (.html), a Perfetto trace (.json) or the summary (.txt)."""
        writers = {
            ".html": lambda: page(self._step, self._lines),
            ".json": lambda: perfetto_trace(self._step),
            ".txt": lambda: f"{self}\n",
        }
        text = writers[check_format(path)]()
        try:
            Path(path).write_text(text, encoding="utf-8")
        except OSError as error:
            raise ZfxError(f"Can't write the report to {path}: {error.strerror}.") from error

    def __repr__(self) -> str:
        return summary(self._step)

    @cached_property
    def _lines(self) -> dict[str, list[Line]]:
        return {name: lines_of(graph, self._step.setting.layout) for name, graph in self._step.history()}

    def _lines_after(self, name: str | None) -> list[Line]:
        if name is not None and name not in self._lines:
            raise OptionError(f"This step has no pass {name!r}: use one of {', '.join(self._lines)}.")
        return self._lines[name or next(reversed(self._lines))]

    def _selector(self, module: str) -> str:
        if module and not any(narrowed(lines, module) for lines in self._lines.values()):
            example = self._step.setting.layout.buckets[0].slots[0].name if self._step.setting.layout.buckets else ""
            hint = f", such as {example.rpartition('.')[0]!r}" if "." in example else ""
            raise OptionError(f"No node belongs to a module {module!r}: use a name from named_modules(){hint}.")
        return module
