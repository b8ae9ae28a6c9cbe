"""Moves weights, gradients and the update into the layout's flat buckets. The result is one rank's step."""

from collections import defaultdict

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import Cursor, erase, find, info, nodes_in, operands, phase_of, substitute
from zfx.ir.layout import Bucket
from zfx.ir.pass_spec import Property, declare
from zfx.ir.roofline import LEFT_FACTOR
from zfx.ir.setting import Setting
from zfx.ir.values import Form, Phase, Role, Value

SQUARES = Value((2,), torch.float32)


@declare(gives=Property.BUCKETED)
def bucket(graph: Graph, setting: Setting) -> Graph:
    *traced_update, end = nodes_in(graph, Phase.UPDATE)
    erase(traced_update)
    _unpack_weights(graph, setting)
    _pack_gradients(graph, setting)
    _add_update(Cursor.before(end), setting)
    return graph


def _whole(bucket: Bucket, role: Role) -> Value:
    return Value((bucket.whole_numel,), bucket.dtype, role, bucket=bucket.index)


def _unpack_weights(graph: Graph, setting: Setting) -> None:
    buffers: dict[tuple[Phase, int], Node] = {}
    for node in find(graph, ops.parameter):
        (name,) = operands(node)
        home = setting.layout.places[name][0]
        if setting.owns(home):
            key = (phase_of(node), home.index)
            if key not in buffers:
                buffers[key] = Cursor.before(node, home.label).state("weight", _whole(home, Role.WEIGHT))
            substitute(node, Cursor.before(node).add(ops.unpack, buffers[key], name, result=info(node).result))


def _pack_gradients(graph: Graph, setting: Setting) -> None:
    for node in find(graph, ops.gradient):
        # Autograd puts the matmul for a layer's input between the one for its weight and that gradient's arrival.
        source = operands(node)[0]
        if source.target in LEFT_FACTOR and len(source.users) == 1 and phase_of(source) is Phase.BACKWARD:
            source.append(node)
    members: dict[int, list[Node]] = defaultdict(list)
    for node in find(graph, ops.gradient):
        members[setting.layout.places[operands(node)[1]][0].index].append(node)
    for index, gradients in members.items():
        home = setting.layout.buckets[index]
        if not setting.owns(home):
            continue
        total = _whole(home, Role.GRADIENT)
        # Allocating ahead of the first gradient lets its op write straight into the bucket.
        source = operands(gradients[0])[0]
        first = source if source.next is gradients[0] and phase_of(source) is Phase.BACKWARD else gradients[0]
        staging = Cursor.before(first, home.label).allocate(total.but(form=Form.PARTIAL))
        for node in gradients:
            Cursor.before(node).add(ops.pack, node.args[0], staging, node.args[1])
        cursor = Cursor.after(gradients[-1], home.label)
        packed = {node.args[1] for node in gradients}
        for slot in home.slots:
            if slot.name not in packed:
                cursor.add(ops.pack, None, staging, slot.name)
        cursor.add(ops.accumulate, staging, cursor.state("gradient", total), 1.0, result=total)
        cursor.add(ops.discard, staging)
        erase(gradients)


def _add_update(cursor: Cursor, setting: Setting) -> None:
    trained = [home for home in setting.layout.buckets if home.trainable]
    gradients = []
    for home in trained:
        cursor.module = home.label
        gradients.append(cursor.state("gradient", _whole(home, Role.GRADIENT)))
    cursor.module = ""
    norm = cursor.add(ops.grad_norm, gradients, cursor.add(ops.squared_norm, gradients, result=SQUARES))
    for home, gradient in zip(trained, gradients, strict=True):
        cursor.module = home.label
        weight = _whole(home, Role.WEIGHT)
        moments = [cursor.state(spec.name, _whole(home, Role.MOMENT)) for spec in setting.optimizer_state]
        cursor.add(ops.update, cursor.state("weight", weight), gradient, moments, norm, result=weight)
