"""Property tests for passes: random models and options, and a checker that runs graphs on simulated ranks.

@hypothesis.settings(deadline=None)
@hypothesis.given(zfx.testing.cases(passes=[my_pass]))
def test_my_pass(case):
    zfx.testing.check(case)
"""

from zfx.ir.verify import VerificationError
from zfx.testing.case import Case, CheckFailure
from zfx.testing.checker import Outcome, check
from zfx.testing.random_model import RandomModel
from zfx.testing.strategies import cases, models

__all__ = ["Case", "CheckFailure", "Outcome", "RandomModel", "VerificationError", "cases", "check", "models"]
