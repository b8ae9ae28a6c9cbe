"""zfx under DeepSpeed's name. A process whose path starts with `site/` finds it as the package `deepspeed`."""

import os
from collections.abc import Mapping
from pathlib import Path

VERSION = "0.20.3+zfx"
SITE = Path(__file__).with_name("site")


def environment(current: Mapping[str, str]) -> dict[str, str]:
    """The variables under which Python processes, and those that they start, get the stand-in."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(SITE), current.get("PYTHONPATH"))))}
