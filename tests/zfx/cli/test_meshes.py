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
    assert output.count("zfx.compile") == 1


def test_a_plan_of_ones_own_splits_what_it_names(plan):
    given = ".", "--ranks=2", "--seq=16", "--stages=3", "--mesh=tensor=2"
    _, output, _ = plan(*given, "--tp-plan=up_proj=colwise,gate_proj=colwise,down_proj=rowwise")
    assert "each group of 2 with 1 x 16 tokens" in output and rows(output) != rows(plan(*given)[1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--expert-parallel=2", "has none"),
        ("--mesh=tensor=2", "pass --ranks 2, or --mesh shard=4,tensor=2."),
        ("--mesh=shard=3", "takes 3 ranks, but --ranks is 8: pass --ranks 3."),
        ("--mesh=shard=8 --tp-plan=up_proj=colwise", "needs a tensor axis"),
        ("--mesh=auto --stages=3 --tp-plan=upproj=colwise", "names 'upproj'"),
        ("--mesh=auto --deepspeed=ds.json", "leave --deepspeed out"),
    ],
)
def test_a_bad_mesh_is_explained(plan, flags, message):
    status, _, error = plan(".", "--seq=16", *flags.split())
    assert status == 1 and message in error


@pytest.mark.parametrize(("mesh", "message"), [("shard=2,shard=8", "once"), ("pipeline=2,shard=4", "aren't planned")])
def test_a_mesh_that_cannot_be_planned_is_refused_at_once(plan, capsys, mesh, message):
    with pytest.raises(SystemExit):
        plan(".", f"--mesh={mesh}")
    assert message in capsys.readouterr().err


def test_replicas_that_do_not_fit_are_advised_to_shard(plan, monkeypatch):
    monkeypatch.setattr("zfx.cli.plan.search.Adviser.remedies", lambda _: [])  # The others would only take time.
    given = ".", "--ranks=4", "--seq=16", "--stages=3", "--mesh=replicate=4"
    flags = re.search(r"(?m)^(--mesh \S+)  ", plan(*given, memory=36e6)[1])[1].split()
    assert flags[1] == "replicate=2,shard=2" and rows(plan(*given, *flags, memory=36e6)[1])["3"][-1] == "yes"


def test_a_length_beyond_the_models_positions_is_pointed_out(plan):
    _, output, _ = plan(".", "--stages=3", "--seq=16", config=LLAMA | {"max_position_embeddings": 8})
    assert "only 8 positions" in output


def test_of_stages_that_tie_the_table_chooses_the_higher_as_the_ranking_does(plan):
    _, output, _ = plan(".", "--ranks=2", "--seq=2048", "--stages", "1", "2")
    assert rows(output)["1"][3:] == rows(output)["2"][3:] and "Stage 2 is the best" in output
