"""DeepSpeed's `zero.GatheredParameters` and `zero.Init`."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from zfx.access.block_edits import ALIKE, Source, check_source, failing_together, fingerprint, kept_edits
from zfx.access.gathering import gathered_for
from zfx.access.paging import Paged, page, paged_copy
from zfx.errors import OptionError
from zfx.integrations.deepspeed.entry import init_distributed
from zfx.runtime.comm.groups import World, join_world
from zfx.runtime.comm.rank_sync import digest

__all__ = ["GatheredParameters", "Init"]

_NUMBERS = itertools.count()


def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor] | None,
    modifier_rank: int | None = None,
    fwd_module: torch.nn.Module | None = None,
    enabled: bool = True,
) -> contextlib.AbstractContextManager[None]:
    """`zfx.gathered` under DeepSpeed's names. Without a `modifier_rank`, an edit stays if all ranks make it alike."""
    return gathered_parameters(params, modifier_rank, enabled, widens=True)


@contextlib.contextmanager
def gathered_parameters(params: Any, modifier_rank: int | None, enabled: bool, widens: bool) -> Iterator[None]:
    if not enabled or params is None:
        yield
        return
    parameters = [params] if isinstance(params, torch.Tensor) else list(params)
    # transformers passes a set, whose order differs between ranks.
    parameters.sort(key=lambda p: p.zfx_number if hasattr(p, "zfx_number") else getattr(p, "ds_id", math.inf))
    source: Source = ALIKE if modifier_rank is None else modifier_rank
    uncompiled = _distinct(p for p in parameters if isinstance(p, Paged) and isinstance(p, torch.nn.Parameter))
    with (
        _edited_together(uncompiled, source) if uncompiled else contextlib.nullcontext(),
        gathered_for(parameters, source, "GatheredParameters", "modifier_rank", widens),
    ):
        yield


@contextlib.contextmanager
def _edited_together(parameters: list[Any], source: Source) -> Iterator[None]:
    """Between `Init` and `initialize` each rank has its own copy. They start from rank 0's, and end up equal."""
    world, _ = join_world(None, parameters[0].device)
    check_source(source, world, "modifier_rank")
    names = [f"a weight of shape {tuple(parameter.shape)}" for parameter in parameters]
    doing = f"GatheredParameters({len(names)} weights (set {digest(names) % 1000}), modifier_rank={source})"
    world.sync.together(doing)
    before = _take_values(parameters, 0, world, doing)
    originals = list(map(paged_copy, parameters))
    kept = [False] * len(parameters)
    try:
        with failing_together(world, f"the end of {doing}"):
            yield
        with world.all_or_none(f"the end of {doing}"):
            now = list(map(fingerprint, parameters))
        edits = [None if new == old else new for new, old in zip(now, before, strict=True)]
        kept = kept_edits(names, world.sync.exchange(edits, doing), source)
        if isinstance(source, int):
            _take_values(list(itertools.compress(parameters, kept)), source, world, doing)
    finally:
        for parameter, original, old, stays in zip(parameters, originals, before, kept, strict=True):
            if not stays and fingerprint(parameter) != old:
                _assign(parameter, original)


def _take_values(parameters: list[Any], source: int, world: World, doing: str) -> list[bytes]:
    """Gives all ranks one rank's values, and returns their fingerprints. Only those that differ travel."""
    reports = world.sync.exchange([(fingerprint(p), p.shape, p.dtype) for p in parameters], doing)
    for parameter, versions in zip(parameters, zip(*reports, strict=True), strict=True):
        if len(set(versions)) > 1:
            _, shape, dtype = versions[source]
            values = torch.empty(shape, dtype=dtype, device=world.device.torch_device)
            if world.rank == source:
                values.copy_(parameter.detach())
            world.device.join()
            world.broadcast(values, doing, source)
            if versions[world.rank] != versions[source]:
                _assign(parameter, values)
    return [version for version, _, _ in reports[source]]


def _assign(parameter: torch.Tensor, values: torch.Tensor) -> None:
    if (parameter.shape, parameter.dtype) == (values.shape, values.dtype):
        parameter.data.copy_(values.detach())
    else:
        parameter.data = values.detach().to(parameter.device)


class Init(contextlib.ContextDecorator):
    """Builds a model whose weights wait in temporary files, for `initialize` to shard a tensor at a time.

    Enter it on every rank. Constructors run unchanged, and all ranks get the weights of a plain build with rank 0's
    seed. DeepSpeed's placement arguments have no effect.
    """

    _is_open = False

    def __init__(self, module: torch.nn.Module | None = None, *, enabled: bool = True, **placement: Any) -> None:
        if placement.get("mpu") is not None or any("quantized" in name and on for name, on in placement.items()):
            raise OptionError("zero.Init takes no mpu and no quantized weights in zfx: leave those out.")
        if module is not None and not isinstance(module, torch.nn.Module):
            raise OptionError(f"zero.Init takes a torch.nn.Module as module, not a {type(module).__name__}.")
        self.enabled = enabled
        self._exits: list[contextlib.ExitStack] = []
        if module is not None and enabled:
            with _building(module):
                pass

    def __enter__(self) -> None:
        stack = contextlib.ExitStack()
        if self.enabled and not Init._is_open:
            stack.enter_context(_building())
            stack.callback(setattr, Init, "_is_open", False)
            Init._is_open = True
        self._exits.append(stack)

    def __exit__(self, *error: Any) -> None:
        self._exits.pop().__exit__(*error)


@contextlib.contextmanager
def _building(*built: torch.nn.Module) -> Iterator[None]:
    init_distributed()
    world, _ = join_world(None, None)
    numbers = WeakIdKeyDictionary()
    classes: list[str] = []

    def note(module: torch.nn.Module, name: str = "", member: Any = None) -> None:
        if module not in numbers:
            numbers[module] = len(classes)
            classes.append(type(module).__name__)
        page(member)

    for module in built:
        note(module)
    with torch.device("cpu"):
        with (
            _first_ranks_seed(world),
            register_module_parameter_registration_hook(note),
            register_module_module_registration_hook(note),  # A child that was copied registers no parameter.
        ):
            yield
        _share_first_ranks_weights({number: module for module, number in numbers.items()}, digest(classes), world)


@contextlib.contextmanager
def _first_ranks_seed(world: World) -> Iterator[None]:
    """Afterwards a rank that had a seed of its own has it again, so that its dropout still differs."""
    own = torch.get_rng_state()
    world.sync.together("zero.Init")
    first = world.sync.exchange(own, "zero.Init")[0]
    torch.set_rng_state(first)
    seed = torch.initial_seed()
    try:
        yield
    finally:
        if not torch.equal(own, first) and torch.initial_seed() == seed:
            torch.set_rng_state(own)


def _share_first_ranks_weights(modules: dict[int, torch.nn.Module], history: int, world: World) -> None:
    """A constructor may also draw from NumPy, or load on rank 0 alone. `history` tells which modules were built."""
    doing = "the end of zero.Init"
    parameters = {}
    for number, module in modules.items():
        for name, parameter in module.named_parameters():
            page(parameter)
            if isinstance(parameter, Paged):
                parameters[history, number, name, tuple(parameter.shape)] = parameter
    world.sync.together(doing)
    # Ranks collect their garbage at different times.
    everywhere = sorted(set.intersection(*world.sync.exchange(set(parameters), doing)))
    shared = _distinct(parameters[key] for key in everywhere)
    for weight in shared:
        vars(weight)["zfx_number"] = next(_NUMBERS)
    if world.size > 1:
        _take_values(shared, 0, world, doing)


def _distinct(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(parameter): parameter for parameter in parameters}.values())
