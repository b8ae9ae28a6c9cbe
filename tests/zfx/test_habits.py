"""Whatever traced code reads or calls is guarded, known to be pure, or runs eagerly."""

import pytest

from tests.python_habits import COMPILED, HABITS
from tests.scripts import Script
from tests.training import opaque_regions


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_gives_plain_pytorchs_result(habit):
    opaque = opaque_regions(Script((habit,), changes=(3,), steps=5).check())
    assert not opaque if habit in COMPILED else "blocks.0" in opaque, opaque
