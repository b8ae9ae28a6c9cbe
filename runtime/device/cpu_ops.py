"""Where generated code can do better on the CPU than by calling torch's op."""

import math
from typing import Any

import torch

from zfx.runtime.device import cpu_attention, cpu_matmul
from zfx.runtime.device.huge_pages import LARGEST_REUSED_BY_MALLOC, empty_on_host


class _CpuOps:
    large_bytes = LARGEST_REUSED_BY_MALLOC

    def faster(self, op: Any, dtype: torch.dtype) -> Any:
        if op in cpu_attention.BY_DOCUMENT:
            return cpu_attention.BY_DOCUMENT[op]
        return cpu_matmul.WIDENED.get(op) if op in cpu_matmul.WIDENED and dtype in cpu_matmul.widened_dtypes() else None

    @staticmethod
    def empty(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        return empty_on_host(math.prod(shape), dtype).view(shape)


CPU_OPS = _CpuOps()
