"""`model.to()` and the like, and `load_state_dict(assign=True)`, which would replace a compiled model's weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from zfx import torch_private
from zfx.access.pages import release_module
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError
from zfx.parameters.pickling import refuse_other_rows
from zfx.quantized.detection import format_of, packed_format
from zfx.quantized.format import WORD


def keep_weights_in_place(engine: Engine) -> None:
    for entry in engine.interception.entries:
        torch_private.set_converter(entry.module, functools.partial(_convert, engine, entry.name, entry.module))
        entry.module.register_load_state_dict_pre_hook(_copy_instead_of_assigning)
        if engine.interception.formats:
            entry.module.register_load_state_dict_pre_hook(_pack_quantized)
        entry.module.register_load_state_dict_post_hook(functools.partial(release_module, engine))
    shards = _LoadedShards(engine)
    engine.model.register_load_state_dict_pre_hook(functools.partial(shards.check))
    engine.model.register_load_state_dict_post_hook(shards.spread)


class _LoadedShards:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._found = engine, False

    def check(self, module: torch.nn.Module, state: Any, prefix: str, *_: Any) -> None:
        """Before any weight has changed."""
        pairs = [(prefix + name, state.get(prefix + name), master) for name, master in self.engine.masters.items()]
        self._found = any(isinstance(value, DTensor) for _, value, _ in pairs)
        refuse_other_rows(pairs)

    def spread(self, *_: Any) -> None:
        """All ranks are here, and afterwards one may want to read the weights alone."""
        if self._found:
            self.engine.refresher.refresh_edited()


def _copy_instead_of_assigning(module: torch.nn.Module, state: Any, prefix: str, metadata: Any, *_: Any) -> None:
    if torch_private.parameter_dict(module):
        metadata["assign_to_params_buffers"] = False


def _pack_quantized(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """So that the plain model's state dict loads."""
    for key, master in module.named_parameters(recurse=False):
        name, ours = prefix + key, packed_format(master)
        if ours is None or name not in state or state[name].dtype is WORD:
            continue
        weight = ours.take(name, state)
        theirs = format_of(weight, module, name)
        if theirs is None or theirs.description != ours.description:
            given = f"a plain {weight.dtype} tensor" if theirs is None else theirs.description
            raise ZfxError(f"{name} is {ours.description}, so it can't be loaded from {given}: quantize both alike.")
        state[name] = theirs.pack(theirs.parts_of(weight, module))


def _convert(
    engine: Engine, prefix: str, module: torch.nn.Module, convert: Callable[..., torch.Tensor], recurse: bool = True
) -> torch.nn.Module:
    owned = module.modules() if recurse else [module]
    masters = (master for child in owned for master in dict.values(torch_private.parameter_dict(child)))
    places = (engine.layout.places[engine.weights.names[id(m)]] for m in masters if id(m) in engine.weights.names)
    for (working, stored, dimensions), name in {
        (bucket.dtype, bucket.master_dtype, len(slot.shape)): slot.name for bucket, slot in places
    }.items():
        # With `precision`, users see fp32 weights, and asking for those changes nothing either.
        dtypes = (working, stored) if engine.options.precision and working.is_floating_point else (working,)
        probes = [torch.empty((2,) * dimensions, dtype=dtype, device=engine.device) for dtype in dtypes]
        if not any(convert(probe) is probe for probe in probes):
            result = convert(probes[0])
            raise ZfxError(
                f"Can't convert {prefix or 'the model'} after zfx.compile: {name} runs as {working} on "
                f"{engine.device}, and would become a new {result.dtype} tensor on {result.device}. Convert the model "
                "before compiling it, or pass `precision`. zfx.full_state_dict gives the weights on the CPU."
            )
    return module
