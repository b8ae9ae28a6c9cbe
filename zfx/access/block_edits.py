"""Finds the edits that ranks made to their own copies of weights, and decides which of them stay."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator, Sequence
from typing import Final, Literal

import torch

from zfx.errors import CollectiveError, OptionError, ZfxError
from zfx.runtime.comm.groups import World

logger = logging.getLogger("zfx")

ALIKE: Final = "alike"
Source = int | None | Literal["alike"]
"""Whose edits stay: one rank's, nobody's, or those that all ranks made alike."""

_WIDTH = 1021  # A prime, so that a pattern in a weight's rows doesn't line up with it.


def fingerprint(tensor: torch.Tensor) -> bytes:
    """Tells values apart without a second copy, since an edit through `.data` moves no version counter.

    The bits are laid out as a table of 64-bit words, and only its row and column sums leave the device.
    """
    flat = tensor.detach().reshape(-1)
    if flat.storage_offset() or flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    octets = flat.view(torch.uint8)
    end = len(octets) - len(octets) % (8 * _WIDTH)
    parts = [octets[end:]]
    if end:
        table = octets[:end].view(torch.int64).view(-1, _WIDTH)
        parts += [table.sum(0).view(torch.uint8), table.sum(1).view(torch.uint8)]
    summary = hashlib.blake2b(f"{tensor.dtype}{tensor.shape}".encode(), digest_size=16)
    summary.update(torch.cat(parts).cpu().numpy().tobytes())
    return summary.digest()


def check_source(source: Source, world: World, argument: str) -> None:
    if source is not None and source is not ALIKE and (type(source) is not int or not 0 <= source < world.size):
        raise OptionError(f"{argument} must be a rank from 0 to {world.size - 1}, or None, not {source!r}.")


def kept_edits(names: Sequence[str], edits: Sequence[Sequence[bytes | None]], source: Source) -> list[bool]:
    """`edits` has, for each rank and weight, the fingerprint of the edited values. Warns of edits that are lost.

    Where the source rank edited a weight too, as when all ranks draw random values, the others' edits are no loss.
    """
    by_weight = list(zip(*edits, strict=True))
    if isinstance(source, int):
        kept = [versions[source] is not None for versions in by_weight]
    else:
        kept = [source is ALIKE and versions[0] is not None and len(set(versions)) == 1 for versions in by_weight]
    lost = [name for name, versions, stays in zip(names, by_weight, kept, strict=True) if any(versions) and not stays]
    if lost:
        warn_of_loss(lost, source)
    return kept


def warn_of_loss(names: Sequence[str], source: Source) -> None:
    if source is None:
        reason = "zfx.gathered(source=None) only reads. Pass the rank whose edits are to stay as source"
    elif source is ALIKE:
        reason = "not all ranks made it alike. To keep one rank's edits, give GatheredParameters a modifier_rank"
    else:
        reason = f"rank {source} didn't make it. Edit on that rank, or pass another as modifier_rank or source"
    logger.warning("The edit of %s was dropped, as %s.", listed(names), reason)


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


@contextlib.contextmanager
def failing_together(world: World, doing: str) -> Iterator[None]:
    """Passes an error in the block on to the ranks that wait in `World.all_or_none(doing)`."""
    try:
        yield
    except CollectiveError:
        raise
    except Exception:
        with contextlib.suppress(ZfxError), world.all_or_none(doing):
            raise
        raise
