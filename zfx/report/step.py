"""All that a report is made from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch.fx import Graph

from zfx.capture.untraceable import Opaque
from zfx.ir.graph import with_sizes
from zfx.ir.setting import Setting
from zfx.passes.memory.tile_head import untiled_head
from zfx.pipeline import rewrite_steps
from zfx.planning.simulate import Simulation, simulate

UNTILED = (
    "Not tiled: the logits of {}. That needs one graph with the loss in it, a loss that treats tokens independently, "
    "and no other gradient for the logits."
)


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

    @cached_property
    def simulation(self) -> Simulation:
        graph = with_sizes(self.rewritten, self.sizes) if self.sizes else self.rewritten
        return simulate(graph, self.setting, accumulating=self.accumulating)

    def history(self) -> Iterator[tuple[str, Graph]]:
        """A copy of the trace, and of the graph after each pass. Passes are pure, so they can run again."""
        yield "trace", with_sizes(self.trace, self.sizes)
        for name, graph in rewrite_steps(self.trace, self.setting):
            yield name, with_sizes(graph, self.sizes)
