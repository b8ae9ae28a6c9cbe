"""Hypothesis strategies. Each shrinks towards one small layer, one rank, stage 0 and no extras."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

from zfx.ir.setting import Logits, Offloaded
from zfx.pipeline import OPTIONAL
from zfx.testing.case import BATCHES, Case
from zfx.testing.optimizers import OPTIMIZERS
from zfx.testing.random_model import MAKERS, RandomModel

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('zfx.testing needs hypothesis: pip install "zfx[testing]"') from error

TIERS = (None, "cpu", "nvme")


@st.composite
def models(draw: st.DrawFn, max_layers: int = 5) -> RandomModel:
    """Chains with branches, residuals, reused modules, and tied, frozen, unused, scalar and odd-sized parameters."""
    layer = st.tuples(st.sampled_from(list(MAKERS)), st.sampled_from([False, False, False, True]))
    layers = draw(st.lists(layer, min_size=1, max_size=max_layers))
    frozen = [position for position, (_, is_frozen) in enumerate(layers) if is_frozen]
    return RandomModel([kind for kind, _ in layers], draw(st.integers(3, 9)), frozen)


@st.composite
def cases(draw: st.DrawFn, **fixed: Any) -> Case:
    """Random jobs. A keyword of `Case` or of `zfx.compile` fixes that choice, to a value or to a strategy."""

    def choose(name: str, *choices: Any) -> Any:
        choice = fixed.get(name, choices[0] if len(choices) == 1 else st.sampled_from(choices))
        return draw(choice) if isinstance(choice, st.SearchStrategy) else choice

    model, ranks = choose("model", models()), choose("ranks", st.integers(1, 8))
    kinds = getattr(model, "kinds", ())
    lowest_stage = 3 if fixed.get("offload_params") else 1 if fixed.get("offload_optimizer") else 0
    stage = choose("stage", *(0, 1, 2, 3, 3)[lowest_stage:])
    options = {
        "stage": stage,
        "precision": choose("precision", None, None, "bf16", "fp16"),
        "grad_dtype": choose("grad_dtype", None, None, "bf16"),
        "bucket_size": choose("bucket_size", 1, 30, 100, None),
        "prefetch_depth": choose("prefetch_depth", None, 0, 1, 4),
        "prefetch_size": choose("prefetch_size", None, None, 0, 100),
        "persistence_threshold": choose("persistence_threshold", None, None, 10),
        "offload_optimizer": choose("offload_optimizer", *TIERS if stage else [None]),
        "offload_params": choose("offload_params", *TIERS if stage == 3 else [None]),
        "fuse": choose("fuse", None, None, True),
        "mesh": (mesh := choose("mesh", None, *_meshes(ranks, kinds))),
        "expert_parallel": choose(
            "expert_parallel",
            None,
            *(n for n in (2, 4) if "experts" in kinds and not dict(mesh or {"shard": ranks}).get("shard", 1) % n),
        ),
        "reduce_dtype": choose("reduce_dtype", None, None, None, "fp32", "bf16"),
        "predivide": choose("predivide", None, None, None, 4.0),
        "quantize_traffic": choose("quantize_traffic", None, None, None, True, "gradients"),
    }
    if options["offload_optimizer"] or options["offload_params"]:
        options["staging_size"] = choose("staging_size", 1)
    others = [name for name in fixed if name not in options and name not in Case.__dataclass_fields__]
    options |= {name: choose(name, None) for name in others}
    options = {name: value for name, value in options.items() if value is not None}
    return Case(
        model,
        choose("inputs", None),
        ranks,
        options,
        choose("strategy", st.just({}) | _budgeted(Case(model, fixed.get("inputs"), ranks, options))),
        choose("without", st.just(()) | st.lists(st.sampled_from(OPTIONAL), unique=True).map(tuple)),
        choose("micro_batches", 1, 1, 2, 3),
        choose("optimizer", *OPTIMIZERS),
        choose("max_grad_norm", None, 0.2),
        choose("batches", *BATCHES[:1] * 5, *BATCHES[1:]),
        choose("loss", st.just(Case.loss)),
        choose("no_sync", False, False, True),
    )


def _meshes(ranks: int, kinds: Collection[str]) -> Iterator[dict[str, int]]:
    """Those with fewer axes come first."""
    tensors = (1, 2, 4) if {"attention", "window"}.intersection(kinds) else (1,)
    for tensor, context, replicas in itertools.product(tensors, range(1, 4), range(1, ranks + 1)):
        shards, rest = divmod(ranks, tensor * context * replicas)
        if not rest and shards < ranks:
            inner = {axis: size for axis, size in (("context", context), ("tensor", tensor)) if size > 1}
            yield {"replicate": replicas, "shard": shards} | inner


@st.composite
def _budgeted(draw: st.DrawFn, case: Case) -> dict[str, Any]:
    """What a memory budget may choose, bucket by bucket."""
    setting = case.setting()

    def some(buckets: frozenset[int]) -> frozenset[int]:
        return draw(st.frozensets(st.sampled_from(sorted(buckets)))) if buckets else buckets

    asked = setting.strategy
    everything = frozenset(range(len(setting.layout.buckets)))
    resident = asked.resident | some(everything) if asked.stage == 3 else asked.resident
    chosen = {
        "resident": resident,
        "offloaded_optimizer": some(asked.offloaded_optimizer),
        "offloaded_weights": some(asked.offloaded_weights - resident),
        "recompute": draw(st.sampled_from([0.0, 1.0, 0.5])),
        "tile": draw(st.sampled_from([None, 1, 2])),
        "undoes_checkpoints": draw(st.booleans()),
        "offloaded_activations": draw(st.sampled_from(Offloaded)),
        "logits": draw(st.sampled_from(Logits)),
    }
    return {name: value for name, value in chosen.items() if value != getattr(asked, name)}
