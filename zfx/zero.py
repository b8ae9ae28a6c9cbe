"""The names of `deepspeed.zero`."""

from zfx.integrations.deepspeed.zero import GatheredParameters, Init

__all__ = ["GatheredParameters", "Init"]
