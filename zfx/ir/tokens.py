"""Follows one index through ATen ops, and says whether an op treats its values independently.

The index is usually that of the tokens, but attention's heads work alike. An op that has no rule here mixes them.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from torch.fx import Node

from zfx import torch_private
from zfx.ir import ops
from zfx.ir.effects import draws_random_numbers, is_pointwise
from zfx.ir.graph import info, operands, value_of
from zfx.ir.sizes import ONE, Size, product, sizes_of
from zfx.ir.values import Value

NAMED = (ops.zeros, ops.loop, ops.joined, ops.summed, operator.getitem)


@dataclass(frozen=True)
class Axis:
    """Where the index lies in a tensor: `dims`, flattened in this order, are laid out as [outer, index, inner].

    So positions are `Axis((1,))` in [batch, length, width], and `Axis((0,), outer=batch)` once that is a matrix.
    """

    dims: tuple[int, ...]
    outer: Size = ONE
    inner: Size = ONE

    def length(self, value: Value) -> Size:
        sizes = sizes_of(value)
        length = product(sizes[dim] for dim in self.dims).divided_by(self.outer * self.inner)
        assert length is not None
        return length

    def part(self, value: Value, length: Size) -> list[Size]:
        """The shape that holds only `length` of the index's values."""
        last = {self.dims[-1]: self.outer * length * self.inner}
        return [last.get(dim, ONE if dim in self.dims else size) for dim, size in enumerate(sizes_of(value))]


class Partial(Enum):
    SUM = auto()
    """The whole result is the sum of those of the parts."""


class Split(NamedTuple):
    """How a node runs on a part of the index."""

    inputs: dict[Node, Axis]
    """The operands that are cut. It reads all others whole."""
    results: tuple[Axis | Partial | None, ...]
    """One for each tensor that it gives. None stands for one that can't be put together from its parts."""


def follow(node: Node, axis: Axis, through: Node | None = None, item: int = 0, rules: Any = None) -> Split | None:
    """`axis` is that of the operand `through`, or else of the node's result. None says that the node mixes."""
    if name_of(node) in RESHAPES:
        return _through_reshape(node, axis, through)
    rule = (rules or RULES).get(name_of(node)) or (_elementwise if is_pointwise(node) else None)
    if rule is None or draws_random_numbers(node.target, node.args, node.kwargs):
        return None
    labels = rule(node)
    return labels and _through_labels(node, labels, axis, through, item)


def name_of(node: Node) -> str:
    """The name that an ATen op shares with its overloads and its variant in place."""
    target: Any = node.target
    if getattr(target, "namespace", None) in ("aten", "zfx"):
        return target.overloadpacket.__name__.removesuffix("_")
    return target.__name__ if target in NAMED else ""


def arguments_of(node: Node) -> dict[str, Any]:
    """An ATen node's arguments by name, defaults included."""
    schema = torch_private.op_schema(node.target).arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def values_of(node: Node) -> tuple[Any, ...]:
    result = info(node).result
    return result if isinstance(result, tuple) else (result,)


# Reshapes keep the order of elements.

RESHAPES = {"view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "flatten", "unflatten"}


def _through_reshape(node: Node, axis: Axis, through: Node | None) -> Split | None:
    source = operands(node)[0]
    if value_of(source).dtype is not value_of(node).dtype:
        return None
    before, after = (source, node) if through else (node, source)
    other = _reshaped(axis, sizes_of(value_of(before)), sizes_of(value_of(after)))
    if other is None:
        return None
    return Split({source: axis}, (other,)) if through else Split({source: other}, (axis,))


def _reshaped(axis: Axis, before: list[Size], after: list[Size]) -> Axis | None:
    dims = [dim for dim in axis.dims if before[dim] != ONE]
    groups = _equal_runs(before, after)
    touched = [place for place, (run, _) in enumerate(groups) if not set(run).isdisjoint(dims)]
    sources, targets = ([dim for place in touched for dim in groups[place][side]] for side in (0, 1))
    if not targets:
        return None
    first, last = sources.index(dims[0]), sources.index(dims[-1])
    outer = axis.outer * product(before[dim] for dim in sources[:first])
    inner = axis.inner * product(before[dim] for dim in sources[last + 1 :])
    has_gaps = touched[-1] - touched[0] >= len(touched)
    if sources[first : last + 1] != dims or (has_gaps and outer * inner != ONE):
        return None
    while len(targets) > 1 and (rest := outer.divided_by(after[targets[0]])):
        outer, targets = rest, targets[1:]
    while len(targets) > 1 and (rest := inner.divided_by(after[targets[-1]])):
        inner, targets = rest, targets[:-1]
    return Axis(tuple(targets), outer, inner)


def _equal_runs(*shapes: list[Size]) -> list[tuple[list[int], list[int]]]:
    """Cuts two shapes into the shortest runs of dimensions that hold as many elements."""
    left = [[dim for dim, size in enumerate(shape) if size != ONE] for shape in shapes]
    runs: list[tuple[list[int], list[int]]] = []
    totals = [ONE, ONE]
    while any(left):
        if totals[0] == totals[1]:
            runs.append(([], []))
        side = int(not left[0] or (bool(left[1]) and totals[1].example < totals[0].example))
        runs[-1][side].append(dim := left[side].pop(0))
        totals[side] *= shapes[side][dim]
    return runs


# Other ops label their dimensions, as an einsum does. None labels one that can't be cut.

Row = Sequence[Hashable | None]


class Labels(NamedTuple):
    inputs: list[tuple[Any, Row]]
    results: Sequence[Row | None]
    summed: Row = ()
    """A result that lacks one of these is a sum over it."""
    shares: bool = False
    """Whether a group of values in one operand shares one in another, as query heads share a key."""


def _through_labels(node: Node, labels: Labels, axis: Axis, through: Node | None, item: int) -> Split | None:
    inputs = [(source, row) for source, row in labels.inputs if is_tensor(source)]
    known = next((row for source, row in inputs if source is through), None) if through else labels.results[item]
    if known is None:
        return None
    cut = [known[dim] for dim in axis.dims]
    if None in cut:
        return None
    sizes = sizes_of(value_of(through) if through else values_of(node)[item])
    whole = [sizes[dim] for dim in axis.dims]

    def axis_in(row: Row, value: Value) -> Axis | None:
        if not all(label in row for label in cut):
            return None
        dims, own = tuple(map(row.index, cut)), sizes_of(value)
        if [own[dim] for dim in dims] == whole:
            return Axis(dims, axis.outer, axis.inner)
        inner = (axis.inner * own[dims[-1]]).divided_by(whole[-1])
        return Axis(dims, ONE, inner) if labels.shares and inner and len(dims) == 1 and axis.outer == ONE else None

    found: dict[Node, Axis | None] = {}
    for source, row in inputs:
        own = axis_in(row, value_of(source))
        if (own is None and not set(row).isdisjoint(cut)) or found.setdefault(source, own) != own:
            return None
    results: list[Axis | Partial | None] = []
    for result, value in zip(labels.results, values_of(node), strict=True):
        is_sum = result is not None and set(result).isdisjoint(cut) and set(labels.summed).issuperset(cut)
        results.append(None if result is None or value is None else Partial.SUM if is_sum else axis_in(result, value))
    return Split({source: own for source, own in found.items() if own}, tuple(results)) if any(results) else None


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(info(argument).result, Value)


def rank_of(node: Any) -> int:
    return len(value_of(node).shape)


def _all_but(node: Any, *dims: int) -> list[int | None]:
    rank = rank_of(node)
    return [None if dim in dims or dim - rank in dims else dim for dim in range(rank)]


def _broadcast(source: Any, row: Row, result: Value) -> tuple[Any, Row]:
    """A dimension that is repeated has no label, so all parts read it whole."""
    if not is_tensor(source):
        return source, ()
    own, target = sizes_of(value_of(source)), sizes_of(result)
    start = len(target) - len(own)
    return source, [None if size == ONE != target[start + dim] else row[start + dim] for dim, size in enumerate(own)]


def _elementwise(node: Node) -> Labels:
    results = values_of(node)
    row = range(len(results[0].shape))
    return Labels([_broadcast(source, row, results[0]) for source in node.all_input_nodes], [row] * len(results))


def _constant(node: Node) -> Labels:
    return Labels([], [range(rank_of(node))])


def _matmul(node: Node) -> Labels:
    *bias, left, right = operands(node)
    batch = list(range(rank_of(node) - 2))
    row = [*batch, "row", "column"]
    inputs: list[tuple[Any, Row]] = [(left, [*batch, "row", "term"]), (right, [*batch, "term", "column"])]
    return Labels(inputs + [_broadcast(term, row, value_of(node)) for term in bias], [row], () if bias else ["term"])


def _quantized_matmul(node: Node) -> Labels | None:
    """LLM.int8() picks its outlier columns over all rows."""
    return None if arguments_of(node).get("threshold") else Labels([(node.args[0], ["row", None])], [["row", None]])


def _permutation(node: Node) -> Labels:
    source, *dims = operands(node)
    order = list(range(rank_of(source)))
    if name_of(node) == "permute":
        order = [order[dim] for dim in dims[0]]
    elif len(order) > 1:
        first, second = dims or (0, 1)
        order[first], order[second] = order[second], order[first]
    return Labels([(source, range(len(order)))], [order])


def _along(node: Node) -> Labels | None:
    """It mixes along `dim` alone, and all of its tensors have the same rank."""
    dim = arguments_of(node)["dim"]
    tensors = [source for source in node.all_input_nodes if is_tensor(source)]
    row = _all_but(tensors[0], dim)
    if any(rank_of(source) != len(row) for source in tensors):
        return None
    return Labels([(source, row) for source in tensors], [row] * len(values_of(node)))


def _slice(node: Node) -> Labels | None:
    takes_all = sizes_of(value_of(node)) == sizes_of(value_of(node.args[0]))
    return _elementwise(node) if takes_all else _along(node)


def _select(node: Node) -> Labels:
    source, dim = node.args[0], arguments_of(node)["dim"]
    row = _all_but(source if name_of(node) == "select" else node, dim)
    fewer = [label for label in row if label is not None]
    return Labels([(source, row)], [fewer]) if name_of(node) == "select" else Labels([(source, fewer)], [row])


def _pad(node: Node) -> Labels:
    source, amounts = operands(node)[:2]
    row = _all_but(source, *(-1 - place // 2 for place, amount in enumerate(amounts) if amount != 0))
    return Labels([(source, row)], [row])


def _reduction(node: Node) -> Labels:
    named = arguments_of(node)
    if "other" in named:
        return _elementwise(node)
    source, dims = node.args[0], named.get("dim")
    row = _all_but(source, *([dims] if isinstance(dims, int) else dims or range(rank_of(source))))
    result = row if named.get("keepdim") else [label for label in row if label is not None]
    summed = range(len(row)) if name_of(node) == "sum" else ()
    return Labels([(source, summed or row)], [result] * len(values_of(node)), summed)


def _layer_norm(node: Node) -> Labels:
    named = arguments_of(node)
    inner = len(named["normalized_shape"])
    row = _all_but(named["input"], *range(-inner, 0))
    inputs: list[tuple[Any, Row]] = [(named.get(name), row) for name in ("input", "grad_out", "mean", "rstd")]
    return Labels(inputs, [row, row[-inner:], row[-inner:]] if "grad_out" in named else [row] * 3, row)


def _embedding(node: Node) -> Labels:
    row = range(rank_of(node.args[1]))
    return Labels([(node.args[1], row)], [[*row, None]])


def _likelihood(node: Node) -> Labels | None:
    named = arguments_of(node)
    if named["reduction"] != 0 or rank_of(named["self"]) < 2:
        return None
    scores = _all_but(named["self"], 1)
    row = [scores[0], *scores[2:]]
    inputs: list[tuple[Any, Row]] = [(named["self"], scores), (named["target"], row), (named.get("grad_output"), row)]
    return Labels(inputs, [scores] if "grad_output" in named else [row, None])


def _attention(node: Node) -> Labels | None:
    """Along the batch and the heads. Its other results, such as the generator's state, can't be put together."""
    named = arguments_of(node)
    query = value_of(named["query"])
    batch = None if "borders" in named else "batch"  # Documents are numbered through all rows.

    def row(value: Any) -> Row | None:
        is_by_head = isinstance(value, Value) and len(value.shape) >= 3
        return [batch, "head", *[None] * (len(value.shape) - 2)] if is_by_head else None

    tensors = [source for source in node.all_input_nodes if is_tensor(source) and row(value_of(source))]
    if len(query.shape) != 4:
        return None
    masks = [source for source in tensors if source in (named.get("attn_mask"), named.get("attn_bias"))]
    inputs = [(source, row(value_of(source)) or ()) for source in tensors if source not in masks]
    inputs += [_broadcast(mask, row(query) or (), query) for mask in masks]
    return Labels(inputs, list(map(row, values_of(node))), shares=True)


ATTENTIONS = [
    f"_scaled_dot_product_{kernel}{suffix}"
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    for suffix in ("", "_backward")
]
CONSTANTS = {"zeros": 0, "ones": 0, "full": 0, "new_zeros": 1, "new_ones": 1, "new_full": 1}
"""They read no element of any tensor. Each comes with the position of its shape."""
SHAPES = CONSTANTS | {"expand": 1, "slice_backward": 1, "select_backward": 1}
"""The ops, besides reshapes, that are given the shape of their result, and where."""
RULES: dict[str, Callable[[Node], Labels | None]] = {
    name: rule
    for rule, names in {
        _elementwise: (
            "_to_copy clone contiguous detach alias expand masked_fill where zeros_like ones_like full_like gelu "
            "gelu_backward mish_backward elu_backward leaky_relu_backward softplus_backward hardtanh_backward "
            "hardswish hardswish_backward hardsigmoid_backward"
        ),
        _constant: " ".join(CONSTANTS),
        _matmul: "mm addmm bmm baddbmm",
        _quantized_matmul: "quantized_linear quantized_linear_backward",
        _permutation: "t transpose permute",
        _along: (
            "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum gather "
            "scatter scatter_add topk cat split split_with_sizes"
        ),
        _slice: "slice slice_backward",
        _select: "select select_backward",
        _pad: "constant_pad_nd",
        _reduction: "sum mean amax amin max min argmax argmin logsumexp any all var var_mean linalg_vector_norm",
        _layer_norm: "native_layer_norm native_layer_norm_backward",
        _embedding: "embedding",
        _likelihood: "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
        _attention: " ".join(ATTENTIONS),
    }.items()
    for name in names.split()
}
