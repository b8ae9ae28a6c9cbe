"""What a rank may ask of the others, and what it expects them to ask next."""

from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import NamedTuple

MOST_CONTEXTS = 1024
LONGEST_PLAN = 4096


class Kind(IntEnum):
    EXPECTED = 0
    """The rank has gone ahead with the expected plan."""
    SCHEDULE = 1
    REFRESH = 2
    GATHER = 3
    GATHER_EXACTLY = 4
    """For a read outside the model, where other gathers are quantised."""
    GATHER_FOR_BACKWARD = 5
    REDUCE = 6
    REDUCE_LOCAL = 7
    """Under no_sync, within a replica."""
    REDUCE_HELD = 8
    """Of the local sums."""
    NORM = 9
    EXCHANGE = 10
    """A collective on an ordinary tensor, which no rank can serve."""
    DONE = 11
    TOGETHER = 12

    @property
    def reduces(self) -> bool:
        return Kind.REDUCE <= self <= Kind.REDUCE_HELD


class Request(NamedTuple):
    kind: Kind
    model: int = 0
    bucket: int = 0
    digest: int = 0
    is_block: int = 0
    """Whether just the ranks' blocks of the bucket travel."""

    @property
    def subject(self) -> tuple[int, ...]:
        """Equal for requests that one collective meets."""
        return self.kind, self.model, self.bucket, self.is_block

    def key(self) -> tuple[int, ...]:
        """Sorts by urgency: whoever is furthest behind goes first, so that ranks fall into step again."""
        if Kind.GATHER_FOR_BACKWARD <= self.kind <= Kind.REDUCE_HELD:
            return Kind.GATHER_FOR_BACKWARD, -self.model, -self.bucket, *self
        return *self[:3], *self

    @classmethod
    def from_key(cls, key: Sequence[int]) -> "Request":
        return cls(Kind(key[3]), *key[4:])


def slots_digest(slots: Collection[int]) -> int:
    return hash(frozenset(slots)) >> 1 if slots else 0


Plan = tuple[Request, ...]


class Habits:
    """Learns which collectives follow each place in a step. It hears only what all ranks hear, so all expect alike.

    A *stretch* runs from one point where all ranks are back in the user's code to the next. Its plan is expected once
    all ranks have made the same requests there twice in a row.
    """

    def __init__(self) -> None:
        self._context = 0
        self._stretch: list[Request] | None = []
        self._seen: dict[int, tuple[Plan, bool]] = {}

    @property
    def expected(self) -> Plan:
        plan, is_steady = self._seen.get(self._context, ((), False))
        return plan if is_steady and self._stretch == [] else ()

    def add(self, requests: Sequence[Request] | None) -> None:
        """None says that the ranks have differed."""
        if requests is None or self._stretch is None or len(self._stretch) > LONGEST_PLAN:
            self._stretch = None
        else:
            self._stretch += requests

    def end_stretch(self, landmark: int | None = None) -> None:
        """What follows a `landmark`, such as a step, is taken not to depend on what came before."""
        plan = tuple(self._stretch or ())
        # A rank may have deleted another model since, and then couldn't serve it.
        if len({request.model for request in plan}) > 1 or any(request.kind is Kind.EXCHANGE for request in plan):
            plan = ()
        if len(self._seen) >= MOST_CONTEXTS:
            self._seen.clear()
        self._seen[self._context] = plan, self._seen.get(self._context, ((), False))[0] == plan
        self._context, self._stretch = hash((self._context, plan)) if landmark is None else landmark, []
