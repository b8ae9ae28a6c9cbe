"""Host buffers that are cheap to touch for the first time."""

import contextlib
import mmap

import torch

HUGE_PAGE = 2 << 20
LARGEST_REUSED_BY_MALLOC = 32 << 20


def empty_on_host(numel: int, dtype: torch.dtype) -> torch.Tensor:
    """A large buffer gets a mapping of its own with huge pages: 512 times fewer faults, and freed for good."""
    nbytes = numel * dtype.itemsize
    if nbytes < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(numel, dtype=dtype, device="cpu")
    mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(mapping, dtype=torch.uint8, count=1).data_ptr() % HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes // HUGE_PAGE * HUGE_PAGE)
    return torch.frombuffer(mapping, dtype=dtype, count=numel, offset=start)
