"""All that a report is made from."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch.fx import Graph

from zfx.capture.untraceable import Opaque
from zfx.ir.graph import info, is_inner_exchange, with_sizes
from zfx.ir.mesh import EXPERT
from zfx.ir.setting import Setting
from zfx.passes.memory.tile_head import untiled_head
from zfx.pipeline import rewrite_steps
from zfx.planning.simulate import Simulation, simulate

UNTILED = (
    "Not tiled: the logits of {}. That needs one graph with the loss in it, a loss that treats tokens independently, "
    "and no other gradient for the logits."
)
UNSPLIT = "Nothing is split along the {} axis in these figures: its ranks each do all the work, on whole weights."
EVEN_EXPERTS = "Figures assume that the router sends each rank's experts the same number of tokens."


@dataclass(eq=False)
class Step:
    model: str
    trace: Graph
    rewritten: Graph
    setting: Setting
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The value of each dimension that varies."""
    accumulating: bool = False
    opaque: list[Opaque] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if (head := untiled_head(self.trace, self.rewritten, self.setting)) is not None:
            self.notes.insert(0, UNTILED.format(head or "the root"))
        self.notes += map(UNSPLIT.format, self.idle_axes)
        if self.setting.layout.mesh.size(EXPERT) > 1 and EXPERT not in self.idle_axes:
            self.notes.append(EVEN_EXPERTS)

    @cached_property
    def idle_axes(self) -> list[str]:
        """The inner axes of the mesh along which nothing is split."""
        used = {info(node).axes[0] for node in self.rewritten.nodes if is_inner_exchange(node)}
        return [axis for axis, _ in self.setting.layout.inner if axis not in used]

    @cached_property
    def simulation(self) -> Simulation:
        graph = with_sizes(self.rewritten, self.sizes) if self.sizes else self.rewritten
        return simulate(graph, self.setting, accumulating=self.accumulating)

    def with_accumulating(self, accumulating: bool) -> "Step":
        """The graph is the same either way."""
        step = copy.copy(self)
        step.accumulating = accumulating
        vars(step).pop("simulation", None)
        return step

    def history(self) -> Iterator[tuple[str, Graph]]:
        """A copy of the trace, and of the graph after each pass. Passes are pure, so they can run again."""
        yield "trace", with_sizes(self.trace, self.sizes)
        for name, graph in rewrite_steps(self.trace, self.setting):
            yield name, with_sizes(graph, self.sizes)
