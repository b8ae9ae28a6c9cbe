"""What traced code may do with a tensor without going through the dispatcher, where the recorder would see it."""

import collections
import types
from collections.abc import Iterator
from typing import Any

import torch

from zfx import torch_private
from zfx.capture.fakes import Fake
from zfx.capture.guards import ABSENT
from zfx.capture.identity import KEYED, KnowsByIdentity, address, addresses, kept_among, parameter_for
from zfx.capture.reads import Reads
from zfx.capture.untraceable import Untraceable

HISTORY = ("grad_fn", "is_leaf", "retains_grad", "output_nr", "_base", "_version")
"""These are right only for a tensor that the trace computed."""
TRUE_OF_ANY_FAKE = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "nbytes", "itemsize", "name")
GIVE_VIEWS = ("T", "H", "mT", "mH", "real", "imag", "data")
COPY_FROM_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "new")
BYPASS_THE_RECORDER = (
    *("requires_grad_", "set_state", "tensor_split", "ctc_loss"),
    *("_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"),
)
"""These change a real tensor, or may read its values, before any dispatch mode is asked."""
CLASS_NAMES = " ".join(f"{cls.__module__} {cls.__name__}" for cls in (torch.Tensor, torch.nn.Parameter, Fake))
JUDGED_LATER = ("__name__", "__module__", "startswith")
"""Code may get these from a fake's class or name. What it does with them is inspected."""


def description(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = tensor.stride() if tensor.layout is torch.strided and not tensor.is_nested else None
    return strides and tuple(tensor.shape), strides, tensor.dtype, tensor.device, tensor.requires_grad


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if is_tensor(value):
        yield value
    elif issubclass(type(value), list | tuple | collections.deque | collections.UserList):
        for item in value:
            yield from _tensors_in(item)


def _names_no_tensor_class(value: Any) -> bool:
    if type(value) in (tuple, list, set, frozenset, dict):
        return all(map(_names_no_tensor_class, value))
    if type(value) is str:
        return value not in CLASS_NAMES
    return isinstance(value, type) and not issubclass(value, torch.Tensor)


def _is_fake_class(value: Any) -> bool:
    """Or its name, or its module's."""
    return value is Fake or value is Fake.__name__ or value is Fake.__module__


def has_tensors(values: list[Any]) -> bool:
    return next(_tensors_in(values), None) is not None


def refuse_tensors_in_lists(values: Any) -> None:
    """torch copies those without the dispatcher."""
    if has_tensors([value for value in values if not is_tensor(value)]):
        raise Untraceable("reads the values of tensors in a list")


class TensorUses:
    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.weights: dict[int, torch.Tensor] = {}
        """The parameter that each stand-in stands for, by its `id`."""
        self.inputs: dict[int, torch.Tensor] = {}
        """The same for the call's tensors."""

    def is_computed(self, tensor: torch.Tensor) -> bool:
        return type(tensor) is Fake and id(tensor) not in self.weights and id(tensor) not in self.inputs

    def attribute(self, tensor: torch.Tensor, name: str) -> None:
        found = self.reads.class_attribute(torch.Tensor, name)
        if type(found) is types.GetSetDescriptorType and name != "__dict__":
            is_right = name in (*TRUE_OF_ANY_FAKE, *GIVE_VIEWS) or (name[:3] == "is_" and name not in HISTORY)
            is_right |= (name in HISTORY and self.is_computed(tensor)) or name == "__class__"
            is_right |= name in ("is_leaf", "grad_fn") and id(tensor) in self.weights
            if not is_right:
                raise Untraceable(f"reads a tensor's .{name}")
        elif name == "__dict__" or (id(tensor) in self.inputs and name in vars(self.inputs[id(tensor)])):
            raise Untraceable("reads a Python attribute of a tensor that it is passed")
        elif id(tensor) in self.weights:
            self._lend_attribute(tensor, name)
        elif id(tensor) in self.reads.old:
            self.reads.item(vars(parameter_for(tensor)), name, self.reads.label(tensor))

    def _lend_attribute(self, stand_in: torch.Tensor, name: str) -> None:
        parameter = self.weights[id(stand_in)]
        value = self.reads.item(vars(parameter), name, self.reads.label(parameter)).value
        if value is not ABSENT:
            vars(stand_in)[name] = value

    def set_attribute(self, tensor: torch.Tensor, name: str) -> None:
        if name != "requires_grad" or type(tensor) is not Fake:
            raise Untraceable(f"assigns to a tensor's .{name}")

    def index(self, index: Any) -> None:
        refuse_tensors_in_lists(index if type(index) is tuple else [index])

    def native_call(self, name: str, args: list[Any]) -> None:
        if args and issubclass(type(args[0]), KEYED):
            for other in args[1:]:
                self.look_for(other, args[0])
                self.compare(args[0], other)
        elif name in COPY_FROM_LISTS:
            refuse_tensors_in_lists(args)
        elif name in ("__getitem__", "__setitem__") and args[1:] and is_tensor(args[0]):
            self.index(args[1])
        elif name == "retain_grad" and any(id(a) in self.inputs for a in args):
            raise Untraceable("retains the gradient of an argument")
        elif name in BYPASS_THE_RECORDER and any(is_tensor(a) and id(a) in self.reads.old for a in args):
            raise Untraceable(f"calls {name}() with a tensor from outside the call")

    def identity(self, first: Any, second: Any) -> None:
        """A fake is never the tensor that it stands for."""
        for fake, other in ((first, second), (second, first)):
            if is_tensor(other) and id(other) in self.reads.old:
                self.look_for(fake, other)

    def compare(self, first: Any, second: Any) -> None:
        """For operators, which go by identity where they get ids or sets."""
        if all(type(value) is int or issubclass(type(value), KEYED) for value in (first, second)):
            for ours, theirs in ((first, second), (second, first)):
                for key in addresses(ours):
                    self.look_for(key, theirs)

    def look_for(self, key: Any, place: Any) -> None:
        """`key` may be a fake or its `id`, and `place` hold the real one or its `id`."""
        if address(key) in self.inputs and (id(place) in self.reads.old or type(place) is int) and key is not place:
            raise Untraceable("asks whether a tensor is one that it kept")
        if (parameter := self.weights.get(address(key))) is None:
            return
        self.reads.use(place, deep=False)
        if kept := kept_among(set(addresses(place)), [parameter]):
            raise KnowsByIdentity(kept)

    def inspected(self, operands: list[Any]) -> None:
        """For what is compared or looked up. No tensor's class is `tuple`, whether it is fake or real."""
        others = [operand for operand in operands if not _is_fake_class(operand)]
        if len(others) < len(operands) and not (others and all(map(_names_no_tensor_class, others))):
            raise Untraceable("depends on the exact type of a tensor")

    def op(self, op: Any) -> None:
        if torch_private.runs_before_dispatch_modes(op):
            raise Untraceable(f"calls {op}, whose kernel may take a tensor's memory", is_kernel=True)
