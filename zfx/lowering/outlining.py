"""Compiles the lines of a phase, with a function for each stretch that belongs to one block.

Python's compiler is slow, and equal blocks give stretches that differ only in their names. So the first is compiled,
and the others get its bytecode with their own names.
"""

import builtins
import functools
import itertools
import linecache
import weakref
from collections.abc import Callable, Collection, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

MARK = "\0"
"""Stands on both sides of each name that may differ between blocks. No `repr` has one."""
PARAMETERS = "values, lent, tangents"
_SERIAL = itertools.count()


def marked(name: str) -> str:
    return f"{MARK}{name}{MARK}"


class Stretch(NamedTuple):
    lines: list[str]
    is_outlined: bool


class Procedure:
    """`variables` are assigned once. Any other marked name is global."""

    def __init__(self, name: str, stretches: Sequence[Stretch], variables: Collection[str]) -> None:
        self._filename = f"<zfx {name} {next(_SERIAL)}>"
        self._lines: list[str] = []
        self._compiled: dict[tuple[Any, ...], tuple[CodeType, list[str]]] = {}
        self._parts: list[CodeType] = []
        body = self._outline(name, stretches, variables)
        self._main = self._compile(name, f"parts, {PARAMETERS}", ["gradients = {}", *body])
        self.shapes = len(self._compiled)
        """How many functions went through Python's compiler."""
        self._compiled.clear()
        # Tracebacks show the generated line that failed.
        linecache.cache[self._filename] = (len(self.source), None, self._lines, self._filename)
        weakref.finalize(self, linecache.cache.pop, self._filename, None)

    @property
    def source(self) -> str:
        return "".join(self._lines)

    def bind(self, names: dict[str, Any]) -> Callable[..., Any]:
        """The functions aren't among their own globals, so dropping the result frees all of those at once."""
        names = names | {"__builtins__": vars(builtins)}  # C code that imports a module looks there.
        return functools.partial(FunctionType(self._main, names), [FunctionType(code, names) for code in self._parts])

    def _outline(self, name: str, stretches: Sequence[Stretch], variables: Collection[str]) -> list[str]:
        """Gives the lines that stay in the main function."""
        mentions = ("".join(stretch.lines).split(MARK)[1::2] for stretch in stretches)
        used = [list(filter(variables.__contains__, dict.fromkeys(names))) for names in mentions]
        last = {variable: place for place, names in enumerate(used) for variable in names}
        assigned: set[str] = set()
        body: list[str] = []
        for place, (stretch, names) in enumerate(zip(stretches, used, strict=True)):
            if stretch.is_outlined:
                taken = [variable for variable in names if variable in assigned]
                given = _listed([variable for variable in names if last[variable] > place and variable not in assigned])
                lines = [f"[{_listed(taken)}] = values; values.clear()", *stretch.lines, f"return [{given}]"]
                # The caller lets go of what the stretch is to free.
                dying = _listed([variable for variable in taken if last[variable] == place])
                body.append(f"values = [{_listed(taken)}]" + (f"; del {dying}" if dying else ""))
                body.append(f"[{given}] = parts[{len(self._parts)}]({PARAMETERS}, gradients)")
                self._parts.append(self._compile(f"{name}_{len(self._parts)}", f"{PARAMETERS}, gradients", lines))
            else:
                body += stretch.lines
            assigned.update(names)
        return body

    def _compile(self, name: str, parameters: str, lines: list[str]) -> CodeType:
        pieces = "\n    ".join([f"def {marked(name)}({parameters}):", *lines]).split(MARK)
        numbers = dict(zip(dict.fromkeys(pieces[1::2]), itertools.count()))
        shape, source = (*pieces[::2], *map(numbers.__getitem__, pieces[1::2])), "".join(pieces) + "\n"
        if shape not in self._compiled:
            constants = compile(source, self._filename, "exec").co_consts
            self._compiled[shape] = next(each for each in constants if isinstance(each, CodeType)), list(numbers)
        code, earlier = self._compiled[shape]
        own, first_line = dict(zip(earlier, numbers, strict=True)).get, len(self._lines) + 1
        self._lines += source.splitlines(keepends=True)
        return code.replace(
            co_name=name,
            co_qualname=name,
            co_firstlineno=first_line,
            co_names=tuple(map(own, code.co_names, code.co_names)),
            co_varnames=tuple(map(own, code.co_varnames, code.co_varnames)),
        )


def _listed(names: list[str]) -> str:
    return ", ".join(map(marked, names))
