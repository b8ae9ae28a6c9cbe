"""Finds out whether all ranks make a call that some may also make alone.

A rank that stays away may wait anywhere, so no collective can ask it. Instead rank 0 announces the call in the store
of the process group, and the others answer there. It alone decides, and a rank that has answered waits for that. So
however late a rank is, either all go on together or none does.
"""

import json
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from zfx.errors import CollectiveError
from zfx.runtime.comm.groups import World
from zfx.runtime.comm.rank_sync import digest, lost_contact

SECONDS_BETWEEN_LOOKS = 5e-4
SECONDS_FOR_A_NEWER_CALL = 1.0
TOGETHER = "together"

_NEXT_CALL: "weakref.WeakKeyDictionary[World, tuple[int, int]]" = weakref.WeakKeyDictionary()


def all_attend(world: World, doing: str, patience: float) -> bool:
    """Whether all ranks come here, with the same words, within about `patience` seconds of each other."""
    if world.size == 1:
        return True
    invitation = Invitation(world, doing, [doing])
    if world.rank:
        return bool(invitation.answer(patience) == TOGETHER)
    if not (came := invitation.call(patience)):
        invitation.dismiss(None)
    return came


class Invitation:
    """Ranks mean the same call if it follows the same round of agreement, and any one of its `marks` is equal."""

    def __init__(self, world: World, doing: str, marks: Sequence[object]) -> None:
        self.world, self.doing = world, doing
        self._store = world.sync.group.get_group_store()
        self._marks = [digest(mark) for mark in marks]
        self._round = world.sync.rounds
        earlier_round, number = _NEXT_CALL.get(world, (None, 0))
        self._number = number if earlier_round == self._round else 0

    def call(self, seconds: float) -> bool:
        """On rank 0: whether all others came in time. If not, it must `dismiss` them in the end."""
        self._take(self._number)
        self._set("call", self._marks)
        if came := _wait(lambda: self._store.add(self._key("present"), 0) == self.world.size - 1, seconds):
            self._set("outcome", TOGETHER)
        return came

    def dismiss(self, outcome: Any) -> None:
        self._set("outcome", outcome)

    def answer(self, patience: float | None = None) -> Any:
        """On the other ranks: `TOGETHER`, the outcome of what rank 0 did alone, or None once `patience` runs out."""
        timeout = self.world.sync.timeout.total_seconds()
        try:
            if self._find_call(timeout if patience is None else patience):
                # One that is over may have been for rank 0 alone, with this one yet to come.
                seconds = SECONDS_FOR_A_NEWER_CALL if patience is None else patience
                while self._has("outcome", self._number) and self._find_call(seconds, skip=1):
                    pass
                self._store.add(self._key("present"), 1)
                if _wait(lambda: self._has("outcome", self._number), timeout):
                    return self._get("outcome", self._number)
            elif patience is not None:
                return None
        except RuntimeError as error:
            raise lost_contact(self.doing, error) from error
        raise CollectiveError(f"Rank 0 didn't do its part of {self.doing}: call it on rank 0, or on every rank.")

    def _find_call(self, seconds: float, skip: int = 0) -> bool:
        number = self._number + skip
        while _wait(lambda: self._has("call", number), seconds):  # noqa: B023
            if not set(self._marks).isdisjoint(self._get("call", number)):
                self._take(number)
                return True
            number += 1
        return False

    def _take(self, number: int) -> None:
        self._number = number
        _NEXT_CALL[self.world] = self._round, number + 1

    def _key(self, name: str, number: int | None = None) -> str:
        return f"zfx/invitation/{self._round}/{self._number if number is None else number}/{name}"

    def _has(self, name: str, number: int) -> bool:
        return bool(self._store.check([self._key(name, number)]))

    def _get(self, name: str, number: int) -> Any:
        return json.loads(self._store.get(self._key(name, number)))

    def _set(self, name: str, value: Any) -> None:
        self._store.set(self._key(name), json.dumps(value))


def _wait(has_happened: Callable[[], bool], seconds: float) -> bool:
    """A store's own wait logs warnings as it times out, and hears no signal."""
    start = time.monotonic()
    while not has_happened():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(max(SECONDS_BETWEEN_LOOKS, waited / 20), 0.5))
    return True
