"""Copies of activations between the device and the host."""

import torch


class Move:
    """It is made on the compute stream, and `run` on a transfer's. It keeps its source until compute has waited."""

    def __init__(self, source: torch.Tensor, device: torch.device, to_host: bool) -> None:
        self._source = source.detach()
        if source.device != device and to_host:  # The model keeps it on the host anyway.
            self.result = self._source
        elif to_host:
            self.result = torch.empty_like(self._source, device="cpu", pin_memory=device.type == "cuda")
        else:
            is_ours = device.type != "cuda" or source.is_pinned()
            self.result = torch.empty_like(self._source, device=device) if is_ours else self._source

    def run(self) -> None:
        if self.result is not self._source:
            with torch.inference_mode(self.result.is_inference()):
                self.result.copy_(self._source, non_blocking=True)
