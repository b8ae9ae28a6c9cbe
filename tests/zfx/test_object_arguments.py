"""A module that eager code passes an object, such as a KV cache, is compiled and leaves it as plain PyTorch would."""

import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from tests.training import check_parity, compiled_regions, seeded
from tests.zfx.parallel.models import decoder, ragged


class Memory:
    def __init__(self):
        self.items, self.named, self.count, self.spare = [], {}, 0, 1.5

    def __len__(self):
        return len(self.items)

    @property
    def half(self):
        return vars(self)["half"]

    @half.setter
    def half(self, value):
        vars(self)["half"] = value / 2


def appends(layer, x, memory):
    memory.items.append(x.sin())
    memory.count += len(x)
    return x + memory.items[0] * len(memory)


def nests(layer, x, memory):
    inner = memory.named[len(memory.named)] = Memory()
    inner.half = x.square()
    vars(memory).pop("spare", None)
    return x + memory.named[0].half


def empties(layer, x, memory):
    memory.items.insert(0, x) if not memory else memory.items.clear()
    return x


def looks_up_its_id(layer, x, memory):
    return x * layer.by_id.get(id(memory), 5)


def looks_it_up_weakly(layer, x, memory):
    return x * layer.weakly.get(memory, 5)


def compares_it(layer, x, memory):
    return x * (2 if memory in layer.listed else 5)


def reaches_it_otherwise(layer, x, memory):
    memory.count += 1
    return x * layer.listed[0].count


def reads_it_in_backward(layer, x, memory):
    memory.count += 1
    return checkpoint(lambda x: x.sin() * memory.count, x, use_reentrant=True)


def reads_its_list_in_backward(layer, x, memory):
    (items := memory.items).append(x.detach())
    return checkpoint(lambda x: x.sin() * len(items), x, use_reentrant=True)


def fills_its_list_in_backward(layer, x, memory):
    x.register_hook(memory.items.append)
    return x * 2


def makes_a_key(layer, x, memory):
    memory.named[x] = Memory()
    memory.named[x].half = 2 * x
    return x


def leaves_a_loss_of_its_own(layer, x, memory):
    memory.items.append(layer.bias * x.detach())
    return x


def asks_a_meta_tensor(layer, x, memory):
    return x * (2 if torch.ones(1, device="meta").is_meta else 5)


COMPILED = [appends, nests, empties]
EAGER = [looks_up_its_id, looks_it_up_weakly, compares_it, reaches_it_otherwise, reads_it_in_backward, makes_a_key]
EAGER += [reads_its_list_in_backward, fills_its_list_in_backward, leaves_a_loss_of_its_own, asks_a_meta_tensor]


class Layer(nn.Linear):
    def forward(self, x, memory):
        return self.habit(self, super().forward(x), memory), memory


class Passes(nn.ModuleList):
    def __init__(self, habit):
        super().__init__(Layer(4, 4) for _ in range(3))
        self.shared = {"habit": habit, "by_id": {}, "weakly": weakref.WeakKeyDictionary(), "listed": [None]}
        for layer in self:
            vars(layer).update(self.shared)

    def forward(self, x):
        memory = self.shared["listed"][0] = Memory()
        self.shared["by_id"][id(memory)] = self.shared["weakly"][memory] = 2
        items = memory.items
        for layer in self:
            x, returned = layer(x, memory)
            assert returned is memory and memory.items is items
        del self.shared["by_id"][id(memory)]
        left = [*items, *(inner.half for inner in memory.named.values())]
        return sum(each.square().mean() for each in (x, *left)) + memory.count + hasattr(memory, "spare")


def rows(generator, step, _):
    return torch.randn(2 + step, 4, generator=generator)


@pytest.mark.parametrize("habit", COMPILED + EAGER)
def test_a_habit_gives_plain_pytorchs_result(habit):
    model = check_parity(lambda: Passes(habit), rows, nn.Module.__call__, optimizer=("SGD", {"lr": 1e-4}), clip=50.0)
    assert compiled_regions(model) == ({"0", "1", "2"} if habit in COMPILED else set())


def test_an_object_that_a_trace_has_read_may_be_passed_later():
    class Switches(nn.ModuleList):
        def forward(self, x, passes_its_own):
            print(end="")
            return self[0](x, self[0].listed[0] if passes_its_own else Memory())[0]

    def make():
        layer = Layer(4, 4)
        layer.habit, layer.listed = reaches_it_otherwise, [Memory()]
        return Switches([layer])

    plain, model, x = seeded(make), zfx.compile(seeded(make)), torch.ones(4)
    for passes_its_own in (False, True):
        torch.testing.assert_close(model(x, passes_its_own), plain(x, passes_its_own))
        assert compiled_regions(model) == (set() if passes_its_own else {"0"})


def replaces(layer, x, memory):
    memory.last = x.exp()
    return memory.last


def detaches(layer, x, memory):
    memory.last = x.exp() + memory.spare.detach().mean() if torch.is_tensor(memory.spare) else x.exp()
    memory.spare = memory.last
    return memory.last


def meters(layer, x, memory):
    memory.spare = memory.spare + x.exp().sum()
    return x


def keeps_its_list(layer, x, memory):
    return x * len(vars(layer).setdefault("first", memory.items))


class Remembers(nn.ModuleList):
    def __init__(self, habit):
        super().__init__([Layer(4, 4)])
        self[0].habit, self.memory = habit, Memory()

    def forward(self, x):
        self.memory.items += [1] * (self[0].habit is keeps_its_list)
        if self[0].habit is meters:  # The tensor is new, and its graph isn't.
            self.memory.spare = self.memory.spare * 0.9
        print(end="")
        return self[0](x, self.memory)[0].sum()


@pytest.mark.parametrize("habit", [replaces, detaches, meters, keeps_its_list])
def test_an_object_may_outlive_the_step(habit):
    model = check_parity(lambda: Remembers(habit), rows, nn.Module.__call__, optimizer=("SGD", {"lr": 0.01}))
    assert habit is keeps_its_list or compiled_regions(model) == (set() if habit is meters else {"0"})


def test_attributes_that_are_also_items_stay_so():
    class Settings(dict):
        def __init__(self):
            self.__dict__ = self

    class Sets(nn.ModuleList):
        def forward(self, x):
            print(end="")
            memory = Memory()
            memory.settings = Settings()
            return self[0](x, memory)[0].sum() * memory.settings["scale"]

    def make():
        layer = Layer(4, 4)
        layer.habit = lambda layer, x, memory: setattr(memory.settings, "scale", 0.5) or x
        return Sets([layer])

    check_parity(make, rows, nn.Module.__call__, steps=1)


def test_a_contiguous_copy_of_an_argument_is_one():
    class Copies(nn.Linear):
        def forward(self, x):
            return super().forward(x), x.contiguous()

    x = torch.ones(4, 8)[:, ::2]
    assert zfx.compile(Copies(4, 4))(x)[1].is_contiguous()


def test_a_double_backward_and_a_check_run_on_copies(monkeypatch):
    monkeypatch.setenv("ZFX_CHECK", "1")

    def penalized(model, x):
        (gradient,) = torch.autograd.grad(loss := model(x.requires_grad_()), x, create_graph=True)
        return loss + gradient.square().sum()

    for loss_of in (penalized, nn.Module.__call__):
        check_parity(lambda: Passes(appends), rows, loss_of, steps=1)


def branching_llama():
    model = decoder(use_cache=True, num_hidden_layers=3)()
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, x: x * 2 if x.sum() > 0 else x)
    return model


def cached_loss(model, batch):
    output = model(**batch)
    assert isinstance(output.past_key_values, transformers.DynamicCache)
    return output.loss + sum(layer.keys.square().mean() for layer in output.past_key_values.layers)


def train_branching_llama():
    return compiled_regions(check_parity(branching_llama, ragged, cached_loss, stage=3, buffers=False))


def test_a_branch_in_one_layer_leaves_the_others_whole(ranks):
    assert ranks(2).run(train_branching_llama)[0] >= {"model.layers.0", "model.layers.1.self_attn", "model.layers.2"}
