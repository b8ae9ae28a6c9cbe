"""How the inputs of segments lie in memory. A kernel depends on that, and the graph has no strides."""

import contextlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import SIZE_NAMESPACE, TYPICAL, find, info, operands
from zfx.ir.segment import Segment
from zfx.ir.values import Phase, Result
from zfx.torch_private import has_storage, new_fake_mode, quiet_fake_tensors


def layout_of(inputs: Iterable[Any]) -> tuple:
    return tuple(
        [(x.shape, x.stride(), x.dtype, x.device, has_storage(x)) if isinstance(x, Tensor) else x for x in inputs]
    )


def likely_calls(
    graph: Graph, phase: Phase, device: torch.device, sizes: Mapping[str, int]
) -> list[tuple[Segment, Sequence[Any]]]:
    """The phase's distinct calls of segments, with fake inputs. Whatever no ATen op made is taken to be contiguous."""
    names = SIZE_NAMESPACE | TYPICAL | dict(sizes)
    fakes: dict[Node, Any] = {}
    results: dict[str, Any] = {}  # Blocks repeat, and fake ops are slow.

    def contiguous(result: Result) -> Any:
        if result is None or isinstance(result, tuple):
            return result and tuple(map(contiguous, result))
        shape = [eval(size, names) for size in result.symbolic_shape or ()] or result.shape
        return torch.empty(shape, dtype=result.dtype, device=device)

    def fake(node: Node) -> Any:
        if node not in fakes:
            fakes[node] = names.get(node.name) if info(node).result is None else contiguous(info(node).result)
        return fakes[node]

    def describe(node: Node) -> str:
        return repr((node.target, torch.fx.map_arg((node.args, node.kwargs), lambda source: layout_of([fake(source)]))))

    def run(node: Node) -> Any:
        op: Any = node.target
        args, kwargs = torch.fx.map_arg((operands(node), node.kwargs), fake)
        if op is ops.size:
            return eval(args[0], names | kwargs)
        if op is operator.getitem:
            return op(*args)
        if (call := describe(node)) not in results:
            results[call] = args[0].eager(*args[1:]) if op is ops.fused else op(*args, **kwargs)
        return results[call]

    wanted, calls = set(find(graph, ops.fused, phase=phase)), {}
    with quiet_fake_tensors(), new_fake_mode(symbolic=False):
        for node in graph.nodes:
            is_aten = getattr(node.target, "namespace", None) == "aten"
            if wanted and (is_aten or node.target in (ops.fused, ops.size, operator.getitem)):
                with contextlib.suppress(Exception):  # A wrong guess costs only time.
                    fakes[node] = run(node)
                    if node in wanted:
                        calls[describe(node)] = operands(node)[0], [*map(fake, operands(node)[1:])]
            wanted.discard(node)
    return list(calls.values())
