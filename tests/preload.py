"""Imported once by the process that ranks are forked from, so that no rank spends seconds on it."""

import gc

import peft  # noqa: F401
import torch._dynamo  # noqa: F401

import zfx.compiler  # noqa: F401
from zfx.capture import ledger

ledger.FREE_CALLS = 10**9  # What is compiled would otherwise depend on how busy the machine is.
gc.freeze()  # Each full collection would walk all of it again.
