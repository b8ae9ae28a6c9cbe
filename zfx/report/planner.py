"""`zfx.plan`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from zfx.capture.interception import Interception
from zfx.errors import OptionError
from zfx.ir.layout import Parameter, describe_parameters, plan_layout
from zfx.ir.mesh import TENSOR
from zfx.ir.setting import Setting, Strategy
from zfx.ir.state import ADAM_8BIT_STATE, StateSpec, adam_state
from zfx.options import Options
from zfx.parameters.device_mesh import axis_sizes
from zfx.pipeline import passes_for, rewrite
from zfx.planning.budget import choose
from zfx.planning.simulate.profiles import cost_model
from zfx.report.dry_run import DryRun
from zfx.report.report import Report
from zfx.report.step import Step
from zfx.report.stitch import Region, causes, stitch

Device = str | os.PathLike[str]
MOMENTS = {
    "adamw": adam_state(),
    "adamw8bit": ADAM_8BIT_STATE,
    "adam": adam_state(),
    "amsgrad": adam_state(3),
    "muon": (StateSpec("momentum_buffer"),),
    "sgd": (),
    "sgd-momentum": (StateSpec("momentum_buffer"),),
}
"""What each optimizer keeps for a weight."""
ESTIMATED = (
    "The call isn't one graph, so the peak, traffic and time are estimates. "
    "Opaque code ran on made-up values, and its arithmetic is left out."
)


def plan(
    model: torch.nn.Module,
    inputs: tuple | Mapping[str, Any],
    *,
    world_size: int,
    device: Device = "cpu",
    accumulating: bool = False,
    optimizer: str = "adamw",
    **compile_options: Any,
) -> Report:
    """The report of one step under `zfx.compile(model, **compile_options)` on `world_size` ranks.

    It needs no process group, device or weights, and leaves the model as it was. `inputs` are one rank's: a tuple, or
    a dict of keywords. `device` names a hardware profile or its file. With `accumulating`, the step is a micro-batch
    that finds the gradients of an earlier one. `optimizer` is "adamw", "adamw8bit", "adam", "amsgrad", "sgd",
    "sgd-momentum" or "muon", which leaves embeddings, heads and all but matrices to AdamW.
    """
    options = Options.from_keywords(**compile_options | {"mesh": axis_sizes(compile_options.get("mesh"))})
    return Report(Planner(model, inputs, options, world_size, device, optimizer).step(options.stage, accumulating))


class Planner:
    """Traces a model once, for any number of stages, meshes and options of the same precision."""

    def __init__(
        self,
        model: torch.nn.Module,
        inputs: Any,
        options: Options,
        world_size: int,
        device: Device,
        optimizer: str = "adamw",
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise OptionError(f"zfx.plan takes a torch.nn.Module, not a {type(model).__name__}.")
        if type(world_size) is not int or world_size < 1:
            raise OptionError(f"world_size must be a whole number of at least 1, not {world_size!r}.")
        if not isinstance(optimizer, str) or optimizer.lower() not in MOMENTS:
            raise OptionError(f"Unknown optimizer {optimizer!r}: use one of {', '.join(map(repr, MOMENTS))}.")
        args, kwargs = _call(inputs)
        self.moments = MOMENTS[optimizer.lower()]
        self.name, self.options, self.world_size = type(model).__name__, options, world_size
        self.cost = cost_model(device, world_size)
        self._model, self._described = model, dict[tuple, list[Parameter]]()
        self.parameters = self._parameters_under(options)
        if optimizer.lower() == "muon":
            self.moments = (replace(self.moments[0], orthogonalized=_hidden_matrices(model, self.parameters)),)
        setting = self.setting(options)
        passes_for(setting)

        run = DryRun(model, setting.layout)
        run.run(args, kwargs, options)
        self.opaque = causes(run.verdicts)
        self.notes = [ESTIMATED] if self.opaque else []
        if run.stopped:
            self.notes.append(f"Later activations are left out, since forward can't go on without data: {run.stopped}")
        if not self.opaque and isinstance(whole := run.parts[0], Region):
            self.trace, self.tangents = whole.trace, whole.tangents
        else:
            self.trace, self.tangents = stitch(run.parts, setting, run.weights.trainable), None

    def setting(self, options: Options) -> Setting:
        layout = plan_layout(self._parameters_under(options), options, self.world_size)
        return Setting(options, layout, Strategy.as_asked(options, layout), self.cost, optimizer_state=self.moments)

    def _parameters_under(self, options: Options) -> list[Parameter]:
        """These options say which of them are split."""
        key = dict(options.mesh or ()).get(TENSOR, 1), options.tp_plan, options.expert_parallel
        if key not in self._described:
            self._described[key] = _parameters(self._model, options)
        return self._described[key]

    def step(self, stage: int | str, accumulating: bool, options: Options | None = None) -> Step:
        setting = self.setting(replace(options or self.options, stage=stage)).but(tangents=self.tangents)
        notes = list(self.notes)
        if setting.options.memory_budget is not None or stage == "auto":
            setting, choices = choose(self.trace, setting)
            notes += choices
        graph = rewrite(self.trace, setting)
        return Step(self.name, self.trace, graph, setting, accumulating=accumulating, opaque=self.opaque, notes=notes)


def _call(inputs: Any) -> tuple[tuple, dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, tuple | list):
        return tuple(inputs), {}
    if isinstance(inputs, torch.Tensor):
        return (inputs,), {}
    raise OptionError(f"inputs must be a tuple of arguments or a dict of keywords, not a {type(inputs).__name__}.")


def _hidden_matrices(model: torch.nn.Module, parameters: list[Parameter]) -> frozenset[str]:
    """A head has the shape of an embedding."""
    embeddings = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    tables = {(module.num_embeddings, module.embedding_dim) for module in embeddings}
    return frozenset(p.name for p in parameters if p.trainable and len(p.shape) == 2 and p.shape not in tables)


def _parameters(model: torch.nn.Module, options: Options) -> list[Parameter]:
    parameters = describe_parameters(model, options)
    interception = Interception.of(model)
    if interception is None or interception.owner is None or interception.owner.model is not model:
        return parameters
    # A compiled model shows its fp32 masters.
    places = interception.owner.layout.places
    return [
        replace(p, dtype=options.working_dtype(places[p.name][0].dtype)) if p.name in places else p for p in parameters
    ]
