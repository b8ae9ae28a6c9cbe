import json
import re

import pytest
import torch

import zfx
from tests.zfx.cli.configs import LLAMA, rows
from zfx.cli.plan.model import load_without_weights

MIXTURE = LLAMA | {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 2048}


def ranking(output):
    """Each row's flags, stage and tokens a second."""
    found = re.findall(r"(?m)^(--mesh \S+(?: \S+)*)  +(\d) .* ([\d,]+)$", output)
    return [(flags.split(), stage, int(speed.replace(",", ""))) for flags, stage, speed in found]


def test_on_a_slow_network_experts_are_split_and_the_first_row_can_be_pasted(plan, tmp_path):
    (tmp_path / "slow.json").write_text(json.dumps({"base": "h100", "network_bandwidth": 1e9, "ranks_per_node": 2}))
    given = ".", "--ranks=4", "--seq=64", "--device=slow.json", "--stages=3"
    _, output, _ = plan(*given, "--mesh=auto", config=MIXTURE)
    (flags, _, speed), *others = ranking(output)
    assert flags == ["--mesh", "shard=4", "--expert-parallel", "4"] and all(speed >= row[2] for row in others)
    assert {"shard=4", "shard=2,context=2", "shard=2,tensor=2"} <= {row[0][1] for row in others}
    assert f"{speed:,} tokens a second" in plan(*given, *flags, config=MIXTURE)[1]
    assert 'mesh={"shard": 4}, expert_parallel=4' in output


def test_given_only_the_ranks_the_smallest_context_axis_that_fits_is_ranked(plan):
    config = LLAMA | {"max_position_embeddings": 10**5, "num_key_value_heads": 1, "num_attention_heads": 8}
    _, output, _ = plan(".", "--ranks=8", "--seq=65536", "--fuse", "--checkpointing", config=config, memory=0.6e9)
    (flags, _, _), *_ = ranking(output)
    context, model = int(flags[1].rpartition("context=")[2]), load_without_weights(".", checkpointing=True)

    def peak(context):
        inputs = {name: torch.zeros(1, 65536, dtype=torch.int64) for name in ("input_ids", "labels")}
        options = {"stage": 3, "precision": "bf16", "fuse": True, "mesh": {"shard": 8 // context, "context": context}}
        return zfx.plan(model, inputs, world_size=8, device="h100", **options).peak_bytes

    assert peak(context) <= 0.9 * 0.6e9 < peak(context // 2)
    assert f"--accumulate --mesh {flags[1]}" in output and f"{context} times the accumulation steps" in output


def test_a_plan_of_ones_own_splits_what_it_names(plan):
    given = ".", "--ranks=2", "--seq=16", "--stages=3", "--mesh=tensor=2"
    _, output, _ = plan(*given, "--tp-plan=up_proj=colwise,gate_proj=colwise,down_proj=rowwise")
    assert "each group of 2 with 1 x 16 tokens" in output and rows(output) != rows(plan(*given)[1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--expert-parallel=2", "has none"),
        ("--mesh=shard=8 --tp-plan=up_proj=colwise", "needs a tensor axis"),
        ("--mesh=auto --stages=3 --tp-plan=upproj=colwise", "names 'upproj'"),
        ("--mesh=auto --deepspeed=ds.json", "leave --deepspeed out"),
    ],
)
def test_a_bad_mesh_is_explained(plan, flags, message):
    status, _, error = plan(".", "--seq=16", *flags.split())
    assert status == 1 and message in error
