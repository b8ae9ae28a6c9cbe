"""Whole weights that live in temporary files, and take memory only while they are used.

The kernel brings a page back whenever anything reads it, be that an op, NumPy or a data pointer. So values are right
whatever touches them, and on whichever ranks: this module only decides when pages are let go.
"""

import copy
import ctypes
import mmap
import os
import tempfile
import weakref
from collections import deque
from pathlib import Path
from typing import Any

import torch

from zfx import torch_private
from zfx.options import readable_size
from zfx.parameters.sharded import user_attributes
from zfx.runtime.memory.disk import DiskError

SMALLEST_PAGED = 64 << 10
"""A process may have only some 65,000 mappings."""
KEPT_RESIDENT = 16 << 20

_LIBC = ctypes.CDLL(None)
_LIBC.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_GET_DATA, _SET_DATA = (getattr(torch.Tensor.data, way) for way in ("__get__", "__set__"))
_ALIASING = {_GET_DATA, torch.Tensor.detach, torch.detach}

_resident: "weakref.WeakValueDictionary[int, torch.UntypedStorage]" = weakref.WeakValueDictionary()
"""The files that ops have touched since their pages were last let go."""
_waiting: deque[torch.Tensor] = deque(maxlen=4)
"""Parameters that can't move to a file yet, since another tensor shares their memory."""


class Paged(torch.Tensor):
    """A parameter, or its `.data`, that notes each use. What is computed from it is an ordinary tensor."""

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True, **attributes: Any) -> Any:
        """Loaders replace a parameter with `type(old)(values, **vars(old))`."""
        return torch.nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        # Another subclass, such as a compiled model's weight, decides what the op means.
        if others := tuple(kind for kind in types if kind not in (Paged, torch.Tensor, torch.nn.Parameter)):
            return others[0].__torch_function__(func, others, args, kwargs)
        with torch_private.without_torch_function():
            if func not in _ALIASING and getattr(func, "__name__", "") != "__get__":
                _move_waiting()
                _note_use(*_paged_in([*args, *(kwargs or {}).values()]))
            result = func(*args, **(kwargs or {}))
            if func in _ALIASING and type(result) is torch.Tensor:
                result.__class__ = Paged
            elif func == _SET_DATA and isinstance(args[0], torch.nn.Parameter):
                _waiting.append(args[0])
        return result

    def plain(self) -> torch.Tensor:
        """An ordinary tensor or parameter on the same memory."""
        with torch_private.without_torch_function():
            values = self.detach()
            _note_use(values)
            if isinstance(self, torch.nn.Parameter):
                return torch.nn.Parameter(values, self.requires_grad)
            return values.requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.plain()
        vars(plain).update(user_attributes(self))
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copied = copy.deepcopy(self.plain(), memo)
        if isinstance(copied, torch.nn.Parameter):
            page(copied)
        return copied


def _paged_in(values: Any) -> list[torch.Tensor]:
    if type(values) in (tuple, list):
        return [tensor for value in values for tensor in _paged_in(value)]
    return [values] if isinstance(values, Paged) else []


def page(parameter: Any) -> None:
    """Turns a plain parameter on the host into a `Paged` one, in place. Any other is left as it is."""
    if type(parameter) not in (torch.nn.Parameter, Paged):
        return
    with torch_private.without_torch_function():
        if parameter.is_cpu and parameter.layout is torch.strided and not parameter.is_quantized:
            parameter.__class__ = Paged
            torch_private.mark_as_parameter(parameter)
            _waiting.append(parameter)
            _move_waiting()


def paged_copy(tensor: torch.Tensor) -> torch.Tensor:
    copied = torch.nn.Parameter(tensor.detach().to("cpu", copy=True), requires_grad=False)
    page(copied)
    return copied


def _move_waiting() -> None:
    for _ in range(len(_waiting)):
        parameter = _waiting.popleft()
        if type(parameter) is not Paged or not parameter.is_cpu:
            continue
        old = parameter.untyped_storage()
        if old.nbytes() < SMALLEST_PAGED or old.is_shared():
            continue
        if torch_private.shares_storage(parameter):
            _waiting.append(parameter)
            continue
        with torch.inference_mode(parameter.is_inference()):
            moved = torch.empty(0, dtype=parameter.dtype, device="cpu")
            parameter.data = moved.set_(_to_file(old), parameter.storage_offset(), parameter.shape, parameter.stride())
        del old
        if hasattr(_LIBC, "malloc_trim"):  # glibc would keep each freed weight, between small blocks that live on.
            _LIBC.malloc_trim(0)
        _note_use(parameter)


def _to_file(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """The file loses its name at once, so nothing is left behind however the process ends."""
    folder, nbytes = _folder(), storage.nbytes()
    try:
        with tempfile.NamedTemporaryFile(prefix="zfx-init-", dir=folder) as file:
            # Unlike a write through the mapping, this reports a full disk.
            file.write((ctypes.c_char * nbytes).from_address(storage.data_ptr()))
            file.flush()
            return torch.UntypedStorage.from_file(file.name, shared=True, nbytes=nbytes)  # type: ignore[return-value]
    except OSError as error:
        raise DiskError(
            f"zero.Init can't keep a weight of {readable_size(nbytes)} in {folder}: {error.strerror}. "
            "Set TMPDIR to a larger local disk, or build the model on the meta device."
        ) from error


def _folder() -> str:
    """Many systems keep /tmp in memory, where a file would save nothing."""
    usual = tempfile.gettempdir()
    if usual == "/tmp" and os.access("/var/tmp", os.W_OK) and os.path.exists("/proc/mounts"):
        return "/var/tmp" if " /tmp tmpfs " in Path("/proc/mounts").read_text() else usual
    return usual


def _note_use(*tensors: torch.Tensor) -> None:
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
    used = {id(storage): storage for storage in storages if storage.filename is not None}
    _resident.update(used)
    if sum(storage.nbytes() for storage in _resident.values()) > KEPT_RESIDENT:
        for key, storage in list(_resident.items()):
            if key not in used and _resident.pop(key, None) is not None:
                # A shared mapping keeps its values, written or not.
                _LIBC.madvise(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)
