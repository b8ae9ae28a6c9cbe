"""Models as their libraries define them."""

import functools

import peft
import pytest
import torch
import transformers
from torch import nn

import zfx
from tests import architectures
from tests.training import (
    at_alternating_stages,
    batch_for,
    check_parity,
    opaque_regions,
    rank_and_size,
    seeded,
    traces_made,
)

STAGES = [2, 3]
EXPERTS = {f"model.layers.{layer}.mlp.experts" for layer in range(2)}

LOOPS = {"experts_implementation": "eager", "num_local_experts": 8}  # over the experts that were chosen, in Python


def train_architecture(name, stage, **settings):
    make_batch = architectures.batches_for(name)
    make_model = functools.partial(architectures.build, name, **settings)
    model = check_parity(
        make_model, make_batch, architectures.loss, stage=stage, steps=2, buffers=False, tolerance=1e-4
    )
    return opaque_regions(model)


@pytest.mark.parametrize(
    ("name", "stage"), [("llama", 3), *at_alternating_stages(["llama", "qwen2", "gpt2", "t5", "bert", "resnet", "vit"])]
)
def test_architecture_is_one_graph(ranks, name, stage):
    assert ranks(2).run(train_architecture, name, stage) == [{}, {}]


@pytest.mark.parametrize("stage", [1, 3])
def test_mixtral_is_compiled_outside_a_loop_over_experts(ranks, stage):
    for opaque in ranks(2).run(train_architecture, "mixtral", stage, **LOOPS):
        assert opaque.keys() == EXPERTS  # and not attention, though it is passed a KV cache


def batch_norm_statistics(stage, precision):
    reference = seeded(lambda: architectures.build("resnet"))
    model = zfx.compile(seeded(lambda: architectures.build("resnet")), stage=stage, precision=precision)
    for step in range(2):
        batch = batch_for(architectures.images, step, rank_and_size()[0])
        reference(**batch)
        model(**batch).loss.backward()
    tolerance = 1e-5 if precision == "fp32" else 0.05
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("stage", "precision"), [(2, "fp32"), (3, "bf16")])
def test_batch_norm_keeps_each_ranks_statistics_in_fp32(ranks, stage, precision):
    ranks(2).run(batch_norm_statistics, stage, precision)


def checkpointed(name, reentrant):
    model = architectures.build(name, **(LOOPS if name == "mixtral" else {}))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def train_checkpointed(name, reentrant, stage):
    make_model = functools.partial(checkpointed, name, reentrant)
    return opaque_regions(check_parity(make_model, architectures.text, architectures.loss, stage=stage, steps=2))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("name", "reentrant", "stage"), at_alternating_stages(["gpt2", "mixtral"], [False, True]))
def test_checkpointing_replays_dropout_and_opaque_blocks(ranks, name, reentrant, stage):
    for opaque in ranks(2).run(train_checkpointed, name, reentrant, stage):
        assert opaque.keys() == (EXPERTS if name == "mixtral" else set())


def router_losses(name, dtype):
    experts = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    settings = architectures.DECODER | (experts if name == "qwen3_moe" else {}) | {"output_router_logits": True}
    reference, model = (seeded(lambda: architectures.build(name, "CausalLM", **settings).to(dtype)) for _ in range(2))
    zfx.compile(model)
    for step in range(2):
        expected, output = (m(**batch_for(architectures.text, step, 0)) for m in (reference, model))
        yield (
            (output.loss, output.aux_loss, *output.router_logits),
            (expected.loss, expected.aux_loss, *expected.router_logits),
        )


@pytest.mark.parametrize(("name", "dtype"), [("mixtral", torch.bfloat16), ("qwen3_moe", torch.float32)])
def test_router_logits_that_hooks_collect_are_real(name, dtype):
    for found, expected in router_losses(name, dtype):
        torch.testing.assert_close(found, expected, **({"atol": 0.02, "rtol": 0.02} if dtype is torch.bfloat16 else {}))


def lora(dtype):
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(architectures.build("qwen2").to(dtype), config)


def train_lora(dtype, stage):
    tolerance = 2e-5 if dtype is torch.float32 else 0.02
    make_model = functools.partial(lora, dtype)
    model = check_parity(make_model, architectures.text, architectures.loss, stage=stage, steps=2, tolerance=tolerance)
    assert not opaque_regions(model)
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, dtype)}
    frozen = sum(p.numel() * p.itemsize for p in model.parameters() if not p.requires_grad)
    trained = sum(p.numel() * 4 for p in model.parameters() if p.requires_grad)
    weights = (frozen + trained) / (2 if stage == 3 else 1)
    assert zfx.explain(model).state_bytes == pytest.approx(
        weights + 2 * trained / 2, rel=0.02
    )  # SGD: gradient, momentum


@pytest.mark.parametrize(("dtype", "stage"), at_alternating_stages([torch.float32, torch.bfloat16]))
def test_lora_holds_nothing_but_the_weights_of_its_base(ranks, dtype, stage):
    ranks(2).run(train_lora, dtype, stage)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = nn.GRUCell(6, 6) if kind == "GRUCell" else None
        self.layers = getattr(nn, kind)(6, 6, 2, batch_first=True) if self.cell is None else None
        self.attention = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        if self.cell is None:
            return self.head(self.attention(self.layers(x)[0]))
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return self.head(state)


def sequences(generator, step, rank):
    return torch.randn(3, 4 + (step + rank) % 3, 6, generator=generator)


def train_recurrent(kind, stage):
    make_model = functools.partial(Recurrent, kind)
    check_parity(make_model, sequences, lambda model, x: model(x).square().mean(), stage=stage, bucket_size=100)


@pytest.mark.parametrize(("kind", "stage"), at_alternating_stages(["GRU", "LSTM", "RNN", "GRUCell"]))
def test_recurrent_models(ranks, kind, stage):
    ranks(2).run(train_recurrent, kind, stage)


def fifty_lengths(stage):
    def make_batch(generator, step, rank):
        # Rank 0 keeps one shape for a while, so rank 1 traces again alone.
        return architectures.text(generator, length=9 if rank == 0 and step < 5 else 4 + (step * 7 + rank * 3) % 50)

    make_model = functools.partial(architectures.build, "llama", num_hidden_layers=1)
    model = check_parity(
        make_model, make_batch, architectures.loss, stage=stage, steps=50, optimizer=("SGD", {"lr": 0.01})
    )
    return traces_made(model), opaque_regions(model)


def test_fifty_lengths_cause_at_most_three_traces(ranks):
    for traces, opaque in ranks(2).run(fifty_lengths, 3):
        assert traces <= 3
        assert not opaque


def generate(name, stage):
    reference, model = (seeded(lambda: architectures.build(name)).eval() for _ in range(2))
    zfx.compile(model, stage=stage, bucket_size=2000)
    rank = rank_and_size()[0]
    prompt = batch_for(architectures.text, 0, rank)["input_ids"]
    settings = {"max_new_tokens": 3 + 6 * rank, "min_new_tokens": 3 + 6 * rank, "do_sample": False}
    assert torch.equal(model.generate(prompt, **settings), reference.generate(prompt, **settings))
    torch.distributed.barrier()
    assert traces_made(model) == 0


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_generation_with_ranks_that_stop_at_different_lengths(ranks, name, stage):
    ranks(2).run(generate, name, stage)


def test_outputs_keep_their_type_and_a_cache_can_be_continued():
    reference, model = (seeded(lambda: architectures.build("llama")).eval() for _ in range(2))
    zfx.compile(model, stage=3)
    tokens = batch_for(architectures.text, 0, 0)["input_ids"]
    with torch.inference_mode():
        output = model(tokens[:, :-1], output_hidden_states=True)
        assert type(output) is transformers.modeling_outputs.CausalLMOutputWithPast
        assert len(output.hidden_states) == 3
        cache_name = next(name for name, value in output.items() if isinstance(value, transformers.Cache))
        last = model(tokens[:, -1:], **{cache_name: output[cache_name]}).logits
        torch.testing.assert_close(last, reference(tokens).logits[:, -1:])
