"""Where it matters how a tensor lies in memory. The graph has no strides, and a loop lays its results out by rows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, draws_random_numbers, is_pointwise, written_by
from zfx.ir.graph import info, operands, tensors_in, value_of
from zfx.ir.tokens import ATTENTIONS, CONSTANTS, RESHAPES, name_of

aten = torch.ops.aten
MAKE_CONTIGUOUS = {
    *CONSTANTS,
    *("mm", "addmm", "bmm", "baddbmm", "quantized_linear", "quantized_linear_backward", "embedding"),
    *("_grouped_mm", "contiguous"),
    *("native_layer_norm", "native_layer_norm_backward", "_softmax", "_safe_softmax", "_log_softmax"),
}
KEEP_CONTIGUOUS = {*RESHAPES, "getitem", "_to_copy", "clone", "detach", "alias", "gelu", "bernoulli"}
KEEP_CONTIGUOUS |= {"empty_like", "zeros_like"}
TRUST_STRIDES = (
    "as_strided",
    "native_group_norm",
    "native_batch_norm_backward",
    "cudnn_batch_norm",
    "mkldnn_rnn_layer",
    "_cudnn_rnn",
    "view_as_complex",
    "_cdist_",
    "_pdist_",
    "_embedding_bag",
    "_weight_norm_interface",
)
"""The starts of their names. Their wrappers call `contiguous()`, which a trace lacks where it did nothing."""
CONTIGUOUS_OPERANDS = {"native_layer_norm_backward": (3, 4), "nll_loss2d_backward": (1,)}
"""Ops that may be in a loop, and whose kernels take these to be as forward's wrote them."""


def _makes_contiguous(node: Node) -> bool:
    is_asked = node.kwargs.get("memory_format") is torch.contiguous_format
    return is_asked or name_of(node) in MAKE_CONTIGUOUS or node.target in (ops.loop, ops.tangent)


def _laid_out_like(node: Node) -> list[Node]:
    """The operands whose strides may decide those of the result."""
    is_new = _makes_contiguous(node) or name_of(node).startswith("new_")
    return [] if is_new else written_by(node) or node.all_input_nodes


def _shapes(node: Node) -> list[tuple[object, ...]]:
    return [value.symbolic_shape or value.shape for value in tensors_in(info(node).result)]


def _is_thin(node: Node) -> bool:
    """Whether it has at most one dimension to order."""
    return all(sum(str(size) != "1" for size in shape) <= 1 for shape in _shapes(node))


def known_contiguous(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        keeps = name_of(node) in KEEP_CONTIGUOUS or is_pointwise(node) or node.target is ops.reached
        keeps = keeps and node.kwargs.get("memory_format") in (None, torch.preserve_format)
        sources = [source for source in _laid_out_like(node) if not _is_thin(source)] if keeps else []
        if sources and _shapes(sources[0]) == _shapes(node):
            sources = sources[:1]  # It leaves no order open for the others.
        if _is_thin(node) or _makes_contiguous(node) or (keeps and found.issuperset(sources)):
            found.add(node)
    return found


def with_observed_strides(nodes: list[Node], aliases: Aliases) -> set[Node]:
    """Other strides in one of these could make a later op fail, or give other values."""
    found: set[Node] = set()
    attended: set[Node] = set()  # Their last dimension has to stay innermost, as a loop leaves it.
    for node in reversed(nodes):
        found.update(operands(node)[place] for place in CONTIGUOUS_OPERANDS.get(name_of(node), ()))
        if node.op == "call_function" and _observes(node, aliases):
            found.update(node.all_input_nodes)
        elif name_of(node) in ATTENTIONS or node.target is ops.replay:
            attended.update(node.all_input_nodes)
        elif node in found or (node in attended and _moves_last(node)):
            found.update(_laid_out_like(node))
        elif node in attended:
            attended.update(_laid_out_like(node))
    return found


def _moves_last(node: Node) -> bool:
    if name_of(node) not in ("t", "transpose", "permute") or (rank := len(value_of(node).shape)) < 2:
        return False
    last = (-1, rank - 1)
    if name_of(node) == "permute":
        return operands(node)[1][-1] not in last
    return any(dim in last for dim in operands(node)[1:] or (0, 1))


def _observes(node: Node, aliases: Aliases) -> bool:
    if node.target is ops.replay or draws_random_numbers(node.target, node.args, node.kwargs):
        # They fill memory in order, and a checkpoint has to draw the same mask again.
        op: Any = operands(node)[1] if node.target is ops.replay else node.target
        return op.__name__.partition(".")[0] not in ATTENTIONS
    if node.target is aten.view.default:  # One that nothing writes through can be a reshape.
        return not aliases.is_stable(node)
    return node.target is aten.view.dtype or name_of(node).startswith(TRUST_STRIDES)
