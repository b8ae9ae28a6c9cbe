"""QLoRA as its users write it, against the same trainer on DDP."""

import pytest
import safetensors.torch
import torch
import transformers

import zfx
from tests.ranks import fresh_ranks
from tests.zfx.integrations.hf import jobs

SAVED = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}


@pytest.fixture(scope="module")
def pair():
    with fresh_ranks(2) as group:
        yield group


def run(folder, zero_config, resume=None, **changes):
    trainer = jobs.make_qlora_trainer(folder, zero_config, **SAVED, **changes)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    adapter = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    return trainer, (jobs.logs(trainer, ("loss", "grad_norm")), adapter)


def trains_saves_and_resumes(folder, quantization):
    _, expected = run(folder / "ddp", None, quantization=quantization)
    trainer, found = run(folder, jobs.zero(3), quantization=quantization)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert not (opaque := zfx.explain(trainer.model).opaque), opaque
    assert trainer.evaluate()["eval_loss"] < expected[0]["loss"][0] + 1
    assert trainer.model.generate(input_ids=torch.tensor([[4, 5]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 4)
    offloaded = jobs.zero(2, offload_optimizer={"device": "cpu"})
    _, resumed = run(folder / "resumed", offloaded, folder / "checkpoint-2", quantization=quantization)
    torch.testing.assert_close(resumed, found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("quantization", [jobs.NF4, {"load_in_8bit": True}], ids=["nf4", "int8"])
def test_sft_gives_ddps_losses_and_adapter(pair, tmp_path, quantization):
    pair.run(trains_saves_and_resumes, tmp_path, quantization)


def saves_a_quantized_model(folder):
    config, tokens = transformers.BitsAndBytesConfig(**jobs.NF4), torch.arange(8)[None]
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(jobs.pretrained(folder, hidden_size=32, intermediate_size=64), quantization_config=config).train()
    expected = model(tokens).logits
    zfx.compile(model, stage=3)
    for name, given in {"own": {}, "given": {"state_dict": model.state_dict()}}.items():
        model.save_pretrained(folder / name, **given)
        torch.testing.assert_close(load(folder / name).train()(tokens).logits, expected)


def test_save_pretrained_writes_what_from_pretrained_reads(pair, tmp_path):
    pair.run(saves_a_quantized_model, tmp_path)
