"""The whole values of a sharded tensor that a rank has without asking the others: its *mirror*.

A weight's mirror is its working copy, wherever that is kept whole. A tensor that is computed from mirrored ones gets a
mirror of its own. An edit that reaches only the rows outdates it. Torch functions of subclasses must be off here.
"""

from typing import Any

import torch

from zfx import torch_private
from zfx.parameters.parts import is_partial, is_sharded, own_rows


class _Notes(dict[str, Any]):
    """What zfx knows about one tensor. A copy of its attributes, as `dcp.async_save` makes, leaves that out."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, ()


def notes(tensor: Any) -> dict[str, Any]:
    return vars(tensor).get("zfx_notes", {})


def note(tensor: Any, **facts: Any) -> None:
    vars(tensor).setdefault("zfx_notes", _Notes()).update(facts)


def versions(tensors: list[Any]) -> list[int]:
    version, local = torch_private.version, torch_private.local_tensor
    with torch_private.without_torch_function():
        return [0 if tensor is None else version(tensor) + version(local(tensor)) for tensor in tensors]


def version_of(tensor: torch.Tensor) -> int:
    """Tensors that were made in inference mode count no edits."""
    parts = (tensor, torch_private.local_tensor(tensor))
    return sum(torch_private.version(part) for part in parts if not part.is_inference())


def source_of(tensor: Any) -> Any:
    """What `.data` or `.detach()` was taken of."""
    return notes(tensor).get("source", tensor)


def home_of(tensor: Any) -> tuple[Any, int] | None:
    """A weight's bucket state and slot."""
    return vars(source_of(tensor)).get("zfx_home")


def stamp_of(tensor: Any) -> tuple[int, int]:
    """Changes whenever the values do."""
    home = home_of(tensor)
    return version_of(source_of(tensor)), 0 if home is None else home[0].stepped.get(home[1], 0)


def has_room(tensor: Any) -> bool:
    """Whether it has a mirror, even an outdated one."""
    home = home_of(tensor)
    return "mirror" in notes(source_of(tensor)) if home is None else home[0].keeps_weights_whole


def needs_updates(tensor: Any) -> bool:
    """Whether it has a mirror that, once outdated, only all ranks together can restore."""
    home = home_of(tensor)
    return has_room(tensor) and (home is None or home[0].bucket.ways > 1)


def is_known(tensor: Any) -> bool:
    """Whether `known_whole` can give it."""
    if not is_sharded(tensor):
        return not is_partial(tensor)
    if not has_room(tensor):
        return False
    if (home := home_of(tensor)) is not None:
        return bool(home[0].is_current(home[1]))
    return bool(notes(source_of(tensor))["mirror"][1] == version_of(source_of(tensor)))


def is_rounded(tensor: Any) -> bool:
    """Whether the other ranks' rows of a weight are known in a lower precision only."""
    home = home_of(tensor)
    return home is not None and is_sharded(tensor) and home[0].bucket.dtype != tensor.dtype


def _mirror(tensor: Any) -> torch.Tensor:
    if (home := home_of(tensor)) is None:
        return notes(source_of(tensor))["mirror"][0]
    state, index = home
    with torch.inference_mode(False):
        return state.bucket.slots[index].view(state.weight.tensor.data)


def known_whole(tensor: Any, *, copy: bool = False) -> torch.Tensor:
    """A plain tensor of the same dtype and device, in which this rank's own rows are exact."""
    if (home := home_of(tensor)) is not None:
        home[0].storage.device.join()
    local = torch_private.local_tensor(tensor).detach()
    if not is_sharded(tensor):
        return local.clone() if copy else local
    mirror = _mirror(tensor)
    whole = mirror.to(local.device, local.dtype, copy=copy)
    if mirror.dtype != local.dtype:
        own_rows(whole, tensor).copy_(local)
    return whole


def attach_mirror(tensor: Any, whole: torch.Tensor) -> None:
    note(tensor, mirror=(whole.detach(), version_of(tensor)))


def give_memory(tensor: Any) -> None:
    """`plain.data = tensor` takes the DTensor's own memory, of which it has none, and no torch function sees that."""
    if home_of(tensor) is None and is_known(tensor):
        whole = _mirror(tensor) if is_sharded(tensor) else torch_private.local_tensor(tensor)
        if whole.stride() == tensor.stride():
            torch_private.set_memory(tensor, whole.untyped_storage(), whole.storage_offset())


def update_mirror(tensor: Any, whole: torch.Tensor) -> None:
    """Follows an edit of the rows, with the whole that they were taken from."""
    if needs_updates(tensor):
        _mirror(tensor).copy_(whole.detach())
        mark_current(tensor)


def mark_current(tensor: Any) -> None:
    if (home := home_of(tensor)) is None:
        attach_mirror(source_of(tensor), _mirror(tensor))
    else:
        home[0].mark_mirrored(home[1])


def drop_mirror(tensor: Any) -> None:
    if notes(source := source_of(tensor)).pop("mirror", None) is not None:
        torch_private.set_memory(
            source, torch_private.make_wrapper(type(source), source, source.device).untyped_storage(), 0
        )
