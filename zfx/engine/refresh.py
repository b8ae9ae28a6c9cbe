"""Keeps the working weights in line with masters that were changed from outside."""

from collections.abc import Iterable

from zfx.engine.bucket_programs import BucketPrograms
from zfx.parameters.bucket import BucketState
from zfx.runtime.comm.invitation import all_attend
from zfx.runtime.comm.rank_sync import End, Span
from zfx.runtime.comm.requests import Kind, Request

SECONDS_TO_REFRESH = 2.0
"""How long a rank that may be evaluating alone waits for the others."""


class Refresher:
    def __init__(self, programs: BucketPrograms) -> None:
        self.programs, self.store = programs, programs.store
        self._was_alone: tuple[int, list[int]] | None = None

    def refresh_edited(self, may_be_alone: bool = False) -> None:
        """A rank that is alone makes do with working weights that have followed the edits."""
        edited = [state for state in self.store.states if state.was_edited()]
        if edited and not (may_be_alone and all(state.is_mirrored() for state in edited) and self._is_alone()):
            self.refresh([state.bucket.index for state in edited])

    def _is_alone(self) -> bool:
        store = self.store
        now = store.sync.rounds, [state.generation for state in store.states]
        if now != self._was_alone and not all_attend(store.world, f"a call of model {store.id}", SECONDS_TO_REFRESH):
            self._was_alone = now
        return now == self._was_alone

    def follow_edits(self, homes: Iterable[tuple[BucketState, int]]) -> None:
        """Refreshes at once what only all ranks can have edited, since one may go on to read it alone.

        That is a bucket whose gradients have all been applied by hand, or one that has drifted.
        """
        due = set()
        for state, index in homes if not self.store.is_mid_update and not self.store.sync.spans else ():
            if state.is_shared:
                is_stepped = state.gradient is not None and state.gradient.apply(index) and not state.is_mirrored()
                if is_stepped or state.has_drifted():
                    due.add(state.bucket.index)
        if due:
            self.refresh(sorted(due))

    def refresh(self, buckets: list[int]) -> None:
        store, doing = self.store, "the all_gather of edited weights"
        requests = {b: Request(Kind.REFRESH, store.id, b) for b in buckets if store.states[b].is_shared}
        with Span(store.sync, End.FORWARD, doing, collective=False), store.guarded():
            store.sync.announce(list(requests.values()), doing)
            for bucket in buckets:
                if bucket in requests:
                    store.sync.take_turn(requests[bucket], doing)
                self.programs.refresh(bucket)
