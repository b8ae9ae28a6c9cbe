"""Hugging Face's `save_pretrained`, which would otherwise meet shards."""

import functools
import inspect
import logging
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from zfx import torch_private
from zfx.access.pages import release_pages
from zfx.capture.interception import Untouched
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError
from zfx.parameters import mirrors
from zfx.parameters.full_tensor import gather_whole
from zfx.parameters.sharded import Master
from zfx.quantized.detection import plain_entries
from zfx.quantized.format import WORD
from zfx.runtime.comm.invitation import TOGETHER, Invitation

logger = logging.getLogger("zfx")
SECONDS_FOR_PRECISION = 10.0
"""How long rank 0 waits for the other ranks' fp32 rows, before it takes them to be absent."""


def save_whole_weights(engine: Engine) -> None:
    for entry in engine.interception.entries:
        if callable(getattr(type(entry.module), "save_pretrained", None)):
            vars(entry.module)["save_pretrained"] = _gathering(engine, entry.module, entry.module.save_pretrained)


class _Copies(Untouched):
    def __init__(self, copies: dict[int, torch.Tensor]) -> None:
        self.copies = copies

    def lend(self, parameter: torch.Tensor) -> torch.Tensor:
        return self.copies.get(id(parameter), parameter)


def _gathering(engine: Engine, module: torch.nn.Module, save: Any) -> Callable[..., Any]:
    world = engine.world

    def gathered(tensor: torch.Tensor) -> torch.Tensor | None:
        whole = gather_whole(tensor, world)
        return whole.cpu() if world.rank == 0 else None

    def mirrored(tensor: torch.Tensor) -> torch.Tensor:
        with torch_private.without_torch_function():
            return mirrors.known_whole(tensor).to("cpu", copy=True)

    @functools.wraps(save)
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        if engine.pipeline is not None:
            raise ZfxError("save_pretrained would write one stage of a pipeline: use zfx.save, and then zfx export.")
        call = inspect.signature(save).bind(*args, **kwargs)
        arguments = call.arguments if "state_dict" in call.arguments else call.arguments.get("kwargs", {})
        # With a quantizer transformers reads the model's own state, whatever it is given.
        if vars(module).get("hf_quantizer") is not None:
            arguments.pop("state_dict", None)
        given = arguments.get("state_dict")
        if given is None:
            parts: list[Any] = [parameter for parameter in module.parameters() if isinstance(parameter, Master)]
        else:
            parts = [value for value in given.values() if isinstance(value, DTensor)]
            if not parts and engine.interception.formats:
                arguments["state_dict"] = _tied_alike(given, module, lambda value: value)
        if not parts:  # Nothing is sent, so one rank may call this alone.
            writes = world.rank == 0 or (call.arguments.get("is_main_process") and given != {})
            return save(*call.args, **call.kwargs) if writes else None

        def prepare(read: Callable[[torch.Tensor], Any]) -> Any:
            """Gives the context in which `call` sees whole weights."""

            def whole_of(value: Any) -> Any:
                whole = read(value) if isinstance(value, torch.Tensor) else value
                release_pages(engine, [engine.weights.names.get(id(value))])
                return whole

            copies: dict[int, torch.Tensor] = {}
            if given is not None:
                arguments["state_dict"] = _tied_alike(given, module, whole_of)
            else:
                wholes = ((p, whole_of(p)) for p in parts)
                copies = {id(p): torch.nn.Parameter(w, p.requires_grad) for p, w in wholes if w is not None}
                copies |= {key: lent for key, lent in _lent_already(engine).items() if key not in copies}
            return engine.interception.handled_by(_Copies(copies))

        def alone() -> Any:
            with prepare(mirrored):
                return save(*call.args, **call.kwargs)

        def together() -> Any:
            world.sync.together("save_pretrained, which gathers weights from every rank")
            whole_weights = prepare(gathered)
            with world.all_or_none("save_pretrained"), whole_weights:
                return save(*call.args, **call.kwargs) if world.rank == 0 else None

        engine.store.check_health()
        with torch_private.without_torch_function():
            is_known, is_rounded = all(map(mirrors.is_known, parts)), any(map(mirrors.is_rounded, parts))
        if world.size == 1 or not is_known:
            return together()
        if not dist.is_initialized():  # The process group has ended.
            return alone() if world.rank == 0 else None
        folder = str(next(iter(call.arguments.values()), ""))
        stack = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
        return _with_whoever_comes(Invitation(world, "save_pretrained", [folder, stack]), together, alone, is_rounded)

    return save_pretrained


def _with_whoever_comes(
    invitation: Invitation, together: Callable[[], Any], alone: Callable[[], Any], is_rounded: bool
) -> Any:
    seconds = min(SECONDS_FOR_PRECISION, invitation.world.sync.timeout.total_seconds() / 2) if is_rounded else 0.5
    if invitation.world.rank:
        outcome = invitation.answer()
        if outcome == TOGETHER:
            return together()
        if outcome["error"] is not None:
            raise ZfxError(f"On rank 0: {outcome['error']}")
        if is_rounded:
            logger.warning(
                "Not all ranks reached save_pretrained within %g s of rank 0, so it wrote the 16-bit working weights. "
                "For fp32, put a barrier before the call.",
                seconds,
            )
        return None
    if invitation.call(seconds):
        return together()
    try:
        result = alone()
    except BaseException as error:
        invitation.dismiss({"error": str(error)})
        raise
    invitation.dismiss({"error": None})
    return result


def _lent_already(engine: Engine) -> dict[int, torch.Tensor]:
    return {id(master): engine.interception.handler.lend(master) for master in engine.masters.values()}


def _tied_alike(state: dict[str, Any], module: torch.nn.Module, gather: Callable[[Any], Any]) -> dict[str, Any]:
    """Gathers each entry. Tied weights stay one tensor, which is how the writer knows them."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    keys = {name: id(parameters[name]) if name in parameters else name for name in state}
    wholes: dict[Any, Any] = {}
    entries: dict[str, Any] = {}
    for name, value in state.items():
        if keys[name] not in wholes:
            wholes[keys[name]] = gather(value)
        entries |= plain_entries(name, parameters.get(name) if _is_packed(value) else None, wholes[keys[name]])
    return entries


def _is_packed(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype is WORD
