"""Keeps the import paths of earlier releases working, in programs and in pickles. Each gives today's module."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# (old package, new package): its modules, as "name" or "old:new"
_MOVES = {
    ("passes", "passes.compute"): "simplify decompose cross_entropy prune scatter_rows fuse",
    ("passes", "passes.memory"): "rematerialize recompute recompute_elementwise offload",
    ("passes", "passes.zero"): "bucket precision replicate shard_optimizer shard_gradients shard_weights",
    ("passes", "passes.overlap"): "prefetch late_waits",
    ("runtime", "lowering"): "schedule races codegen",
    ("runtime", "runtime"): "program:executor step:optimizer_step",
    ("runtime", "runtime.comm"): "world:groups collectives agreement:rank_sync",
    ("runtime", "runtime.memory"): "state:bucket_store buffers disk host_memory:host",
    ("runtime", "runtime.device"): "streams huge_pages products:cpu_matmul",
    ("runtime", "parameters"): "masters:sharded edits:in_place whole:full_tensor",
    ("runtime", "engine"): "on_demand:lazy_weights",
    ("engine", "engine"): "engine:compiled_model session:call_scope compiled:program_cache budget:replanning",
    ("demo", "cli.demo"): "launch:ranks",
}
_MODULES = {
    f"zfx.{old}.{name.split(':')[0]}": f"zfx.{new}.{name.split(':')[-1]}"
    for (old, new), names in _MOVES.items()
    for name in names.split()
}
_PACKAGES = {
    "zfx.budget": "zfx.planning.budget",
    "zfx.simulate": "zfx.planning.simulate",
    "zfx.deepspeed": "zfx.integrations.deepspeed",
    "zfx.hf": "zfx.integrations.hf",
    "zfx.launch": "zfx.cli.launch",
    "zfx.demo": "zfx.cli.demo",
}


def _new_name(name: str) -> str | None:
    package = ".".join(name.split(".")[:2])
    return _MODULES.get(name) or (name.replace(package, _PACKAGES[package], 1) if package in _PACKAGES else None)


class MovedModules:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if _new_name(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(str(_new_name(module.__name__)))
