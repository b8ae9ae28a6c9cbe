"""A summary of some tensors by which ranks can tell whether they have the same. Little of it leaves the device."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from zfx.runtime.comm.rank_sync import digest

SAMPLED = 256  # numbers of a tensor, about
ROUNDING = 0.02  # of their norm


class Fingerprint(NamedTuple):
    digest: int
    exact: int
    """A digest of all but the tensors that are results of arithmetic, whose rounding may differ between ranks."""
    samples: list[torch.Tensor]
    """Of those."""

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor], more: Sequence[Any] = (), may_round: bool = False) -> "Fingerprint":
        exact: list[Any] = [(tensor.shape, tensor.dtype) for tensor in tensors] + list(more)
        rest: list[Any] = []
        samples: list[torch.Tensor] = []
        for tensor in tensors:
            values = _condensed(tensor.detach().to_dense()).cpu().flatten().contiguous()
            is_computed = tensor.is_floating_point() and (may_round or tensor.requires_grad)
            (rest if is_computed else exact).append(zlib.crc32(values.view(torch.uint8).numpy().data))
            samples += [values[:: len(values) // SAMPLED + 1].double()] * is_computed
        return cls(digest(exact, rest), digest(exact), samples)

    def is_like(self, other: "Fingerprint") -> bool:
        """An overflow, which makes the step be skipped, counts as alike."""
        pairs = zip(self.samples, other.samples, strict=False)
        return self.exact == other.exact and not any((a - b).norm() > ROUNDING * a.norm() for a, b in pairs)


def _condensed(tensor: torch.Tensor) -> torch.Tensor:
    """A weighted sum of each row, since plain sums are equal for all one-hot rows."""
    if not tensor.is_floating_point() or tensor.dim() < 2:
        return tensor
    weights = torch.arange(1, tensor.shape[-1] + 1, device=tensor.device).sin().to(tensor.dtype)
    with torch.autocast(tensor.device.type, enabled=False):
        return tensor @ weights
