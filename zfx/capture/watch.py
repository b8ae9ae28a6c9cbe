"""Watches each instruction of the Python code that runs during a trace.

Whatever that code reads or calls is guarded, or known to be pure, or ends the trace.
"""

import contextlib
import functools
import gc
import inspect
import signal
import sys
import types
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from zfx import torch_private
from zfx.capture import bytecode
from zfx.capture.bytecode import NULL, Action, Step
from zfx.capture.calls import Calls
from zfx.capture.fakes import Fake
from zfx.capture.guards import ABSENT, Guard, Guards, Key, same
from zfx.capture.identity import parameter_for
from zfx.capture.interception import Entry, Interception
from zfx.capture.kinds import COPIED, Kind, kind_of
from zfx.capture.numbers import SYMBOLIC
from zfx.capture.reads import Reads
from zfx.capture.recorder import Recorder
from zfx.capture.symbolic_calls import SymbolicCalls
from zfx.capture.tensor_uses import JUDGED_LATER, TensorUses, description, is_tensor
from zfx.capture.trust import Trust, trust_in
from zfx.capture.untraceable import Untraceable, first_line, is_zfx_file

INSPECT = (Action.ATTRIBUTE, Action.IDENTITY, Action.OPERATE, Action.CONTAINS, Action.ITEM)
DIVISIONS = ("/", "//", "%")
FLOOR_DIVISIONS = {
    getattr(c, n).__code__ for c in (torch.SymInt, torch.SymFloat) for n in ("__floordiv__", "__rfloordiv__")
}
SIZE_AS_TEXT = {cls.__repr__.__code__ for cls in (torch.SymInt, torch.SymFloat, torch.SymBool)}


def _call(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """This one frame of zfx's is watched, so that a forward is treated like any other call."""
    return function(*args, **kwargs)


def _isinstance(example: Any, symbol: Any, classes: Any) -> bool:
    """A symbol passes for the int or float that it stands for."""
    return _call(isinstance, (example, classes), {})


def _caller(frame: FrameType) -> FrameType | None:
    """Not the mode of a default device, which stands between two frames and only passes the call on."""
    caller = frame.f_back
    return caller.f_back if caller is not None and caller.f_code is torch_private.DEVICE_MODE else caller


def _warning_filters() -> tuple[Any, ...]:
    return tuple(warnings.filters)


def _signal_handlers() -> set[CodeType | None]:
    codes = set()
    for handler in map(signal.getsignal, signal.valid_signals()):
        while isinstance(handler, functools.partial):
            handler = handler.func
        codes.add(getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None))
    return codes


class Watch:
    def __init__(self, interception: Interception, weights: Container[int], recorder: Recorder) -> None:
        self.guards = Guards()
        self.reads = Reads(self.guards, self._on_old_tensor)
        self.tensors = TensorUses(self.reads)
        self.calls = Calls(self.reads, self.tensors, interception, recorder.fakes.derived.example)
        self.failure: Untraceable | None = None
        """The first refusal, in case the model catches it."""
        self._weights, self._derived = weights, recorder.fakes.derived
        self._symbolic_calls = SymbolicCalls(recorder) if recorder.fakes.mode.shape_env is not None else None
        self.place_assumptions = self._derived.place_assumptions
        self._new_cells: dict[int, types.CellType] = {}
        self._ran_in_forward: set[CodeType] = set()
        self._operands: list[Any] = []
        """Of the running instruction."""
        self._passes_id = False
        self._sealed: contextlib.ExitStack | None = None
        self._handlers = _signal_handlers()
        self._handler_names = {code.co_name for code in self._handlers if code}

    @contextlib.contextmanager
    def active(self, passed: Iterable[Any] = ()) -> Iterator[None]:
        """`passed` are the objects among the call's arguments that aren't copied."""
        for value in passed:
            self.reads.know(value, "an argument")
        if not bytecode.IS_SUPPORTED:
            raise Untraceable(f"can't be traced on this Python ({sys.version.split()[0]}), whose bytecode is unknown")
        # Finalizers and the collector's callbacks would pass for the model's code.
        collects = gc.isenabled()
        gc.disable()
        try:
            with bytecode.tracing(self._on_call):
                yield
        finally:
            self._operands = []
            if collects:
                gc.enable()

    def run_forward(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        bytecode.untraced(self.guard_forward, entry)
        return _call(entry.__wrapped__, args, kwargs)

    def guard_forward(self, entry: Entry) -> None:
        self.reads.name(entry.module, entry.name)
        self.reads.know(entry.own_forward, f"{entry.name}.forward")
        self.reads.class_attribute(self.reads.class_of(entry.module), "forward")
        if entry.interception.formats:  # Which forward a quantized layer runs depends on its weight.
            self.reads.item(torch_private.parameter_dict(entry.module), "weight", entry.name)

    def take_over(self, other: "Watch", found: Iterable[tuple[Key, Guard]]) -> bool:
        """Adds copies of the guards that another watch made. Fails at a place that this trace has changed."""
        guards = self.guards
        for key, guard in found:
            if (own := guards.places.get(key)) is None:
                own = guards.places[key] = guard
                self.reads.know(own.value, own.label)
            elif not same(own.value, guard.value):
                return False
            if guards.in_backward:
                guards.of_backward[key] = own
        for (function, args), answer in other.guards.answers.items():
            guards.ask(function, args, answer.label)
        self._ran_in_forward |= set() if guards.in_backward else other._ran_in_forward
        return True

    def _on_old_tensor(self, tensor: torch.Tensor, label: str) -> None:
        if id(parameter_for(tensor)) in self._weights or type(tensor) is Fake:
            return
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise Untraceable(f"uses {label}, a subclassed tensor ({type(tensor).__name__})")
        self.guards.add((id(tensor), description), (description, tensor), f"the shape or dtype of {label}")

    # Frames.

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._sealed is not None:
            return None
        code, caller = frame.f_code, _caller(frame)
        trust, from_watched = trust_in(code), caller is not None and type(caller.f_trace) is _Frame
        if code.co_name in self._handler_names and code in self._handlers:  # A code object is slow to hash.
            return self._seal(frame)
        if code is _call.__code__ or trust in (Trust.USER, Trust.LAYER):
            return self._follow(frame, trust)
        if from_watched and trust is not Trust.TRANSPARENT:
            if trust is Trust.UTILITY and not is_zfx_file(code.co_filename):
                return self._follow(frame, trust)
            self.observe(frame, self._enter_unwatched, frame, trust)
        return self._seal(frame, trust) if trust in (Trust.SEALED, Trust.IMPORT) else None

    def _follow(self, frame: FrameType, trust: Trust) -> Any:
        code, by_user = frame.f_code, trust is Trust.USER
        if not self.guards.in_backward:
            self._ran_in_forward.add(code)
        # A custom backward or a hook runs long after the guards are checked. Checkpointing runs in grad mode.
        runs_late = by_user and code not in self._ran_in_forward and not torch.is_grad_enabled()
        return bytecode.follow(frame, _Frame(self, bytecode.steps_of(code), by_user, runs_late), instructions=True)

    def _enter_unwatched(self, frame: FrameType, trust: Trust) -> None:
        code, arguments = frame.f_code, bytecode.arguments_of(frame)
        if code in SIZE_AS_TEXT:
            raise Untraceable("turns a size that varies into text")
        if code in FLOOR_DIVISIONS and any(isinstance(number, float | torch.SymFloat) for number in arguments):
            raise Untraceable("floor-divides floats that vary")  # torch rounds the quotient first, and Python doesn't.
        if code is torch.SymInt.__hash__.__code__:  # It raises a TypeError, which the code may catch.
            raise Untraceable("uses a number that varies as a key")
        if trust is Trust.UTILITY:  # zfx's own: a weight passes its ops on, and all else would act on the model.
            first = arguments[0] if arguments else None
            if not is_tensor(first) and not (isinstance(first, type) and issubclass(first, torch.Tensor)):
                trust = Trust.REFUSED
        if trust is Trust.REFUSED:
            raise Untraceable(f"calls {frame.f_globals.get('__name__')}.{code.co_name}()")
        if trust is not Trust.IMPORT and not code.co_flags & inspect.CO_GENERATOR:
            for value in arguments:
                self.reads.use(value.cell_contents if type(value) is types.CellType else value)
            if trust is Trust.PURE and code.co_varnames[:1] == ("self",) and not is_tensor(arguments[0]):
                self.reads.all_attributes(arguments[0])

    def _seal(self, frame: FrameType, trust: Trust = Trust.IMPORT) -> Any:
        self._sealed = contextlib.ExitStack()
        if trust is Trust.IMPORT:
            self._sealed.enter_context(torch_private.without_dispatch_modes())
        return bytecode.follow(frame, self._in_sealed, instructions=False)

    def _in_sealed(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return" and self._sealed is not None:
            self._sealed.close()
            self._sealed = None
            if type(argument) is torch.SymFloat:
                self.observe(frame, self._derived.seal, argument, self._operands)
        return self._in_sealed

    def observe(self, frame: FrameType, observer: Callable[..., Any], *args: Any) -> Any:
        """An error in an observer ends the trace as a refusal does. The code then fails eagerly, if it is to blame."""
        try:
            return observer(*args)
        except BaseException as error:
            bytecode.KeepTracing(frame)
            if not isinstance(error, Exception | Untraceable):
                raise
            if not isinstance(error, Untraceable):
                error = Untraceable(f"does what can't be guarded ({first_line(error)})", may_pass=True)
            self.failure = self.failure or error
            raise error from None

    # Instructions.

    def step(self, frame: FrameType, step: Step) -> bool:
        """Gives whether C code will look into the results of the Python code that the instruction runs."""
        action, reads, calls = step.action, self.reads, self.calls
        if action is Action.GLOBAL:
            self._global(frame, step.detail)
            return False
        self._operands = operands = bytecode.operands(frame, step.slots)
        if self.guards.by_user and action in INSPECT and step.detail not in JUDGED_LATER:
            self.tensors.inspected(operands)
        if action is Action.CONTAINS:
            self.tensors.look_for(*operands)
        elif action is Action.OPERATE and len(operands) == 2:
            self.tensors.compare(*operands)
            if step.detail in DIVISIONS and type(operands[1]) in SYMBOLIC and not is_tensor(operands[0]):
                bool(operands[1] != 0)  # Python would raise for zero, so the trace must assume it isn't.
        if action is Action.ATTRIBUTE:
            calls.attribute(operands[0], step.detail)
        elif action is Action.CALL or action is Action.CALL_UNPACKED:
            calls.has_closure = frame.f_code.co_freevars not in ((), ("__class__",))
            return self._call(frame, step, operands)
        elif action is Action.TEST:
            reads.length(operands[0])
        elif action is Action.SET_ATTRIBUTE:
            calls.set_attribute(operands[0], step.detail)
        elif action is Action.SUPER_ATTRIBUTE:
            owner = operands[0]
            reads.class_attribute(owner if isinstance(owner, type) else type(owner), step.detail, shadowed_too=True)
        elif action is Action.ITEM or action is Action.SET_ITEM:
            self._item(operands[0], operands[1], writes=action is Action.SET_ITEM)
        elif action is Action.CONTAINS and kind_of(type(operands[1])) in (Kind.DICT, Kind.OBJECT):
            reads.lookup(operands[1], operands[0])
        elif action is Action.IDENTITY:
            if self.guards.by_user:
                self._identity(*operands)
        elif action is Action.CELL:
            self._cell(operands[0], step.detail)
        elif action is Action.CLOSE_OVER:
            self._new_cells.update((id(cell), cell) for cell in operands if type(cell) is types.CellType)
        elif action is Action.IMPORT:
            self.guards.ask(sys.modules.get, (step.detail,), f"the module {step.detail}")
        elif action is Action.MATCH:
            if type(operands[0]) in SYMBOLIC:
                raise Untraceable("asks for the type of a size that varies")
            reads.all_attributes(operands[0])
        elif action is Action.UNKNOWN:
            raise Untraceable(f"uses a construct that can't be guarded ({step.detail})")
        else:
            for operand in operands:
                reads.use(operand, deep=action is Action.OPERATE or action is Action.CONTAINS)
            return action is not Action.ENTER
        return False

    def _global(self, frame: FrameType, name: str) -> None:
        if self.reads.item(frame.f_globals, name, "").value is ABSENT:
            self.reads.item(frame.f_builtins, name, "")

    def _identity(self, first: Any, second: Any) -> None:
        """Traced code gets fakes of a call's tensors, and copies of its containers."""
        has_state = type(first) is type(second) and kind_of(type(first)) in COPIED
        if has_state and (id(first) in self.reads.old) != (id(second) in self.reads.old):
            raise Untraceable("asks whether an object is one that it kept")
        if has_state and first is not second and {id(first), id(second)} <= self.reads.passed:
            raise Untraceable("asks whether two containers that it is passed are the same")
        self.tensors.identity(first, second)

    def _cell(self, cell: types.CellType, name: str) -> None:
        if id(cell) not in self._new_cells or id(cell) in self.reads.old:
            self.reads.cell(cell, name)

    def _item(self, container: Any, key: Any, writes: bool) -> None:
        if is_tensor(container):
            self.tensors.index(key)
            self.reads.use((container, key))
            return
        self.tensors.look_for(key, container)
        if writes:
            self.reads.change(container)
            self.reads.use(key)
        else:
            self.reads.lookup(container, key)

    def _call(self, frame: FrameType, step: Step, operands: list[Any]) -> bool:
        function, *args = (operand for operand in operands if operand is not NULL)
        if self._passes_id and function is dict.get and len(args) == 2:
            self.reads.look_up_id(*args)
        self._passes_id = function is id and step.feeds_call
        if function is warnings.warn:  # As by default, it shows once, and again when the filters change.
            self.guards.ask(_warning_filters, (), "the filters for warnings")
        if is_unpacked := step.action is Action.CALL_UNPACKED:
            self.reads.use(args[0], deep=False)
            args, keywords = list(args[0]) if isinstance(args[0], tuple | list) else [], dict(*args[1:])
        else:
            names = args.pop() if step.detail is None else step.detail
            count = len(args) - len(names)
            args, keywords = args[:count], dict(zip(names, args[count:], strict=True))
        if function is isinstance and self.guards.by_user and args and type(args[0]) in SYMBOLIC:
            replacement: Any = functools.partial(_isinstance, self._derived.example(args[0]))
            hands_over = False
        else:
            hands_over = self.calls.call(function, args, keywords) or (is_unpacked and not args)
            replacement = self._symbolic_calls and self._symbolic_calls.replacement(function, args, keywords)
        if replacement:
            bytecode.replace_operand(frame, step.slots.start + (operands[0] is NULL), replacement)
        return hands_over


class _Frame:
    """The trace function of one watched frame."""

    __slots__ = ("by_user", "hands_over", "runs_late", "steps", "watch")

    def __init__(self, watch: Watch, steps: dict[int, Step], by_user: bool, runs_late: bool) -> None:
        self.watch, self.steps, self.by_user, self.runs_late = watch, steps, by_user, runs_late
        self.hands_over = False

    def __call__(self, frame: FrameType, event: str, argument: Any) -> "_Frame":
        if event == "opcode":
            step = self.steps.get(frame.f_lasti)
            if step is not None:
                watch = self.watch
                watch.guards.by_user, watch.reads.only_code = self.by_user, self.runs_late
                if self.by_user:
                    watch.place_assumptions(watch.guards.site)
                    watch.guards.site = (frame.f_code, frame.f_lasti)
                self.hands_over = watch.observe(frame, watch.step, frame, step)
        elif event == "return" and argument is not None and (outer := _caller(frame)) is not None:
            caller = outer.f_trace
            if type(caller) is _Frame and caller.hands_over:
                self.watch.observe(frame, self.watch.reads.use, argument)
        return self
