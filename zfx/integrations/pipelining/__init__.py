"""Compiled models as the stages of `torch.distributed.pipelining`."""

from zfx.integrations.pipelining.stage import PipelineStage

__all__ = ["PipelineStage"]
