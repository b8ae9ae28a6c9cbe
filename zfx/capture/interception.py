"""The two places where zfx steps into a model: reading a parameter, and calling a module's forward."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import torch

from zfx import torch_private
from zfx.capture.fakes import Fake
from zfx.capture.identity import Kept
from zfx.capture.ledger import Ledger
from zfx.capture.untraceable import Untraceable
from zfx.errors import ZfxError
from zfx.quantized.detection import quantized_weights
from zfx.quantized.linear import linear_layer, register


class Handler(Protocol):
    """Decides, for the moment, what parameters stand for and how modules run."""

    def lend(self, parameter: torch.Tensor) -> torch.Tensor: ...

    def call(self, entry: "Entry", args: tuple, kwargs: dict[str, Any]) -> Any: ...


def _refuse_copy(*_: object) -> NoReturn:
    raise ZfxError(
        "A compiled model can't be pickled, or copied by a __deepcopy__ of its class, as each rank holds a part of it. "
        "Pickle copy.deepcopy(model), copy it before zfx.compile, or use zfx.full_state_dict or zfx.save."
    )


class Parameters(dict[str, Any]):
    """Takes the place of a module's parameter dict."""

    __reduce_ex__ = _refuse_copy

    def __init__(self, entries: dict[str, Any], interception: "Interception") -> None:
        super().__init__(entries)
        self.interception = interception
        self._unpacked: dict[str, list[weakref.ref[torch.UntypedStorage]]] = {}
        """The memory of all live objects that stand for a quantized weight. Assigning one reads the weight anew."""

    def __getitem__(self, name: str) -> Any:
        lent = self._lend(name, by_name=True)
        # Code that asks for a weight by name may be about to hand it to a foreign kernel.
        if hasattr(type(lent), "zfx_hold"):
            lent.zfx_hold()
        return lent

    def _lend(self, name: str, by_name: bool = False) -> Any:
        parameter = super().__getitem__(name)
        if parameter is None:
            return None
        if id(parameter) in self.interception.formats:
            return self._lend_quantized(name, parameter, by_name)
        kept = self.interception.kept
        return kept.of(parameter) if kept else self.interception.handler.lend(parameter)

    def _lend_quantized(self, name: str, parameter: torch.Tensor, by_name: bool) -> torch.Tensor:
        """Its library's object, wherever it is whole. A forward that only lists its parameters gathers nothing."""
        words = self.interception.handler.lend(parameter)
        if words is parameter or not (by_name or type(words) is torch.nn.Parameter):
            return words
        if type(words) is Fake:
            raise Untraceable(f"reads its quantized {name} in code of its own")
        weight = self.interception.formats[id(parameter)].unpack(words)
        alive = [storage for storage in self._unpacked.get(name, ()) if storage() is not None]
        self._unpacked[name] = [*alive, weakref.ref(weight.untyped_storage())]
        return weight

    def __setitem__(self, name: str, value: Any) -> None:
        """Code that swaps a weight for a while puts back what it was lent."""
        if value is not None and any(value.untyped_storage() is storage() for storage in self._unpacked.get(name, ())):
            return
        super().__setitem__(name, vars(value).get("zfx_master", value) if isinstance(value, torch.Tensor) else value)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return [(name, self._lend(name)) for name in self]

    def values(self) -> Any:
        return [self._lend(name) for name in self]


class Entry:
    """Takes the place of a module's forward."""

    __reduce_ex__ = _refuse_copy

    def __init__(self, name: str, module: torch.nn.Module, interception: "Interception") -> None:
        named = (name for name in functools.WRAPPER_ASSIGNMENTS if hasattr(module.forward, name))
        vars(self).update({name: getattr(module.forward, name) for name in named})
        self.name, self.module, self.interception = name, module, interception
        self.own_forward = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What the module would run. Its class may be patched at any time."""
        if self.own_forward is not None:
            return self.own_forward
        cls = type(self.module)
        forward = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
        weight = dict.get(torch_private.parameter_dict(self.module), "weight")
        if (found := self.interception.formats.get(id(weight))) is not None and found.forward == _full_name(forward):
            return functools.partial(self._quantized_forward, weight, register(found))
        return forward.__get__(self.module, cls) if hasattr(type(forward), "__get__") else forward

    def _quantized_forward(self, weight: Any, format_name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
        (x,) = (*args, *kwargs.values())
        return linear_layer(self.module, x, self.interception.handler.lend(weight), format_name)

    @torch_private.without_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.module, torch.nn.RNNBase) or not torch.backends.cudnn.is_available():
            return self.interception.handler.call(self, args, kwargs)
        # cuDNN would move the lent weights into a flat buffer of its own.
        enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            return self.interception.handler.call(self, args, kwargs)
        finally:
            torch.backends.cudnn.enabled = enabled

    def __getattr__(self, name: str) -> Any:
        if name not in ("__func__", "__self__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


def _full_name(function: Any) -> str:
    """Of its code, so that a wrapper doesn't pass for what it wraps."""
    return f"{function.__module__}.{function.__code__.co_qualname}" if hasattr(function, "__code__") else ""


class Interception:
    def __init__(self, model: torch.nn.Module, handler: Handler) -> None:
        self.handler = handler
        self.kept: Kept | None = None
        """Set while code runs that must get its own objects, rather than lent ones."""
        self.keys: set[int] | None = None
        """The addresses that the model's dicts and sets are keyed by, once they have been searched."""
        self.ledger = Ledger()
        self.is_ragged = False
        """Whether the length of its batches is expected to vary, so that the first trace already leaves it open."""
        self.owner: Any = None
        """The engine, if the model is compiled."""
        self.formats = {id(found.weight): found.format for found in quantized_weights(model)}
        """Of the quantized weights, by their `id`."""
        # Modules without parameters are part of their caller, so two models may share them.
        self.entries = [
            Entry(name, module, self)
            for name, module in model.named_modules()
            if module is model or next(module.parameters(), None) is not None
        ]
        for entry in self.entries:
            vars(entry.module)["forward"] = entry
            torch_private.set_parameter_dict(entry.module, Parameters(torch_private.parameter_dict(entry.module), self))

    @staticmethod
    def of(module: torch.nn.Module) -> "Interception | None":
        parameters = torch_private.parameter_dict(module)
        return parameters.interception if isinstance(parameters, Parameters) else None

    @contextlib.contextmanager
    def handled_by(self, handler: Handler, kept: Kept | None = None) -> Iterator[None]:
        previous = self.handler, self.kept
        self.handler, self.kept = handler, kept
        try:
            yield
        finally:
            self.handler, self.kept = previous

    def remove(self) -> None:
        for entry in self.entries:
            torch_private.set_parameter_dict(entry.module, dict(dict.items(torch_private.parameter_dict(entry.module))))
            vars(entry.module).pop("forward", None)
            if entry.own_forward is not None:
                vars(entry.module)["forward"] = entry.own_forward


class Untouched:
    """The handler under which a model behaves as if zfx weren't there."""

    def lend(self, parameter: torch.Tensor) -> torch.Tensor:
        return parameter

    def call(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        return entry.__wrapped__(*args, **kwargs)
