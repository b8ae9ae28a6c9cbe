"""What a config asks of each step, whichever optimizer takes it: clipping, skipping on overflow, and progress lines."""

import contextlib
import time
from collections.abc import Iterator

import torch

from zfx import torch_private
from zfx.engine.compiled_model import Engine, engine_of
from zfx.integrations.deepspeed.config import Config
from zfx.optim.base import GraphOptimizer
from zfx.optim.rebind import follow_compile
from zfx.parameters.sharded import Master


class Stepper:
    def __init__(self, model: torch.nn.Module, config: Config) -> None:
        self.engine, self.config = Engine.of(model), config
        self.grad_norm: torch.Tensor | None = None
        """Of the last step, before clipping."""
        self.was_skipped = False
        self.steps = 0
        self.skipped_steps = 0
        self._seconds = dict.fromkeys(("forward", "backward", "step"), 0.0)

    def measure(self, optimizer: torch.optim.Optimizer) -> torch.Tensor:
        """The global norm of the optimizer's gradients, summed in fp32 whatever their dtype. All ranks call it."""
        follow_compile(optimizer)
        parameters = [p for group in optimizer.param_groups for p in group["params"] if isinstance(p, Master)]
        engines = dict.fromkeys([self.engine, *map(engine_of, parameters)])  # Several models may share an optimizer.
        return torch.stack([_squared_norm(engine, optimizer) for engine in engines]).sum().sqrt()

    def step(self, optimizer: torch.optim.Optimizer, norm: torch.Tensor | None = None) -> None:
        """`norm` is what `measure` gave, if the caller has asked already."""
        overflows, limit = self._overflows(), self.config.max_grad_norm
        with self.timed("step"):
            if isinstance(optimizer, GraphOptimizer):
                optimizer.max_grad_norm = optimizer.max_grad_norm or limit
                optimizer.step()
                self.grad_norm = optimizer.grad_norm
            else:
                self.grad_norm = self.measure(optimizer) if norm is None else norm
                if limit is not None:
                    _scale_gradients(optimizer, (limit / (self.grad_norm + 1e-6)).clamp(max=1.0))
                optimizer.step()
        self.was_skipped = self._overflows() > overflows
        self.steps += 1
        self.skipped_steps += self.was_skipped
        self._print_progress(optimizer)

    def _overflows(self) -> int:
        scaler = self.engine.store.scaler
        if scaler is None:
            return 0
        if (event := self.engine.world.device.compute.record()) is not None:
            event.synchronize()  # The scheduler must stand still on the very step that is skipped.
        scaler.report()
        return scaler.skipped_steps

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        if not self.config.wall_clock_breakdown:
            yield
            return
        self.engine.world.device.finish()
        start = time.perf_counter()
        yield
        self.engine.world.device.finish()
        self._seconds[phase] += time.perf_counter() - start

    def _print_progress(self, optimizer: torch.optim.Optimizer) -> None:
        # Printed rather than logged: the config asked for these lines, and logging hides INFO by default.
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        if self.engine.world.rank != 0:
            return
        if self.config.steps_per_print and self.steps % self.config.steps_per_print == 0:
            rates = ", ".join(f"{float(group['lr']):.4g}" for group in optimizer.param_groups)
            norm = f"{float(self.grad_norm):.4g}" if self.grad_norm is not None else None
            print(f"zfx: step={self.steps} skipped={self.skipped_steps} lr=[{rates}] grad_norm={norm}", flush=True)
        if self.config.wall_clock_breakdown:
            times = " ".join(f"{phase}={1000 * spent:.1f}ms" for phase, spent in seconds.items())
            print(f"zfx: step={self.steps} {times}", flush=True)


def _squared_norm(engine: Engine, optimizer: torch.optim.Optimizer) -> torch.Tensor:
    engine.prepare_step()
    slots: dict[int, list[int]] = {}
    for parameter in _with_gradients(optimizer):
        if name := engine.weights.names.get(id(parameter)):
            bucket, slot = engine.layout.places[name]
            slots.setdefault(bucket.index, []).append(bucket.slots.index(slot))
    return engine.buckets.measure({bucket: {0: tuple(found)} for bucket, found in slots.items()})[0]


def _with_gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


@torch.no_grad()
def _scale_gradients(optimizer: torch.optim.Optimizer, factor: torch.Tensor) -> None:
    on_device = {factor.device: factor}  # Offloaded gradients are on the host.
    for parameter in _with_gradients(optimizer):
        assert parameter.grad is not None
        rows = torch_private.local_tensor(parameter.grad)
        if rows.device not in on_device:
            on_device[rows.device] = factor.to(rows.device)
        rows.mul_(on_device[rows.device])
