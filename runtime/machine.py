"""One model's runtime: its state, and the operations that programs and opaque regions are made of.

Operations are issued from the caller's thread and run on their streams. Ordering between streams is the caller's job.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from zfx.errors import CollectiveError, ZfxError
from zfx.ir.values import StreamName, Tier
from zfx.runtime import interrupts
from zfx.runtime.comm.collectives import Channel
from zfx.runtime.comm.groups import World
from zfx.runtime.comm.invitation import all_attend
from zfx.runtime.comm.rank_sync import End, Kind, OutOfStepError, Request, Span, digest, lost_contact
from zfx.runtime.device.streams import Event, Work
from zfx.runtime.kernels import kernels_for
from zfx.runtime.loss_scale import LossScaler
from zfx.runtime.memory.bucket_store import BucketState, Gradient
from zfx.runtime.memory.buffers import Buffer, copy_rows, staged, transfer
from zfx.runtime.memory.disk import ALIGNMENT, TransferError

HOST = torch.device("cpu")
SECONDS_TO_REFRESH = 2.0
"""How long a rank that may be evaluating alone waits for the others."""


class Machine:
    def __init__(self, world: World) -> None:
        self.world, self.device, self.sync = world, world.device, world.sync
        self.streams, self.compute = world.device.streams, world.device.compute
        self.kernels = kernels_for(self.device.torch_device)
        self.gathers = Channel(world.gather_group, self.device, world.native, world.sync)
        self.reductions = Channel(world.reduce_group, self.device, world.native, world.sync)
        self.id = self.sync.register(self)
        self.states: list[BucketState] = []
        self.scaler: LossScaler | None = None
        self.programs: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that are bound to this store's memory."""
        self.synchronizes = True
        self.in_backward = False
        """Whether some rank's backward is under way. Otherwise a reduction that this rank serves shows at once."""
        self.fault: BaseException | None = None
        self.updates = 0
        self.is_mid_update = False
        """Whether an update has begun and not ended, so that the weights and the optimizer are of no one step."""
        self._arenas: dict[Tier, torch.Tensor] = {}
        self._agreed: Iterator[Request] | None = None
        self._was_alone: tuple[int, list[int]] | None = None
        self._holding = False
        self._in_flight: list[tuple[Event | None, Any]] = []

    # Memory.

    def arena(self, tier: Tier, nbytes: int) -> torch.Tensor:
        """Temporary buffers of all programs share one block for each tier, since phases never overlap."""
        if tier not in self._arenas or self._arenas[tier].numel() < nbytes:
            self._unbind_programs()
            self._arenas.pop(tier, None)
            block = self.device.empty(nbytes + ALIGNMENT, torch.uint8, host=tier is Tier.CPU, pinned=True)
            self._arenas[tier] = block[-block.data_ptr() % ALIGNMENT :][:nbytes]
        return self._arenas[tier]

    def set_states(self, states: list[BucketState]) -> None:
        self.states = states
        self._arenas.clear()
        self._unbind_programs()

    def _unbind_programs(self) -> None:
        for program in self.programs:
            program.unbind()

    def gradient(self, bucket: int) -> Gradient:
        gradient = self.states[bucket].gradient
        assert gradient is not None
        return gradient

    def gradients(self) -> list[Gradient]:
        return [state.gradient for state in self.states if state.gradient is not None]

    # Staying in step.

    def check_health(self) -> None:
        if self.fault is not None:
            raise ZfxError(
                "This model's state may be incomplete after an earlier error, so it can't go on: "
                f"{str(self.fault) or type(self.fault).__name__}\nStart again from the last checkpoint."
            ) from self.fault

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """After a failed transfer or collective nothing may use the state."""
        self.check_health()
        try:
            yield
        except BaseException as error:
            failed = isinstance(error, CollectiveError | TransferError) and not isinstance(error, OutOfStepError)
            if failed or self.device.failure.error is not None or self.sync.fault is not None:
                self.stop(cause := self.device.failure.error or error)
                if cause is not error and isinstance(error, CollectiveError):
                    raise cause from cause.__cause__  # Contact was lost only because this rank gave up.
            raise

    def stop(self, error: BaseException) -> None:
        """For good, since the state may be incomplete. The other ranks stop too."""
        self.fault = self.fault or error
        self.sync.give_up(error)
        self.device.recover()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        self.is_mid_update = True
        yield
        self.is_mid_update = False
        self.updates += 1

    @contextlib.contextmanager
    def following(
        self, requests: Sequence[Request], schedule_digest: int, doing: str, last: bool = False
    ) -> Iterator[None]:
        """Runs a phase that makes `requests`. If all ranks do, none needs a turn of its own."""
        announcement = Request(Kind.SCHEDULE, self.id, 0, schedule_digest)
        agreed = not requests or self.sync.take_turn(announcement, doing, last)
        self._agreed = iter(requests) if agreed else None
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception) or interrupts.was_forced(error):
                self.sync.give_up(error)  # It may have come between a turn and its collective.
            if self.device.failure.error is None and self.sync.fault is None:
                self._help_with_the_rest()
            raise
        finally:
            self._agreed = None

    def _help_with_the_rest(self) -> None:
        """The other ranks count on it, and this one may catch its error and go on."""
        try:
            for request in self._agreed or ():
                self._help_with(request, agreed=True)
            self.device.join()
        except BaseException as error:
            self.sync.give_up(error)
            raise

    def _take_turn(self, kind: Kind, bucket: int, detail: int = 0) -> bool:
        if self._agreed is not None:
            next(self._agreed, None)
            return True
        return self.sync.take_turn(Request(kind, self.id, bucket, detail), self._doing(kind, bucket))

    def _doing(self, kind: int, bucket: int) -> str:
        bucket_ = self.states[bucket].bucket
        reduction = "all_reduce" if bucket_.ways == 1 else "reduce_scatter"
        return f"the {reduction if kind in (Kind.REDUCE, Kind.REDUCE_HELD) else 'all_gather'} of {bucket_.label}"

    def _communicate(self, stream: StreamName, kind: Kind, bucket: int, work: Work) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                if self.world.size == 1:
                    raise
                reported = lost_contact(self._doing(kind, bucket), error)
                self.device.failure.error = self.device.failure.error or reported
                self.sync.give_up(reported)  # The caller's thread may be in a round, and the others in this.
                raise reported from error

        self.streams[stream].submit(run)

    def _follow_compute(self, stream: StreamName) -> None:
        self.streams[stream].wait(self.compute.record())

    def _keep_until_done(self, stream: StreamName, buffer: Buffer, at_most: int = 2) -> None:
        self._in_flight.append((self.streams[stream].record(), buffer))
        while len(self._in_flight) > at_most:
            self.compute.wait(self._in_flight.pop(0)[0])

    def serve(self, request: Request) -> None:
        self._help_with(request, agreed=False)

    def _help_with(self, request: Request, agreed: bool) -> None:
        bucket = request.bucket
        if request.kind == Kind.REFRESH:
            self._serve_refresh(bucket)
        elif request.kind in (Kind.GATHER, Kind.GATHER_FOR_BACKWARD):
            self._keep_until_done(StreamName.GATHER, self._fetch(bucket))
        else:
            # Nothing says which slots an agreed reduction brings, and zeros for the others do no harm.
            used = set(range(len(self.states[bucket].parameters))) if agreed else self._union(bucket, set())
            self._open(bucket, used, hold=request.kind == Kind.REDUCE_HELD)
            partial = self.new_whole(bucket)
            partial.tensor.zero_()
            self._reduce_now(bucket, partial)
            if not self.in_backward:
                self.show_gradients()

    # Weights.

    def new_whole(self, bucket: int) -> Buffer:
        layout = self.states[bucket].bucket
        tensor = self.device.empty(layout.whole_numel, layout.dtype)
        return Buffer(tensor, (0, layout.shard_numel), None if layout.ways > 1 else 0)

    def all_gather(self, bucket: int, shard: Buffer, whole: Buffer, kind: Kind) -> None:
        self._take_turn(kind, bucket)
        self._all_gather(bucket, shard, whole)

    def _all_gather(self, bucket: int, shard: Buffer, whole: Buffer) -> None:
        work = functools.partial(self.gathers.all_gather, shard, whole, self.states[bucket].tables)
        self._communicate(StreamName.GATHER, Kind.GATHER, bucket, work)

    def await_weights(self, bucket: int, stream: StreamName = StreamName.COMPUTE) -> None:
        state = self.states[bucket]
        if state.ready is not None:
            self.streams[stream].wait(state.ready)
            if stream is StreamName.COMPUTE:
                state.ready = None

    def fetch(self, bucket: int, kind: Kind) -> tuple[Buffer, Event | None]:
        """Starts gathering a bucket into new memory, which the caller keeps until it has waited for the event."""
        self._take_turn(kind, bucket)
        return self._fetch(bucket), self.streams[StreamName.GATHER].record()

    def _fetch(self, bucket: int) -> Buffer:
        state, whole = self.states[bucket], self.new_whole(bucket)
        shard = state.weight
        if state.types["weight"].tier is not Tier.DEVICE:
            copy_rows(shard, whole, state.tables)
            shard = whole
        self._follow_compute(StreamName.GATHER)
        self._all_gather(bucket, shard, whole)
        return whole

    def refresh_edited(self, may_be_alone: bool = False) -> None:
        """Derives the working weights again wherever a master was changed from outside.

        A rank that is alone makes do with working weights that have followed the edits.
        """
        edited = [state for state in self.states if state.was_edited()]
        if edited and not (may_be_alone and all(state.is_mirrored() for state in edited) and self._is_alone()):
            self.refresh_all([state.bucket.index for state in edited])

    def _is_alone(self) -> bool:
        now = self.sync.rounds, [state.generation for state in self.states]
        if now != self._was_alone and not all_attend(self.world, f"a call of model {self.id}", SECONDS_TO_REFRESH):
            self._was_alone = now
        return now == self._was_alone

    def follow_edits(self, homes: Iterable[tuple[BucketState, int]]) -> None:
        """Refreshes at once what only all ranks can have edited, since one may go on to read it alone.

        That is a bucket whose gradients have all been applied by hand, or one that has drifted.
        """
        due = set()
        for state, index in homes if not self.is_mid_update and not self.sync.spans else ():
            if state.keeps_weights_whole and state.bucket.ways > 1:
                is_stepped = state.gradient is not None and state.gradient.apply(index) and not state.is_mirrored()
                if is_stepped or state.has_drifted():
                    due.add(state.bucket.index)
        if due:
            self.refresh_all(sorted(due))

    def refresh_all(self, buckets: list[int]) -> None:
        shared = [b for b in buckets if self.states[b].keeps_weights_whole and self.states[b].bucket.ways > 1]
        requests = [Request(Kind.REFRESH, self.id, bucket) for bucket in shared]
        doing = "the all_gather of edited weights"
        span = Span(self.sync, End.FORWARD, doing, collective=False)
        with span, self.guarded(), self.following(requests, digest(requests), doing):
            for bucket in buckets:
                if bucket in shared:
                    self._take_turn(Kind.REFRESH, bucket)
                self._refresh(bucket)

    def _serve_refresh(self, bucket: int) -> None:
        """This rank may be past its forward, which stays valid if the other has only put the same weights back."""
        state = self.states[bucket]
        self.await_weights(bucket)
        before = None if state.was_edited() else state.weight.tensor.clone()
        stamps = state.generation, dict(state.stepped)
        self._refresh(bucket)
        self.await_weights(bucket)
        if before is not None and state.holds(before):
            state.generation, state.stepped = stamps

    def _refresh(self, bucket: int) -> None:
        state = self.states[bucket]
        weight = state.weight
        self.await_weights(bucket)
        state.derive_weights()
        if state.keeps_weights_whole and state.bucket.ways > 1:
            self._follow_compute(StreamName.GATHER)
            self._all_gather(bucket, weight, weight)
            state.ready = self.streams[StreamName.GATHER].record()
        state.note_change(state.edited_slots())
        state.mark_current()

    # Gradients.

    def stays_local(self, bucket: int) -> bool:
        return not self.synchronizes and self.gradient(bucket).can_hold and self.world.size > 1

    def reduction_kind(self, bucket: int) -> Kind:
        return Kind.REDUCE_HELD if self.gradient(bucket).holds_local_sums else Kind.REDUCE

    def begin_reduction(self, bucket: int, used: set[int]) -> None:
        """Comes before a bucket's reduction, on the compute stream, since it may allocate the gradient."""
        gradient = self.gradient(bucket)
        gradient.follow_user()
        if self.stays_local(bucket):
            self._open(bucket, used, hold=True)
            return
        kind = self.reduction_kind(bucket)
        used = used | gradient.used if kind is Kind.REDUCE_HELD else used
        if not self._take_turn(kind, bucket, 0 if self._agreed else digest(sorted(used))):
            used = self._union(bucket, used)
        self._open(bucket, used, hold=kind is Kind.REDUCE_HELD)

    def _union(self, bucket: int, used: set[int]) -> set[int]:
        return set().union(*self.sync.exchange(used, self._doing(Kind.REDUCE, bucket)))

    def _open(self, bucket: int, used: set[int], hold: bool) -> None:
        self.gradient(bucket).open(used)
        self._holding = hold

    def _how(self, gradient: Gradient, target: Buffer, scale: float) -> dict[str, Any]:
        """How a kernel adds to the gradient."""
        scaler = self.scaler
        unscale = scaler and (scaler.inverse if gradient.on_device else scaler.inverse_on_host())
        return {
            "scale": scale,
            "scale_by": unscale,
            "add": not gradient.overwrites,
            "norm": gradient.square(target.span),
        }

    def reduce(self, bucket: int, partial: Buffer, target: Buffer, scale: float, *, serving: bool = False) -> None:
        state, gradient = self.states[bucket], self.gradient(bucket)
        if self._holding:
            self._hold(gradient, partial, scale)
            if serving or not self.stays_local(bucket):
                self._reduce_held(gradient, scale)
            return
        gradient.reductions += 1
        is_state = gradient.buffer is not None and target.tensor is gradient.buffer.tensor
        how = self._how(gradient, target, scale) if is_state else {"scale": scale}
        work = functools.partial(self.reductions.reduce_scatter, partial, target, state.tables, **how)
        self._communicate(StreamName.REDUCE, Kind.REDUCE, bucket, work)

    def _hold(self, gradient: Gradient, partial: Buffer, scale: float) -> None:
        """Adds to the local sums. A rank's own rows start from the mean so far, so all terms are scaled alike."""
        tables, whole = gradient.state.tables, gradient.whole
        assert whole is not None
        how = {"scale": scale if tables.bucket.ways > 1 else 1.0, "scale_by": self.scaler and self.scaler.inverse}
        for own, add in ((True, not gradient.overwrites), (False, gradient.holds_local_sums)):
            table = tables.rank_major(packing=True, own=own)
            work = functools.partial(self.kernels.combine, table, partial.tensor, whole, add=add, **how)  # type: ignore[arg-type]
            self.streams[StreamName.REDUCE].submit(work)
        gradient.holds_local_sums = True

    def _reduce_held(self, gradient: Gradient, scale: float) -> None:
        tables, target = gradient.state.tables, gradient.buffer
        assert target is not None and gradient.whole is not None
        norm = gradient.square(target.span)
        if tables.bucket.ways == 1:
            work = functools.partial(self.reductions.reduce_scatter, target, target, tables, scale=scale, norm=norm)
        else:
            work = functools.partial(self.reductions.reduce_rank_major, gradient.whole, target, tables, norm=norm)
        self._communicate(StreamName.REDUCE, Kind.REDUCE_HELD, tables.bucket.index, work)
        gradient.holds_local_sums = False
        gradient.reductions += 1

    def accumulate(self, bucket: int, source: Buffer, target: Buffer, scale: float, stream: StreamName) -> None:
        table = self.states[bucket].tables.table(source.span, source.base, target.base)
        how = self._how(self.gradient(bucket), target, scale)
        combine = kernels_for(target.tensor.device).combine
        self.streams[stream].submit(functools.partial(combine, table, source.tensor, target.tensor, **how))

    def transfer(self, bucket: int, source: Buffer, target: Buffer, stream: StreamName) -> None:
        self.streams[stream].submit(functools.partial(transfer, source, target, self.states[bucket].tables))

    def reduce_now(self, bucket: int, partial: Buffer, used: set[int]) -> None:
        """Reduces gradients that were made outside a program."""
        self.begin_reduction(bucket, used)
        self._reduce_now(bucket, partial, serving=False)

    def _reduce_now(self, bucket: int, partial: Buffer, serving: bool = True) -> None:
        state, gradient = self.states[bucket], self.gradient(bucket)
        target, scale = gradient.buffer, 1 / self.world.size
        assert target is not None
        if gradient.on_device:
            self._follow_compute(StreamName.REDUCE)
            self.reduce(bucket, partial, target, scale, serving=serving)
            self._keep_until_done(StreamName.REDUCE, partial)
            return
        summed = Buffer(self.device.empty(state.bucket.shard_numel, state.bucket.master_dtype), target.span, 0)
        self._follow_compute(StreamName.REDUCE)
        self.reduce(bucket, partial, summed, 1.0)
        self.device.finish()
        with staged(target, reads=not gradient.overwrites) as total:
            self.accumulate(bucket, summed._replace(tensor=summed.tensor.to(HOST)), total, scale, StreamName.COMPUTE)

    def reduce_local_sums(self) -> None:
        """Completes what backward passes under no_sync left behind."""
        for gradient in reversed(self.gradients()):
            if gradient.holds_local_sums:
                partial = self.new_whole(gradient.state.bucket.index)
                partial.tensor.zero_()
                self.reduce_now(gradient.state.bucket.index, partial, set())

    def show_gradients(self) -> None:
        self.compute.wait(self.streams[StreamName.REDUCE].record())
        while self._in_flight:
            self.compute.wait(self._in_flight.pop()[0])
        for gradient in self.gradients():
            gradient.close()
