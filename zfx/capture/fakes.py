"""The tensors without data that traced code runs on, and what each op makes of them.

They are not torch's `FakeTensor`s, for two reasons. Libraries take another path, often a slower one, when they see
those. And torch works out each result anew, which takes a millisecond with symbolic sizes. Here it is asked once for
each op and types of operands, so the second of two equal blocks costs only look-ups.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.fx.node import map_aggregate

from zfx import torch_private
from zfx.capture.derived import Derived
from zfx.capture.numbers import SYMBOLIC
from zfx.capture.shape_rules import apply_rule, has_rule
from zfx.capture.untraceable import Untraceable
from zfx.ir.effects import schema_of
from zfx.ir.values import Value

aten = torch.ops.aten


class Fake(torch.Tensor):
    """It has a shape, strides, a dtype and a device. Views of one another share an empty storage."""

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(f"{func} is called on a traced tensor where zfx can't record it.")

    def __bool__(self) -> bool:
        """torch would ask for the number itself, and so tie the trace to it."""
        return torch.Tensor.__bool__(self if self.dtype is torch.bool else self != 0)

    def __getitem__(self, index: Any) -> torch.Tensor:
        """So it would for a bound, as in `x[: lengths.max()]`."""
        index = tuple(map(_with_numbers, index)) if type(index) is tuple else _with_numbers(index)
        return torch.Tensor.__getitem__(self, index)


def _with_numbers(part: Any) -> Any:
    if type(part) is not slice:
        return part
    bounds = (part.start, part.stop, part.step)
    return slice(*(b.item() if type(b) is Fake and b.dtype in (torch.int32, torch.int64) else b for b in bounds))


@dataclass(eq=False, slots=True)
class _Type:
    example: torch.Tensor
    """One of torch's fake tensors."""
    value: Value
    latest: Fake
    """The next one is a copy of this, and so knows what has been worked out about it, such as its contiguity."""


def _describe(tensor: torch.Tensor, derived: Derived) -> Value:
    shape = tuple(tensor.shape)
    if all(type(size) is int for size in shape):
        return Value(shape, tensor.dtype)
    expressions = tuple(derived.code(size)[0] for size in shape)
    return Value(tuple(map(torch_private.example_of, shape)), tensor.dtype, symbolic_shape=expressions)


def _argument(place: tuple[int, str], args: tuple, kwargs: dict[str, Any]) -> Any:
    return args[place[0]] if place[0] < len(args) else kwargs.get(place[1])


def written_operands(op: Any, args: tuple, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    schema = schema_of(op)
    found = (_argument(place, args, kwargs) for place in (schema.written if schema else ()))
    return [t for item in found for t in (item if isinstance(item, list) else [item]) if isinstance(t, torch.Tensor)]


def _grouped_mm(first: torch.Tensor, second: torch.Tensor, offs: Any = None) -> Any:
    """torch's own rule knows only bf16, though the kernel takes other dtypes. On CUDA it pads rows to 16 bytes."""
    torch._check(first.dtype is second.dtype and (offs is None) == (first.dim() == second.dim() == 3))
    groups = () if first.dim() != second.dim() else (first if offs is None else offs).shape[:1]
    alignment, columns = 16 // first.itemsize, second.shape[-1]
    padded = (columns + alignment - 1) // alignment * alignment if first.is_cuda else columns
    return first.new_empty((*groups, first.shape[-2], padded))[..., :columns]


class Fakes:
    def __init__(self, symbolic: bool) -> None:
        self.mode = torch_private.new_fake_mode(symbolic)
        self.derived = Derived(self.mode)
        self._types: dict[Hashable, _Type] = {}
        self._made: dict[int, tuple[Fake, _Type]] = {}
        self._empty: dict[Hashable, _Type] = {}
        self._outcomes: dict[Hashable, tuple[Any, Any]] = {}

    def empty(self, shape: Any, dtype: torch.dtype, device: torch.device, order: Any = None) -> Fake:
        return self._new(self._dense(shape, dtype, device, order))

    def _dense(self, shape: Any, dtype: torch.dtype, device: torch.device, order: Any = None) -> _Type:
        key = (self._key((shape, order)), dtype, device)
        if key not in self._empty:
            with torch_private.without_dispatch_modes(), self.mode:
                like = torch.empty_permuted(shape, order or [*range(len(shape))], dtype=dtype, device=device)
            self._empty[key] = self._type_of(like)
        return self._empty[key]

    def like(self, real: torch.Tensor, device: torch.device) -> Fake:
        with torch_private.without_dispatch_modes(), self.mode:
            like = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=device)
        return self._new(self._type_of(like))

    def another(self, fake: torch.Tensor) -> Fake:
        """Of the same type, with memory of its own."""
        return self._new(self._made[id(fake)][1])

    def alias(self, fake: torch.Tensor) -> Fake:
        return self._new(self._made[id(fake)][1], fake)

    def type_of(self, fake: torch.Tensor) -> Hashable:
        return self._made[id(fake)][1]

    def value_of(self, fake: torch.Tensor) -> Value:
        return self._made[id(fake)][1].value

    def run(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """All tensors among the operands are fakes."""
        schema = schema_of(op)
        assert schema is not None
        written = written_operands(op, args, kwargs) if schema.written else []
        # Nothing says that another library's fake kernel reads only its operands.
        key = None
        if op.namespace in ("aten", "zfx"):
            key = (op, torch.get_default_dtype(), self._key((*args, *kwargs.values())), *kwargs)
        outcome = self._outcomes.get(key)
        if outcome is None:
            outcome = self._by_rule(op, args, kwargs) or self._infer(op, args, kwargs, written)
            if key:
                self._outcomes[key] = outcome
        result, types_after = outcome
        for fake, kind in zip(written, types_after, strict=True):
            self._retype(fake, kind)
        bases = [_argument(place, args, kwargs) for place in schema.aliased]
        if not bases:
            return self._build(result, None)
        if schema.written:
            return bases[0] if type(result) is _Type else tuple(bases)
        return self._build(result, bases[0])

    def _by_rule(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[_Type, tuple] | None:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        if not has_rule(op) or len({x.device for x in tensors}) != 1 or not all(map(self._is_contiguous, tensors)):
            return None
        outcome = apply_rule(op, args, kwargs, tensors)
        return outcome and (self._dense(*outcome, tensors[0].device), ())

    def _is_contiguous(self, fake: torch.Tensor) -> bool:
        """Whatever the symbols are, and from the start of its memory."""
        return self._made[id(fake)][1] is self._dense(fake.shape, fake.dtype, fake.device)

    def _infer(self, op: Any, args: tuple, kwargs: dict[str, Any], written: list[Any]) -> tuple[Any, Any]:
        """The types of the result, and of the written operands afterwards. Those may have been resized."""
        with self.mode, torch_private.symbolic_kernels(self.mode):
            examples: dict[int, torch.Tensor] = {}

            def example(value: Any) -> Any:
                if type(value) is Fake and id(value) not in examples:
                    shared = self._made[id(value)][1].example
                    examples[id(value)] = shared.detach() if written else shared
                return examples.get(id(value), value)

            call: Any = map_aggregate((args, kwargs), example)
            is_grouped = op is aten._grouped_mm.default and args[0].dtype is not torch.bfloat16
            result = (_grouped_mm if is_grouped else op)(*call[0], **call[1])
        return self._types_of(result), self._types_of(map_aggregate(written, example))

    def _key(self, value: Any) -> Any:
        cls = type(value)
        if cls is Fake:
            return self._made[id(value)][1]
        if isinstance(value, list | tuple):
            return tuple(map(self._key, value))
        return cls, torch_private.expression_of(value) if cls in SYMBOLIC else value

    def _types_of(self, result: Any) -> Any:
        if isinstance(result, tuple | list):
            return (tuple if isinstance(result, tuple) else list)(map(self._types_of, result))
        return self._type_of(result) if isinstance(result, torch.Tensor) else result

    def _type_of(self, example: torch.Tensor) -> _Type:
        if example.layout is not torch.strided:
            raise Untraceable("makes a sparse tensor")
        geometry = self._key((example.shape, example.stride(), example.storage_offset()))
        key = (geometry, example.dtype, example.device, example.is_conj(), example.is_neg())
        if key not in self._types:
            torch_private.forget_constant(example)
            self._types[key] = _Type(example, _describe(example, self.derived), torch_private.make_shell(Fake, example))
        return self._types[key]

    def _new(self, kind: _Type, base: torch.Tensor | None = None) -> Fake:
        fake = kind.latest = torch_private.copy_shell(kind.latest, base)
        self._made[id(fake)] = fake, kind
        return fake

    def _build(self, types: Any, base: torch.Tensor | None) -> Any:
        if type(types) is _Type:
            return self._new(types, base)
        return type(types)(self._build(item, base) for item in types) if isinstance(types, tuple | list) else types

    def _retype(self, fake: Any, kind: _Type) -> None:
        if (old := self._made[id(fake)][1]) is not kind:
            self._new(old)  # It may be the one that others are copied from.
            torch_private.reshape_shell(fake, self._new(kind, fake))
            self._made[id(fake)] = fake, kind
