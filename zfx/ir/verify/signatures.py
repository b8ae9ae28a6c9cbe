"""What each of zfx's ops takes and gives. Each method checks the op of its name, from types alone."""

from typing import Any

import torch
from torch.fx import Node

from zfx.ir import ops
from zfx.ir.graph import info, operands, tensors_in, value_of
from zfx.ir.layout import Bucket, Slot
from zfx.ir.loop import Body, Combine, Loop
from zfx.ir.mesh import COORDINATES, SHARD
from zfx.ir.pass_spec import Property
from zfx.ir.setting import Setting
from zfx.ir.state import MODEL_STATE
from zfx.ir.values import Form, Role, Tier, Value
from zfx.ir.verify.rules import Rule, VerificationError
from zfx.ir.waves import DIRECTION_DTYPE, Wave

TOWARDS_DEVICE = {(Tier.NVME, Tier.CPU), (Tier.CPU, Tier.DEVICE)}
LOCAL_SIGNATURES = {
    *(
        ops.parameter,
        ops.allocate,
        ops.discard,
        ops.piece,
        ops.unpack,
        ops.pack,
        ops.pack_rows,
        ops.accumulate,
        ops.cast,
    ),
    *(ops.all_gather, ops.reduce_scatter, ops.all_reduce, ops.prefetch, ops.offload, ops.wait),
}
"""Their checks read only the setting, the node and its operands' types, whichever passes have run."""


def mismatch(node: Node, problem: str) -> VerificationError:
    return VerificationError(Rule.TYPES, node, problem)


def tensor(node: Node, operand: Any) -> Value:
    result = info(operand).result if isinstance(operand, Node) else None
    if not isinstance(result, Value):
        raise mismatch(node, "must give a tensor" if operand is node else f"needs a tensor, not {operand}")
    return result


def _buffer(node: Node, operand: Any, **expected: Any) -> Value:
    result = info(operand).result if isinstance(operand, Node) else None
    if not isinstance(result, Value) or result.bucket is None:
        if node.target in ops.COLLECTIVES:
            problem = f"sends {operand}, which is no bucket's buffer: give it None for a target"
            raise VerificationError(Rule.SAME_ORDER, node, problem)
        raise mismatch(node, f"needs a bucket's buffer, not {operand}")
    for field, wanted in expected.items():
        if getattr(result, field) != wanted:
            raise mismatch(node, f"needs {operand} to have the {field} {wanted}, not {getattr(result, field)}")
    return result


def _gives(node: Node, expected: Value) -> None:
    if info(node).result != expected:
        raise mismatch(node, f"is typed {info(node).result}, but gives {expected}")


def constant(node: Node, value: Any, *kinds: type) -> None:
    if isinstance(value, Node):
        raise VerificationError(Rule.SAME_ORDER, node, f"depends on {value}, which may differ between ranks")
    if type(value) not in kinds:
        raise mismatch(node, f"needs a constant {kinds[0].__name__}, not {value!r}")


def _along_shards(node: Node) -> None:
    if info(node).axes != (SHARD,):
        raise mismatch(node, f"runs along {info(node).axes}, but buckets are split along {SHARD}")


def _fits_body(node: Node, placeholders: list[Node], inputs: tuple[Node, ...], cut: int) -> None:
    def kinds(nodes: Any) -> list[Any]:
        return [
            [(v.dtype, v.shape[place < cut :]) for v in tensors_in(info(n).result)] for place, n in enumerate(nodes)
        ]

    if kinds(inputs) != kinds(placeholders):
        raise mismatch(node, "is given other inputs than its body takes")


def _in_memory(node: Node, value: Value) -> None:
    if value.tier is Tier.NVME:
        raise mismatch(node, "works on disk, where there is only state to transfer")


def _covers_wave(node: Node, wave: Wave, buffers: list[Node], *roles: Role) -> None:
    constant(node, wave, Wave)
    given = {value.bucket for value in (_buffer(node, each) for each in buffers) if value.role in roles}
    if given != {matrix.bucket for matrix in wave.matrices}:
        raise mismatch(node, f"needs the {roles[0]} of each bucket in its wave")


def _has_rows(node: Node, wave: Wave, parts: Node, count: int) -> None:
    if tensor(node, parts) != (expected := Value((count, wave.width), DIRECTION_DTYPE)):
        raise mismatch(node, f"needs {expected}, not {value_of(parts)}")


class Signatures:
    def __init__(self, setting: Setting, given: Property) -> None:
        self.setting, self.given = setting, given
        self.moments = {spec.name: spec for spec in setting.optimizer_state}
        self.states: dict[tuple[str, int], Value] = {}

    def _bucket(self, node: Node, index: Any) -> Bucket:
        constant(node, index, int)
        if not 0 <= index < len(self.setting.layout.buckets):
            raise mismatch(node, f"names the bucket {index}, which the layout lacks")
        return self.setting.layout.buckets[index]

    def _place(self, node: Node, name: Any) -> tuple[Bucket, Slot]:
        if name not in self.setting.layout.places:
            raise mismatch(node, f"names {name!r}, which is no parameter")
        return self.setting.layout.places[name]

    def _is_like_parameter(self, node: Node, operand: Node, name: str, buffer: Node | None = None) -> None:
        (bucket, slot), value = self._place(node, name), tensor(node, operand)
        shape = bucket.block_shape(slot) if buffer and value_of(buffer).is_block else slot.shape
        if value.shape != shape or value.dtype != bucket.dtype or value.bucket is not None:
            raise mismatch(node, f"has {value} for {name}, which is {Value(shape, bucket.dtype)}")

    def _new_buffer(self, node: Node, bucket: Bucket) -> Value:
        value = _buffer(node, node, bucket=bucket.index)
        if value.form is Form.SHARD:
            start, stop = value.span or (0, 0)
            fits = 0 <= start < stop <= bucket.shard_numel and value.shape == (stop - start,)
        elif value.is_block:
            is_its_own = node.target is ops.allocate and value.placements.sharded == (bucket.axis,)
            fits = is_its_own and value.span is None and value.shape == bucket.block_offsets[-1:]
        else:
            fits = value.span is None and value.shape == (bucket.whole_numel,)
        if not fits:
            raise mismatch(node, f"is {value} over {value.span}, which doesn't fit the bucket {bucket.label}")
        return value

    # The trace.

    def parameter(self, node: Node, name: str) -> None:
        self._is_like_parameter(node, node, name)

    def output_gradient(self, node: Node, value: Node, output: int) -> None:
        constant(node, output, int)
        tensor(node, value)
        if Property.PRUNED in self.given and output != self.setting.probe:
            raise mismatch(node, f"hands over the gradient of output {output}, which nobody asked for")

    def reached(self, node: Node, value: Node, outputs: list[int]) -> None:
        tensor(node, value)
        if Property.PRUNED in self.given:
            raise mismatch(node, "is left after prune, when it is known which outputs get a gradient")

    def either(self, node: Node, usual: Node, general: Node, outputs: list[int]) -> None:
        if Property.PRUNED in self.given:
            raise mismatch(node, "is left after prune")
        for way in (usual, general):
            _gives(node, tensor(node, way))

    def loop(self, node: Node, loop: Loop, skipped: Node | None, *inputs: Node) -> None:
        rows = {tensor(node, each).shape[:1] for each in (*inputs[: loop.cut], *([skipped] if skipped else []))}
        if len(rows) != 1 or not loop.cut:
            raise mismatch(node, "needs inputs to cut, all with as many rows")
        _fits_body(node, loop.inputs[:-1], inputs, loop.cut)
        parts = iter(map(value_of, loop.outputs))
        for combine, result in zip(loop.combines, tensors_in(info(node).result), strict=True):
            shape = next(parts).shape
            if combine is not Combine.SUM:
                shape = (*min(rows), *shape[1:]) if combine is Combine.JOIN else (shape[0], next(parts).shape[1])
            if shape != result.shape:
                raise mismatch(node, f"is typed {result}, but gives the shape {list(shape)}")

    def deferred(self, node: Node, body: Body, *inputs: Node) -> None:
        _fits_body(node, body.inputs, inputs, 0)
        if any(user.target is not ops.results or node in operands(user)[1] for user in node.users):
            raise mismatch(node, "is read or saved, and can only be an output")

    def gradient(self, node: Node, value: Node, name: str) -> None:
        self._is_like_parameter(node, value, name)
        if Property.BUCKETED in self.given and self.setting.owns(self._place(node, name)[0]):
            raise VerificationError(Rule.REDUCE_ONCE, node, f"leaves the gradient of {name} out of its bucket")

    # Buffers.

    def state(self, node: Node, kind: str, index: int) -> None:
        bucket = self._bucket(node, index)
        value, role = self._new_buffer(node, bucket), Role.MOMENT if kind in self.moments else MODEL_STATE.get(kind)
        if role is not value.role or value.form is Form.PARTIAL or value.span not in (None, (0, bucket.shard_numel)):
            raise mismatch(node, f"types the state {kind!r} as {value}")
        if value.form is not Form.SHARD and self._is_sharded(value.role, index):
            problem = f"keeps the {kind} of {bucket.label} whole at stage {self.setting.strategy.stage}"
            raise VerificationError(Rule.SHARDED, node, problem)
        if Property.TYPED in self.given or role is Role.WEIGHT:
            _buffer(node, node, dtype=self._state_dtype(kind, bucket))
        if Property.OFFLOADED in self.given and role is not Role.GRADIENT:
            home = self.setting.weight_tier if role is Role.WEIGHT else self.setting.optimizer_tier
            _buffer(node, node, tier=home(index))
        settled = value.but(in_flight=False) if value.in_flight else value
        if self.states.setdefault((kind, index), settled) != settled:
            raise mismatch(node, f"is {value}, but the same state is {self.states[kind, index]} elsewhere")

    def _is_sharded(self, role: Role, bucket: int) -> bool:
        if role is Role.WEIGHT:
            return Property.SHARDED_WEIGHTS in self.given and self.setting.shards_weights(bucket)
        if role is Role.GRADIENT:
            return Property.SHARDED_GRADIENTS in self.given and self.setting.shards_gradients(bucket)
        return Property.SHARDED_OPTIMIZER in self.given

    def _state_dtype(self, kind: str, bucket: Bucket) -> torch.dtype:
        if kind in self.moments:
            return self.moments[kind].dtype or bucket.master_dtype
        if kind == "gradient":
            return self.setting.options.gradient_dtype(bucket.master_dtype)
        return bucket.dtype if kind == "weight" else bucket.master_dtype

    def allocate(self, node: Node, index: int) -> None:
        _in_memory(node, self._new_buffer(node, self._bucket(node, index)))

    def discard(self, node: Node, buffer: Node) -> None:
        _buffer(node, buffer)

    def piece(self, node: Node, buffer: Node, start: int, stop: int) -> None:
        value = _buffer(node, buffer)
        constant(node, start, int)
        constant(node, stop, int)
        low, high = value.span or (0, self._bucket(node, value.bucket).shard_numel)
        if not low <= start < stop <= high:
            raise mismatch(node, f"takes elements {start} to {stop} of {buffer}, which holds {low} to {high}")
        if value.is_block:
            raise mismatch(node, f"takes a shard of {buffer}, which holds only a block")
        if value.form is Form.PARTIAL and self.setting.layout.world_size > 1:
            raise mismatch(node, f"takes a shard of {buffer}, which is only this rank's term of a sum")
        _gives(node, value.sliced(start, stop))

    def unpack(self, node: Node, buffer: Node, name: str) -> None:
        bucket = self._place(node, name)[0]
        _buffer(
            node, buffer, role=Role.WEIGHT, form=Form.WHOLE, tier=Tier.DEVICE, bucket=bucket.index, dtype=bucket.dtype
        )
        self._is_like_parameter(node, node, name, buffer)

    def pack(self, node: Node, value: Node | None, buffer: Node, name: str) -> None:
        bucket = self._place(node, name)[0]
        _buffer(node, buffer, role=Role.GRADIENT, form=Form.PARTIAL, tier=Tier.DEVICE, bucket=bucket.index)
        if value is not None:
            self._is_like_parameter(node, value, name, buffer)

    def pack_rows(self, node: Node, value: Node, buffer: Node, name: str, rows: Node) -> None:
        self.pack(node, None, buffer, name)
        added, shape = tensor(node, value), self._place(node, name)[1].shape
        if not shape or added.shape != (*tensor(node, rows).shape, *shape[1:]):
            raise mismatch(node, f"has {added} for the rows {tensor(node, rows)} of {name}")

    def accumulate(self, node: Node, source: Node, target: Node, scale: float = 1.0) -> None:
        term = _buffer(node, source, role=Role.GRADIENT)
        _in_memory(node, term)
        constant(node, scale, float, int)
        _gives(node, _buffer(node, target, role=Role.GRADIENT, bucket=term.bucket, span=term.span, tier=term.tier))

    def accumulate_locally(self, node: Node, partial: Node, target: Node, scale: float = 1.0) -> None:
        term = _buffer(node, partial, role=Role.GRADIENT, tier=Tier.DEVICE)
        constant(node, scale, float, int)
        total = _buffer(node, target, role=Role.GRADIENT, bucket=term.bucket, span=term.span, tier=Tier.DEVICE)
        _gives(node, total.but(placements=term.placements))

    def rescale(self, node: Node, partial: Node, scale: float) -> None:
        constant(node, scale, float, int)
        _gives(node, _buffer(node, partial, role=Role.GRADIENT, form=Form.PARTIAL, tier=Tier.DEVICE))

    def cast(self, node: Node, source: Node, target: Node) -> None:
        master = _buffer(node, source, role=Role.MASTER)
        _in_memory(node, master)
        _gives(node, _buffer(node, target, role=Role.WEIGHT, bucket=master.bucket, span=master.span, tier=master.tier))

    # Communication and transfers.

    def all_gather(self, node: Node, shard: Node, target: Node) -> None:
        whole = _buffer(node, target, role=Role.WEIGHT, form=Form.WHOLE, tier=Tier.DEVICE)
        same = {} if _buffer(node, shard).role is Role.MASTER else {"role": Role.WEIGHT, "dtype": whole.dtype}
        span = (0, self._bucket(node, whole.bucket).shard_numel)
        _buffer(node, shard, **same, bucket=whole.bucket, tier=Tier.DEVICE, form=Form.SHARD, span=span)
        _along_shards(node)
        _gives(node, whole.but(in_flight=True))

    def _reduction(self, node: Node, partial: Node, target: Node, scale: float, form: Form) -> None:
        term, axes = _buffer(node, partial, role=Role.GRADIENT, tier=Tier.DEVICE), info(node).axes
        for axis in (axis for axis in axes if term.placements.on(axis) is not Form.PARTIAL):
            raise mismatch(node, f"needs {partial} to have the form partial on {axis}, not {term.placements.on(axis)}")
        if term.is_block and form is not Form.SHARD:
            raise mismatch(node, f"adds up {partial}, which holds another block on each rank")
        placements = term.placements.but(form, *axes).but(Form.WHOLE, *COORDINATES)
        span = (0, self._bucket(node, term.bucket).shard_numel) if placements.sharded else None
        same = {"bucket": term.bucket, "form": placements.on(SHARD), "span": span}
        total = _buffer(node, target, role=Role.GRADIENT, tier=Tier.DEVICE, **same)
        constant(node, scale, float, int)
        _gives(node, total.but(in_flight=True, placements=placements))

    def reduce_scatter(self, node: Node, partial: Node, target: Node, scale: float = 1.0) -> None:
        _along_shards(node)
        self._reduction(node, partial, target, scale, Form.SHARD)

    def all_reduce(self, node: Node, partial: Node, target: Node, scale: float = 1.0) -> None:
        self._reduction(node, partial, target, scale, Form.WHOLE)

    def _transfer(self, node: Node, source: Node, target: Node, direction: int) -> None:
        sent = _buffer(node, source)
        same = {field: getattr(sent, field) for field in ("role", "form", "bucket", "span", "dtype")}
        arrives = _buffer(node, target, **same)
        if (sent.tier, arrives.tier)[::direction] not in TOWARDS_DEVICE:
            way = "towards" if direction > 0 else "away from"
            raise mismatch(node, f"copies from {sent.tier} to {arrives.tier}, which isn't one tier {way} the device")
        _gives(node, arrives.but(in_flight=True))

    def prefetch(self, node: Node, source: Node, target: Node) -> None:
        self._transfer(node, source, target, 1)

    def offload(self, node: Node, source: Node, target: Node) -> None:
        self._transfer(node, source, target, -1)

    def wait(self, node: Node, in_flight: Node) -> None:
        value = _buffer(node, in_flight)
        if not value.in_flight:
            raise VerificationError(Rule.WAIT, node, f"waits for {in_flight}, which isn't in flight")
        _gives(node, value.but(in_flight=False))

    # The update.

    def grad_norm(self, node: Node, gradients: list[Node], squares: Node | None = None) -> None:
        self.squared_norm(node, gradients)
        if Property.BUCKETED in self.given:
            flight = operands(squares)[0] if squares and squares.target is ops.wait else None
            is_summed = flight is not None and flight.target is ops.all_reduce and info(flight).axes == (SHARD,)
            own = operands(flight)[0] if flight is not None and is_summed else squares
            if own is None or own.target is not ops.squared_norm or list(operands(own)[0]) != list(gradients):
                raise mismatch(node, f"needs the squared_norm of the same gradients, not {own}")
            if is_summed != (Property.SHARDED_OPTIMIZER in self.given):
                raise mismatch(node, f"needs {own} {'as it is' if is_summed else 'summed over the shards'}")

    def squared_norm(self, node: Node, gradients: list[Node]) -> None:
        for gradient in gradients:
            if gradient.target is not ops.gradient:
                self._is_summed_gradient(node, gradient)

    def _is_summed_gradient(self, node: Node, gradient: Node, **expected: Any) -> None:
        form = Form.SHARD if Property.SHARDED_OPTIMIZER in self.given else _buffer(node, gradient).form
        _buffer(node, gradient, role=Role.GRADIENT, form=form, **expected)

    def directions(self, node: Node, wave: Wave, gradients: list[Node], momenta: list[Node], norm: Node) -> None:
        _covers_wave(node, wave, gradients, Role.GRADIENT)
        _covers_wave(node, wave, momenta, Role.MOMENT)
        _gives(node, Value((self.setting.layout.ways, wave.width), DIRECTION_DTYPE))

    def orthogonalize(self, node: Node, wave: Wave, parts: Node) -> None:
        _has_rows(node, wave, parts, self.setting.layout.ways)
        _gives(node, value_of(parts))

    def descend(self, node: Node, wave: Wave, parts: Node, masters: list[Node], norm: Node) -> None:
        _has_rows(node, wave, parts, self.setting.layout.world_size)
        _covers_wave(node, wave, masters, Role.MASTER, Role.WEIGHT)

    def update(self, node: Node, master: Node, gradient: Node, moments: list[Node], norm: Node) -> None:
        if getattr(norm, "target", None) is not ops.grad_norm:
            raise mismatch(node, f"needs the grad_norm, not {norm}")
        if getattr(master, "target", None) is ops.parameter:
            if getattr(gradient, "target", None) is not ops.gradient or gradient.args[1] != master.args[0]:
                raise mismatch(node, f"needs the gradient of {master.args[0]}, not {gradient}")
            return
        value = _buffer(node, master)
        _in_memory(node, value)
        if value.role not in (Role.MASTER, Role.WEIGHT) or len(moments) != len(self.moments):
            raise mismatch(node, f"needs a master or a weight and {len(self.moments)} moments")
        if Property.TYPED in self.given:
            _buffer(node, master, dtype=self._bucket(node, value.bucket).master_dtype)
        same = {"bucket": value.bucket, "span": value.span, "tier": value.tier}
        self._is_summed_gradient(node, gradient, **same)
        for moment in moments:
            _buffer(node, moment, role=Role.MOMENT, **same)
        _gives(node, value)
