"""Every private corner of torch that zfx relies on. A new torch release can break zfx only here."""

import collections
import contextlib
import functools
import inspect
import logging
import math
import operator
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim._muon import _adjust_lr, _zeropower_via_newtonschulz
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensorMode",
    "TorchDispatchMode",
]

without_dispatch_modes = _disable_current_modes
without_torch_function = torch._C.DisableTorchFunctionSubclass
with_torch_function = torch._C._EnableTorchFunction
without_dynamo = torch._disable_dynamo
without_autocast = torch._C._DisableAutocast
has_storage = torch._C._has_storage
no_torch_function = torch._C._disabled_torch_function_impl

TensorBase = torch._C.TensorBase
FunctionContext = torch._C._FunctionBase
OP_NAMESPACE = type(torch._C._VariableFunctions)
OP_CLASSES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
PYBIND_METHOD = vars(torch._C.FileCheck)["run"]
DISPATCH_SCOPES = (torch._C.DisableTorchFunction, torch._C.DisableTorchFunctionSubclass, torch._C._DisableAutocast)

# Ops.


class QuickDispatchMode(TorchDispatchMode):
    """For use where torch.compile is off already, so that it needn't be switched off for each op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def op_schema(op: Any) -> Any:
    return op._schema if isinstance(op, torch._ops.OpOverload) else None


# Common ops whose function in torch takes the same arguments, and parses them in half the time.
_HAVE_BINDINGS = """mm mm.out addmm addmm.out bmm t transpose.int permute reshape unsqueeze cat clone neg rsqrt
    add.Tensor sub.Tensor mul.Tensor mul.Scalar div.Tensor div.Scalar pow.Tensor_Scalar mean.dim sum.dim_IntList"""
_BINDINGS = {f"aten::{name}": getattr(torch, name.partition(".")[0]) for name in _HAVE_BINDINGS.split()}


def fast_callable(op: Any) -> Callable[..., Any]:
    """The op without its Python wrapper."""
    return _BINDINGS.get(op.name(), op._op) if isinstance(op, torch._ops.OpOverload) else op


def enter_node(node: Any, before: Any) -> None:
    """The rest of `create_node`, which takes several times as long. Its name must be reserved. `before` may be None."""
    graph, op = node.graph, node.op
    graph._insert(node) if before is None else before.prepend(node)
    graph._graph_namespace._obj_to_name[node] = node.name
    graph._find_nodes_lookup_table.table[op, node.target if op == "call_function" else None][node] = None
    graph._len += 1


def reserve_name(graph: Any, base: str) -> str:
    """The next of `base`, `base_1` and so on. fx is asked only for the first, since it parses each request."""
    names = graph._graph_namespace
    count = names._base_count.get(base)
    if count is None or (name := f"{base}_{count + 1}") in names._used_names:
        return names.create_name(base, None)
    names._base_count[base] = count + 1
    names._used_names.add(name)
    return name


def reserve_names_of(graph: Any, other: Any) -> None:
    graph._graph_namespace._used_names.update(node.name for node in other.nodes)
    graph._graph_namespace._base_count.update(other._graph_namespace._base_count)


# A node's `all_input_nodes`, `args` and `kwargs`, without a call in Python or a copy.
input_nodes: Callable[[Any], Collection[Any]] = operator.attrgetter("_input_nodes")
node_args, node_kwargs = operator.attrgetter("_args"), operator.attrgetter("_kwargs")
node_position = operator.attrgetter("_sort_key")
is_erased: Callable[[Any], bool] = operator.attrgetter("_erased")
map_nodes: Callable[[Any, Callable[[Any], Any]], Any] = torch._C._fx_map_arg


def called_targets(graph: Any) -> list[Any]:
    """What a graph's nodes call, from the index behind `find_nodes`."""
    index = graph._find_nodes_lookup_table.table
    return [target for (op, target), nodes in index.items() if nodes and op == "call_function"]


@functools.cache
def is_composite(op: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


@functools.cache
def is_aten_name(name: str) -> bool:
    return bool(torch._C._jit_get_schemas_for_operator(f"aten::{name}"))


def runs_before_dispatch_modes(op: Any) -> bool:
    """Whether an op from outside ATen has one kernel for all tensors, which is then given the fake ones."""
    overloads = [op] if isinstance(op, torch._ops.OpOverload) else [getattr(op, name) for name in op.overloads()]
    return any(o.namespace not in ("aten", "prim", "profiler") and is_composite(o) for o in overloads)


DEVICE_MODE = DeviceContext.__torch_function__.__code__


def function_modes() -> list[Any]:
    """The active modes of `__torch_function__`. That of `with torch.device(...)` is given as its device."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return [mode.device if isinstance(mode, DeviceContext) else mode for mode in modes]


def default_device_again() -> Callable[[], Any]:
    """Makes a context with the present default device, which torch takes away while backward runs."""
    device = next((mode for mode in function_modes() if type(mode) is torch.device), None)
    return lambda: contextlib.nullcontext() if device is None or function_modes() else device


def native_x86_matmuls() -> set[torch.dtype]:
    """The 16-bit types that this processor can multiply without converting them."""
    has_fp16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    native = {torch.bfloat16: torch.cpu._is_avx512_bf16_supported(), torch.float16: has_fp16}
    return {dtype for dtype, is_native in native.items() if is_native}


# Tensors.

VERSION_COUNTING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
keeping_versions = torch.autograd._unsafe_preserve_version_counter


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def shares_storage(tensor: torch.Tensor) -> bool:
    """Whether any other tensor is a view of the same memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2 or tensor._use_count() > 1  # type: ignore[attr-defined]


def has_other_views(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether any tensor but these, which share one storage, and their base shares it too."""
    known = {each._cdata for tensor in tensors for each in (tensor, tensor._base) if each is not None}
    storage = tensors[0].untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > len(known) + 1


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it stands for several, under vmap or `is_grads_batched`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def mark_as_parameter(tensor: Any) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` hold for a subclass."""
    vars(tensor)["_is_param"] = True


def make_wrapper(cls: type, like: torch.Tensor, device: torch.device) -> Any:
    """A tensor subclass instance with metadata and no memory."""
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


class Absent:
    """Hides an attribute that a class inherits from one of torch's."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        raise AttributeError(self._name)


def set_memory(wrapper: torch.Tensor, storage: torch.UntypedStorage, offset: Any, like: Any = None) -> None:
    """Gives a wrapper subclass memory that C++ can read. Neither the subclass nor autograd notices."""
    with (
        without_torch_function(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowAutograd(),
        outside_transforms(),
        torch._C._ExcludeDispatchKeyGuard(VERSION_COUNTING),
    ):
        like = wrapper if like is None else like
        torch.Tensor.set_(wrapper, storage, offset, like.shape, like.stride())


def make_shell(cls: Any, like: torch.Tensor) -> Any:
    """Like `make_wrapper`, for sizes that may be symbolic. Its storage is empty."""
    shell = torch.Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=like.device, storage_size=0
    )
    torch._C._set_conj(shell, like.is_conj())
    torch._C._set_neg(shell, like.is_neg())
    return shell


def copy_shell(shell: torch.Tensor, base: torch.Tensor | None) -> Any:
    """It has the storage of `base`, or one of its own. C++ that asks for a pointer gets an error, not a null one."""
    copy = torch.Tensor._make_wrapper_subclass(type(shell), (), dtype=shell.dtype, device=shell.device)
    if base is None:
        base = torch.Tensor._make_wrapper_subclass(type(shell), (), dtype=shell.dtype, device=shell.device)
        torch._C._set_throw_on_mutable_data_ptr(base)
    reshape_shell(copy, shell)
    torch._functionalize_unsafe_set(copy, base)
    return copy


def reshape_shell(shell: torch.Tensor, like: torch.Tensor) -> None:
    with torch._C._DisableTorchDispatch():
        shell.data = like


def forget_constant(fake: Any) -> None:
    """torch's fake tensors keep the values of small constants."""
    fake.constant = None


def make_subclass(cls: Any, data: torch.Tensor) -> Any:
    return torch.Tensor._make_subclass(cls, data, False)


def group_count() -> int:
    """The process groups that this rank is in."""
    return len(torch.distributed.distributed_c10d._world.pg_names)


def _caller(module: str, function: str) -> FrameType | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code.co_name == function)
    return next((frame for frame in frames if frame.f_globals.get("__name__") == module), None)


def running_clip() -> tuple[list[Any], float] | None:
    """The parameters and the order of the norm, within `clip_grad_norm_`."""
    frame = _caller("torch.nn.utils.clip_grad", "clip_grad_norm_")
    return None if frame is None else (frame.f_locals["parameters"], float(frame.f_locals["norm_type"]))


class ScheduleStep:
    """A `step` of one of torch's pipeline schedules, which shows its stages the inputs only after they have begun."""

    def __init__(self, frame: FrameType) -> None:
        self.frame, self._call, self.schedule = frame, frame.f_locals, frame.f_locals["self"]
        self.stages: list[Any] = getattr(self.schedule, "_stages", None) or [self.schedule._stage]
        self.count: int = self.schedule._n_microbatches

    @staticmethod
    def running() -> "ScheduleStep | None":
        frame = _caller("torch.distributed.pipelining.schedules", "step")
        return None if frame is None else ScheduleStep(frame)

    def microbatches(self) -> list[tuple[Any, Any]]:
        """The args and kwargs of each. From torch 2.14 the user may have split them."""
        args, kwargs = self.schedule._split_inputs(self._call["args"], self._call["kwargs"])
        return list(zip(self._call.get("arg_mbs") or args, self._call.get("kwarg_mbs") or kwargs, strict=False))

    def start_anew(self, inferring: list[Any]) -> None:
        """Has the stages allocate their receive buffers again, and those that are `inferring` find the shapes."""
        for name in vars(self.schedule):
            if name.endswith(("_forward_initialized", "_backward_initialized")):
                setattr(self.schedule, name, False)
        for stage in (stage for stage in inferring if hasattr(stage, "inputs_meta")):
            stage.inputs_meta = stage._outputs_meta = None


def expected_outputs(stage: Any) -> Sequence[Any]:
    """Has the shape and dtype of each tensor that the next pipeline stage has room for."""
    return stage._stage_meta.outputs if hasattr(stage, "_stage_meta") else stage.get_outputs_meta()


def dtensor_spec(mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], dtype: torch.dtype) -> Any:
    strides = torch.empty(shape, device="meta").stride()
    return DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), strides, dtype))


def placements(tensor: Any) -> tuple[Placement, ...]:
    """As DTensor's dispatcher sees them."""
    return tensor._spec.placements


def whole_shape(tensor: torch.Tensor) -> torch.Size:
    """A DTensor's, without its torch function."""
    return tensor._spec.shape if isinstance(tensor, DTensor) else tensor.shape


class CustomShard(Shard):
    """What torch asks of a placement whose local tensor is a range of elements."""

    def _to_replicate_tensor(self, local: torch.Tensor, mesh: DeviceMesh, axis: int, shape: Any) -> torch.Tensor:
        split = [math.prod(shape)] if local.dim() == 1 else shape
        return super()._to_replicate_tensor(local, mesh, axis, split).view(shape)

    def _local_shard_size_and_offset(self, curr_local_size: int, *_: Any, **__: Any) -> tuple[int, int]:
        """The rectangle to slice a shard from is the whole tensor."""
        return curr_local_size, 0


def plain_dtensor(tensor: DTensor) -> DTensor:
    """The same memory, without the subclass."""
    return DTensor.__new__(DTensor, tensor._local_tensor, tensor._spec, requires_grad=False)


def with_local(tensor: Any, local: torch.Tensor) -> Any:
    """A DTensor of the same class, mesh and placements."""
    return DTensor.__new__(type(tensor), local, tensor._spec, requires_grad=False)


def set_local_tensor(tensor: Any, local: torch.Tensor) -> None:
    tensor._local_tensor = local


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def post_accumulate_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def take_hooks(tensor: torch.Tensor) -> tuple[Any, Any]:
    """Removes the dicts of a leaf's gradient and post-accumulate hooks, to which their handles still refer."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    tensor._backward_hooks = tensor._post_accumulate_grad_hooks = None  # type: ignore[assignment]
    return hooks


def hook_leaf(leaf: torch.Tensor, hook: Callable[..., Any]) -> None:
    """Makes `hook` the only gradient hook of a leaf, even of one that is frozen for now."""
    with without_torch_function():
        leaf._backward_hooks = collections.OrderedDict({-1: hook})


# CUDA streams. torch's public calls look the device up anew each time, which takes longer than a launch.


def stream_handle(device: int) -> int:
    """The driver's handle of the current stream."""
    return torch._C._cuda_getCurrentRawStream(device)


def current_stream(device: int) -> "torch.cuda.Stream":
    """One object for each stream."""
    return _stream(*torch._C._cuda_getCurrentStream(device))


@functools.cache
def _stream(number: int, device: int, kind: int) -> "torch.cuda.Stream":
    return torch.cuda.Stream(stream_id=number, device_index=device, device_type=kind)


def run_on_stream(stream: "torch.cuda.Stream", work: Callable[[], object]) -> None:
    device, (previous, index, kind) = torch._C._cuda_getDevice(), torch._C._cuda_getCurrentStream(stream.device_index)
    torch._C._cuda_setStream(stream.stream_id, index, kind)
    try:
        work()
    finally:
        torch._C._cuda_setStream(previous, index, kind)
        if device != index:  # Setting a stream sets its device.
            torch._C._cuda_setDevice(device)


# Modules.


def parameter_dict(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def set_parameter_dict(module: torch.nn.Module, parameters: dict[str, Any]) -> None:
    module.__dict__["_parameters"] = parameters


LOADING_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


def set_converter(module: torch.nn.Module, converter: Callable[..., Any]) -> None:
    """Replaces, for one module, the method behind `to`, `cuda`, `float` and the like."""
    module.__dict__["_apply"] = converter


def child_dict(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def hook_dicts(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def global_hook_dicts() -> list[dict[int, Any]]:
    owner = torch.nn.modules.module
    return [
        owner._global_forward_pre_hooks,
        owner._global_forward_hooks,
        owner._global_backward_pre_hooks,
        owner._global_backward_hooks,
    ]


# Autograd.

graph_task_id = torch._C._current_graph_task_id
will_run = torch._C._will_engine_execute_node
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
next_sequence_number = torch._C._autograd._get_sequence_nr


def in_backward() -> bool:
    return graph_task_id() != -1


def backward_reaches_all_leaves() -> bool:
    """Whether the running pass is a plain `backward()`, rather than `autograd.grad` or one with `inputs`."""
    return torch.autograd._is_checkpoint_valid()


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def running_sequence_number() -> int | None:
    """Which forward op the autograd engine is differentiating."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def function_of(node: Any) -> Any:
    """The `torch.autograd.Function` whose backward the node runs."""
    return node._forward_cls


def saved_by(node: Any) -> list[tuple[Any, bool]]:
    """What a custom Function's node has saved, without any check, and whether a hook has packed it."""
    return [(saved.data, saved.unpack_hook is not None) for saved in node._raw_saved_tensors]


def on_hooks(function: Any, callback: Callable[[Any, dict[int, Any]], None]) -> None:
    """When a node of zfx's own Function or its output gets hooks, `callback` gets the node and the dict of them."""

    def register(node: Any, tensor: Any) -> None:
        callback(node, tensor._backward_hooks)
        torch._C._FunctionBase._register_hook_dict(node, tensor)

    def register_prehook(node: Any, hook: Any) -> Any:
        handle = torch._C._FunctionBase.register_prehook(node, hook)
        callback(node, handle.hooks_dict_ref())
        return handle

    function._backward_cls._register_hook_dict, function._backward_cls.register_prehook = register, register_prehook


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def may_be_in_checkpoint() -> bool:
    """In its forward with gradients, or in its recomputation."""
    return has_saved_tensor_hooks() or in_backward()


def only_records(mode: Any) -> bool:
    """Whether nothing but this dispatch mode, autograd and torch's own checkpointing sees the ops that run."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    sees_saves = hooks is not None and getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint"
    is_alone = _get_current_dispatch_mode_stack() == [mode] and all(type(m) is torch.device for m in function_modes())
    return is_alone and not (sees_saves or is_transforming() or torch.is_inference_mode_enabled())


def is_transforming() -> bool:
    """Whether a transform of torch.func or forward-mode AD is under way."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def outside_transforms() -> Any:
    if not torch._C._are_functorch_transforms_active():
        return contextlib.nullcontext()
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def running_node() -> Any:
    return torch._C._current_autograd_node()


def accumulating_node() -> Any:
    """The running node, if it adds to a leaf's `.grad`."""
    node = torch._C._current_autograd_node()
    return node if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def has_torch_function_on() -> bool:
    return torch._C._is_torch_function_enabled()


def in_custom_function() -> bool:
    """Whether the forward or backward of a `torch.autograd.Function` is running."""
    if not torch._C._is_fwd_grad_enabled():  # `apply` switches it off, as only inference mode does too.
        return not torch.is_inference_mode_enabled()
    is_custom = isinstance(torch._C._current_autograd_node(), torch.autograd.function.BackwardCFunction)
    return is_custom and not torch.is_grad_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    autograd: Any = torch._C._autograd
    hooks = []
    while (top := autograd._top_saved_tensors_default_hooks(True)) is not None:
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


# Symbolic shapes. Their modules take a second to import, so that waits until shapes vary.


def new_fake_mode(symbolic: bool) -> FakeTensorMode:
    shapes = None
    if symbolic:
        import torch._dispatch.python  # noqa: F401 (it registers the Python dispatcher)
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=shapes)
    mode.cache_enabled &= not symbolic  # Such entries serve only one trace, which has a cache of its own.
    mode._allow_unsafe_data_ptr_access = False  # C++ that asks for a pointer gets an error, not a null one.
    return mode


def symbolic_kernels(mode: FakeTensorMode) -> Any:
    """Many C++ meta kernels would fix a symbolic size, where their Python twins don't."""
    return contextlib.nullcontext() if mode.shape_env is None else torch._C._EnablePythonDispatcher()


def symbolic_composites(mode: FakeTensorMode) -> Any:
    """Before torch 2.13, ops such as `linear` fix a symbolic size while they decompose, ahead of any dispatch mode."""
    return symbolic_kernels(mode) if torch.__version__ < "2.13" else contextlib.nullcontext()


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """Fake kernels log a traceback before they raise, though zfx then just runs the code eagerly."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def new_symbol(mode: Any, name: str, example: int | float, is_size: bool) -> Any:
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    shapes = mode.shape_env
    create = shapes.create_symbol if is_size else shapes.create_unspecified_symbol
    example = float(example) if isinstance(example, float) else example
    symbol = create(example, ConstantSource(name), DimDynamic.DYNAMIC)
    return (shapes.create_symfloatnode if type(example) is float else shapes.create_symintnode)(symbol, hint=example)


def is_float_symbol(name: str) -> bool:
    return name.startswith("zf")


def symbolic_code(number: Any) -> tuple[str, list[str]]:
    """Python code for a symbolic number, and the symbols in it."""
    from torch.utils._sympy.printers import PythonPrinter

    expression = number.node.expr
    return PythonPrinter().doprint(expression), sorted(map(str, expression.free_symbols))


def is_compound_float(number: Any) -> bool:
    return type(number) is torch.SymFloat and not number.node.expr.is_Atom


def rebind_symbol(number: Any, symbol: Any) -> None:
    number.node = symbol.node


def assumed(mode: Any) -> Sequence[Any]:
    """What has been assumed of a mode's symbols so far. The list grows."""
    return mode.shape_env.guards


def code_of_assumption(guard: Any) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(guard.expr)


def expression_of(number: Any) -> Any:
    """Hashable, and equal for symbolic numbers that were computed alike."""
    return number.node._expr


def symbol_name(symbol: torch.SymInt) -> str:
    return str(symbol.node._expr)


def example_of(number: Any) -> Any:
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def shape_guard(mode: Any, symbols: Sequence[Any], ignore_static: bool = True) -> Callable[[Sequence[Any]], bool]:
    """Whether what the trace assumed of its symbols holds for other values."""
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    sources = [LocalSource(f"t{i}") for i in range(len(symbols))]
    guards = mode.shape_env.produce_guards(symbols, sources, ignore_static=ignore_static)
    # torch's own expression joins them without brackets, so that an `or` in one guard overrules those before it.
    code = compile(" and ".join(f"({guard})" for guard in guards) or "True", "<shape guard>", "eval")
    return lambda values: eval(code, SYMPY_INTERP, {"L": {f"t{i}": value for i, value in enumerate(values)}})


Kernel = Callable[[Sequence[Any]], Sequence[Any]]
Built = Callable[[Sequence[Any]], Kernel | None]
"""Gives what runs inputs of one layout, unless they break what Inductor assumed."""


class NotCached(Exception):
    pass


def inductor(module: torch.fx.GraphModule, inputs: Sequence[Any], symbolic: bool, only_cached: bool = False) -> Built:
    """Compiles a pure ATen graph of tensors and ints, which needs no Dynamo. The tensors may be fake."""
    mode = new_fake_mode(symbolic=True)  # Inductor's caches need a shape environment.
    fakes = [_example(mode, f"t{place}", x, symbolic) for place, x in enumerate(inputs)]
    # The caches keep guards only on symbols that are inputs themselves.
    sizes = _geometry(fakes)
    symbols = {n.node.expr: i for i, n in enumerate(sizes) if isinstance(n, torch.SymInt) and n.node.expr.is_Symbol}
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
        for place in symbols.values():
            module.graph.placeholder(f"size_{place}")
    module.recompile()
    call = _compile_fx(module, [*fakes, *(sizes[place] for place in symbols.values())], mode, only_cached)
    kinds, holds = _kinds(inputs), shape_guard(mode, fakes, ignore_static=False)

    def kernel_for(examples: Sequence[Any]) -> Kernel | None:
        if _kinds(examples) != kinds or not holds([*map(_meta, examples)]):
            return None
        numbers = [*map(_geometry(examples).__getitem__, symbols.values())]
        return lambda values: call([*values, *numbers])

    return kernel_for


def _example(mode: Any, name: str, x: Any, symbolic: bool) -> Any:
    """The same for a real input and for a fake one, so that both find the same entry in the cache."""
    from torch._dynamo.source import LocalSource

    if not isinstance(x, torch.Tensor):
        return new_symbol(mode, name, operator.index(x), is_size=False)
    shape, strides = x.shape, x.stride()
    if symbolic:
        shape, strides, _ = mode.shape_env.create_symbolic_sizes_strides_storage_offset(_meta(x), LocalSource(name))
    with mode:
        return _aligned_like(x, torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device))


def _meta(x: Any) -> Any:
    is_tensor = isinstance(x, torch.Tensor)
    return _aligned_like(x, torch.empty_strided(x.shape, x.stride(), device="meta")) if is_tensor else x


def _aligned_like(x: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Where a tensor starts matters only to Triton, which has faster code for those aligned to 16 bytes."""
    is_aligned = not x.is_cuda or x.storage_offset() * x.itemsize % 16 == 0
    return new if is_aligned else new.set_(new.untyped_storage(), 1, new.shape, new.stride())


def _geometry(values: Sequence[Any]) -> list[Any]:
    return [number for x in values if isinstance(x, torch.Tensor) for number in (*x.shape, *x.stride())]


def _kinds(values: Sequence[Any]) -> list[Any]:
    return [(x.dim(), x.dtype, x.device) if isinstance(x, torch.Tensor) else type(x) for x in values]


def _compile_fx(module: torch.fx.GraphModule, fakes: list[Any], mode: FakeTensorMode, only_cached: bool) -> Any:
    """Gives a function of a list."""
    from torch._dynamo.convert_frame import compile_lock
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.output_code import CompiledFxGraph

    def give_up(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotCached

    # Inductor takes seconds to try out whether torch's library has code for AVX, which the library can simply tell.
    is_known = config.cpp.vec_isa_ok is None and _has_widest_vectors()
    with compile_lock, config.patch({"cpp.vec_isa_ok": True} if is_known else {}), tracing(TracingContext(mode)):
        compiled: Any = compile_fx(module, fakes, inner_compile=give_up if only_cached else compile_fx_inner)
    # AOTAutograd's layers take longer to enter than a small kernel takes to run, and a pure graph needs none of them.
    inner = inspect.unwrap(compiled, stop=lambda layer: isinstance(layer, CompiledFxGraph))
    return inner.current_callable if isinstance(inner, CompiledFxGraph) else lambda values: compiled(*values)


def _has_widest_vectors() -> bool:
    """Whether torch's own kernels use the widest vectors of this x86 processor."""
    return torch.backends.cpu.get_cpu_capability() == ("AVX512" if torch.cpu._is_avx512_supported() else "AVX2")


def is_step_tracked(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a scheduler has wrapped `step`, to see that it is called first."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def track_step(optimizer: Any) -> None:
    """Does the same for the `step` of the optimizer's present class."""
    reference = weakref.ref(optimizer)

    def step(*args: Any, **kwargs: Any) -> Any:
        owner: Any = reference()
        owner._opt_called = True
        return type(owner).step(owner, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    optimizer.step = step


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """The `step` of its class, without torch's hooks around it."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def orthogonalized(matrix: torch.Tensor, coefficients: Any, steps: int, eps: float) -> torch.Tensor:
    """As by torch's Muon. It may change `matrix`."""
    return _zeropower_via_newtonschulz(matrix, coefficients, steps, eps)


def muon_lr_factor(adjust_lr_fn: str | None, shape: Sequence[int]) -> float:
    return _adjust_lr(1.0, adjust_lr_fn, torch.Size(shape))
