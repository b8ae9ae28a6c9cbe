"""The Makefile's install, with a stand-in for the environment's pip."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture
def make_demo(tmp_path):
    def run(pip_status, stdout=subprocess.PIPE):
        (tmp_path / "bin").mkdir()
        (tmp_path / ".created").touch()
        pip = f"echo Obtaining zfx; echo Collecting torch; sleep 1; exit {pip_status}"
        for name, script in {"python": pip, "zfx": "echo the $1"}.items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        command = ["make", "demo", f"VENV={tmp_path}", f"PYTHON={sys.executable}"]
        environment = {"PATH": os.environ["PATH"], "COLUMNS": "300"}
        return subprocess.run(command, cwd=ROOT, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True)

    return run


def test_the_install_takes_one_line(make_demo, tmp_path):
    result = make_demo(0)
    install, demo = result.stdout.splitlines()
    assert install.startswith("Installing zfx") and demo == "the demo" and result.stderr == ""
    assert (tmp_path / ".installed").exists()


def test_a_terminal_gets_a_bar_on_that_line(make_demo):
    screen, terminal = pty.openpty()
    make_demo(0, stdout=terminal)
    install = os.read(screen, 1 << 16).decode().split("\n")[0]
    os.close(screen)
    os.close(terminal)
    assert "#---" in install and "downloading" in install and "####]" in install and "Collecting" not in install


def test_a_failed_install_shows_its_log(make_demo, tmp_path):
    result = make_demo(1)
    assert result.returncode and "Collecting torch" in result.stderr and "the demo" not in result.stdout
    assert not (tmp_path / ".installed").exists()
