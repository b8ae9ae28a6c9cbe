import pytest

from zfx.runtime.memory import host
from zfx.runtime.memory.host import HostMemoryError, require_host_memory

GIB = 2**30
MACHINE = {"proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {32 * 2**20} kB\n"}
V2_LIMIT_ON_THE_PARENT = {
    "proc/self/cgroup": "0::/job/step\n",
    "cgroup/job/step/memory.max": "max\n",
    "cgroup/job/step/memory.current": GIB,
    "cgroup/job/memory.max": 8 * GIB,
    "cgroup/job/memory.current": 7 * GIB,
    "cgroup/job/memory.stat": f"anon {4 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n0::/\n",
    "cgroup/memory/memory.limit_in_bytes": 8 * GIB,
    "cgroup/memory/memory.usage_in_bytes": 6 * GIB,
    "cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\n",
}


@pytest.mark.parametrize(
    ("files", "available", "where"),
    [({}, 32, "on this machine"), (V2_LIMIT_ON_THE_PARENT, 4, "under the"), (V1_IN_A_CONTAINER, 3, "under the")],
)
def test_the_tightest_limit_counts_and_page_cache_is_free(tmp_path, monkeypatch, files, available, where):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(host, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path / "cgroup")
    require_host_memory(available * GIB)
    with pytest.raises(
        HostMemoryError, match=f"needs {available + 1}.00 GiB.* {available}.00 GiB is available {where}"
    ):
        require_host_memory((available + 1) * GIB)


def test_this_machine_has_a_mebibyte_and_not_a_pebibyte():
    require_host_memory(2**20)
    with pytest.raises(HostMemoryError, match=r"1024\.00 TiB"):
        require_host_memory(2**50)
