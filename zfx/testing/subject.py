"""A case's model, traced without an engine, and run in plain PyTorch."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zfx.capture.interception import Interception, Untouched
from zfx.capture.trace import Trace, capture
from zfx.capture.tracer import Weights
from zfx.capture.trees import Arguments, map_tensors
from zfx.capture.untraceable import Untraceable
from zfx.errors import OptionError
from zfx.ir import ops
from zfx.ir.graph import find, operands, value_of
from zfx.testing.case import Case
from zfx.testing.memory import identical, widened

Named = dict[str, Tensor]


@dataclass
class Observed:
    """What one step's forward and backward passes gave. The keys are `(micro-batch, rank)`."""

    losses: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    buffers: dict[tuple[int, int], Named] = field(default_factory=dict)
    gradients: Named = field(default_factory=dict)
    largest_terms: dict[str, float] = field(default_factory=dict)


class Subject:
    def __init__(self, case: Case) -> None:
        self.case, self.setting = case, case.setting()
        self.model = copy.deepcopy(case.model)
        self.parameters = dict(self.model.named_parameters())
        self.initial = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        self.buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        self.buffer_names = {id(buffer): name for name, buffer in self.model.named_buffers()}
        firsts = {case.batch_of(rank): rank for rank in range(case.ranks)}.values()
        self.traces = [self._trace(rank) for rank in list(firsts)[: 2 if case.batches == "retraced" else 1]]
        self.setting = self.setting.but(tangents=self._outputs_in_loss())
        self._known: dict[tuple[int, int], tuple[Named, Observed]] = {}

    def arguments(self, seed: int, rank: int) -> Arguments:
        convert = self.setting.options.working_dtype
        return Arguments(*map_tensors(self.case.batch(seed, rank), lambda tensor: tensor.to(convert(tensor.dtype))))

    def _trace(self, rank: int) -> Trace:
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        trainable = frozenset(name for name, parameter in self.parameters.items() if parameter.requires_grad)
        weights = Weights(self.setting.layout, torch.device("cpu"), names, trainable)
        arguments = self.arguments(0, rank)
        varying = [(position, 0) for position in range(len(arguments.tensors)) if self.case.batches == "symbolic"]
        interception = Interception(self.model, Untouched())
        try:
            with torch.enable_grad():
                return capture(interception.entries[0], arguments, weights, varying)
        except Untraceable as refusal:
            raise OptionError(f"zfx.testing needs a model that is one graph, and this one {refusal}.") from refusal
        finally:
            interception.remove()

    def _outputs_in_loss(self) -> frozenset[int]:
        trace = self.traces[0]
        (end,) = find(trace.graph, ops.results)
        types = [
            value_of(node) if isinstance(node, torch.fx.Node) and node.meta["zfx"].result else None
            for node in operands(end)[0]
        ]
        outputs = [value and torch.zeros(value.shape, dtype=value.dtype) for value in types]
        return frozenset(self.loss_and_tangents(trace, outputs, self.arguments(0, 0))[1])

    def loss_and_tangents(
        self, trace: Trace, outputs: list[Any], arguments: Arguments
    ) -> tuple[Tensor, dict[int, Tensor]]:
        leaves = {position: outputs[position].detach().requires_grad_() for position in trace.differentiable}
        with torch.enable_grad():
            result = trace.build_result([leaves.get(i, output) for i, output in enumerate(outputs)], arguments.tensors)
            loss = self.case.loss(result)
            if not isinstance(loss, Tensor) or loss.dim() or not loss.requires_grad:
                raise OptionError(
                    "The case's loss must be a scalar that needs a gradient: pass loss=lambda result: ..."
                )
            (loss / self.case.micro_batches).backward()
        return loss.detach(), {position: leaf.grad for position, leaf in leaves.items() if leaf.grad is not None}

    def plain_step(self, weights: Named, step: int, ranks: int) -> Observed:
        """Forward and backward in the working dtype, and the mean over ranks in fp32. Most passes ask the same."""
        known, observed = self._known.get((step, ranks), ({}, Observed()))
        if known and all(identical(known[name].flatten(), weight.flatten()) for name, weight in weights.items()):
            return observed
        observed = Observed()
        for name, parameter in self.parameters.items():
            parameter.data = weights[name].clone()
        for micro_batch in range(self.case.micro_batches):
            for rank in range(ranks):
                self._plain_call(observed, self.case.seed(step, micro_batch, rank), (micro_batch, rank), ranks)
        self._known[step, ranks] = (weights, observed)
        return observed

    def _plain_call(self, observed: Observed, seed: int, key: tuple[int, int], ranks: int) -> None:
        arguments = self.arguments(seed, key[1])
        torch.default_generator.manual_seed(seed)
        with torch.enable_grad():
            loss = self.case.loss(self.model(*arguments.args, **arguments.kwargs))
            (loss / self.case.micro_batches).backward()
        observed.losses[key] = loss.detach()
        observed.buffers[key] = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        for name, buffer in self.model.named_buffers():
            buffer.copy_(self.buffers[name])
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                term, parameter.grad = widened(parameter.grad), None
                observed.gradients[name] = observed.gradients.get(name, 0) + term / ranks
                largest = float(term.abs().max()) if term.numel() else 0.0
                observed.largest_terms[name] = max(observed.largest_terms.get(name, 0.0), largest)
