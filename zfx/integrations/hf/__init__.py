"""zfx under transformers' Trainer and its subclasses. It needs the `hf` extra."""

import importlib.util

from zfx.errors import ZfxError

if missing := [name for name in ("transformers", "accelerate") if importlib.util.find_spec(name) is None]:
    raise ZfxError(f"zfx.hf needs {' and '.join(missing)}: install zfx[hf].")

from zfx.integrations.hf.accelerator import ZeroAccelerator
from zfx.integrations.hf.mixin import ZeroMixin

__all__ = ["ZeroAccelerator", "ZeroMixin"]
