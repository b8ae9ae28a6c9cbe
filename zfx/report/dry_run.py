"""Calls a model without data. What can be traced is; the rest runs on the meta device, on made-up values."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.fx.node import map_aggregate

from zfx import torch_private
from zfx.capture.interception import Entry, Interception, Untouched
from zfx.capture.snapshot import Snapshot
from zfx.capture.trace import Trace, capture
from zfx.capture.tracer import Weights
from zfx.capture.trees import Arguments, map_tensors
from zfx.capture.untraceable import Opaque, Untraceable, first_line, line_of
from zfx.errors import OptionError
from zfx.ir import ops
from zfx.ir.dtypes import reconcile
from zfx.ir.graph import find, info, operands
from zfx.ir.layout import Layout
from zfx.ir.values import Value
from zfx.options import Options
from zfx.report.stitch import Part, Read, Region, Saved

aten = torch.ops.aten
META = torch.device("meta")


class DryRun:
    """The interception's handler while a model is planned."""

    def __init__(self, model: torch.nn.Module, layout: Layout) -> None:
        self.model = model
        self.parts: list[Part] = []
        self.verdicts: dict[str, Opaque] = {}
        self.stopped: str | None = None
        """Why the call didn't reach its end."""
        parameters = dict(model.named_parameters())
        device = next((p.device for p in parameters.values() if not p.is_meta), torch.device("cpu"))
        trainable = frozenset(name for name, parameter in parameters.items() if parameter.requires_grad)
        self.weights = Weights(layout, device, {id(p): name for name, p in parameters.items()}, trainable, is_dry=True)
        self._eager: list[str] = []
        self._lent: dict[str, torch.Tensor] = {}
        self._counted: dict[int, torch.Tensor] = {}
        self._data: dict[int, torch.Tensor] = {}
        self._guesses = _Guesses()

    def run(self, args: tuple, kwargs: dict[str, Any], options: Options) -> None:
        stand_ins: dict[int, torch.Tensor] = {}

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            like = torch.empty_like(tensor, device=META, dtype=options.working_dtype(tensor.dtype))
            like = stand_ins.setdefault(id(tensor), like.requires_grad_(tensor.requires_grad))
            if not like.is_floating_point():  # Masks and positions decide the path. Without data, nothing is masked.
                device = self.weights.device
                self._data[id(like)] = torch.ones_like(like, device=device) if tensor.is_meta else tensor.to(device)
            return like

        with torch.inference_mode(False), torch.enable_grad(), self._intercepting() as root:
            args, kwargs = map_tensors((args, kwargs), stand_in, copy_all=True)
            try:
                root(*args, **kwargs)
            except Exception as error:
                self._give_up(error)

    @contextlib.contextmanager
    def _intercepting(self) -> Iterator[Entry]:
        with contextlib.ExitStack() as undo:
            interception = Interception.of(self.model)
            if interception is None:
                if any(Interception.of(module) for module in self.model.modules()):
                    raise OptionError("A part of this model is compiled: plan that part, or an uncompiled model.")
                interception = Interception(self.model, Untouched())
                undo.callback(interception.remove)
            root = next((entry for entry in interception.entries if entry.module is self.model), None)
            if root is None or root.name:
                raise OptionError("This module is a part of a compiled model: plan the whole model.")
            undo.callback(Snapshot(self.model).roll_back)
            undo.callback(random.setstate, random.getstate())
            undo.callback(numpy.random.set_state, numpy.random.get_state())
            with interception.handled_by(self):
                yield root

    def _give_up(self, error: Exception) -> None:
        """Unless the lack of data is to blame, the model would fail in the same way when trained."""
        where = f" ({line_of(error)})" if line_of(error) else ""
        lacks_data = self._guesses.made or isinstance(error, NotImplementedError) or "meta " in str(error).lower()
        if not lacks_data:
            raise OptionError(f"The model fails on these inputs with {first_line(error)}{where}") from error
        self.stopped = first_line(error) + where
        reached = {part.name for part in self.parts if isinstance(part, Read)}
        for trace in (part.trace for part in self.parts if isinstance(part, Region)):
            reached.update(operands(node)[0] for node in find(trace, ops.parameter))
        names = (name for name in self.weights.layout.places if name not in reached)
        self.parts += [Read(name.rpartition(".")[0], name) for name in names]

    def lend(self, parameter: torch.Tensor) -> torch.Tensor:
        name = self.weights.names.get(id(parameter))
        if name is None or not self._eager:
            return parameter
        if name not in self._lent:
            bucket, slot = self.weights.layout.places[name]
            weight = self._lent[name] = torch.empty(slot.shape, dtype=bucket.dtype, device=META)
            torch_private.mark_as_parameter(weight.requires_grad_(name in self.weights.trainable))
            self._counted[torch_private.storage_id(weight)] = weight
            self.parts.append(Read(self._eager[-1], name))
        return self._lent[name]

    def call(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        arguments = Arguments(args, kwargs)
        if arguments.obstacle and self._eager:
            arguments = Arguments(args, kwargs, objects=True)
        try:
            if arguments.obstacle:
                raise Untraceable(arguments.obstacle)
            with torch_private.without_dispatch_modes(), entry.interception.handled_by(Untouched()):
                data = [self._data.get(id(tensor), tensor) for tensor in arguments.tensors]
                trace = capture(entry, arguments, self.weights, data=data)
        except Untraceable as failure:
            module = entry.name if failure.module is None else failure.module
            self.verdicts[entry.name] = Opaque(module, failure.reason, failure.source)
        else:
            tangents = frozenset(trace.differentiable) if self._eager else trace.likely_tangents
            self.parts.append(Region(entry.name, trace.graph, tangents))
            return trace.build_result(_outputs(trace), arguments.given) if self._eager else None
        with contextlib.ExitStack() as stack:
            if not self._eager:
                stack.enter_context(self._guesses)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor))
            self._eager.append(entry.name)
            stack.callback(self._eager.pop)
            result = entry.__wrapped__(*args, **kwargs)
            # Made-up values may have led past a weight that real ones reach, such as that of experts.
            for parameter in entry.module.parameters(recurse=False) if self._guesses.made else ():
                self.lend(parameter)
            return result

    def _save(self, tensor: torch.Tensor) -> torch.Tensor:
        if torch_private.storage_id(tensor) not in self._counted:
            self._counted[torch_private.storage_id(tensor)] = tensor.detach()
            numel = tensor.untyped_storage().nbytes() // tensor.itemsize
            shape = tuple(tensor.shape) if numel == tensor.numel() else (numel,)
            self.parts.append(Saved(self._eager[-1], Value(shape, tensor.dtype)))
        return tensor.detach()


def _outputs(trace: Trace) -> list[Any]:
    outputs = []
    for position, output in enumerate(operands(find(trace.graph, ops.results)[0])[0]):
        value = info(output).result
        assert isinstance(value, Value)
        leaf = torch.empty(value.shape, dtype=value.dtype, device=META, requires_grad=position in trace.differentiable)
        outputs.append(leaf.clone())  # Eager code may change it in place.
    return outputs


class _Guesses(torch_private.TorchDispatchMode):
    """Keeps all tensors on the meta device, so that no buffer changes, and answers what only data could."""

    made = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is aten.lift_fresh.default:
            return args[0]
        if torch.Tag.data_dependent_output in func.tags:
            if func.overloadpacket.__name__ in ("equal", "allclose") or args[0].is_meta:
                self.made = True
                return args[0].new_ones((), device="cpu").item() if len(args) == 1 else False
            return func(*args, **kwargs)
        if func is aten._to_copy.default and args[0].is_meta and kwargs.get("device", META) != META:
            self.made = True  # as in `tolist()`
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if "device" in kwargs:
            kwargs["device"] = META
        call: Any = map_aggregate((args, kwargs), lambda x: x.to(META) if isinstance(x, torch.Tensor) else x)
        if torch.Tag.dynamic_output_shape in func.tags and (result := self._largest_result(func, call[0])) is not None:
            self.made = True
            return result
        return func(*reconcile(func, call[0], torch.Tensor.to), **call[1])

    @staticmethod
    def _largest_result(func: Any, args: tuple) -> torch.Tensor | None:
        """A selection is taken to select everything."""
        if func is aten.nonzero.default:
            return args[0].new_empty((args[0].numel(), args[0].dim()), dtype=torch.int64)
        if func is aten.masked_select.default:
            return args[0].new_empty(torch.broadcast_shapes(args[0].shape, args[1].shape).numel())
        if func is aten.index.Tensor and any(index is not None and index.dtype is torch.bool for index in args[1]):
            indices: list[torch.Tensor | None] = []
            for index in args[1]:
                is_mask = index is not None and index.dtype is torch.bool
                indices += [index.new_empty(index.numel(), dtype=torch.int64)] * index.dim() if is_mask else [index]
            return func(args[0], indices)
        return None
