"""What a step holds, sends and waits for: `explain` for one that ran, `plan` for one that hasn't."""

from zfx.report.last_step import explain, metrics
from zfx.report.planner import plan
from zfx.report.report import Report

__all__ = ["Report", "explain", "metrics", "plan"]
