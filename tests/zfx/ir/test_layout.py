import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zfx.ir.layout import SLOT_ALIGNMENT, Parameter, Slot, plan_layout
from zfx.options import Options
from zfx.parameters.parts import Part


def decoder(layers, width, vocabulary, heads, mlp):
    attention = [(heads[0], width), (heads[1], width), (heads[1], width), (width, heads[0]), (width,), (width,)]
    return [[(vocabulary, width)], *[attention + mlp] * layers, [(width,), (vocabulary, width)]]


def bottleneck(width):
    convolutions = [(width, 4 * width, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
    return [shape for kernel in convolutions for shape in (kernel, kernel[:1], kernel[:1])]


MODELS = {
    "Mixtral": decoder(32, 4096, 32000, (4096, 1024), [(8, 4096), (8, 28672, 4096), (8, 4096, 14336)]),
    "Llama": decoder(32, 4096, 128256, (4096, 1024), [(14336, 4096), (14336, 4096), (4096, 14336)]),
    "Qwen3-MoE": decoder(48, 2048, 151936, (4096, 512), [(128,), (128, 2048), (128, 1536, 2048), (128, 2048, 768)]),
    "LoRA": [[(8, 4096), (4096, 8), (8, 4096), (1024, 8)]] * 32,
    "ResNet": [[(64, 3, 7, 7)], *map(bottleneck, [64] * 3 + [128] * 4 + [256] * 6 + [512] * 3), [(1000, 2048)]],
    "positions": [[(1, 577, 1024), (1, 1, 1024), (), (1024, 3, 14, 14)]],
    "odd": [[(3, 1009, 211), (5003, 7), (2, 3, 5, 7919)]] * 3,
}


def layout_of(modules, ranks):
    parameters = [
        Parameter(f"{module}.{index}", shape, torch.bfloat16, True)
        for module, shapes in enumerate(modules)
        for index, shape in enumerate(shapes)
    ]
    return plan_layout(parameters, Options(stage=3), ranks)


@pytest.mark.parametrize("name", MODELS)
def test_models_shard_within_five_percent_of_evenly(name):
    total = sum(math.prod(shape) for shapes in MODELS[name] for shape in shapes)
    for ranks in (2, 3, 7, 8, 12, 64, 96, 384, 1000, 1024, 3072, 4096):
        held = sum(bucket.shard_numel for bucket in layout_of(MODELS[name], ranks).buckets)
        # A parameter can't be split more finely than into elements.
        finest = sum(-(-math.prod(shape) // ranks) for shapes in MODELS[name] for shape in shapes)
        assert held <= 1.05 * (finest if name == "LoRA" and ranks % 1024 else total / ranks), ranks


def test_rows_stay_whole_where_they_split_evenly():
    slots = [slot for bucket in layout_of(MODELS["Mixtral"], 8).buckets for slot in bucket.slots]
    assert not any(slot.flat for slot in slots)
    assert Slot.even("", (50257, 768), 64).shard_shape(0) == (786, 768)


shapes = st.lists(st.integers(0, 13), max_size=4).map(tuple)


@given(st.lists(shapes, min_size=1, max_size=5), st.integers(1, 70))
def test_slots_are_aligned_apart_and_cover_their_parameter(shapes, ranks):
    for bucket in layout_of([shapes], ranks).buckets:
        ends = [(slot.offset, slot.whole_offset) for slot in bucket.slots] + [(bucket.shard_numel, bucket.whole_numel)]
        for slot, (end, whole_end) in zip(bucket.slots, ends[1:], strict=True):
            assert slot.offset + slot.chunk <= end and slot.whole_offset + slot.numel <= whole_end
            assert slot.whole_offset % SLOT_ALIGNMENT == 0
            whole = torch.arange(slot.numel).view(slot.shape)
            parts = [Part(slot, number) for number in range(ranks if slot.shape else 1)]
            assert torch.equal(torch.cat([part.of(whole).flatten() for part in parts]), whole.flatten())
            assert [part.of(whole).shape for part in parts] == [part.shape for part in parts]
            boxes = itertools.chain(*(part.boxes(part.of(whole)).items() for part in parts if slot.flat))
            for corner, box in boxes:
                assert torch.equal(
                    box, whole[tuple(slice(at, at + n) for at, n in zip(corner, box.shape, strict=True))]
                )
