"""How ranks stay in step: before communicating, they tell each other what they are about to do.

When all are about to run the same schedule, one small message covers a whole phase. Otherwise they take turns, one
collective at a time, and a rank that doesn't need a collective serves it: it gives its shard to a gather, and zeros to
a reduction. So ranks may take different paths through a model. What can't be served is an error on every rank.
Once a stretch of collectives is a habit, a rank that is about to repeat it says so and goes ahead without an answer.
Only that one plan allows it, so a rank that wants something else knows what to serve first.
The messages travel between hosts, and never wait for a device.

The user's code may enter collectives of its own, where a rank serves nobody. So a rank leaves a `Span`, such as a
forward or a backward, only after a round in which no rank asked for more: each was done, or all announced the same
schedule as their last.
"""

import collections
import contextlib
import hashlib
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist

from zfx.errors import CollectiveError
from zfx.runtime import interrupts
from zfx.runtime.comm.requests import Habits, Kind, Request
from zfx.runtime.comm.rounds import Rounds, Row, hang_up, lost_contact

SECONDS_OF_SKEW = 2.0
"""How much later than one rank another may get the same signal."""
SECONDS_TO_MEET = 20.0
"""How long an interrupted rank waits for the others, beyond the time of its longest span."""


Result = TypeVar("Result")


class End(IntEnum):
    """Where a rank is done. Those that are further on stay, since the others have yet to get there."""

    INNER_BACKWARD = 0
    FORWARD = 1
    BACKWARD = 2


class OutOfStepError(CollectiveError):
    """Raised on all ranks at once, before any has begun its call. So their state is whole."""


class Server(Protocol):
    def serve(self, request: Request) -> None: ...

    def settle(self, brought: Iterable[tuple[int, set[int]]]) -> None:
        """Is told for which slots of which buckets some rank has brought a gradient since the round before."""

    def await_launches(self) -> None:
        """Makes compute follow what was served, since the user's code may change the weights next."""


class Heard(NamedTuple):
    """What a round tells every rank."""

    first: Request
    last: Request
    """The most and the least urgent."""
    continues: bool
    """Whether some rank is going to ask for more before it returns to the user's code."""
    needs_end: bool
    """Whether some rank's span needs a round to end."""
    has_differed: bool
    """Whether some rank has departed from a plan."""
    is_unsettled: bool
    """Whether some rank has taken part in a reduction without knowing which slots the others brought."""

    @property
    def is_unanimous(self) -> bool:
        return self.first == self.last


_KEY = len(Request(Kind.DONE).key())


def _merge(rows: list[Row]) -> Row:
    flags = map(max, zip(*(row[2 * _KEY :] for row in rows), strict=True))
    return [*min(row[:_KEY] for row in rows), *max(row[_KEY : 2 * _KEY] for row in rows), *flags]


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


class Span:
    """A stretch in which ranks may need each other's help. It begins when it is made, and holds signals back."""

    def __init__(self, sync: "RankSync", end: End, doing: str, collective: bool) -> None:
        self.sync, self.end, self.doing = sync, end, doing
        self.collective = collective
        """Whether all ranks enter it. If not, it ends in silence unless a round has shown that they differ."""
        self.is_abandoned = False
        """Whether all ranks have raised within it, so that none waits for another at its end."""
        self.hold = interrupts.Hold()
        self.began = time.monotonic()
        sync.diverged &= bool(sync.spans)
        sync.is_settled = False
        sync.spans.append(self)

    def __enter__(self) -> "Span":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self.hold:
            self.leave(error)

    def leave(self, error: BaseException | None = None) -> None:
        """Returns once no rank needs this one's help. Signals are still held."""
        sync = self.sync
        sync.spans.remove(self)
        sync.longest_span = max(sync.longest_span, time.monotonic() - self.began)
        if error is not None and interrupts.was_forced(error):
            sync.give_up(error)
        if sync.fault is not None or self.is_abandoned:
            return
        if not any(outer.collective for outer in sync.spans):
            sync.finish_plan(self.doing)
            if (self.collective or sync.diverged) and not sync.is_settled:
                sync.done(self.end, self.doing)
        elif self.collective and self.end is End.BACKWARD:  # Its gradients must be complete now.
            sync.done(End.INNER_BACKWARD, self.doing)


class RankSync:
    def __init__(self, group: Any) -> None:
        self.group, self.gloo_groups = group, [group]
        self.size = 1 if group is None else group.size()
        self.servers: weakref.WeakValueDictionary[int, Server] = weakref.WeakValueDictionary()
        self.timeout = timedelta(minutes=30)
        """gloo's direct messages ignore a timeout that is set on their group later."""
        self.spans: list[Span] = []
        self.longest_span = 0.0
        self.diverged = False
        """Whether the ranks have asked for different things since they last met."""
        self.is_settled = False
        """Whether in the latest round all ranks announced the same schedule as the last of their span."""
        self.fault: str | None = None
        """Why this rank has left the others for good."""
        self._models = 0
        self.is_unsettled = False
        self.blocking_rounds = 0
        """The rounds for which this rank had to wait before it could issue anything."""
        self._rounds = Rounds(group, 2 * _KEY + len(Heard._fields) - 2, _merge) if group is not None else None
        self._habits = Habits()
        self._plan: collections.deque[Request] = collections.deque()
        """What all ranks are going to take part in, without a further round."""
        self._is_ahead = self._has_differed = self._has_served = False
        self._brought: dict[tuple[int, int], set[int]] = {}

    @property
    def rounds(self) -> int:
        return 0 if self._rounds is None else self._rounds.count

    def new_model(self) -> int:
        self._models += 1
        return self._models

    def give_up(self, cause: BaseException) -> None:
        """This rank can't do what the others count on. They learn so at once, rather than at their timeout."""
        if self.size > 1 and self.fault is None:
            self.fault = str(cause) or type(cause).__name__
            for group in self.gloo_groups:
                hang_up(group)

    def note_failure(self, error: BaseException) -> None:
        """After an ordinary error this rank still serves the rest of the plan. Others may have cut a turn short."""
        if not isinstance(error, Exception) or interrupts.was_forced(error):
            self.give_up(error)

    def _check_fault(self, doing: str) -> None:
        if self.fault is not None:
            raise CollectiveError(
                f"This rank has left the others after an earlier error, so it can't go on with {doing}: {self.fault}\n"
                "Start again from the last checkpoint."
            )

    @contextlib.contextmanager
    def _talking(self, doing: str) -> Iterator[None]:
        self._check_fault(doing)
        try:
            yield
        except BaseException as error:
            is_backends = isinstance(error, RuntimeError) and not interrupts.was_forced(error)
            if is_backends:  # Another thread may have given up meanwhile.
                self._check_fault(doing)
            reported = lost_contact(doing, error) if is_backends else error
            self.give_up(reported)
            if reported is error:
                raise
            raise reported from error

    # Rounds.

    def _tell(self, request: Request, doing: str, last: bool = False, timeout: timedelta | None = None) -> None:
        """With `last`, a forward needs nothing after this. If that holds for all, it needs no round to end."""
        assert self._rounds is not None
        last = last and [span.end for span in self.spans] == [End.FORWARD]
        continues = not last and any(span.collective for span in self.spans)
        flags = (continues, not last, self._has_differed, self.is_unsettled)
        self.is_settled = self._has_differed = False
        if request.kind is Kind.EXPECTED:
            self._is_ahead, self._brought = True, {}
        with self._talking(doing):
            self._rounds.start([*request.key(), *request.key(), *flags], timeout or self.timeout)

    def _hear(self, doing: str, plan: Sequence[Request]) -> Heard:
        """`plan` is what follows if all ranks have said the same."""
        assert self._rounds is not None
        with self._talking(doing):
            row = self._rounds.result()
        heard = Heard(Request.from_key(row[:_KEY]), Request.from_key(row[_KEY : 2 * _KEY]), *map(bool, row[2 * _KEY :]))
        first, expected = heard.first, self._habits.expected
        was_ahead, self._is_ahead = self._is_ahead, False
        if first.kind is Kind.EXPECTED and not was_ahead:
            self._plan.extend(expected)
        self.diverged |= not heard.is_unanimous
        self.is_settled = heard.is_unanimous and not heard.needs_end
        self._habits.add(plan if heard.is_unanimous and not heard.has_differed else None)
        if first.kind is Kind.TOGETHER or (heard.is_unanimous and plan and plan[0].kind is Kind.NORM):
            self._habits.end_stretch(landmark=first.digest)
        elif first.kind is Kind.DONE or (heard.is_unanimous and not (heard.continues and plan)):
            self._habits.end_stretch()
        if heard.is_unsettled:
            self._settle(doing)
        if not was_ahead:  # Otherwise it has brought them since it spoke.
            self._brought = {}
        return heard

    def _round(
        self,
        request: Request,
        doing: str,
        plan: Sequence[Request],
        last: bool = False,
        timeout: timedelta | None = None,
    ) -> Heard:
        self.finish_plan(doing)
        self.blocking_rounds += 1
        self._tell(request, doing, last, timeout)
        return self._hear(doing, plan)

    def _settle(self, doing: str) -> None:
        everyones, self.is_unsettled = self.exchange(self._brought, doing), False
        for model, server in list(self.servers.items()):
            server.settle((key[1], slots) for each in everyones for key, slots in each.items() if key[0] == model)

    # Plans.

    def _go_ahead(self, requests: Sequence[Request], doing: str, last: bool = False) -> bool:
        """If the expected plan begins with `requests`. Only a span's end makes sure that the answer is heard."""
        expected = () if self._is_ahead or not self.spans else self._habits.expected
        is_all = last or not any(span.collective for span in self.spans)
        if not expected or tuple(requests) != (expected if is_all else expected[: len(requests)]):
            return False
        self._tell(Request(Kind.EXPECTED), doing, last)
        self._plan.extend(expected)
        return True

    def finish_plan(self, doing: str) -> None:
        """Serves what is left of the plan, and hears whether all ranks had wanted it."""
        while self._plan:
            self._serve(self._plan.popleft(), doing)
        if self._is_ahead:
            self._hear(doing, self._habits.expected)

    def announce(self, requests: Sequence[Request], doing: str, last: bool = False) -> None:
        """Comes before a program takes these turns. If all ranks are about to, none needs a round of its own."""
        if self.size > 1 and requests and not self._plan and not self._go_ahead(requests, doing, last):
            schedule = Request(Kind.SCHEDULE, requests[0].model, 0, hash(tuple(requests)) >> 1)
            if self._wait_for_turn(schedule, doing, requests, last):
                self._plan.extend(requests)

    def vote(self, model: int, question: int, answer: int, doing: str) -> bool:
        """Whether all ranks give this answer. It never waits for a rank that is elsewhere."""
        return self.size == 1 or self._wait_for_turn(Request(Kind.SCHEDULE, model, -question, answer), doing, ())

    # Turns.

    def take_turn(self, request: Request, doing: str, slots: Collection[int] = ()) -> None:
        """Serves other ranks until `request` is next. A reduction brings gradients for `slots`."""
        if self.size > 1:
            if not self._plan:
                self._go_ahead([request], doing)
            if not self._wait_for_turn(request, doing, [request]):
                self._note_difference(request)
            self.bring(request, slots)

    def bring(self, request: Request, slots: Collection[int]) -> None:
        if slots:
            self._brought.setdefault((request.model, request.bucket), set()).update(slots)

    def _wait_for_turn(self, request: Request, doing: str, plan: Sequence[Request], last: bool = False) -> bool:
        """Gives whether every rank is known to have made the very same request, or will say so if it hasn't."""
        self._check_fault(doing)
        while True:
            while self._plan and self.spans:
                if (planned := self._plan.popleft()).subject == request.subject:
                    return planned == request
                self._serve(planned, doing)
            heard = self._round(request, doing, plan, last)
            if heard.is_unanimous:
                return True
            if heard.first.kind is Kind.EXCHANGE:
                raise self._out_of_step(doing)
            if request.kind is Kind.SCHEDULE and heard.first.kind in (Kind.SCHEDULE, Kind.EXPECTED):
                return False
            if heard.first.subject == request.subject:
                return False
            self._serve(heard.first, doing)

    def _note_difference(self, request: Request) -> None:
        self._has_differed = True
        self.is_unsettled |= request.kind.reduces

    def _serve(self, request: Request, doing: str) -> None:
        if request.kind in (Kind.EXPECTED, Kind.SCHEDULE, Kind.DONE):
            return
        self._note_difference(request)
        self._has_served = True
        try:
            if request.kind is Kind.EXCHANGE:
                raise CollectiveError(
                    f"This rank left out a collective on activations before {doing}: look for its error."
                )
            if request.model not in self.servers:
                raise CollectiveError("Another rank uses a model that this rank has deleted: keep it on all ranks.")
            self.servers[request.model].serve(request)
        except BaseException as error:
            self.give_up(error)
            raise

    # Meetings.

    def done(self, end: End, doing: str) -> None:
        if self.size > 1:
            self._wait_for_turn(Request(Kind.DONE, bucket=end), f"the end of {doing}", ())
        self._end_meeting()

    def _end_meeting(self) -> None:
        self.diverged = False
        for server in list(self.servers.values()) if self._has_served else ():
            server.await_launches()
        self._has_served = False

    def at_step(self, model: int, doing: str, detail: Callable[[], str], measure: Callable[[], Result]) -> Result:
        """Like `together`, and then gives `measure()`, which reduces the norm. By habit the two happen at once."""
        if self.size == 1:
            return measure()
        words = doing + detail()
        norm = Request(Kind.NORM, model, 0, digest(words))
        if self._habits.expected == (norm,) and not self.spans:
            self._tell(Request(Kind.EXPECTED, digest=norm.digest), words)
            result = measure()
            if self._hear(words, [norm]).is_unanimous:
                return result
        self.together(doing, detail, plan=[norm])
        return measure()

    def together(
        self, doing: str, detail: Callable[[], str] = str, *, saves: str = "", plan: Sequence[Request] = ()
    ) -> None:
        """Returns once all ranks are here with the same words. `detail` is asked again after serving others.

        A rank that `saves`, to that path, may have got a signal that is about to bring the others here too.
        """
        if self.size == 1:
            return
        timeout, interrupted = self.timeout, bool(saves) and interrupts.is_handling()
        if interrupted:  # The others may wait for this rank in a collective of the script's.
            timeout = min(timeout, timedelta(seconds=SECONDS_TO_MEET + self.longest_span))
        with interrupts.Hold():
            while True:
                self.finish_plan(doing)
                words = doing + detail()
                request = Request(Kind.TOGETHER, 0, digest(saves, interrupted) if saves else 0, digest(words))
                heard = self._round(request, words, plan, timeout=timeout)
                if heard.is_unanimous:
                    break
                if heard.first.kind not in (Kind.EXCHANGE, Kind.TOGETHER):
                    self._serve(heard.first, words)
                    continue
                if heard.first.kind is Kind.TOGETHER:
                    if heard.is_unsettled:  # The words may have differed for want of that.
                        continue
                    some_save, all_save = heard.last.bucket != 0, heard.first.bucket != 0
                    may_follow = not saves or (all_save and not interrupted)
                    if some_save and self._follow_signal(may_follow, must=not saves, doing=words):
                        continue
                    if all_save:
                        break
                raise self._out_of_step(words)
            self._end_meeting()

    def _out_of_step(self, doing: str) -> OutOfStepError:
        calls = "; ".join(f"rank {rank} is in {what}" for rank, what in enumerate(self.exchange(doing, doing)))
        return self.abandon(f"The ranks are out of step: {calls}. Make the same zfx calls on every rank.")

    def abandon(self, message: str) -> OutOfStepError:
        """Gives the error that all ranks are about to raise. A backward's span never sees that itself."""
        for span in self.spans:
            span.is_abandoned = True
        return OutOfStepError(message)

    def _follow_signal(self, may: bool, must: bool, doing: str) -> bool:
        """Runs the handlers of ranks whose signal came later, while their call has changed nothing yet."""
        signalled = may and not self.spans and interrupts.expect(SECONDS_OF_SKEW)
        answers = self.exchange((signalled, signalled or not must), doing)
        follows = any(got for got, _ in answers) and all(can for _, can in answers)
        if follows and signalled:
            interrupts.deliver()
        return follows

    def total(self, numbers: list[int], doing: str) -> list[int]:
        """Their sums over the ranks. Call it only where all ranks are known to be."""
        with interrupts.Hold(), self._talking(doing), torch.inference_mode(False):
            sums = torch.tensor(numbers, device="cpu")
            dist.all_reduce(sums, group=self.group)
        return sums.tolist()

    def exchange(self, value: Any, doing: str) -> list[Any]:
        """Every rank's value. Call it only where all ranks are known to be."""
        values = [value] * self.size
        if self.size > 1:
            with interrupts.Hold(), self._talking(doing), torch.inference_mode(False):
                dist.all_gather_object(values, value, group=self.group)
        return values
