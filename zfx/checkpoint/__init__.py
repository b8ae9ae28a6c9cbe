"""Sharded checkpoints. docs/reference/checkpoint-format.md describes the format."""

from zfx.checkpoint.errors import CheckpointError
from zfx.checkpoint.folder import latest
from zfx.checkpoint.loading import load
from zfx.checkpoint.saving import save, wait

__all__ = ["CheckpointError", "latest", "load", "save", "wait"]
