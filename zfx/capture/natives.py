"""Which functions that are written in C are pure: their result follows from their arguments, and only those change.

Any other one ends the trace, since nobody can tell what it reads.
"""

import itertools
import operator
import re
import types
import weakref
from typing import Any, NamedTuple

import numpy
import torch

from zfx import torch_private
from zfx.capture.kinds import (
    BOUND_NATIVES,
    MEMOIZED,
    NATIVE_METHODS,
    NUMPY_FUNCTIONS,
    SLOTS,
    TUPLE_FIELD,
    Kind,
    is_mutable,
    kind_of,
    native_base,
)
from zfx.capture.untraceable import Untraceable


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PURE_MODULES = _names(
    "math cmath _operator _functools _collections _abc _bisect _heapq _struct _string _json unicodedata _typing _codecs"
)
PURE_FUNCTIONS = {
    "builtins": _names(
        """__build_class__ abs all any ascii bin callable chr divmod format hash hex id isinstance issubclass iter
        len max min next oct ord pow repr round sorted sum"""
    ),
    "sys": _names("intern exc_info exception"),
    "posix": _names("fspath"),
    "_thread": _names("allocate_lock"),
    "_warnings": _names("warn"),
    "torch._C": _names("_log_api_usage_once _infer_size _remove_obj_from_tls _add_docstr"),
    "torch._C._distributed_c10d": _names("rank size"),
}
PURE_CLASSES = {
    *(
        enumerate,
        zip,
        map,
        filter,
        reversed,
        super,
        operator.itemgetter,
        weakref.ref,
        native_base(torch.autograd.Variable),
    ),
    *(cls for cls in vars(itertools).values() if isinstance(cls, type)),
    *torch_private.DISPATCH_SCOPES,
}
# The methods of a class that keeps its state in plain sight are pure, except where they are listed here.
PURE_METHODS = {
    torch.Generator: _names("get_state set_state"),
    MEMOIZED: _names("__get__"),
    **dict.fromkeys((*SLOTS, TUPLE_FIELD, property), _names("")),
}
NEVER_PURE = _names("__subclasses__ __dir__ is_inference call tofile dump fromfile load save savez loadtxt locked")

TENSOR_MEMORY = _names("data_ptr const_data_ptr untyped_storage storage_offset is_set_to numpy tolist")
TENSOR_MODULES = _names("torch torch._C._nn torch._C._linalg torch._C._fft torch._C._special")
BESIDE_ATEN = _names(
    """asarray bfloat16 bool byte cdouble cfloat char double float from_numpy half int long ndimension nelement new
    new_tensor short spmm type _parse_to _is_view"""
)
SWITCH = re.compile(r"_?(cuda_|xpu_|mps_|accelerator_)?(is|get|has|are|len)(_|[A-Z]).*|.*_enabled")
"""The names of torch's functions that only tell of a process-wide setting."""


class Native(NamedTuple):
    home: Any
    """A module's name, or the class that has the method."""
    name: str
    receiver: tuple[Any, ...]
    """The object that it is bound to, if any."""


def describe(function: Any) -> Native:
    name = getattr(function, "__name__", type(function).__name__)
    if type(function) in NATIVE_METHODS:
        return Native(function.__objclass__, name, ())
    owner = function.__self__ if type(function) in BOUND_NATIVES else None
    if owner is None or getattr(function, "__module__", None):
        module = "numpy" if isinstance(function, NUMPY_FUNCTIONS) else getattr(function, "__module__", None)
        return Native(module or "", name, ())
    classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    wanted = function.__qualname__.rpartition(".")[0] if type(function) is types.MethodWrapperType else None
    homes = (cls for cls in classes if name in vars(cls) and native_base(cls) is cls and wanted in (None, cls.__name__))
    return Native(next(homes, type(owner)), name, (owner,))


def is_switch(native: Native) -> bool:
    is_torchs = isinstance(native.home, str) and native.home.split(".")[:2] in (["torch"], ["torch", "_C"])
    return is_torchs and not _is_tensor_op(native) and "set" not in native.name and bool(SWITCH.fullmatch(native.name))


def _is_tensor_op(native: Native) -> bool:
    if native.home not in TENSOR_MODULES and native.home is not torch_private.TensorBase:
        return False
    is_known = native.name[:2] == "__" or native.name in BESIDE_ATEN or torch_private.is_aten_name(native.name)
    return is_known and native.name not in TENSOR_MEMORY


def _is_numpys(module: str) -> bool:
    return module.split(".")[0] == "numpy" and not module.startswith("numpy.random")


def is_pure(native: Native) -> bool:
    home, name = native.home, native.name
    if name in NEVER_PURE:
        return False
    if _is_tensor_op(native):
        return True
    if isinstance(home, str):
        return _is_numpys(home) or home in PURE_MODULES or name in PURE_FUNCTIONS.get(home, ())
    if home in PURE_METHODS:
        return name in PURE_METHODS[home]
    if home in PURE_CLASSES or home is re.Match or _is_numpys(home.__module__):
        return True
    is_iterator = home.__module__ == "builtins" and not is_mutable(home) and hasattr(home, "__next__")
    return is_iterator or (home is not torch_private.TensorBase and kind_of(home) is not Kind.OPAQUE)


def is_pure_class(cls: type) -> bool:
    """Whether making an instance is."""
    base = native_base(cls)
    if base in (torch.Generator, numpy.datetime64):
        return False
    is_plain = kind_of(base) not in (Kind.OPAQUE, Kind.TENSOR)
    return is_plain or base in PURE_CLASSES or makes_tensors(cls) or _is_numpys(base.__module__)


def makes_tensors(cls: Any) -> bool:
    return cls is torch.Tensor or type(cls) is type(torch.FloatTensor)


def refusal(native: Native, gets_tensors: bool = False) -> Untraceable:
    home = native.home if isinstance(native.home, str) else f"{native.home.__module__}.{native.home.__name__}"
    if native.name in ("numpy", "tolist"):
        return Untraceable("reads a tensor's values in Python")
    if native.name in TENSOR_MEMORY:
        return Untraceable(f"takes a tensor's memory, as a kernel from outside torch does ({native.name})")
    if "random" in home:
        return Untraceable("draws random numbers in Python")
    if "distributed" in home:
        return Untraceable("communicates with other ranks")
    if "Generator" in home:
        return Untraceable("seeds torch's random generator, or has one of its own")
    # It may be one-off work, such as a first message.
    name = f"{home}.{native.name}".removeprefix("builtins.").lstrip(".")
    return Untraceable(f"calls {name}()", may_pass=True, is_kernel=gets_tensors and home != "builtins")
