"""The weights of bitsandbytes: `Params4bit` and `Int8Params`."""

import importlib
from typing import Any

import torch

from zfx.quantized.format import Format, Parts, Unsupported

NOT_YET = "that isn't quantized yet: move the model to its device first, with .to(device)."


def _real(part: torch.Tensor) -> torch.Tensor:
    """These parameters can't wrap a tensor subclass."""
    return part if type(part) is torch.Tensor else part.clone()


class FourBit(Format):
    """NF4 or FP4 codes with a scale for each block. Under double quantization the scales are quantized in turn."""

    forward = "bitsandbytes.nn.modules.Linear4bit.forward"

    def __init__(self, weight: Any, module: Any) -> None:
        self._bnb = importlib.import_module("bitsandbytes")
        state = self._state_of(weight, module)
        if state is None:
            raise Unsupported(NOT_YET)
        if getattr(state, "packing_format_for_cpu", False):
            raise Unsupported(
                "that bitsandbytes has repacked for inference, as it does in eval mode on the CPU: "
                "compile the model before evaluating it."
            )
        self._outer = {key: getattr(state, key) for key in ("shape", "blocksize", "quant_type", "dtype")}
        self._inner = {key: getattr(state.state2, key) for key in ("blocksize", "dtype")} if state.nested else None
        blocks = f"{state.blocksize} and {state.state2.blocksize}" if state.nested else state.blocksize
        kind = f"bitsandbytes {state.quant_type} from {state.dtype} in blocks of {blocks}"
        super().__init__(kind, state.shape, self.parts_of(weight, module))

    @staticmethod
    def _state_of(weight: Any, module: Any) -> Any:
        return vars(weight).get("quant_state") or vars(module).get("quant_state")

    def parts_of(self, weight: Any, module: Any) -> Parts:
        state = self._state_of(weight, module)
        parts = {"data": weight.data, "absmax": state.absmax, "code": state.code}
        if state.nested:
            parts |= {"absmax2": state.state2.absmax, "code2": state.state2.code, "offset": state.offset}
        return parts

    def _state(self, parts: Parts) -> Any:
        new, nested = self._bnb.functional.QuantState, {}
        if self._inner:
            nested = {"offset": parts["offset"], "state2": new(parts["absmax2"], code=parts["code2"], **self._inner)}
        return new(parts["absmax"], code=parts["code"], **self._outer, **nested)

    def _parameter(self, data: torch.Tensor, state: Any) -> torch.Tensor:
        settings = {"blocksize": state.blocksize, "quant_type": state.quant_type, "compress_statistics": state.nested}
        return self._bnb.nn.Params4bit(data, False, state, quant_storage=data.dtype, bnb_quantized=True, **settings)

    def build(self, parts: Parts) -> torch.Tensor:
        parts = {name: _real(part) for name, part in parts.items()}
        return self._parameter(parts["data"], self._state(parts))

    def release(self, module: Any) -> None:
        # Repacking for the CPU's inference kernel would change the shape of a weight that is sharded.
        changes = {"quant_state": None, "support_avx512bf16_for_cpu": False}
        vars(module).update({name: value for name, value in changes.items() if name in vars(module)})

    def entries(self, name: str, words: torch.Tensor) -> dict[str, torch.Tensor]:
        weight: Any = self.unpack(words)
        return {name: weight.data} | {f"{name}.{k}": v for k, v in weight.quant_state.as_dict(packed=True).items()}

    def take(self, name: str, state: dict[str, Any]) -> torch.Tensor:
        data = state.pop(name)
        rest = {key: state.pop(key) for key in list(state) if key.startswith(f"{name}.")}
        return self._parameter(data, self._bnb.functional.QuantState.from_dict(rest, data.device)) if rest else data

    def multiply(
        self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, threshold: float, training: bool
    ) -> torch.Tensor:
        return self._bnb.matmul_4bit(x, parts["data"], quant_state=self._state(parts), bias=bias)

    def dequantize(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        return self._bnb.functional.dequantize_4bit(parts["data"], self._state(parts)).to(dtype)


class EightBit(Format):
    """LLM.int8(): a scale for each row. A module's first forward moves the scales from its weight to its `state`."""

    forward = "bitsandbytes.nn.modules.Linear8bitLt.forward"
    casts_input = False

    def __init__(self, weight: Any, module: Any) -> None:
        self._bnb = importlib.import_module("bitsandbytes")
        if weight.has_fp16_weights:
            raise Unsupported("with has_fp16_weights=True, which is quantized anew in each step: pass False.")
        if weight.dtype is not torch.int8 or self.parts_of(weight, module)["scales"] is None:
            raise Unsupported(NOT_YET)
        super().__init__("bitsandbytes int8", weight.shape, self.parts_of(weight, module))

    def parts_of(self, weight: Any, module: Any) -> Parts:
        scales: Any = getattr(vars(module).get("state"), "SCB", None) if weight.SCB is None else weight.SCB
        return {"data": weight.data, "scales": scales}

    def build(self, parts: Parts) -> torch.Tensor:
        data = _real(parts["data"])
        return self._bnb.nn.Int8Params(data, requires_grad=False, CB=data, SCB=_real(parts["scales"]))

    def release(self, module: Any) -> None:
        if isinstance(state := vars(module).get("state"), self._bnb.MatmulLtState):
            state.reset_grads()

    def entries(self, name: str, words: torch.Tensor) -> dict[str, torch.Tensor]:
        weight: Any = self.unpack(words)
        owner, by_rows = name.removesuffix("weight"), torch.tensor(0, dtype=torch.uint8)
        return {name: weight.data, f"{owner}SCB": weight.SCB, f"{owner}weight_format": by_rows}

    def take(self, name: str, state: dict[str, Any]) -> torch.Tensor:
        owner = name.removesuffix("weight")
        state.pop(f"{owner}weight_format", None)
        data, scales = state.pop(name), state.pop(f"{owner}SCB", None)
        return data if scales is None else self.build({"data": data, "scales": scales})

    def result_dtype(self, x: torch.Tensor, training: bool, autocast: torch.dtype | None) -> torch.dtype:
        """To train on the CPU the library uses `F.linear`. Its int8 kernel is narrowed only by a batch's outliers."""
        return autocast if autocast and training and x.device.type == "cpu" else x.dtype

    def multiply(
        self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, threshold: float, training: bool
    ) -> torch.Tensor:
        state = self._bnb.MatmulLtState(CB=parts["data"], SCB=parts["scales"])
        state.has_fp16_weights, state.is_training = False, training
        return self._bnb.matmul(x, parts["data"], state=state, threshold=threshold, bias=bias)

    def dequantize(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        return parts["data"].to(dtype).mul_(parts["scales"][:, None] * (1 / 127))
