"""`zfx.gathered`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from zfx import torch_private
from zfx.capture.interception import Entry
from zfx.engine.engine import Engine
from zfx.engine.placement import REPLACED
from zfx.errors import OptionError, ZfxError
from zfx.runtime.agreement import digest
from zfx.runtime.masters import Master, user_attributes
from zfx.runtime.whole import gather_whole, mark_edited, scatter_whole

Weights = torch.nn.Module | torch.Tensor | Iterable[torch.nn.Module | torch.Tensor | None]


@contextlib.contextmanager
def gathered(weights: Weights, *, source: int | None = 0) -> Iterator[None]:
    """Within the block, the given modules' and parameters' weights are whole fp32 tensors. Enter it on every rank.

    At its end all ranks take the `source` rank's edits. With `source=None`, or after an error, edits are dropped.
    Parameters that aren't compiled are left as they are.
    """
    items = [weights] if isinstance(weights, torch.nn.Module | torch.Tensor) else weights
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise OptionError(f"zfx.gathered takes modules or parameters, not a {type(weights).__name__}.")
    masters: dict[Engine, dict[int, Any]] = {}
    buffers: dict[Engine, list[torch.Tensor]] = {}
    for item in items:
        owner = None
        for parameter in _parameters_of(item):
            master = parameter if isinstance(parameter, Master) else REPLACED.get(parameter)
            if master is not None:
                owner = master.zfx_engine
                masters.setdefault(owner, {})[id(master)] = master
        if owner is not None and isinstance(item, torch.nn.Module):
            buffers.setdefault(owner, []).extend(b for b in item.buffers() if b.layout is torch.strided)
    with contextlib.ExitStack() as stack:
        for engine, chosen in masters.items():
            # While the model runs, its weights are whole already.
            if not _is_running(engine):
                stack.enter_context(_gathered(engine, list(chosen.values()), buffers.get(engine, []), source))
        yield


def _parameters_of(item: Any) -> Iterable[Any]:
    if isinstance(item, torch.nn.Module):
        return item.parameters()
    if item is None or isinstance(item, torch.Tensor):
        return () if item is None else (item,)
    raise OptionError(f"zfx.gathered takes modules or parameters, not a {type(item).__name__}.")


def _is_running(engine: Engine) -> bool:
    return engine.session is not None or torch_private.in_backward()


@contextlib.contextmanager
def _gathered(engine: Engine, masters: list[Any], buffers: list[torch.Tensor], source: int | None) -> Iterator[None]:
    world = engine.world
    if source is not None and (type(source) is not int or not 0 <= source < world.size):
        raise OptionError(f"source must be a rank from 0 to {world.size - 1}, or None to only read, not {source!r}.")
    engine.machine.check_health()
    names = [engine.weights.names[id(master)] for master in masters]
    others = f" and {len(names) - 1} more (set {digest(names) % 1000})" if names[1:] else ""
    doing = f"zfx.gathered({names[0]}{others}, source={source})"
    world.agreement.together(doing)
    lender = Lender(engine, masters, buffers, source, f"the end of {doing}")
    with engine.interception.handled_by(lender), register_optimizer_step_pre_hook(lender.refuse_step):
        try:
            yield
        except Exception:
            if source is not None and engine.machine.fault is None:
                with contextlib.suppress(ZfxError), world.all_or_none(lender.doing):
                    raise
            raise
        finally:
            lender.restore_modules()
        lender.write_back()


class Lender:
    """The handler under which some masters stand for whole copies."""

    def __init__(
        self, engine: Engine, masters: list[Any], buffers: list[torch.Tensor], source: int | None, doing: str
    ) -> None:
        self.engine, self.source, self.doing = engine, source, doing
        self.outer = engine.interception.handler
        self.masters = {id(master): master for master in masters}
        with torch.inference_mode(False):
            self.wholes = {key: self._whole(master) for key, master in self.masters.items()}
        self._requires_grad = {key: whole.requires_grad for key, whole in self.wholes.items()}
        self._buffers = [(buffer, buffer.clone()) for buffer in buffers if source is not None and not buffer.is_meta]
        self._session: Any = None
        self._release_pages()

    def _whole(self, master: Any) -> torch.Tensor:
        lent = self.outer.lend(master)
        values = gather_whole(master, self.engine.world) if lent is master else lent.detach().clone()
        if values.is_floating_point():
            values = values.to(torch.promote_types(values.dtype, torch.float32))
        whole = torch.nn.Parameter(values, master.requires_grad)
        vars(whole).update(user_attributes(master))
        if whole.requires_grad:
            whole.register_hook(_refuse_gradient)
        REPLACED[whole] = master
        return whole

    def lend(self, parameter: Any) -> torch.Tensor:
        master: Any = parameter if isinstance(parameter, Master) else REPLACED.get(parameter, parameter)
        if id(master) in self.wholes and not _is_running(self.engine):
            return self.wholes[id(master)]
        return self.outer.lend(master)

    def call(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The model runs as it does outside the block, with the edits so far."""
        session = self.engine.session
        if not torch_private.in_backward() and (session is None or session is not self._session):
            self.restore_modules()
            self.write_back()
        self._session = session
        # Calls within this one come back here only if `generate`, rather than a forward, began the session.
        with self.engine.interception.handled_by(self.outer):
            if session is not None and self.source is not None:
                self.engine.machine.refresh_edited()
            return self.outer.call(entry, args, kwargs)

    def write_back(self) -> None:
        if self.source is None:
            return
        world = self.engine.world
        with torch_private.without_torch_function():
            with world.all_or_none(self.doing):
                self._check_shapes()
            changed = [self._write(master, self.wholes[key]) for key, master in self.masters.items()]
            moved = [not torch.equal(buffer, before) for buffer, before in self._buffers]
            reports = world.agreement.exchange((changed, moved), self.doing)
            for index, master in enumerate(self.masters.values()):
                if any(report[0][index] for report in reports):
                    mark_edited(master)
            for (buffer, before), was_edited in zip(self._buffers, reports[self.source][1], strict=True):
                if was_edited:
                    scatter_whole(buffer, buffer, world, self.source)
                    before.copy_(buffer)
        self._release_pages()

    def _check_shapes(self) -> None:
        for key, master in self.masters.items():
            whole = self.wholes[key]
            if whole.shape != master.shape or whole.dtype != torch.promote_types(whole.dtype, master.dtype):
                raise ZfxError(
                    f"{self.engine.weights.names[key]} became {whole.dtype} of shape {tuple(whole.shape)} inside "
                    "zfx.gathered, so no edit was kept: resize and convert the model before zfx.compile."
                )

    def _write(self, master: Any, whole: torch.Tensor) -> bool:
        assert self.source is not None
        changed = scatter_whole(whole, master, self.engine.world, self.source)
        if isinstance(self.outer, Lender) and (lent := self.outer.copy_of(master)) is not None:
            lent.detach().copy_(whole.detach())
        return changed

    def copy_of(self, master: Any) -> torch.Tensor | None:
        if id(master) in self.wholes or not isinstance(self.outer, Lender):
            return self.wholes.get(id(master))
        return self.outer.copy_of(master)

    def restore_modules(self) -> None:
        """Tying weights stores the copies in modules, and freezing a module reaches only the copies."""
        masters = {id(whole): self.masters[key] for key, whole in self.wholes.items()}
        for entry in self.engine.interception.entries:
            parameters = torch_private.parameter_dict(entry.module)
            parameters.update({name: masters[id(p)] for name, p in dict.items(parameters) if id(p) in masters})
        for key, whole in self.wholes.items():
            if whole.requires_grad != self._requires_grad[key]:
                self._requires_grad[key] = self.masters[key].requires_grad = whole.requires_grad

    def refuse_step(self, optimizer: torch.optim.Optimizer, *call: Any) -> None:
        if any(id(parameter) in self.masters for group in optimizer.param_groups for parameter in group["params"]):
            raise ZfxError("optimizer.step() would change weights that zfx.gathered holds: call it after the block.")

    def _release_pages(self) -> None:
        for state in self.engine.machine.states:
            state.release_pages()


def _refuse_gradient(gradient: torch.Tensor) -> None:
    raise ZfxError(
        "A weight from zfx.gathered is a copy, so its gradient would be lost: detach it, or use the weight within "
        "the model's forward."
    )
