"""What the CPU and CUDA backends share: choosing a kernel, and packing its arguments as csrc/arguments.h has them."""

import struct
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from zfx.errors import OptionError
from zfx.runtime.kernels.rules import Adam8Rule, AdamRule, Rule
from zfx.runtime.kernels.table import Table
from zfx.runtime.kernels.torch_ops import TorchKernels

TILE = 8192  # the most elements in a tile: the work of a CUDA block, and the unit in which norms are summed
FORMATS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
FORMAT_CODES = {dtype: code for code, dtype in enumerate(FORMATS)}

# Every kernel takes WORK, followed by one of the others.
WORK = struct.Struct("PqPP")
COMBINE = struct.Struct("PPPqqPdq")
QUANTIZE = struct.Struct("PqqP")
DEQUANTIZE = struct.Struct("PqqPPdq")
NORM = struct.Struct("P")
ADAM = struct.Struct("PP3PPqPPP4d2q")
ADAM8 = struct.Struct(ADAM.format + "2P")
SGD = struct.Struct("PP3PPqPPP3d2q")

LAYOUTS = {
    **{f"combine_{source}_{target}": COMBINE for source in FORMATS.values() for target in FORMATS.values()},
    **{f"quantize_{source}": QUANTIZE for source in FORMATS.values()},
    "requantize": QUANTIZE,
    **{f"dequantize_{target}": DEQUANTIZE for target in FORMATS.values()},
    **{f"norm_{source}": NORM for source in FORMATS.values()},
    **{f"adam_{grad}": ADAM for grad in FORMATS.values()},
    **{f"adam8_{grad}": ADAM8 for grad in FORMATS.values()},
    **{f"sgd_{grad}": SGD for grad in FORMATS.values()},
}


def address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    pointer = tensor.data_ptr()
    if pointer <= tensor.storage_offset() * tensor.itemsize and tensor.numel():
        raise OptionError(
            f"a kernel was given a {type(tensor).__name__} with no memory of its own; pass a plain tensor whose "
            "storage has not been freed"
        )
    return pointer


class CompiledKernels(TorchKernels):
    """Calls with a dtype that has no kernel fall through to torch's ops."""

    @abstractmethod
    def _run(self, kernel: str, table: Table, arguments: bytes, norm: int) -> None:
        """Run `kernel` on WORK + `arguments`. `norm` is the address that receives the sum of squares, or 0."""

    def _combine(
        self,
        table: Table,
        source: Tensor,
        target: Tensor,
        parts: Tensor | None,
        scale: float,
        scale_by: Tensor | None,
        add: bool,
        norm: Tensor | None,
    ) -> None:
        read, written = FORMATS.get(source.dtype), FORMATS.get(target.dtype)
        if not (read and written):
            return super()._combine(table, source, target, parts, scale, scale_by, add, norm)
        count, stride = (0, 0) if parts is None else parts.shape
        arguments = COMBINE.pack(
            address(source), address(target), address(parts), count, stride, address(scale_by), scale, add
        )
        self._run(f"combine_{read}_{written}", table, arguments, address(norm))

    def _quantize(self, table: Table, source: Tensor, blocks: Tensor) -> None:
        kernel = "requantize" if source.ndim == 3 else f"quantize_{FORMATS[source.dtype]}"
        count, stride = source.shape[:2] if source.ndim == 3 else (0, 0)
        self._run(kernel, table, QUANTIZE.pack(address(source), count, stride, address(blocks)), 0)

    def _dequantize(
        self,
        table: Table,
        parts: Tensor,
        target: Tensor,
        scale: float,
        scale_by: Tensor | None,
        add: bool,
        norm: Tensor | None,
    ) -> None:
        arguments = DEQUANTIZE.pack(address(parts), *parts.shape[:2], address(target), address(scale_by), scale, add)
        self._run(f"dequantize_{FORMATS[target.dtype]}", table, arguments, address(norm))

    def _squared_norm(self, table: Table, source: Tensor, out: Tensor) -> None:
        read = FORMATS.get(source.dtype)
        if not read:
            return super()._squared_norm(table, source, out)
        self._run(f"norm_{read}", table, NORM.pack(address(source)), address(out))

    def _update(
        self,
        rule: Rule,
        table: Table,
        master: Tensor,
        grad: Tensor,
        moments: Sequence[Tensor],
        weight: Tensor | None,
        steps: Tensor,
        lr: Tensor,
        control: Tensor,
        floors: Sequence[Tensor] = (),
    ) -> None:
        read, weight_format = FORMATS.get(grad.dtype), 0 if weight is None else FORMAT_CODES.get(weight.dtype)
        if master.dtype != torch.float32 or not read or weight_format is None:
            return super()._update(rule, table, master, grad, moments, weight, steps, lr, control, floors)
        state = (address(master), address(grad), *map(address, moments), *(0,) * (3 - len(moments)))
        shared = (*state, address(weight), weight_format, address(steps), address(lr), address(control))
        if isinstance(rule, AdamRule):
            constants = (rule.beta1, rule.beta2, rule.eps, rule.weight_decay, rule.decoupled, rule.maximize)
            kernel = f"adam8_{read}" if isinstance(rule, Adam8Rule) else f"adam_{read}"
            self._run(kernel, table, LAYOUTS[kernel].pack(*shared, *constants, *map(address, floors)), 0)
        else:
            arguments = SGD.pack(
                *shared, rule.momentum, rule.dampening, rule.weight_decay, rule.nesterov, rule.maximize
            )
            self._run(f"sgd_{read}", table, arguments, 0)
