"""The CUDA kernels, queued on torch's current stream. No call waits for the device."""

from abc import abstractmethod

import torch
from torch import Tensor

from zfx import torch_private
from zfx.runtime.kernels.compiled import LAYOUTS, TILE, WORK, CompiledKernels, address
from zfx.runtime.kernels.driver import Module
from zfx.runtime.kernels.interface import Unavailable
from zfx.runtime.kernels.table import Table

KERNEL_NAMES = (*LAYOUTS, "finish_norm")


class GridKernels(CompiledKernels):
    """The launches that make up a call, apart from the device that runs them."""

    @abstractmethod
    def _current_stream(self) -> int: ...

    @abstractmethod
    def _upload(self, tiles: Tensor) -> Tensor: ...

    @abstractmethod
    def _launch(self, kernel: str, blocks: int, stream: int, arguments: bytes) -> None: ...

    def _run(self, kernel: str, table: Table, arguments: bytes, norm: int) -> None:
        # The tiles and the scratch are allocated on the one stream that uses them. So no event is needed, and the
        # caching allocator can hand their memory only to work queued after these kernels.
        stream = self._current_stream()
        key = (self.device, stream)
        tiles = table.forms.get(key)
        if tiles is None:
            tiles = table.forms.setdefault(key, self._upload(torch.from_numpy(table.split(TILE))))
        count = tiles.shape[0]
        sums = torch.empty(count, dtype=torch.float64, device=self.device) if norm else None
        work = WORK.pack(address(tiles), count, norm, address(sums))
        if count:
            self._launch(kernel, count, stream, work + arguments)
        if norm:
            self._launch("finish_norm", 1, stream, work)


class CudaKernels(GridKernels):
    def __init__(self, device: torch.device) -> None:
        if torch.version.hip:
            raise Unavailable("zfx has no kernels for ROCm")
        major, minor = torch.cuda.get_device_capability(device)
        architecture = f"sm_{major}{minor}"
        super().__init__(device, f"CUDA ({architecture}, NVRTC)")
        self._module = Module(device.index, architecture, KERNEL_NAMES)

    def _current_stream(self) -> int:
        return torch_private.stream_handle(self.device.index)

    def _upload(self, tiles: Tensor) -> Tensor:
        # A copy from pageable memory may wait for the stream. torch holds a pinned block until its copy is done.
        return tiles.pin_memory().to(self.device, non_blocking=True)

    def _launch(self, kernel: str, blocks: int, stream: int, arguments: bytes) -> None:
        self._module.launch(kernel, blocks, stream, arguments)
