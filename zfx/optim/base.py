"""What zfx's optimizers share: finding their parameters in the buckets, and running the update phase."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from zfx import torch_private
from zfx.engine.compiled_model import Engine, engine_of
from zfx.engine.pipelines import Pipeline, meet_at_step
from zfx.errors import OptionError
from zfx.ir.state import StateSpec
from zfx.optim.moments import Binding, Moments, key_of, steps_taken
from zfx.optim.rebind import follow_compile, outside_parameters
from zfx.parameters.pickling import refuse_other_rows
from zfx.parameters.sharded import Master
from zfx.runtime.device.background import finish_updates
from zfx.runtime.interrupts import Hold
from zfx.runtime.kernels import AdamRule, MuonRule, SgdRule, Table, kernels_for
from zfx.runtime.memory.buffers import Buffer
from zfx.runtime.optimizer_step import Members, Step


class GraphOptimizer(torch.optim.Optimizer):
    moments: tuple[StateSpec, ...]
    """All that its rules may keep, of which a group's rule takes the first few."""

    def __init__(self, params: Any, *args: Any, max_grad_norm: float | None = None, **kwargs: Any) -> None:
        if max_grad_norm is not None and not (isinstance(max_grad_norm, int | float) and max_grad_norm > 0):
            raise OptionError(f"max_grad_norm must be above 0, or None for no clipping, not {max_grad_norm!r}.")
        if kwargs.get("differentiable"):
            raise OptionError("zfx's optimizers update in place, outside autograd: leave out differentiable=True.")
        # The update is one fused kernel in any case.
        kwargs = {name: value for name, value in kwargs.items() if name not in ("fused", "foreach")}
        super().__init__(params, *args, **kwargs)
        self.max_grad_norm = max_grad_norm
        self.grad_norm: torch.Tensor | None = None
        """The global norm of the last step's gradients, before clipping. It stays on the device."""
        self._moments: dict[Engine, Moments] = {}
        follow_compile(self)
        self._specs_by_group()  # refuses bad options
        for engine, members in self._sort_parameters()[0].items():
            engine.setting = engine.setting.but(optimizer_state=self._state_specs(members))

    def rule(self, group: dict[str, Any]) -> AdamRule | SgdRule | MuonRule:
        raise NotImplementedError

    def _state_specs(self, members: list[tuple[int, Any]]) -> tuple[StateSpec, ...]:
        """For the graph of the model that has these parameters."""
        return max(self._specs_by_group(), key=len)

    def _specs_by_group(self) -> list[tuple[StateSpec, ...]]:
        return [self.moments[: self.rule(group).moment_count] for group in self.param_groups]

    @property
    def moment_names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.moments)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm, "grad_norm": None, "_moments": {}}

    def _sort_parameters(self) -> tuple[dict[Engine, list[tuple[int, Any]]], list[tuple[int, Any]]]:
        """Parameters with the number of their group: those of each compiled model, and the rest."""
        compiled: dict[Engine, list[tuple[int, Any]]] = defaultdict(list)
        plain: list[tuple[int, Any]] = []
        for number, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                (compiled[engine_of(parameter)] if isinstance(parameter, Master) else plain).append((number, parameter))
        return compiled, plain

    def _moments_of(self, engine: Engine) -> Moments:
        if engine not in self._moments:
            self._moments[engine] = Moments(engine)
        return self._moments[engine]

    def materialize_state(self, parameters: Iterable[torch.Tensor]) -> None:
        """Gives these compiled parameters their entries in `state`, as views that a loader can write into."""
        follow_compile(self)
        chosen = set(map(id, parameters))
        for engine, members in self._sort_parameters()[0].items():
            engine.settle()
            moments, specs = self._moments_of(engine), self._specs_by_group()
            moments.make_room(parameter for _, parameter in members)
            for number, parameter in members:
                if id(parameter) in chosen:
                    moments.bind(self.state, parameter, specs[number])

    def coded(self, parameter: Any) -> dict[StateSpec, Binding]:
        """The moments for which a parameter's entry in `state` has codes, and no values."""
        moments = self._moments.get(engine_of(parameter)) if isinstance(parameter, Master) else None
        binding, entry = moments and moments.bindings.get(id(parameter)), self.state.get(parameter, {})
        specs = (spec for spec in self.moments if spec.name not in entry and key_of(spec) in entry)
        return dict.fromkeys(specs, binding) if binding else {}

    def moment_buffers(self) -> list[Buffer]:
        stores = (store for moments in self._moments.values() for store in moments.stores.values())
        return [buffer for store in stores for buffer in store.buffers.values()]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        follow_compile(self)
        self._refuse_other_rows(state_dict)
        super().load_state_dict(state_dict)

    def _refuse_other_rows(self, state_dict: dict[str, Any]) -> None:
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        refuse_other_rows(
            (f"The optimizer's {key}", value, parameter)
            for number, parameter in zip(numbers, parameters, strict=False)
            for key, value in state_dict["state"].get(number, {}).items()
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        follow_compile(self)
        if not set_to_none:
            finish_updates()
        with torch_private.without_torch_function():
            super().zero_grad(set_to_none)

    @torch_private.without_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        follow_compile(self)
        with Hold(), torch.inference_mode(False), torch.no_grad(), torch_private.without_torch_function():
            compiled, plain = self._sort_parameters()
            pipeline = meet_at_step(compiled, clips=self.max_grad_norm not in (None, math.inf))
            with contextlib.ExitStack() as stack:
                for engine in compiled:
                    stack.enter_context(engine.ties.stepping())
                self._step(compiled, plain, pipeline)
        return loss

    def _step(
        self, compiled: dict[Engine, list[tuple[int, Any]]], plain: list[tuple[int, Any]], pipeline: Pipeline | None
    ) -> None:
        plain = [(number, parameter) for number, parameter in plain if parameter.grad is not None]
        if plain and any(engine.world.size > 1 for engine in compiled):
            raise outside_parameters()
        rules, specs = [self.rule(group) for group in self.param_groups], self._specs_by_group()
        limit = None if self.max_grad_norm is None or math.isinf(self.max_grad_norm) else self.max_grad_norm
        outside = [parameter.grad.float().square().sum() for _, parameter in plain]

        def members(engine: Engine) -> Members:
            try:
                return self._moments_of(engine).members(self.state, compiled[engine], specs)
            except BaseException as error:  # The others have their moments, and are in the update already.
                engine.world.sync.give_up(error)
                raise

        def begin(engine: Engine, others: list[torch.Tensor]) -> tuple[Step, Callable[[], None]]:
            moments, rates = self._moments_of(engine), _rates(self.param_groups, engine.device)
            counters = (moments.steps, moments.takes_part, moments.first_slots)
            total = torch.stack(others).sum() if others else None
            state = (self._state_specs(compiled[engine]), moments.stores)
            step = Step(engine.store, members(engine), rules, rates, *counters, *state, limit, total)
            try:
                program = engine.update_program(step.state)
                step.may_run_on = program.schedule.runs_on and moments.is_unaliased()
                return step, program.begin_update(step)
            except BaseException as error:
                engine.world.sync.give_up(error)
                raise

        begun: Iterable[Any]
        if len(compiled) == 1 and pipeline is None:
            begun = [engine.prepare_step(functools.partial(begin, engine, outside)) for engine in compiled]
        else:  # One norm spans everything, so each model's update needs the squares of all the others.
            for engine in compiled:
                engine.prepare_step()
            measured = {engine: engine.buckets.measure(members(engine)) for engine in compiled}
            squares = {engine: square for engine, (square, _) in measured.items()}
            outside += [pipeline.other_squares(measured, outside)] if pipeline else []
            begun = (
                begin(e, [square for other, square in squares.items() if other is not e] + outside) for e in compiled
            )
        control = None
        for step, finish in begun:
            finish()
            self.grad_norm, control = step.norm, step.control
        if not compiled:
            self.grad_norm = torch.stack(outside).sum().sqrt() if outside else torch.zeros(())
            control = torch.tensor([1.0, 1.0, 0.0], dtype=torch.float32, device=self.grad_norm.device)
            if limit is not None:
                control[1] = (limit / (self.grad_norm + 1e-6)).clamp(max=1.0)
        assert control is not None
        for number, parameter in plain:
            self._update_plain(parameter, self.param_groups[number], control.to(parameter.device))

    def _update_plain(self, parameter: torch.Tensor, group: dict[str, Any], control: torch.Tensor) -> None:
        """A parameter of no compiled model goes through the same kernel, on its own."""
        rule, state, device = self.rule(group), self.state[parameter], parameter.device
        assert not isinstance(rule, MuonRule)
        rule = AdamRule(**vars(rule)) if isinstance(rule, AdamRule) else rule  # Its moments stay exact.
        master = parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32)).contiguous()
        names = self.moment_names[: rule.moment_count]
        state["step"] = torch.as_tensor(steps_taken(state, names), dtype=torch.float32).to(device) + 1 - control[2]
        for name in names:
            state[name] = torch.zeros_like(master) if state.get(name) is None else state[name].to(master).contiguous()
        assert parameter.grad is not None
        kernels_for(device).update(
            rule,
            Table([(master.numel(), 0, 0, 0, 0)]),
            master=master.view(-1),
            grad=parameter.grad.to_dense().contiguous().view(-1),
            moments=tuple(state[name].view(-1) for name in names),
            weight=None,
            steps=state["step"].view(1),
            lr=_rates([group], device),
            control=control,
        )
        parameter.copy_(master)


def _rates(groups: list[dict[str, Any]], device: torch.device) -> torch.Tensor:
    # Filling takes the number as a launch argument, where copying from the host would wait for the device.
    rates = torch.empty(len(groups), dtype=torch.float32, device=device)
    for rate, group in zip(rates, groups, strict=True):
        rate.fill_(group["lr"])
    return rates
