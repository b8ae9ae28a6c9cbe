"""The compute inside a `fused` node."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from zfx.ir.graph import copy_graph, info, tensors_in


class Segment:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        types = [value for node in graph.nodes for value in tensors_in(info(node).result)]
        takes_numbers = any(info(node).result is None for node in graph.find_nodes(op="placeholder"))
        self.is_symbolic = takes_numbers or any(value.symbolic_shape for value in types)
        code = [f"{node.target}{node.args}{node.kwargs}" for node in graph.nodes]
        shapes = [(value.symbolic_shape or value.shape, value.dtype) for value in types]
        self.key = hashlib.blake2b(repr((code, shapes)).encode(), digest_size=6).hexdigest()
        """Equal for segments that do the same, as those of identical blocks do."""

    def module(self) -> GraphModule:
        """A new one, which its user may change."""
        return GraphModule(torch.nn.Module(), copy_graph(self.graph))

    @cached_property
    def eager(self) -> Callable[..., tuple[Any, ...]]:
        return self.module().forward

    def __repr__(self) -> str:
        return f"segment_{self.key}"
