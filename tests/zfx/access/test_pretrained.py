import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import zfx
from tests.training import assert_same_weights, rank_and_size, seeded
from tests.zfx.access.common import run
from zfx.errors import ZfxError

TOKENS = torch.arange(6).view(1, 6)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=13, pad_token_id=11, tie_word_embeddings=True, **sizes))


def lora(base):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(base, LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False))


def save(folder):
    rank = rank_and_size()[0]
    for make, file in ((llama, "model"), (lambda: lora(llama()), "adapter_model")):
        model, reference = zfx.compile(seeded(make), stage=3), seeded(make)
        model.save_pretrained(f"{folder}/{file}-all-{rank}")
        model.save_pretrained(f"{folder}/{file}-shards-{rank}", state_dict=model.state_dict())
        whole = zfx.full_state_dict(model, rank0_only=True)
        model.save_pretrained(f"{folder}/{file}-given-{rank}", state_dict=whole)
        with zfx.gathered(model, source=None):
            if rank == 0:
                model.save_pretrained(f"{folder}/{file}-inside-0")
        with pytest.raises(OSError if rank == 0 else ZfxError, match="Not a directory"):
            model.save_pretrained(f"{folder}/{file}-all-0/{file}.safetensors/below")
        if rank == 0:
            reference.save_pretrained(f"{folder}/{file}-plain-0")
            expected = load_file(f"{folder}/{file}-plain-0/{file}.safetensors")
            for way in ("all", "shards", "given", "inside"):
                written = load_file(f"{folder}/{file}-{way}-0/{file}.safetensors")
                torch.testing.assert_close(written, expected, atol=0, rtol=0)


@pytest.mark.parametrize("size", [0, 2])
def test_save_pretrained_writes_whole_weights_once(ranks, size, tmp_path):
    run(ranks, size, save, str(tmp_path))
    assert all(name.endswith("-0") for name in os.listdir(tmp_path))


def save_with_whoever_comes(folder):
    rank, expected = dist.get_rank(), seeded(llama).state_dict()

    def assert_written(name, tolerance):
        written = load_file(f"{folder}/{name}/model.safetensors")
        torch.testing.assert_close(written, {key: expected[key] for key in written}, atol=0, rtol=tolerance)

    for precision, tolerance in (("fp32", 0), ("bf16", 1e-2)):
        model = zfx.compile(seeded(llama), stage=2, precision=precision)
        with mock.patch("zfx.access.pretrained.SECONDS_FOR_PRECISION", 0.1):
            if rank == 0:
                model.save_pretrained(f"{folder}/{precision}")
            dist.barrier()
            assert_written(precision, tolerance)
            dist.barrier()
            time.sleep(0.7 * rank)
            model.save_pretrained(f"{folder}/too late {precision}")
            assert_written(f"too late {precision}", tolerance)
        dist.barrier()
        time.sleep(0.3 * rank)
        model.save_pretrained(f"{folder}/{precision}")
        assert_written(precision, 0)
        assert_same_weights(model, seeded(llama), tolerance=0)


def test_save_pretrained_on_rank_0_alone_or_with_late_ranks(ranks, tmp_path):
    ranks(2).run(save_with_whoever_comes, str(tmp_path))


def initialise():
    with torch.device("meta"):
        model, reference, adapted = llama(), llama(), lora(llama())
    zfx.compile(model, stage=3)
    reference.to_empty(device="cpu").tie_weights()
    for subject in (model, reference):
        torch.manual_seed(3)
        subject.init_weights()
    assert_same_weights(model, reference, tolerance=0)

    with torch.device("meta"):
        model = llama()
    weights = zfx.full_state_dict(zfx.compile(model, stage=3))
    embedding = weights["model.embed_tokens.weight"]
    assert 0.01 < embedding.std() < 0.03 and len(embedding.unique(dim=0)) == 13
    reference = llama()
    reference.load_state_dict(weights)
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, reference(TOKENS).logits)
    with zfx.gathered(model.model.norm):
        for subject in (model, reference):
            subject.model.norm.weight.data.neg_()
        assert torch.equal(*(subject.generate(TOKENS, max_new_tokens=3) for subject in (model, reference)))

    with pytest.raises(ZfxError, match="lora_B"):
        zfx.compile(adapted, stage=3)(TOKENS)


def test_hugging_face_initialisers(ranks):
    ranks(2).run(initialise)
