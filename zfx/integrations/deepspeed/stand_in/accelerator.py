"""`deepspeed.get_accelerator()`: torch's module for the device, under DeepSpeed's names."""

import functools
import os
import resource
from typing import Any

import torch

from zfx.integrations.deepspeed.remedies import UnsupportedName, unsupported


class Accelerator:
    """CUDA's. What it doesn't define is `torch.cuda`'s."""

    _name, _backend = "cuda", "nccl"

    def __getattr__(self, name: str) -> Any:
        if not hasattr(module := torch.get_device_module(self._name), name):
            raise UnsupportedName(unsupported(f"deepspeed.get_accelerator().{name}"))
        return getattr(module, name)

    def device_name(self, device_index: int | None = None) -> str:
        return self._name if device_index is None or self._name == "cpu" else f"{self._name}:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return self._backend

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._name

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *([torch.bfloat16] if self.is_bf16_supported() else [])]

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._name == "cpu" else tensor.pin_memory()

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1]

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0]


class CpuAccelerator(Accelerator):
    """Its memory is the process's resident size."""

    _name, _backend = "cpu", "gloo"
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    initial_seed = staticmethod(torch.initial_seed)
    get_rng_state, set_rng_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)

    def is_bf16_supported(self) -> bool:
        return True

    def empty_cache(self) -> None:
        """The CPU has no caching allocator."""

    def memory_allocated(self, device_index: int | None = None) -> int:
        with open("/proc/self/statm") as counts:
            return int(counts.read().split()[1]) * resource.getpagesize()

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, self.memory_allocated())

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated

    def total_memory(self, device_index: int | None = None) -> int:
        return os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()

    def available_memory(self, device_index: int | None = None) -> int:
        return os.sysconf("SC_AVPHYS_PAGES") * resource.getpagesize()


@functools.cache
def get_accelerator() -> Accelerator:
    return Accelerator() if torch.cuda.is_available() else CpuAccelerator()
