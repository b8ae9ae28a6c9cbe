"""Loads and launches the CUDA kernels, through cuda-bindings."""

import ctypes
from collections.abc import Iterable
from typing import Any

from zfx.runtime.kernels import nvrtc
from zfx.runtime.kernels.interface import KernelError

THREADS = 256  # as in csrc/kernels.cu


class Module:
    """The kernels, loaded in a device's primary context, which is the one torch uses. It lasts as the process does."""

    def __init__(self, device_index: int, architecture: str, names: Iterable[str]) -> None:
        needed, _ = nvrtc.version()
        from cuda.bindings import driver

        self._driver = driver
        self._check("start the driver", driver.cuInit(0))
        supported = self._check("read the driver's version", driver.cuDriverGetVersion())
        if supported // 1000 < needed:
            raise KernelError(
                f"the NVIDIA driver supports CUDA {supported // 1000}.{supported % 1000 // 10}, too old for kernels "
                f"compiled by NVRTC {needed}. Update the driver, {nvrtc.USE_TORCH}."
            )
        image = nvrtc.cubin(architecture)
        device = self._check(f"find device {device_index}", driver.cuDeviceGet(device_index))
        self._context = self._check("open the device", driver.cuDevicePrimaryCtxRetain(device))
        self._check("enter the device's context", driver.cuCtxPushCurrent(self._context))
        try:
            module = self._check(f"load the kernels for {architecture}", driver.cuModuleLoadData(image))
            self._functions = {
                name: self._check(f"find {name}", driver.cuModuleGetFunction(module, name.encode())) for name in names
            }
        finally:
            driver.cuCtxPopCurrent()

    def launch(self, name: str, blocks: int, stream: int, arguments: bytes) -> None:
        """Queue a kernel whose one parameter is the struct `arguments`. The driver copies it before returning."""
        driver = self._driver
        parameters = ctypes.c_char_p(arguments)  # its address is that of an array of one pointer
        # The calling thread may have no context, or another device's, and stream 0 means that of the current one.
        self._check("enter the device's context", driver.cuCtxPushCurrent(self._context))
        try:
            result = driver.cuLaunchKernel(
                self._functions[name], blocks, 1, 1, THREADS, 1, 1, 0, stream, ctypes.addressof(parameters), 0
            )
        finally:
            driver.cuCtxPopCurrent()
        self._check(f"launch {name}", result)

    def _check(self, action: str, result: tuple[Any, ...]) -> Any:
        status = result[0]
        if status != self._driver.CUresult.CUDA_SUCCESS:
            _, text = self._driver.cuGetErrorString(status)
            raise KernelError(
                f"CUDA could not {action}: {status.name} ({(text or b'no description').decode()}). The fault may be an "
                f"earlier kernel's; CUDA_LAUNCH_BLOCKING=1 shows whose. Run `zfx doctor`, {nvrtc.USE_TORCH}."
            )
        return result[-1]
