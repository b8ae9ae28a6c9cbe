"""What each bytecode instruction is about to do, and to which objects. All that depends on CPython's version is here.

A trace function is told of each instruction but not of its operands. Those lie in the frame's value stack, at a depth
that follows from the code alone, and are read from there. Nothing is written there but the function to call.
"""

import contextlib
import ctypes
import dis
import functools
import itertools
import sys
import sysconfig
from collections.abc import Callable, Iterator
from enum import Enum, auto
from types import CodeType, FrameType
from typing import Any, NamedTuple

VERSION = sys.version_info[:2]
IS_SUPPORTED = (
    sys.implementation.name == "cpython" and VERSION <= (3, 14) and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
WORD = ctypes.sizeof(ctypes.c_void_p)
_WORDS, _OBJECTS = ctypes.c_size_t * (1 << 20), ctypes.py_object * (1 << 20)
NULL: Any = type("Null", (), {})()
"""An empty place on the stack."""


class Action(Enum):
    GLOBAL = auto()
    CELL = auto()
    CLOSE_OVER = auto()
    IMPORT = auto()
    ATTRIBUTE = auto()
    SET_ATTRIBUTE = auto()
    SUPER_ATTRIBUTE = auto()
    ITEM = auto()
    SET_ITEM = auto()
    CONTAINS = auto()
    TEST = auto()
    IDENTITY = auto()
    ITERATE = auto()
    ENTER = auto()
    OPERATE = auto()
    MATCH = auto()
    CALL = auto()
    CALL_UNPACKED = auto()
    UNKNOWN = auto()


class Step(NamedTuple):
    action: Action
    slots: slice
    """Where its operands are among the frame's locals and stack."""
    detail: Any
    """The name that it reads or writes, its operator, or a call's keywords."""
    feeds_call: bool = False
    """Whether its result goes nowhere but into the next instruction, a call."""


# For each action, the instructions that take it, and how many operands they have.
_OPERANDS: dict[Action, dict[str, int]] = {
    Action.GLOBAL: dict.fromkeys(("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"), 0),
    Action.IMPORT: {"IMPORT_NAME": 0},
    Action.ATTRIBUTE: dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"), 1),
    Action.SET_ATTRIBUTE: {"STORE_ATTR": 1, "DELETE_ATTR": 1},
    Action.SUPER_ATTRIBUTE: {"LOAD_SUPER_ATTR": 1},
    Action.ITEM: {"BINARY_SUBSCR": 2},
    Action.SET_ITEM: {"STORE_SUBSCR": 2, "DELETE_SUBSCR": 2},
    Action.CONTAINS: {"CONTAINS_OP": 2},
    Action.TEST: dict.fromkeys(("TO_BOOL", "UNARY_NOT", "GET_LEN", "JUMP_IF_FALSE_OR_POP", "JUMP_IF_TRUE_OR_POP"), 1)
    | {f"POP_JUMP{way}_IF_{truth}": 1 for way in ("", "_FORWARD", "_BACKWARD") for truth in ("TRUE", "FALSE")},
    Action.IDENTITY: {"IS_OP": 2},
    Action.ITERATE: dict.fromkeys(("GET_ITER", "FOR_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX"), 1)
    | dict.fromkeys(("LIST_EXTEND", "SET_UPDATE", "DICT_UPDATE", "DICT_MERGE"), 1)
    | {"BINARY_SLICE": 3, "STORE_SLICE": 3},
    Action.ENTER: {"BEFORE_WITH": 1, "LOAD_SPECIAL": 1},
    Action.OPERATE: dict.fromkeys(("UNARY_NEGATIVE", "UNARY_POSITIVE", "UNARY_INVERT", "CALL_INTRINSIC_1"), 1)
    | dict.fromkeys(("FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE", "MATCH_MAPPING", "MATCH_SEQUENCE"), 1)
    | dict.fromkeys(("BINARY_OP", "COMPARE_OP", "FORMAT_WITH_SPEC", "MATCH_KEYS"), 2),
    Action.MATCH: {"MATCH_CLASS": 3},
}
_ACTIONS = {name: (action, count) for action, names in _OPERANDS.items() for name, count in names.items()}
# These move references around or steer control, and look inside no object. So does whatever begins like one of them.
_INERT = tuple(
    """BUILD_ CHECK_EXC_MATCH CLEANUP_THROW COPY DELETE_FAST DELETE_NAME END_FOR END_SEND EXTENDED_ARG JUMP_ KW_NAMES
    LIST_APPEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST
    LOAD_FAST LOAD_LOCALS LOAD_SMALL_INT MAKE_CELL MAP_ADD NOP NOT_TAKEN POP_ PRECALL PUSH_ RAISE_VARARGS RERAISE RESUME
    RETURN_ SEND SETUP_ANNOTATIONS SET_ADD SET_FUNCTION_ATTRIBUTE STORE_FAST STORE_NAME SWAP WITH_EXCEPT_START
    YIELD_VALUE""".split()  # noqa: SIM905
)
_NEVER_FALLS_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


def _stack_effect(instruction: dis.Instruction, jump: bool) -> int:
    if instruction.opname == "RETURN_GENERATOR":
        return 1  # what is sent to start it
    if VERSION == (3, 11) and instruction.opname in ("PRECALL", "CALL"):  # The arguments stay until the second.
        return 0 if instruction.opname == "PRECALL" else -1 - (instruction.arg or 0)
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _depths(bytecode: Any, instructions: list[dis.Instruction]) -> dict[int, int]:
    """The height of the stack before each instruction that can be reached, by its position."""
    positions = {instruction.offset: position for position, instruction in enumerate(instructions)}
    pending = [(0, 0), *((positions[e.target], e.depth + e.lasti + 1) for e in bytecode.exception_entries)]
    depths: dict[int, int] = {}
    while pending:
        position, depth = pending.pop()
        if position not in depths:
            depths[position], instruction = depth, instructions[position]
            if instruction.opcode in dis.hasjrel:
                pending.append((positions[instruction.argval], depth + _stack_effect(instruction, True)))
            if not instruction.opname.startswith(_NEVER_FALLS_THROUGH):
                pending.append((position + 1, depth + _stack_effect(instruction, False)))
    return depths


def _step(code: CodeType, instruction: dis.Instruction, top: int, keywords: tuple[str, ...]) -> Step | None:
    name, argument = instruction.opname, instruction.arg or 0
    action, count = _ACTIONS.get(name, (Action.UNKNOWN, 0))
    if name.endswith("DEREF") or name == "LOAD_CLASSDEREF":
        is_free = argument >= _locals_count(code) - len(code.co_freevars)
        return Step(Action.CELL, slice(argument, argument + 1), instruction.argval) if is_free else None
    if name == "MAKE_FUNCTION":
        return Step(Action.CLOSE_OVER, slice(_locals_count(code) - len(code.co_freevars)), None)
    if name in ("CALL", "CALL_KW"):
        # None stands for keywords that lie on top of the arguments.
        count, names = (argument + 2, keywords) if name == "CALL" else (argument + 3, None)
        return Step(Action.CALL, slice(top - count, top), names)
    if name == "CALL_FUNCTION_EX":
        action, count = Action.CALL_UNPACKED, 4 if VERSION >= (3, 14) else 3 + (argument & 1)
    elif name == "BINARY_OP" and instruction.argrepr == "[]":
        action = Action.ITEM
    elif name == "BINARY_OP":
        return Step(action, slice(top - count, top), instruction.argrepr.removesuffix("="))
    elif name == "FORMAT_VALUE":
        count += bool(argument & 4)
    elif instruction.argrepr in ("INTRINSIC_LIST_TO_TUPLE", "INTRINSIC_STOPITERATION_ERROR"):
        return None
    elif action is Action.UNKNOWN:
        return None if name.startswith(_INERT) else Step(action, slice(0), name)
    return Step(action, slice(top - count, top), instruction.argval)


def _locals_count(code: CodeType) -> int:
    return len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)


@functools.lru_cache(maxsize=4096)
def steps_of(code: CodeType) -> dict[int, Step]:
    """By the offset of the instruction. One that zfx doesn't know is listed as such."""
    bytecode = dis.Bytecode(code)
    instructions, steps = list(bytecode), {}
    for position, depth in _depths(bytecode, instructions).items():
        earlier = (i for i in reversed(instructions[max(position - 4, 0) : position]) if i.opname != "EXTENDED_ARG")
        before = next((i for i in earlier if i.opname != "PRECALL"), None)
        keywords = code.co_consts[before.arg or 0] if before and before.opname == "KW_NAMES" else ()
        if step := _step(code, instructions[position], _locals_count(code) + depth, keywords):
            later = [i.opname for i in instructions[position + 1 : position + 3]]
            step = step._replace(feeds_call=later[:1] == ["CALL"] or later == ["PRECALL", "CALL"])
            # Python 3.11 announces an instruction with a long argument at its prefix only.
            while VERSION == (3, 11) and instructions[position - 1].opname == "EXTENDED_ARG":
                position -= 1
            steps[instructions[position].offset] = step
    return steps


def may_catch(frame: FrameType) -> bool:
    """Whether it is inside a `try` statement, rather than in none or only in `with` blocks."""
    bytecode: Any = dis.Bytecode(frame.f_code)
    following = {earlier.offset: later.opname for earlier, later in itertools.pairwise(bytecode)}
    offset, passed = frame.f_lasti, set()
    while offset not in passed:
        passed.add(offset)
        for entry in bytecode.exception_entries:
            if entry.start <= offset < entry.end:
                if following.get(entry.target, "").startswith(("LOAD_", "POP_TOP")):  # What it catches, or nothing.
                    return True
                offset = entry.target
                break
    return False


def _frame_data(frame: FrameType) -> int:
    return ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + WORD).value


@functools.cache
def _locals_offset() -> int:
    """Found by looking for a local variable, since it moves between versions."""

    def find(marker: object) -> int:
        words = _WORDS.from_address(_frame_data(sys._getframe()))[:16]
        return [word & ~1 for word in words].index(id(marker)) * WORD

    return find(object())


def operands(frame: FrameType, slots: slice) -> list[Any]:
    """Valid only while the frame waits for its trace function."""
    start = _frame_data(frame) + _locals_offset()
    words = _WORDS.from_address(start)[slots]
    if VERSION < (3, 14):
        objects = _OBJECTS.from_address(start)
        return [objects[index] if word else NULL for index, word in enumerate(words, slots.start or 0)]
    # The lowest bit marks a borrowed reference, and both low bits a plain integer.
    return [ctypes.cast(w & ~1, ctypes.py_object).value if w > 1 and w & 3 != 3 else NULL for w in words]


def replace_operand(frame: FrameType, slot: int, value: Any) -> None:
    """Valid only while the frame waits for its trace function."""
    words = _WORDS.from_address(_frame_data(frame) + _locals_offset())
    old, words[slot] = words[slot], id(value)
    _own(id(value))
    if not old & 1:  # Otherwise it was borrowed.
        _disown(old)


_own, _disown = (ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"Py_{way}Ref", ctypes.pythonapi)) for way in ("Inc", "Dec"))


def arguments_of(frame: FrameType) -> list[Any]:
    """Of a frame that is being entered. One that a closure uses comes in its cell."""
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & 0b1100).bit_count()  # *args, **kwargs
    return [value for value in operands(frame, slice(count)) if value is not NULL]


# Turning the trace function on and off.

Tracer = Callable[[FrameType, str, Any], Any]


@contextlib.contextmanager
def tracing(on_call: Tracer | None) -> Iterator[None]:
    previous, frame = sys.gettrace(), sys._getframe()
    frame.f_trace_opcodes = True  # Python 3.12 announces instructions only if some frame has asked before.
    del frame
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def follow(frame: FrameType, tracer: Tracer, instructions: bool) -> Tracer:
    frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = tracer, False, instructions
    return tracer


class KeepTracing:
    """CPython turns tracing off when a trace function raises, and then drops the frame's. This one turns it on again.

    So `finally` blocks and handlers are seen as well.
    """

    def __init__(self, frame: FrameType) -> None:
        self.frame, self.on_call, self.tracer = frame, sys.gettrace(), frame.f_trace
        frame.f_trace = self  # type: ignore[assignment]

    def __del__(self) -> None:
        sys.settrace(self.on_call)
        self.frame.f_trace = self.tracer


_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_pause, _resume = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{verb}Tracing", ctypes.pythonapi))
    for verb in ("Enter", "Leave")
)


def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Calls at full speed. `sys.settrace(None)` would have newer Pythons rewrite all running code."""
    state = _thread_state()
    _pause(state)
    try:
        return function(*args)
    finally:
        _resume(state)
