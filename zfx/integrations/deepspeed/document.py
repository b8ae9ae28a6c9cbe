"""A config file or dict as plain data. Files are JSON, with the comments and trailing commas that DeepSpeed allows."""

import enum
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zfx.errors import OptionError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32

Source = Mapping[str, Any] | str | os.PathLike[str]

# Every alternative may end at the end of the text, so an unclosed string or comment is scanned only once.
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|(?P<comment>(?://|#)[^\n]*|/\*.*?(?P<closed>\*/|\Z))|\S', re.DOTALL)
_TOO_DEEP = f"is nested over {MAX_DEPTH} deep, which no DeepSpeed config is. Check that it is the right one."


class ConfigError(OptionError):
    """A DeepSpeed config that can't be used."""


class _Members(list[tuple[str, Any]]):
    """A JSON object as written, duplicates included."""


def source_name(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the DeepSpeed config"


def load_document(source: Source) -> dict[str, Any]:
    """A copy of the config, made of dicts and lists."""
    name = source_name(source)
    data = _parse(_read(name), name) if isinstance(source, str | os.PathLike) else source
    if not isinstance(data, Mapping | _Members):
        raise ConfigError(f"{name} must be a dict, or a file that holds one JSON object, not {type(data).__name__}.")
    return _plain(data, name, "", 1)


def _read(name: str) -> str:
    try:
        with Path(name).expanduser().open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"can't read {name}: {error.strerror}. Pass a dict or the path of a JSON file.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{name} is over 1 MB, which no DeepSpeed config is. Check that it is the right file.")
    try:
        # A stray byte in a comment is harmless, and one in a path reaches the file system as it was.
        text = raw.decode(json.detect_encoding(raw), errors="surrogateescape")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{name} is not text ({error.reason} at byte {error.start}). Save it as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text)


def _parse(text: str, name: str) -> Any:
    try:
        return json.loads(_strict_json(text, name), object_pairs_hook=_Members, parse_int=_integer)
    except json.JSONDecodeError as error:
        rest = text[error.pos : error.pos + 30].partition("\n")[0]
        found = f"at {rest!r}" if rest else "at the end of the line" if error.pos < len(text) else "at the end"
        raise ConfigError(
            f"{name}, line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')} {found}. "
            "JSON needs straight double quotes, a comma between entries, and true, false and null in lower case."
        ) from None


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 100 else float(digits)  # int() refuses very long numbers.


def _strict_json(text: str, name: str) -> str:
    """Comments, trailing commas and odd spaces become blanks, so that errors keep their line and column."""
    characters = [" " if character.isspace() and character != "\n" else character for character in text]
    depth, previous, open_comma = 0, "", None
    for token in _TOKEN.finditer(text):
        word, span = token[0], slice(*token.span())
        if token["comment"]:
            if token["closed"] == "":
                raise json.JSONDecodeError("Unclosed comment", text, token.start())
            characters[span] = re.sub(r".", " ", word)
            continue
        characters[span] = word
        if word in ("{", "["):
            depth += 1
            if depth > MAX_DEPTH:
                raise ConfigError(f"{name} {_TOO_DEEP}")
        elif word in ("}", "]"):
            depth -= 1
            if open_comma is not None:
                characters[open_comma] = " "
        open_comma = token.start() if word == "," and previous not in ("{", "[", ",") else None
        previous = word
    return "".join(characters)


def _plain(value: Any, name: str, path: str, depth: int) -> Any:
    if isinstance(value, enum.Enum):
        return _plain(value.value, name, path, depth)
    if not isinstance(value, Mapping | list | tuple):
        return value
    if depth > MAX_DEPTH:
        raise ConfigError(f"{name} {_TOO_DEEP}")
    if not isinstance(value, Mapping | _Members):
        return [_plain(item, name, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
    members = {}
    for key, member in value.items() if isinstance(value, Mapping) else value:
        key = key.value if isinstance(key, enum.Enum) else key
        member_path = f"{path}.{key}" if path else str(key)
        if str(key) in members:
            raise ConfigError(f"{name}: {member_path} is given twice. Keep one of them.")
        members[str(key)] = _plain(member, name, member_path, depth + 1)
    return members
