"""Buffers keep fp32 while weights go to 16 bits, so some ops meet operands that they would refuse."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_aggregate

LOW = (torch.bfloat16, torch.float16)
MATMULS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "vdot", "convolution", "convolution_backward"}
MATMUL_FUNCTIONS = MATMULS | {"linear", "matmul", "rmatmul", "einsum"}
MATMUL_FUNCTIONS |= {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
# On CUDA an RNN's cell ends in one kernel, which takes the state in the dtype of the matmuls' results.
CELLS = {"_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl", "_thnn_fused_gru_cell"}
MATMUL_FUNCTIONS |= {"lstm_cell", "gru_cell"}
PRODUCTS, PRODUCT_FUNCTIONS = MATMULS, MATMUL_FUNCTIONS  # their released names
NORMS = {"native_batch_norm", "native_layer_norm", "native_group_norm", "_fused_rms_norm", "_prelu_kernel"}
NORMS |= {"cudnn_batch_norm", "miopen_batch_norm"}
NORMS |= {f"{name}_backward" for name in NORMS}


Convert = Callable[[torch.Tensor, torch.dtype], torch.Tensor]


def _low_beside_fp32(args: tuple) -> torch.dtype | None:
    flat = (item for arg in args for item in (arg if isinstance(arg, tuple | list) else (arg,)))
    dtypes = {arg.dtype for arg in flat if isinstance(arg, torch.Tensor)}
    return next((dtype for dtype in LOW if dtype in dtypes), None) if torch.float32 in dtypes else None


def lower_operands(args: tuple, convert: Convert) -> tuple:
    if (low := _low_beside_fp32(args)) is None:
        return args

    def lowered(arg: Any) -> Any:
        return convert(arg, low) if getattr(arg, "dtype", None) is torch.float32 else arg

    return map_aggregate(args, lowered)


def reconcile(op: Any, args: tuple, convert: Convert) -> tuple:
    """Matmuls run in the 16-bit type. Norms raise their weights to fp32, and leave statistics alone."""
    name = op.overloadpacket.__name__
    if name in MATMULS or name in CELLS:
        return lower_operands(args, convert)
    low = _low_beside_fp32(args) if name in NORMS else None
    if low is None:
        return args
    data = 2 if name.endswith("_backward") else 1
    has_fp32_statistics = "batch" in name and any(getattr(arg, "dtype", None) is torch.float32 for arg in args[3:5])
    if args[data - 1].dtype is low and not has_fp32_statistics:
        return args
    raised = (convert(arg, torch.float32) if getattr(arg, "dtype", None) is low else arg for arg in args[data:])
    return (*args[:data], *raised)
