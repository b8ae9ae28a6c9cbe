"""How a result was computed from the rounded mirror of one weight, so that an edit can have it exact.

Whether a read is for one rank's log or for `p.data[0] = p.data[1:].mean(0)` shows only later. All ranks take part in
an edit, so it gathers the weight and computes the value again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zfx.parameters import mirrors
from zfx.parameters.op_names import call_with

MOST_STEPS = 16


class Recipe(NamedTuple):
    weight: Any
    compute: Callable[[torch.Tensor], torch.Tensor]
    stamps: tuple[tuple[Any, tuple[int, int]], ...]
    """The tensors that `compute` reads, which must not change."""
    steps: int = 0

    @staticmethod
    def reading(weight: Any, view_of: Callable[[torch.Tensor], torch.Tensor]) -> "Recipe":
        weight = mirrors.source_of(weight)
        return Recipe(weight, view_of, ((weight, mirrors.stamp_of(weight)),))

    def holds(self) -> bool:
        return all(mirrors.stamp_of(tensor) == stamp for tensor, stamp in self.stamps)


def recipe_in(tensor: Any) -> Recipe | None:
    recipe, version = mirrors.notes(tensor).get("recipe", (None, 0))
    return recipe if recipe is not None and version == mirrors.version_of(tensor) and recipe.holds() else None


def attach_recipe(tensor: Any, recipe: Recipe | None) -> None:
    mirrors.note(tensor, recipe=(recipe, mirrors.version_of(tensor)))


def combine(
    func: Any, args: tuple, kwargs: dict[str, Any], recipes: dict[int, Recipe], others: dict[int, torch.Tensor]
) -> Recipe | None:
    """The recipe of a call whose tensors, by their ids, either have recipes or are given as plain ones."""
    if len({id(recipe.weight) for recipe in recipes.values()}) != 1 or any(t.is_inference() for t in others.values()):
        return None
    steps = 1 + sum(recipe.steps for recipe in recipes.values())
    if steps > MOST_STEPS:
        return None
    marks = {key: object() for key in (*recipes, *others)}  # The call must not keep its operands alive.
    args, kwargs = call_with(marks, lambda *args, **kwargs: (args, kwargs), args, kwargs)
    plain = {key: tensor.detach() for key, tensor in others.items()}

    def compute(whole: torch.Tensor) -> torch.Tensor:
        operands = plain | {key: recipe.compute(whole).clone() for key, recipe in recipes.items()}
        return call_with({id(marks[key]): tensor for key, tensor in operands.items()}, func, args, kwargs)

    stamps = functools.reduce(tuple.__add__, (recipe.stamps for recipe in recipes.values()))
    stamps += tuple((tensor, mirrors.stamp_of(tensor)) for tensor in plain.values())
    return Recipe(next(iter(recipes.values())).weight, compute, stamps, steps)
