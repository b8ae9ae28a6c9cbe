"""Compiles csrc/kernels.cu with NVRTC, which needs neither nvcc nor a GPU, and keeps the result on disk.

It takes only NVRTC and cuda-bindings, on which torch's CUDA builds depend, so the kernels need no further package.
"""

import contextlib
import hashlib
import logging
import os
import re
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from zfx import csrc
from zfx.errors import OptionError
from zfx.runtime.kernels.interface import KernelError, Unavailable

INSTALL = "install the extra: pip install 'zfx[cuda]'"
USE_TORCH = "or set ZFX_KERNELS=torch to use torch's slower ops"
OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v")


class Build(NamedTuple):
    cubin: bytes
    ptx: str
    log: str
    """With ptxas's statistics."""


def version() -> tuple[int, int]:
    """NVRTC's version. Raises `Unavailable` if it or its bindings are missing."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:  # the last two: the bindings are there, the library is not
        raise Unavailable(f"cuda-bindings or NVRTC does not load ({str(error).strip()}); {INSTALL}") from None
    return major, minor


def build(architecture: str) -> Build:
    """For an architecture such as "sm_90"."""
    check_architecture(architecture)
    major, minor = version()
    from cuda.bindings import nvrtc

    def output(size_of: Any, read: Any) -> bytes:
        data = bytearray(size_of(program)[1])
        read(program, data)
        return bytes(data)

    options = [*OPTIONS, f"--gpu-architecture={architecture}", f"--include-path={csrc.FOLDER}"]
    _, program = nvrtc.nvrtcCreateProgram((csrc.FOLDER / "kernels.cu").read_bytes(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))
        log = output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise KernelError(
                f"NVRTC {major}.{minor} could not compile the kernels for {architecture}. Install an NVRTC that "
                f"supports this architecture, {USE_TORCH}. The log:\n{status.name}\n{log}"
            )
        ptx = output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode()
        return Build(output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), ptx, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "zfx" / "kernels"


def cubin(architecture: str) -> bytes:
    """As `build`, through the disk cache. Entries appear atomically, so ranks may start at once."""
    check_architecture(architecture)
    key = hashlib.sha256(repr((version(), OPTIONS, csrc.digest(".cu", ".h"))).encode()).hexdigest()
    path = cache_folder() / f"{architecture}-{key}"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:-4] and entry == _sealed(entry[:-4]):  # The driver would read past the end of a truncated image.
            return entry[:-4]
    code = build(architecture).cubin
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, path.name).write_bytes(_sealed(code))
            Path(scratch, path.name).replace(path)
    except OSError as error:
        logging.getLogger("zfx").warning(
            "Can't cache the CUDA kernels (%s), so each start compiles them. Set XDG_CACHE_HOME to a writable folder.",
            error,
        )
    return code


def _sealed(code: bytes) -> bytes:
    return code + zlib.crc32(code).to_bytes(4)


def check_architecture(architecture: str) -> None:
    if not re.fullmatch(r"sm_\d{2,3}[af]?", architecture):
        raise OptionError(f"{architecture!r} is not a CUDA architecture; write it like sm_90")
