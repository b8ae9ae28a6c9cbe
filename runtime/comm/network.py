"""Lets gloo connect hosts wherever NCCL does.

gloo offers its peers the address that the host's name resolves to, and on many clusters that is loopback. NCCL goes by
the network interfaces instead, so gloo is told to take the one that NCCL would.
"""

import contextlib
import fcntl
import ipaddress
import logging
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from zfx.errors import CollectiveError

FOR_GLOO, FOR_NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_GET_FLAGS, _GET_ADDRESS, _IS_RUNNING = 0x8913, 0x8915, 0x40  # from Linux's sockios.h and if.h


def choose_interface(ranks: int) -> None:
    """Sets gloo's variable, unless the user has, the job is on one host, or the host's name will do."""
    if FOR_GLOO in os.environ or ranks == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(ranks):
        return
    rule = os.environ.get(FOR_NCCL)
    if (rule or not _has_reachable_name()) and (name := preferred(_interfaces(), rule)):
        logging.getLogger("zfx").info("Setting %s=%s for messages between hosts.", FOR_GLOO, name)
        os.environ[FOR_GLOO] = name


def preferred(names: Sequence[str], rule: str | None) -> str | None:
    """A rule lists prefixes. After "=" it lists whole names, and after "^" those to avoid."""
    for each in [rule] if rule else ["ib", "^docker,lo,virbr"]:
        avoids, is_exact = each.startswith("^"), each.removeprefix("^").startswith("=")
        listed = tuple(each.lstrip("^=").split(","))
        for name in names:
            if (name in listed if is_exact else name.startswith(listed)) != avoids:
                return name
    return None


@contextlib.contextmanager
def connecting() -> Iterator[None]:
    """Says what to set if gloo can't connect."""
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        used = f"the interface {os.environ[FOR_GLOO]}" if FOR_GLOO in os.environ else "the address of the host's name"
        raise CollectiveError(
            f"The ranks could not connect over gloo, which carries zfx's messages between hosts. This one used {used}. "
            f"On each host, set {FOR_GLOO} to an interface on which the others reach it over TCP. This host has "
            f"{', '.join(_interfaces()) or 'none'}. ({str(error).splitlines()[0]})"
        ) from error


def _has_reachable_name() -> bool:
    try:
        address = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0]
    except OSError:
        return False
    return not ipaddress.ip_address(address).is_loopback


def _interfaces() -> list[str]:
    """Those that are running, and have an IPv4 address or a global IPv6 one."""
    with_ipv6, names = set(), []
    with contextlib.suppress(OSError):
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        with_ipv6 = {name for *_, scope, _, name in rows if scope == "00"}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            with contextlib.suppress(OSError):
                (flags,) = struct.unpack_from("H", fcntl.ioctl(probe, _GET_FLAGS, request), 16)
                if flags & _IS_RUNNING and (name in with_ipv6 or fcntl.ioctl(probe, _GET_ADDRESS, request)):
                    names.append(name)
    return names
