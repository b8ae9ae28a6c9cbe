"""A stage is a list of passes. This module makes the list and runs it."""

from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Graph

from zfx.errors import OptionError
from zfx.ir.edits import take_edits
from zfx.ir.graph import copy_graph, with_sizes
from zfx.ir.mesh import CONTEXT, EXPERT, TENSOR
from zfx.ir.pass_spec import BUILT_IN, PassSpec
from zfx.ir.setting import Accumulation, Pass, Setting
from zfx.ir.skeleton import StateTypes, declared_state, skeleton
from zfx.ir.verify import infer_types, verify
from zfx.passes.compute.cross_entropy import cross_entropy
from zfx.passes.compute.decompose import decompose
from zfx.passes.compute.documents import documents
from zfx.passes.compute.fold_zeros import fold_zeros
from zfx.passes.compute.functionalize import functionalize
from zfx.passes.compute.fuse import fuse
from zfx.passes.compute.fuse_loops import fuse_loops
from zfx.passes.compute.in_place import in_place
from zfx.passes.compute.low_rank import low_rank
from zfx.passes.compute.prune import prune
from zfx.passes.compute.scatter_rows import scatter_rows
from zfx.passes.compute.simplify import simplify
from zfx.passes.compute.skip_tokens import skip_tokens
from zfx.passes.memory.offload import offload
from zfx.passes.memory.offload_activations import offload_activations
from zfx.passes.memory.recompute import recompute
from zfx.passes.memory.recompute_elementwise import recompute_elementwise
from zfx.passes.memory.rematerialize import rematerialize
from zfx.passes.memory.tile import tile
from zfx.passes.memory.tile_head import tile_head
from zfx.passes.memory.undo_checkpoints import undo_checkpoints
from zfx.passes.overlap.late_waits import late_waits
from zfx.passes.overlap.overlap_update import overlap_update
from zfx.passes.overlap.prefetch import prefetch
from zfx.passes.parallel.blocks import blocks
from zfx.passes.parallel.context import context
from zfx.passes.parallel.exchange import exchange
from zfx.passes.parallel.experts import experts
from zfx.passes.parallel.hybrid import hybrid
from zfx.passes.parallel.tensor import tensor, tensor_heads
from zfx.passes.zero.bucket import bucket
from zfx.passes.zero.muon import muon
from zfx.passes.zero.no_sync import no_sync
from zfx.passes.zero.precision import precision
from zfx.passes.zero.quantize_traffic import quantize_traffic
from zfx.passes.zero.replicate import replicate
from zfx.passes.zero.shard_gradients import shard_gradients
from zfx.passes.zero.shard_optimizer import shard_optimizer
from zfx.passes.zero.shard_weights import shard_weights

OPTIONAL = tuple(name for name, spec in BUILT_IN.items() if spec.optional)


def built_in_passes(setting: Setting) -> dict[str, Pass]:
    strategy = setting.strategy
    offloads = bool(strategy.offloaded_optimizer or strategy.offloaded_weights)
    axes = dict(setting.layout.inner) if strategy.splits else {}
    table: list[tuple[Pass, bool]] = [
        (simplify, True),
        (undo_checkpoints, strategy.undoes_checkpoints),
        (decompose, setting.options.fuse),
        (tile_head, True),
        (functionalize, True),
        (skip_tokens, not axes),
        (cross_entropy, setting.options.fuse),
        (rematerialize, True),
        (recompute, strategy.recompute > 0),
        (recompute_elementwise, setting.options.fuse),
        (prune, True),
        (fold_zeros, True),
        (tensor, TENSOR in axes),
        (context, CONTEXT in axes),
        (tensor_heads, TENSOR in axes),
        (experts, EXPERT in axes),
        (exchange, bool(axes)),
        (documents, True),
        (tile, True),
        (low_rank, True),
        (bucket, True),
        (scatter_rows, True),
        (precision, True),
        (replicate, True),
        (shard_optimizer, strategy.stage >= 1),
        (shard_gradients, strategy.stage >= 2 or offloads or setting.gathers_weights),
        (shard_weights, setting.gathers_weights),
        (prefetch, setting.gathers_weights),
        (hybrid, setting.layout.replicas > 1),
        (offload, offloads),
        (no_sync, setting.accumulation is not Accumulation.SYNCED),
        (quantize_traffic, bool(setting.options.quantize_traffic)),
        (blocks, bool(axes) and setting.gathers_weights),
        (muon, any(spec.orthogonalized for spec in setting.optimizer_state)),
        (overlap_update, setting.cost.overlaps_kernels),
        (late_waits, True),
        (fuse, setting.options.fuse),
        (fuse_loops, setting.options.fuse),
        (offload_activations, bool(strategy.offloaded_activations)),
        (in_place, True),
    ]
    return {rewrite.__name__: rewrite for rewrite, applies in table if applies}


def passes_for(setting: Setting) -> dict[str, Pass]:
    """A user's pass runs after the one that its `after` attribute names, and by default last before fusing."""
    named = list(built_in_passes(setting).items())
    for rewrite in setting.options.passes:
        names = [name for name, _ in named]
        after = getattr(rewrite, "after", "late_waits")
        name = getattr(rewrite, "__name__", type(rewrite).__name__)
        if after not in names:
            raise OptionError(f"The pass {name} is to run after {after!r}, but the passes are {', '.join(names)}.")
        position = names.index(after) + 1
        while position < len(named) and named[position][1] in setting.options.passes:
            position += 1
        while name in (*names, "trace"):
            name += "'"
        named.insert(position, (name, rewrite))
    return dict(named)


def spec_of(name: str, rewrite: Pass, setting: Setting) -> PassSpec:
    """A stand-in for a built-in pass has that one's. A user's pass that declares nothing has to keep everything."""
    default = PassSpec(name) if rewrite in setting.options.passes else BUILT_IN.get(name, PassSpec(name))
    return replace(getattr(rewrite, "spec", default), name=name)


def rewrite_steps(trace: Graph, setting: Setting, passes: dict[str, Pass] | None = None) -> Iterator[tuple[str, Graph]]:
    """Gives the verified graph after each pass. The next pass edits it, so copy it to keep it."""
    graph = with_sizes(trace, dict(setting.strategy.sizes)) if setting.strategy.sizes else copy_graph(trace)
    applied: list[PassSpec] = []
    summary, built_in = None, list(built_in_passes(setting).values())
    passes = passes_for(setting) if passes is None else passes
    for name, rewrite in passes.items():
        graph = rewrite(graph, setting)
        if not isinstance(graph, Graph):
            raise OptionError(f"The pass {name} gave {type(graph).__name__}: it must return the torch.fx.Graph.")
        applied.append(spec_of(name, rewrite, setting))
        edited = take_edits(graph)
        # A user's pass may edit in ways that aren't logged, and the graph that will run doesn't rest on the log.
        if rewrite not in built_in or len(applied) == len(passes):
            infer_types(graph, name)
            edited = None
        summary = verify(graph, setting, applied, summary, edited)
        yield name, graph


def rewrite(trace: Graph, setting: Setting, passes: dict[str, Pass] | None = None) -> Graph:
    *_, (_, graph) = rewrite_steps(trace, setting, passes)
    return graph


def state_for(setting: Setting) -> StateTypes:
    """What a rank holds between steps, whatever is traced later."""
    return declared_state(rewrite(skeleton(setting.layout), setting, built_in_passes(setting)))
