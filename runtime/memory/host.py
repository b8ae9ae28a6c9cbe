"""How much host memory this process can still take, so that a shortage is an error and not a kill."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from zfx.errors import ZfxError
from zfx.options import readable_size

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")


class HostMemoryError(ZfxError):
    """The host has too little memory for the state that is to be offloaded."""


def require_host_memory(nbytes: int) -> None:
    """Raise unless `nbytes` more fit in the machine and in every cgroup that this process is in."""
    headrooms = [*_machine_headroom(), *_cgroup_headrooms()]
    if not headrooms:
        return
    available, where = min(headrooms)
    if nbytes > available:
        raise HostMemoryError(
            f"offloading needs {readable_size(nbytes)} of host memory, and only {readable_size(available)} is "
            f'available {where}. Allow the job more memory, use more nodes, or offload to "nvme".'
        )


def available_host_memory() -> int | None:
    """None where the system doesn't say."""
    return min((nbytes for nbytes, _ in (*_machine_headroom(), *_cgroup_headrooms())), default=None)


def _machine_headroom() -> Iterator[tuple[int, str]]:
    with contextlib.suppress(OSError, KeyError):
        yield _counters(_PROC / "meminfo")["MemAvailable:"] * 1024, "on this machine"


def _cgroup_headrooms() -> Iterator[tuple[int, str]]:
    try:
        memberships = (_PROC / "self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            mount, limit_file, usage_file, prefix = _CGROUPS, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, prefix = _CGROUPS / "memory", "total_"
            limit_file, usage_file = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        # Any ancestor may hold the limit, and a container sees its own group at the mount's root.
        innermost = Path(group.lstrip("/"))
        for folder in (mount / ancestor for ancestor in (innermost, *innermost.parents)):
            with contextlib.suppress(OSError, ValueError):  # An absent file, or the limit "max".
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                counters = _counters(folder / "memory.stat")
                page_cache = sum(counters.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                yield max(0, limit - usage + page_cache), f"under the cgroup's limit of {readable_size(limit)}"


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
