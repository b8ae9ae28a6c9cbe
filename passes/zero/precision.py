"""Gives 16-bit weights an fp32 master that the update works on, and sets the dtype of gradients and moments."""

from torch.fx import Graph

from zfx.ir import ops
from zfx.ir.graph import Cursor, annotate, find, find_on_buckets, operands, retype, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Form, Role


@declare(needs=Property.BUCKETED, gives=Property.TYPED)
def precision(graph: Graph, setting: Setting) -> Graph:
    asked = {spec.name: spec.dtype for spec in setting.optimizer_state}
    for node in find_on_buckets(graph, ops.state, ops.accumulate, ops.allocate):
        value = value_of(node)
        assert value.bucket is not None
        master_dtype = setting.layout.buckets[value.bucket].master_dtype
        if value.form is Form.PARTIAL:
            retype(node, dtype=setting.options.wire_dtype(value.dtype))
        elif value.role is Role.GRADIENT:
            retype(node, dtype=setting.options.gradient_dtype(master_dtype))
        elif value.role is Role.MOMENT:
            retype(node, dtype=asked[operands(node)[0]] or master_dtype)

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
