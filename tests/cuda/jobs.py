"""Jobs for the stub driver: rank 0 of any number, and a model that is small but takes a GPU's usual kernels."""

import contextlib
import gc
from unittest import mock

import torch
import torch.distributed as dist
import transformers

import zfx


class Mirror:
    """The group between hosts, if every other rank says just what this one says."""

    def __init__(self, size):
        self._size, self._posted = size, []

    def rank(self):
        return 0

    def size(self):
        return self._size

    def recv(self, tensors, peer, tag):
        self._posted += tensors
        return self

    def send(self, tensors, peer, tag):
        while self._posted:
            self._posted.pop().numpy()[:] = tensors[0].numpy()
        return self

    def wait(self, timeout):
        pass

    def set_timeout(self, timeout):
        pass


@contextlib.contextmanager
def rank_0_of(size):
    """ProcessGroupNCCL is real, and the stub's NCCL needs no peer."""
    new_group, all_reduce = dist.new_group, dist.all_reduce

    def without_gloo(ranks, *args, backend=None, **kwargs):
        if backend == "gloo":
            return Mirror(len(ranks))
        return new_group(ranks, *args, backend="nccl", **kwargs)

    def all_gather_object(values, value, group):
        values[:] = [value] * group.size()

    def cancelling(tensor, group=None, **options):
        return tensor.zero_() if isinstance(group, Mirror) else all_reduce(tensor, group=group, **options)

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=size)
    try:
        with mock.patch.multiple(
            dist, new_group=without_gloo, all_gather_object=all_gather_object, all_reduce=cancelling
        ):
            yield
    finally:
        dist.destroy_process_group()
        gc.collect()


def llama(layers=2, width=128, **config):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers, "vocab_size": 512}
    heads = {"num_attention_heads": width // 32, "num_key_value_heads": width // 64}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | heads | config)).train()


def text(length=32, padded=False):
    tokens = torch.ones(2, length, dtype=torch.int64, device="cuda")
    return {"input_ids": tokens, "labels": tokens, "use_cache": False} | ({"attention_mask": tokens} if padded else {})


class Training:
    """`model` through zfx with these options, or if there are none as it is, in bf16."""

    def __init__(self, model, loss=lambda model, batch: model(**batch).loss, optimizer=zfx.optim.AdamW, **options):
        self.loss = loss
        if options:
            self.model = zfx.compile(model, **{"precision": "bf16"} | options)
            self.optimizer = optimizer(self.model.parameters(), max_grad_norm=1.0)
        else:
            self.model = model.to("cuda", torch.bfloat16)
            self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)

    def step(self, batch, micro_batches=1):
        for remaining in reversed(range(micro_batches)):
            with self.model.no_sync() if remaining else contextlib.nullcontext():
                self.loss(self.model, batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def warm_up(self, *args, steps=3):
        for _ in range(steps):
            self.step(*args)
        return self
