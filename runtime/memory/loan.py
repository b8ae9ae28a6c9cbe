"""Device memory that another stream still reads when its owner lets go of it."""

import functools
import weakref

import torch

from zfx.ir.values import StreamName
from zfx.runtime.device.streams import Device


class Loan:
    """Keeps a tensor alive until compute has waited for the reader, so that compute can have the memory at once.

    `Device.hold` would free it only once the GPU has caught up with the host, which by then has allocated anew.
    """

    def __init__(self, tensor: torch.Tensor, device: Device, reader: StreamName) -> None:
        self._device, self._lender = device, device.present_compute()
        self._if_dropped = weakref.finalize(self, device.streams[reader].submit, functools.partial(device.hold, tensor))
        self._if_dropped.atexit = False

    def end(self) -> None:
        if self._device.present_compute() is self._lender:  # The memory goes back to that stream, and to no other.
            self._if_dropped.detach()
