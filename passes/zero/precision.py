"""Gives 16-bit weights an fp32 master that the update works on, and sets the dtype of gradients and moments."""

from torch.fx import Graph

from zfx.ir import ops
from zfx.ir.graph import Cursor, annotate, find, operands, retype, value_of
from zfx.ir.setting import Setting
from zfx.ir.values import Role


def precision(graph: Graph, setting: Setting) -> Graph:
    for node in find(graph, ops.state, ops.accumulate):
        value = value_of(node)
        assert value.bucket is not None
        master_dtype = setting.layout.buckets[value.bucket].master_dtype
        if value.role is Role.GRADIENT:
            retype(node, dtype=setting.options.gradient_dtype(master_dtype))
        elif value.role is Role.MOMENT:
            retype(node, dtype=master_dtype)

    for update in find(graph, ops.update):
        weight = operands(update)[0]
        home = setting.layout.buckets[weight.args[1]]
        # An fp32 weight is its own master, unless the two are to live in different tiers.
        if home.dtype == home.master_dtype and setting.optimizer_tier(home.index) is setting.weight_tier(home.index):
            continue
        master = value_of(weight).but(role=Role.MASTER, dtype=home.master_dtype)
        update.update_arg(0, Cursor.before(update).state("master", master))
        annotate(update, result=master)
        Cursor.after(update).add(ops.cast, update, weight, result=value_of(weight))
    return graph
