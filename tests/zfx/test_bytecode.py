"""The operands that zfx reads from frames. This needs no torch, so that it runs on any Python by itself."""

import argparse
import dataclasses
import inspect
import runpy
import sys
import types
from pathlib import Path

bytecode = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "zfx/capture/bytecode.py")))
TABLE = {"key": 1}


def watched(function, *args, fails_at=None):
    """Each step's action, with its operands."""
    seen = []

    def on_event(frame, event, argument):
        if event == "opcode" and (step := bytecode.steps_of(frame.f_code).get(frame.f_lasti)):
            operands = [operand for operand in bytecode.operands(frame, step.slots) if operand is not bytecode.NULL]
            seen.append((step.action.name, *operands))
            if fails_at is not None and step.detail == fails_at:
                bytecode.KeepTracing(frame)
                raise KeyError
        return on_event

    with bytecode.tracing(
        lambda frame, *_: bytecode.follow(frame, on_event, True) if frame.f_code is function.__code__ else None
    ):
        function(*args)
    return seen


def test_operands_are_the_objects_that_an_instruction_works_on():
    def function(box, items):
        box.total = TABLE["key"] + max(items, 7)

    box = types.SimpleNamespace()
    seen = [step for step in watched(function, box, 5) if step[0] != "GLOBAL"]
    assert seen == [("ITEM", TABLE, "key"), ("CALL", max, 5, 7), ("OPERATE", 1, 7), ("SET_ATTRIBUTE", box)]


def test_the_function_of_a_call_can_be_replaced():
    def original(*args, **kwargs):
        return 0

    def replacement(*args, **kwargs):
        return 1

    def function(items):
        return len(items) + original(items, key=1) + original(*items, **TABLE) + items.count(7) + float(len(items))

    def on_event(frame, event, argument):
        step = bytecode.steps_of(frame.f_code).get(frame.f_lasti) if event == "opcode" else None
        if step and step.action.name.startswith("CALL"):
            is_shifted = bytecode.operands(frame, step.slots)[0] is bytecode.NULL
            bytecode.replace_operand(frame, step.slots.start + is_shifted, replacement)
        return on_event

    def on_call(frame, *_):
        return bytecode.follow(frame, on_event, True) if frame.f_code is function.__code__ else None

    assert {function([1, 2, 3]) for _ in range(100)} == {6}  # Python has now specialized its calls.
    references = sys.getrefcount(original), sys.getrefcount(replacement)
    with bytecode.tracing(on_call):
        results = {function([1, 2, 3]) for _ in range(100)}
    assert results == {5}
    assert (sys.getrefcount(original), sys.getrefcount(replacement)) == references


def test_an_instruction_with_a_long_argument_is_seen():
    namespace = {}
    exec("def function(box):\n" + "".join(f"    box.a{number} = 0\n" for number in range(300)), namespace)
    box = types.SimpleNamespace()
    assert len(watched(namespace["function"], box)) >= 300
    assert all(step == ("SET_ATTRIBUTE", box) for step in watched(namespace["function"], box))


def test_handlers_are_seen_after_the_trace_function_raises():
    def function(box):
        try:
            return box.forbidden
        except KeyError:
            box.handled = True

    box = types.SimpleNamespace(forbidden=1)
    assert watched(function, box, fails_at="forbidden")[-1] == ("SET_ATTRIBUTE", box)
    assert box.handled


def test_every_instruction_of_ordinary_code_is_known_and_inside_its_frame():
    pending = [compile(inspect.getsource(module), "source", "exec") for module in (argparse, dataclasses, inspect)]
    unknown, steps = set(), 0
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        size = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars) + code.co_stacksize
        for step in bytecode.steps_of(code).values():
            steps += 1
            assert 0 <= (step.slots.start or 0) <= step.slots.stop <= size
            unknown.update([step.detail] if step.action.name == "UNKNOWN" else [])
    assert steps > 5000
    assert not unknown
