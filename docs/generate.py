"""Writes reference/python.md from the docstrings, so that the reference can be read without building the site."""

import inspect
import pkgutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import zfx.optim

PAGE = Path(__file__).parent / "reference" / "python.md"
WIDTH = 100
SECTIONS = {
    "Compiling": ["compile", "options.LossScale"],
    "Optimizers": [f"optim.{name}" for name in zfx.optim.__all__],
    "Pipelines": ["PipelineStage"],
    "Weights": ["gathered", "full_state_dict"],
    "Checkpoints": ["save", "load", "checkpoint.latest", "checkpoint.wait"],
    "Reports": ["metrics", "explain", "plan", "Report"],
    "Frameworks": ["hf.ZeroMixin", "hf.ZeroAccelerator", "lightning.ZeroStrategy"],
    "DeepSpeed": ["initialize", "init_distributed", "add_config_arguments", "zero.Init", "zero.GatheredParameters"],
    "Testing passes": [f"testing.{name}" for name in ("cases", "models", "check", "Case", "RandomModel", "Outcome")],
    "Errors": [
        *("errors.ZfxError", "errors.OptionError", "errors.CollectiveError", "budget.BudgetError"),
        *("checkpoint.CheckpointError", "testing.VerificationError", "testing.CheckFailure"),
    ],
}
WITH_MEMBERS = ("Report",)
HEADING = """\
# Python interface

<!-- Generated from the docstrings by docs/generate.py. Edit those, and run `make docs`. -->

These are available after `import zfx`, except that `zfx.budget` needs an import of its own.
[Options](options.md) describes the keywords of `zfx.compile`."""


def call(name: str, function: Any) -> str:
    """Without annotations, whose private aliases would tell a reader nothing."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    text = str(inspect.Signature(parameters))[1:-1]
    for parameter in parameters:
        if inspect.isfunction(parameter.default):
            text = text.replace(repr(parameter.default), parameter.default.__name__)
    text = text.replace("<factory>", "{}").replace("'", '"')  # ruff formats the page too
    if len(name) + len(text) + 2 <= WIDTH:
        return f"{name}({text})"
    return f"{name}(\n" + "".join(f"    {part},\n" for part in text.split(", ")) + ")"


def docstring(name: str, thing: Any) -> str:
    if not thing.__doc__ or thing.__doc__.startswith(f"{name.rpartition('.')[2]}("):  # as dataclasses make one
        raise SystemExit(f"{name} is public, and needs a docstring.")
    return inspect.cleandoc(thing.__doc__)


def members(owner: type) -> Iterator[str]:
    for name, member in vars(owner).items():
        if not name.startswith("_"):
            label = name if isinstance(member, property | cached_property) else call(name, member)
            yield f"| `{label}` | {' '.join(docstring(name, member).split())} |"


def entry(path: str) -> Iterator[str]:
    name = f"zfx.{path}"
    thing = pkgutil.resolve_name(name)
    yield f"### {name}"
    if isinstance(thing, type) and issubclass(thing, Exception):
        yield f"{docstring(name, thing)} A subclass of `{'` and `'.join(base.__name__ for base in thing.__bases__)}`."
    elif path in WITH_MEMBERS:
        yield docstring(name, thing)
        yield "\n".join(["| Member | Meaning |", "|---|---|", *members(thing)])
    else:
        yield f"```py\n{call(name, thing)}\n```"
        yield docstring(name, thing)


def page() -> str:
    blocks = [HEADING]
    for title, paths in SECTIONS.items():
        blocks += [f"## {title}", *(block for path in paths for block in entry(path))]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
