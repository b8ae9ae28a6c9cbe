"""All that the verifier reads of a graph, so that it knows a graph that a pass has left as it was."""

import operator

from torch.fx import Graph

from zfx import torch_private
from zfx.ir import ops
from zfx.ir.graph import find
from zfx.ir.pass_spec import Property
from zfx.ir.setting import Setting


class Snapshot:
    """A node's operands and its `Info` are immutable, so any edit puts another object in their place."""

    def __init__(self, graph: Graph, setting: Setting, given: Property) -> None:
        self.setting, self.given = setting, given
        self.nodes = nodes = list(graph.nodes)
        self.infos = [node.meta.get("zfx") for node in nodes]
        self.targets = [node.target for node in nodes]
        operands = (list(map(read, nodes)) for read in (torch_private.node_args, torch_private.node_kwargs))
        self._columns = (nodes, self.infos, self.targets, *operands)
        self._has_bodies = bool(find(graph, ops.loop, ops.deferred))  # A pass may edit those in place.

    def repeats(self, earlier: "Snapshot") -> bool:
        is_same_task = self.setting is earlier.setting and self.given == earlier.given
        if not is_same_task or self._has_bodies or len(self.nodes) != len(earlier.nodes):
            return False
        return all(all(map(operator.is_, *pair)) for pair in zip(self._columns, earlier._columns, strict=True))
