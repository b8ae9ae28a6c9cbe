"""Where generated code can do better on the CPU than by calling torch's op."""

import functools
import math
from typing import Any

import torch

from zfx.runtime.device import cpu_attention, cpu_matmul, cpu_padding
from zfx.runtime.device.huge_pages import LARGEST_REUSED_BY_MALLOC, empty_on_host

SKIP_PADDING: dict[Any, Any] = {
    torch.ops.aten.mm.default: (cpu_padding.mm, torch.mm),
    torch.ops.aten.addmm_.default: (cpu_padding.addmm_, torch.Tensor.addmm_),
}
_around = functools.cache(functools.partial)


class _CpuOps:
    large_bytes = LARGEST_REUSED_BY_MALLOC

    def faster(self, op: Any, dtype: torch.dtype, backward_flops: int = 0) -> Any:
        widened = cpu_matmul.WIDENED.get(op) if dtype in cpu_matmul.widened_dtypes() else None
        if op in cpu_attention.IN_PIECES:
            return _around(cpu_attention.IN_PIECES[op], widened or op)
        if op in SKIP_PADDING and backward_flops >= 2 * cpu_padding.FEWEST_MULTIPLICATIONS:
            return _around(SKIP_PADDING[op][0], widened or SKIP_PADDING[op][1])
        return widened

    @staticmethod
    def empty(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        return empty_on_host(math.prod(shape), dtype).view(shape)


CPU_OPS = _CpuOps()
