"""Lets a GPU's masked attention run on each packed document alone, if that is what its mask turns out to describe."""

import math
import operator
from collections import Counter, defaultdict

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.documents import FIELDS, FIND_DOCUMENTS, TWINS
from zfx.ir.effects import Aliases, is_pure, is_view, written_by
from zfx.ir.graph import Cursor, add_item, find, info, mapped_operands, operands, phase_of, substitute, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.roofline import LAUNCHES_TO_READ_A_COUNT, flops_of
from zfx.ir.setting import Setting
from zfx.ir.sizes import Size, sizes_of, with_shape
from zfx.ir.tokens import arguments_of, name_of
from zfx.ir.values import Phase, Tier, Value

WIDTHS = {*range(8, 193, 8), *range(232, 257, 8)}  # of the heads for which flash attention has a backward on any GPU
Contents = tuple[Node, int]
"""A tensor, and how often it has been changed in place."""


@declare(needs=Property.PRUNED, optional=True)
def documents(graph: Graph, setting: Setting) -> Graph:
    attentions = [node for node in find(graph, *TWINS) if _suits_flash(node)]
    if not attentions:
        return graph
    backwards = [node for node in attentions if name_of(node).endswith("backward")]
    sharing: dict[tuple[Contents, Size], list[Node]] = defaultdict(list)
    for node, mask in _masks_read(graph, {*attentions} - {*backwards}).items():
        sharing[mask, sizes_of(value_of(operands(node)[0]))[0]].append(node)
    for nodes in sharing.values():
        reading = _read_mask([node for node in nodes if phase_of(node) is Phase.FORWARD], setting)
        for node in nodes if reading else ():
            _give(node, reading)
    for node in backwards:
        maker = arguments_of(node)["logsumexp"]
        while maker.target is operator.getitem or is_view(maker):
            maker = operands(maker)[0]
        if maker.target in TWINS.values():
            _give(node, {name: maker.kwargs[name] for name in ("borders", "packing")})
    return graph


def _suits_flash(node: Node) -> bool:
    named = arguments_of(node)
    if named["attn_bias"] is None or named["dropout_p"] or named["is_causal"]:
        return False
    query, key, value, mask = (sizes_of(value_of(named[name])) for name in ("query", "key", "value", "attn_bias"))
    is_square = key == value and key[::2] == query[::2] and mask[-2:] == [query[2]] * 2
    has_kernel = value_of(named["query"]).dtype.itemsize == 2 and key[3] == query[3] and key[3].expression in WIDTHS
    return is_square and has_kernel and not named.get("grad_input_mask", [False])[-1]


def _read_mask(attentions: list[Node], setting: Setting) -> dict[str, Node]:
    """Depends on forward alone, since any backward may follow."""
    if not attentions:
        return {}
    named, cost = arguments_of(attentions[0]), setting.cost
    rows, _, length, _ = sizes_of(value_of(named["query"]))
    scores = rows * length * length
    share = sum(map(flops_of, attentions)) / cost.flops_16bit / (LAUNCHES_TO_READ_A_COUNT * cost.launch_seconds)
    if not share or (share < 1 and scores.is_fixed):
        return {}
    tokens = rows * length
    results = tuple(
        with_shape(Value((), torch.int32, tier=tier), [Size(tokens.expression + more, tokens.example + more)])
        for tier, more in ((Tier.DEVICE, 1), (Tier.CPU, 1 + FIELDS))
    )
    cursor, fewest = Cursor.before(attentions[0]), math.ceil(scores.example / share)
    found = cursor.add(FIND_DOCUMENTS, named["attn_bias"], named["query"], fewest, result=results)
    reading = {name: add_item(cursor, found, index) for index, name in enumerate(("borders", "packing"))}
    (end,) = find(found.graph, ops.results)
    end.update_arg(1, sorted([*operands(end)[1], *reading.values()]))
    return reading


def _give(node: Node, reading: dict[str, Node]) -> None:
    twin = Cursor.before(node).add(TWINS[node.target], *node.args, result=info(node).result, **node.kwargs, **reading)
    substitute(node, twin)


def _masks_read(graph: Graph, attentions: set[Node]) -> dict[Node, Contents]:
    """Equal where the masks are, also if a checkpoint makes them again."""
    aliases, masks = Aliases(graph), {}
    writes: Counter[Node] = Counter()
    first: dict[str, Node] = {}
    originals: dict[Node, Node] = {}

    def contents(node: Node) -> Contents:
        return originals.get(node, node), writes[aliases.root(node)]

    for node in graph.nodes:
        if node in attentions:
            masks[node] = contents(arguments_of(node)["attn_bias"])
        elif (is_pure(node) or node.target is ops.size) and node not in aliases.changed:
            originals[node] = first.setdefault(repr((node.target, mapped_operands(node, contents))), node)
        writes.update(map(aliases.root, written_by(node)))
    return masks
