"""An optimizer's groups and state, keyed by parameter name, in a form that zfx.optim and torch.optim share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from zfx.checkpoint import values
from zfx.checkpoint.deepspeed_zero import DeepSpeedCheckpoint
from zfx.checkpoint.errors import CheckpointError, some
from zfx.checkpoint.model_state import ModelState, fill, local_rows, page_releaser
from zfx.checkpoint.shards import Checkpoint, RankWriter
from zfx.checkpoint.stages import names_in, narrowed
from zfx.checkpoint.tensor_file import Source
from zfx.engine.compiled_model import Engine, engine_of
from zfx.errors import OptionError
from zfx.ir.state import StateSpec
from zfx.optim.base import GraphOptimizer
from zfx.optim.kinds import is_elementwise
from zfx.optim.moments import Binding, key_of
from zfx.optim.rebind import COUNTERS, follow_compile
from zfx.parameters.sharded import Master

# These say how an update is computed, not what it computes, so the live optimizer keeps its own.
NOT_SAVED = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}


Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


def listed(optimizers: Any) -> list[torch.optim.Optimizer]:
    given = optimizers if isinstance(optimizers, list | tuple) else [] if optimizers is None else [optimizers]
    return list(dict.fromkeys(map(unwrapped, given)))


def unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise OptionError(
            f"optimizer must be a torch.optim.Optimizer, a list of them or None, not a {type(optimizer).__name__}."
        )
    follow_compile(optimizer)
    return optimizer


def _kind(optimizer: torch.optim.Optimizer) -> str:
    """The class of torch.optim that it is a version of, if any."""
    known = (cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("torch.optim."))
    nearest = next(known)
    kind = (type(optimizer) if nearest is torch.optim.Optimizer else nearest).__name__
    return _by_decay(kind, optimizer.param_groups)


def _by_decay(kind: str, groups: list[dict[str, Any]]) -> str:
    return "AdamW" if kind == "Adam" and all(group.get("decoupled_weight_decay") for group in groups) else kind


def _named_groups(optimizer: torch.optim.Optimizer, model: ModelState) -> list[dict[str, torch.Tensor]]:
    """A parameter from outside the model goes by its position."""
    names = {id(parameter): name for name, parameter in model.parameters.items()}
    members = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if members and not any(id(parameter) in names for parameter in members):
        raise OptionError("The optimizer has none of this model's parameters: pass the one that trains it.")
    return [
        {names.get(id(p), f"parameter {index} of group {number}"): p for index, p in enumerate(group["params"])}
        for number, group in enumerate(optimizer.param_groups)
    ]


def describe_optimizer(optimizer: torch.optim.Optimizer, model: ModelState, writer: RankWriter) -> dict[str, Any]:
    def encoded(entries: dict[Any, Any], where: str, store: Any = writer.add_setting) -> dict[str, Any]:
        if not all(isinstance(key, str) for key in entries):
            raise OptionError(f"Can't save {where}, whose keys aren't all strings.")
        return {key: values.encode(entries[key], f"{where}/{key}", store) for key in sorted(entries)}

    groups, state, kind = [], {}, _kind(optimizer)
    for number, (group, members) in enumerate(
        zip(optimizer.param_groups, _named_groups(optimizer, model), strict=True)
    ):
        options = {key: value for key, value in group.items() if key not in NOT_SAVED}
        groups.append({"parameters": list(members), "options": encoded(options, f"groups/{number}")})
        for name, parameter in members.items():
            entry = dict(optimizer.state.get(parameter, {}))
            # torch's SGD counts no steps: having no state marks the first one.
            if entry and (kind != "SGD" or float(entry.pop("step", 1))):
                coded = optimizer.coded(parameter) if isinstance(optimizer, GraphOptimizer) else {}
                codes = {spec: entry.pop(key_of(spec)) for spec in coded}
                state[name] = encoded(entry, f"optimizer/{name}", writer.add_common)
                for spec, binding in coded.items():
                    key = writer.add_common(codes[spec], f"optimizer/{name}/{spec.name}", _decoded(binding, spec))
                    state[name][spec.name] = {"tensor": key}
    shared = {key: value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor)}
    return {"kind": kind, "groups": groups, "state": state, "shared": encoded(shared, "optimizer")}


def _decoded(binding: Binding, spec: StateSpec) -> Source:
    """Values depend on no layout, as codes and their blocks do, and any AdamW can go on from them."""

    def blocks(start: int, stop: int) -> Iterator[torch.Tensor]:
        yield from binding.store.decoded(spec, binding.slot, start, stop)
        binding.store.release_pages()

    return Source(tuple(binding.store.rows(spec, binding.slot).shape), torch.bfloat16, blocks)


def _encode(binding: Binding, spec: StateSpec, source: Source, first: int) -> None:
    def read(start: int, stop: int) -> torch.Tensor:
        return source.read_into(torch.empty(stop - start, dtype=torch.float32, device="cpu"), first + start)

    binding.store.encode(spec, binding.slot, read)
    binding.store.release_pages()


def loaders_for(
    checkpoint: Checkpoint | DeepSpeedCheckpoint,
    optimizers: list[torch.optim.Optimizer],
    model: ModelState,
    in_pipeline: bool,
) -> list["OptimizerLoader"]:
    """Pairs each optimizer with the saved one that fits it, in whatever order. It changes nothing.

    In a pipeline each has only a part of a saved one.
    """

    def refusal(misfit: str | None) -> CheckpointError:
        return CheckpointError(
            f"{checkpoint.path} doesn't fit the optimizer: {misfit}. Build the optimizer as it was when saving, or "
            "leave it out to load the weights alone."
        )

    if isinstance(checkpoint, DeepSpeedCheckpoint):
        groups = zip(optimizers[0].param_groups, _named_groups(optimizers[0], model), strict=True)
        live = [{key: g[key] for key in g.keys() - NOT_SAVED} | {"params": names} for g, names in groups]
        saved = [checkpoint.describe_optimizer(_kind(optimizers[0]), live)]
    else:
        described = checkpoint.manifest["optimizer"] or []
        saved = list(described) if isinstance(described, list) else [described]
    if not saved or (len(saved) != len(optimizers) and not in_pipeline):
        raise refusal(f"it was saved with {len(saved)}, not {len(optimizers)}" if saved else "it was saved without one")
    loaders = []
    for optimizer in optimizers:
        parts = [narrowed(each, [*_named_groups(optimizer, model)]) for each in saved] if in_pipeline else saved
        candidates = [OptimizerLoader(checkpoint, optimizer, model, description) for description in parts]
        if (loader := next((each for each in candidates if each.misfit() is None), None)) is None:
            raise refusal(candidates[0].misfit())
        if not in_pipeline:
            del saved[candidates.index(loader)]
        loaders.append(loader)
    taken = {name for loader in loaders for name in names_in(loader.saved)}
    if left := sorted({name for each in saved for name in names_in(each) if name in model.parameters} - taken):
        raise refusal(f"it also has {some(left)}")
    return loaders


class OptimizerLoader:
    def __init__(
        self,
        checkpoint: Checkpoint | DeepSpeedCheckpoint,
        optimizer: torch.optim.Optimizer,
        model: ModelState,
        saved: dict[str, Any],
    ) -> None:
        self.checkpoint, self.optimizer, self.saved = checkpoint, optimizer, saved
        self.groups = _named_groups(optimizer, model)

    def misfit(self) -> str | None:
        kind = _kind(self.optimizer)
        if kind not in (
            self.saved["kind"],
            _by_decay(self.saved["kind"], [g["options"] for g in self.saved["groups"]]),
        ):
            return f"it holds the state of {self.saved['kind']}, not of {kind}"
        if len(self.saved["groups"]) != len(self.groups):
            return f"it has {len(self.saved['groups'])} parameter groups, not {len(self.groups)}"
        for number, (saved, members) in enumerate(zip(self.saved["groups"], self.groups, strict=True)):
            if differing := sorted(set(saved["parameters"]) ^ set(members)):
                return f"they disagree on whether group {number} has {some(differing)}"
        return None

    def _read(self, tree: Any, device: torch.device | str = "cpu") -> Any:
        return values.decode(tree, lambda key: _placed(self.checkpoint.source(key).read(), device))

    def _source(self, tree: Any) -> Source | None:
        key = values.tensor_key(tree)
        return None if key is None else self.checkpoint.source(key)

    def load(self, engines: list[Engine]) -> None:
        optimizer, device = self.optimizer, engines[0].device
        for group, saved in zip(optimizer.param_groups, self.saved["groups"], strict=True):
            for key, tree in saved["options"].items():
                if isinstance(group.get(key), torch.Tensor):  # A scheduler or a captured graph may refer to it.
                    group[key].copy_(torch.as_tensor(self._read(tree)))
                else:
                    group[key] = self._read(tree)
        optimizer.state.update({key: self._read(tree, device) for key, tree in self.saved["shared"].items()})
        in_buffers = []
        for group, members in zip(optimizer.param_groups, self.groups, strict=True):
            for name, parameter in members.items():
                entry = self.saved["state"].get(name)
                if entry and isinstance(optimizer, GraphOptimizer) and _has_moment_buffers(parameter):
                    in_buffers.append((parameter, entry))
                    continue
                optimizer.state.pop(parameter, None)
                if entry is not None:
                    optimizer.state[parameter] = {k: self._new(k, tree, parameter, group) for k, tree in entry.items()}
        if isinstance(optimizer, GraphOptimizer):
            optimizer.materialize_state([parameter for parameter, _ in in_buffers])
            release = page_releaser(engines, [optimizer])
            for parameter, entry in in_buffers:
                self._fill_views(optimizer, parameter, entry, release)

    def _fill_views(
        self, optimizer: GraphOptimizer, parameter: torch.Tensor, entry: dict[str, Any], release: Callable[..., None]
    ) -> None:
        state = optimizer.state[parameter]
        has_moments = any(entry.get(name) is not None for name in optimizer.moment_names)
        state["step"].fill_(float(self._read(entry.get("step", has_moments))))
        filled = {"step"}
        for spec, binding in optimizer.coded(parameter).items():
            if (source := self._source(entry.get(spec.name))) is not None:
                _encode(binding, spec, source, local_rows(parameter)[1])
                filled |= {spec.name, key_of(spec)}
        for key in (state.keys() | entry.keys()) - filled:
            source = self._source(entry.get(key))
            if key in optimizer.moment_names and key in state and source is not None:
                fill(state[key], source, release)
            elif key in entry:
                state[key] = self._new(key, entry[key], parameter, {})
            else:
                del state[key]

    def _new(self, key: str, tree: Any, parameter: torch.Tensor, group: dict[str, Any]) -> Any:
        source, device = self._source(tree), local_rows(parameter)[0].device
        if source is None or not is_elementwise(self.optimizer):
            return self._read(tree, device)
        if key in COUNTERS or source.shape != tuple(parameter.shape):
            on_device = group.get("fused") or group.get("capturable") or isinstance(self.optimizer, torch.optim.ASGD)
            return source.read().to(device if on_device or source.shape else "cpu")
        dtype = (
            torch.promote_types(parameter.dtype, torch.float32) if isinstance(parameter, Master) else parameter.dtype
        )
        moment = torch.empty_like(parameter.detach(), dtype=dtype, memory_format=torch.contiguous_format)
        fill(moment, source)
        return moment


def _placed(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Optimizers keep counters on the host, and a host scalar also works in any device's arithmetic."""
    return tensor.to(device) if tensor.dim() else tensor


def _has_moment_buffers(parameter: Any) -> bool:
    if not isinstance(parameter, Master):
        return False
    engine = engine_of(parameter)
    return engine.layout.places[engine.weights.names[id(parameter)]][0].trainable
