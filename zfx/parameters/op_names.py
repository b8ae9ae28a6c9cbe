"""What a torch function does with a tensor, as far as its name and ATen's schemas tell."""

import functools
from typing import Any

import torch

IN_PLACE_OPERATORS = {
    f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")
} | {"__setitem__"}
LEAVES_VALUES_ALONE = {"requires_grad_", "detach_", "share_memory_"}
VIEWS_WITHOUT_SCHEMA = {"__getitem__", "__iter__", "T", "mT", "H", "mH"}
CONVERSIONS = {
    "to",
    "contiguous",
    "pin_memory",
    "cpu",
    "cuda",
    "type",
    "type_as",
    "float",
    "double",
    "half",
    "bfloat16",
}
COPIES = CONVERSIONS | {"clone"}
ALIASES = {"detach", "data"}
FILLS = {"zeros_like", "ones_like", "full_like", "empty_like"}
FACTORIES = {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
RANDOM_FACTORIES = {"rand_like", "randn_like", "randint_like"}
SUMS = {"sum", "norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm", "_foreach_powsum"}
POINTERS = {"data_ptr", "untyped_storage", "storage"}
TO_PYTHON = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"} | {
    f"__{name}__" for name in ("float", "int", "bool", "complex", "index", "format", "array", "contains")
}
DESCRIPTIONS = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size", "get_device"),
    *("dim_order", "has_names", "result_type", "record_stream", "__len__", "__hash__", "__dir__", "__setstate__"),
    *("backward", "grad", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *LEAVES_VALUES_ALONE,
}


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" and hasattr(func.__self__, "__name__") else name.split(".")[0]


def ignores_values(func: Any, name: str) -> bool:
    if getattr(func, "__name__", "") in ("__get__", "__set__", "__delete__"):
        return name not in VIEWS_WITHOUT_SCHEMA
    return name in DESCRIPTIONS or (name.startswith(("is_", "_is_", "_has_")) and name not in TO_PYTHON)


def sums_everything(name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether one of SUMS gives a scalar, and takes a matrix for a vector."""
    order, *dims = [*args[1:], None] if name != "sum" else [None, *args[1:]]
    order = kwargs.get("p", kwargs.get("ord", order))
    if order == "nuc" or (name == "linalg_norm" and order is not None):
        return False
    return all(item is None or item is False for item in (*dims, *map(kwargs.get, ("dim", "axis", "keepdim"))))


def is_collective(func: Any) -> bool:
    return (getattr(func, "__module__", None) or "").startswith("torch.distributed")


def is_in_place(name: str) -> bool:
    return name in IN_PLACE_OPERATORS or (name[-1:] == "_" and name[-2:] != "__" and name not in LEAVES_VALUES_ALONE)


def written_by(name: str, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    first = args[0] if args else next(iter(kwargs.values()), None)
    return tensors_in([kwargs.get("out", first if is_in_place(name) or kwargs.get("inplace") else None)])


def _overloads(name: str) -> list[Any]:
    packet: Any = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []


@functools.cache
def is_random(name: str) -> bool:
    return any(torch.Tag.nondeterministic_seeded in op.tags for op in _overloads(name))


@functools.cache
def is_elementwise(name: str) -> bool:
    """Whether each rank may run it on its own rows."""
    if name in ("copy_", "zero_", "fill_", *COPIES, *FILLS) or name.startswith(("_foreach_", "_fused_")):
        return name not in ("_foreach_norm", "_foreach_max", "_foreach_powsum")
    if name.startswith("__"):  # An operator, perhaps reflected or in place.
        stem = name.strip("_").replace("true", "")
        return is_elementwise(stem) or (stem[:1] in ("r", "i") and is_elementwise(stem[1:]))
    # Of `max` and `min`, only the overloads with two tensors are.
    is_pointwise = any(torch.Tag.pointwise in op.tags for op in _overloads(name)) and name not in ("max", "min")
    return is_pointwise and not is_random(name)


@functools.cache
def may_be_view(name: str) -> bool:
    return name in VIEWS_WITHOUT_SCHEMA or (name not in CONVERSIONS and any(op.is_view for op in _overloads(name)))


def tensors_in(values: Any) -> list[Any]:
    flat = (item for value in values for item in (value if type(value) in (list, tuple) else (value,)))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def call_with(stand_ins: dict[int, Any], func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Calls `func` with some tensors, given by their ids, replaced."""

    def replace(value: Any) -> Any:
        return type(value)(map(replace, value)) if type(value) in (list, tuple) else stand_ins.get(id(value), value)

    return func(*replace(args), **{key: replace(value) for key, value in kwargs.items()})
