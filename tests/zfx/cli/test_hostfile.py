import pytest

from zfx.cli.launch.resources import read_hostfile
from zfx.errors import OptionError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_may_come_from_any_editor(tmp_path, encoding):
    (tmp_path / "hosts").write_bytes("a slots=2 # café\r\nb slots=1\r\n".encode(encoding))
    assert read_hostfile(tmp_path / "hosts") == {"a": ["0", "1"], "b": ["0"]}


def test_an_oversized_hostfile_is_refused_with_the_limit(tmp_path):
    with (tmp_path / "hosts").open("wb") as file:
        file.truncate(2**34)
    with pytest.raises(OptionError, match="over 1 MB"):
        read_hostfile(tmp_path / "hosts")
    (tmp_path / "hosts").write_text("".join(f"host{number} slots=9999\n" for number in range(30_000)))
    with pytest.raises(OptionError, match="over 1,000,000 slots"):
        read_hostfile(tmp_path / "hosts")
