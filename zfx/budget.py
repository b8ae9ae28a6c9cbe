"""What `memory_budget` raises, and the search behind it.

This file is for type checkers and editors: at run time `zfx.moved` gives the package itself.
"""

from zfx.planning.budget import BudgetError, choose

__all__ = ["BudgetError", "choose"]
