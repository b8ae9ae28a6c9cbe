"""How much of the model an optimizer from outside `zfx.optim` has to see at once."""

import collections
import numbers
import types
import warnings
import weakref
from typing import Any

import torch

from zfx import torch_private
from zfx.parameters import op_names
from zfx.parameters.references import master_of
from zfx.parameters.sharded import Master, user_attributes

ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in "SGD Adam AdamW Adamax NAdam RAdam RMSprop Rprop Adagrad Adadelta ASGD".split()  # noqa: SIM905
)
# They read values into Python, where no rehearsal can follow what becomes of them.
BY_PARAMETER = {("torch", "Muon.step"), ("torch", "Adafactor.step"), ("transformers", "Adafactor.step")}
KEEP_PLACES = {"detach", "alias", "_to_copy", "masked_fill_"}
CONSTANTS = (numbers.Number, str, torch.dtype, torch.device, types.NoneType, types.FunctionType, type)

_VERDICTS: "weakref.WeakKeyDictionary[torch.optim.Optimizer, bool]" = weakref.WeakKeyDictionary()


def steps_by_parameter(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step for each parameter in turn is known to equal a step for all."""
    step = torch_private.bare_step(optimizer)
    return (step.__module__.partition(".")[0], step.__qualname__) in BY_PARAMETER


def is_elementwise(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it may step on shards. Other ops would still be right there, as `routing` gathers for them, but slow."""
    if isinstance(optimizer, ELEMENTWISE):
        return True
    if optimizer not in _VERDICTS:
        _VERDICTS[optimizer] = not steps_by_parameter(optimizer) and _rehearse(optimizer)
    return _VERDICTS[optimizer]


def has_own_references(optimizer: torch.optim.Optimizer, masters: list[Any]) -> bool:
    """Whether it knows a parameter apart from its groups and its state, and so would miss a stand-in for it."""
    ids, seen = set(map(id, masters)), set()
    pending = [value for name, value in vars(optimizer).items() if name not in ("param_groups", "state")]
    pending += [value for group in optimizer.param_groups for name, value in group.items() if name != "params"]
    pending += optimizer.state.values()
    while pending:
        value = pending.pop()
        if isinstance(master_of(value), Master) or (type(value) is int and value in ids):
            return True
        if value is optimizer or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple | set | frozenset):
            pending += value
        elif isinstance(value, torch.optim.Optimizer):
            pending += value.param_groups
        elif isinstance(value, torch.nn.Module):
            pending += value.parameters()
    return False


def _rehearse(optimizer: torch.optim.Optimizer) -> bool:
    """Steps a copy twice, on tensors without memory. Whatever goes wrong, the step on whole tensors remains."""
    try:
        with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            understudy = _understudy(optimizer)
            weights = [p for group in understudy.param_groups for p in group["params"] if p.requires_grad]
            for weight in weights:
                weight.grad = torch.empty_like(weight)
            # A compiled step needs plain tensors, and Dynamo would skip for good a function that it met here.
            with torch.compiler.set_stance("fail_on_recompile"), _OnlyElementwise() as watch:
                for _ in range(2):
                    torch_private.bare_step(understudy)(understudy)
    except Exception:
        return False
    # A kernel from outside torch changes weights unseen.
    return not watch.saw_other and watch.written >= set(map(torch_private.storage_id, weights))


def _understudy(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """It shares nothing that a step could change. Unlike a deep copy, it never follows a reference to the model."""
    tensors: dict[int, torch.Tensor] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = master_of(value)
            if id(value) not in tensors:
                is_counter = type(value) is torch.Tensor and value.is_cpu and not value.dim()
                like = value.clone() if is_counter else torch.empty(value.shape, dtype=value.dtype, device="meta")
                if isinstance(value, torch.nn.Parameter):
                    like = torch.nn.Parameter(like, value.requires_grad)
                    vars(like).update(user_attributes(value))
                tensors[id(value)] = like
            return tensors[id(value)]
        if isinstance(value, dict):
            items = {copied(key): copied(item) for key, item in value.items()}
            is_defaulted = isinstance(value, collections.defaultdict)
            return collections.defaultdict(value.default_factory, items) if is_defaulted else items  # type: ignore[attr-defined]
        if type(value) in (list, tuple, set):
            return type(value)(map(copied, value))
        if not isinstance(value, CONSTANTS):
            raise TypeError(f"a {type(value).__name__} can't be copied")
        return value

    understudy = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name != "step":  # A scheduler's wrapper.
            vars(understudy)[name] = collections.OrderedDict() if name.endswith("_hooks") else copied(value)
    return understudy


class _OnlyElementwise(torch_private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.saw_other = False
        self.written: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs, name = kwargs or {}, op_names.name_of(func)
        self._require(func.namespace in ("aten", "profiler") and not op_names.is_random(name))
        result = func(*args, **kwargs)
        shapes = {tensor.shape for tensor in op_names.tensors_in((*args, *kwargs.values(), result)) if tensor.dim()}
        keeps_places = op_names.is_elementwise(name) or name in KEEP_PLACES
        self._require(not shapes or (keeps_places and (len(shapes) == 1 or name.startswith("_foreach_"))))
        self.written.update(map(torch_private.storage_id, op_names.written_by(name, args, kwargs)))
        return result

    def _require(self, holds: bool) -> None:
        if not holds:
            self.saw_other = True  # The optimizer may catch the error.
            raise NotImplementedError("this op isn't elementwise")
