"""Rewrites of nll_loss for running in tiles."""

import torch
from torch.fx import Graph, Node

from zfx.ir.effects import is_view, remove_dead_code
from zfx.ir.graph import Cursor, add_item, annotate, find, operands, substitute, value_of
from zfx.ir.sizes import ONE, sizes_of
from zfx.ir.tokens import arguments_of
from zfx.passes.memory.shaping import Shaper

aten = torch.ops.aten
FORWARDS = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
LIKELIHOODS = (*FORWARDS, aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
NONE, MEAN, SUM = range(3)


def reduce_outside(graph: Graph, fewest_classes: int) -> None:
    """Makes it give a number for each token, which other ops sum. Only then does it not mix tokens."""
    nodes = [node for node in find(graph, *LIKELIHOODS) if _classes(node) >= max(fewest_classes, 1)]
    for node in nodes:
        (_forward if node.target in FORWARDS else _backward)(node)


def _classes(node: Node) -> int:
    shape = value_of(arguments_of(node)["self"]).shape
    return shape[1] if len(shape) > 1 else 0


def _classes_and_weights(shaper: Shaper, labels: Node, weight: Node | None, ignored: int) -> tuple[Node, Node]:
    """An ignored token has the class 0 and no weight."""
    counts = shaper.add(aten.ne.Scalar, labels, ignored, result=value_of(labels).but(dtype=torch.bool))
    classes = shaper.like(aten.mul.Tensor, shaper.cast(labels, torch.int64), counts)
    if weight is None:
        return classes, counts
    weights = shaper.add(
        aten.index.Tensor, weight, [classes], result=value_of(labels).but(dtype=value_of(weight).dtype)
    )
    return classes, shaper.like(aten.mul.Tensor, weights, counts)


def _forward(node: Node) -> None:
    scores, labels, weight, reduction, ignored = operands(node)
    items = {operands(user)[1]: user for user in node.users}
    shaper, dtype = Shaper(Cursor.before(node)), value_of(scores).dtype
    each = value_of(labels).but(dtype=dtype)
    total = each.but(shape=(), symbolic_shape=None, dtype=torch.promote_types(dtype, torch.float32))
    counts = _classes_and_weights(shaper, labels, weight, ignored)[1]
    count = shaper.add(aten.sum.default, counts, dtype=total.dtype, result=total)
    if 1 in items:
        substitute(items[1], shaper.cast(count, dtype))
    if reduction != NONE and 0 in items:
        node.update_arg(3, NONE)
        annotate(node, result=(each, total.but(dtype=dtype)))
        shaper = Shaper(Cursor.after(node))
        loss = shaper.add(aten.sum.default, add_item(shaper.cursor, node, 0), dtype=total.dtype, result=total)
        substitute(
            items[0], shaper.cast(shaper.like(aten.div.Tensor, loss, count) if reduction == MEAN else loss, dtype)
        )


def _backward(node: Node) -> None:
    gradient, _, labels, _, reduction, _, count = operands(node)
    if reduction != NONE:
        shaper = Shaper(Cursor.before(node))
        share = shaper.like(aten.div.Tensor, gradient, count) if reduction == MEAN else gradient
        each = value_of(labels).but(dtype=value_of(gradient).dtype)
        node.update_arg(0, shaper.add(aten.expand.default, share, shaper.numbers(sizes_of(each)), result=each))
        node.update_arg(4, NONE)


def differentiate_in_place(body: Graph) -> None:
    """Turns a tile's log-probabilities into their gradient where they lie, without a one-hot tile beside them."""
    for node in find(body, aten._log_softmax_backward_data.default):
        incoming, scores, dim, _ = operands(node)
        if incoming.target is not aten.nll_loss_backward.default or value_of(scores).dtype.itemsize < 4 or dim == 0:
            continue
        gradient, _, labels, weight, _, ignored, _ = operands(incoming)
        shaper = Shaper(Cursor.before(node))
        classes, weights = _classes_and_weights(shaper, labels, weight, ignored)
        is_ignored = shaper.add(aten.eq.Scalar, labels, ignored, result=value_of(labels).but(dtype=torch.bool))
        share = shaper.like(aten.masked_fill.Scalar, shaper.like(aten.mul.Tensor, gradient, weights), is_ignored, 0)
        classes, share = (shaper.reshape(each, [sizes_of(value_of(node))[0], ONE]) for each in (classes, share))
        is_done = scores.target is aten._log_softmax.default and all(
            user is node or (user < node and not is_view(user)) for user in scores.users
        )
        result = shaper.like(aten.exp_.default if is_done else aten.exp.default, scores)
        result = shaper.like(aten.mul_.Tensor, result, share)
        substitute(
            node, shaper.like(aten.scatter_add_.default, result, 1, classes, shaper.like(aten.neg.default, share))
        )
    remove_dead_code(body)
