"""A linear layer with a packed weight, as one op forward and one backward. Each runs the library's own kernels.

Backward needs only the packed words, so no dequantized weight is saved. The layers' own forwards can't be traced: they
keep the weight in attributes, and LLM.int8() makes shapes that depend on data.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from zfx.quantized.format import Format

_FORMATS: dict[str, Format] = {}


def register(weight_format: Format) -> str:
    """Gives the name by which an op knows it."""
    _FORMATS.setdefault(weight_format.description, weight_format)
    return weight_format.description


def _autocast(x: Tensor, dtype: torch.dtype | None) -> Any:
    """To this dtype or not at all, whatever the caller's is: a compiled graph runs outside it."""
    if dtype is None and not torch.is_autocast_enabled(x.device.type):
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, dtype, enabled=dtype is not None, cache_enabled=False)


@torch.library.custom_op("zfx::quantized_linear", mutates_args=())
def quantized_linear(
    x: Tensor,
    words: Tensor,
    bias: Tensor | None,
    threshold: float,
    train: bool,
    name: str,
    autocast: torch.dtype | None = None,
) -> Tensor:
    """`x` is a matrix. A column with a value above a positive `threshold` is an outlier, for LLM.int8()."""
    weight = _FORMATS[name]
    dtype = weight.result_dtype(x, train, autocast)
    if not len(x):
        return x.new_empty(0, weight.shape[0], dtype=dtype)
    with torch.no_grad(), _autocast(x, autocast):
        bias = None if bias is None else bias.to(x.dtype)
        return weight.multiply(x, weight.split(words), bias, threshold, train).to(dtype).contiguous().detach()


@torch.library.custom_op("zfx::quantized_linear_backward", mutates_args=())
def quantized_linear_backward(gradient: Tensor, words: Tensor, name: str) -> Tensor:
    weight = _FORMATS[name]
    with torch.no_grad(), _autocast(gradient, None):
        return gradient @ weight.dequantize(weight.split(words), gradient.dtype)


@quantized_linear.register_fake
def _(
    x: Tensor,
    words: Tensor,
    bias: Tensor | None,
    threshold: float,
    train: bool,
    name: str,
    autocast: torch.dtype | None = None,
) -> Tensor:
    outputs, inputs = _FORMATS[name].shape
    if x.shape[1] != inputs:
        raise RuntimeError(f"A quantized layer with {inputs} input features is given {x.shape[1]}.")
    return x.new_empty(x.shape[0], outputs, dtype=_FORMATS[name].result_dtype(x, train, autocast))


@quantized_linear_backward.register_fake
def _(gradient: Tensor, words: Tensor, name: str) -> Tensor:
    return gradient.new_empty(gradient.shape[0], _FORMATS[name].shape[1])


def _save_weight(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.format_name = next(item for item in inputs if isinstance(item, str))
    ctx.dtypes = [getattr(inputs[position], "dtype", None) for position in (0, 2)]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    wants_x, _, wants_bias = (*ctx.needs_input_grad, False)[:3]
    (words,), (x_dtype, bias_dtype) = ctx.saved_tensors, ctx.dtypes
    of_x = quantized_linear_backward(gradient.to(x_dtype), words, ctx.format_name) if wants_x else None
    return of_x, None, gradient.sum(0, dtype=bias_dtype) if wants_bias else None, None, None, None, None


def _double_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return quantized_linear(gradient, *ctx.saved_tensors, None, 0.0, True, ctx.format_name), None, None


quantized_linear.register_autograd(_backward, setup_context=_save_weight)
quantized_linear_backward.register_autograd(_double_backward, setup_context=_save_weight)
QUANTIZED_MATMULS = (torch.ops.zfx.quantized_linear.default, torch.ops.zfx.quantized_linear_backward.default)


def linear_layer(module: Any, x: Tensor, words: Tensor, name: str) -> Tensor:
    """The forward of `Linear4bit`, `Linear8bitLt` or `Linear`. A trace watches it, and so guards these settings."""
    kind = x.device.type
    autocast = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
    threshold = float(getattr(getattr(module, "state", None), "threshold", 0.0))
    rows, is_cast = x.reshape(-1, x.shape[-1]), _FORMATS[name].casts_input
    if is_cast:
        rows, autocast = rows.to(autocast or getattr(module, "compute_dtype", None) or x.dtype), None
    result = torch.ops.zfx.quantized_linear.default(
        rows, words, module.bias, threshold, module.training, name, autocast
    )
    result = result.view(*x.shape[:-1], result.shape[-1])
    return result.to(x.dtype) if is_cast else result
