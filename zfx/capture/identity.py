"""Code that knows parameters by identity, as with `p is q` or a dict that is keyed by `p` or `id(p)`.

A forward is lent other objects than its author kept. Where that shows, it runs eagerly and is given the kept ones.
"""

import enum
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from zfx.capture.untraceable import Untraceable

KEYED = (dict, set, frozenset)


class Kept(enum.Enum):
    """Which objects the code holds."""

    MASTERS = enum.auto()
    REFERENCES = enum.auto()
    """Those from before compiling."""

    def of(self, parameter: torch.Tensor) -> torch.Tensor:
        return parameter if self is Kept.MASTERS else vars(parameter).get("zfx_reference", parameter)


class KnowsByIdentity(Untraceable):
    def __init__(self, kept: Kept) -> None:
        super().__init__("tells parameters apart by identity")
        self.kept = kept


def parameter_for(tensor: torch.Tensor) -> torch.Tensor:
    """The parameter whose reference from before compiling it is, or else itself."""
    master = vars(tensor).get("zfx_master", tensor)
    return master if Kept.REFERENCES.of(master) is tensor else tensor


def address(value: Any) -> int:
    """An object and its `id` name the same thing."""
    return value if type(value) is int else id(value)


def addresses(value: Any) -> Iterator[int]:
    """Of a container's members or keys, or of any other value itself."""
    base: Any = next((base for base in (*KEYED, list, tuple) if issubclass(type(value), base)), None)
    return map(address, base.__iter__(value) if base else (value,))


def kept_among(found: set[int], parameters: Iterable[torch.Tensor]) -> Kept | None:
    return next((kept for parameter in parameters for kept in Kept if id(kept.of(parameter)) in found), None)
