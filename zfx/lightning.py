"""zfx under Lightning's Trainer. It needs the `lightning` extra."""

from zfx.integrations.lightning import ZeroStrategy

__all__ = ["ZeroStrategy"]
