"""A config's keys, checked against the table of keys, with a record of which ones were used."""

import difflib
import json
import math
from collections.abc import Mapping
from typing import Any

from zfx.integrations.deepspeed import keys
from zfx.integrations.deepspeed.document import ConfigError
from zfx.integrations.deepspeed.values import AUTO, anything, boolean, is_auto


def shown(value: Any) -> str:
    spelling = json.dumps(value, default=str, ensure_ascii=False)
    return spelling if len(spelling) <= 60 else f"{spelling[:57]}..."


def _agree(left: Any, right: Any) -> bool:
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(_agree, left, right))
    if isinstance(left, tuple):  # A rate for each parameter group.
        return all(_agree(rate, right) for rate in left)
    return math.isclose(left, right, rel_tol=1e-9)


class Entries:
    """Values by dotted path. A key that nothing takes is reported as having no effect, so none is lost silently."""

    def __init__(self, document: Mapping[str, Any], name: str) -> None:
        self.name = name
        self._problems: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._untaken: dict[str, None] = {}
        self._written: dict[str, str] = {}
        self._misspelt: list[str] = []
        self._lost: list[str] = []
        self._add_section(document, "", "")

    def peek(self, path: str) -> Any:
        """The value as given, which may be "auto", or None."""
        return self._values.get(path)

    def accept(self, *paths: str) -> None:
        """Count these keys as honoured."""
        for path in paths:
            self._untaken.pop(self._written.get(path, path), None)

    def take(self, path: str, default: Any = None, *, auto: Any = None) -> Any:
        """The key's value: `default` when it is absent, and `auto` when it is "auto"."""
        self.accept(path)
        value = self.peek(path)
        if value == AUTO:
            value = auto
            if value is None:
                self.reject(path, 'is "auto", and nothing here resolves it. Write a value, or remove the key.')
        return default if value is None else value

    def match(self, path: str, argument: str, expected: Any, default: Any = None) -> Any:
        """As `take`, for a key that must agree with a Trainer's `argument`. `expected` is None without one."""
        value = self.take(path, default, auto=expected)
        if expected is None or value is None or _agree(value, expected):
            return value
        if self.peek(path) is None:
            self.lose(f'{path} is absent, so it is {shown(value)}, but {argument} is {shown(expected)}. Write "auto".')
        else:
            self.reject(path, f'is {shown(value)}, but the Trainer\'s {argument} is {shown(expected)}. Write "auto".')
        return value

    def lose(self, what: str) -> None:
        """Note a Trainer argument that the config overrides without saying so."""
        self._lost.append(what)

    def reject(self, path: str, problem: str) -> None:
        """Only a key's first problem is kept, since the others follow from it."""
        self._problems.setdefault(self._written.get(path, path), problem)

    def finish(self) -> tuple[str, ...]:
        """Raise every problem at once, or return the warnings."""
        problems = [f"{key} {problem}" for key, problem in self._problems.items()]
        if len(problems) == 1:
            raise ConfigError(f"{self.name}: {problems[0]}")
        if problems:
            raise ConfigError("\n  ".join([f"{self.name} has {len(problems)} problems:", *problems]))
        warnings = list(self._misspelt)
        if self._lost:
            warnings.append("\n  ".join(["some of the Trainer's arguments are not used:", *self._lost]))
        if self._untaken:
            warnings.append(f"these keys have no effect in zfx: {', '.join(self._untaken)}")
        return tuple(f"{self.name}: {warning}" for warning in warnings)

    def _add_section(self, section: Mapping[str, Any], prefix: str, written_prefix: str) -> None:
        for key, value in section.items():
            path, written = keys.RENAMED.get(prefix + key, prefix + key), written_prefix + key
            if "." in key or path not in keys.KNOWN:
                self._add_unknown(prefix, key, written)
            elif value is not None:
                try:
                    self._add(path, written, value)
                except ValueError as expected:
                    self._problems[written] = f"is {shown(value)}. Write {expected}."

    def _add(self, path: str, written: str, value: Any) -> None:
        if path in keys.SECTIONS and isinstance(value, dict):
            self._add_section(value, f"{path}.", f"{written}.")
        elif path in keys.SECTIONS and not (path in keys.SWITCHES and isinstance(value, bool)):
            example = next(key for key in keys.HONOURED if key.startswith(f"{path}.")).removeprefix(f"{path}.")
            raise ValueError(f'an object, such as {{"{example.partition(".")[0]}": ...}}')
        elif path in keys.SWITCHES:
            if boolean(value):
                self._store(*keys.SWITCHES[path], written)
        elif path in keys.REFUSED:
            refusal = keys.REFUSED[path]
            if not is_auto(value) and refusal.is_on(value):
                reason = "which zfx lacks, and ignoring it would change the training"
                self.reject(written, f"is {shown(value)}, {reason}. {refusal.remedy}.")
        else:
            kind = keys.HONOURED.get(path) or keys.NO_EFFECT.get(path, anything)
            self._store(path, AUTO if is_auto(value) else kind(value), written)

    def _store(self, path: str, value: Any, written: str) -> None:
        if path not in self._values:
            self._values[path], self._written[path], self._untaken[written] = value, written, None
        elif self._values[path] != value:
            self.reject(path, f"and {written} are the same setting, and they disagree. Keep one of them.")

    def _add_unknown(self, prefix: str, key: str, written: str) -> None:
        meant = None if key.startswith("_") else _nearest_key(prefix, key)
        if meant is None:
            self._untaken[written] = None
        elif meant == written:
            self._misspelt.append(f"{written} is ignored. Write it as nested objects, without dots.")
        else:
            self._misspelt.append(f"{written} is not a known key, and is ignored. Did you mean {meant}?")


def _nearest_key(prefix: str, key: str) -> str | None:
    """The same name in this section, else in another one, else a similar name, looked for in the same order."""
    if prefix + key in keys.KNOWN:
        return prefix + key
    everywhere = {path.rpartition(".")[2]: path for path in sorted(keys.KNOWN, key=len, reverse=True)}
    siblings = {name: prefix + name for name in everywhere if prefix + name in keys.KNOWN}
    for names, cutoff in ((siblings, 1.0), (everywhere, 1.0), (siblings, 0.72), (everywhere, 0.85)):
        for name in difflib.get_close_matches(key.strip().lower()[:100], names, n=1, cutoff=cutoff):
            return names[name]
    return None
