"""Records ATen ops as FX nodes while they run on fake tensors."""

import bisect
import functools
import operator
import traceback
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from zfx import torch_private
from zfx.capture.bytecode import may_catch, untraced
from zfx.capture.fakes import Fake, Fakes, written_operands
from zfx.capture.numbers import SYMBOLIC
from zfx.capture.prelude import Prelude
from zfx.capture.random_ops import RandomOps
from zfx.capture.symbols import Symbols
from zfx.capture.untraceable import Untraceable, first_line
from zfx.ir import ops
from zfx.ir.dtypes import reconcile
from zfx.ir.effects import Aliases, draws_random_numbers
from zfx.ir.graph import add_node, operands
from zfx.ir.skeleton import empty_graph
from zfx.ir.values import Info, Phase, Result, Role, Value

aten = torch.ops.aten
SAME_AS = {aten._unsafe_view.default: aten.view.default}
UNIQUES = (aten._unique2.default, aten.unique_consecutive.default)
SIZED_BY_DATA = (aten.nonzero.default, aten.repeat_interleave.Tensor, aten.bincount.default, *UNIQUES)
"""The length of their result depends on values. Its other dimensions don't."""
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


def _borrowed_bytes(tensor: torch.Tensor) -> bytes | None:
    with torch_private.without_dispatch_modes():
        return None if tensor.is_meta or tensor.untyped_storage().resizable() else tensor.numpy().tobytes()


def _is_inside_try() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if getattr(frame.f_trace, "by_user", False))
    return any(map(may_catch, frames))


@functools.cache
def _length_of(op: Any) -> Callable[..., int]:
    def length(*args: Any, **kwargs: Any) -> int:
        result = op(*args, **kwargs)
        return len(result[0] if op in UNIQUES else result)

    return length


def _mapped(args: Any, kwargs: dict[str, Any], function: Callable[[Any], Any]) -> tuple[tuple, dict[str, Any]]:
    """An op's operands are at most one list deep."""

    def one(value: Any) -> Any:
        return list(map(function, value)) if isinstance(value, list | tuple) else function(value)

    return tuple(map(one, args)), {name: one(value) for name, value in kwargs.items()}


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype is torch.bool and index.dim() > 0


class Recorder(torch_private.QuickDispatchMode):
    def __init__(
        self, device: torch.device, inputs: Sequence[torch.Tensor], fakes: Fakes, is_dry: bool = False
    ) -> None:
        """`inputs` are the call's real tensors."""
        super().__init__()
        self.device, self.is_dry = device, is_dry
        self.fakes = fakes
        self.symbols = Symbols(fakes.mode, fakes.derived, self.placeholder)
        self.graph, self.end = empty_graph()
        self.phase = Phase.FORWARD
        self.held: list[torch.Tensor] = []
        """Real tensors that the code reached without being passed them, such as buffers."""
        self.constants: dict[int, bytes | None] = {}
        """Those that the code made from Python data, by `id`. One that borrows an array comes with its bytes."""
        self.prelude = Prelude(inputs, self.held, self.constants, self.symbols)
        self.failure: Untraceable | None = None
        self._nodes: dict[int, tuple[torch.Tensor, int, Node | str]] = {}
        self._fakes_of_held: dict[int, torch.Tensor] = {}
        self._symbols: dict[str, Node] = {}
        self._sizes: dict[tuple[Phase, str], Node] = {}
        self._codes: dict[Any, tuple[str, list[str]]] = {}
        self.copied: set[Node] = set()
        """What copies of a template give."""
        self.spare: set[int] = set()
        """The ids of gradients that nothing but one weight's `.grad` will read."""
        self._module_since: list[tuple[int, str]] = []
        self.random = RandomOps(device)
        self.scales: dict[float, Any] = {}
        """The symbol for each number that attention was given in its place."""

    # Sources of values.

    def empty(self, shape: Any, dtype: torch.dtype, device: torch.device, order: Any = None) -> torch.Tensor:
        return self.fakes.empty(shape, dtype, self.device if device.type == "meta" else device, order)

    def describe(self, result: Any) -> Result:
        if isinstance(result, tuple | list):
            return tuple(map(self.describe, result))
        return self.fakes.value_of(result) if isinstance(result, torch.Tensor) else None

    def placeholder(self, name: str, fake: Any) -> None:
        """The graph takes inputs, symbols and held tensors, in that order."""
        earlier = ("input_",) if name.startswith("input_") else ("input_", *self._symbols)
        earlier += ("held_",) * name.startswith("held_")
        successor = next(n for n in self.graph.nodes if n.op != "placeholder" or not n.name.startswith(earlier))
        with self.graph.inserting_before(successor):
            node = self.graph.placeholder(name)
        node.meta["zfx"] = Info(Phase.FORWARD, self.describe(fake))
        if isinstance(fake, torch.Tensor):
            self.bind(fake, node)
        else:
            self._symbols[name] = node
            self.prelude.note(node)

    def bind(self, fake: torch.Tensor, source: Node | str) -> None:
        """A name stands for a parameter, whose node is made where it is first used."""
        memory = torch_private.storage_id(fake)
        self._nodes[id(fake)] = (fake, memory, source)
        if isinstance(source, Node):
            self.prelude.note(source, memory)

    def stand_for(self, node: Node, like: torch.Tensor) -> torch.Tensor:
        """For a node that was copied. The prelude never saw how it is made, and so reads nothing from it."""
        fake = self.fakes.another(like)
        self._nodes[id(fake)] = (fake, torch_private.storage_id(fake), node)
        self.copied.add(node)
        return fake

    def fakes_by_node(self) -> dict[Node | str, torch.Tensor]:
        return {source: fake for fake, _, source in self._nodes.values()}

    def add(self, target: Any, args: tuple, kwargs: dict[str, Any], result: Result, module: str | None = None) -> Node:
        about = Info(self.phase, result, self.module if module is None else module)
        node = add_node(self.graph, target, args, kwargs, about, self.end)
        self.prelude.note(node)
        return node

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
        if (key := torch_private.expression_of(number)) not in self._codes:
            self._codes[key] = self.fakes.derived.code(number)
        expression, symbols = self._codes[key]
        return self.size_node(expression, symbols) if symbols else torch_private.example_of(number)

    def size_node(self, expression: str, symbols: Iterable[str]) -> Node:
        if (key := (self.phase, expression)) not in self._sizes:
            self._sizes[key] = self.add(ops.size, (expression,), {name: self._symbols[name] for name in symbols}, None)
        return self._sizes[key]

    def fake_of(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or isinstance(value, Fake):
            return value
        if id(value) not in self._fakes_of_held:
            if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
                raise Untraceable(f"uses a sparse or subclassed tensor ({type(value).__name__})")
            if value.requires_grad:
                raise Untraceable("uses a tensor that needs a gradient but is neither its parameter nor its argument")
            self._hold(value, self.fakes.like(value, self.device if value.is_meta else value.device))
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

    def record_with_examples(self, func: Any, args: tuple) -> Any:
        """For an op whose result's type doesn't depend on the numbers that it takes. Only its node gets the symbols."""
        numbers = list(map(self.node_of, args[1:]))
        with torch_private.without_dispatch_modes():
            result = self._record(func, (args[0], *map(torch_private.example_of, args[1:])), {})
        node = self.node_of(result)
        node.args = (*node.args[: len(node.args) - len(numbers)], *numbers)
        return result

    def _record(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._is_needless_copy(func, args):
            return args[0] if func is aten.copy_.default else self._alias(args[0])
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if func.namespace in COLLECTIVE_NAMESPACES:
            raise Untraceable("communicates with other ranks")
        if kwargs.get("generator") is not None:
            raise Untraceable("draws from a generator of its own")
        if torch.Tag.inplace_view in func.tags and not isinstance(args[0], Fake):
            raise Untraceable("changes a buffer's shape")
        if func.overloadpacket is aten.set_:
            raise Untraceable("gives a tensor other memory")
        if func is aten._linalg_check_errors.default and _is_inside_try():
            raise Untraceable("may catch an error that depends on a tensor's values")
        if "device" in kwargs and kwargs["device"] == torch.device("meta"):
            if not self.is_dry:
                raise Untraceable("makes a tensor on the meta device")
            kwargs = kwargs | {"device": self.device}

        if func is aten.lift_fresh.default:
            self.constants[id(args[0])] = _borrowed_bytes(args[0])
            func = aten.lift_fresh_copy.default
        elif func is aten.index.Tensor and any(map(_is_mask, args[1])):
            args = (args[0], self._without_masks(*args))
        elif func is aten.masked_select.default:
            shape = torch.broadcast_shapes(args[0].shape, args[1].shape) or (1,)
            values, mask = (self._record(aten.expand.default, (tensor, shape), {}) for tensor in args)
            return self._record(aten.index.Tensor, (values, [mask]), {})
        args = reconcile(func, args, lambda x, dtype: self._record(aten._to_copy.default, (x,), {"dtype": dtype}))
        fake_args, fake_kwargs = _mapped(args, kwargs, self.fake_of)
        node_args, node_kwargs = _mapped(fake_args, fake_kwargs, self.node_of)
        if self.scales and type(scale := kwargs.get("scale")) is float and scale in self.scales:
            node_kwargs["scale"] = self.node_of(self.scales[scale])
        if torch.Tag.data_dependent_output in func.tags:
            if (value := self.prelude.read(func, node_args, node_kwargs, self.phase)) is None:
                raise Untraceable("reads a tensor's value in Python")
            return value
        if func in SIZED_BY_DATA and kwargs.get("output_size") is None:
            result = self._sized_by_data(func, fake_args, node_args, node_kwargs)
        else:
            result = self.fakes.run(func, fake_args, fake_kwargs)
        if result is not None and not isinstance(result, torch.Tensor | tuple | list):
            return result

        node = self.add(SAME_AS.get(func, func), node_args, node_kwargs, self.describe(result))
        if written := written_operands(func, fake_args, fake_kwargs):
            self.prelude.note(node, None, list(map(torch_private.storage_id, written)))
        if draws_random_numbers(func, args, kwargs):
            drawn: Any = result[0] if isinstance(result, tuple | list) and result else result
            self.random.note(node, getattr(drawn, "device", self.device))
        self._bind_result(result, node)
        return result

    def _is_needless_copy(self, func: Any, args: tuple) -> bool:
        """Autograd would keep a real gradient of the right layout. It copies a fake, since the recorder holds that."""
        if func is aten.new_empty_strided.default and id(args[0]) in self.spare:
            return torch_private.accumulating_node() is not None and tuple(args[2]) == args[0].stride()
        if func is aten.copy_.default and id(args[1]) in self.spare:
            return torch_private.storage_id(args[0]) == torch_private.storage_id(args[1])
        return False

    def _alias(self, fake: torch.Tensor) -> torch.Tensor:
        alias = self.fakes.alias(fake)
        self._nodes[id(alias)] = (alias, *self._nodes[id(fake)][1:])
        return alias

    def _without_masks(self, tensor: torch.Tensor, indices: list[Any]) -> list[Any]:
        """As the kernel does, so that only the mask is needed to tell the size."""
        plain: list[Any] = []
        for index in indices:
            if not _is_mask(index):
                plain.append(index)
                continue
            if index.shape != tensor.shape[len(plain) : len(plain) + index.dim()]:
                raise IndexError("The shape of the mask doesn't match that of the indexed tensor.")
            places = self._record(aten.nonzero.default, (index,), {})
            plain += [self._record(aten.select.int, (places, 1, axis), {}) for axis in range(index.dim())]
        return plain

    def _sized_by_data(self, func: Any, args: Any, node_args: Any, node_kwargs: Any) -> Any:
        length = self.prelude.read(_length_of(func), node_args, node_kwargs, self.phase, is_size=True)
        has_weights = func is aten.bincount.default and args[1:] and args[1] is not None
        has_dim = func is aten.unique_consecutive.default and args[3:]
        if length is None or has_weights or has_dim:
            raise Untraceable(f"makes a shape that depends on data ({func})")
        if func in UNIQUES:  # Kernels differ in what they give for a result that isn't asked for, and nothing reads it.
            types = (((length,), args[0].dtype), (args[0].shape, torch.int64), ((length,), torch.int64))
            return tuple(self.empty(shape, dtype, args[0].device) for shape, dtype in types)
        if func is aten.nonzero.default:
            return self.empty((length, args[0].dim()), torch.int64, args[0].device, (1, 0))
        return self.empty((length,), torch.int64 if func is aten.bincount.default else args[0].dtype, args[0].device)

    def _bind_result(self, result: Any, node: Node) -> None:
        if isinstance(result, torch.Tensor):
            self.bind(result, node)
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                if isinstance(item, torch.Tensor | tuple | list):
                    self._bind_result(item, self.add(operator.getitem, (node, index), {}, self.describe(item)))
