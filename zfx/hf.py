"""zfx under transformers' Trainer and its subclasses. It needs the `hf` extra.

This file is for type checkers and editors: at run time `zfx.moved` gives the package itself.
"""

from zfx.integrations.hf import ZeroAccelerator, ZeroMixin

__all__ = ["ZeroAccelerator", "ZeroMixin"]
