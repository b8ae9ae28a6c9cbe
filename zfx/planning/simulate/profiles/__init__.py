"""Hardware profiles: JSON files, here or the user's own, from which cost models are made."""

import difflib
import json
import math
import os
from pathlib import Path
from typing import Any

import torch

from zfx.errors import OptionError
from zfx.ir.cost import CostModel

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.json"))}
FLOPS = ("flops_16bit", "flops_32bit")
BANDWIDTHS = ("memory_bandwidth", "link_bandwidth", "host_link_bandwidth")
BY_AXIS = ("node_bandwidth", "network_bandwidth")
TAKEN_AS_GIVEN = ("memory_bytes", "launch_seconds", "link_latency", "host_memory_bandwidth", "disk_bandwidth")
NUMBERS = (
    *(*FLOPS, *BANDWIDTHS, *TAKEN_AS_GIVEN),
    *("ranks_per_node", "network_bandwidth", "flops_efficiency", "bandwidth_efficiency"),
)
REQUIRED = (*NUMBERS, "native_collectives")
OPTIONAL = ("base", "description", "device_names")
GPU_WITHOUT_A_PROFILE = "a100"


def cost_model(device: str | os.PathLike[str], ranks: int) -> CostModel:
    """`device` names a built-in profile or a file."""
    profile = _read(device)
    profile["node_bandwidth"] = profile["link_bandwidth"]
    if ranks > profile["ranks_per_node"]:
        # Rings enter and leave a node once, spread over all its network cards.
        profile["link_bandwidth"] = min(profile["link_bandwidth"], profile["network_bandwidth"])
    return CostModel(
        name=Path(device).stem,
        native_collectives=profile["native_collectives"],
        **{key: profile[key] * profile["flops_efficiency"] for key in FLOPS},
        **{key: profile[key] * profile["bandwidth_efficiency"] for key in (*BANDWIDTHS, *BY_AXIS)},
        ranks_per_node=int(profile["ranks_per_node"]) or 1,
        **{key: profile[key] for key in TAKEN_AS_GIVEN},
    )


def profile_for(device: torch.device) -> str:
    """The built-in profile that is most like a device of this machine."""
    if device.type != "cuda":
        return "cpu"
    name = torch.cuda.get_device_name(device)
    matches = [(len(part), profile) for profile in BUILT_IN for part in _read(profile)["device_names"] if part in name]
    return max(matches)[1] if matches else GPU_WITHOUT_A_PROFILE


def _read(device: str | os.PathLike[str]) -> dict[str, Any]:
    if not isinstance(device, str | os.PathLike):
        raise OptionError(f"device must name a hardware profile ({', '.join(BUILT_IN)}) or a file, not {device!r}.")
    path = BUILT_IN.get(str(device).lower(), Path(device))
    if not os.path.isfile(path):
        raise OptionError(
            f"Unknown device {str(device)!r}: use one of {', '.join(BUILT_IN)}, or a profile's JSON file."
        )
    try:
        profile = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise OptionError(f"Can't read the hardware profile {path}: {error}.") from error
    if not isinstance(profile, dict):
        raise OptionError(f'The hardware profile {path} must be a JSON object, such as {{"base": "h100"}}.')
    if "base" in profile:
        if str(profile["base"]) not in BUILT_IN:
            raise OptionError(f"Unknown base {profile['base']!r} in {path}: use one of {', '.join(BUILT_IN)}.")
        profile = _read(profile["base"]) | profile
    _check(profile, path)
    return profile


def _check(profile: dict[str, Any], path: Path) -> None:
    for key in sorted(profile.keys() - {*REQUIRED, *OPTIONAL}):
        nearest = difflib.get_close_matches(key, (*REQUIRED, *OPTIONAL), 1)
        raise OptionError(f"Unknown key {key!r} in {path}." + (f" Did you mean {nearest[0]}?" if nearest else ""))
    if missing := [key for key in REQUIRED if key not in profile]:
        raise OptionError(f'{path} lacks {", ".join(missing)}: add them, or take them from a "base" such as "h100".')
    for key in NUMBERS:
        value = profile[key]
        is_unlimited = key == "memory_bytes" and value is None
        if not is_unlimited and not (type(value) in (int, float) and 0 < value < math.inf):
            raise OptionError(f"{key} in {path} must be a number above 0, not {value!r}.")
    if not isinstance(profile["native_collectives"], bool):
        raise OptionError(f"native_collectives in {path} must be true or false.")
