"""What a program could import from a released zfx, it can import now."""

import importlib
import json
from pathlib import Path

import pytest

RELEASED = json.loads(Path(__file__).with_name("released_names.json").read_text())


def test_released_modules_and_names_are_there():
    modules = {name: importlib.import_module(name) for name in RELEASED}
    lost = [f"{m}.{name}" for m, names in RELEASED.items() for name in names.split() if not hasattr(modules[m], name)]
    assert not lost


def test_an_old_path_gives_the_same_module():
    from zfx.deepspeed import config
    from zfx.integrations.deepspeed import config as moved

    assert config is moved and config.__name__ == "zfx.integrations.deepspeed.config"
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("zfx.deepspeed.nothing")
