"""Batches whose masks, lengths and numbers change stay one graph, after a few traces."""

import itertools
import logging
import math
import time
import types
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

import zfx
from tests.training import check_parity, compiled_regions, opaque_regions, rank_and_size, seeded, traces_made
from tests.zfx.test_fusion import segments_of, uncompiled_segments
from zfx import progress
from zfx.capture import cache, ledger
from zfx.engine import program_cache
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError
from zfx.runtime import fusion

SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
GAIN = 1.0


class Applies(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function, self.scale, self.settings = function, 1.0, {"count": 2}
        self.register_buffer("switch", torch.zeros(()))

    def forward(self, x, ids, **keywords):
        return self.function(self, super().forward(x), ids, **keywords).square().sum() / 50


def batch(generator, step, rank):
    ids = torch.randint(0, 3, (12,), generator=generator)
    ids[:3], ids[3 : 3 + step] = torch.tensor([2, 2, 0]), 1
    return step, torch.randn(12, 4, generator=generator), ids


def edited_before_reading(self, y, ids):
    copy = ids.clone()
    copy[2:][:1].fill_(7)
    return y * copy.sum().item() / 20


READINGS = {
    "branch": (lambda self, y, ids: y.sin() if (ids == 1).sum() > 6 else y.cos(), 2),
    "truth of a count": (lambda self, y, ids: y.sin() if ids.sum() else y.cos(), 1),
    "equal": (lambda self, y, ids: y.sin() if torch.equal(ids[3:7], ids[4:8]) else y.cos(), 2),
    "buffer": (lambda self, y, ids: y.sin() if self.switch > 3 else y.cos(), 2),
    "mask": (lambda self, y, ids: y[ids != 1], 2),
    "mask of two dimensions": (lambda self, y, ids: y[(ids != 1)[:, None].expand(-1, 4)], 2),
    "masked_select": (lambda self, y, ids: y.masked_select((ids != 1)[:, None]), 2),
    "where": (lambda self, y, ids: y[torch.where(ids != 1)[0]], 2),
    "repeat_interleave": (lambda self, y, ids: y.repeat_interleave(ids, 0), 2),
    "length": (lambda self, y, ids: y[: (ids != 1).sum().item()], 2),
    "bound": (lambda self, y, ids: y[: (ids != 1).sum(), :3], 2),
    "float": (lambda self, y, ids: y * ids.float().mean().item(), 2),
    "int": (lambda self, y, ids: y[: int((ids != 1).sum())] * float(ids.sum()) / 20, 2),
    "len": (lambda self, y, ids: y / len(y[ids != 1]), 2),
    "unique": (lambda self, y, ids: y[(ids * torch.arange(12) // 2).unique()], 2),
    "runs": (lambda self, y, ids: y[ids.unique_consecutive(return_counts=True)[1]], 2),
    "edited": (edited_before_reading, 2),
    "checkpoint": (lambda self, y, ids: checkpoint(lambda y: y[ids != 1].sin(), y, use_reentrant=False), 2),
}


@pytest.mark.parametrize("name", READINGS)
def test_a_value_that_follows_from_the_inputs_stays_in_the_graph(name):
    function, traces = READINGS[name]

    def between(model, step):
        model.switch.fill_(step)

    model = check_parity(lambda: Applies(function), batch, lambda m, b: m(*b[1:]), steps=8, between=between)
    assert not opaque_regions(model)
    assert traces_made(model) == traces


def counts_in_a_buffer(self, y, ids):
    self.switch[...] += 1
    return y.sin() if self.switch > 2 else y.cos()


def edited_by_a_weight(self, y, ids):
    copy = ids.float()
    copy[:4].copy_(y[0].detach())
    return y.sin() if copy[:4].sum() > 0 else y.cos()


@pytest.mark.parametrize(
    "function",
    [
        lambda self, y, ids: y.sin() if y.sum() > 0 else y.cos(),
        lambda self, y, ids: y.sin() if torch.rand(()) > 0.5 else y.cos(),
        counts_in_a_buffer,
        edited_by_a_weight,
    ],
)
def test_any_other_value_is_read_eagerly(function):
    model = check_parity(lambda: Applies(function), batch, lambda m, b: m(*b[1:]), steps=5)
    assert "reads a tensor's value" in opaque_regions(model)[""].reason


def test_a_mask_that_selects_one_row_or_none_is_right():
    def make_batch(generator, step, rank):
        return torch.randn(12, 4, generator=generator), torch.arange(12) < (5, 3, 1, 0, 12, 1)[step]

    check_parity(lambda: Applies(lambda self, y, mask: y[mask]), make_batch, lambda m, b: m(*b), steps=6)


def matches(self, y, ids, n, **_):
    match n:
        case int():
            return y.sin()
    return y


def looks_up(self, y, ids, n, **_):
    try:
        return y * {3: 0.5}.get(n, 2.0)
    except TypeError:
        return y


def divides(self, y, ids, n, **_):
    try:
        return y * (1 / (n - 6))
    except ZeroDivisionError:
        return y


def takes_a_logarithm(self, y, ids, n, **_):
    try:
        return y * math.log(5 - n)
    except ValueError:
        return y


NUMBERS = {
    "zero": (divides, None),
    "match": (matches, None),
    "key": (looks_up, None),
    "hasattr": (lambda self, y, ids, n, **_: y.sin() if hasattr(n, "denominator") else y, None),
    "unread": (lambda self, y, ids, n, **_: y, 2),
    "slice": (lambda self, y, ids, n, **_: y[-n:] if isinstance(n, int) else y, 2),
    "nested": (lambda self, y, ids, more, **_: y * more["rates"][0] + (1 - more["rates"][0]) ** 2, 2),
    "threshold": (lambda self, y, ids, n, **_: y * min(1.0, n / 6), 3),
    "attribute": (lambda self, y, ids, **_: y / self.scale, 2),
    "item": (lambda self, y, ids, **_: y[: self.settings["count"]], 2),
    "global": (lambda self, y, ids, **_: y * GAIN, 2),
    "checkpoint": (lambda self, y, ids, **_: checkpoint(lambda y: (y * self.scale).sin(), y, use_reentrant=False), 2),
    "math": (lambda self, y, ids, n, **_: y[: int(n * 0.7) + 1] * math.cos(self.scale) / float(n), 2),
    "tensor": (lambda self, y, ids, n, **_: y * torch.tensor([self.scale, n]).prod() / y.new_tensor(n), 2),
    "noise": (lambda self, y, ids, n, **_: y + torch.zeros_like(y).uniform_(-1 / torch.tensor(n), self.scale), 2),
    "attention": (lambda self, y, ids, **_: attention(*[y[None, None]] * 3, scale=1 / self.scale), 2),
    "attention in a checkpoint": (
        lambda self, y, ids, **_: checkpoint(NUMBERS["attention"][0], self, y, ids, use_reentrant=False),
        2,
    ),
    "attention without a kernel": (lambda self, y, ids, **_: attention(y, y, y, scale=1 / self.scale), None),
    "exact": (lambda self, y, ids, **_: y.abs() ** self.scale / 9, None),
    "logarithm": (takes_a_logarithm, None),
    "type": (lambda self, y, ids, n, **_: y * n / 9 if type(n) is int else y, None),
    "text": (lambda self, y, ids, n, **_: y * len(f"{n}"), None),
    "all items": (lambda self, y, ids, **_: y * sum(self.settings.values()) * self.settings["count"] / 99, 2),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_changes_becomes_a_symbol(name):
    function, traces = NUMBERS[name]

    def between(model, step):
        globals()["GAIN"], model.scale, model.settings["count"] = 1 / (step + 1), 1 + step / 7, step + 2

    def loss(model, batch):
        return model(*batch[1:], n=batch[0] + 2, more={"rates": [batch[0] / 9]})

    model = check_parity(lambda: Applies(function), batch, loss, steps=9 if traces else 7, between=between)
    assert (type(GAIN), type(model.scale), type(model.settings["count"])) == (float, float, int)
    if traces:
        assert not opaque_regions(model)
        assert traces_made(model) == traces


class InChunks(nn.Linear):
    def forward(self, x):
        length = x.shape[0]
        chunks = nn.functional.pad(super().forward(x), (0, 0, 0, -length % 4)).view(-1, 4, 4)
        total = sum(chunks[i].square().sum() * (i + 1) for i in range(chunks.shape[0]))
        return total * 2 if (length % 7 == 0) | (length % 13 != 0) else total


def test_an_assumption_with_alternatives_leaves_the_others_in_force():
    model, reference = zfx.compile(seeded(lambda: InChunks(4, 4))), seeded(lambda: InChunks(4, 4))
    for length in (5, 6, 7, 11, 3):
        x = torch.randn(length, 4)
        torch.testing.assert_close(model(x), reference(x))
    assert traces_made(model) == 4


def test_a_retrace_is_rewritten_for_the_output_that_the_caller_differentiates(monkeypatch):
    class LossAndScores(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            return scores.sum(), scores

    model, counts = zfx.compile(LossAndScores(4, 4)), []
    monkeypatch.setattr(program_cache, "rewrite", mock.Mock(wraps=program_cache.rewrite))
    for rows in (3, 5):
        model(torch.ones(rows, 4))[1].square().sum().backward()
        counts.append(program_cache.rewrite.call_count)
    assert counts == [2, 3]


def test_a_cache_that_marks_its_tensors_for_cuda_graphs_stays_in_the_graph():
    def with_cache(self, y, ids):
        state = torch.zeros_like(y)
        torch._dynamo.mark_static_address(state)
        return state.copy_(y)

    assert not opaque_regions(check_parity(lambda: Applies(with_cache), batch, lambda m, b: m(*b[1:]), steps=2))


def test_a_symbol_that_changes_before_its_recomputation_is_an_error():
    model = zfx.compile(Applies(NUMBERS["checkpoint"][0]))
    for model.scale in (1.0, 2.0, 3.0):
        model(*batch(torch.Generator(), 0, 0)[1:]).backward()
    loss = model(*batch(torch.Generator(), 0, 0)[1:])
    model.scale = 4.0
    with pytest.raises(ZfxError, match="scale changed between a forward and its backward"):
        loss.backward()


def test_a_symbol_that_changes_before_a_double_backward_is_an_error():
    model, (_, x, ids) = zfx.compile(Applies(NUMBERS["attribute"][0])), batch(torch.Generator(), 0, 0)
    for model.scale in (1.0, 2.0):
        loss = model(x.requires_grad_(), ids)
    model.scale = 3.0
    with pytest.raises(ZfxError, match="have changed since"):
        torch.autograd.grad(loss, x, create_graph=True)


def test_fused_kernels_take_numbers_that_change():
    def function(self, y, ids, n):
        return ((y * n).sin() / self.scale).cos().tanh()

    def between(model, step):
        model.scale = 1 + step / 7

    with uncompiled_segments():
        model = check_parity(
            lambda: Applies(function), batch, lambda m, b: m(*b[1:], n=b[0] + 2), between=between, fuse=True
        )
    takes_numbers = [
        s for s in segments_of(model) if any(n.meta["zfx"].result is None for n in s.graph.find_nodes(op="placeholder"))
    ]
    assert takes_numbers
    assert all(segment.is_symbolic for segment in takes_numbers)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, **HEADS, use_cache=False))


def test_checkpointing_may_be_switched_on_again_at_every_step():
    def between(model, step):
        model.gradient_checkpointing_enable({"use_reentrant": step > 3})
        if step in (1, 2):
            model.get_input_embeddings().register_forward_hook(lambda module, args, output: output * 2)

    def make_batch(generator, step, rank):
        return torch.randint(0, 32, (2, 5), generator=generator)

    model = check_parity(llama, make_batch, lambda m, ids: m(ids, labels=ids).loss, steps=7, between=between)
    assert not opaque_regions(model)
    assert traces_made(model) == 5  # for the first call, each doubling, a last hook that marks, and use_reentrant


def attention_calls(model, **inputs):
    with torch.profiler.profile(record_shapes=True) as profile:
        loss = model(**inputs).loss
    calls = [event for event in profile.events() if "flash_attention" in event.name]
    return loss, [(event.input_shapes, event.concrete_inputs) for event in calls]


def test_attention_runs_with_the_plain_models_flags():
    plain, model, ids = seeded(llama), zfx.compile(seeded(llama)), torch.randint(0, 32, (2, 8))
    full, packed = torch.ones_like(ids), torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]] * 2)
    padded = full.tril(6)
    for extra in ({}, {"attention_mask": full}, {"attention_mask": padded}, {"position_ids": packed}):
        model(input_ids=ids, labels=ids, **extra)
        ours, theirs = (attention_calls(subject, input_ids=ids, labels=ids, **extra) for subject in (model, plain))
        torch.testing.assert_close(ours[0], theirs[0])
        assert ours[1] == theirs[1] != []
        assert not opaque_regions(model)


def masks_differ_between_ranks():
    def make_batch(generator, step, rank):
        ids = torch.randint(0, 32, (2, 5 + step), generator=generator)
        return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids).tril(3 + (step + rank) % 2 * 9)}

    model = check_parity(llama, make_batch, lambda m, b: m(**b).loss, steps=5, stage=3)
    return traces_made(model), list(opaque_regions(model))


def test_ranks_may_take_different_branches(ranks):
    assert ranks(2).run(masks_differ_between_ranks) == [(3, [])] * 2


def test_experts_are_one_graph_in_fp32():
    def mixtral():
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL, **HEADS, num_local_experts=4))

    def make_batch(generator, step, rank):
        return torch.randint(0, 32, (2, 5 + step), generator=generator)

    model = check_parity(mixtral, make_batch, lambda m, ids: m(input_ids=ids, labels=ids).loss)
    assert not opaque_regions(model)
    assert traces_made(model) == 2


class Blocks(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4))
        self.mode = ""

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False).tanh()
        return x.sum() * len(self.mode)


def check_blocks(between, steps):
    return check_parity(Blocks, batch, lambda m, b: m(b[1]), steps=steps, between=between, optimizer=("SGD", {}))


def test_a_trace_waits_until_steps_have_paid_for_it(monkeypatch):
    for name, value in {"FREE_CALLS": 1, "SMALL_CHANGE": 0.0, "SAVED_SHARE": 0.0, "WAITING_SHARE": 0.0}.items():
        monkeypatch.setattr(ledger, name, value)
    ticks = itertools.count().__next__  # so that each compile costs the same
    monkeypatch.setattr(ledger, "time", types.SimpleNamespace(monotonic=time.monotonic, thread_time=ticks))
    model = check_blocks(lambda model, step: setattr(model, "mode", "x" * (step + 1)), steps=5)
    assert "waits to be traced for mode" in opaque_regions(model)[""].reason
    assert traces_made(model) == 2
    assert not compiled_regions(model)
    monkeypatch.setattr(ledger, "WAITING_SHARE", 1e9)
    for _ in range(2):
        model(torch.ones(12, 4)).backward()
    assert not opaque_regions(model)


def test_a_cause_that_keeps_coming_is_paid_for_by_recent_steps(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(ledger, "FREE_CALLS", 10)
    monkeypatch.setattr(
        ledger, "time", types.SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.now)
    )

    def steps_that_trace(step_seconds):
        account, traced = ledger.Ledger(), []
        for step in range(1200):
            account.begin_call()
            if (step < 3 or step % 10 == 0) and account.affords("", "mode", ""):
                with account.tracing("", "mode", ""):
                    clock.now += 0.5
                traced.append(step)
            clock.now += step_seconds
        return traced[3:]

    assert steps_that_trace(0.01) == [1010]
    slower = steps_that_trace(0.2)
    assert len(slower) > 20
    assert all(0.5 * sum(start <= step < start + 50 for step in slower) <= 0.15 * 50 * 0.2 for start in slower)


def test_a_model_under_a_memory_budget_never_waits_to_be_traced(monkeypatch):
    for name, value in {"FREE_CALLS": 1, "SMALL_CHANGE": 0.0, "SAVED_SHARE": 0.0, "WAITING_SHARE": 0.0}.items():
        monkeypatch.setattr(ledger, name, value)
    model = zfx.compile(Blocks(), memory_budget="1GiB")
    for step in range(4):
        model.mode = "x" * (step + 1)
        model(torch.ones(12, 4)).backward()
    assert traces_made(model) == 4 and not opaque_regions(model)


def ranks_afford_other_traces(stage):
    def make_model():
        model = llama()
        model.gradient_checkpointing_enable()
        return model

    def make_batch(generator, step, rank):
        ids = torch.randint(0, 32, (2, 5 + step), generator=generator)
        return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids).tril(3 + step // 3 * 9)}

    answers = [iter([1, 0, 0, 1, 0, 0, 0, 1]), iter([0, 0, 1, 0, 0, 0, 1])][rank_and_size()[0]]
    with mock.patch.object(ledger.Ledger, "affords", lambda *_: next(answers, 1)):
        model = check_parity(
            make_model, make_batch, lambda m, b: m(**b).loss, steps=6, micro_batches=2, no_sync=True, stage=stage
        )
    return list(answers), list(opaque_regions(model))


@pytest.mark.parametrize("stage", [1, 3])
def test_ranks_may_run_eagerly_at_different_steps(ranks, stage):
    assert ranks(2).run(ranks_afford_other_traces, stage) == [([], [])] * 2


def test_hooks_on_saved_tensors_keep_no_module_waiting(monkeypatch):
    model, answers = zfx.compile(Applies(lambda self, y, ids: y)), iter([False])
    optimizer = zfx.optim.SGD(model.parameters(), lr=0.1)
    monkeypatch.setattr(ledger.Ledger, "affords", lambda *_: next(answers, True))
    for is_eager in (True, False):
        with torch.autograd.graph.save_on_cpu():
            model(torch.ones(3, 4), None).backward()
        optimizer.step()
        assert bool(opaque_regions(model)) == is_eager


def test_a_deterministic_run_does_not_go_by_the_clock(monkeypatch):
    for name, value in {"FREE_CALLS": 1, "SMALL_CHANGE": 0.0, "SAVED_SHARE": 0.0, "WAITING_SHARE": 0.0}.items():
        monkeypatch.setattr(ledger, name, value)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert traces_made(check_blocks(lambda model, step: setattr(model, "mode", "x" * (step + 1)), steps=4)) == 4


def test_a_module_that_changed_too_often_is_tried_again(monkeypatch):
    monkeypatch.setattr(cache, "RETRACE_WINDOW", 8)
    seen = []

    def between(model, step):
        model.mode = "x" * min(step + 1, 9)
        if step and hasattr(model, "no_sync"):
            seen.append(bool(opaque_regions(model)))

    check_blocks(between, steps=18)
    assert seen[8]
    assert not seen[-1]


def test_a_module_whose_cache_grew_a_few_times_is_tried_again(monkeypatch):
    def grows(self, y, ids):
        if self.settings["count"] < 7:
            self.settings["count"] += 1
        return y

    monkeypatch.setattr(cache, "RETRACE_WINDOW", 8)
    model, seen = zfx.compile(Applies(grows)), []
    for _ in range(12):
        model(torch.ones(3, 4), None).backward()
        seen.append(bool(opaque_regions(model)))
    assert seen == [True] * 8 + [False] * 4


def test_all_lengths_of_a_packed_batch_become_symbols_at_once():
    model = zfx.compile(Applies(lambda self, y, ids, offsets, longest: y[:longest] * offsets[-1] * ids.sum()))
    for tokens, documents, longest in ((9, 3, 4), (9, 3, 5), (9, 4, 5), (8, 4, 5)):
        ids = torch.ones(1, tokens, dtype=torch.int64)
        model(torch.ones(7, 4), ids, offsets=torch.arange(documents), longest=longest).backward()
    assert traces_made(model) == 2


@pytest.mark.parametrize(("use", "traces"), [(lambda ids: ids.sum(), 1), (lambda ids: len(f"{ids.shape[1]}"), 3)])
def test_a_length_that_is_expected_to_vary_is_open_from_the_first_trace(use, traces):
    model = zfx.compile(Applies(lambda self, y, ids: y * use(ids)))
    Engine.of(model).interception.is_ragged = True
    for length in (5, 6, 7):
        model(torch.ones(2, length, 4), torch.ones(2, length, dtype=torch.int64)).backward()
    assert traces_made(model) == traces and not opaque_regions(model)


def test_explain_names_the_line_that_needs_an_exact_value():
    def function(self, y, ids, more):
        y = y * more["rate"]
        return nn.functional.dropout(y, more["rate"])

    model = zfx.compile(Applies(function))
    for rate in (0.1, 0.2, 0.3):
        model(torch.ones(3, 4), None, more={"rate": rate})
    line = function.__code__.co_firstlineno + 2
    assert f"1 for more['rate'] ({__file__}:{line})" in " ".join(str(zfx.explain(model)).split())


def test_explain_counts_traces_and_names_their_causes():
    model = zfx.compile(Applies(lambda self, y, ids, n: y * self.scale if ids.all() else y))
    for length, value, model.scale in ((3, 1, 1.0), (4, 1, 1.0), (5, 1, 2.0), (6, 0, 2.0)):
        model(torch.ones(length, 4), torch.full((2,), value), n=1)
    text = " ".join(str(zfx.explain(model)).split())
    assert "4 traces" in text
    for cause in ("the shape of argument 0", "scale", "a value read from a tensor"):
        assert f"1 for {cause} ({__file__}:" in text


def test_building_kernels_counts_as_compiling(monkeypatch):
    def build(segment, inputs):
        with progress.working("building"):
            time.sleep(0.05)

    monkeypatch.setattr(fusion, "_choose", build)
    model = zfx.compile(Applies(lambda self, y, ids: (y * 0.731).sin().cos().exp()), fuse=True)
    account = Engine.of(model).interception.ledger
    model(torch.ones(3, 4), None)
    before = account.seconds
    model(torch.ones(3, 4), None)
    assert account.seconds - before >= 0.05


def test_only_a_long_compile_is_announced(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_spell", progress._Spell())
    with caplog.at_level(logging.WARNING, "zfx"):
        with progress.working("resting"):
            pass
        assert not caplog.records
        monkeypatch.setattr(progress, "FIRST_NOTICE", 0.0)
        zfx.compile(nn.Linear(2, 2))(torch.ones(2))
        with progress.working("resting"):
            time.sleep(0.1)
    assert "is tracing the model for the first call" in caplog.text
