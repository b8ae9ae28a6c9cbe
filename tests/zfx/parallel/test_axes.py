"""Unchanged transformers models on the expert, context and tensor axes, against one plain process."""

import itertools
import random

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn

import zfx
from tests import architectures
from tests.training import assert_same_weights, batch_for, check_parity, opaque_regions, seeded
from tests.zfx.parallel.models import collectives, decoder, fixed, mixture, packed, ragged, uneven
from zfx.errors import CollectiveError, OptionError
from zfx.testing import RandomModel

CONTEXT, TENSOR = {"context": 2}, {"tensor": 2}


def trains_alike(make_model, make_batch, **options):
    return check_parity(make_model, make_batch, architectures.loss, **({"clip": 0.5, "steps": 2} | options))


def counted(make_model, make_batch, **options):
    return collectives(trains_alike(make_model, make_batch, **options))


# Experts.


def test_tokens_travel_to_the_experts_and_back_once_in_each_phase(ranks):
    found = ranks(2).run(counted, mixture(), architectures.text, expert_parallel=2, stage=3)[0]
    assert found["forward", "all_to_all", "expert"] == found["backward", "all_to_all", "expert"] == 2 * 2
    assert found["forward", "all_gather", "block"] == found["backward", "reduce_scatter", "block"] == 1


def lopsided():
    """With equal scores all tokens go to the same two experts, so a rank gets none."""
    model = mixture(checkpointed=True, num_hidden_layers=1, output_router_logits=False)()
    model.model.layers[0].mlp.gate.weight.detach().zero_()
    model.model.layers[0].mlp.gate.requires_grad_(False)
    return model


def test_experts_within_a_larger_shard_axis_where_a_rank_gets_no_token(ranks):
    options = {"expert_parallel": 4, "offload_optimizer": "cpu", "steps": 1}
    assert ranks(4).run(counted, lopsided, fixed, **options)[0]["forward", "all_to_all", "expert"] == 2


def experts_without_grouped_matmuls():
    with pytest.warns(UserWarning, match="The expert axis saved no work"):
        trains_alike(mixture(experts_implementation="batched_mm", num_hidden_layers=1), fixed, expert_parallel=2)


def test_experts_that_are_not_grouped_train_right_and_say_so(ranks):
    ranks(2).run(experts_without_grouped_matmuls)


# Context.


@pytest.mark.parametrize(
    ("make_model", "make_batch", "options"),
    [
        (decoder("qwen2", checkpointed=True, vocab_size=4096, tie_word_embeddings=True), ragged, {"stage": 3}),
        (decoder("mistral", sliding_window=4), fixed, {"stage": 0}),
        (decoder(), packed, {"stage": 1}),
    ],
    ids=["causal with a tiled head", "sliding window", "packed"],
)
def test_context_gathers_only_keys_values_and_outputs(ranks, make_model, make_batch, options):
    found = ranks(2).run(counted, make_model, make_batch, mesh=CONTEXT, **options)[0]
    assert found["forward", "all_gather", "context"] == 2 * 2 + 1
    assert found["backward", "all_gather", "context"] == found["backward", "reduce_scatter", "context"] == 2 * 2


def test_context_draws_the_plain_models_dropout(ranks):
    found = ranks(2).run(counted, decoder("gpt2", num_hidden_layers=1), architectures.text, mesh=CONTEXT)[0]
    assert found["forward", "all_gather", "context"]


# Tensors.


def test_a_block_takes_two_all_reduces_in_each_phase(ranks):
    found = ranks(2).run(counted, decoder("qwen3", head_dim=8, tie_word_embeddings=True), fixed, mesh=TENSOR)[0]
    assert {key: count for key, count in found.items() if key[0] != "update"} == {
        ("forward", "all_gather", "block"): 1,
        ("forward", "all_reduce", "tensor"): 4,
        ("backward", "all_gather", "block"): 1,
        ("backward", "all_reduce", "tensor"): 4,
        ("backward", "reduce_scatter", "block"): 1,
        ("backward", "reduce_scatter", "whole"): 1,
    }


def with_lora():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(decoder(num_hidden_layers=1)(), config)


def test_the_plan_reaches_through_lora(ranks):
    found = ranks(2).run(counted, with_lora, fixed, mesh=TENSOR, stage=3)[0]
    assert found["forward", "all_gather", "block"] and found["forward", "all_reduce", "tensor"]


@pytest.mark.parametrize(
    ("make_model", "options"),
    [
        (mixture(num_hidden_layers=1), {"mesh": {"shard": 2} | TENSOR, "expert_parallel": 2, "bucket_size": 999}),
        (mixture(num_hidden_layers=1), {"mesh": {"shard": 2} | CONTEXT, "expert_parallel": 2}),
        (decoder(num_hidden_layers=1), {"mesh": CONTEXT | TENSOR, "stage": 3}),
    ],
)
def test_axes_compose(ranks, make_model, options):
    found = ranks(4).run(counted, make_model, uneven, **options)[0]
    assert len({cargo for _, _, cargo in found} - {"block", "whole"}) == 2


# Ranks that do different things.


def small():
    return RandomModel(["attention", "experts"], width=4)


def rows(generator, step=0, rank=0):
    return small().inputs(generator, 3 + rank)


def first_output(model, batch):
    return model(*batch)[0]


class Detour(nn.Module):
    """Odd batches use one more layer, whose blocks the other ranks have to help gather and reduce."""

    def __init__(self):
        super().__init__()
        self.inner, self.detour = small(), small().layers[0]

    def forward(self, x, tokens):
        return self.inner(self.detour(x) if len(x) % 2 else x, tokens)


def with_a_detour(**options):
    return collectives(check_parity(Detour, rows, first_output, clip=0.5, bucket_size=50, **options))


def test_groups_may_take_different_paths(ranks):
    options = {"mesh": {"shard": 2} | TENSOR, "expert_parallel": 2}
    first, _, other, _ = ranks(4).run(with_a_detour, **options)
    assert first["forward", "all_reduce", "tensor"] == 2 and other["forward", "all_reduce", "tensor"] == 1


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = small()

    def forward(self, x, tokens):
        x = torch.from_numpy(x.numpy().copy()) if len(x) % 2 else x
        return self.inner(x, tokens)


def partly_eager(warns, **options):
    with pytest.warns(UserWarning, match="differ in their code") if warns else torch.enable_grad():
        model = check_parity(Untraceable, rows, first_output, clip=0.5, **options)
    return list(opaque_regions(model)), collectives(model)


def test_regions_inside_eager_code_are_split(ranks):
    opaque, found = ranks(2).run(partly_eager, False, mesh=TENSOR)[0]
    assert opaque == [""] and found["forward", "all_reduce", "tensor"] == 1 and found["forward", "all_gather", "block"]


def test_ranks_that_trace_different_regions_each_compute_for_themselves(ranks):
    assert [opaque for opaque, _ in ranks(2).run(partly_eager, True, expert_parallel=2)] == [[""], []]


def seeded_apart():
    model = zfx.compile(RandomModel(["dropout", "attention"], width=4), mesh=CONTEXT)
    torch.manual_seed(dist.get_rank())
    return first_output(model, rows(torch.Generator().manual_seed(0))).item()


def test_ranks_with_one_batch_draw_one_dropout(ranks):
    first, second = ranks(2).run(seeded_apart)
    assert first == second


class Noisy(Untraceable):
    def forward(self, x, tokens):
        return self.inner(x + random.Random(dist.get_rank()).random() * x.numpy().any(), tokens)


def with_noise_of_their_own():
    plain, model = seeded(Noisy), zfx.compile(seeded(Noisy), mesh=TENSOR)
    batch = rows(torch.Generator().manual_seed(0))
    with pytest.warns(UserWarning, match="differ in their code, hooks or values"):
        torch.testing.assert_close(first_output(model, batch), first_output(plain, batch))


def test_ranks_whose_eager_code_gives_different_values_do_not_mix_them(ranks):
    ranks(2).run(with_noise_of_their_own)


def generates_and_differentiates_inputs():
    plain, model = seeded(decoder(num_hidden_layers=1)), zfx.compile(seeded(decoder(num_hidden_layers=1)), mesh=TENSOR)
    generator = torch.Generator().manual_seed(0)
    prompt, embedded = fixed(generator)["input_ids"], torch.randn(2, 5, 32, generator=generator, requires_grad=True)
    assert torch.equal(*(each.generate(prompt, max_new_tokens=3, use_cache=True) for each in (model, plain)))
    seen = []
    for each in (model, plain):
        each.model.layers[0].mlp.down_proj.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        each(inputs_embeds=embedded).logits.square().sum().backward()
        seen.append(embedded.grad)
        embedded.grad = None
    assert len(seen) == 4
    torch.testing.assert_close(seen[:2], seen[2:])


def test_generation_and_gradients_that_python_sees_are_whole(ranks):
    ranks(2).run(generates_and_differentiates_inputs)


# Checkpoints.


def resumes_across(folder, meshes):
    reference = seeded(small)
    plain = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
    for step, options in enumerate(meshes):
        model = zfx.compile(small() if step else seeded(small), **options)
        optimizer = zfx.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        if step:
            zfx.load(folder / str(step - 1), model, optimizer)
        for subject, stepper in ((reference, plain), (model, optimizer)):
            first_output(subject, batch_for(rows, step, 0)).backward()
            stepper.step()
            stepper.zero_grad()
        zfx.save(folder / str(step), model, optimizer)
        assert_same_weights(model, reference)


def test_a_checkpoint_resumes_on_any_other_mesh(ranks, tmp_path):
    meshes = [{"mesh": TENSOR}, {"expert_parallel": 2, "stage": 3}, {"mesh": CONTEXT, "stage": 1}, {"stage": 0}]
    ranks(2).run(resumes_across, tmp_path, meshes)


# Errors.


def refusals():
    plan = {"mesh": TENSOR}
    odd = nn.Sequential(nn.Linear(4, 3))
    for model, options, words in [
        (small(), {"mesh": {"context": 4}}, "takes 4 ranks, but there are 2"),
        (small(), {"mesh": CONTEXT, "expert_parallel": 2}, "the shard axis has 1"),
        (small(), {"expert_parallel": 0}, "whole number"),
        (odd, {"expert_parallel": 2}, "stacked in parameters of three dimensions"),
        (mixture(num_experts=3)(), {"expert_parallel": 2}, "doesn't divide the 3 experts"),
        (odd, plan, "no tp_plan says how"),
        (odd, plan | {"tp_plan": {"0": "colwise"}}, "don't divide the 3 rows of 0.weight"),
        (odd, plan | {"tp_plan": {"0": "diagonal"}}, "unknown style 'diagonal'"),
        (odd, plan | {"tp_plan": {"1": "rowwise"}}, "no linear layer of that name"),
        (odd, {"tp_plan": {"0": "rowwise"}}, "needs a tensor axis"),
    ]:
        with pytest.raises(OptionError, match=words):
            zfx.compile(model, **options)


def test_a_mesh_that_does_not_fit_is_refused(ranks):
    ranks(2).run(refusals)


def different_batches():
    model, rank = zfx.compile(small(), mesh={"shard": 2} | CONTEXT), dist.get_rank()
    for seed, length in itertools.permutations((rank == 3, 0)):
        with pytest.raises(OptionError, match=r"Ranks 2 and 3 were given different batches.*rank // 2"):
            model(*rows(torch.Generator().manual_seed(int(seed)), rank=length))
    first_output(model, rows(torch.Generator().manual_seed(rank // 2))).backward()


def test_different_batches_in_a_group_are_an_error_on_every_rank(ranks):
    ranks(4).run(different_batches)


def different_floats():
    model, rank = zfx.compile(small(), mesh=TENSOR), dist.get_rank()
    x, tokens = rows(torch.Generator().manual_seed(0))
    for given in (torch.eye(4)[rank : rank + 3], (x + rank).requires_grad_()):
        with pytest.raises(OptionError, match="different batches"):
            model(given, tokens)
    model((x * (1 + 1e-6 * rank)).requires_grad_(), tokens)


def test_floats_may_differ_only_by_the_rounding_of_what_computed_them(ranks):
    ranks(2).run(different_floats)


def different_backwards():
    rank, batch = dist.get_rank(), rows(torch.Generator().manual_seed(0))
    model = zfx.compile(small(), mesh=CONTEXT)
    with pytest.raises(CollectiveError, match="Compute the same loss on both"):
        (first_output(model, batch) * (1 + rank)).backward()
    model = zfx.compile(small(), expert_parallel=2)
    with pytest.raises(CollectiveError, match=r"rank 0 is in .* split call 1; rank 1 is in .* split call 2"):
        [first_output(model, batch) for _ in range(2)][rank].backward()
    loss = first_output(model, batch)
    with pytest.raises(CollectiveError, match="rank 0 is in the backward"):
        first_output(model, batch) if rank else loss.backward()
    with torch.inference_mode():
        torch.testing.assert_close(first_output(model, batch), first_output(small(), batch))


def test_different_backwards_are_an_error_on_every_rank(ranks):
    ranks(2).run(different_backwards)


class Transposed(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(inputs, outputs)), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


def with_transposed_layers():
    def make():
        return nn.Sequential(Transposed(4, 8), nn.Tanh(), Transposed(8, 4))

    options = {"mesh": TENSOR, "tp_plan": {"0": "colwise", "2": "rowwise"}}
    return collectives(check_parity(make, rows, lambda model, batch: model(batch[0]).square().mean(), **options))


def test_a_plan_fits_layers_that_keep_their_matrix_transposed(ranks):
    found = ranks(2).run(with_transposed_layers)[0]
    assert [key for key in found if key[2] == "tensor"] == [("forward", "all_reduce", "tensor")]


# Other options.


def with_other_options(folder):
    on_disk = {"offload_optimizer": "nvme", "offload_params": "nvme", "offload_dir": folder}
    for axis in ({"mesh": TENSOR}, {"mesh": CONTEXT}, {"expert_parallel": 2}):
        for options in (on_disk, {"memory_budget": "1GiB"}):
            found = collectives(check_parity(small, rows, first_output, clip=0.5, steps=2, stage=3, **axis, **options))
            assert {cargo for _, _, cargo in found} - {"block", "whole"}


def test_each_axis_works_with_offload_to_disk_and_with_a_budget(ranks, tmp_path):
    ranks(2).run(with_other_options, tmp_path)
