"""Takes zfx out of the way of a decoding loop whose weights are all whole. On a GPU that loop waits for Python."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zfx import torch_private
from zfx.capture.interception import Entry
from zfx.engine.compiled_model import Engine
from zfx.engine.lazy_weights import LazyWeight, edit_refused
from zfx.engine.lending import LentParameter
from zfx.parameters.sharded import user_attributes
from zfx.quantized.detection import packed_format
from zfx.runtime import interrupts

WATCHED_CALLS = 2
"""The prompt and the first token, which may take different paths."""


class _Wiring(NamedTuple):
    module: torch.nn.Module
    forward: Callable[..., Any] | None
    """None if a library has put the class's own back."""
    parameters: dict[str, Any]

    def install(self) -> None:
        if self.forward is not None:
            vars(self.module)["forward"] = self.forward
        torch_private.set_parameter_dict(self.module, self.parameters)


class Decoding:
    """The handler in such a loop. A module whose lazy weights only had to be read goes on with ordinary tensors."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._call_scope = engine, engine.call_scope
        self._plain_calls: collections.Counter[Entry] = collections.Counter()
        self._wirings: dict[Entry, list[tuple[_Wiring, _Wiring]]] = {}
        """For each module within an entry's, as it is now and without zfx."""
        self._weights: dict[str, torch.Tensor] = {}
        self._is_inside = self._is_bypassed = False

    def lend(self, parameter: torch.Tensor) -> torch.Tensor:
        return self.engine.lend(parameter)

    def call(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._is_bypassed:  # A signal's handler must not run now.
            return entry.__wrapped__(*args, **kwargs)
        if torch.is_grad_enabled() or self.engine.call_scope is not self._call_scope:  # The weights may change next.
            self._plain_calls.clear()
            self._wirings.clear()
            self._weights.clear()
        elif not self._is_inside and not interrupts.is_pending():
            run = self._watch if self._plain_calls[entry] < WATCHED_CALLS else self._bypass
            return run(entry, args, kwargs)
        return self.engine.call(entry, args, kwargs)

    def _watch(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        before, self._is_inside = LazyWeight.interventions, True
        try:
            result = self.engine.call(entry, args, kwargs)
        finally:
            self._is_inside = False
        self._plain_calls[entry] = self._plain_calls[entry] + 1 if LazyWeight.interventions == before else 0
        return result

    def _bypass(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        if entry not in self._wirings:
            self._wirings[entry] = self._wire(entry)
        if not (wirings := self._wirings[entry]):
            return self._watch(entry, args, kwargs)
        forward = entry.__wrapped__  # A quantized layer's is known by its packed weight.
        try:
            self._is_bypassed = True
            for _, plain in wirings:
                plain.install()
            result = forward(*args, **kwargs)
        finally:
            self._is_bypassed = False
            for intercepted, _ in wirings:
                intercepted.install()
        if any(map(torch_private.version, self._weights.values())):
            raise edit_refused(next(name for name, weight in self._weights.items() if torch_private.version(weight)))
        return result

    def _wire(self, outermost: Entry) -> list[tuple[_Wiring, _Wiring]]:
        within = set(map(id, outermost.module.modules()))
        entries = [entry for entry in self.engine.interception.entries if id(entry.module) in within]
        if any(self.engine.trace_cache(entry).kept for entry in entries):  # Such code must get its own objects.
            return []
        wirings: list[tuple[_Wiring, _Wiring]] = []
        for entry in entries:
            now = _Wiring(entry.module, vars(entry.module).get("forward"), torch_private.parameter_dict(entry.module))
            parameters = {name: self._plain(lent) for name, lent in now.parameters.items()}
            forward = entry.__wrapped__ if now.forward is entry else now.forward
            wirings.append((now, _Wiring(entry.module, forward, parameters)))
        return wirings

    def _plain(self, lent: Any) -> Any:
        if not isinstance(lent, LentParameter):
            return lent
        if (name := lent.zfx_place.name) not in self._weights:
            with torch.inference_mode(False):  # `data` gives it a version counter of its own, which starts at 0.
                self._weights[name] = weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)
                view = lent.resolve()
                weight.data = torch.empty(0, dtype=view.dtype, device=view.device).set_(
                    view.untyped_storage(), view.storage_offset(), view.shape, view.stride()
                )
            vars(weight).update(user_attributes(lent.zfx_master), zfx_master=lent.zfx_master)
        found = packed_format(lent.zfx_master)
        return self._weights[name] if found is None else found.unpack(self._weights[name])
