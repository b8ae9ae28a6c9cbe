"""Lowering, second half: writes a phase as straight-line Python code."""

import itertools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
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
    sources_of,
    symbols_of,
    value_of,
)
from zfx.ir.mesh import EXPERT
from zfx.ir.op_table import SPECS, Kind
from zfx.ir.roofline import LEFT_FACTOR, flops_of
from zfx.ir.sizes import sizes_of
from zfx.ir.values import Phase, Value
from zfx.lowering.outlining import MARK, Procedure, Stretch, marked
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
FEWEST_BLOCKS, FEWEST_LINES = 4, 16  # to be worth a function for each block


class HostOps(Protocol):
    """What the runtime offers in the place of torch's CPU ops."""

    large_bytes: int
    """From this size on, a result is written into memory from `empty`."""

    def faster(self, op: Any, dtype: torch.dtype, backward_flops: int = 0) -> Any: ...

    def empty(self, shape: list[int], dtype: torch.dtype) -> torch.Tensor: ...


@dataclass
class Code:
    """A compiled phase, and what its free names are to be bound to."""

    procedure: Procedure
    constants: dict[str, Any]
    views: dict[str, Node]
    """Weights, views of weights and places for gradients. They never move, so they are made once."""
    operations: dict[str, Instruction]

    @property
    def source(self) -> str:
        return self.procedure.source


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


def _event(position: int) -> str:
    return marked(f"event_{position}")


def _in_grad_mode(op: Any, *args: Any) -> Any:
    with torch.enable_grad():
        return op(*(arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args))


def _blocks_of(modules: Iterable[str]) -> dict[str, str]:
    """For each module in a long list of modules, the item of the outermost such list."""
    places = {name: [(name[: at.start()], at[0]) for at in re.finditer(r"\b\d+\b", name)] for name in modules}
    lengths = Counter(parent for parent, _ in set(itertools.chain.from_iterable(places.values())))
    return {
        name: parent + index
        for name, within in places.items()
        for parent, index in reversed(within)
        if lengths[parent] >= FEWEST_BLOCKS
    }


class _Writer:
    def __init__(
        self, graph: Graph, schedule: Schedule, aliases: Aliases, host: HostOps | None, watcher: Watcher | None
    ) -> None:
        self.graph, self.schedule, self.aliases, self.host = graph, schedule, aliases, host
        self.watcher, self.is_backward = watcher, schedule.phase is Phase.BACKWARD
        self.constants: dict[str, Any] = dict(SIZE_NAMESPACE)
        self.views: dict[Node, str] = {}
        self.operations: dict[str, Instruction] = {}
        self.lines: list[str] = []
        self.modules: dict[int, str] = {0: ""}
        """The module of each node that computes, by its first line."""
        self.locals: dict[Node, int] = {}
        """The last line that uses each local variable."""
        self.constant_names: dict[int, str] = {}

    def write(self) -> Code:
        phase = self.schedule.phase
        received = list(self.graph.find_nodes(op="placeholder")) if phase is Phase.FORWARD else []
        received += saved_values(self.graph) if phase is Phase.BACKWARD else []
        self.locals = dict.fromkeys(received, 0)
        self.lines.append(f"[{', '.join(map(self.text, received))}] = values; values.clear()")
        for position, instruction in enumerate(self.schedule.instructions):
            self._write_instruction(position, instruction)
        self.modules[len(self.lines)] = ""
        self.lines.append("return results" if phase is Phase.FORWARD else "return gradients")

        dying = defaultdict(list)
        for node, line in self.locals.items():
            dying[line].append(f"{MARK}v_{node.name}{MARK}")
        for line, names in dying.items():
            self.lines[line] += f"; del {', '.join(names)}"
        variables = {f"v_{node.name}" for node in self.locals}
        variables.update(f"event_{place}" for place, step in enumerate(self.schedule.instructions) if step.records)
        procedure = Procedure(str(phase), self._stretches(), variables)
        return Code(procedure, self.constants, {name: node for node, name in self.views.items()}, self.operations)

    def _stretches(self) -> list[Stretch]:
        """The update pauses, which only the main function can."""
        blocks = _blocks_of(set(self.modules.values())) if self.schedule.phase is not Phase.UPDATE else {}
        runs = itertools.groupby(self.modules, lambda line: blocks.get(self.modules[line]))
        starts = {next(lines): block for block, lines in runs}
        return [
            Stretch(self.lines[start:stop], starts[start] is not None and stop - start >= FEWEST_LINES)
            for start, stop in itertools.pairwise([*starts, len(self.lines)])
        ]

    def _write_instruction(self, position: int, instruction: Instruction) -> None:
        stream, node = instruction.stream, instruction.node
        if node is None and instruction.action is Action.FINISH and self.schedule.runs_on:
            self.lines.append(f"yield [{', '.join(map(_event, instruction.waits))}]")
            return
        start = len(self.lines)
        for earlier in instruction.waits:
            self.lines.append(f"{stream}.wait({_event(earlier)})")
        for bucket in instruction.awaited_weights:
            self.lines.append(f"await_weights({self.constant(bucket)}, {self.constant(stream)})")
        if node is not None and node.target in SPECS and SPECS[node.target].kind is not Kind.VALUE:
            self._write_operation(instruction, node)
        elif node is not None:
            self._write_node(node)
            if self.watcher and (node in self.locals or node.target in (ops.pack, ops.pack_rows)):
                seen = self.arguments((node, *(node.args if node.target is ops.fused else ())), {})
                self.lines.append(f"{self.constant(self.watcher)}({self.constant(node)}, {seen})")
            if len(self.lines) > start:
                self.modules[start] = "" if node.target is ops.results else info(node).module
        if instruction.records:
            self.lines.append(f"{_event(position)} = {stream}.record()")

    def _write_operation(self, instruction: Instruction, node: Node) -> None:
        """The runtime binds an operation to its buffers. It is passed the ordinary tensors among its operands."""
        if node.target is ops.wait:
            if is_tensor_flight(operands(node)[0]):
                self._assign(node, f"{self.text(node.args[0])}.result")
            return
        name = f"{'run' if instruction.action is Action.RUN else 'begin'}_{node.name}"
        self.operations[name] = instruction
        is_begun = node in self.locals
        tensors = [node] if is_begun else [source for source in node.all_input_nodes if source in self.locals]
        if node.target is ops.grad_norm:  # The update pauses before it changes anything.
            self.lines.append(f"yield {self.arguments(tuple(tensors), {})}")
        call = f"{marked(name)}({self.arguments(tuple(tensors), {})})"
        if info(node).result is not None and bucket_of(node) is None and not is_begun:
            self._assign(node, call)
        else:
            self.lines.append(call)

    def _assign(self, node: Node, expression: str) -> None:
        self.locals[node] = len(self.lines)
        self.lines.append(f"{MARK}v_{node.name}{MARK} = {expression}")

    def _write_node(self, node: Node) -> None:
        args = operands(node)
        if node.target is ops.unpack or self._is_fixed_view(node):
            self.views[node] = f"v_{node.name}"
        elif node.target is ops.pack:
            self.views[node] = f"v_{node.name}"
            if args[0] is None:
                self.lines.append(f"{self.text(node)}.zero_()")
            elif fused_pack(args[0]) is not node:
                self.lines.append(f"{self.text(node)}.copy_({self.text(args[0])})")
        elif node.target is ops.pack_rows:
            self.views[node] = f"v_{node.name}"
            self.lines.append(f"add_rows({self.text(node)}, {self.text(args[0])}, {self.text(args[3])})")
        elif node.target is ops.results:
            self.lines.append(f"results = {self.text(args[0])}, {self.text(saved_values(self.graph))}")
        elif node.target in (ops.gradient, ops.input_gradient, ops.output_gradient):
            self.lines.append(f"gradients[{self.constant(args[1])}] = {self.text(args[0])}")
        elif (pack := fused_pack(node)) is not None:
            op = self._kernel(node, WRITE_INTO[node.target])
            self.lines.append(f"{op}({self.arguments(args, node.kwargs)}, out={self.text(pack)})")
        else:
            self._assign(node, self._expression(node))

    def _is_fixed_view(self, node: Node) -> bool:
        sources = sources_of(node)
        has_fixed_source = len(sources) == 1 and not self.views.keys().isdisjoint(sources)
        return has_fixed_source and is_view(node) and node.target is not aten.reshape.default

    def _expression(self, node: Node) -> str:
        args = operands(node)
        if node.target is operator.getitem:
            return f"{self.text(args[0])}[{args[1]}]"
        if node.target is ops.parameter:
            return f"lent[{self.constant(args[0])}]"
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
        args = operands(node)
        first = info(args[0]).result if args and isinstance(args[0], Node) else None
        if self.host is None or not isinstance(first, Value):
            return self.constant(op)
        flops = flops_of(node) if self.is_backward and node.target in LEFT_FACTOR else 0
        return self.constant(self.host.faster(node.target, first.dtype, flops) or op)

    def _is_large(self, node: Node) -> bool:
        """malloc maps such a tensor afresh each time, and its page faults take longer than the op."""
        is_cast = node.target is aten._to_copy.default and node.kwargs.keys() == {"dtype"}
        if self.host is None or not (is_cast or node.target in OUT_VARIANTS):
            return False
        value = value_of(node)
        if value.nbytes < self.host.large_bytes or EXPERT in value.placements.sharded:
            return False
        return len(value.shape) <= 3 and self.aliases.is_stable(node)  # It keeps its strides.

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
        keywords = [f"{name}={self.text(value)}" for name, value in kwargs.items()] if kwargs else ()
        return ", ".join([*map(self.text, args), *keywords])

    def text(self, value: Any) -> str:
        if isinstance(value, Node):
            if value in self.locals:
                self.locals[value] = len(self.lines)
            return f"{MARK}v_{value.name}{MARK}"
        if value is None or type(value) in (int, bool, str):
            return repr(value)
        return f"[{', '.join(map(self.text, value))}]" if isinstance(value, (list, tuple)) else self.constant(value)

    def constant(self, value: Any) -> str:
        if id(value) not in self.constant_names:
            hint = str(value).replace(".", "_") if torch_private.op_schema(value) else "constant"
            name = f"{hint}_{len(self.constant_names)}"
            self.constant_names[id(value)] = marked(name) if hint == "constant" else name
            self.constants[name] = torch_private.fast_callable(value)
        return self.constant_names[id(value)]
