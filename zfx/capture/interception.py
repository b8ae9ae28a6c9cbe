"""The two places where zfx steps into a model: reading a parameter, and calling a module's forward."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import torch

from zfx import torch_private
from zfx.capture.identity import Kept
from zfx.capture.ledger import Ledger
from zfx.errors import ZfxError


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

    def __getitem__(self, name: str) -> Any:
        lent = self._lend(name)
        # Code that asks for a weight by name may be about to hand it to a foreign kernel.
        if hasattr(type(lent), "zfx_hold"):
            lent.zfx_hold()
        return lent

    def _lend(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        if parameter is None:
            return None
        kept = self.interception.kept
        return kept.of(parameter) if kept else self.interception.handler.lend(parameter)

    def __setitem__(self, name: str, value: Any) -> None:
        """Code that swaps a weight for a while puts back what it was lent."""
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
        return forward.__get__(self.module, cls) if hasattr(type(forward), "__get__") else forward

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


class Interception:
    def __init__(self, model: torch.nn.Module, handler: Handler) -> None:
        self.handler = handler
        self.kept: Kept | None = None
        """Set while code runs that must get its own objects, rather than lent ones."""
        self.keys: set[int] | None = None
        """The addresses that the model's dicts and sets are keyed by, once they have been searched."""
        self.ledger = Ledger()
        self.owner: Any = None
        """The engine, if the model is compiled."""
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
            del vars(entry.module)["forward"]
            if entry.own_forward is not None:
                vars(entry.module)["forward"] = entry.own_forward


class Untouched:
    """The handler under which a model behaves as if zfx weren't there."""

    def lend(self, parameter: torch.Tensor) -> torch.Tensor:
        return parameter

    def call(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        return entry.__wrapped__(*args, **kwargs)
