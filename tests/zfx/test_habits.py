"""Whatever traced code reads or calls is guarded, known to be pure, or runs eagerly.

For a long hunt: `pytest tests/zfx/test_habits.py -k random --hypothesis-profile=long`.
"""

import pytest
from hypothesis import given, settings

from tests.block_habits import COMPILED, HABITS
from tests.scripts import Script, plainly, scripts
from tests.training import opaque_regions


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_gives_plain_pytorchs_result(habit):
    opaque = opaque_regions(Script((habit,), changes=(3,), loops=(plainly,) * 5).check())
    assert not opaque if habit in COMPILED else "blocks.0" in opaque, opaque


def check(script):
    script.check()


@pytest.mark.parametrize("size", [1, 2])
@settings(max_examples=settings.default.max_examples // 16)
@given(script=scripts())
def test_a_random_script_gives_plain_pytorchs_result(ranks, size, script):
    ranks(size).run(check, script) if size > 1 else check(script)
