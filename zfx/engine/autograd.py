"""The autograd nodes of a compiled region: one runs its backward, and each of several outputs has one of its own.

An output's node has edges to those of the outputs that it is made from. Nothing flows along them unless someone
observes such an output. Then a probe computes what reaches it from the others, and backward goes on from the sum.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.function import BackwardCFunction

from zfx import torch_private
from zfx.errors import ZfxError

if TYPE_CHECKING:
    from zfx.engine.program_cache import Call


@functools.cache
def anchor() -> torch.Tensor:
    """A leaf that every region depends on, so that asking for its gradient runs them all. It never gets one."""
    with torch.inference_mode(False):
        return torch.empty(0, device="cpu", requires_grad=True)


def will_accumulate(nodes: Sequence[Any]) -> list[bool]:
    """Which of these parameters the running backward is to give a `.grad`."""
    try:
        with torch_private.without_torch_function():
            wanted = [n is not None and torch_private.will_run(n) and n.variable.requires_grad for n in nodes]
    except RuntimeError as error:
        raise ZfxError(
            "torch.autograd.grad can't give the gradients of compiled parameters: call backward() and read .grad, "
            "or take the gradient inside the model's forward."
        ) from error
    if torch.is_grad_enabled() and any(wanted):
        raise ZfxError(
            "The .grad of a compiled parameter can't be differentiated again, so backward(create_graph=True) is "
            "refused. Use torch.autograd.grad: for inputs anywhere, and for weights inside the model's forward."
        )
    return wanted


class Sweep:
    """What one backward pass has brought to a region so far."""

    def __init__(self) -> None:
        self.tangents: dict[int, torch.Tensor] = {}
        self.visited: set[int] = set()
        self.settled: set[int] = set()
        """The outputs whose tangent includes what reaches them from other outputs."""
        self.saved: list[Any] | None = None
        self.edited: set[int] = set()
        """The saved values that were changed in place since forward."""


class Nodes:
    """Ties one call into autograd's graph."""

    def __init__(self, call: "Call") -> None:
        self.call, self.flow = call, call.compiled.trace.flow
        self.feeds: dict[int, frozenset[int]] = {}
        self.hooks: dict[int, list[dict[int, Any]]] = defaultdict(list)
        self.outputs: list[Any] = []
        self.step: weakref.ref[Any]
        self._tracked: dict[int, tuple[weakref.ref[torch.Tensor], weakref.ref[Any]]] = {}
        self._sweeps: dict[int, Sweep] = {}

    def apply(self, tensors: list[torch.Tensor]) -> list[Any]:
        """`tensors` are the call's inputs, the weights that it borrows, and the masters that it trains."""
        tracked = iter(_Step.apply(self, *tensors, anchor()))
        outputs, self.outputs = [next(tracked) if isinstance(x, torch.Tensor) else x for x in self.outputs], []
        if not self.flow.feeds:
            return outputs
        memory = torch_private.storage_id
        # A fused kernel may have given a copy.
        views = {i: base for i, base in self.flow.views.items() if memory(outputs[i]) == memory(outputs[base])}
        self.feeds = {i: made.difference(views) for i, made in self.flow.feeds.items() if i not in views}
        for position in self.feeds if len(self.feeds) > 1 else ():
            sources = [source for source, made in self.feeds.items() if position in made]
            output = _Output.apply(self, position, sources, outputs[position], *(outputs[i] for i in sources))
            outputs[position], self._tracked[position] = output, (weakref.ref(output), weakref.ref(output.grad_fn))
        for position, base in views.items():
            view = outputs[position]
            outputs[position] = outputs[base].as_strided(view.shape, view.stride(), view.storage_offset())
        return outputs

    def _sweep(self) -> Sweep:
        task = torch_private.graph_task_id()
        if task not in self._sweeps:
            self._sweeps[task] = Sweep()
            torch_private.after_backward(functools.partial(self._sweeps.pop, task, None))  # type: ignore[arg-type]
        return self._sweeps[task]

    def arrive(self, position: int, tangent: torch.Tensor | None, sources: list[int]) -> list[torch.Tensor | None]:
        """Takes in an output's gradient. Gives what has to flow to the outputs that it is made from."""
        sweep = self._sweep()
        sweep.visited.add(position)
        if tangent is not None:
            sweep.tangents[position] = tangent
        return [self._probe(sweep, source) if self._is_due(sweep, source) else None for source in sources]

    def _will_run(self, position: int) -> bool:
        node = self._tracked[position][1]()
        return node is not None and torch_private.will_run(node)

    def _is_due(self, sweep: Sweep, position: int) -> bool:
        """Whether someone may look at the output's gradient, and nothing more is to come from other outputs."""
        output = self._tracked[position][0]()
        is_observed = any(self.hooks[position]) or (output is not None and output.retains_grad)
        # Autograd doesn't tell which tensors autograd.grad is asked for.
        if (not is_observed and torch_private.backward_reaches_all_leaves()) or not self._will_run(position):
            return False
        return not any(map(self._will_run, self.feeds[position] - sweep.visited))

    def _probe(self, sweep: Sweep, position: int) -> torch.Tensor | None:
        after = set(self.feeds[position])
        for output, made in self.feeds.items():
            after |= made if output in after else set()
        tangents = {output: tangent for output, tangent in sweep.tangents.items() if output in after}
        settled = frozenset(sweep.settled & after)
        sweep.settled.add(position)
        return self.call.probe(self._unpacked(sweep), tangents, settled, position) if tangents else None

    def _unpacked(self, sweep: Sweep) -> Sweep:
        """A checkpoint around the region lets a backward pass unpack its tensors only once."""
        if sweep.saved is None:
            step: Any = self.step()
            try:
                tensors = step.saved_tensors
            except RuntimeError as error:
                if "a second time" in str(error):
                    raise ZfxError(
                        f"The backward {self.call.where} runs a second time, but its saved tensors are freed. All "
                        "outputs of a call share one: add the losses, or pass retain_graph=True to all but the last."
                    ) from error
                if "modified by an inplace operation" not in str(error):
                    raise
                # They are saved for all outputs, and this backward may not read the one that changed.
                tensors = [tensor for tensor, _ in torch_private.saved_by(step)]
                changed = zip(step.places, tensors, step.versions, strict=True)
                sweep.edited = {place for place, tensor, was in changed if torch_private.version(tensor) != was}
            sweep.saved = list(step.untracked)
            for place, tensor in zip(step.places, tensors, strict=True):
                sweep.saved[place] = tensor
        return sweep

    def backward(self, step: Any, arrived: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        call = self.call
        wanted = will_accumulate([node for node, _ in step.next_functions[call.inputs + len(call.borrowed) : -1]])
        sweep = self._unpacked(self._sweeps.pop(torch_private.graph_task_id(), Sweep()))
        # The program frees each activation after its last use, unless the graph is retained.
        step.maybe_clear_saved_tensors()
        sweep.tangents = {i: t for i, t in zip(step.positions, arrived, strict=True) if t is not None}
        call.note_gradients(sweep.tangents)
        gradients = call.backward(sweep, wanted)
        return [*map(gradients.get, (*range(call.inputs), *call.borrowed)), *[None] * (len(wanted) + 1)]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, nodes: Nodes, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        nodes.outputs, saved = nodes.call.forward(tensors[: nodes.call.inputs])
        ctx.nodes, nodes.step = nodes, weakref.ref(ctx)
        kept = {place: value for place, value in enumerate(saved) if isinstance(value, torch.Tensor)}
        ctx.places, ctx.untracked = list(kept), [None if place in kept else value for place, value in enumerate(saved)]
        ctx.versions = [None if tensor.is_inference() else torch_private.version(tensor) for tensor in kept.values()]
        ctx.save_for_backward(*kept.values())
        ctx.set_materialize_grads(False)
        # Autograd forbids in-place changes to a view that a custom node gives, and users make them.
        tracked = {i: output.detach() for i, output in enumerate(nodes.outputs) if isinstance(output, torch.Tensor)}
        ctx.positions = list(tracked)
        differentiable = set(nodes.flow.differentiable)
        ctx.mark_non_differentiable(*(output for i, output in tracked.items() if i not in differentiable))
        return tuple(tracked.values())

    @staticmethod
    @torch_private.without_dynamo
    def backward(ctx: Any, *arrived: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.nodes.backward(ctx, arrived)


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, nodes: Nodes, position: int, sources: list[int], *tensors: torch.Tensor) -> torch.Tensor:
        ctx.nodes, ctx.position, ctx.sources = nodes, position, sources
        ctx.set_materialize_grads(False)
        return tensors[0].detach()

    @staticmethod
    @torch_private.without_dynamo
    def backward(ctx: Any, tangent: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, None, tangent, *ctx.nodes.arrive(ctx.position, tangent, ctx.sources)


def _note_hooks(node: Any, hooks: dict[int, Any]) -> None:
    node.nodes.hooks[node.position].append(hooks)


def is_output_of_region(tensor: torch.Tensor) -> bool:
    """Whether it is one of several, so that any hook on its node makes backward look for all of its gradient."""
    return isinstance(tensor.grad_fn, BackwardCFunction) and torch_private.function_of(tensor.grad_fn) is _Output


torch_private.on_hooks(_Output, _note_hooks)
