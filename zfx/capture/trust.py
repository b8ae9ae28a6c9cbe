"""Which Python code is watched during a trace. All of it is, but for what is listed here as known to be pure."""

import functools
import os
import sysconfig
from enum import Enum, auto
from types import CodeType

import sympy
import torch

import zfx
from zfx.capture.untraceable import is_user_file


class Trust(Enum):
    USER = auto()
    LAYER = auto()
    """torch's code that reads a model's settings. It is watched whoever calls it."""
    UTILITY = auto()
    """It is watched when watched code calls it."""
    PURE = auto()
    """It reads only its arguments. Whatever it calls back is watched."""
    TRANSPARENT = auto()
    """It only hands its arguments on."""
    SEALED = auto()
    """Like PURE, and nothing beneath it is watched."""
    IMPORT = auto()
    """Like SEALED, and it runs on real tensors."""
    REFUSED = auto()


def _under(folder: str, trust: Trust, places: str) -> dict[str, Trust]:
    """Without `places`, the whole folder."""
    return {os.path.join(folder, place): trust for place in places.split() or [""]}


_TORCH, _ZFX, _SYMPY = (os.path.dirname(package.__file__ or "") for package in (torch, zfx, sympy))
_STANDARD = sysconfig.get_path("stdlib")
# Each key begins "path:qualified name", and the first that fits counts.
_RULES = (
    _under(_TORCH, Trust.REFUSED, "_dynamo/eval_frame.py:_TorchDynamoContext.__call__.<locals>.compile_wrapper")
    | _under(_TORCH, Trust.TRANSPARENT, "_compile.py _dynamo/eval_frame.py")
    | _under(_TORCH, Trust.SEALED, "_subclasses/ fx/experimental/ utils/_sympy/ __init__.py:Sym __init__.py:sym_")
    | _under(_TORCH, Trust.SEALED, "__init__.py:_check cuda/nvtx.py cuda/__init__.py:is_bf16_supported")
    | _under(_TORCH, Trust.SEALED, "cuda/__init__.py:get_device_capability cuda/__init__.py:get_device_name")
    # Once torch.compile has run, each new module is noted there.
    | _under(_TORCH, Trust.SEALED, "_dynamo/mutation_guard.py:GenerationTracker _dynamo/utils.py:ExactWeakKey")
    | _under(
        _TORCH,
        Trust.PURE,
        """autograd/ amp/ cuda/amp/ cpu/amp/ _ops.py _library/ _functorch/ _dynamo/_trace_wrapped_higher_order_op.py
        utils/checkpoint.py utils/hooks.py:BackwardHook utils/hooks.py:RemovableHandle.__init__
        _tensor.py:Tensor.register_hook nn/attention/__init__.py backends/cuda/__init__.py:sdp_kernel""",
    )
    # Caches mark their tensors for CUDA graphs, which changes no result.
    | _under(_TORCH, Trust.PURE, "_dynamo/decorators.py:mark_static_address")
    # A default device is a mode that passes each call on. All other modes are refused where they are entered.
    | _under(_TORCH, Trust.TRANSPARENT, "utils/_device.py:DeviceContext.__torch_function__")
    | _under(_TORCH, Trust.TRANSPARENT, "overrides.py:_pop_mode_temporarily")
    | _under(_TORCH, Trust.LAYER, "nn/ distributions/ optim/ ao/")
    | _under(_SYMPY, Trust.SEALED, "")
    | _under(_STANDARD, Trust.UTILITY, "warnings.py:deprecated _py_warnings.py:deprecated")
    | _under(_STANDARD, Trust.SEALED, "warnings.py _py_warnings.py inspect.py:signature")
    | _under(_STANDARD, Trust.SEALED, "typing.py:_tp_cache typing.py:_generic_class_getitem")
    | _under(_STANDARD, Trust.PURE, "re/")
    | _under(_STANDARD, Trust.REFUSED, "queue.py")
    | _under(_STANDARD, Trust.IMPORT, "importlib/__init__.py")
    | {"<frozen importlib": Trust.IMPORT}
    # isinstance runs it only the first time that it meets a class.
    | {"<frozen _collections_abc>:_check_methods": Trust.SEALED}
    | _under(_ZFX, Trust.TRANSPARENT, "capture/")
    | _under(_ZFX, Trust.LAYER, "quantized/linear.py:linear_layer")
    | _under(_ZFX, Trust.SEALED, "engine/wrappers.py:_refuse_ddp")
    | _under(_ZFX, Trust.IMPORT, "integrations/deepspeed/stand_in/modules.py")
    | _under(_ZFX, Trust.PURE, "access/gathering.py integrations/deepspeed/zero.py")
    | _under(_ZFX, Trust.PURE, "integrations/deepspeed/stand_in/sharding.py:GatheredParameters")
)


@functools.lru_cache(maxsize=4096)
def _trust(filename: str, name: str) -> Trust:
    place = f"{filename}:{name}"
    listed = next((trust for start, trust in _RULES.items() if place.startswith(start)), None)
    return listed or (Trust.USER if is_user_file(filename) else Trust.UTILITY)


def trust_in(code: CodeType) -> Trust:
    return _trust(code.co_filename, code.co_qualname)
