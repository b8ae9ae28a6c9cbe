"""Context parallelism: each rank computes a part of the tokens, and attends to the keys and values of all."""

import operator

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.attention import ATTEND, ATTEND_BACKWARD
from zfx.ir.effects import is_view, remove_dead_code
from zfx.ir.graph import Cursor, add_item, erase, find, info, operands, value_of
from zfx.ir.mesh import CONTEXT
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.sizes import ONE, sizes_of, with_shape
from zfx.ir.tokens import ATTENTIONS, Axis, arguments_of, name_of, values_of
from zfx.ir.values import Value
from zfx.passes.memory.likelihoods import reduce_outside
from zfx.passes.parallel.placement import GROUPED, QUERIES
from zfx.passes.parallel.split import split
from zfx.passes.parallel.tensor import is_head


@declare(needs=Property.PRUNED, gives=Property.SPLIT)
def context(graph: Graph, setting: Setting) -> Graph:
    reduce_outside(graph, 1)
    attentions = [node for node in graph.nodes if name_of(node) in ATTENTIONS and _can_attend_in_parts(node)]
    for node in attentions:
        _attend_in_parts(node)
    # The kernels' other results were for their own backward.
    (end,) = find(graph, ops.results)
    unused = {item for node in attentions for item in node.users}
    end.update_arg(1, [node for node in operands(end)[1] if node not in unused])
    return split(remove_dead_code(graph), setting, CONTEXT, _tokens)


def _tokens(node: Node) -> Axis | None:
    """Where the tokens are known to be. In an input or its embedding, they come just before the features."""
    if node.target in (ATTEND, ATTEND_BACKWARD):
        return QUERIES
    if is_head(node) or (node.target is GROUPED and len(value_of(node).shape) == 2):  # Any rows will do for these.
        return Axis((0,))
    value = info(node).result
    if not isinstance(value, Value) or len(value.shape) not in (2, 3) or sizes_of(value)[-2] == ONE:
        return None
    is_embedded = name_of(node) == "embedding" and _is_input(operands(node)[1])
    is_given = node.op == "placeholder" and _is_input(node) and value.dtype.is_floating_point
    return Axis((len(value.shape) - 2,)) if is_embedded or is_given else None


def _is_input(node: Node) -> bool:
    while is_view(node):
        node = operands(node)[0]
    return node.op == "placeholder" and node.name.startswith("input_")


def _can_attend_in_parts(node: Node) -> bool:
    """A dropout's mask would depend on the parts. Causal pieces can't be merged if a mask hides all of one."""
    named = arguments_of(node)
    query, key = (sizes_of(value_of(named[name])) for name in ("query", "key"))
    is_plain = query[2] == key[2] and named.get("attn_mask", named.get("attn_bias")) is None
    return not named["dropout_p"] and len(query) == 4 and (is_plain or not named["is_causal"])


def _attend_in_parts(node: Node) -> None:
    named, cursor, given = arguments_of(node), Cursor.before(node), values_of(node)
    kernel = name_of(node).removeprefix("_scaled_dot_product_").removesuffix("_backward")
    tensors, mask = [named[name] for name in ("query", "key", "value")], named.get("attn_mask", named.get("attn_bias"))
    how = mask, named["is_causal"], named["scale"]
    if name_of(node).endswith("backward"):
        trains_mask = named.get("grad_input_mask", [False])[-1]
        results = (*map(value_of, tensors), value_of(mask) if trains_mask else Value((0,), given[0].dtype))
        logsumexp = named["logsumexp"]
        while is_view(logsumexp):
            logsumexp = operands(logsumexp)[0]
        inputs = node.args[0], *tensors, named["out"], logsumexp
        new = cursor.add(ATTEND_BACKWARD, *inputs, *how, trains_mask, kernel, 1, 0, result=results)
    else:
        sums = with_shape(given[0], sizes_of(given[0])[:3]).but(
            dtype=torch.promote_types(given[0].dtype, torch.float32)
        )
        results = given[0], sums
        new = cursor.add(ATTEND, *tensors, *how, kernel, 1, 0, result=results)
    items = [user for user in node.users if user.target is operator.getitem and operands(user)[1] < len(results)]
    for item in items:
        item.replace_all_uses_with(add_item(cursor, new, operands(item)[1]))
    erase(items)
