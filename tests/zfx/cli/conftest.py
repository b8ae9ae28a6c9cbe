import json

import pytest

from tests.zfx.cli.configs import LLAMA
from zfx.cli import main


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*words, config=LLAMA, memory=None):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        (tmp_path / "gpu.json").write_text(json.dumps({"base": "h100", "memory_bytes": memory}))
        status = main(["plan", *words, *(["--device=gpu.json"] if memory else [])])
        output = capsys.readouterr()
        return status, output.out, output.err

    return run
