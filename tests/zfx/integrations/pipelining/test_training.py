"""torch's schedules on compiled stages give the weights of one plain process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import zfx
from tests.training import seeded
from tests.zfx.integrations.pipelining.runs import (
    ADAMW,
    CPU,
    SGD,
    Run,
    batch,
    chain,
    loss_of,
    mesh_of,
    optimizer_for,
    plain_step,
)
from zfx.engine.compiled_model import Engine
from zfx.options import LossScale

CLIP = 0.2
FOUR = (1, 2, 3)


def parity(optimizer=SGD, family="zfx", order=2, lengths=(5, 5), reductions=None, tolerance=2e-5, frozen=(), **setup):
    reference, model = seeded(chain), seeded(chain)
    for layer in (each[index] for each in (reference, model) for index in frozen):
        layer.requires_grad_(False)
    run, plain = Run(model=model, **setup), optimizer_for([reference], optimizer, torch.optim)
    clipping = {"max_grad_norm": CLIP} if family == "zfx" else {"family": torch.optim}
    sharded = optimizer_for(run.parts, optimizer, **clipping)
    for step, length in enumerate(lengths):
        run.step(batch(step, length))
        if reductions is not None:
            assert {g.reductions for part in run.parts for g in Engine.of(part).store.gradients()} == {reductions}
        norm = None if family == "zfx" else nn.utils.clip_grad_norm_(run.parameters(), CLIP, order).full_tensor()
        sharded.step()
        sharded.zero_grad()
        expected = plain_step(reference, plain, batch(step, length), CLIP, order)
        assert expected > CLIP or order != 2
        torch.testing.assert_close(norm or sharded.grad_norm, expected, atol=tolerance, rtol=tolerance)
    run.assert_equals(reference, tolerance)
    if setup.get("schedule") == "ZBVZeroBubble" and (loss := run.step(data := batch(9), "eval")) is not None:
        torch.testing.assert_close(loss, loss_of(reference(data[0]), data[1]).detach())


FP16 = {"precision": "fp16", "loss_scale": LossScale(initial=1024.0, hysteresis=1)}
CASES = {
    "1F1B": (4, {"stage": 1, "reductions": 1}),
    "GPipe": (4, {"schedule": "GPipe", "stage": 3, "persistence_threshold": 0, "reductions": 1, "family": "torch"}),
    "zero bubble": (2, {"schedule": "InterleavedZeroBubble", "cuts": FOUR, "family": "torch", "order": float("inf")}),
    "V": (2, {"schedule": "ZBVZeroBubble", "cuts": FOUR, "optimizer": ADAMW}),
    "changing lengths": (2, {"lengths": (5, 3)}),
    "frozen in fp16": (2, {"schedule": "Interleaved1F1B", "cuts": FOUR, "frozen": [1], "tolerance": 2e-3} | FP16),
}


@pytest.mark.parametrize("case", CASES)
def test_the_weights_equal_one_plain_process(ranks, case):
    if case == "V" and torch.__version__ < "2.13":
        pytest.skip("torch has a rank send to itself, which gloo can't")
    size, setup = CASES[case]
    ranks(size).run(parity, **setup, timeout=60)


def overflows():
    """Only the first stage overflows."""
    reference, factor, run = seeded(chain), torch.ones(()), Run(**FP16)
    (part,) = run.parts
    if run.stages[0].is_first:
        part[0].weight.register_hook(lambda gradient: gradient * factor)
    for family in (zfx.optim, torch.optim):
        optimizer = optimizer_for(run.parts, family=family)
        for step, value in enumerate((float("inf"), 1)):
            factor.fill_(value)
            run.train(optimizer, [step])
        plain_step(reference, optimizer_for([reference], family=torch.optim), batch(1))
    assert Engine.of(part).store.scaler.scale == 256
    run.assert_equals(reference, 2e-3)
    if (loss := run.step(batch(0), "eval")) is not None:
        tokens, target = map(run.own, batch(0))
        torch.testing.assert_close(loss, loss_of(reference(tokens), target).detach(), atol=1e-2, rtol=0)


def test_an_overflow_in_one_stage_skips_the_step_in_all(ranks):
    ranks(2).run(overflows, timeout=60)


def accumulate_and_evaluate():
    reference, run = seeded(chain), Run(stage=0)
    plain, optimizer = optimizer_for([reference], family=torch.optim), optimizer_for(run.parts)
    run.step(batch(0))
    run.step(batch(1), "eval")
    optimizer.step()
    optimizer.zero_grad()
    plain_step(reference, plain, batch(0))
    run.schedule = pipelining.ScheduleGPipe(run.stages[0], 2, lambda *pair: loss_of(*pair) / 4, scale_grads=False)
    with run.parts[0].no_sync():
        run.step(batch(1))
    run.step(batch(2))
    assert {gradient.reductions for gradient in Engine.of(run.parts[0]).store.gradients()} == {1}
    optimizer.step()
    plain_step(reference, plain, torch.cat([batch(1), batch(2)], 1))
    run.assert_equals(reference)


def test_accumulation_and_evaluation_between_backward_and_step(ranks):
    ranks(4).run(accumulate_and_evaluate, timeout=60)


def infer_shapes():
    model = seeded(lambda: nn.Sequential(nn.Embedding(11, 7), nn.Dropout(), nn.BatchNorm1d(5), nn.Linear(7, 11)))
    reference, run = copy.deepcopy(model), Run(model=model, stage=1)
    torch.manual_seed(1)
    run.step(batch(0))
    torch.manual_seed(1)
    for tokens in batch(0)[0].chunk(2):
        reference(tokens)
    run.assert_equals(reference)


def test_inferring_shapes_leaves_buffers_and_random_numbers_alone(ranks):
    ranks(2).run(infer_shapes, timeout=60)


class Skip(nn.Module):
    def forward(self, hidden, *args, **kwargs):
        return hidden


def causal_lm(tied=False):
    import transformers

    shape = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(vocab_size=11, num_hidden_layers=2, tie_word_embeddings=tied, **shape)
    config.use_cache, config.initializer_range = False, 0.2
    return seeded(lambda: transformers.Qwen2ForCausalLM(config))


def stage_of(model, **options):
    mesh = mesh_of(2)
    index = mesh.get_local_rank("pipeline")
    model.model.layers[1 - index] = Skip()
    if index:
        model.model.embed_tokens = Skip()
    else:
        model.model.norm = model.lm_head = Skip()
    zfx.compile(model, mesh=mesh["shard"], **options)
    return zfx.PipelineStage(model, index, 2, CPU, group=mesh.get_group("pipeline"))


def train_causal_lm(folder):
    """It is loaded from files in which the head is tied, and computes its own loss."""
    reference, tied = causal_lm(), causal_lm(tied=True)
    tied.save_pretrained(folder / "start", is_main_process=dist.get_rank() == 0)
    reference.load_state_dict(tied.state_dict())
    with torch.device("meta"):
        model = causal_lm(tied=True)
    model.config.tie_word_embeddings = False
    model.activation_checkpointing_enable()
    stage = stage_of(model, stage=3)
    zfx.load(folder / "start", model)
    schedule = pipelining.Schedule1F1B(stage, 2, lambda output, _: output[0])
    optimizer, plain = optimizer_for([model], max_grad_norm=CLIP), optimizer_for([reference], family=torch.optim)
    for step in range(2):
        tokens, mask = batch(step)[0], torch.ones(8, 5, dtype=torch.long)
        mask[:, 0] = 0
        if stage.is_first:
            schedule.step(tokens, attention_mask=mask)
        else:
            schedule.step(attention_mask=mask, labels=tokens, target=tokens, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        reference(tokens, attention_mask=mask, labels=tokens).loss.backward()
        nn.utils.clip_grad_norm_(reference.parameters(), CLIP)
        plain.step()
        plain.zero_grad()
    assert Engine.of(model).last_call.whole is not None
    zfx.save(folder / "end", model, optimizer)
    with pytest.raises(zfx.errors.ZfxError, match="zfx export"):
        model.save_pretrained(folder / "part")
    with pytest.raises(zfx.errors.OptionError, match=r"lm_head\.weight is tied to model\.embed_tokens\.weight"):
        stage_of(causal_lm(tied=True))
    return reference.state_dict()


def test_a_causal_lm_trains_and_exports_whole(ranks, tmp_path):
    import transformers

    from zfx import cli

    expected = ranks(2).run(train_causal_lm, tmp_path, timeout=90)[0]
    assert cli.main(["export", str(tmp_path / "end"), str(tmp_path / "out")]) == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(dict(exported), dict(expected), atol=2e-5, rtol=2e-5)
