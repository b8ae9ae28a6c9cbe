"""Stage 1: each rank updates its shard alone, and the new weights are gathered behind the next forward."""

from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import Cursor, annotate, find, find_on_buckets, operands, retype, substitute, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Form, Phase, Role


@declare(needs=Property.AVERAGED, gives=Property.SHARDED_OPTIMIZER, places_collectives=True)
def shard_optimizer(graph: Graph, setting: Setting) -> Graph:
    def own_shard(buffer: Node, user: Node) -> Node:
        return Cursor.before(user).piece(buffer, 0, setting.layout.buckets[operands(buffer)[1]].shard_numel)

    for node in find(graph, ops.state):
        if value_of(node).role in (Role.MASTER, Role.MOMENT):
            annotate(node, result=value_of(node).sliced(0, setting.layout.buckets[operands(node)[1]].shard_numel))

    for node in find_on_buckets(graph, ops.all_reduce):
        partial, total, scale = operands(node)
        scatter = Cursor.before(node).start(ops.reduce_scatter, partial, own_shard(total, node), scale)
        substitute(node, scatter)
        for wait in scatter.users:
            annotate(wait, result=value_of(scatter).but(in_flight=False))

    for squares in find(graph, ops.squared_norm):
        for gradient in squares.all_input_nodes:
            users = list(gradient.users)
            shard = own_shard(gradient, squares)
            for user in users:
                user.replace_input_with(gradient, shard)
        (norm,), cursor = squares.users, Cursor.after(squares)
        norm.update_arg(1, cursor.wait(cursor.collective(ops.all_reduce, squares, None, 1.0, result=value_of(squares))))
        retype(squares, form=Form.PARTIAL)

    for update in find(graph, ops.update):
        writer = next(iter(update.users), update)
        weight = operands(writer)[0 if writer is update else 1]
        writer.replace_input_with(weight, own_shard(weight, update))
        annotate(update, result=value_of(update.args[0]))
        if writer is not update:
            annotate(writer, result=value_of(writer.args[1]))
        Cursor.after(writer).start(ops.all_gather, writer, weight)

    for weight in find(graph, ops.state, phase=Phase.FORWARD):
        users = list(weight.users)
        retype(weight, in_flight=True)
        arrived = Cursor.after(weight).wait(weight)
        for user in users:
            user.replace_input_with(weight, arrived)
    return graph
