"""Multi-tensor kernels over flat buffers: pack, cast and accumulate; the squared norm; the optimizer update."""

import functools
import logging
import os

import torch

from zfx.errors import OptionError
from zfx.runtime.kernels.cpu import CpuKernels
from zfx.runtime.kernels.cuda import CudaKernels
from zfx.runtime.kernels.interface import KernelError, Kernels, Unavailable
from zfx.runtime.kernels.rules import Adam8Rule, AdamRule, MuonRule, SgdRule
from zfx.runtime.kernels.table import Table
from zfx.runtime.kernels.torch_ops import TorchKernels

__all__ = ["Adam8Rule", "AdamRule", "KernelError", "Kernels", "MuonRule", "SgdRule", "Table", "kernels_for"]


def kernels_for(device: torch.device) -> Kernels:
    """The fastest kernels that this installation has for `device`."""
    return _load(torch.empty(0, device=device).device)  # as tensors spell it: "cuda" gains an index, "cpu:0" loses it


@functools.cache
def _load(device: torch.device) -> Kernels:
    choice = os.environ.get("ZFX_KERNELS") or "auto"
    if choice not in ("auto", "torch"):
        raise OptionError(f"ZFX_KERNELS is {choice!r}; set it to 'auto' or 'torch', or unset it")
    if choice == "torch" or device.type not in ("cpu", "cuda"):
        return TorchKernels(device)
    try:
        return CpuKernels() if device.type == "cpu" else CudaKernels(device)
    except Unavailable as reason:
        logging.getLogger("zfx").warning("Using torch's slower ops on %s: %s.", device, reason)
        return TorchKernels(device)
