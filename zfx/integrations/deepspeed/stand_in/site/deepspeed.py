"""Replaces itself with zfx's stand-in for DeepSpeed."""

from zfx.integrations.deepspeed.stand_in.modules import install

install()
