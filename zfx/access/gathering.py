"""`zfx.gathered`."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from zfx import torch_private
from zfx.access.block_edits import ALIKE, Source, check_source, failing_together, fingerprint, kept_edits, warn_of_loss
from zfx.capture.interception import Entry
from zfx.engine.compiled_model import Engine, engine_of
from zfx.errors import OptionError, ZfxError
from zfx.parameters.full_tensor import gather_whole, mark_edited, scatter_whole
from zfx.parameters.mirrors import is_known, is_rounded, version_of, versions
from zfx.parameters.parts import is_sharded
from zfx.parameters.references import master_of
from zfx.parameters.sharded import Master, user_attributes
from zfx.runtime.comm.invitation import all_attend
from zfx.runtime.comm.rank_sync import digest

logger = logging.getLogger("zfx")

Weights = torch.nn.Module | torch.Tensor | Iterable[torch.nn.Module | torch.Tensor | None]

# Seconds for which a rank that may be alone in a block waits for the others.
PATIENCE_TO_READ = 2.0
PATIENCE_TO_EDIT = 10.0

_COPIES = WeakIdKeyDictionary()
"""The master that each gathered copy stands for."""


@contextlib.contextmanager
def gathered(weights: Weights, *, source: int | None = 0) -> Iterator[None]:
    """A context manager in which `weights` are full fp32 tensors. Enter it on every rank.

    `weights` is a module, a parameter, or an iterable of them. At the end, all ranks take the edits of rank `source`.
    After an error edits are dropped, and with `source=None` they are dropped with a warning. Parameters that aren't
    compiled are left as they are.
    """
    with gathered_for(weights, source, "zfx.gathered", "source"):
        yield


@contextlib.contextmanager
def gathered_for(weights: Weights, source: Source, caller: str, argument: str, widens: bool = True) -> Iterator[None]:
    """`caller` and `argument` are the names under which the user knows the block and its `source`.

    Unless it `widens`, the weights are in their working dtype.
    """
    items = [weights] if isinstance(weights, torch.nn.Module | torch.Tensor) else weights
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise OptionError(f"zfx.gathered takes modules or parameters, not a {type(weights).__name__}.")
    masters: dict[Engine, dict[int, Any]] = {}
    buffers: dict[Engine, list[torch.Tensor]] = {}
    for item in items:
        owner = None
        for parameter in _parameters_of(item):
            if isinstance(master := _master_behind(parameter), Master):
                owner = engine_of(master)
                masters.setdefault(owner, {})[id(master)] = master
        if owner is not None and isinstance(item, torch.nn.Module):
            buffers.setdefault(owner, []).extend(b for b in item.buffers() if b.layout is torch.strided)
    with contextlib.ExitStack() as stack:
        for engine, chosen in masters.items():
            # While the model runs, its weights are whole already.
            if not _is_running(engine):
                check_source(source, engine.world, argument)
                names = [engine.weights.names[key] for key in chosen]
                others = f" and {len(names) - 1} more (set {digest(names) % 1000})" if names[1:] else ""
                doing = f"{caller}({names[0]}{others}, {argument}={None if source is ALIKE else source})"
                engine.store.check_health()
                lender = Lender(engine, list(chosen.values()), buffers.get(engine, []), source, doing, widens)
                stack.enter_context(_lending(lender))
        yield


def _master_behind(parameter: Any) -> Any:
    return (
        parameter
        if parameter is None or isinstance(parameter, Master)
        else _COPIES.get(parameter, master_of(parameter))
    )


def _parameters_of(item: Any) -> Iterable[Any]:
    if isinstance(item, torch.nn.Module):
        return item.parameters()
    if item is None or isinstance(item, torch.Tensor):
        return () if item is None else (item,)
    raise OptionError(f"zfx.gathered takes modules or parameters, not a {type(item).__name__}.")


def _is_running(engine: Engine) -> bool:
    return engine.call_scope is not None or torch_private.in_backward()


@contextlib.contextmanager
def _lending(lender: "Lender") -> Iterator[None]:
    engine, doing = lender.engine, lender.doing
    meets = lender.source is not None and not lender.may_be_alone
    with engine.interception.handled_by(lender), register_optimizer_step_pre_hook(lender.refuse_step):
        try:
            with failing_together(engine.world, f"the end of {doing}") if meets else contextlib.nullcontext():
                yield
        finally:
            lender.restore_modules()
        lender.write_back(f"the end of {doing}", meets)


class Lender:
    """The handler under which some masters stand for whole copies."""

    _last_alone = -PATIENCE_TO_READ
    """When this rank last found that the others had not come to a block."""

    def __init__(
        self, engine: Engine, masters: list[Any], buffers: list[Any], source: Source, doing: str, widens: bool
    ) -> None:
        self.engine, self.source, self.doing, self._widens = engine, source, doing, widens
        self.outer = engine.interception.handler
        self.masters = {id(master): master for master in masters}
        self.names = [engine.weights.names[key] for key in self.masters]
        # Before stage 3 DeepSpeed's block does nothing, so scripts also enter it on one rank.
        self.may_be_alone = source is ALIKE and engine.setting.strategy.stage < 3
        self._gathers, self._rounds = self._meet()
        with torch.inference_mode(False):
            self._buckets = {} if widens or not self._gathers else self._allocate_buckets()
            self.wholes = {key: self._whole(master) for key, master in self.masters.items()}
        self.fingerprints = {key: fingerprint(whole) for key, whole in self.wholes.items()}
        self._versions = dict(zip(self.masters, versions(masters), strict=True))
        self._requires_grad = {key: whole.requires_grad for key, whole in self.wholes.items()}
        self._buffers = [(b, b.clone()) for b in buffers if isinstance(source, int) and not b.is_meta]
        self._release_pages()

    def _meet(self) -> tuple[bool, bool]:
        """Whether the masters are gathered, and whether the copies may be less precise than they."""
        engine = self.engine
        with torch_private.without_torch_function():
            masters = [master for master in self.masters.values() if self.outer.lend(master) is master]
            are_known, are_rounded = all(map(is_known, masters)), any(map(is_rounded, masters))
        if self.may_be_alone and are_known:
            if not are_rounded or not self._widens:
                return False, are_rounded or not self._widens
            # A loop over parameters on one rank shouldn't wait for each.
            waits = time.monotonic() > Lender._last_alone + PATIENCE_TO_READ
            if not all_attend(engine.world, self.doing, PATIENCE_TO_READ if waits else 0):
                Lender._last_alone = time.monotonic()
                return False, True
        engine.world.sync.together(self.doing)
        return True, not self._widens

    def _allocate_buckets(self) -> dict[int, tuple[torch.Tensor, int]]:
        """Copies that fill a bucket lie as a gather would leave them, so that `generate` needs none of its own."""
        names = set(self.names)
        buckets = {}
        for state in self.engine.store.states:
            bucket = state.bucket
            if not state.keeps_weights_whole and names.issuperset(slot.name for slot in bucket.slots):
                whole = torch.zeros(bucket.whole_numel, dtype=bucket.dtype, device=self.engine.device)
                buckets[bucket.index] = whole, state.generation
        return buckets

    def _place(self, master: Any) -> tuple[Any, Any]:
        bucket, slot = self.engine.layout.places[self.engine.weights.names[id(master)]]
        return self.engine.store.states[bucket.index], slot

    def _values(self, master: Any) -> torch.Tensor:
        state, slot = self._place(master)
        dtype = self._dtype(master)
        if (lent := self.outer.lend(master)) is not master:
            return lent.detach().to(dtype, copy=True)
        if self._gathers or not is_sharded(master):
            return gather_whole(master, self.engine.world, None if self._widens else dtype).to(dtype)
        return slot.view(self.engine.gatherer.whole(state.bucket.index)).to(dtype, copy=True)

    def _dtype(self, master: Any) -> torch.dtype:
        working = self._place(master)[0].bucket.dtype
        return torch.promote_types(working, torch.float32) if self._widens and working.is_floating_point else working

    def _whole(self, master: Any) -> torch.Tensor:
        values, (state, slot) = self._values(master), self._place(master)
        if state.bucket.index in self._buckets and values.numel():
            # With a storage of its own, since whoever saves a view saves all that it is a view of.
            values = torch.from_dlpack(slot.view(self._buckets[state.bucket.index][0]).copy_(values))
        whole = torch.nn.Parameter(values, master.requires_grad)
        vars(whole).update(user_attributes(master))
        if whole.requires_grad:
            whole.register_hook(_refuse_gradient)
        _COPIES[whole] = master
        return whole

    def lend(self, parameter: Any) -> torch.Tensor:
        master = _master_behind(parameter)
        if id(master) in self.wholes and not _is_running(self.engine):
            return self.wholes[id(master)]
        return self.outer.lend(master)

    def call(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        with self.aside():
            return self.outer.call(entry, args, kwargs)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """The model runs as it does outside the block, with the edits so far."""
        if not torch_private.in_backward():
            self.restore_modules()
            self.write_back(f"a call of the model in {self.doing}", meets=isinstance(self.source, int))
        with self.engine.interception.handled_by(self.outer):
            yield

    def nbytes(self) -> int:
        return sum(whole.nbytes for whole in self.wholes.values())

    def whole_buckets(self) -> dict[int, torch.Tensor]:
        states = self.engine.store.states
        return {index: whole for index, (whole, since) in self._buckets.items() if states[index].generation == since}

    def write_back(self, doing: str, meets: bool) -> None:
        """Unless the ranks always meet here, a rank that only read goes on without a word."""
        world = self.engine.world
        now = {key: fingerprint(whole) for key, whole in self.wholes.items()}
        edits = [None if now[key] == before else now[key] for key, before in self.fingerprints.items()]
        self.fingerprints = now
        if any(edits):
            self._buckets = {}
        if not meets and not any(edits):
            return
        if self.source is None or (self.may_be_alone and not all_attend(world, doing, PATIENCE_TO_EDIT)):
            warn_of_loss([name for name, edit in zip(self.names, edits, strict=True) if edit], self.source)
            return
        source = self.source if isinstance(self.source, int) else 0
        with torch_private.without_torch_function():
            with world.all_or_none(doing):
                self._check_shapes()
            moved = [not torch.equal(buffer, before) for buffer, before in self._buffers]
            reports = world.sync.exchange((edits, moved, self._rounds), doing)
            if any(any(report[0]) for report in reports):  # All ranks gather anew, or none does.
                self._buckets = {}
            kept = kept_edits(self.names, [report[0] for report in reports], self.source)
            for master in itertools.compress(self.masters.values(), kept):
                self._write(master, source, rounded=reports[source][2])
            for buffer, before in itertools.compress(self._buffers, reports[source][1]):
                scatter_whole(buffer, buffer, world, source)
                before.copy_(buffer)
        if any(kept) and not self.engine.shards_weights:  # So one rank may go on to read or run the model alone.
            self.engine.refresher.refresh_edited()
            world.sync.together(doing)
        self._release_pages()

    def _check_shapes(self) -> None:
        for key, master in self.masters.items():
            whole = self.wholes[key]
            if whole.shape != master.shape or whole.dtype != torch.promote_types(whole.dtype, self._dtype(master)):
                raise ZfxError(
                    f"{self.engine.weights.names[key]} became {whole.dtype} of shape {tuple(whole.shape)} inside "
                    "zfx.gathered, so no edit was kept: resize and convert the model before zfx.compile."
                )

    def _write(self, master: Any, source: int, rounded: bool) -> None:
        world, key = self.engine.world, id(master)
        values = self.wholes[key].detach().to(world.device.torch_device).contiguous()
        if version_of(master) != self._versions[key]:
            logger.warning(
                "An edit of %s through an earlier .data or state_dict() was dropped, as the block edited it too. "
                "Within the block, read the weight from its module.",
                self.engine.weights.names[key],
            )
        if rounded:  # Elements that weren't edited keep their precision.
            exact = gather_whole(master, world)
            values = torch.where(values == exact.to(self._place(master)[0].bucket.dtype), exact, values)
        scatter_whole(values, master, world, source)
        mark_edited(master)
        lender: Any = self
        while isinstance(lender, Lender):
            if key in lender.wholes:
                lender.wholes[key].data.copy_(values)
                lender.fingerprints[key] = fingerprint(lender.wholes[key])
                lender._versions[key] = version_of(master)
            lender = lender.outer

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
        for state in self.engine.store.states:
            state.release_pages()


def _refuse_gradient(gradient: torch.Tensor) -> None:
    raise ZfxError(
        "A weight from zfx.gathered is a copy, so its gradient would be lost: detach it, or use the weight within "
        "the model's forward."
    )
