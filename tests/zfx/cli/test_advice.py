import json
import math
import re

import pytest
import torch

import zfx
from tests.zfx.cli.configs import LLAMA, rows
from zfx.cli.plan.model import load_without_weights
from zfx.cli.plan.search import largest_within

LARGE = LLAMA | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 32_000,
    "max_position_embeddings": 10**5,
}


def advised(output):
    return [match.split() for match in re.findall(r"(?m)^ *(--\S+(?: \S+)*)", output)]


def fits(output):
    return any(row[-1] == "yes" for row in rows(output).values())


@pytest.mark.parametrize(
    ("given", "memory", "expected"),
    [
        ("--seq=32768 --stages=3", 12e9, "--fuse"),
        ("--seq=128 --stages=0", 5e9, "--stages"),
        ("--seq=4096 --batch=6 --fuse --checkpointing --stages=3", 6e9, "--batch"),
        ("--seq=128 --ranks=4 --fuse --checkpointing --stages=3", 3.2e9, "--offload-optimizer"),
    ],
)
def test_each_piece_of_advice_is_new_and_fits_when_pasted(plan, given, memory, expected):
    _, output, _ = plan(".", *given.split(), config=LARGE, memory=memory)
    assert not fits(output) and expected in advised(output)[0]
    for flags in advised(output):
        assert not {"--fuse", "--checkpointing"} & set(flags) & set(given.split())
        assert fits(plan(".", *given.split(), *flags, config=LARGE, memory=memory)[1])


def test_the_advised_code_fits_as_well(plan):
    _, output, _ = plan(".", "--seq=32768", "--stages=3", config=LARGE, memory=12e9)
    keywords = re.search(r"zfx.compile\(model, (.*)\)", output)[1]
    model = load_without_weights(".", checkpointing="checkpointing_enable()" in output)
    inputs = dict.fromkeys(("input_ids", "labels"), torch.zeros(1, 32768, dtype=torch.int64))
    assert zfx.plan(model, inputs, world_size=8, device="h100", **eval(f"dict({keywords})")).peak_bytes < 0.9 * 12e9


def test_advice_for_a_deepspeed_config_is_given_as_its_keys(plan, tmp_path):
    config = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    words = (".", "--seq=128", "--ranks=4", "--deepspeed=ds.json", "--checkpointing")
    _, output, _ = plan(*words, config=LARGE, memory=3e9)
    for section, keys in json.loads(re.search(r"DeepSpeed config: (.*)", output)[1]).items():
        config[section] = config.get(section, {}) | keys
    (tmp_path / "ds.json").write_text(json.dumps(config))
    assert not fits(output) and fits(plan(*words, config=LARGE, memory=3e9)[1])


def test_if_no_option_helps_a_shorter_sequence_is_offered(plan):
    given = (".", "--seq=65536", "--stages=3", "--fuse", "--checkpointing")
    _, output, _ = plan(*given, config=LARGE, memory=5e9)
    [flags] = advised(output)
    assert "No option makes it fit" in output and flags[0] == "--seq"
    assert fits(plan(*given, *flags, config=LARGE, memory=5e9)[1])


def test_the_longest_sequence_fits_and_the_next_does_not(plan):
    _, output, _ = plan(".", "--seq=max", "--stages", "1", "3", config=LARGE, memory=20e9)
    longest = int(re.search(r"fits has ([\d,]+) tokens", output)[1].replace(",", ""))
    model = load_without_weights(".", checkpointing=False)

    def peak(seq):
        inputs = {name: torch.zeros(1, seq, dtype=torch.int64) for name in ("input_ids", "labels")}
        return zfx.plan(model, inputs, world_size=8, device="h100", stage=3, precision="bf16").peak_bytes

    assert fits(output) and peak(longest) <= 0.9 * 20e9 < peak(longest + 64)
    assert "2,048 tokens, which is the model's limit" in plan(".", "--seq=max", "--stages=3")[1]


@pytest.mark.parametrize(
    ("peak", "most_tries"),
    [(lambda n: 500 + 3 * n, 5), (lambda n: max(900, n + n * n / 100), 18), (lambda n: 0 if n < 77 else math.inf, 14)],
)
@pytest.mark.parametrize("limit", [100, 1000, 4000, 10**6])
def test_the_search_for_a_size_agrees_with_trying_all(peak, most_tries, limit):
    sizes, tries = range(1, 2000), []
    found = largest_within(sizes, lambda size: tries.append(size) or peak(size), limit)
    assert found == max((size for size in sizes if peak(size) <= limit), default=None)
    assert len(tries) <= most_tries
