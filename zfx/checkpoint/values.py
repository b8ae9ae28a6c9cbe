"""Python values as JSON, without pickle. What JSON lacks becomes `{kind: contents}`, and tensors are kept aside."""

import argparse
import base64
import collections
import math
import types
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from zfx.checkpoint import subclasses
from zfx.errors import OptionError

# Subclasses come before their bases.
COLLECTIONS: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered_dict": collections.OrderedDict, "dict": dict}
NAMESPACES: dict[str, Any] = {"arguments": argparse.Namespace, "namespace": types.SimpleNamespace}
TORCH_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "path": Path,
    "device": torch.device,
    "dtype": TORCH_DTYPES.__getitem__,
    "bytes": base64.b64decode,
}
AS_TEXT = {"float": float, "complex": complex, "path": PurePath, "device": torch.device, "dtype": torch.dtype}


def encode(value: Any, where: str, store: Callable[[torch.Tensor, str], str]) -> Any:
    """`store(tensor, where)` takes each tensor, and gives its key."""
    try:
        return _encode(value, where, store)
    except RecursionError:
        raise OptionError(f"Can't save {where}, which contains itself.") from None


def _encode(value: Any, where: str, store: Callable[[torch.Tensor, str], str]) -> Any:
    def items() -> list[Any]:
        return [_encode(item, f"{where}/{index}", store) for index, item in enumerate(value)]

    def pairs(mapping: Mapping[Any, Any]) -> list[Any]:
        return [[_encode(k, where, store), _encode(item, f"{where}/{k}", store)] for k, item in mapping.items()]

    if isinstance(value, torch.Tensor) and subclasses.can_take_apart(value):
        return {"subclass": _encode(subclasses.take_apart(value), where, store)}
    if isinstance(value, torch.Tensor):
        return {"tensor": store(value, where)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        data = store(torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy()), where)
        return {"array": [value.dtype.str, value.shape if isinstance(value, np.ndarray) else None, data]}
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return items()
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, collections.deque):
        return {"deque": [items(), value.maxlen]}
    for kind, cls in (AS_TEXT | COLLECTIONS | NAMESPACES).items():
        if isinstance(value, cls):
            return {kind: str(value) if kind in AS_TEXT else items() if kind in COLLECTIONS else pairs(vars(value))}
    if isinstance(value, Mapping):
        return {next((kind for kind, cls in MAPPINGS.items() if isinstance(value, cls)), "dict"): pairs(value)}
    raise OptionError(
        f"Can't save {where}, a {type(value).__name__}, since loading it would run code. Pass its state_dict(), or "
        "numbers, strings, tensors and containers of them."
    )


def tensor_key(tree: Any) -> str | None:
    """The key, if the encoded value is one tensor."""
    return tree.get("tensor") if isinstance(tree, dict) else None


def decode(tree: Any, fetch: Callable[[str], Any]) -> Any:
    """`fetch(key)` gives each tensor."""
    if isinstance(tree, list):
        return [decode(item, fetch) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, contents),) = tree.items()
    if kind == "tensor":
        return fetch(contents)
    if kind in FROM_TEXT:
        return FROM_TEXT[kind](contents)
    if kind == "array":
        dtype, shape, key = contents
        array = fetch(key).numpy().view(dtype)
        return array[0] if shape is None else array.reshape(shape)
    contents = decode(contents, fetch)
    if kind == "subclass":
        return subclasses.put_together(*contents)
    if kind in MAPPINGS:
        return MAPPINGS[kind](dict(contents))
    if kind in NAMESPACES:
        return NAMESPACES[kind](**dict(contents))
    if kind in COLLECTIONS:
        return COLLECTIONS[kind](contents)
    return {"range": range, "deque": collections.deque}[kind](*contents)
