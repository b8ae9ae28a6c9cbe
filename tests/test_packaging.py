"""The wheel holds the whole product, and works with no checkout in sight."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
INSTALLED_AS = {"zfx": "zfx", "passes": "zfx/passes", "runtime": "zfx/runtime", "csrc": "zfx/csrc"}


def run(*command, **options):
    result = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy with nothing built in it, since a build in the checkout would pick up stale files."""
    copy = tmp_path_factory.mktemp("source")
    for folder in INSTALLED_AS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so", ".*"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, copy)
    return copy


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    wheels, target = tmp_path_factory.mktemp("wheels"), tmp_path_factory.mktemp("target")
    command = ["-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", "--wheel-dir", wheels, source]
    run(*command, env=os.environ | {"CC": "none", "CXX": "none"})  # tests/csrc/test_build.py builds the kernel
    (wheel,) = wheels.glob("*.whl")
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", target, wheel)
    return target


def test_the_wheel_has_every_source_file_under_one_package(source, installed):
    missing = [
        file.relative_to(source)
        for folder, place in INSTALLED_AS.items()
        for file in (source / folder).rglob("*.*")
        if file.suffix != ".pyc" and not (installed / place / file.relative_to(source / folder)).exists()
    ]
    assert missing == []
    assert {entry.name for entry in installed.iterdir() if entry.suffix != ".dist-info"} == {"bin", "zfx"}


def test_the_installed_demo_runs_outside_the_checkout(installed, tmp_path):
    # -S skips .pth files. Through them, an editable install would supply whatever the wheel lacks.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(installed), *site.getsitepackages()])}
    command = ["-S", installed / "bin" / "zfx", "demo", "--stages", 3, "--steps", 2]
    output = run(*command, cwd=tmp_path, env=environment)
    assert "2/2" in output
    assert "+ weights" in output
    assert list(tmp_path.iterdir()) == []
