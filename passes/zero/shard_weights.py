"""Stage 3: a rank keeps only its shard of the weights. Each phase gathers a bucket for as long as it reads it."""

from torch.fx import Graph

from zfx.ir import ops
from zfx.ir.effects import sharing_memory
from zfx.ir.graph import Cursor, erase, info, operands, phase_of, retype, substitute, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Phase, Role
from zfx.passes.zero.shard_gradients import keep_only_shard, states


@declare(needs=Property.SHARDED_OPTIMIZER, gives=Property.SHARDED_WEIGHTS, places_collectives=True)
def shard_weights(graph: Graph, setting: Setting) -> Graph:
    for weight in states(graph, "weight", setting.shards_weights):
        whole = value_of(weight).but(in_flight=False)
        home = setting.layout.buckets[operands(weight)[1]]
        if phase_of(weight) is Phase.UPDATE:
            erase(user for user in weight.users if user.target is ops.all_gather)
            keep_only_shard(weight, setting)
            if setting.gathers_master(home.index):
                erase([weight, *weight.users])
            continue
        last_reader = max(user for view in sharing_memory([weight]) for user in view.users)
        for wait in [user for user in weight.users if user.target is ops.wait]:
            substitute(wait, weight)
        readers = list(weight.users)
        keep_only_shard(weight, setting)
        if setting.gathers_master(home.index):
            weight.update_arg(0, "master")
            retype(weight, role=Role.MASTER, dtype=home.master_dtype)
        cursor = Cursor.after(weight)
        gathered = cursor.wait(cursor.start(ops.all_gather, weight, cursor.allocate(whole)))
        for reader in readers:
            reader.replace_input_with(weight, gathered)
        Cursor.after(last_reader, info(weight).module).add(ops.discard, gathered)
    return graph
