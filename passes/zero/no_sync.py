"""Under `no_sync()` gradients add up on each rank, wherever their state has room, and the last backward reduces them.

Stages 0 and 1 then send nothing. Sharded gradients leave out only the sum over replicas.
"""

import math
from collections import defaultdict
from typing import Any

from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases
from zfx.ir.graph import Cursor, erase, find_on_buckets, info, operands, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Accumulation, Setting
from zfx.ir.values import Form, Tier, Value


def holds_local_sums(gradient: Value, setting: Setting) -> bool:
    """Whether this gradient state can. Its sums travel in its own dtype, which must do for `reduce_dtype`."""
    has_room = gradient.form is Form.WHOLE or setting.layout.replicas > 1
    is_precise = setting.options.wire_dtype(gradient.dtype).itemsize <= gradient.dtype.itemsize
    return has_room and is_precise and gradient.tier is Tier.DEVICE and setting.layout.world_size > 1


@declare(needs=Property.AVERAGED, places_collectives=True)
def no_sync(graph: Graph, setting: Setting) -> Graph:
    aliases = Aliases(graph)
    chains: dict[Any, list[Node]] = defaultdict(list)
    for node in find_on_buckets(graph, *ops.REDUCTIONS):
        chains[value_of(node).bucket].append(node)
    for chain in chains.values():
        state = aliases.root(chain[-1])
        if state.target is ops.state and holds_local_sums(value_of(state), setting):
            _defer(chain if value_of(state).form is Form.WHOLE else chain[-1:], state, setting)
    return graph


def _defer(chain: list[Node], state: Node, setting: Setting) -> None:
    # An all_reduce averages, since every rank's sums may start from the same earlier mean. In a reduce_scatter only
    # the owner's do, so there the terms are scaled as they come.
    later = [1 / setting.layout.mesh.size(*info(node).axes) if node.target is ops.all_reduce else 1.0 for node in chain]
    scale = math.prod(operands(node)[2] for node in chain) / math.prod(later)
    partial, target, cursor = operands(chain[0])[0], operands(chain[-1])[1], Cursor.before(chain[-1])
    held = value_of(state).but(placements=value_of(partial).placements)
    sums = cursor.add(ops.accumulate_locally, partial, state, scale, result=held)
    for node, factor in zip(chain, later, strict=True) if setting.accumulation is Accumulation.FINAL else ():
        op: Any = node.target
        result = value_of(target).but(placements=value_of(node).placements)
        sums = cursor.wait(cursor.collective(op, sums, target, factor, result=result, axes=info(node).axes))
    for node in reversed(chain):
        staging = operands(node)[1]
        erase([node, *node.users])
        if staging.target is ops.allocate:
            erase([staging, *staging.users])
