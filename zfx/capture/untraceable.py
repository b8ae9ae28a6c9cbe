"""Why some code has to run eagerly."""

import functools
import importlib.util
import os
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType

import networkx
import numpy
import sympy
import torch


def _folders(*packages: ModuleType) -> tuple[str, ...]:
    return tuple(os.path.dirname(package.__file__ or "") + os.sep for package in packages)


# In a checkout these lie side by side.
_ZFX_SPECS = [importlib.util.find_spec(name) for name in ("zfx", "zfx.runtime", "zfx.passes")]
ZFX_FOLDERS = tuple(os.path.dirname(spec.origin or "") + os.sep for spec in _ZFX_SPECS if spec)
ZFX_MODELS = tuple(f"{ZFX_FOLDERS[0]}{name}{os.sep}" for name in ("cli/demo", "testing"))
LIBRARY_FOLDERS = _folders(torch, sympy, numpy, networkx)
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
Site = tuple[CodeType, int]
"""An instruction."""


@dataclass(frozen=True)
class Opaque:
    module: str
    reason: str
    source: str = ""
    """The file and line, where known."""

    def __str__(self) -> str:
        return f"{self.module or 'the root'} {self.reason}" + (f" ({self.source})" if self.source else "")


class Postponed(Opaque):
    """Compiling can't be afforded for now, so the modules that it calls aren't compiled in its place."""


class Untraceable(BaseException):
    """Ends a trace. It isn't an Exception, so that the model's own handlers let it through."""

    def __init__(self, reason: str, source: str = "", *, may_pass: bool = False, is_kernel: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.source = reason, source
        self.may_pass = may_pass
        """The cause may be one-off work, such as filling a cache."""
        self.is_kernel = is_kernel
        """The cause is a function from outside torch that was handed tensors."""
        self.module: str | None = None


def is_zfx_file(filename: str) -> bool:
    return filename.startswith(ZFX_FOLDERS) and not filename.startswith(ZFX_MODELS)


@functools.cache
def is_user_file(filename: str) -> bool:
    """Anything but torch, zfx and the standard library. Model libraries count as the user's."""
    if filename.startswith((*LIBRARY_FOLDERS, "<frozen")) or is_zfx_file(filename):
        return False
    return not filename.startswith(STANDARD_LIBRARY) or "site-packages" in filename


def user_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first line of user code among `frames`."""
    for frame, line in frames:
        if is_user_file(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{line}"
    return ""


def source_of(site: Site | None) -> str:
    if site is None:
        return ""
    code, offset = site
    return f"{code.co_filename}:{next(line for _, end, line in code.co_lines() if offset < end and line)}"


def line_of(error: BaseException) -> str:
    return user_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]
