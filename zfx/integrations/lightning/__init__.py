"""zfx under Lightning's Trainer. It needs the `lightning` extra."""

import importlib.util

from zfx.errors import ZfxError

if importlib.util.find_spec("lightning") is None:
    raise ZfxError("zfx.lightning needs lightning: install zfx[lightning].")

from zfx.integrations.lightning.strategy import ZeroStrategy

__all__ = ["ZeroStrategy"]
