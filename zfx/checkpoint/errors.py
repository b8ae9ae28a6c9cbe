"""How saving and loading fail."""

import contextlib
import errno
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from zfx.errors import OptionError, ZfxError
from zfx.runtime.comm.groups import World


class CheckpointError(ZfxError):
    """A checkpoint can't be written, is damaged, or doesn't fit the model."""


def damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(f"{path} {how}. Restore it from a copy, or use another checkpoint.")


@contextlib.contextmanager
def disk_errors(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = (
            "Free some space, or use a larger disk." if is_full else "Check the path, its permissions and the disk."
        )
        raise CheckpointError(f"Can't {verb} {path}: {error.strerror or error}. {remedy}") from error


@contextlib.contextmanager
def on_all_ranks(world: World, doing: str) -> Iterator[None]:
    """Like `World.all_or_none`, and the ranks that only hear of a failure raise a CheckpointError too."""
    try:
        with world.all_or_none(doing):
            yield
    except ZfxError as error:
        if type(error) is ZfxError:
            raise CheckpointError(str(error)) from error
        raise


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise OptionError(f"The first argument must be a path, not {path!r:.60}.")
    if "://" in str(path):
        raise OptionError(f"{path} is a URL: use a folder on a mounted file system.")
    return Path(os.path.abspath(os.path.expanduser(path)))


def some(names: Collection[str]) -> str:
    return ", ".join(list(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
