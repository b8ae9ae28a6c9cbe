"""Equal blocks are traced once. Blocks that only look equal are not taken for one another."""

import gc
import traceback
import types
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from tests.training import check_parity, opaque_regions, seeded, traces_made
from zfx.capture import blocks
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError
from zfx.ir.graph import info, op_name
from zfx.ir.values import Phase


class Block(nn.Module):
    def __init__(self, function, stack):
        super().__init__()
        self.linear, self.function, self.gain, self.stack = nn.Linear(4, 4), function, 0.5, weakref.ref(stack)
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x, *more):
        return self.function(self, x, *more)


def usual(self, x):
    return x + (self.linear(x) * self.gain + self.shift).tanh()


class Stack(nn.Module):
    def __init__(self, inside=usual, around=lambda block, x: block(x), setup=lambda stack: None):
        super().__init__()
        self.blocks, self.around = nn.ModuleList(Block(inside, self) for _ in range(5)), around
        self.first = nn.Linear(4, 4)
        setup(self)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = self.around(block, x)
        return x.square().mean(), x


def rows(generator, step, rank):
    return torch.randn(3 + step, 4, generator=generator)


def copies(model):
    return Engine.of(model).last_call.whole.compiled.trace.copies


def scaled_by(choose):
    return lambda self, x: usual(self, x) * choose(self)


def third(name, value):
    return lambda stack: setattr(stack.blocks[2], name, value)


def keeps(make):
    return lambda stack: vars(stack).update(kept=make(stack.blocks))


def closures(stack):
    for number, block in enumerate(stack.blocks):
        block.function = (lambda gain: lambda self, x: usual(self, x) * gain)(0.5 if number == 2 else 1.0)


def sets_gain(block, x):
    before, block.gain = block.gain, 0.1 if block is block.stack().blocks[2] else block.gain
    x, block.gain = block(x), before
    return x


def in_other_precision(block, x):
    with torch.autocast("cpu", enabled=block is block.stack().blocks[2]):
        return block(x).float()


def saves_rounded(block, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().round(), lambda t: t):
        return block(x)


def differentiates(block, x):
    y = block(x)
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def drops(self, x):
    return x + nn.functional.dropout(self.linear(x), 0.5)


def checkpointed(reentrant):
    return lambda block, x: checkpoint(block, x, use_reentrant=reentrant)


reentrant = checkpointed(True)


def ties(stack):
    stack.blocks[3].linear.weight = stack.blocks[0].linear.weight


def shared_settings(stack):
    """The first blocks share an object, and a later one has its own."""
    common = types.SimpleNamespace(gain=2.0)
    for number, block in enumerate(stack.blocks):
        block.settings = common if number < 3 else types.SimpleNamespace(gain=float(number - 1))


def sets_shared_gain(block, x):
    stack = block.stack()
    before, stack.kept = stack.kept, 3.0 if block is stack.blocks[3] else stack.kept
    x, stack.kept = block(x), before
    return x


def norms(stack):
    for block in stack.blocks:
        block.linear = nn.BatchNorm1d(4)


CASES = {
    "equal": ({}, 5),
    "attribute": ({"setup": third("gain", 0.25)}, 5),
    "function": ({"setup": third("function", lambda self, x: self.linear(x))}, 5),
    "closure": ({"setup": closures}, 5),
    "buffer's shape": ({"setup": third("shift", torch.ones(1))}, 5),
    "frozen": ({"setup": lambda stack: stack.blocks[2].requires_grad_(False)}, 5),
    "tied": ({"setup": ties}, 5),
    "hook": ({"setup": lambda stack: stack.blocks[2].linear.register_forward_hook(lambda m, a, y: -y)}, 5),
    "all parameters": ({"inside": lambda self, x: x * sum(p.sum() for p in self.parameters())}, None),
    "dropout": ({"inside": drops}, 5),
    "checkpoint": ({"inside": drops, "around": checkpointed(False)}, 10),
    "reentrant": ({"inside": drops, "around": reentrant}, 10),
    "expanded gradient, summed in place": (
        {"inside": lambda s, x: x.sin() * s.linear.weight.sum(), "around": lambda b, x: reentrant(b, reentrant(b, x))},
        20,
    ),
    "checkpoint inside": ({"inside": lambda self, x: checkpoint(usual, self, x, use_reentrant=False)}, 5),
    "dropout in a checkpoint inside": ({"inside": lambda self, x: checkpoint(drops, self, x, use_reentrant=False)}, 0),
    "twice": ({"around": lambda block, x: block(block(x))}, 10),
    "output edited": ({"around": lambda block, x: block(x).mul_(0.9)}, 5),
    "unused": ({"around": lambda block, x: (block(x), x.sin())[block.gain < 0.5], "setup": third("gain", 0.1)}, 5),
    "number": ({"inside": lambda self, x, n: usual(self, x) / n, "around": lambda b, x: b(x, len(x) * b.gain)}, 5),
    "is": ({"inside": scaled_by(lambda self: 1 + (self is self.stack().blocks[2]))}, None),
    "in a list": ({"inside": scaled_by(lambda s: 1 + (s in s.stack().kept)), "setup": keeps(lambda b: [b[2]])}, None),
    "in a weak set": (
        {"inside": scaled_by(lambda s: 1 + (s in s.stack().kept)), "setup": keeps(lambda b: weakref.WeakSet([b[2]]))},
        None,
    ),
    "key": ({"inside": scaled_by(lambda s: s.stack().kept.get((s,), 1)), "setup": keeps(lambda b: {(b[2],): 2})}, None),
    "id": ({"inside": scaled_by(lambda s: s.stack().kept.get(id(s), 1)), "setup": keeps(lambda b: {id(b[2]): 2})}, 4),
    "a shared id": ({"inside": scaled_by(lambda s: {id(s.stack()): 2}[id(s.stack())])}, 5),
    "its own id, among shared ones": ({"inside": scaled_by(lambda s: {id(s.stack()): 2}.get(id(s)) or 1)}, 5),
    "its own id, among a block's": (
        {"inside": scaled_by(lambda s: {id(s.stack().blocks[2]): 2}.get(id(s)) or 1)},
        None,
    ),
    "its own id, in a copy of a table": (
        {"inside": scaled_by(lambda s: dict(s.stack().kept).get(id(s)) or 1), "setup": keeps(lambda b: {id(b[2]): 2})},
        None,
    ),
    "set by the caller": ({"around": sets_gain}, 4),
    "shared by some": ({"inside": scaled_by(lambda s: s.settings.gain), "setup": shared_settings}, 5),
    "shared, and set by the caller": (
        {"inside": scaled_by(lambda s: s.stack().kept), "around": sets_shared_gain, "setup": keeps(lambda _: 2.0)},
        4,
    ),
    "autocast": ({"around": in_other_precision}, 5),
    "hooks on what is saved": ({"around": saves_rounded}, 0),
    "differentiated in forward": ({"around": differentiates}, 0),
    "writes a buffer": ({"setup": norms}, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_blocks_give_what_plain_pytorch_gives(name):
    keywords, expected = CASES[name]
    steps, optimizer = 3 if name in ("equal", "number", "checkpoint") else 1, ("SGD", {"lr": 0.01})
    model = check_parity(lambda: Stack(**keywords), rows, lambda m, x: m(x)[0], steps=steps, optimizer=optimizer)
    assert not opaque_regions(model)
    assert expected in (None, copies(model))


@pytest.mark.parametrize("change", [third("gain", 0.25), third("function", drops), third("shift", torch.ones(4))])
def test_a_copied_block_has_guards_of_its_own(change):
    model = check_parity(
        Stack, lambda *_: torch.ones(2, 4), lambda m, x: m(x)[0], between=lambda m, step: step == 2 and change(m)
    )
    assert traces_made(model) == 2


def test_a_change_before_a_copied_blocks_recomputation_is_an_error():
    for stack in (Stack(around=checkpointed(False)), Stack(CASES["checkpoint inside"][0]["inside"])):
        loss = zfx.compile(stack)(torch.ones(2, 4))[0]
        stack.blocks[3].gain = 2.0
        with pytest.raises(ZfxError, match=r"blocks\.3\.gain changed between a forward and its backward"):
            loss.backward()


def test_editing_what_a_copied_block_saved_is_an_error():
    model = zfx.compile(Stack(lambda self, x: self.linear(x).tanh(), lambda block, x: block(x).mul_(2)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(torch.ones(2, 4))[0].backward()


def test_a_trace_with_copies_is_freed():
    model = zfx.compile(Stack(around=checkpointed(False)))
    model(torch.ones(2, 4))
    graph = weakref.ref(Engine.of(model).last_call.whole.compiled.trace.graph)
    del model
    gc.collect()
    assert graph() is None


def long_block(self, x):
    for _ in range(4):
        x = usual(self, x)
    return x[:, self.columns]


def stack_of_long_blocks(depth):
    stack = Stack()
    stack.blocks = nn.ModuleList(Block(long_block, stack) for _ in range(depth))
    for block in stack.blocks:
        block.register_buffer("columns", torch.arange(4))
    return zfx.compile(stack, stage=3, bucket_size=20)


def test_equal_blocks_share_their_compiled_code():
    model = stack_of_long_blocks(24)
    model(torch.ones(2, 4))[0].backward()
    for phase in (Phase.FORWARD, Phase.BACKWARD):
        procedure = Engine.of(model).last_call.whole.compiled.latest.program(phase).code.procedure
        assert procedure.source.count("def ") > 24 and procedure.shapes <= 8


def test_an_error_in_shared_code_shows_the_line_of_its_own_block():
    model = stack_of_long_blocks(7)
    model.blocks[4].columns += 4
    with pytest.raises(IndexError) as caught:
        model(torch.ones(2, 4))
    *_, frame = (each for each in traceback.extract_tb(caught.tb) if each.filename.startswith("<zfx"))
    assert frame.name == "forward_4" and frame.line.startswith("v_index_4 = ")


def llama(lora):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=4, use_cache=False))
    if lora:
        model.gradient_checkpointing_enable()
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))
    return model


@pytest.mark.parametrize("lora", [False, True])
def test_copies_give_the_graph_that_tracing_each_block_gives(lora, monkeypatch):
    def compute():
        model, ids = zfx.compile(seeded(lambda: llama(lora)), stage=3), torch.arange(12).view(2, 6)
        model(input_ids=ids, labels=ids).loss.backward()
        nodes = Engine.of(model).last_call.whole.compiled.forward.graph.nodes
        listed = sorted((info(node).phase, op_name(node), str(info(node).result)) for node in nodes)
        return copies(model), listed, [p.grad for p in model.parameters() if p.requires_grad]

    traced, note = [], blocks.Traced.__post_init__
    monkeypatch.setattr(blocks.Traced, "__post_init__", lambda self: (traced.append(self), note(self)))
    shared = compute()
    [with_attention] = [each for each in traced if "scaled_dot_product" in str(each.template.recorder.graph)]
    monkeypatch.setattr(blocks, "FEWEST_BLOCKS", 5)
    unshared = compute()
    assert (with_attention.copies, unshared[0]) == (4 + 4 * lora, 0)
    assert shared[1] == unshared[1]
    assert all(map(torch.equal, shared[2], unshared[2]))
