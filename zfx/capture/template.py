"""One block's forward and backward, recorded once, and copied into a trace for each block that is like it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from zfx import torch_private
from zfx.capture.bytecode import untraced
from zfx.capture.gradients import behind_copy
from zfx.capture.reach import Linked
from zfx.capture.recorder import Recorder
from zfx.capture.untraceable import Untraceable
from zfx.ir import ops
from zfx.ir.effects import Aliases
from zfx.ir.graph import add_node, find, info, mapped_operands, operands, phase_of
from zfx.ir.values import Info, Phase, Result

aten = torch.ops.aten
BORDERS = (ops.results, ops.tangent, ops.gradient, ops.input_gradient)
# What these mean depends on the code around the block.
NOT_COPIED = (ops.replay, aten._linalg_check_errors.default)
Source = int | str
"""An input by its position, or a weight by its name."""


class Template:
    """Raises Untraceable unless the block shares no memory with its caller, and takes at most one gradient."""

    def __init__(self, recorder: Recorder, outputs: list[Any], weights: Mapping[str, torch.Tensor]) -> None:
        graph, aliases = recorder.graph, Aliases(recorder.graph)
        self.recorder, self.outputs, self.weights = recorder, outputs, weights
        self.results: Sequence[Any] = operands(find(graph, ops.results)[0])[0]
        self.tangents = find(graph, ops.tangent)
        fakes = recorder.fakes_by_node()
        self.gradients: dict[Source, tuple[Node, torch.Tensor]] = {}
        """Each with a tensor of its type."""
        for node in find(graph, ops.gradient, ops.input_gradient):
            value, source = behind_copy(operands(node)[0]), operands(node)[1]
            self.gradients[source] = value, fakes[value]
        calls = [node for node in graph.nodes if node.op == "call_function" and node.target not in BORDERS]
        self.kinds: dict[Phase, dict[tuple[Result, str], int]] = {phase: {} for phase in Phase}
        """Numbers each pair of a type and a module, so that a copy's nodes can share their `Info`."""
        self.nodes: dict[Phase, dict[Node, int]] = {phase: {} for phase in Phase}
        for node in calls:
            about, kinds = info(node), self.kinds[phase_of(node)]
            self.nodes[about.phase][node] = kinds.setdefault((about.result, about.module), len(kinds))

        made = [aliases.root(node) for node, x in zip(self.results, outputs, strict=True) if torch.is_tensor(x)]
        summed = [aliases.root(node) for node, _ in self.gradients.values()]
        is_apart = len({*made, *summed, *self.tangents}) == len(made) + len(summed) + len(self.tangents)
        is_own = all(node.op != "placeholder" for node in (*made, *aliases.changed))
        is_own &= all(phase_of(node) is Phase.BACKWARD for node in summed)
        if not (is_apart and is_own) or len(self.tangents) != bool(self.gradients) or find(graph, *NOT_COPIED):
            raise Untraceable("can't be copied")
        read = {aliases.root(source) for node in self.nodes[Phase.BACKWARD] for source in node.all_input_nodes}
        borders = (*graph.find_nodes(op="placeholder"), *(node for node in self.results if isinstance(node, Node)))
        self.saved = [node for node in borders if aliases.root(node) in read and info(node).result]
        """Those of the caller's tensors that backward reads, so that autograd notices a change to them."""


@dataclass(eq=False)
class Copy:
    """A template's nodes in a trace, for one call of one block."""

    template: Template
    recorder: Recorder
    given: dict[str, torch.Tensor]
    """By the name of the template's placeholder."""
    weights: dict[str, torch.Tensor]
    rename: Callable[[str], str]
    """Gives the block's own module for one of the template's."""
    guard_backward: Callable[[], None]
    awaiting: dict[int, "Copy"]
    """The trace's copies, by the storage of the token that they have autograd save."""

    def run(self) -> list[Any]:
        template = self.template
        self._nodes: dict[Node, Any] = {}
        self._tensors: dict[Node, torch.Tensor] = {}
        for node in template.recorder.graph.find_nodes(op="placeholder"):
            if node.name in self.given:
                self._tensors[node] = self.given[node.name]
                self._nodes[node] = self.recorder.node_of(self.given[node.name])
        self._add(Phase.FORWARD, self._nodes)
        outputs = list(template.outputs)
        for position, (node, like) in enumerate(zip(template.results, outputs, strict=True)):
            if torch.is_tensor(like):
                outputs[position] = self._tensors[node] = self.recorder.stand_for(self._nodes[node], like)
        if template.tangents:
            position = operands(template.tangents[0])[0]
            sources = (self.weights[s] if isinstance(s, str) else self.given[f"input_{s}"] for s in template.gradients)
            with torch.enable_grad():
                outputs[position] = _Block.apply(self, [outputs[position]], *sources)
        return outputs

    def _add(self, phase: Phase, nodes: dict[Node, Any]) -> None:
        recorder, devices = self.recorder, self.template.recorder.random.devices
        graph, end, copy_of = recorder.graph, recorder.end, nodes.__getitem__
        infos = [Info(recorder.phase, result, self.rename(module)) for result, module in self.template.kinds[phase]]
        for node, kind in self.template.nodes[phase].items():
            target: Any = node.target
            if target is ops.parameter:
                nodes[node] = recorder.node_of(self.weights[operands(node)[0]])
            elif target is ops.size:
                nodes[node] = recorder.size_node(operands(node)[0], node.kwargs)
            else:
                args, kwargs = mapped_operands(node, copy_of)
                nodes[node] = add_node(graph, target, args, kwargs, infos[kind], end)
                if node in devices:
                    with torch_private.without_dispatch_modes():
                        recorder.random.note(nodes[node], devices[node])

    def to_save(self) -> list[torch.Tensor]:
        """A checkpoint gives backward the token of its recomputation, and so leads it to that copy's nodes."""
        token = self.recorder.empty((0,), torch.float32, self.recorder.device)
        self.awaiting[torch_private.storage_id(token)] = self
        return [token, *map(self._tensors.__getitem__, self.template.saved)]

    def backward(self, token: torch.Tensor, tangent: torch.Tensor) -> list[torch.Tensor]:
        recorder, forward = self.recorder, self.awaiting.get(torch_private.storage_id(token))
        is_ordinary = recorder.phase is Phase.BACKWARD and not torch.is_grad_enabled()
        if not is_ordinary or forward is None or forward.template is not self.template:
            recorder.failure = Unshareable("differentiates a block in a way that its template doesn't serve")
            raise recorder.failure
        self.guard_backward()
        nodes = forward._nodes | {self.template.tangents[0]: recorder.node_of(tangent.contiguous())}
        forward._add(Phase.BACKWARD, nodes)
        given = {key: recorder.stand_for(nodes[node], like) for key, (node, like) in self.template.gradients.items()}
        recorder.spare.update(id(gradient) for source, gradient in given.items() if isinstance(source, str))
        return list(given.values())


class Unshareable(Untraceable):
    """The call may yet be traced block by block."""


class _Block(Linked):
    @staticmethod
    def forward(ctx: Any, copy: Copy, output: list[torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        ctx.copy = copy
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*copy.to_save())
        return output[0]

    @staticmethod
    def backward(ctx: Any, tangent: torch.Tensor | None) -> Any:
        if tangent is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *untraced(ctx.copy.backward, ctx.saved_tensors[0], tangent)
