"""Lowering, second half: writes a phase as one straight-line Python function."""

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.fx import Graph, Node

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.ir import ops
from zfx.ir.effects import Aliases, is_view
from zfx.ir.graph import (
    SIZE_NAMESPACE,
    bucket_of,
    find,
    info,
    is_tensor_flight,
    op_name,
    operands,
    read_by_backward,
    symbols_of,
    value_of,
)
from zfx.ir.mesh import EXPERT
from zfx.ir.op_table import SPECS, Kind
from zfx.ir.roofline import flops_of
from zfx.ir.sizes import sizes_of
from zfx.ir.values import Phase, Value
from zfx.lowering.schedule import WRITE_INTO, Action, Instruction, Schedule, fused_pack

aten = torch.ops.aten
OUT_VARIANTS: dict[Any, Any] = WRITE_INTO | {
    aten.bmm.default: aten.bmm.out,
    aten._softmax.default: aten._softmax.out,
    aten._softmax_backward_data.default: aten._softmax_backward_data.out,
    aten._log_softmax.default: aten._log_softmax.out,
    aten._log_softmax_backward_data.default: aten._log_softmax_backward_data.out,
    aten.nll_loss_backward.default: aten.nll_loss_backward.grad_input,
}
READ_GRAD_MODE = (aten.mkldnn_rnn_layer.default,)  # It keeps what its backward needs only in grad mode.


class HostOps(Protocol):
    """What the runtime offers in the place of torch's CPU ops."""

    large_bytes: int
    """From this size on, a result is written into memory from `empty`."""

    def faster(self, op: Any, dtype: torch.dtype, backward_flops: int = 0) -> Any: ...

    def empty(self, shape: list[int], dtype: torch.dtype) -> torch.Tensor: ...


@dataclass
class Code:
    """A phase's source, and what its free names are to be bound to."""

    source: str = ""
    constants: dict[str, Any] = field(default_factory=lambda: dict(SIZE_NAMESPACE))
    views: dict[str, Node] = field(default_factory=dict)
    """Weights, views of weights and places for gradients. They never move, so they are made once."""
    operations: dict[str, Instruction] = field(default_factory=dict)


def saved_values(graph: Graph) -> list[Node]:
    """What forward hands to backward: all that `results` lists, and whatever else a pass made backward read."""
    (results,) = find(graph, ops.results)
    return list(dict.fromkeys([*operands(results)[1], *read_by_backward(graph)]))


Watcher = Callable[..., None]
"""Is given each computed node and its value, followed by the operands if the node is fused."""


def generate(
    graph: Graph, schedule: Schedule, aliases: Aliases, host: HostOps | None, watcher: Watcher | None = None
) -> Code:
    return _Writer(graph, schedule, aliases, host, watcher).write()


def _in_grad_mode(op: Any, *args: Any) -> Any:
    with torch.enable_grad():
        return op(*(arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args))


class _Writer:
    def __init__(
        self, graph: Graph, schedule: Schedule, aliases: Aliases, host: HostOps | None, watcher: Watcher | None
    ) -> None:
        self.graph, self.schedule, self.aliases, self.host = graph, schedule, aliases, host
        self.code, self.watcher = Code(), watcher
        self.lines: list[str] = []
        self.locals: dict[Node, int] = {}
        """The last line that uses each local variable."""
        self.constant_names: dict[int, str] = {}

    def write(self) -> Code:
        phase = self.schedule.phase
        received = {
            Phase.FORWARD: list(self.graph.find_nodes(op="placeholder")),
            Phase.BACKWARD: saved_values(self.graph),
            Phase.UPDATE: [],
        }[phase]
        self.locals = dict.fromkeys(received, 0)
        self.lines.append(f"[{', '.join(map(self.text, received))}] = values; values.clear(); gradients = {{}}")
        for position, instruction in enumerate(self.schedule.instructions):
            self._write_instruction(position, instruction)
        self.lines.append("return results" if phase is Phase.FORWARD else "return gradients")

        dying = defaultdict(list)
        for node, line in self.locals.items():
            dying[line].append(f"v_{node.name}")
        body = (line + (f"; del {', '.join(dying[i])}" if i in dying else "") for i, line in enumerate(self.lines))
        self.code.source = f"def {phase}(values, lent, tangents):\n" + "".join(f"    {line}\n" for line in body)
        return self.code

    def _write_instruction(self, position: int, instruction: Instruction) -> None:
        stream, node = instruction.stream, instruction.node
        if instruction.action is Action.FINISH and self.schedule.runs_on:
            self.lines.append(f"yield [{', '.join(f'event_{earlier}' for earlier in instruction.waits)}]")
            return
        self.lines += [f"{stream}.wait(event_{earlier})" for earlier in instruction.waits]
        self.lines += [f"await_weights({bucket}, {self.constant(stream)})" for bucket in instruction.awaited_weights]
        if node is not None and node.target in SPECS and SPECS[node.target].kind is not Kind.VALUE:
            self._write_operation(instruction, node)
        elif node is not None:
            self._write_node(node)
            if self.watcher and (node in self.locals or node.target in (ops.pack, ops.pack_rows)):
                seen = self.arguments((node, *(node.args if node.target is ops.fused else ())), {})
                self.lines.append(f"{self.constant(self.watcher)}({self.constant(node)}, {seen})")
        if instruction.records:
            self.lines.append(f"event_{position} = {stream}.record()")

    def _write_operation(self, instruction: Instruction, node: Node) -> None:
        """The runtime binds an operation to its buffers. It is passed the ordinary tensors among its operands."""
        if node.target is ops.wait:
            if is_tensor_flight(operands(node)[0]):
                self._assign(node, f"{self.text(node.args[0])}.result")
            return
        name = f"{'run' if instruction.action is Action.RUN else 'begin'}_{node.name}"
        self.code.operations[name] = instruction
        is_begun = node in self.locals
        tensors = [node] if is_begun else [source for source in node.all_input_nodes if source in self.locals]
        if node.target is ops.grad_norm:  # The update pauses before it changes anything.
            self.lines.append(f"yield {self.arguments(tuple(tensors), {})}")
        call = f"{name}({self.arguments(tuple(tensors), {})})"
        if info(node).result is not None and bucket_of(node) is None and not is_begun:
            self._assign(node, call)
        else:
            self.lines.append(call)

    def _assign(self, node: Node, expression: str) -> None:
        self.locals[node] = len(self.lines)
        self.lines.append(f"v_{node.name} = {expression}")

    def _write_node(self, node: Node) -> None:
        args = operands(node)
        if node.target is ops.unpack or self._is_fixed_view(node):
            self.code.views[f"v_{node.name}"] = node
        elif node.target is ops.pack:
            self.code.views[f"v_{node.name}"] = node
            if args[0] is None:
                self.lines.append(f"v_{node.name}.zero_()")
            elif fused_pack(args[0]) is not node:
                self.lines.append(f"v_{node.name}.copy_({self.text(args[0])})")
        elif node.target is ops.pack_rows:
            self.code.views[f"v_{node.name}"] = node
            self.lines.append(f"add_rows(v_{node.name}, {self.text(args[0])}, {self.text(args[3])})")
        elif node.target is ops.results:
            self.lines.append(f"results = {self.text(args[0])}, {self.text(saved_values(self.graph))}")
        elif node.target in (ops.gradient, ops.input_gradient, ops.output_gradient):
            self.lines.append(f"gradients[{args[1]!r}] = {self.text(args[0])}")
        elif (pack := fused_pack(node)) is not None:
            op = self._kernel(node, WRITE_INTO[node.target])
            self.lines.append(f"{op}({self.arguments(args, node.kwargs)}, out=v_{pack.name})")
        else:
            self._assign(node, self._expression(node))

    def _is_fixed_view(self, node: Node) -> bool:
        sources = node.all_input_nodes
        never_copies = is_view(node) and node.target is not aten.reshape.default
        return never_copies and len(sources) == 1 and f"v_{sources[0].name}" in self.code.views

    def _expression(self, node: Node) -> str:
        args = operands(node)
        if node.target is operator.getitem:
            return f"{self.text(args[0])}[{args[1]}]"
        if node.target is ops.parameter:
            return f"lent[{args[0]!r}]"
        if node.target is ops.tangent:
            return f"tangents.pop({args[0]})"
        if node.target is ops.size:
            return f"(lambda {', '.join(node.kwargs)}: {args[0]})({self.arguments(tuple(node.kwargs.values()), {})})"
        if node.target in (ops.zeros, ops.random_state, ops.replay, ops.fused, ops.loop, ops.deferred):
            return f"{op_name(node)}({self.arguments(args, node.kwargs)})"
        if node.target in ops.ALL:
            raise ZfxError(f"The node {node.name} in {info(node).module or 'the root'} can't be lowered.")
        if node.target in READ_GRAD_MODE:
            return f"{self.constant(_in_grad_mode)}({self.constant(node.target)}, {self.arguments(args, node.kwargs)})"
        if self._is_large(node):
            return self._into_huge_pages(node)
        return f"{self._kernel(node, node.target)}({self.arguments(args, node.kwargs)})"

    def _kernel(self, node: Node, op: Any) -> str:
        """The name of what runs `op`, which is the node's own or its variant with `out`."""
        first = info(node.args[0]).result if node.args and isinstance(node.args[0], Node) else None
        if self.host is None or not isinstance(first, Value):
            return self.constant(op)
        flops = flops_of(node) if self.schedule.phase is Phase.BACKWARD else 0
        return self.constant(self.host.faster(node.target, first.dtype, flops) or op)

    def _is_large(self, node: Node) -> bool:
        """malloc maps such a tensor afresh each time, and its page faults take longer than the op."""
        is_cast = node.target is aten._to_copy.default and node.kwargs.keys() == {"dtype"}
        if self.host is None or not (is_cast or node.target in OUT_VARIANTS):
            return False
        value = value_of(node)
        keeps_its_strides = len(value.shape) <= 3 and self.aliases.is_stable(node)
        return keeps_its_strides and EXPERT not in value.placements.sharded and value.nbytes >= self.host.large_bytes

    def _into_huge_pages(self, node: Node) -> str:
        value = value_of(node)
        names = sorted({name for size in sizes_of(value) for name in size.symbols})
        symbols = tuple(map(symbols_of(self.graph).get, names))
        if not all(symbol in self.locals for symbol in symbols):
            return f"{self._kernel(node, node.target)}({self.arguments(node.args, node.kwargs)})"
        shape = f"[{', '.join(map(str, value.symbolic_shape or value.shape))}]"
        if symbols:
            shape = f"(lambda {', '.join(names)}: {shape})({self.arguments(symbols, {})})"
        out = f"{self.constant(self.host and self.host.empty)}({shape}, {self.constant(value.dtype)})"
        if node.target is aten._to_copy.default:
            return f"{out}.copy_({self.text(node.args[0])})"
        op = OUT_VARIANTS[node.target]
        out_name = torch_private.op_schema(op).arguments[-1].name
        return f"{self._kernel(node, op)}({self.arguments(node.args, node.kwargs)}, {out_name}={out})"

    def arguments(self, args: tuple, kwargs: dict[str, Any]) -> str:
        keywords = [f"{name}={self.text(value)}" for name, value in kwargs.items()]
        return ", ".join([*map(self.text, args), *keywords])

    def text(self, value: Any) -> str:
        if isinstance(value, Node):
            if value in self.locals:
                self.locals[value] = len(self.lines)
            return f"v_{value.name}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.text, value))}]"
        return repr(value) if value is None or type(value) in (bool, int, str) else self.constant(value)

    def constant(self, value: Any) -> str:
        if id(value) not in self.constant_names:
            hint = str(value).replace(".", "_") if torch_private.op_schema(value) else "constant"
            self.constant_names[id(value)] = name = f"{hint}_{len(self.constant_names)}"
            self.code.constants[name] = torch_private.fast_callable(value)
        return self.constant_names[id(value)]
