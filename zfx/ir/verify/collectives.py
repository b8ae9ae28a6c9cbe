"""The axes and precision of collectives, and the collectives and transfers that take an ordinary tensor."""

from typing import Any

from torch.fx import Node

from zfx.ir import ops
from zfx.ir.effects import base_of, written_by
from zfx.ir.graph import info, operands, phase_of, value_of
from zfx.ir.pass_spec import Property
from zfx.ir.setting import Setting
from zfx.ir.traffic import is_to_be_quantized
from zfx.ir.values import Form, Tier, Value
from zfx.ir.verify.rules import Rule, VerificationError
from zfx.ir.verify.signatures import constant, mismatch, tensor

# The placement that each gives, and the power of the number of ranks by which dimension 0 grows.
GIVES: dict[Any, tuple[Form | None, int]] = {
    ops.all_gather: (Form.WHOLE, 1),
    ops.reduce_scatter: (Form.SHARD, -1),
    ops.all_reduce: (Form.WHOLE, 0),
}


def check_axes(node: Node, setting: Setting) -> None:
    known, axes = list(setting.layout.mesh.axes), info(node).axes
    if not axes or list(axes) != [axis for axis in known if axis in axes]:
        raise mismatch(node, f"runs along {axes}, but needs some of the axes {known}, in that order")


def check_quantization(node: Node, setting: Setting, given: Property) -> None:
    """Backward has to see the weights that forward saw, and a rank that serves this one has to send alike."""
    if info(node).quantized != (Property.QUANTIZED in given and is_to_be_quantized(node, setting)):
        raise mismatch(node, f"is {'quantised' if info(node).quantized else 'exact'}, against quantize_traffic")


def check_tensor_collective(node: Node, setting: Setting) -> None:
    source, axes = operands(node)[0], info(node).axes
    sent, ranks = tensor(node, source), setting.layout.mesh.size(*axes)
    if node.target is ops.all_to_all and any(node.args[1:]):
        return _check_ragged(node, ranks)
    for number in node.args[1:]:
        constant(node, number, int, float, type(None))
    splits = node.target in (ops.reduce_scatter, ops.all_to_all)
    if (splits or node.target is ops.all_gather) and (not sent.shape or (splits and sent.shape[0] % ranks)):
        raise mismatch(node, f"can't split or join {sent} along dimension 0 over {ranks} ranks")
    form, power = GIVES.get(node.target, (None, 0))
    shape = (round(sent.shape[0] * ranks**power), *sent.shape[1:]) if power else sent.shape
    found = tensor(node, node)
    if (found.shape, found.dtype, found.in_flight) != (shape, sent.dtype, True):
        raise mismatch(node, f"is typed {found}, but gives {Value(shape, sent.dtype, in_flight=True)}")
    if form is not None and any(found.placements.on(axis) is not form for axis in axes):
        raise mismatch(node, f"is typed {found}, but gives a {form} on {', '.join(axes)}")
    _check_flight(node, source)


def _check_ragged(node: Node, ranks: int) -> None:
    source, *counts = operands(node)
    sent, found = tensor(node, source), tensor(node, node)
    if [tensor(node, each).shape for each in counts] != [(ranks + 1,)] * 2:
        raise mismatch(node, f"needs the rows that it sends to and receives from each of {ranks} ranks, and the rest")
    if not sent.shape or (found.shape[1:], found.dtype, found.in_flight) != (sent.shape[1:], sent.dtype, True):
        raise mismatch(node, f"is typed {found}, but gives rows like those of {sent}, in flight")
    _check_flight(node, source)


def check_tensor_transfer(node: Node) -> None:
    source = operands(node)[0]
    start, end = (Tier.DEVICE, Tier.CPU) if node.target is ops.offload else (Tier.CPU, Tier.DEVICE)
    sent = tensor(node, source)
    if sent.tier is not start or tensor(node, node) != sent.but(tier=end, in_flight=True):
        raise mismatch(node, f"is typed {value_of(node)}, but copies {sent} from the {start} to the {end}")
    _check_flight(node, source)
    for user in next(iter(node.users)).users if end is Tier.CPU else ():
        if user.target not in (ops.prefetch, ops.results):
            raise mismatch(user, f"computes on what {node} has moved to the host")


def _check_flight(node: Node, source: Node) -> None:
    if not node.users:
        raise VerificationError(Rule.WAIT, node, f"is still in flight at the end of {phase_of(node)}")
    wait = next((user for user in node.users if user.target is ops.wait and phase_of(user) is phase_of(node)), None)
    for user in (user for user in node.users if user is not wait):
        raise VerificationError(Rule.WAIT, user, f"uses {node} itself, and not what its one wait in that phase gives")
    assert wait is not None
    if info(wait).result != value_of(node).but(in_flight=False):
        raise mismatch(wait, f"is typed {info(wait).result}, but waits for {value_of(node)}")
    between = node.next
    while between is not wait and between.op != "output":
        changed = operands(between)[:1] if between.target is ops.discard else written_by(between)
        if _root(source) in map(_root, changed):
            raise VerificationError(Rule.WAIT, between, f"changes {source} while {node} is in flight")
        between = between.next


def _root(node: Node) -> Node:
    return node if (base := base_of(node)) is None else _root(base)
