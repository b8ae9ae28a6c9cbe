"""Lends zfx's widened 16-bit matmuls to the other systems, on a processor that has no instructions for that dtype.

Without them the peers would spend nearly all of a step in torch's slow matmuls, which says nothing about sharding.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from zfx.runtime.device import cpu_matmul


@functools.cache
def share_matmuls(dtype: torch.dtype) -> torch.library.Library:
    """The cache keeps the result, and with it the kernels."""
    library = torch.library.Library("aten", "IMPL")
    widened = {f"{name}{kind}": getattr(cpu_matmul, name) for name in ("mm", "addmm", "bmm") for kind in ("", ".out")}
    widened["_scaled_dot_product_flash_attention_for_cpu_backward"] = cpu_matmul.attention_backward
    for name, function in widened.items() if dtype in cpu_matmul.widened_dtypes() else ():
        kernel = _widening(function, torch.library.get_kernel(f"aten::{name}", "CPU"), dtype)
        library.impl(name, kernel, "CPU", with_keyset=True)
    return library


def _widening(widened: Callable[..., torch.Tensor], original: Any, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    is_inside = False  # `widened` hands small matmuls back to torch.

    def kernel(keys: Any, *args: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        nonlocal is_inside
        if is_inside or args[0].dtype is not dtype:
            return original.call_boxed(keys, *args, **kwargs)
        is_inside = True
        try:
            with torch.no_grad():
                return widened(*args, **kwargs)
        finally:
            is_inside = False

    return kernel
