import json

import pytest
import torch

from zfx.errors import OptionError
from zfx.ir.cost import CostModel
from zfx.ir.mesh import Mesh
from zfx.planning.simulate.profiles import BUILT_IN, cost_model, profile_for


def test_the_cpu_profile_is_the_default_cost_model():
    assert cost_model("cpu", 2) == CostModel()


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"cpu"}))
def test_links_are_slower_between_nodes(name):
    assert (
        cost_model(name, 9).link_bandwidth < cost_model(name, 8).link_bandwidth < cost_model(name, 8).memory_bandwidth
    )


def test_a_file_changes_a_built_in_profile(tmp_path):
    (tmp_path / "ours.json").write_text(
        json.dumps({"base": "h200", "network_bandwidth": 1e9, "bandwidth_efficiency": 0.5})
    )
    cost = cost_model(tmp_path / "ours.json", 16)
    assert (cost.name, cost.link_bandwidth, cost.memory_bytes) == ("ours", 0.5e9, 141e9)
    assert cost.flops_16bit == cost_model("H100", 16).flops_16bit


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Can't read"),
        ("[]", "must be a JSON object"),
        ("{}", "lacks flops_16bit"),
        ('{"base": "tpu"}', "Unknown base 'tpu'"),
        ('{"base": "h100", "link_bandwith": 1}', "Did you mean link_bandwidth"),
        ('{"base": "h100", "disk_bandwidth": 0}', "disk_bandwidth .* above 0"),
        ('{"base": "h100", "memory_bytes": "80GB"}', "memory_bytes .* above 0"),
        ('{"base": "h100", "native_collectives": 1}', "true or false"),
    ],
)
def test_a_bad_profile_is_named(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(OptionError, match=message):
        cost_model(tmp_path / "bad.json", 2)


@pytest.mark.parametrize(
    ("name", "profile"),
    [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA A100-SXM4-40GB", "a100-40gb"), ("NVIDIA L4", "a100")],
)
def test_a_gpu_gets_the_profile_of_its_name(monkeypatch, name, profile):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert profile_for(torch.device("cuda")) == profile


def test_each_axis_of_a_mesh_has_the_bandwidth_of_the_links_that_it_crosses(tmp_path):
    profile = {"base": "h100", "link_bandwidth": 400, "network_bandwidth": 80, "bandwidth_efficiency": 1}
    (path := tmp_path / "cluster.json").write_text(json.dumps(profile))

    def bandwidths(replicas, ways):
        cost, mesh = cost_model(path, replicas * ways), Mesh((("replicate", replicas), ("shard", ways)))
        return [cost.bandwidth_along(mesh, (axis,)) for axis in ("replicate", "shard")]

    assert [bandwidths(*sizes) for sizes in [(2, 4), (4, 8), (8, 2), (2, 16)]] == [
        [400, 400],
        [10, 400],
        [40, 400],
        [10, 80],
    ]
