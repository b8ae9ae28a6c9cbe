"""Measures a real step's peak tensor memory, with no help from zfx's own accounts."""

import gc
import itertools
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import zfx
from tests.zfx.report.models import llama
from zfx.engine.compiled_model import Engine
from zfx.runtime.device import huge_pages


def live_bytes():
    gc.collect()
    tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor and not item.is_meta)
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def growth_during(function):
    """How far the allocator's total rises. This includes what kernels allocate for themselves."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    changes = sorted((event["ts"], event["args"]["Bytes"]) for event in events if event["name"] == "[memory]")
    return max(itertools.accumulate(change for _, change in changes))


def compare(shape, tokens, micro_batches=1, checkpointing=False, **options):
    """Gives the measured peak of a Llama's second step, then `zfx.plan`'s and `zfx.explain`'s."""
    before = live_bytes()
    # Mappings of their own would hide large buffers from the profiler.
    with mock.patch.object(huge_pages, "HUGE_PAGE", 1 << 62):
        model = llama(**shape)
        if checkpointing:
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        batch = dict.fromkeys(("input_ids", "labels"), torch.randint(0, 100, tokens))
        planned = zfx.plan(model, batch, world_size=dist.get_world_size(), accumulating=micro_batches > 1, **options)
        optimizer = zfx.optim.AdamW(zfx.compile(model, **options).parameters())

        def step():
            for _ in range(micro_batches):
                output = model(**batch)
                output.loss.backward()
                del output
            optimizer.step()
            optimizer.zero_grad()

        step()
        Engine.of(model).settle()  # frees cleared gradients now, since the profiler can't see that it does
        measured = live_bytes() - before + growth_during(step)
    return measured, planned.peak_bytes, zfx.explain(model).peak_bytes
