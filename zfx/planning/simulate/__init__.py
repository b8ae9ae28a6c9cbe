"""Predicts what a rewritten graph costs on one rank, without running it."""

from zfx.planning.simulate.memory import Kind, Memory
from zfx.planning.simulate.simulation import Simulation, Traffic, simulate
from zfx.planning.simulate.timeline import Task

__all__ = ["Kind", "Memory", "Simulation", "Task", "Traffic", "simulate"]
