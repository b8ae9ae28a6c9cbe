"""Weights for code that runs eagerly. They are gathered whenever an op reads them, in forward or backward.

A foreign kernel reads memory without an op. So a weight that code has picked up is held: it is gathered and has real
memory until an op has read it, or until the module's forward or the autograd node that picked it up is over.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch.fx.node import map_aggregate

from zfx import torch_private
from zfx.engine.bucket_programs import BucketPrograms, Launch
from zfx.errors import ZfxError
from zfx.ir.dtypes import MATMUL_FUNCTIONS, lower_operands, reconcile
from zfx.ir.effects import schema_of
from zfx.parameters.tensors import Leading
from zfx.runtime.comm.requests import Kind

BUCKETS_KEPT = 3
BUCKETS_HELD = 8  # Code that picks up more may only be looking at their shapes.


def weights_changed(label: str) -> ZfxError:
    return ZfxError(
        f"The weights of {label} were changed between a forward and its backward, so the gradients would be wrong. "
        "Call backward before optimizer.step() or any other edit, and edit weights alike on all ranks."
    )


def edit_refused(name: str) -> ZfxError:
    return ZfxError(
        f"The model changes {name} in place while it runs, in a way that may differ between ranks. "
        "Compute a new tensor from the weight instead, or edit it between steps inside zfx.gathered."
    )


class Place(NamedTuple):
    """Where a weight, or a view of one, lies."""

    gatherer: "Gatherer"
    bucket: int
    slot: int
    generation: int
    like: torch.Tensor
    """Its place in the bucket, on the meta device."""

    @property
    def name(self) -> str:
        return self.gatherer.store.states[self.bucket].bucket.slots[self.slot].name


@dataclass(eq=False)
class Scope:
    """One eager run of a module's forward."""

    only_ops: bool
    """Whether it is known to launch no foreign kernel."""
    launches_kernels: bool
    """Whether it is known to launch one. An op's read then ends no hold."""
    start: int = field(default_factory=torch_private.next_sequence_number)
    inner: list[range] = field(default_factory=list)
    """The sequence numbers of the autograd nodes that the modules which it called have made."""
    read: dict[tuple[int, int], Place] = field(default_factory=dict)
    """The sharded weights that its own code picked up."""


class _Hold(NamedTuple):
    scope: Scope | None
    node: int | None
    """The autograd node that was running."""
    has_address: bool
    """Whether Python code was given its address, so that an op's read doesn't end the hold."""


class Gatherer:
    """Keeps the few buckets that were read last, and gathers ahead the one that came next the time before."""

    exact = False
    """Whether it gathers the weights themselves even under `quantize_traffic`."""

    def __init__(self, buckets: BucketPrograms, looks_ahead: bool, begin_backward: Callable[[], None]) -> None:
        self.buckets, self.store = buckets, buckets.store
        self.looks_ahead, self._begin_backward = looks_ahead, begin_backward
        self._gathered: dict[int, torch.Tensor] = {}
        self._arriving: dict[int, Launch] = {}
        self._next: dict[tuple[Kind, int | None], int] = {}
        self._last: int | None = None
        self._kept = BUCKETS_KEPT
        self._scopes: list[Scope] = []
        self._holds: dict[tuple[int, int], _Hold] = {}
        self._lazy: dict[tuple[int, int], weakref.WeakValueDictionary[int, LazyWeight]] = defaultdict(
            weakref.WeakValueDictionary
        )
        self._backed: dict[int, set[int]] = {}
        """For each gathered bucket, the slots whose lazy weights have its memory."""

    def whole(self, bucket: int) -> torch.Tensor:
        store = self.store
        state = store.states[bucket]
        with store.guarded():
            if state.keeps_weights_whole:
                store.await_weights(bucket)
                return state.weight.tensor
            if bucket in self._gathered:
                self._gathered[bucket] = self._gathered.pop(bucket)
            else:
                with torch_private.outside_transforms():
                    self._gathered[bucket] = self._gather(bucket)
            return self._gathered[bucket]

    def keep_all(self, given: dict[int, torch.Tensor]) -> None:
        """Gathers every bucket that isn't `given` whole, and keeps them all until `release`."""
        self._kept = len(self.store.states)
        self._gathered |= given
        for bucket in range(self._kept):
            self.whole(bucket)

    def read(self, place: Place) -> torch.Tensor:
        """The whole buffer, for an op."""
        hold = self._holds.get((place.bucket, place.slot))
        if hold is not None and hold.node is None and not hold.has_address and not self.kernels_run:
            del self._holds[place.bucket, place.slot]
        return self.whole(place.bucket)

    # Memory for foreign kernels.

    @contextlib.contextmanager
    def scope(self, only_ops: bool, launches_kernels: bool = False) -> Iterator[Scope]:
        self._scopes.append(scope := Scope(only_ops, launches_kernels))
        try:
            yield scope
        finally:
            self._scopes.pop()
            if scope.read:
                self._holds = {key: hold for key, hold in self._holds.items() if hold.scope is not scope}
            if self._scopes:
                self._scopes[-1].inner.append(range(scope.start, torch_private.next_sequence_number()))

    @property
    def only_ops_run(self) -> bool:
        return bool(self._scopes) and self._scopes[-1].only_ops

    @property
    def kernels_run(self) -> bool:
        return bool(self._scopes) and self._scopes[-1].launches_kernels

    def hold(self, place: Place, has_address: bool = False) -> None:
        key, scope = (place.bucket, place.slot), self._scopes[-1] if self._scopes else None
        if scope is not None:
            scope.read[key] = place
        earlier = self._holds.pop(key, None)
        hold = _Hold(scope, torch_private.running_sequence_number(), has_address)
        if earlier is not None and earlier.node == hold.node:
            hold = earlier._replace(has_address=has_address or earlier.has_address)
        self._holds[key] = hold
        whole = self.whole(place.bucket)
        if place.slot not in self._backed.setdefault(place.bucket, set()):
            self._backed[place.bucket].add(place.slot)
            for lazy in list(self._lazy[key].values()):
                lazy.back_with(whole)

    def adopt(self, lazy: "LazyWeight") -> None:
        bucket, slot = lazy.zfx_place.bucket, lazy.zfx_place.slot
        if not self.store.states[bucket].keeps_weights_whole:
            self._lazy[bucket, slot][id(lazy)] = lazy
            if slot in self._backed.get(bucket, ()):
                lazy.back_with(self._gathered[bucket])

    def _held_buckets(self) -> set[int]:
        running = torch_private.running_sequence_number()
        self._holds = {key: hold for key, hold in self._holds.items() if hold.node in (None, running)}
        latest = list(dict.fromkeys(bucket for bucket, _ in reversed(self._holds)))[:BUCKETS_HELD]
        return {*latest, *(bucket for (bucket, _), hold in self._holds.items() if hold.has_address)}

    def _drop(self, at_most: int) -> None:
        held = self._held_buckets()
        excess = max(len(self._gathered) - at_most, 0)
        for bucket in [bucket for bucket in self._gathered if bucket not in held][:excess]:
            del self._gathered[bucket]
            for slot in self._backed.pop(bucket, ()):
                for lazy in list(self._lazy[bucket, slot].values()):
                    lazy.back_with(None)

    # Gathering.

    def _gather(self, bucket: int) -> torch.Tensor:
        kind = Kind.GATHER_FOR_BACKWARD if torch_private.in_backward() else Kind.GATHER
        if kind is Kind.GATHER_FOR_BACKWARD:
            self._begin_backward()
        self._drop(at_most=self._kept - 1)
        launch = self._arriving.pop(bucket, None) or self.buckets.gather(bucket, kind, self.exact)
        self._drop_arriving()
        self._next[kind, self._last], self._last = bucket, bucket
        following = self._next.get((kind, bucket))
        if self.looks_ahead and following is not None and following not in (bucket, *self._gathered):
            self._arriving[following] = self.buckets.gather(following, kind, self.exact)
        self.buckets.wait(launch)
        return launch.whole

    def _drop_arriving(self) -> None:
        while self._arriving:
            self.buckets.wait(self._arriving[next(iter(self._arriving))])
            self._arriving.pop(next(iter(self._arriving)))

    def release(self) -> None:
        """Drops all but what a forward that is still running holds."""
        self._holds = {key: hold for key, hold in self._holds.items() if hold.scope is not None}
        self._drop(at_most=0)
        self._last, self._kept = None, BUCKETS_KEPT
        self._drop_arriving()


class LazyWeight(torch.Tensor):
    """A weight, or a view of one, that keeps no gathered memory alive. Autograd may save it freely."""

    zfx_place: Place
    zfx_no_memory: torch.UntypedStorage
    """Its own, empty storage, while it has real memory."""
    interventions = 0
    """How many casts and edits all lazy weights have seen to, which an ordinary tensor wouldn't have."""

    @classmethod
    def at(cls, place: Place) -> Self:
        lazy = torch_private.make_wrapper(cls, place.like, place.gatherer.store.device.torch_device)
        vars(lazy)["zfx_place"] = place
        place.gatherer.adopt(lazy)
        return lazy

    def _check_unchanged(self) -> None:
        place = self.zfx_place
        state = place.gatherer.store.states[place.bucket]
        if state.stepped.get(place.slot, 0) > place.generation and torch_private.in_backward():
            raise weights_changed(state.bucket.label)

    def resolve(self) -> torch.Tensor:
        self._check_unchanged()
        whole, like = self.zfx_place.gatherer.read(self.zfx_place), self.zfx_place.like
        whole = whole if whole.dtype is like.dtype else whole.view(like.dtype)
        return whole.as_strided(like.shape, like.stride(), whole.storage_offset() + like.storage_offset())

    def zfx_view_as(self, dtype: torch.dtype) -> torch.Tensor:
        """For the parts of a packed weight. A bucket's length need not be a multiple of a wider dtype's."""
        like = self.zfx_place.like
        return self._view(like.view(dtype)) if dtype.itemsize <= like.itemsize else self.clone().view(dtype)

    def zfx_hold(self, has_address: bool = False) -> None:
        """Makes its memory readable by code that bypasses the dispatcher."""
        place = self.zfx_place
        if place.gatherer.only_ops_run and not has_address:
            return
        if not place.gatherer.store.states[place.bucket].keeps_weights_whole:
            place.gatherer.hold(place, has_address)
        elif "zfx_no_memory" not in vars(self):
            self.back_with(place.gatherer.whole(place.bucket))

    def back_with(self, whole: torch.Tensor | None) -> None:
        offset = self.zfx_place.like.storage_offset()
        if whole is not None:
            with torch_private.without_torch_function():
                vars(self).setdefault("zfx_no_memory", super().untyped_storage())
            start = int(whole.storage_offset()) * whole.itemsize // self.zfx_place.like.itemsize
            torch_private.set_memory(self, whole.untyped_storage(), start + offset)
        elif "zfx_no_memory" in vars(self):
            torch_private.set_memory(self, vars(self).pop("zfx_no_memory"), offset)

    # These read memory without going through the dispatcher.

    def _addressed(self) -> torch.Tensor:
        self.zfx_hold(has_address=True)
        return self.resolve()

    def data_ptr(self) -> int:
        return self._addressed().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._addressed().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self.resolve().__dlpack__(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.resolve().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.resolve().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.resolve().clone().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.resolve())

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, LazyWeight) or value.zfx_place.name != self.zfx_place.name:
            raise edit_refused(self.zfx_place.name)

    @classmethod
    @torch_private.without_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        if any(issubclass(kind, Leading) for kind in types):
            return NotImplemented
        with torch_private.without_torch_function():
            if func is torch.nn.functional.linear and not torch.is_grad_enabled():  # Decoding does little else.
                args = tuple(arg.resolve() if isinstance(arg, LazyWeight) else arg for arg in args)
            # Autograd must see this cast, as the matmul that gives the weight's gradient has no weight in it.
            if getattr(func, "__name__", "").strip("_") in MATMUL_FUNCTIONS:
                args = lower_operands(args, _cast)
            return func(*args, **(kwargs or {}))

    @classmethod
    @torch_private.without_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:  # type: ignore[override]
        kwargs, schema = kwargs or {}, schema_of(func)
        assert schema is not None
        if schema.is_view and isinstance(args[0], LazyWeight):
            # Under inference_mode, ops that only sometimes give a view arrive whole.
            if torch_private.is_composite(func):
                return func.decompose(*args, **kwargs)
            source = args[0]
            views = func(source.zfx_place.like, *args[1:], **kwargs)
            if all(view.dtype == source.dtype for view in (views if isinstance(views, list | tuple) else [views])):
                return list(map(source._view, views)) if isinstance(views, list | tuple) else source._view(views)
        for position, name in schema.written:
            target = args[position] if position < len(args) else kwargs.get(name)
            if isinstance(target, LazyWeight):
                return target._edit(func, args, kwargs)
        if torch_private.is_composite(func):
            return func.decompose(*args, **kwargs)
        call: Any = map_aggregate((args, kwargs), lambda arg: arg.resolve() if isinstance(arg, LazyWeight) else arg)
        return func(*reconcile(func, call[0], _cast), **call[1])

    def _view(self, like: torch.Tensor) -> "LazyWeight":
        with torch.inference_mode(False):  # Autograd is about to give it the weight's version counter.
            view = LazyWeight.at(self.zfx_place._replace(like=like))
        if "zfx_no_memory" in vars(self) and "zfx_no_memory" not in vars(view):
            view.zfx_hold()
        return view

    def _edit(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> "LazyWeight":
        """An elementwise edit by constants, such as a clamp, means the same on each copy and on each shard."""
        LazyWeight.interventions += 1
        slot = self.zfx_place.slot
        state = self.zfx_place.gatherer.store.states[self.zfx_place.bucket]
        uses_tensors = any(isinstance(arg, torch.Tensor) for arg in (*args[1:], *kwargs.values()))
        covers_all = self.numel() == state.bucket.slots[slot].numel
        if uses_tensors or not covers_all or torch.Tag.pointwise not in func.tags:
            raise edit_refused(self.zfx_place.name)
        copies = [self.resolve()]
        shards = [] if state.keeps_weights_whole else [state.weight]
        for buffer in shards + ([] if state.master is state.weight else [state.master]):
            copies.append(state.tables.view(buffer, slot, buffer.tensor))
        for copy in copies:
            func(copy, *args[1:], **kwargs)
        return self


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    LazyWeight.interventions += 1
    return tensor.to(dtype)
