"""Fresh interpreters in which `import deepspeed` gets zfx."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[4]
CASES = ["plugin", "trainer_saves_and_resumes", "sft_with_lora", "dpo", "grpo", "distillation"]
CASES += ["a_second_trainer_trains_what_one_has_evaluated", "from_pretrained_holds_no_whole_model"]


def zfx_command(*words, **options):
    done = subprocess.run([sys.executable, "-m", "zfx", *words], cwd=ROOT, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


@pytest.mark.timeout(900)
def test_stock_trainers_and_accelerates_plugin_give_ddps_results(tmp_path):
    flags = ["--as-deepspeed", "--num_gpus=2", "--no_local_rank", "--module"]
    done = zfx_command("run", *flags, f"{__package__}.stock_scripts", tmp_path, *CASES)
    assert all(done.stdout.count(f"passed {case}") == 2 for case in CASES)
    assert done.stderr.count("standing in for DeepSpeed") == 1


CHECKS = """
import importlib.metadata, importlib.util, deepspeed
from deepspeed.launcher.runner import DEEPSPEED_ENVIRONMENT_NAME
assert importlib.util.find_spec("deepspeed") and not hasattr(deepspeed, "PipelineModule")
print(importlib.metadata.version("deepspeed"))
try:
    from deepspeed import PipelineModule
except ImportError as error:
    print(error)
"""


def test_any_command_gets_the_stand_in_even_where_deepspeed_is_installed(tmp_path):
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed/__init__.py").write_text("raise SystemExit('the real one')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = zfx_command("as-deepspeed", sys.executable, "-c", CHECKS, env=environment)
    assert done.stdout.startswith("0.20.3+zfx\ndeepspeed.PipelineModule is unsupported in zfx. zfx has no pipeline")
