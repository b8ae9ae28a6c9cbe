"""What a rank holds of one model, and whether that can still be trusted."""

import contextlib
from collections.abc import Iterator
from typing import Generic, TypeVar, cast

from zfx.errors import CollectiveError, ZfxError
from zfx.ir.mesh import Mesh
from zfx.ir.values import StreamName, Tier
from zfx.runtime.comm.collectives import Channel
from zfx.runtime.comm.groups import World
from zfx.runtime.comm.rank_sync import OutOfStepError
from zfx.runtime.loss_scale import LossScaler
from zfx.runtime.memory.arena import Arena
from zfx.runtime.memory.bucket_store import BucketStore, GradientStore
from zfx.runtime.memory.disk import TransferError

State = TypeVar("State", bound=BucketStore)
Gradient = TypeVar("Gradient", bound=GradientStore)


class ModelStore(Generic[State, Gradient]):
    def __init__(self, world: World, mesh: Mesh) -> None:
        self.world, self.device, self.sync = world, world.device, world.sync
        self.mesh, self.id = mesh, self.sync.new_model()
        self.channels = {key: Channel(group, world, key[0]) for key, group in world.groups(mesh).items()}
        """By stream and mesh axes."""
        self.arena, self.update_arena = Arena(self.device), Arena(self.device)
        """The second is for an update that runs on."""
        self.states: list[State] = []
        self.scaler: LossScaler | None = None
        self.fault: BaseException | None = None
        self.updates = 0
        self.is_mid_update = False
        """Whether an update has begun and not ended, so that the weights and the optimizer are of no one step."""

    def set_states(self, states: list[State]) -> None:
        self.states = states
        self.arena.release(*Tier)
        self.update_arena.release(*Tier)

    def gradient(self, bucket: int) -> Gradient:
        gradient = self.states[bucket].gradient
        assert gradient is not None
        return cast(Gradient, gradient)

    def gradients(self) -> list[Gradient]:
        return [cast(Gradient, state.gradient) for state in self.states if state.gradient is not None]

    def await_weights(self, bucket: int, stream: StreamName = StreamName.COMPUTE) -> None:
        state = self.states[bucket]
        if state.ready is not None:
            self.device.streams[stream].wait(state.ready)
            if stream is StreamName.COMPUTE:
                state.ready = None
            elif state.loan is not None:
                self.device.compute.wait(state.ready)
            state.end_loan()

    def note_finished(self) -> None:
        """Of an update that ran on, only gathers may be left."""
        for state in self.states:
            state.ready = state.ready if state.is_shared else None
            state.end_loan()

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
