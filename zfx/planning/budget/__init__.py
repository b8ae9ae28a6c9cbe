"""Spends a memory budget: picks the strategy with the fastest simulated step among those that fit."""

from zfx.planning.budget.search import BudgetError, choose

__all__ = ["BudgetError", "choose"]
