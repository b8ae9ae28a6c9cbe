"""One backward pass, from the first node of any compiled model until autograd is done."""

import contextlib
import threading
import weakref
from typing import TYPE_CHECKING

from zfx import torch_private
from zfx.engine.call_scope import CallScope
from zfx.errors import ZfxError
from zfx.runtime.comm.groups import World
from zfx.runtime.comm.rank_sync import End, Span

if TYPE_CHECKING:
    from zfx.engine.compiled_model import Engine

_PASSES: dict[World, "_Pass"] = {}
"""A rank without others has none, since its models may run on different threads."""


class Backward:
    """One model's part in the pass."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.call_scope: CallScope | None = None
        """Lends weights to code that checkpointing runs again."""
        self.reduces = False
        self.task = -1
        """The graph task with which the pass ends."""
        self._pass: _Pass | None = None

    @torch_private.without_dynamo
    def begin(self, reduces: bool) -> None:
        engine = self.engine
        if self._pass is None:
            self._pass = _PASSES.get(engine.world) or _Pass(engine.world)
            self._pass.parts.append(self)
            self.task = self._pass.task
            self.call_scope, engine.buckets.in_backward = CallScope(engine), True
        if not self.reduces:
            # This rank's own path may lead to no parameter, where another's does.
            self.reduces = reduces or (bool(engine.weights.trainable) and torch_private.backward_reaches_all_leaves())
            self._pass.span.collective |= engine.shards_weights or (self.reduces and engine.buckets.needs_others())

    def end_failed_pass(self) -> None:
        """A GPU's autograd thread may get to it only after the caller has caught the error and moved on."""
        if (current := self._pass) is not None and not torch_private.in_backward():
            current.fail()

    def reduce_local_sums(self) -> None:
        """Completes the gradients without a further backward. All ranks call it."""
        engine = self.engine
        with engine.store.guarded():
            with Span(engine.world.sync, End.BACKWARD, "the reduction of gradients", collective=True):
                engine.buckets.reduce_local_sums()
            engine.buckets.show_gradients()

    def close(self) -> None:
        store = self.engine.store
        assert self.call_scope is not None
        self.call_scope.close()
        if store.scaler is not None:
            store.scaler.was_used |= self.reduces
        self.call_scope, self._pass, self.reduces, self.engine.buckets.in_backward = None, None, False, False
        if store.fault is None:
            with store.guarded():
                self.engine.gatherer.release()
                self.engine.buckets.show_gradients()

    def run_accumulation_hooks(self) -> None:
        for master in self.engine.masters.values():
            if master.accumulation_hooks and master.grad is not None:
                for hook in list(master.accumulation_hooks.values()):
                    hook(master)


class _Pass:
    """It ends once for all models, since ranks may have used different ones."""

    def __init__(self, world: World) -> None:
        self.world, self.task = world, torch_private.graph_task_id()
        self.span = Span(world.sync, End.BACKWARD, "backward", collective=False)
        self.parts: list[Backward] = []
        self._ending = threading.RLock()
        if world.size > 1:
            _PASSES[world] = self

        def finish() -> None:
            self._finish()

        # If backward fails, autograd drops the callback without calling it.
        self._if_dropped = weakref.finalize(finish, self.fail)
        self._if_dropped.atexit = False
        torch_private.after_backward(finish)

    @torch_private.without_dynamo
    def _finish(self) -> None:
        for part in self.parts:
            part.engine.outside.finish()
            if part.reduces and part.engine.buckets.synchronizes:
                with part.engine.store.guarded():
                    part.engine.buckets.reduce_local_sums()
        self._if_dropped.detach()
        reduced = [part for part in self.parts if part.reduces]
        with self.span.hold:
            self._end()
            for part in reduced:
                part.run_accumulation_hooks()

    def fail(self) -> None:
        """The other ranks may go on to their end, and need this one until then."""
        with self._ending:
            if self.parts:
                try:
                    with contextlib.suppress(ZfxError):  # The next call reports it.
                        self._end()
                finally:
                    self.span.hold.release(may_raise=False)

    def _end(self) -> None:
        _PASSES.pop(self.world, None)
        with contextlib.ExitStack() as stack:
            stack.callback(self.parts.clear)
            for part in self.parts:
                stack.callback(part.close)
            try:
                self.span.leave()
            except BaseException as error:
                for part in self.parts:
                    part.engine.store.stop(error)
                raise
