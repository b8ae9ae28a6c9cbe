"""Makes any `torch.optim` optimizer right on a compiled model, through torch's global step hooks."""

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from zfx import torch_private
from zfx.engine.compiled_model import Engine, engine_of
from zfx.engine.pipelines import meet_at_step
from zfx.errors import ZfxError
from zfx.optim.base import GraphOptimizer
from zfx.optim.kinds import has_own_references, is_elementwise, steps_by_parameter
from zfx.optim.rebind import follow_compile, follow_load, outside_parameters
from zfx.parameters.full_tensor import gather_whole
from zfx.parameters.sharded import Master, distribute_like, user_attributes
from zfx.runtime.interrupts import Hold

_UNDER_WAY: "weakref.WeakKeyDictionary[torch.optim.Optimizer, contextlib.ExitStack]" = weakref.WeakKeyDictionary()
_STAND_INS: "weakref.WeakKeyDictionary[torch.optim.Optimizer, dict[int, Any]]" = weakref.WeakKeyDictionary()


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    register_optimizer_step_post_hook(_mark_end_of_step)


@torch_private.without_dynamo
def _mark_end_of_step(optimizer: torch.optim.Optimizer, *call: Any) -> None:
    for engine in {engine_of(p) for group in optimizer.param_groups for p in group["params"] if isinstance(p, Master)}:
        engine.meter.end_step()


def _hold_signals() -> Hold:
    """For as long as the step that called the hook runs. If it raises, no hook of ours runs after it."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return Hold(during=next(f for f in callers if f.f_globals.get("__name__") == torch.optim.Optimizer.__module__))


@torch_private.without_dynamo
def _before_step(optimizer: torch.optim.Optimizer, args: tuple, kwargs: dict[str, Any]) -> Any:
    if isinstance(optimizer, GraphOptimizer):
        return None
    _after_step(optimizer)  # in case the last step raised
    follow_compile(optimizer)
    masters = [p for group in optimizer.param_groups for p in group["params"] if isinstance(p, Master)]
    if not masters:
        return None
    plain = (p for group in optimizer.param_groups for p in group["params"] if not isinstance(p, Master | DTensor))
    if engine_of(masters[0]).world.size > 1 and any(p.grad is not None for p in plain):
        raise outside_parameters()
    if isinstance(optimizer, torch.optim.LBFGS):
        if any(isinstance(master, DTensor) or engine_of(master).store.scaler for master in masters):
            raise ZfxError(
                "LBFGS runs the model inside its step, which needs one rank and no fp16: use another optimizer."
            )
        _UNDER_WAY[optimizer] = contextlib.ExitStack()
        _UNDER_WAY[optimizer].enter_context(_hold_signals())
        return None
    closure, loss = kwargs.get("closure", args[1] if len(args) > 1 else None), None
    if callable(closure):
        # Its gradients are needed now, before the step begins.
        with torch.enable_grad():
            loss = closure()
        args, kwargs = (args[0], lambda: loss), {name: item for name, item in kwargs.items() if name != "closure"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_hold_signals())
        by_parameter = _prepare(optimizer, masters, stack)
        under_way = _UNDER_WAY[optimizer] = stack.pop_all()

    def step_each() -> Any:
        """As the closure it comes after the user's hooks, and it leaves nothing for the step that calls it."""
        _step_by_parameter(optimizer, by_parameter)
        under_way.enter_context(_gradients_replaced(dict.fromkeys(by_parameter)))
        return loss

    return ((args[0], step_each), {}) if by_parameter else (args, kwargs)


@torch_private.without_dynamo
def _after_step(optimizer: torch.optim.Optimizer, *call: Any) -> None:
    if optimizer in _UNDER_WAY:
        _UNDER_WAY.pop(optimizer).close()


def _prepare(optimizer: torch.optim.Optimizer, masters: list[Any], stack: contextlib.ExitStack) -> list[Any]:
    """Gives the parameters that are to step one at a time."""
    engines = list(dict.fromkeys(engine_of(master) for master in masters))
    pipeline = meet_at_step(engines, clips=False)
    for engine in engines:
        engine.prepare_step()
    if is_elementwise(optimizer):
        follow_load(optimizer)
    overflows = [pipeline.overflowed(engines)] if pipeline else [_overflowed(engine) for engine in engines]
    trained = [master for master in masters if master.grad is not None]
    if any(overflows):
        stack.enter_context(_gradients_replaced(dict.fromkeys(trained)))
        return []
    for engine in engines:
        stack.enter_context(engine.ties.stepping())
        names = (engine.weights.names[id(master)] for master in trained if engine_of(master) is engine)
        buckets = sorted({engine.layout.places[name][0].index for name in names})
        for bucket in buckets:
            engine.store.await_weights(bucket)
        stack.enter_context(engine.store.updating())
        stack.callback(engine.refresher.refresh, buckets)
        stack.callback(_count_moments, optimizer, engine, trained)
    # Whole weights are derived after the step, so its ops needn't keep them up to date.
    torch.autograd.graph.increment_version(trained)
    if any(isinstance(master, DTensor) for master in masters) and not is_elementwise(optimizer):
        if steps_by_parameter(optimizer):
            return trained
        if not has_own_references(optimizer, masters):
            stack.enter_context(_on_whole_tensors(optimizer, trained))
            return []
    with torch_private.without_torch_function():  # Asking a weight for its dtype would take as long as its update.
        narrow = [master for master in trained if master.grad.dtype != master.dtype]
    wider = {master: master.grad.to(master.dtype) for master in narrow}
    stack.enter_context(_gradients_replaced(wider))
    return []


@torch.no_grad()
def _step_by_parameter(optimizer: torch.optim.Optimizer, masters: list[Any]) -> None:
    groups, chosen = optimizer.param_groups, set(map(id, masters))
    try:
        for group in groups:
            for master in (master for master in group["params"] if id(master) in chosen):
                optimizer.param_groups = [group | {"params": [master]}]
                with _on_whole_tensors(optimizer, [master]):
                    torch_private.bare_step(optimizer)(optimizer)
    finally:
        optimizer.param_groups = groups


def _count_moments(optimizer: torch.optim.Optimizer, engine: Engine, masters: list[Any]) -> None:
    """So that reports show the state that this optimizer keeps."""
    master = next((master for master in masters if engine_of(master) is engine and master.ndim), None)
    if master is not None and is_elementwise(optimizer):
        moments = sum(
            getattr(value, "shape", None) == master.shape for value in optimizer.state.get(master, {}).values()
        )
        engine.setting = engine.setting.but(moments=moments)


def _overflowed(engine: Engine) -> bool:
    store = engine.store
    if store.scaler is None:
        return False
    overflowed = engine.buckets.measure({})[1]
    store.scaler.adjust(overflowed)
    return bool(overflowed)


@contextlib.contextmanager
def _gradients_replaced(replacements: dict[Any, torch.Tensor | None]) -> Iterator[None]:
    originals = {master: master.grad for master in replacements}
    for master, gradient in replacements.items():
        master.grad = gradient
    try:
        yield
    finally:
        for master, gradient in originals.items():
            master.grad = gradient


@contextlib.contextmanager
def _on_whole_tensors(optimizer: torch.optim.Optimizer, masters: list[Any]) -> Iterator[None]:
    """Every rank takes the whole step for these. A stand-in is the same object in each step, since it may be a key."""
    wholes, kept = {}, _STAND_INS.setdefault(optimizer, {})
    for master in masters:
        values = gather_whole(master, engine_of(master).world)
        whole = wholes[master] = kept.setdefault(id(master), torch.nn.Parameter(values.new_empty(0)))
        whole.data = values
        vars(whole).update(user_attributes(master))
        whole.grad = gather_whole(master.grad, engine_of(master).world).to(whole.dtype)
    versions = {master: torch_private.version(master) for master in masters}
    _swap(optimizer, wholes)
    try:
        yield
    except GeneratorExit:  # The step raised, and the collector may be taking these tensors apart.
        wholes.clear()
        raise
    finally:
        _swap(optimizer, {whole: master for master, whole in wholes.items()})
        for master, whole in wholes.items():
            # An optimizer that only wraps others has left the update to them.
            if torch_private.version(master) == versions[master]:
                master.detach().copy_(distribute_like(whole.detach(), master))
            whole.grad, whole.data = None, whole.new_empty(0)


def _swap(optimizer: torch.optim.Optimizer, replacements: dict[Any, Any]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(parameter, parameter) for parameter in group["params"]]
    for old, new in replacements.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
