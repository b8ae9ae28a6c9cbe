import argparse
import json

import pytest
import torch
import torch.distributed as dist

import zfx
from tests.zfx.cli.configs import LLAMA, rows
from zfx.cli.plan import configure
from zfx.cli.plan.job import Estimator

T5 = {"model_type": "t5", "num_layers": 1, "d_model": 32, "d_ff": 32, "vocab_size": 64, "decoder_start_token_id": 0}
BERT = {"model_type": "bert", "num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 32, "vocab_size": 64}


def test_stages_are_compared_against_the_devices_memory(plan, tmp_path):
    (tmp_path / "small.json").write_text('{"base": "h100", "memory_bytes": 30e6}')
    status, output, _ = plan(".", "--ranks=8", "--seq=16", "--device=small.json", "--grad-dtype=bf16", "--save=a.html")
    parameters = 9 * 512 * 512 + 3 * 512
    assert status == 0 and f"{parameters:,} parameters" in output
    expected = [16, 4 + 12 / 8, 2 + 14 / 8, 14 / 8]
    assert [float(row[1]) for row in rows(output).values()] == [round(n * parameters / 1e6, 1) for n in expected]
    assert [row[-1] for row in rows(output).values()] == ["no", "yes", "yes", "yes"]
    assert "LlamaForCausalLM" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(("setting", "bits"), [("load_in_8bit", 8.06), ("bnb_4bit_use_double_quant", 4.16)])
def test_a_quantized_config_is_planned_at_its_packed_size(plan, setting, bits):
    given = {"quant_method": "bitsandbytes", "load_in_4bit": bits < 8, setting: True}
    _, output, _ = plan(".", "--stages=2", "--seq=16", "--lora=1", config=LLAMA | {"quantization_config": given})
    adapters, plain = 7 * 2 * 512, 2 * 512 * 512 + 3 * 512
    assert f"{7 * 512 * 512 + plain + adapters:,} parameters" in output and "Opaque" not in output
    assert float(rows(output)["2"][1]) == pytest.approx((7 * 512 * 512 * bits / 8 + 2 * plain) / 1e6, abs=0.1)


def test_offload_leaves_out_the_stages_that_cannot_and_shows_its_tier(plan, tmp_path):
    (tmp_path / "tiny.json").write_text('{"base": "h100", "memory_bytes": 1e3}')
    _, output, _ = plan("config.json", "--seq=16", "--offload-params=nvme", "--checkpointing", "--device=tiny.json")
    assert list(rows(output)) == ["3"] and "nvme" in output and "Nothing fits" in output


@pytest.mark.parametrize(("config", "name"), [(T5, "T5ForConditionalGeneration"), (BERT, "BertForMaskedLM")])
def test_other_kinds_of_language_model(plan, config, name):
    status, output, _ = plan(".", "--stages=3", "--seq=16", config=config)
    assert status == 0 and output.startswith(name) and "Opaque" not in output


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        (["not a model!"], LLAMA, "Can't find the model not a model!"),
        (["absent/config.json"], LLAMA, "no file or folder"),
        (["/dev/null"], LLAMA, "a pipe or a device"),
        ([".."], LLAMA, "has no config.json"),
        ([".", "--device=h1000"], LLAMA, "Unknown device"),
        (["."], "{not json", "line 1 column 2"),
        (["."], "[]", "Can't read the config"),
        (["."], {"model_type": "unheard-of"}, "Can't read the config"),
        (["."], {"model_type": "vit"}, "not a language model"),
        (["."], LLAMA | {"hidden_act": "unheard-of"}, "Can't build the model"),
        ([".", "--stages=2", "--offload-params=cpu"], LLAMA, "use stage 3"),
        ([".", "--memory-budget=lots"], LLAMA, "amount of memory"),
        ([".", "--memory-budget=1kB", "--stages=3", "--seq=4"], LLAMA, "smallest"),
        (["."], LLAMA | {"hidden_size": 512.0}, "expected int"),
        (["."], LLAMA | {"num_hidden_layers": 10**9}, "limit of 1,000"),
        (["."], {"model_type": "gemma3", "text_config": {"num_hidden_layers": -1}}, "limit of 1,000"),
        (["."], LLAMA | {"num_labels": 10**9}, "limit of 100,000"),
        pytest.param(["."], " " * 10**7 + "{}", "over 10 MB", id="oversized"),
        ([".", "--seq=max", "--device=cpu"], LLAMA, "add --memory-budget"),
        ([".", "--lora-targets=q_proj"], LLAMA, "add --lora"),
        ([".", "--lora=4", "--lora-targets", "q_proj", "vproj"], LLAMA, "names vproj"),
        ([".", "--deepspeed=absent.json"], LLAMA, "can't read absent.json"),
        ([".", "--save=report.pdf"], LLAMA, ".html"),
    ],
)
def test_bad_input_gets_one_line_and_a_failure(plan, words, config, message):
    status, output, error = plan(*words, config=config)
    assert (status, output) == (1, "")
    assert error.count("\n") == 1 and message in error


def test_the_largest_tensors_are_named_with_their_modules(plan):
    _, output, _ = plan(".", "--stages=3", "--seq=256", config=LLAMA | {"vocab_size": 50_000, "hidden_size": 64})
    assert "lm_head 3 x float32[6250, 64] optimizer 4.8 MB" in " ".join(output.split())
    assert "model.layers.0.mlp 2 x bfloat16[1, 256, 512] 524.3 kB" in " ".join(output.split())


def test_a_deepspeed_config_is_planned_as_the_flags_that_it_amounts_to(plan, tmp_path):
    config = {
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        "optimizer": {"type": "SGD", "params": {"lr": "auto", "momentum": 0.9}},
        "train_batch_size": 48,
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": "auto",
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    flags = "--stages=2 --offload-optimizer=cpu --grad-dtype=bf16 --optimizer=sgd-momentum --batch=3 --accumulate"
    assert plan(".", "--seq=16", "--deepspeed=ds.json") == plan(".", "--seq=16", *flags.split())
    (tmp_path / "ds.json").write_text('{"fp16": {"enabled": true}}')
    assert "contradicts ds.json" in plan(".", "--deepspeed=ds.json", "--precision=bf16")[2]


def planned_and_held(folder, flags):
    """The second is the storage behind a real run's parameters, gradients and optimizer state."""
    import peft
    import transformers

    parser = argparse.ArgumentParser()
    configure(parser)
    arguments = parser.parse_args([folder, "--ranks=2", "--seq=8", "--device=cpu", *flags.split()])
    estimator = Estimator(arguments)
    planned = estimator.step(estimator.given).simulation.state_bytes

    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    if arguments.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=arguments.lora_targets or "all-linear"))
    if arguments.deepspeed:
        _, optimizer, _, _ = zfx.initialize(model=model, config=arguments.deepspeed)
    else:
        zfx.compile(model, stage=int(arguments.stages[0]), precision="fp32")
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = zfx.optim.SGD(trained) if arguments.optimizer == "sgd" else zfx.optim.AdamW(trained)
    tokens = torch.full((1, 8), dist.get_rank())
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    moments = [value for state in optimizer.state.values() for name, value in state.items() if name != "step"]
    tensors = [*model.parameters(), *(parameter.grad for parameter in model.parameters()), *moments]
    storages = [getattr(t, "to_local", t.detach)().untyped_storage() for t in tensors if t is not None]
    return planned, sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    "flags",
    [
        "--stages=3 --precision=fp32 --lora=4",
        "--stages=2 --precision=fp32 --optimizer=sgd --lora=4 --lora-targets q_proj v_proj",
        "--deepspeed={}/ds.json",
    ],
)
def test_planned_state_is_what_a_real_run_holds(ranks, tmp_path, flags):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"hidden_size": 64, "intermediate_size": 64}))
    optimizer = {"type": "Adam", "params": {"amsgrad": True}}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}, "optimizer": optimizer}))
    for planned, held in ranks(2).run(planned_and_held, str(tmp_path), flags.format(tmp_path), timeout=200):
        assert planned == held


def test_a_mesh_with_replicas_shards_among_fewer_ranks(plan):
    flags = ".", "--stages=3", "--seq=16", "--reduce-dtype=fp32"
    hybrid, fewer = (rows(plan(*flags, how)[1])["3"] for how in ("--mesh=replicate=4,shard=2", "--ranks=2"))
    assert hybrid[1] == fewer[1] and hybrid != fewer
    assert "takes 4 ranks, but --ranks is 8" in plan(*flags, "--mesh=shard=4")[2]
