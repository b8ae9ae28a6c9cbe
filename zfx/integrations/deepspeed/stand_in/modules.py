"""The modules of the stand-in, made from a table. A name is imported when it is first used."""

import functools
import importlib
import multiprocessing
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from zfx.integrations.deepspeed.remedies import UnsupportedModule, UnsupportedName, unsupported
from zfx.integrations.deepspeed.stand_in import SITE
from zfx.integrations.deepspeed.stand_in.names import ALIASES, MODULES


class Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if name in MODULES.get(self.__name__, {}):
            value = getattr(importlib.import_module(MODULES[self.__name__][name]), name)
        elif _exists(path):
            value = module(path)
        else:
            raise UnsupportedName(unsupported(path))
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *MODULES.get(self.__name__, {})})


def _exists(name: str) -> bool:
    return name in ALIASES or any(f"{known}.".startswith(f"{name}.") for known in MODULES)


@functools.cache
def module(name: str) -> ModuleType:
    if name in ALIASES:
        return module(ALIASES[name])
    made = Module(name, "zfx, standing in for DeepSpeed.")
    made.__path__, made.__file__ = [], str(SITE / "deepspeed.py")
    made.__spec__ = ModuleSpec(name, _FINDER, origin=made.__file__, is_package=True)  # type: ignore[arg-type]
    vars(made)["__all__"] = list(MODULES.get(name, {}))
    return made


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("deepspeed."):
            return None
        if not _exists(name):  # `from deepspeed import X` comes here too, once it has found no such attribute.
            raise UnsupportedModule(unsupported(name))
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = module(placeholder.__name__)


_FINDER = _Finder()


def install() -> None:
    sys.modules["deepspeed"] = module("deepspeed")
    sys.meta_path.insert(0, _FINDER)
    # A launcher imports it too, and so may a data loader's workers.
    if os.environ.get("RANK") == "0" and multiprocessing.parent_process() is None:
        announce()


@functools.cache
def announce() -> None:
    print("zfx: standing in for DeepSpeed, so `import deepspeed` gets zfx.", file=sys.stderr, flush=True)
