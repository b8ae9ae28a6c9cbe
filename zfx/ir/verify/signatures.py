"""What each of zfx's ops takes and gives. Each method checks the op of its name, from types alone."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from zfx.ir import ops
from zfx.ir.graph import info
from zfx.ir.layout import Bucket, Slot
from zfx.ir.setting import Setting
from zfx.ir.values import Form, Role, Tier, Value
from zfx.ir.verify.rules import Rule, VerificationError

TOWARDS_DEVICE = {(Tier.NVME, Tier.CPU), (Tier.CPU, Tier.DEVICE)}
STATE_ROLES = {"weight": Role.WEIGHT, "gradient": Role.GRADIENT, "master": Role.MASTER, "moment": Role.MOMENT}


def _mismatch(node: Node, problem: str) -> VerificationError:
    return VerificationError(Rule.TYPES, node, problem)


def _tensor(node: Node, operand: Any) -> Value:
    result = info(operand).result if isinstance(operand, Node) else None
    if not isinstance(result, Value):
        raise _mismatch(node, "must give a tensor" if operand is node else f"needs a tensor, not {operand}")
    return result


def _buffer(node: Node, operand: Any, **expected: Any) -> Value:
    result = info(operand).result if isinstance(operand, Node) else None
    if not isinstance(result, Value) or result.bucket is None:
        if node.target in ops.COLLECTIVES:
            problem = f"sends {operand}, which is no bucket's buffer and so may differ between ranks"
            raise VerificationError(Rule.SAME_ORDER, node, problem)
        raise _mismatch(node, f"needs a bucket's buffer, not {operand}")
    for field, wanted in expected.items():
        if getattr(result, field) != wanted:
            raise _mismatch(node, f"needs {operand} to have the {field} {wanted}, not {getattr(result, field)}")
    return result


def _gives(node: Node, expected: Value) -> None:
    if info(node).result != expected:
        raise _mismatch(node, f"is typed {info(node).result}, but gives {expected}")


def _constant(node: Node, value: Any, *kinds: type) -> None:
    if isinstance(value, Node):
        raise VerificationError(Rule.SAME_ORDER, node, f"depends on {value}, which may differ between ranks")
    if type(value) not in kinds:
        raise _mismatch(node, f"needs a constant {kinds[0].__name__}, not {value!r}")


def _in_memory(node: Node, value: Value) -> None:
    if value.tier is Tier.NVME:
        raise _mismatch(node, "works on disk, where there is only state to transfer")


class Signatures:
    def __init__(self, setting: Setting, applied: Collection[str]) -> None:
        self.setting, self.applied = setting, applied
        self.states: dict[tuple[str, int], Value] = {}

    def _bucket(self, node: Node, index: Any) -> Bucket:
        _constant(node, index, int)
        if not 0 <= index < len(self.setting.layout.buckets):
            raise _mismatch(node, f"names the bucket {index}, which the layout lacks")
        return self.setting.layout.buckets[index]

    def _place(self, node: Node, name: Any) -> tuple[Bucket, Slot]:
        if name not in self.setting.layout.places:
            raise _mismatch(node, f"names {name!r}, which is no parameter")
        return self.setting.layout.places[name]

    def _is_like_parameter(self, node: Node, operand: Node, name: str) -> None:
        (bucket, slot), value = self._place(node, name), _tensor(node, operand)
        if value.shape != slot.shape or value.dtype != bucket.dtype or value.bucket is not None:
            raise _mismatch(node, f"has {value} for {name}, which is {Value(slot.shape, bucket.dtype)}")

    def _new_buffer(self, node: Node, bucket: Bucket) -> Value:
        value = _buffer(node, node, bucket=bucket.index)
        if value.form is Form.SHARD:
            start, stop = value.span or (0, 0)
            fits = 0 <= start < stop <= bucket.shard_numel and value.shape == (stop - start,)
        else:
            fits = value.span is None and value.shape == (bucket.whole_numel,)
        if not fits:
            raise _mismatch(node, f"is {value} over {value.span}, which doesn't fit the bucket {bucket.label}")
        return value

    # The trace.

    def parameter(self, node: Node, name: str) -> None:
        self._is_like_parameter(node, node, name)

    def output_gradient(self, node: Node, value: Node, output: int) -> None:
        _constant(node, output, int)
        _tensor(node, value)
        if "prune" in self.applied and output != self.setting.probe:
            raise _mismatch(node, f"hands over the gradient of output {output}, which nobody asked for")

    def reached(self, node: Node, value: Node, outputs: list[int]) -> None:
        _tensor(node, value)
        if "prune" in self.applied:
            raise _mismatch(node, "is left after prune, when it is known which outputs get a gradient")

    def gradient(self, node: Node, value: Node, name: str) -> None:
        self._is_like_parameter(node, value, name)
        if "bucket" in self.applied and self.setting.owns(self._place(node, name)[0]):
            raise VerificationError(Rule.REDUCE_ONCE, node, f"leaves the gradient of {name} out of its bucket")

    # Buffers.

    def state(self, node: Node, kind: str, index: int) -> None:
        bucket = self._bucket(node, index)
        value, role = self._new_buffer(node, bucket), STATE_ROLES.get(str(kind).rstrip("0123456789"))
        if role is not value.role or value.form is Form.PARTIAL or value.span not in (None, (0, bucket.shard_numel)):
            raise _mismatch(node, f"types the state {kind!r} as {value}")
        if value.form is not Form.SHARD and self._is_sharded(value.role, index):
            problem = f"keeps the {kind} of {bucket.label} whole at stage {self.setting.strategy.stage}"
            raise VerificationError(Rule.SHARDED, node, problem)
        if "precision" in self.applied or role is Role.WEIGHT:
            _buffer(node, node, dtype=self._state_dtype(value.role, bucket))
        if "offload" in self.applied and role is not Role.GRADIENT:
            home = self.setting.weight_tier if role is Role.WEIGHT else self.setting.optimizer_tier
            _buffer(node, node, tier=home(index))
        settled = value.but(in_flight=False) if value.in_flight else value
        if self.states.setdefault((kind, index), settled) != settled:
            raise _mismatch(node, f"is {value}, but the same state is {self.states[kind, index]} elsewhere")

    def _is_sharded(self, role: Role, bucket: int) -> bool:
        strategy = self.setting.strategy
        if role is Role.WEIGHT:
            return "shard_weights" in self.applied and self.setting.shards_weights(bucket)
        if role is Role.GRADIENT:
            return "shard_gradients" in self.applied and (strategy.stage >= 2 or bucket in strategy.offloaded_optimizer)
        return "shard_optimizer" in self.applied

    def _state_dtype(self, role: Role, bucket: Bucket) -> torch.dtype:
        if role is Role.GRADIENT:
            return self.setting.options.gradient_dtype(bucket.master_dtype)
        return bucket.dtype if role is Role.WEIGHT else bucket.master_dtype

    def allocate(self, node: Node, index: int) -> None:
        _in_memory(node, self._new_buffer(node, self._bucket(node, index)))

    def discard(self, node: Node, buffer: Node) -> None:
        _buffer(node, buffer)

    def piece(self, node: Node, buffer: Node, start: int, stop: int) -> None:
        value = _buffer(node, buffer)
        _constant(node, start, int)
        _constant(node, stop, int)
        low, high = value.span or (0, self._bucket(node, value.bucket).shard_numel)
        if not low <= start < stop <= high:
            raise _mismatch(node, f"takes elements {start} to {stop} of {buffer}, which holds {low} to {high}")
        if value.form is Form.PARTIAL and self.setting.layout.world_size > 1:
            raise _mismatch(node, f"takes a shard of {buffer}, which is only this rank's term of a sum")
        _gives(node, value.sliced(start, stop))

    def unpack(self, node: Node, buffer: Node, name: str) -> None:
        bucket = self._place(node, name)[0]
        _buffer(
            node, buffer, role=Role.WEIGHT, form=Form.WHOLE, tier=Tier.DEVICE, bucket=bucket.index, dtype=bucket.dtype
        )
        self._is_like_parameter(node, node, name)

    def pack(self, node: Node, value: Node | None, buffer: Node, name: str) -> None:
        bucket = self._place(node, name)[0]
        _buffer(node, buffer, role=Role.GRADIENT, form=Form.PARTIAL, tier=Tier.DEVICE, bucket=bucket.index)
        if value is not None:
            self._is_like_parameter(node, value, name)

    def pack_rows(self, node: Node, value: Node, buffer: Node, name: str, rows: Node) -> None:
        self.pack(node, None, buffer, name)
        added, shape = _tensor(node, value), self._place(node, name)[1].shape
        if not shape or added.shape != (*_tensor(node, rows).shape, *shape[1:]):
            raise _mismatch(node, f"has {added} for the rows {_tensor(node, rows)} of {name}")

    def accumulate(self, node: Node, source: Node, target: Node, scale: float = 1.0) -> None:
        term = _buffer(node, source, role=Role.GRADIENT)
        _in_memory(node, term)
        _constant(node, scale, float, int)
        _gives(node, _buffer(node, target, role=Role.GRADIENT, bucket=term.bucket, span=term.span, tier=term.tier))

    def cast(self, node: Node, source: Node, target: Node) -> None:
        master = _buffer(node, source, role=Role.MASTER)
        _in_memory(node, master)
        _gives(node, _buffer(node, target, role=Role.WEIGHT, bucket=master.bucket, span=master.span, tier=master.tier))

    # Communication and transfers.

    def all_gather(self, node: Node, shard: Node, target: Node) -> None:
        whole = _buffer(node, target, role=Role.WEIGHT, form=Form.WHOLE, tier=Tier.DEVICE)
        same = {"role": Role.WEIGHT, "bucket": whole.bucket, "dtype": whole.dtype, "tier": Tier.DEVICE}
        _buffer(node, shard, **same, form=Form.SHARD, span=(0, self._bucket(node, whole.bucket).shard_numel))
        _gives(node, whole.but(in_flight=True))

    def _reduction(self, node: Node, partial: Node, target: Node, scale: float, form: Form) -> None:
        index = _buffer(node, partial, role=Role.GRADIENT, form=Form.PARTIAL, tier=Tier.DEVICE).bucket
        span = (0, self._bucket(node, index).shard_numel) if form is Form.SHARD else None
        total = _buffer(node, target, role=Role.GRADIENT, form=form, tier=Tier.DEVICE, bucket=index, span=span)
        _constant(node, scale, float, int)
        _gives(node, total.but(in_flight=True))

    def reduce_scatter(self, node: Node, partial: Node, target: Node, scale: float = 1.0) -> None:
        self._reduction(node, partial, target, scale, Form.SHARD)

    def all_reduce(self, node: Node, partial: Node, target: Node, scale: float = 1.0) -> None:
        self._reduction(node, partial, target, scale, Form.WHOLE)

    def _transfer(self, node: Node, source: Node, target: Node, direction: int) -> None:
        sent = _buffer(node, source)
        same = {field: getattr(sent, field) for field in ("role", "form", "bucket", "span", "dtype")}
        arrives = _buffer(node, target, **same)
        if (sent.tier, arrives.tier)[::direction] not in TOWARDS_DEVICE:
            way = "towards" if direction > 0 else "away from"
            raise _mismatch(node, f"copies from {sent.tier} to {arrives.tier}, which isn't one tier {way} the device")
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

    def grad_norm(self, node: Node, gradients: list[Node]) -> None:
        for gradient in gradients:
            if gradient.target is not ops.gradient:
                self._is_summed_gradient(node, gradient)

    def _is_summed_gradient(self, node: Node, gradient: Node, **expected: Any) -> None:
        form = Form.SHARD if "shard_optimizer" in self.applied else _buffer(node, gradient).form
        _buffer(node, gradient, role=Role.GRADIENT, form=form, **expected)

    def update(self, node: Node, master: Node, gradient: Node, moments: list[Node], norm: Node) -> None:
        if getattr(norm, "target", None) is not ops.grad_norm:
            raise _mismatch(node, f"needs the grad_norm, not {norm}")
        if getattr(master, "target", None) is ops.parameter:
            if getattr(gradient, "target", None) is not ops.gradient or gradient.args[1] != master.args[0]:
                raise _mismatch(node, f"needs the gradient of {master.args[0]}, not {gradient}")
            return
        value = _buffer(node, master)
        _in_memory(node, value)
        if value.role not in (Role.MASTER, Role.WEIGHT) or len(moments) != self.setting.moments:
            raise _mismatch(node, f"needs a master or a weight and {self.setting.moments} moments")
        if "precision" in self.applied:
            _buffer(node, master, dtype=self._bucket(node, value.bucket).master_dtype)
        same = {"bucket": value.bucket, "span": value.span, "tier": value.tier}
        self._is_summed_gradient(node, gradient, **same)
        for moment in moments:
            _buffer(node, moment, role=Role.MOMENT, dtype=value.dtype, **same)
        _gives(node, value)
