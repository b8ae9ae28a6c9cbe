"""Records ATen ops as FX nodes while they run on fake tensors."""

import bisect
import operator
import traceback
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from zfx import torch_private
from zfx.capture.bytecode import may_catch, untraced
from zfx.capture.random_ops import RandomOps
from zfx.capture.trees import SYMBOLIC
from zfx.capture.untraceable import Untraceable, first_line
from zfx.ir import ops
from zfx.ir.dtypes import reconcile
from zfx.ir.effects import Aliases, draws_random_numbers
from zfx.ir.graph import add_node, operands
from zfx.ir.skeleton import empty_graph
from zfx.ir.values import Info, Phase, Result, Role, Value
from zfx.torch_private import FakeTensor

aten = torch.ops.aten
SAME_AS = {aten._unsafe_view.default: aten.view.default, aten.lift_fresh.default: aten.lift_fresh_copy.default}
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


def describe(result: Any) -> Result:
    if isinstance(result, tuple | list):
        return tuple(map(describe, result))
    if not isinstance(result, torch.Tensor):
        return None
    shape = tuple(result.shape)
    if all(type(size) is int for size in shape):
        return Value(shape, result.dtype)
    expressions = tuple(str(size) if type(size) is int else torch_private.symbolic_code(size)[0] for size in shape)
    return Value(tuple(map(torch_private.example_of, shape)), result.dtype, symbolic_shape=expressions)


def _borrowed_bytes(tensor: torch.Tensor) -> bytes | None:
    with torch_private.without_dispatch_modes():
        return None if tensor.is_meta or tensor.untyped_storage().resizable() else tensor.numpy().tobytes()


def _is_inside_try() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if getattr(frame.f_trace, "by_user", False))
    return any(map(may_catch, frames))


class Recorder(torch_private.TorchDispatchMode):
    def __init__(self, device: torch.device, symbolic: bool) -> None:
        super().__init__()
        self.device = device
        self.fake_mode = torch_private.new_fake_mode(symbolic)
        self.graph, self.end = empty_graph()
        self.phase = Phase.FORWARD
        self.held: list[torch.Tensor] = []
        """Real tensors that the code reached without being passed them, such as buffers."""
        self.constants: dict[int, bytes | None] = {}
        """Those that the code made from Python data, by `id`. One that borrows an array comes with its bytes."""
        self.failure: Untraceable | None = None
        self._nodes: dict[int, tuple[torch.Tensor, int, Node | str]] = {}
        self._fakes_of_held: dict[int, torch.Tensor] = {}
        self._symbols: dict[str, Node] = {}
        self._sizes: dict[tuple[Phase, str], Node] = {}
        self._module_since: list[tuple[int, str]] = []
        self.random = RandomOps(device)

    # Sources of values.

    def empty(self, shape: Any, dtype: torch.dtype, device: torch.device, order: Any = None) -> torch.Tensor:
        with torch_private.without_dispatch_modes(), self.fake_mode:
            device = self.device if device.type == "meta" else device
            if order is None:
                return torch.empty(shape, dtype=dtype, device=device)
            return torch.empty_permuted(shape, order, dtype=dtype, device=device)

    def placeholder(self, name: str, fake: Any) -> None:
        with self.graph.inserting_before(next(node for node in self.graph.nodes if node.op != "placeholder")):
            node = self.graph.placeholder(name)
        node.meta["zfx"] = Info(Phase.FORWARD, describe(fake))
        if isinstance(fake, torch.Tensor):
            self.bind(fake, node)
        else:
            self._symbols[name] = node

    def bind(self, fake: torch.Tensor, source: Node | str) -> None:
        """A name stands for a parameter, whose node is made where it is first used."""
        self._nodes[id(fake)] = (fake, torch_private.storage_id(fake), source)

    def add(self, target: Any, args: tuple, kwargs: dict[str, Any], result: Result, module: str | None = None) -> Node:
        about = Info(self.phase, result, self.module if module is None else module)
        with self.graph.inserting_before(self.end):
            return add_node(self.graph, target, args, kwargs, about)

    def node_of(self, value: Any) -> Any:
        if isinstance(value, SYMBOLIC):
            return self._size(value)
        if not isinstance(value, torch.Tensor):
            return value
        fake = self.fake_of(value)
        _, storage, source = self._nodes.get(id(fake), (None, None, ""))
        if storage != torch_private.storage_id(fake):
            raise Untraceable("assigns to a tensor's .data, or makes a tensor behind the dispatcher's back")
        if isinstance(source, str):
            weight = Value(tuple(fake.shape), fake.dtype, Role.WEIGHT)
            source = self.add(ops.parameter, (source,), {}, weight, source.rpartition(".")[0])
            self.bind(fake, source)
        return source

    def check_storages(self) -> None:
        for fake, storage, _ in self._nodes.values():
            if storage != torch_private.storage_id(fake):
                raise Untraceable("assigns to a tensor's .data")

    def check_held(self, guarded: Container[int]) -> None:
        """`guarded` has the objects that a guard keeps in their place."""
        if any(id(tensor) not in guarded and id(tensor) not in self.constants for tensor in self.held):
            raise Untraceable("uses a tensor that was made behind the dispatcher's back")
        copies = (root for root in Aliases(self.graph).changed if root.target is aten.lift_fresh_copy.default)
        changed = {operands(root)[0].name for root in copies}
        for position, tensor in enumerate(self.held):
            before = self.constants.get(id(tensor))
            if before is not None and (f"held_{position}" in changed or before != _borrowed_bytes(tensor)):
                raise Untraceable("changes memory that an array and a tensor share")

    def _size(self, number: Any) -> Any:
        expression, symbols = torch_private.symbolic_code(number)
        if not symbols:
            return torch_private.example_of(number)
        if (self.phase, expression) not in self._sizes:
            arguments = {name: self._symbols[name] for name in symbols}
            self._sizes[self.phase, expression] = self.add(ops.size, (expression,), arguments, None)
        return self._sizes[self.phase, expression]

    def fake_of(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or isinstance(value, FakeTensor):
            return value
        if id(value) not in self._fakes_of_held:
            if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
                raise Untraceable(f"uses a sparse or subclassed tensor ({type(value).__name__})")
            if value.requires_grad:
                raise Untraceable("uses a tensor that needs a gradient but is neither its parameter nor its argument")
            device = self.device if value.is_meta else value.device
            with torch_private.without_dispatch_modes(), self.fake_mode:
                fake = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
            self._hold(value, fake)
        return self._fakes_of_held[id(value)]

    def _hold(self, real: torch.Tensor, fake: torch.Tensor) -> None:
        self._fakes_of_held[id(real)] = fake
        self.placeholder(f"held_{len(self.held)}", fake)
        self.held.append(real)

    # Which module an op belongs to.

    def now_in(self, module: str) -> None:
        self._module_since.append((torch_private.next_sequence_number(), module))

    @property
    def module(self) -> str:
        position = len(self._module_since)
        if self.phase is Phase.BACKWARD and not torch.is_grad_enabled():
            number = torch_private.running_sequence_number()
            if number is not None:
                position = bisect.bisect_right(self._module_since, number, key=operator.itemgetter(0))
        return self._module_since[max(position - 1, 0)][1]

    # Recording.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        try:
            # Fake kernels run much Python that isn't the model's.
            return untraced(self._record, func, args, kwargs or {})
        except torch_private.DataDependentOutputException:
            self.failure = Untraceable("reads a tensor's value in Python")
        except torch_private.DynamicOutputShapeException:
            self.failure = Untraceable(f"makes a shape that depends on data ({func})")
        except Untraceable as failure:
            self.failure = failure
        except Exception as error:
            self.failure = Untraceable(f"can't run {func} on fake tensors: {first_line(error)}")
        raise self.failure

    def _record(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if func.namespace in COLLECTIVE_NAMESPACES:
            raise Untraceable("communicates with other ranks")
        if kwargs.get("generator") is not None:
            raise Untraceable("draws from a generator of its own")
        if torch.Tag.inplace_view in func.tags and not isinstance(args[0], FakeTensor):
            raise Untraceable("changes a buffer's shape")
        if func is aten._linalg_check_errors.default and _is_inside_try():
            raise Untraceable("may catch an error that depends on a tensor's values")
        if kwargs.get("device") == torch.device("meta"):
            kwargs = kwargs | {"device": self.device}

        if func is aten.lift_fresh.default:
            # Fake tensors keep the values of small constants, so that Python can still read them.
            self.fake_of(args[0])
            self.constants[id(args[0])] = _borrowed_bytes(args[0])
            fake_args, fake_kwargs = args, kwargs
        else:
            args = reconcile(func, args, lambda x, dtype: self._record(aten._to_copy.default, (x,), {"dtype": dtype}))
            fake_args, fake_kwargs = map_aggregate((args, kwargs), self.fake_of)
        node_args, node_kwargs = map_aggregate((args, kwargs), self.node_of)
        with self.fake_mode, torch_private.symbolic_kernels(self.fake_mode):
            result = func(*fake_args, **fake_kwargs)
        if result is not None and not isinstance(result, torch.Tensor | tuple | list):
            return result
        if isinstance(result, torch.Tensor) and result.layout is not torch.strided:
            raise Untraceable("makes a sparse tensor")

        node = self.add(SAME_AS.get(func, func), node_args, node_kwargs, describe(result))
        if draws_random_numbers(func, args, kwargs):
            drawn: Any = result[0] if isinstance(result, tuple | list) and result else result
            self.random.note(node, getattr(drawn, "device", self.device))
        self._bind_result(result, node)
        return result

    def _bind_result(self, result: Any, node: Node) -> None:
        if isinstance(result, torch.Tensor):
            self.bind(result, node)
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                if isinstance(item, torch.Tensor | tuple | list):
                    self._bind_result(item, self.add(operator.getitem, (node, index), {}, describe(item)))
