"""The names of `deepspeed.zero`."""

from zfx.integrations.deepspeed.stand_in.sharding import (
    ZeroParamStatus,
    register_external_parameter,
    unwrap_model_for_generation,
)
from zfx.integrations.deepspeed.zero import GatheredParameters, Init

__all__ = [
    "GatheredParameters",
    "Init",
    "ZeroParamStatus",
    "register_external_parameter",
    "unwrap_model_for_generation",
]
