"""Reading and editing the weights of a compiled model."""

from zfx.access.conversion import keep_weights_in_place
from zfx.access.gathering import gathered
from zfx.access.meta import initialize
from zfx.access.pretrained import save_whole_weights
from zfx.access.state_dict import full_state_dict
from zfx.engine.compiled_model import Engine

__all__ = ["full_state_dict", "gathered", "install"]


def install(engine: Engine, on_meta: set[str]) -> None:
    """Runs at the end of `zfx.compile`. `on_meta` names the parameters and buffers that had no values."""
    keep_weights_in_place(engine)
    save_whole_weights(engine)
    if on_meta:
        initialize(engine, on_meta)
