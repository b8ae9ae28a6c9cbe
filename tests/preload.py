"""Imported once by the process that ranks are forked from, so that no rank spends seconds on it."""

import gc

import hypothesis  # noqa: F401
import peft  # noqa: F401
import pytest  # noqa: F401
import sympy.tensor.tensor  # noqa: F401
import torch._dynamo
import torch.export._trace  # noqa: F401

import zfx.checkpoint
import zfx.cli
import zfx.compiler
import zfx.optim
import zfx.report  # noqa: F401
from zfx import progress
from zfx.capture import ledger

ledger.FREE_CALLS = 10**9  # What is compiled would otherwise depend on how busy the machine is.
progress.FIRST_NOTICE = 3600.0  # So would what is logged.
gc.freeze()  # Each full collection would walk all of it again.
