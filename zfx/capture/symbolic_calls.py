"""Takes the place of functions in C that would ask for a symbol's value, and so tie the trace to it."""

import builtins
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from zfx import torch_private
from zfx.capture.fakes import Fake
from zfx.capture.numbers import NUMBERS, is_symbol
from zfx.capture.recorder import Recorder
from zfx.capture.untraceable import Untraceable
from zfx.ir.tokens import ATTENTIONS, name_of

aten = torch.ops.aten
ROUNDINGS = ("ceil", "floor", "trunc")
PREDICATES = ("isclose", "isfinite", "isinf", "isnan")
GIVE_PAIRS = ("frexp", "modf")
ARITHMETIC = {id(getattr(builtins, name)): name for name in ("float", "int", "sum")} | {
    id(function): f"math.{name}"
    for name, function in vars(math).items()
    if callable(function) and not name.startswith("_") and name not in (*ROUNDINGS, *PREDICATES, *GIVE_PAIRS)
}
"""By `id`, since what is called may not be hashable. Symbols round and compare by themselves."""
MARK = math.pi * 1e-30  # No model has such a scale.
RANDOM_FILLS = {id(torch.Tensor.uniform_): aten.uniform_.default, id(torch.Tensor.normal_): aten.normal_.default}


def _give(result: Any, *args: Any, **kwargs: Any) -> Any:
    return result


def _items(value: Any) -> list[Any]:
    return list(value) if type(value) in (list, tuple, torch.Size) else [value]


def _has_symbol(value: Any) -> bool:
    """Whether it is a number or a sequence of numbers, of which one is a symbol."""
    return all(type(item) in NUMBERS for item in _items(value)) and any(map(is_symbol, _items(value)))


def _is_scalar(value: Any) -> bool:
    return type(value) is Fake and not value.dim() and value.dtype is not torch.bool and not value.is_complex()


class SymbolicCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._derived = recorder, recorder.fakes.derived

    def replacement(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Callable[..., Any] | None:
        """What the running instruction is to call in the place of `function`."""
        if function is torch.nn.functional.scaled_dot_product_attention:
            return self._attention if is_symbol(keywords.get("scale")) else None
        result = self._result(function, args, keywords) if args else None
        return None if result is None else functools.partial(_give, result)

    def _result(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if function is torch.tensor or function is torch.as_tensor:
            return self._tensor(*args, **keywords)
        if function is torch.Tensor.new_tensor and args[1:]:
            like = {name: keywords.get(name) or getattr(args[0], name) for name in ("dtype", "device")}
            return self._tensor(*args[1:], **keywords | like)
        if function is round:
            return self._arithmetic("round", [*args, *(n for n in keywords.values() if n is not None)])
        if keywords:
            return None
        if function is len:
            return args[0].shape[0] if type(args[0]) is Fake and args[0].dim() else None
        if function is range:
            return _chunks(*args) if len(args) == 3 else None
        if id(function) in RANDOM_FILLS:
            return self._random_fill(RANDOM_FILLS[id(function)], *args)
        return self._arithmetic(ARITHMETIC[id(function)], args) if id(function) in ARITHMETIC else None

    def _arithmetic(self, name: str, args: list[Any]) -> Any:
        if name in ("int", "float") and len(args) == 1 and _is_scalar(args[0]):
            number = args[0].item()
            return self._arithmetic(name, [number]) if is_symbol(number) else getattr(builtins, name)(number)
        numbers = [item for arg in args for item in _items(arg)]
        if not _has_symbol(numbers):
            return None
        # Torch reasons about sums and products of sizes, which it couldn't about a new symbol.
        if all(type(number) in (int, torch.SymInt) for number in numbers):
            if name in ("int", "round") and len(args) == 1:
                return args[0]
            if name in ("sum", "math.prod"):
                return None
        return self._derived.make(f"{name}({', '.join(map(self._code, args))})")

    def _code(self, value: Any) -> str:
        return self._derived.code(value)[0] if type(value) in NUMBERS else f"[{', '.join(map(self._code, value))}]"

    def _tensor(self, data: Any, dtype: Any = None, device: Any = None, **others: Any) -> torch.Tensor | None:
        if not _has_symbol(data) or any(others.values()):
            return None
        with torch_private.without_dispatch_modes():
            dtype = dtype or torch.tensor(list(map(self._derived.example, _items(data))), device="cpu").dtype
        widest = (torch.int64 if type(item) in (int, torch.SymInt) else torch.float64 for item in _items(data))
        items = [
            torch.scalar_tensor(x, dtype=d, device=device).to(dtype) for x, d in zip(_items(data), widest, strict=True)
        ]
        return items[0] if type(data) in NUMBERS else torch.stack(items)

    def _attention(self, *args: Any, scale: Any, **keywords: Any) -> torch.Tensor:
        """A fused kernel and its backward are handed the scale as it is. So a mark can take its place on the way."""
        marks, before = self._recorder.scales, self._recorder.end.prev
        mark = MARK * (1 + len(marks))
        marks[mark] = scale
        keywords["scale"] = mark
        result = torch.nn.functional.scaled_dot_product_attention(*args, **keywords)
        recent = itertools.takewhile(lambda node: node is not before, reversed(self._recorder.graph.nodes))
        if not any(name_of(node) in ATTENTIONS for node in recent):
            raise Untraceable("varies the scale of attention that has no fused kernel")
        return result

    def _random_fill(self, op: Any, tensor: Any, *numbers: Any) -> torch.Tensor | None:
        """Their schemas take plain floats. They have no derivative in which one could stay behind."""
        is_open = all(type(number) in NUMBERS or _is_scalar(number) for number in numbers)
        if type(tensor) is not Fake or tensor.requires_grad or not is_open:
            return None
        numbers = tuple(number.item() if _is_scalar(number) else number for number in numbers)
        torch.autograd.graph.increment_version(tensor)
        return self._recorder.record_with_examples(op, (tensor, *numbers))


def _chunks(start: Any, stop: Any, step: Any) -> range | None:
    """A loop over chunks fixes the number of chunks, where `range` would fix the length itself."""
    if type(stop) is not torch.SymInt or not step > 1:
        return None
    start, step = int(start), int(step)
    return range(start, start + int((stop - start + step - 1) // step) * step, step)
