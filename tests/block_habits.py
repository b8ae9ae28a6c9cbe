"""Small habits of model code that a tracer is apt to get wrong.

Each is a function that sets its state up on a block, and gives what the block does to its hidden state and what the
training loop does between steps. `compiled` says whether it is to stay in the graph.
"""

import collections
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import itertools
import logging
import math
import operator
import os
import queue
import random
import re
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable
from unittest import mock

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

WIDTH = 6
HABITS = {}
COMPILED = set()


@dataclasses.dataclass
class Habit:
    inside: Callable
    """`(block, hidden) -> hidden`"""
    change: Callable = lambda value: None
    """Called between steps, with a number that wasn't used before."""
    effects: Callable = tuple
    """Gives what the habit has left behind."""


def habit(compiled):
    def register(make):
        HABITS[make.__name__] = make
        if compiled:
            COMPILED.add(make.__name__)
        return make

    return register


def scaled_by(read, change):
    return Habit(lambda block, hidden: hidden * read(block), change)


def setter(owner, name):
    return functools.partial(setattr, owner, name)


class Box:
    k = 1.0


# Where a number can hide.


@habit(compiled=True)
def weak_reference(block, exits):
    trainer = Box()
    block.trainer = weakref.ref(trainer)
    return scaled_by(lambda b: b.trainer().k, setter(trainer, "k"))


@habit(compiled=False)
def weak_proxy(block, exits):
    trainer = Box()
    block.trainer = weakref.proxy(trainer)
    return scaled_by(lambda b: b.trainer.k, setter(trainer, "k"))


@habit(compiled=True)
def weak_dictionary(block, exits):
    table = weakref.WeakKeyDictionary({block: 1.0})
    return scaled_by(lambda b: table[b], functools.partial(table.__setitem__, block))


@habit(compiled=True)
def import_in_forward(block, exits):
    settings = sys.modules.get("habit_settings", types.ModuleType("habit_settings"))
    settings.SCALE = 1.0
    sys.modules["habit_settings"] = settings

    def read(block):
        from habit_settings import SCALE

        return SCALE

    return scaled_by(read, setter(settings, "SCALE"))


@habit(compiled=True)
def slots(block, exits):
    block.settings = dataclasses.make_dataclass("Settings", ["k"], slots=True)(1.0)
    return scaled_by(lambda b: b.settings.k, setter(block.settings, "k"))


@habit(compiled=True)
def environment_variable(block, exits):
    exits.callback(os.environ.pop, "HABIT_SCALE", None)
    return scaled_by(lambda b: float(os.getenv("HABIT_SCALE", "1")), lambda k: os.environ.update(HABIT_SCALE=str(k)))


@habit(compiled=True)
def context_variable(block, exits):
    variable = contextvars.ContextVar("scale", default=1.0)
    return scaled_by(lambda b: variable.get(), variable.set)


@habit(compiled=True)
def thread_local(block, exits):
    local = threading.local()
    return scaled_by(lambda b: getattr(local, "k", 1.0), setter(local, "k"))


@habit(compiled=True)
def attribute_of_a_dict(block, exits):
    block.config = type("Config", (dict,), {"k": 1.0})()
    return scaled_by(lambda b: b.config.k, setter(block.config, "k"))


@habit(compiled=True)
def user_dict(block, exits):
    block.state = collections.UserDict(step=1.0)
    return scaled_by(lambda b: 2 if b.state["step"] > 1.15 else 1, lambda k: block.state.update(step=k))


@habit(compiled=True)
def far_away(block, exits):
    last = Box()
    block.chain = functools.reduce(lambda inner, _: types.SimpleNamespace(inner=inner), range(12), last)
    return scaled_by(lambda b: functools.reduce(lambda link, _: link.inner, range(12), b.chain).k, setter(last, "k"))


@habit(compiled=True)
def one_of_many_items(block, exits):
    table, row = dict.fromkeys(range(100_000), 1.0), [1.0] * 100_000

    def change(k):
        table[77_777] = row[-5] = k

    return scaled_by(lambda b: table.get(77_777) * row[-5] * (len(row) > 5), change)


@habit(compiled=True)
def nested_lists_in_c(block, exits):
    parts = [Box(), Box()]
    parts[0].values, parts[1].values = [0.5], [0.5]
    return scaled_by(
        lambda b: math.fsum(itertools.chain.from_iterable(part.values for part in parts)),
        lambda k: parts[1].values.__setitem__(0, k),
    )


@habit(compiled=True)
def order_of_a_dict(block, exits):
    block.steps = collections.OrderedDict(a=torch.sin, b=torch.sigmoid)
    return Habit(
        lambda b, hidden: functools.reduce(lambda x, step: step(x), b.steps.values(), hidden),
        lambda k: block.steps.move_to_end(next(iter(block.steps))),
    )


@habit(compiled=True)
def array(block, exits):
    weights = numpy.ones(WIDTH, numpy.float32)
    return scaled_by(lambda b: torch.tensor(weights) * float(numpy.mean(weights[:2])), weights.fill)


@habit(compiled=True)
def default_argument(block, exits):
    def read(block, scale=[1.0], *, shift=0.0):  # noqa: B006
        return scale[0] + shift

    def change(k):
        read.__defaults__[0][0], read.__kwdefaults__["shift"] = k, k / 10

    return scaled_by(read, change)


@habit(compiled=True)
def closure(block, exits):
    scale = 1.0

    def change(k):
        nonlocal scale
        scale = k

    return scaled_by(lambda b: scale, change)


@habit(compiled=True)
def copied_settings(block, exits):
    block.settings = Box()
    block.settings.inner = {"k": 1.0}
    return scaled_by(lambda b: copy.deepcopy(b.settings).inner["k"], lambda k: block.settings.inner.update(k=k))


@habit(compiled=True)
def names_made_at_run_time(block, exits):
    block.scale_1 = 1.0
    return scaled_by(lambda b: getattr(b, f"scale_{2 - 1}") * vars(b)["scale" + "_1"], setter(block, "scale_1"))


@habit(compiled=True)
def attribute_getter(block, exits):
    block.k = 1.0
    return scaled_by(operator.attrgetter("k"), setter(block, "k"))


@habit(compiled=False)
def getattr_handed_to_c(block, exits):
    block.k = 1.0
    return scaled_by(lambda b: sum(map(getattr, [b], ["k"])), setter(block, "k"))


@habit(compiled=False)
def format_string(block, exits):
    block.k = 1.0
    return scaled_by(lambda b: float("{0.k}".format(b)), setter(block, "k"))  # noqa: UP030, UP032


@habit(compiled=True)
def callback_of_the_standard_library(block, exits):
    block.k = 1.0
    return scaled_by(lambda b: float(re.sub("k", lambda match: str(b.k), "k")), setter(block, "k"))


@habit(compiled=False)
def state_in_c(block, exits):
    number = ctypes.c_double(1.0)
    return scaled_by(lambda b: number.value, setter(number, "value"))


@habit(compiled=True)
def match_statement(block, exits):
    block.mode = Box()

    def read(block):
        match block.mode:
            case Box(k=k):
                return k

    return scaled_by(read, setter(block.mode, "k"))


@habit(compiled=True)
def member_of_an_enum(block, exits):
    block.mode = enum.Enum("Mode", ["ON"]).ON
    return scaled_by(lambda b: getattr(b.mode, "k", 1.0), setter(block.mode, "k"))


@habit(compiled=True)
def optimizer_settings(block, exits):
    groups = torch.optim.SGD([torch.zeros(1)], lr=1.0).param_groups
    return scaled_by(lambda b: groups[0]["lr"], lambda k: groups[0].update(lr=k))


@habit(compiled=True)
def torch_switch(block, exits):
    exits.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    return scaled_by(
        lambda b: len(torch.get_float32_matmul_precision()) / 7, lambda k: torch.set_float32_matmul_precision("high")
    )


@habit(compiled=True)
def attribute_of_a_parameter(block, exits):
    block.inner.weight.scale = 1.5
    return scaled_by(
        lambda b: b.inner.weight.scale * getattr(b.outer.bias, "scale", 1),
        lambda k: setattr(block.outer.bias, "scale", k),
    )


@habit(compiled=True)
def shape_of_a_buffer(block, exits):
    block.table = torch.zeros(4)
    return scaled_by(lambda b: len(b.table) / 4, lambda k: block.table.resize_(len(block.table) + 1))


# Code that is replaced.


@habit(compiled=True)
def patched_forward(block, exits):
    cls = type("Layer", (nn.Linear,), {})
    block.layer = cls(WIDTH, WIDTH)
    return Habit(
        lambda b, hidden: b.layer(hidden),
        lambda k: setattr(cls, "forward", lambda self, x: F.linear(x, self.weight) * k),
    )


@habit(compiled=True)
def patched_torch(block, exits):
    return Habit(
        lambda b, hidden: nn.Softsign()(hidden),
        lambda k: exits.enter_context(mock.patch.object(F, "softsign", lambda x: x * k)),
    )


@habit(compiled=True)
def patched_operator(block, exits):
    cls = type("Gain", (type("Base", (), {"__mul__": lambda self, x: x}),), {})
    block.gain = cls()
    return Habit(lambda b, hidden: b.gain * hidden, lambda k: setattr(cls, "__mul__", lambda self, x: x * k))


@habit(compiled=True)
def changed_class(block, exits):
    block.box = Box()
    return scaled_by(lambda b: b.box.k, lambda k: setattr(block.box, "__class__", type("Other", (), {"k": k})))


@habit(compiled=True)
def patched_backward(block, exits):
    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient)

    return Habit(
        lambda b, hidden: Identity.apply(hidden),
        lambda k: setattr(Identity, "backward", staticmethod(lambda ctx, gradient: gradient.tanh() * 2)),
    )


@habit(compiled=False)
def backward_that_reads_state(block, exits):
    class Reverse(torch.autograd.Function):
        k = 1.0
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * -Reverse.k)

    return Habit(lambda b, hidden: Reverse.apply(hidden), setter(Reverse, "k"))


@habit(compiled=True)
def state_under_checkpointing(block, exits):
    block.k = 1.0
    return Habit(
        lambda b, hidden: checkpoint(lambda x: F.dropout(b.inner(x) * b.k, 0.2), hidden, use_reentrant=False),
        setter(block, "k"),
    )


# Values that differ at every call.


@habit(compiled=False)
def iterator(block, exits):
    block.schedule = itertools.cycle([1.0, 0.5, 0.25])
    return Habit(lambda b, hidden: hidden * next(b.schedule))


@habit(compiled=False)
def generator(block, exits):
    block.schedule = (1 / n for n in itertools.count(1))
    return Habit(lambda b, hidden: hidden * next(k for k in b.schedule))


@habit(compiled=False)
def fresh_random_generator(block, exits):
    seeds = itertools.count()
    exits.enter_context(
        mock.patch.object(random.Random, "seed", lambda self, a=None: random._random.Random.seed(self, next(seeds)))
    )
    return Habit(lambda b, hidden: hidden * random.Random().uniform(0.5, 1.5))


@habit(compiled=False)
def numpy_random(block, exits):
    return Habit(lambda b, hidden: hidden * numpy.random.uniform(0.5, 1.5))


@habit(compiled=False)
def file(block, exits):
    descriptor = os.memfd_create("scale")
    exits.callback(os.close, descriptor)
    os.pwrite(descriptor, b"1.000", 0)
    return scaled_by(lambda b: float(os.pread(descriptor, 5, 0)), lambda k: os.pwrite(descriptor, b"%.3f" % k, 0))


# Real values that the dispatcher doesn't see.


def with_buffer(block, inside, initial=1.0):
    block.register_buffer("k", torch.tensor(initial))
    return Habit(inside, lambda k: block.k.add_(1), lambda: [block.k])


@habit(compiled=False)
def buffer_in_a_list(block, exits):
    return with_buffer(block, lambda b, hidden: hidden * torch.tensor([b.k, *[1.0] * (WIDTH - 1)]))


@habit(compiled=False)
def buffer_in_an_index(block, exits):
    return with_buffer(block, lambda b, hidden: hidden + hidden[:, [b.k]], 0)


@habit(compiled=False)
def buffer_through_numpy(block, exits):
    return with_buffer(block, lambda b, hidden: hidden * float(numpy.sqrt(b.k)))


@habit(compiled=False)
def buffer_as_places_to_split(block, exits):
    return with_buffer(block, lambda b, hidden: torch.cat(hidden.tensor_split(b.k, 1)[::-1], 1), [1])


@habit(compiled=True)
def buffer_as_text(block, exits):
    return with_buffer(block, lambda b, hidden: hidden * float(f"{b.k:.2f}"))


@habit(compiled=True)
def buffer_in_place(block, exits):
    def inside(block, hidden):
        block.k += hidden.detach().mean() / 10
        return hidden + block.k

    return with_buffer(block, inside)


@habit(compiled=False)
def assignment_to_data(block, exits):
    def inside(block, hidden):
        block.k.data = 0.9 * block.k + hidden.detach().mean()
        return hidden - block.k

    return with_buffer(block, inside)


@habit(compiled=False)
def write_to_an_array(block, exits):
    counts = numpy.zeros(1, numpy.float32)
    return Habit(lambda b, hidden: hidden / torch.from_numpy(counts).add_(1), effects=lambda: [counts.sum()])


@habit(compiled=False)
def kernel_by_pointer(block, exits):
    def launch(source):
        source, target = source.contiguous(), torch.zeros_like(source, memory_format=torch.contiguous_format)
        assert source.data_ptr() and target.data_ptr()
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
        return target

    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(x))
        backward = staticmethod(lambda ctx, gradient: launch(gradient))

    return Habit(lambda b, hidden: Copy.apply(hidden) * Copy.apply(b.inner.bias))


@habit(compiled=False)
def exact_type_of_a_tensor(block, exits):
    return Habit(lambda b, hidden: hidden * (2 if type(hidden) is torch.Tensor else 1))


# Caches and other side effects.


@habit(compiled=True)
def lru_cache(block, exits):
    box = Box()
    ramp = functools.lru_cache(lambda n: torch.arange(n) * box.k / n)

    def change(k):
        box.k = k
        ramp.cache_clear()

    return Habit(lambda b, hidden: hidden + ramp(WIDTH), change, lambda: [ramp(WIDTH)])


@habit(compiled=True)
def lru_cache_of_random_numbers(block, exits):
    noise = functools.cache(lambda: torch.randn(WIDTH))
    return Habit(lambda b, hidden: F.dropout(hidden, 0.1) + noise(), effects=lambda: [noise()])


@habit(compiled=True)
def cached_property(block, exits):
    block.tables = type("Tables", (), {"ramp": functools.cached_property(lambda self: torch.arange(WIDTH) / 9)})()
    return Habit(lambda b, hidden: hidden + b.tables.ramp, effects=lambda: [block.tables.ramp])


@habit(compiled=False)
def cached_parametrization(block, exits):
    parametrize.register_parametrization(block.inner, "weight", nn.Tanh())

    def inside(block, hidden):
        with parametrize.cached():
            return block.inner(block.inner(hidden))

    return Habit(inside)


@habit(compiled=True)
def state_that_is_put_back(block, exits):
    block.stash = None

    def inside(block, hidden):
        block.stash = hidden
        try:
            return hidden * block.stash
        finally:
            block.stash = None

    return Habit(inside, effects=lambda: [block.stash is None])


@habit(compiled=False)
def counter_in_a_finally_block(block, exits):
    block.calls = 0

    def inside(block, hidden):
        try:
            return hidden * random.uniform(0.5, 1.5)
        finally:
            block.calls += 1

    return Habit(inside, effects=lambda: [block.calls])


@habit(compiled=False)
def catches_everything(block, exits):
    def inside(block, hidden):
        try:
            return hidden * random.uniform(0.5, 1.5)
        except BaseException:
            return hidden

    return Habit(inside)


@habit(compiled=False)
def activations_in_a_queue(block, exits):
    seen = queue.Queue()
    return Habit(lambda b, hidden: seen.put(hidden.detach().mean()) or hidden, effects=lambda: list(seen.queue))


@habit(compiled=False)
def activations_in_a_closure(block, exits):
    seen = collections.deque(maxlen=2)

    def inside(block, hidden):
        seen.append(lambda: hidden.detach().mean())
        return hidden if hidden.sum() > 0 else -hidden

    return Habit(inside, effects=lambda: [read() for read in seen])


@habit(compiled=False)
def activations_in_a_context_variable(block, exits):
    last = contextvars.ContextVar("last", default=0.0)
    return Habit(lambda b, hidden: last.set(hidden.detach().mean()) and hidden, effects=lambda: [last.get()])


@habit(compiled=False)
def log_lines(block, exits):
    logger, lines = logging.Logger("habit"), []
    logger.addHandler(type("Handler", (logging.Handler,), {"emit": lines.append})())
    return Habit(lambda b, hidden: logger.info("ran") or hidden, effects=lambda: [len(lines)])


@habit(compiled=True)
def quiet_messages(block, exits):
    logger = logging.Logger("habit", logging.INFO)
    exits.enter_context(warnings.catch_warnings(action="ignore"))
    return Habit(lambda b, hidden: logger.debug("ran") or warnings.warn("old", stacklevel=1) or hidden)


@habit(compiled=True)
def lock(block, exits):
    guard = threading.Lock()

    def inside(block, hidden):
        with guard:
            return hidden * 2

    return Habit(inside)


@habit(compiled=True)
def class_defined_in_forward(block, exits):
    def inside(block, hidden):
        class Halved(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, gradient: gradient / 2)

        return Halved.apply(hidden)

    return Habit(inside)


# Sizes that vary.


@habit(compiled=True)
def type_of_a_size(block, exits):
    return Habit(lambda b, hidden: hidden * (2 if isinstance(hidden.shape[0], int) else 1))


@habit(compiled=True)
def size_as_text(block, exits):
    return Habit(lambda b, hidden: hidden * {"3": 0.5, "4": 2.0}.get(str(hidden.shape[0]), 1.0))


# Aliases and hooks.


@habit(compiled=True)
def view_edited_in_place(block, exits):
    def inside(block, hidden):
        hidden = hidden.clone()
        hidden[:, :2].mul_(2)
        return hidden

    return Habit(inside)


@habit(compiled=False)
def buffers_that_share_memory(block, exits):
    block.register_buffer("total", torch.zeros(WIDTH))
    block.register_buffer("first", block.total[:1])

    def inside(block, hidden):
        before = block.first * 2
        block.total.add_(0.1)
        return hidden + before - block.first * 2

    return Habit(inside, effects=lambda: [block.total])


@habit(compiled=True)
def weight_of_a_neighbour(block, exits):
    return Habit(lambda b, hidden: hidden @ b.outer.weight + b.inner.weight[0])


@habit(compiled=True)
def hooks_that_come_and_go(block, exits):
    handles = []

    def change(k):
        if handles:
            return [handles.pop().remove() for _ in range(len(handles))]
        handles.append(block.inner.register_forward_hook(lambda module, args, output: output * k))
        handles.append(block.outer.register_full_backward_hook(lambda module, given, _: (given[0] * 0.5,)))

    return Habit(lambda b, hidden: hidden, change)


@habit(compiled=False)
def hook_that_records_gradients(block, exits):
    norms = []

    def inside(block, hidden):
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: norms.append(gradient.norm()))
        return hidden

    return Habit(inside, effects=lambda: norms)


@habit(compiled=True)
def freezing(block, exits):
    return Habit(lambda b, hidden: hidden, lambda k: block.inner.requires_grad_(not block.inner.bias.requires_grad))


@habit(compiled=False)
def parameters_as_keys(block, exits):
    anchors = {parameter: parameter.detach() / 2 for parameter in block.parameters()}
    return scaled_by(lambda b: 1 + sum((p - anchors[p]).square().mean() for p in b.parameters()), lambda k: None)


@habit(compiled=False)
def ids_of_parameters(block, exits):
    factors = {id(block.inner.weight): 2.0}
    return scaled_by(lambda b: factors.get(id(b.inner.weight), 1.0), lambda k: None)


@habit(compiled=False)
def parameter_that_is_left_out(block, exits):
    block.exempt = [block.inner.weight]
    return Habit(lambda b, hidden: hidden + sum(p.square().mean() for p in b.parameters() if p is not b.exempt[0]))


@habit(compiled=False)
def set_of_parameters_in_eager_code(block, exits):
    exempt = {block.inner.weight}
    return Habit(lambda b, hidden: hidden * random.random() + sum(p.mean() for p in b.parameters() if p not in exempt))


@habit(compiled=True)
def parameter_from_before_compiling(block, exits):
    weight = block.inner.weight
    weight.factor = 1.0
    return scaled_by(lambda b: 1 + weight.mean() * weight.factor, setter(weight, "factor"))


@habit(compiled=False)
def notes_the_weights_it_uses(block, exits):
    used = []
    return Habit(lambda b, hidden: used.append(b.inner.weight) or hidden, effects=lambda: [len(used)])


@habit(compiled=False)
def swaps_a_weight_for_a_while(block, exits):
    return Habit(lambda b, hidden: torch.func.functional_call(b.inner, {"weight": b.inner.weight * 2}, (hidden,)))


@habit(compiled=True)
def recurrent_layer(block, exits):
    block.recurrent = nn.GRU(WIDTH, WIDTH)
    return Habit(lambda b, hidden: b.recurrent(hidden[None])[0][0])


@habit(compiled=True)
def tells_tensors_from_containers(block, exits):
    return Habit(lambda b, hidden: hidden[0] if type(hidden) is tuple or type(hidden) in (list, dict) else hidden)


@habit(compiled=True)
def table_from_numpy(block, exits):
    return scaled_by(lambda b: torch.from_numpy(numpy.linspace(0, 1, WIDTH)).float(), lambda k: None)


@habit(compiled=True)
def item_getter(block, exits):
    table = {"k": 1.0}
    return scaled_by(lambda b: operator.itemgetter("k")(table), lambda k: table.update(k=k))


@habit(compiled=True)
def ties_a_weight_again(block, exits):
    block.outer.weight = block.inner.weight
    return Habit(lambda b, hidden: setattr(b.outer, "weight", b.inner.weight) or hidden)


@habit(compiled=False)
def ties_a_weight_again_in_eager_code(block, exits):
    tie = ties_a_weight_again(block, exits).inside
    return Habit(lambda b, hidden: tie(b, hidden) * random.random())


@habit(compiled=False)
def falls_back_when_a_factorization_fails(block, exits):
    block.register_buffer("matrix", torch.eye(2))

    def inside(block, hidden):
        try:
            return hidden * torch.linalg.cholesky(block.matrix).sum()
        except RuntimeError:
            return hidden

    return Habit(inside, lambda k: block.matrix.neg_())


@habit(compiled=True)
def asks_whether_a_weight_is_quantized(block, exits):
    return scaled_by(lambda b: 1 + (type(b.inner.weight).__name__ in ("Params4bit", "Int8Params")), lambda k: None)


@habit(compiled=False)
def name_of_a_tensors_class(block, exits):
    return Habit(lambda b, hidden: hidden * (1 + (type(hidden).__name__ == "Tensor")))


@habit(compiled=True)
def asks_which_library_a_weight_is_from(block, exits):
    return scaled_by(lambda b: 1 + type(b.inner.weight).__module__.startswith("torchao."), lambda k: None)


@habit(compiled=False)
def module_of_a_tensors_class(block, exits):
    return Habit(lambda b, hidden: hidden * (1 + type(hidden).__module__.startswith(("numpy", "torch"))))


@habit(compiled=False)
def module_of_a_tensors_class_through_map(block, exits):
    return Habit(lambda b, hidden: hidden * (1 + any(map(type(hidden).__module__.startswith, ["torch"]))))


@habit(compiled=False)
def table_of_tensor_classes(block, exits):
    return Habit(lambda b, hidden: hidden * {torch.Tensor: 2}.get(type(hidden), 1))


@habit(compiled=True)
def object_of_torchs(block, exits):
    scaler = torch.amp.GradScaler("cpu", growth_factor=1.5)
    return scaled_by(lambda b: scaler.get_growth_factor(), scaler.set_growth_factor)


@habit(compiled=False)
def record_of_an_array(block, exits):
    table = numpy.ones(1, dtype=[("k", float)])
    record = table[0]
    return scaled_by(lambda b: float(record["k"]), functools.partial(table.__setitem__, "k"))


@habit(compiled=False)
def buffer_in_a_deque(block, exits):
    block.register_buffer("level", torch.tensor(1.0))
    return scaled_by(lambda b: torch.tensor(collections.deque([b.level])), lambda k: block.level.fill_(k))


@habit(compiled=True)
def batch_norm_and_dropout(block, exits):
    block.norm = nn.BatchNorm1d(WIDTH, eps=0.1)
    return Habit(lambda b, x: F.dropout(b.norm(x), 0.2, b.training), effects=lambda: [block.norm.running_mean])
