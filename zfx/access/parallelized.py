"""Takes over a model that torch's `parallelize_module` has split.

Its weights are joined, its hooks are removed, and its placements become the `tp_plan`. The model's code then sees whole
tensors where it saw a rank's parts, so the first call checks that this makes no difference.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, distribute_tensor

from zfx import torch_private
from zfx.access.paging import paged_copy
from zfx.capture.interception import Entry
from zfx.capture.trees import Arguments, map_tensors
from zfx.engine.call_scope import CallScope, materialize
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError
from zfx.ir.mesh import REPLICATE, SHARD, TENSOR
from zfx.parameters.device_mesh import axis_sizes
from zfx.parameters.references import master_of

TOLERANCE_IN_ROUNDINGS = 8
LEAST_TOLERANCE = 1e-3  # of a sample's norm
SAMPLED = 4096  # elements of a tensor, about
Sample = tuple[torch.Size, torch.Tensor]


def _torchs_hooks(model: nn.Module) -> list[tuple[dict[int, Any], int, Any]]:
    tables = (table for module in model.modules() for table in torch_private.hook_dicts(module))
    hooks = ((table, key, hook) for table in tables for key, hook in table.items())
    return [each for each in hooks if str(getattr(each[2], "__module__", "")).startswith("torch.distributed.tensor")]


class Parallelized:
    def __init__(self, model: nn.Module, split: dict[str, DTensor]) -> None:
        self._model, self._split, self._hooks = model, split, _torchs_hooks(model)
        self._mesh = next(iter(split.values())).device_mesh
        self._placements: dict[str, tuple[Placement, ...]] = {name: each.placements for name, each in split.items()}

    @classmethod
    def of(cls, model: Any) -> "Parallelized | None":
        named = model.named_parameters() if isinstance(model, nn.Module) else ()
        split: dict[str, DTensor] = {
            name: p for name, p in named if isinstance(p, DTensor) and not hasattr(p, "zfx_engine")
        }
        return cls(model, split) if split and _torchs_hooks(model) else None

    def covers(self, name: str) -> bool:
        return name in self._split and self._split[name].device_mesh == self._mesh and self._mesh.ndim == 1

    def world_mesh(self, mesh: Any) -> DeviceMesh | None:
        """A mesh without the tensor axis, as `fully_shard` is given, stands for all ranks."""
        return mesh if isinstance(mesh, DeviceMesh) and TENSOR in (mesh.mesh_dim_names or ()) else None

    def axis_sizes(self, mesh: Any) -> dict[str, int]:
        ranks, members = self._mesh.size(), self._mesh.mesh.flatten().tolist()
        sizes = axis_sizes(mesh)
        if sizes is None:
            sizes = {SHARD: dist.get_world_size() // ranks if mesh is None else mesh.size()}
        if not isinstance(sizes, Mapping) or sizes.get(TENSOR, ranks) != ranks:
            raise OptionError(f"The model is split over {ranks} ranks, so mesh={sizes} needs a tensor axis of {ranks}.")
        if members != list(range(members[0], members[0] + ranks)):
            raise OptionError(
                f"The model is split over the ranks {members}, but those of a tensor axis must be neighbours: make it "
                f"the last dimension of the DeviceMesh, after {REPLICATE} and {SHARD}."
            )
        return {**sizes, TENSOR: ranks}

    @property
    def plan(self) -> dict[str, str] | None:
        weights = {name.removesuffix(".weight"): each[0] for name, each in self._placements.items()}
        layers = (name for name, module in self._model.named_modules() if isinstance(module, nn.Linear))
        split = [name for name in layers if name in weights and weights[name].is_shard()]
        return {name: "colwise" if weights[name].is_shard(0) else "rowwise" for name in split} or None

    def join(self) -> None:
        """One weight at a time, into temporary files. All ranks call it."""
        wholes: dict[int, torch.Tensor] = {}
        for each in self._split.values():
            if each.is_meta:
                whole: torch.Tensor = nn.Parameter(torch.empty(each.shape, dtype=each.dtype, device="meta"), False)
            else:
                whole = paged_copy(each.full_tensor().detach())
            wholes[id(each)] = whole.requires_grad_(each.requires_grad)
            local = torch_private.local_tensor(each)
            local.data = local.new_empty(0)
            vars(each)["zfx_master"] = whole
        for module in self._model.modules():
            parameters = torch_private.parameter_dict(module)
            parameters.update({name: wholes[id(each)] for name, each in parameters.items() if id(each) in wholes})
            for name, buffer in list(module.named_buffers(recurse=False)):
                if isinstance(buffer, DTensor):
                    setattr(module, name, buffer.full_tensor())
        for table, key, _ in self._hooks:
            del table[key]

    def hand_over(self, engine: Engine) -> None:
        """An optimizer that was built on the split weights finds the masters."""
        for each in self._split.values():
            vars(each)["zfx_master"] = master_of(vars(each)["zfx_master"])
        self._split = {}
        engine.first_call = self._check

    # The first call.

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        for table, key, hook in self._hooks:
            table[key] = hook
        try:
            yield
        finally:
            for table, key, _ in self._hooks:
                del table[key]

    def _check(self, engine: Engine, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> None:
        def compare(call_scope: CallScope, args: tuple, kwargs: dict[str, Any]) -> None:
            with self._hooked():
                expected = _Probe(call_scope, self._mesh, self._placements).run(entry, args, kwargs)
            try:
                found = _Probe(call_scope, self._mesh, dict.fromkeys(self._placements)).run(entry, args, kwargs)
            except Exception as error:
                raise _written_for_parts(f"fails with {type(error).__name__}: {error}") from error
            for name in (name for name in expected | found if _differs(found.get(name), expected.get(name))):
                raise _written_for_parts(f"gives other results, first in {name}")

        modes = {module: module.training for module in self._model.modules()}
        self._model.eval()
        try:
            with torch.no_grad():
                engine.enter(compare, args, kwargs, traces=False)
        finally:
            for module, mode in modes.items():
                module.training = mode


class _Probe:
    """The handler of an eager run that samples what each split layer gives. A weight without placements is whole."""

    def __init__(self, call_scope: CallScope, mesh: DeviceMesh, placements: Mapping[str, Any]) -> None:
        self._engine, self._call_scope, self._mesh, self._placements = call_scope.engine, call_scope, mesh, placements
        self._samples: dict[str, Sample] = {}

    def run(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> dict[str, Sample]:
        device = self._engine.device
        args, kwargs = map_tensors((args, kwargs), torch.clone, copy_all=True)
        with self._engine.interception.handled_by(self), torch.random.fork_rng([device] * (device.type == "cuda")):
            self._sample("the model's output", entry.module(*args, **kwargs))
        return self._samples

    def lend(self, parameter: torch.Tensor) -> torch.Tensor:
        weight = self._call_scope.lend(name := self._engine.weights.names[id(parameter)])
        if not self._placements.get(name):
            return weight
        return distribute_tensor(materialize(weight).detach(), self._mesh, self._placements[name], src_data_rank=None)

    def call(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = self._call_scope.run(entry, args, kwargs)
        if f"{entry.name}.weight" in self._placements:
            self._sample(entry.name, result)
        return result

    def _sample(self, name: str, result: Any) -> None:
        for tensor in Arguments((result,), {}).tensors[:1]:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else materialize(tensor)
            self._samples[name] = whole.shape, whole.flatten()[:: whole.numel() // SAMPLED | 1].clone()


def _differs(found: Sample | None, expected: Sample | None) -> bool:
    if found is None or expected is None or found[0] != expected[0]:
        return True
    if not found[1].is_floating_point():
        return False  # Rounding may tip a choice.
    tolerance = max(LEAST_TOLERANCE, TOLERANCE_IN_ROUNDINGS * torch.finfo(found[1].dtype).eps)
    return bool((found[1].float() - expected[1].float()).norm() > tolerance * expected[1].float().norm())


def _written_for_parts(symptom: str) -> OptionError:
    return OptionError(
        f"On whole tensors, this model that parallelize_module split {symptom}. Its code must be written for a rank's "
        "part of them, as when a number of heads was divided or a fused layer is cut in pieces. zfx does the splitting "
        "itself: leave the code as it is for one device, and pass tp_plan in the place of parallelize_module."
    )
