"""Hooks that only make a tensor require a gradient.

Switching checkpointing on adds one to the embeddings, and trainers that generate do so at every step. Several in a row
do what one does, so a guard on a module's hooks counts them as one.
"""

import collections
import dis
import functools
import types
from typing import Any

from zfx.capture.guards import contents, put_contents

_MOVES = ("RESUME", "LOAD_FAST", "LOAD_METHOD", "LOAD_ATTR", "LOAD_CONST", "PRECALL", "CALL", "POP_TOP", "RETURN_")


@functools.lru_cache(maxsize=256)
def _only_marks(code: types.CodeType) -> bool:
    """Whether it is `output.requires_grad_(True)` and no more."""
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    constants = [value for value in code.co_consts if type(value) is not str]
    is_plain = code.co_names == ("requires_grad_",) and all(value is None or value is True for value in constants)
    return (
        is_plain
        and all(name.startswith(_MOVES) for name in names)
        and names.count("CALL") == names.count("POP_TOP") == 1
    )


def _is_mark(hook: Any) -> bool:
    return type(hook) is types.FunctionType and _only_marks(hook.__code__)


def has_marks(container: Any) -> bool:
    return type(container) is collections.OrderedDict and any(map(_is_mark, container.values()))


class _Hooks(tuple[Any, ...]):
    exact: tuple[Any, ...]


def distinct_hooks(hooks: dict[Any, Any]) -> tuple[Any, ...]:
    parts: list[Any] = []
    for key, hook in hooks.items():
        if not _is_mark(hook):
            parts += (key, hook)
        elif not parts or parts[-1] is not hook.__code__:
            parts.append(hook.__code__)
    found = _Hooks(parts)
    found.exact = contents(hooks)
    return found


def put_hooks(hooks: dict[Any, Any], found: _Hooks) -> None:
    put_contents(hooks, found.exact)
