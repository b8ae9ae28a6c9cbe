"""A pipeline's checkpoint is that of the whole model: its stages' descriptions are merged, and narrowed on loading."""

from collections.abc import Collection
from typing import Any

from zfx.checkpoint.errors import some
from zfx.errors import OptionError

Description = dict[str, Any]
BY_NAME = ("parameters", "aliases", "quantized", "left_out", "tensors")


def merged(places: list[Description]) -> Description:
    """Of what each place in the pipeline holds. Its "optimizer" lists pairs of a description and the stages in it."""
    whole = dict(places[0])
    for key in BY_NAME:
        whole[key] = {}
        for place in places:
            whole[key] |= {name: entry for name, entry in place[key].items() if name not in whole[key]}
    whole["frozen"] = [name for place in places for name in place["frozen"]]
    optimizers: list[tuple[Description, set[int]]] = []
    for optimizer, stages in (pair for place in places for pair in place["optimizer"]):
        same = (pair for pair in optimizers if pair[0]["kind"] == optimizer["kind"] and pair[1].isdisjoint(stages))
        if (earlier := next(same, None)) is None:
            optimizers.append((optimizer, set(stages)))
        else:
            _add(earlier[0], optimizer)
            earlier[1].update(stages)
    whole["optimizer"] = [each for each, _ in optimizers] if len(optimizers) != 1 else optimizers[0][0]
    whole["optimizer"] = whole["optimizer"] or None
    return {key: value for key, value in whole.items() if value or key not in ("quantized", "left_out")}


def _add(whole: Description, part: Description) -> None:
    """Groups at the same position with the same options are one group."""
    if twice := sorted(names_in(whole) & names_in(part)):
        raise OptionError(f"Can't save {some(twice)} of several stages' optimizers: put it in the stage's module.")
    if whole["shared"] != part["shared"]:
        raise OptionError(f"Can't save the stages' {part['kind']} as one, since their state of no parameter differs.")
    groups = list(whole["groups"])
    for number, group in enumerate(part["groups"]):
        if number < len(whole["groups"]) and groups[number]["options"] == group["options"]:
            groups[number] = group | {"parameters": groups[number]["parameters"] + group["parameters"]}
        else:
            groups.append(group)
    whole.update(groups=groups, state=whole["state"] | part["state"])


def names_in(optimizer: Description) -> set[str]:
    return {name for group in optimizer["groups"] for name in group["parameters"]}


def narrowed(saved: Description, live: list[Collection[str]]) -> Description:
    """What concerns an optimizer with these groups. Each takes the options of the group that has its parameters."""
    own, groups = {name for names in live for name in names}, []
    for number, names in enumerate(live):
        homes = [group for group in saved["groups"] if not set(names).isdisjoint(group["parameters"])]
        home: Description = next(iter(homes or saved["groups"][number:]), {"parameters": [], "options": {}})
        groups.append(home | {"parameters": [name for name in home["parameters"] if homes and name in own]})
    return saved | {"groups": groups}
