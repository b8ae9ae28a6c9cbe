"""How the tensors of a quantized weight lie in one tensor of words."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

WORD = torch.int32
"""Buckets align their slots to 8 elements, and CUDA kernels load 16 bytes at a time, so bytes would not do."""
PART_ALIGNMENT = 32  # bytes

Parts = Mapping[str, torch.Tensor]


class Unsupported(Exception):
    """The message continues a sentence that begins with the weight's name and class."""


class Part(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    start: int
    """In elements of its dtype."""


class Format(abc.ABC):
    """It holds no tensor and no module, so graphs may name it."""

    forward: str | None = None
    """The library's linear forward, by its full name, that `multiply` can stand in for."""
    casts_input = True
    """Whether that multiplies in autocast's or its own dtype, in backward too, and gives the input's dtype back."""

    def __init__(self, kind: str, shape: torch.Size, parts: Parts) -> None:
        self.shape = torch.Size(shape)
        self.parts: dict[str, Part] = {}
        end = 0
        for name, part in parts.items():
            stride = torch.empty_like(part, device="meta").stride()
            self.parts[name] = Part(part.dtype, part.shape, stride, end // part.itemsize)
            end += -(-part.nbytes // PART_ALIGNMENT) * PART_ALIGNMENT
        self.words = end // WORD.itemsize
        held = ", ".join(f"{name} {part.dtype}{list(part.shape)}" for name, part in self.parts.items())
        self.description = f"{kind} of shape {list(shape)} ({held})".replace("torch.", "")
        """Equal for formats whose words mean the same, on any device."""

    def pack(self, parts: Parts) -> torch.Tensor:
        words = torch.zeros(self.words, dtype=WORD, device=next(iter(parts.values())).device)
        for name, view in self.split(words).items():
            view.copy_(parts[name].detach())
        return words

    def split(self, words: torch.Tensor) -> dict[str, torch.Tensor]:
        """Views. Those of a lazy weight are lazy too."""
        view_as = getattr(words, "zfx_view_as", words.view)
        return {
            name: view_as(dtype)[start : start + shape.numel()].as_strided(shape, stride)
            for name, (dtype, shape, stride, start) in self.parts.items()
        }

    def unpack(self, words: torch.Tensor) -> torch.Tensor:
        """The library's parameter. It shares the memory of `words`, unless they are lazy."""
        parts = self.split(words)
        if type(words) in (torch.Tensor, torch.nn.Parameter) and not words.is_meta:
            # With a storage each, since whoever saves a view saves all that it is a view of.
            parts = {name: torch.from_dlpack(part) if part.numel() else part for name, part in parts.items()}
        return self.build(parts)

    @abc.abstractmethod
    def parts_of(self, weight: Any, module: Any) -> Parts: ...

    @abc.abstractmethod
    def build(self, parts: Parts) -> torch.Tensor: ...

    def release(self, module: Any) -> None:  # noqa: B027
        """Makes the module let go of the parts that it keeps beside the parameter."""

    # State dicts.

    def entries(self, name: str, words: torch.Tensor) -> dict[str, torch.Tensor]:
        """What the plain model's state dict has for the weight."""
        return {name: self.unpack(words).detach()}

    def take(self, name: str, state: dict[str, Any]) -> torch.Tensor:
        """Undoes `entries`: removes them from `state`, and gives the library's parameter."""
        return state.pop(name)

    # As the weight of a linear layer.

    def result_dtype(self, x: torch.Tensor, training: bool, autocast: torch.dtype | None) -> torch.dtype:
        return x.dtype

    @abc.abstractmethod
    def multiply(
        self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, threshold: float, training: bool
    ) -> torch.Tensor: ...

    @abc.abstractmethod
    def dequantize(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor: ...
