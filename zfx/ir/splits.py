"""Which weights the tensor and expert axes split, and along which dimension.

This decides only what a rank gathers and computes. The passes follow each split through the graph, and join it wherever
the model mixes it, so a plan that doesn't suit the model costs time and never changes a result.
"""

import fnmatch
import inspect
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import nn

from zfx.errors import OptionError
from zfx.ir.mesh import EXPERT, TENSOR
from zfx.options import Options

BY_OUTPUTS = ("colwise", "colwise_gather_output", "colwise_rep", "local_colwise", "unit_colwise")
BY_INPUTS = ("rowwise", "rowwise_split_input", "rowwise_rep", "local_rowwise")
WHOLE = (
    *("replicate", "replicated_with_grad_allreduce", "sequence_parallel", "mla_kv_a_proj", "gather", "local"),
    *("embedding_rowwise", "embedding_colwise", "packed_colwise", "packed_rowwise", "local_packed_rowwise"),
    *("moe_tp_experts", "moe_identity_expert", "grouped_gemm", "ep_router", "ep_dispatch_experts", "all_reduce"),
)
"""transformers' styles that place its own collectives, or that zfx leaves to ZeRO."""
CONVOLUTIONS = (nn.Conv1d, nn.ConvTranspose1d)


class WeightSplit(NamedTuple):
    axis: str
    dim: int


def weight_splits(model: nn.Module, options: Options, quantized: Collection[str]) -> dict[str, WeightSplit]:
    """By the names of `named_parameters`."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    splits: dict[str, WeightSplit] = {}
    if (ranks := dict(options.mesh or ()).get(TENSOR, 1)) > 1:
        uses = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
        for parameter, dim in _planned(model, dict(options.tp_plan or ())):
            name = names[id(parameter)]
            if uses[id(parameter)] > 1:  # Where it is tied to an embedding, that reads all of it.
                continue
            if name in quantized:
                raise OptionError(f"The tensor axis can't split the quantized {name}: use the shard or context axis.")
            if parameter.shape[dim] % ranks:
                raise OptionError(
                    f"The tensor axis has {ranks} ranks, which don't divide the {parameter.shape[dim]} "
                    f"{('outputs', 'inputs')[dim]} of {name}: change its size, or pass a tp_plan without that module."
                )
            splits[name] = WeightSplit(TENSOR, dim)
    if options.expert_parallel > 1:
        stacks = [names[id(parameter)] for parameter in _stacked_experts(model, options.expert_parallel)]
        splits |= dict.fromkeys(stacks, WeightSplit(EXPERT, 0))
    return splits


def _own_plan(model: nn.Module) -> dict[str, str]:
    """A wrapper, such as PEFT's, passes on attributes whose names are relative to the model in it."""
    plan: dict[str, str] = {}
    for prefix, module in model.named_modules():
        if isinstance(own := inspect.getattr_static(module, "_tp_plan", None), Mapping):
            plan |= {f"{prefix}.{pattern}".lstrip("."): style for pattern, style in own.items()}
    return plan


def _matches(name: str, pattern: str) -> bool:
    """A pattern may leave out the start of a name, as those of a config do."""
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) >= len(wanted) and all(map(fnmatch.fnmatchcase, parts[-len(wanted) :], wanted))


def _planned(model: nn.Module, given: dict[str, str]) -> list[tuple[nn.Parameter, int]]:
    modules = dict(model.named_modules())
    found = []
    for pattern, style in (given or _own_plan(model)).items():
        if style not in (*BY_OUTPUTS, *BY_INPUTS, *WHOLE):
            raise OptionError(
                f"The tp_plan gives {pattern} the unknown style {style!r}: pass a tp_plan with colwise, rowwise or "
                "replicate there."
            )
        if style in WHOLE:
            continue
        matched = [module for name, module in modules.items() if _matches(name, pattern.removesuffix(".weight"))]
        pairs = [pair for module in matched for pair in _linear(module, style in BY_OUTPUTS)]
        if given and not pairs:
            raise OptionError(f"tp_plan names {pattern!r}, but the model has no linear layer of that name.")
        found += pairs
    if not found:
        raise OptionError(
            f"The mesh has a tensor axis, but no tp_plan says how to split a layer of this {type(model).__name__}: "
            'pass one, such as tp_plan={"layers.*.up": "colwise", "layers.*.down": "rowwise"}.'
        )
    return found


def _linear(module: nn.Module, by_outputs: bool) -> list[tuple[nn.Parameter, int]]:
    """Under an adapter, the layer that it wraps has the largest matrix. The adapter's own matmuls follow the split."""
    layers = (dict(each.named_parameters(recurse=False)) for each in module.modules())
    matrices = [own for own in layers if "weight" in own and own["weight"].dim() == 2]
    if not matrices:
        return []
    own = max(matrices, key=lambda layer: layer["weight"].numel())
    return [(own[name], 0) for name in ("weight", "bias") if name in own] if by_outputs else [(own["weight"], 1)]


def _stacked_experts(model: nn.Module, ranks: int) -> list[nn.Parameter]:
    owners = (module for module in model.modules() if not isinstance(module, CONVOLUTIONS))
    stacks = [p for module in owners for p in module.parameters(recurse=False) if p.dim() == 3 and min(p.shape) > 1]
    if not stacks:
        raise OptionError(
            f"expert_parallel needs experts that are stacked in parameters of three dimensions, and this "
            f"{type(model).__name__} has none: leave the option out."
        )
    if (count := len(max(stacks, key=nn.Parameter.numel))) % ranks:
        raise OptionError(f"expert_parallel={ranks} doesn't divide the {count} experts: choose a number that does.")
    return [stack for stack in stacks if not len(stack) % ranks]
