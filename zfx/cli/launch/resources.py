"""Hosts, device slots and cores, in the notation of DeepSpeed's launcher."""

import json
import os
import re
import socket

from zfx.errors import OptionError

Hosts = dict[str, list[str]]
MAX_HOSTFILE_BYTES = 1_000_000
MAX_SLOTS = 1_000_000


def is_this_host(name: str) -> bool:
    return name in ("localhost", "127.0.0.1", socket.gethostname(), socket.gethostname().partition(".")[0])


def visible_gpus() -> list[str]:
    """The GPUs that ranks may use, by the names that CUDA_VISIBLE_DEVICES takes."""
    import torch  # Slow, and not needed for --help.

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else [str(index) for index in range(count)]


def read_hostfile(path: str) -> Hosts:
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_HOSTFILE_BYTES + 1)
    except OSError as error:
        raise OptionError(f"can't read the hostfile {path}: {error.strerror}.") from None
    if len(raw) > MAX_HOSTFILE_BYTES:
        raise OptionError(f"{path} is over 1 MB, the limit for a hostfile. Check that it is the right file.")
    hosts: Hosts = {}
    slots = 0
    for number, line in enumerate(raw.decode(json.detect_encoding(raw), errors="replace").splitlines(), 1):
        if entry := line.partition("#")[0].strip():
            parts = re.fullmatch(r"(\S+)\s+slots\s*=\s*([1-9]\d{0,3})", entry)
            if parts is None:
                raise OptionError(f"{path}, line {number}: {entry[:60]!r} is not of the form 'worker-1 slots=8'.")
            if parts[1] in hosts:
                raise OptionError(f"{path}, line {number}: {parts[1]} is listed twice. Keep one line for each host.")
            hosts[parts[1]] = [str(slot) for slot in range(int(parts[2]))]
            if (slots := slots + int(parts[2])) > MAX_SLOTS:
                raise OptionError(f"{path} lists over {MAX_SLOTS:,} slots, which is the limit. List fewer hosts.")
    if not hosts:
        raise OptionError(f"{path} lists no host. Write a line such as 'worker-1 slots=8' for each.")
    return hosts


def parse_filter(flag: str, text: str) -> Hosts:
    """`host:0,2@other`. A host without slots stands for all of them."""
    hosts: Hosts = {}
    for entry in text.split("@"):
        parts = re.fullmatch(r"([^:\s]+)(?::(\d+(?:,\d+)*))?", entry.strip())
        if parts is None:
            raise OptionError(f"{flag} {text} is not of the form HOST[:SLOT,SLOT][@HOST...], as in localhost:0,2.")
        slots = [*hosts.get(parts[1], []), *(parts[2].split(",") if parts[2] else [])]
        hosts[parts[1]] = sorted(set(slots), key=int)
    return hosts


def filter_hosts(hosts: Hosts, flag: str, named: Hosts) -> Hosts:
    """Apply --include or --exclude, keeping the hosts' order."""
    for host, slots in named.items():
        if host not in hosts:
            raise OptionError(f"{flag} names {host}, which is not one of {', '.join(hosts)}. See --hostfile.")
        if missing := [slot for slot in slots if slot not in hosts[host]]:
            raise OptionError(f"{flag} names slot {missing[0]} of {host}, whose slots are {','.join(hosts[host])}.")
    kept = {
        host: [slot for slot in slots if (host in named and slot in (named[host] or slots)) == (flag == "--include")]
        for host, slots in hosts.items()
    }
    if not any(kept.values()):
        raise OptionError(f"{flag} leaves no device to run on.")
    return {host: slots for host, slots in kept.items() if slots}


def usable_cores(core_list: str | None = None) -> list[int]:
    """This process's cores, or those in a list such as `0-3,8`."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    if core_list is None:
        return sorted(allowed)
    cores: set[int] = set()
    for span in core_list.split(","):
        ends = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", span.strip())
        named = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else ()
        if not named:
            raise OptionError(f"--bind_core_list {core_list} is not of the form 0-3,8.")
        cores.update(named)
    if outside := cores - allowed:
        raise OptionError(f"--bind_core_list names core {min(outside)}, which this process may not use.")
    return sorted(cores)


def share_cores(cores: list[int], ranks: int) -> list[list[int]]:
    """Equal shares, since the slowest rank sets the pace."""
    if not hasattr(os, "sched_setaffinity"):
        raise OptionError("--bind_cores_to_rank needs Linux. Leave it out.")
    share = len(cores) // ranks
    if share == 0:
        raise OptionError(f"--bind_cores_to_rank has {len(cores)} cores for {ranks} ranks. Leave it out.")
    return [cores[rank * share : (rank + 1) * share] for rank in range(ranks)]
