"""Runs a case's graph after each pass on simulated ranks, and holds it against plain PyTorch and the ZeRO formulas."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from zfx.errors import OptionError
from zfx.ir import ops
from zfx.ir.graph import copy_graph, find, info, operands, phase_of
from zfx.ir.pass_spec import Property, averaged_axes
from zfx.ir.setting import Accumulation, Pass, Setting
from zfx.ir.verify import infer_types, verify
from zfx.pipeline import passes_for, spec_of
from zfx.testing import blocks, formulas
from zfx.testing.case import Case, CheckFailure
from zfx.testing.cluster import Cluster
from zfx.testing.memory import widened
from zfx.testing.optimizers import OPTIMIZERS
from zfx.testing.subject import Named, Observed, Subject

STEPS = 2  # The second one sees stale weights and moments.


@dataclass(frozen=True)
class Outcome:
    """What `check` returns: each pass's graph, the final weights, and the bytes that a rank sends and holds."""

    graphs: dict[str, Graph]
    """The trace, and the graph after each pass."""
    weights: Named
    """The whole master weights after the last step."""
    wire_bytes: float
    """What a rank sends in one step."""
    state_bytes: dict[str, int]
    """What a rank holds between steps, by tier."""


def check(
    case: Case,
    *,
    tolerance: float | None = None,
    each_pass: bool = True,
    verifier: bool = True,
    replace: Mapping[str, Pass] | None = None,
) -> Outcome:
    """Raises VerificationError or CheckFailure, which name the first pass whose graph is wrong.

    `tolerance` is for losses and gradients, relative to their largest element, and by default follows the precision.
    Without `each_pass`, only the last graph is run. `replace` gives stand-ins for built-in passes, by name.
    """
    if not isinstance(case, Case):
        raise OptionError(f"check takes a zfx.testing.Case, not a {type(case).__name__}.")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        subject = Subject(case)
        passes = {name: (replace or {}).get(name, rewrite) for name, rewrite in passes_for(subject.setting).items()}
        passes = {name: rewrite for name, rewrite in passes.items() if name not in case.without}
        settings = [subject.setting, *[subject.setting.but(accumulation=Accumulation.LOCAL)] * case.no_sync]
        rewrites = [_rewrite(trace.graph, each, passes, verifier) for each in settings for trace in subject.traces]
        names, given, checked = list(rewrites[0]), Property.NONE, None
        for name in names:
            given |= spec_of(name, passes[name], subject.setting).gives if name in passes else given
            size = subject.setting.layout.mesh.size(*averaged_axes(given))
            graphs = [graphs[name] for graphs in rewrites]
            can_run = Property.SPLIT not in given or Property.AVERAGED in given
            if (
                can_run
                and (each_pass or name == names[-1])
                and checked != (checked := (size, list(map(_code, graphs))))
            ):
                with _blaming(name, size):
                    cluster = Cluster(subject, graphs, size)
                    weights, trained = _train(cluster, tolerance or _tolerance(subject), Property.QUANTIZED in given)
        with _blaming(names[-1], size):
            return Outcome(rewrites[0], weights, *_check_formulas(cluster, trained))


def _rewrite(trace: Graph, setting: Setting, passes: Mapping[str, Pass], verifier: bool) -> dict[str, Graph]:
    graphs, graph, summary = {"trace": trace}, trace, None
    applied = []
    for name, rewrite in passes.items():
        graphs[name] = graph = rewrite(copy_graph(graph), setting)
        if not isinstance(graph, Graph):
            raise OptionError(f"The pass {name} gave {type(graph).__name__}: it must return the torch.fx.Graph.")
        infer_types(graph, name)
        applied.append(spec_of(name, rewrite, setting))
        summary = verify(graph, setting, applied, summary) if verifier else None
    return graphs


def _code(graph: Graph) -> list[Any]:
    return [(node.name, node.target, repr((node.args, node.kwargs)), info(node)) for node in graph.nodes]


@contextlib.contextmanager
def _blaming(name: str, size: int) -> Iterator[None]:
    try:
        yield
    except CheckFailure as failure:
        where = "In the trace" if name == "trace" else f"After the pass {name}"
        failure.args = (f"{where}, on {size} simulated rank{'s' * (size > 1)}: {failure}.",)
        raise


def _tolerance(subject: Subject) -> float:
    options, buckets = subject.setting.options, subject.setting.layout.buckets
    dtypes = {
        dtype
        for b in buckets
        if b.trainable
        for dtype in (b.dtype, options.wire_dtype(b.dtype), options.gradient_dtype(b.master_dtype))
    }
    return max([1e-4, *(8 * torch.finfo(dtype).eps for dtype in dtypes)])


def _require_close(what: str, found: Tensor, expected: Tensor, allowed: float | Tensor) -> None:
    if found.shape != expected.shape:
        raise CheckFailure(f"{what} has the shape {list(found.shape)}, and {list(expected.shape)} in plain PyTorch")
    found, expected = widened(found).flatten(), widened(expected).flatten()
    if not expected.isfinite().all():
        raise OptionError(f"In plain PyTorch, {what} isn't finite: give the case smaller inputs or more precision.")
    wrong = ~((found - expected).abs() <= (allowed.flatten() if isinstance(allowed, Tensor) else allowed))
    if wrong.any():
        at = int(wrong.nonzero()[0])
        hint = " (NaN is memory that was new, in flight or discarded)" if found[at].isnan() else ""
        raise CheckFailure(f"{what} is {found[at]:.6g}{hint} at element {at}, and {expected[at]:.6g} in plain PyTorch")


def _train(cluster: Cluster, tolerance: float, is_quantized: bool) -> tuple[Named, set[str]]:
    """Each comparison starts from what the last one accepted, so that rounding doesn't pile up."""
    subject, case = cluster.subject, cluster.case
    setting, places = subject.setting, subject.setting.layout.places
    in_blocks = {name: slot for name, (b, slot) in places.items() if is_quantized and blocks.takes_weights(setting, b)}
    # A gradient makes up to three trips.
    lost = 3 * blocks.ERROR * case.micro_batches * (is_quantized and setting.options.quantizes("gradients"))
    working = {name: weight.to(places[name][0].dtype) for name, weight in subject.initial.items()}
    plain = {name: weight.to(places[name][0].master_dtype, copy=True) for name, weight in subject.initial.items()}
    optimizer = OPTIMIZERS[case.optimizer].plain(list(plain.values()))
    for step in range(STEPS):
        arrived = {name: blocks.gathered(working[name], slot) for name, slot in in_blocks.items()}
        expected = subject.plain_step(working | arrived, step, len(cluster.ranks))
        found = cluster.step(step, expected.gradients)
        # Ranks that share a step send terms that may cancel, so what those lose goes by the largest gradient.
        is_split = bool(setting.layout.inner)
        _compare(found, expected, tolerance + lost * is_split, lost, f"in step {step + 1}")
        before = {name: weight.clone() for name, weight in plain.items()}
        for name, weight in plain.items():
            weight.grad = found.gradients[name].to(weight.dtype, copy=True) if name in expected.gradients else None
        if case.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(plain.values(), case.max_grad_norm)
        optimizer.step()
        if step + 1 == STEPS:
            cluster.settle()
        masters, working = cluster.weights("master"), cluster.weights("weight")
        for name, master in masters.items():
            if master.is_floating_point() and master.numel():
                # Until the precision pass, a bucket's master and moments are 16 bits wide.
                rounding = 4 * torch.finfo(master.dtype).eps
                change = (plain[name] - before[name]).abs().max() + 0.1
                _require_close(
                    f"{name} after step {step + 1}", master, plain[name], rounding * (plain[name].abs() + 4 * change)
                )
                plain[name].copy_(master)
            _require_close(
                f"the working {name} after step {step + 1}", working[name], master.to(working[name].dtype), 0
            )
    return masters, set(expected.gradients)


def _compare(found: Observed, expected: Observed, tolerance: float, lost_in_travel: float, when: str) -> None:
    for key, loss in expected.losses.items():
        whose = f"rank {key[1]}'s"
        _require_close(f"{whose} loss {when}", found.losses[key], loss, tolerance * max(abs(float(loss)), 1))
        for name, buffer in found.buffers[key].items():
            wanted = expected.buffers[key][name]
            _require_close(f"{whose} buffer {name} {when}", buffer, wanted, tolerance * (widened(wanted).abs() + 1))
    for name in sorted(expected.gradients.keys() - found.gradients.keys()):
        raise CheckFailure(f"{name} gets no gradient {when}")
    # A gradient that is small by cancellation still carries the rounding of the larger ones.
    floor = max(expected.largest_terms.values(), default=0) / 10
    for name, gradient in expected.gradients.items():
        allowed = tolerance * max(expected.largest_terms[name], floor) + lost_in_travel * expected.largest_terms[name]
        _require_close(f"the gradient of {name} {when}", found.gradients[name], gradient, allowed)


def _check_formulas(cluster: Cluster, trained: set[str]) -> tuple[float, dict[str, int]]:
    setting = cluster.subject.setting
    places = setting.layout.places
    read = {(phase_of(node), places[operands(node)[1]][0].index) for node in find(cluster.graphs[0], ops.unpack)}
    reads = Counter(bucket for _, bucket in read)
    wire = formulas.wire_bytes(setting, cluster.case.micro_batches, reads, {places[name][0].index for name in trained})
    state = {str(tier): nbytes for tier, nbytes in formulas.state_bytes(setting, reads).items()}
    for rank, counted in zip(cluster.ranks, cluster.state_bytes(), strict=True):
        held = {str(tier): nbytes for tier, nbytes in counted.items()}
        if not setting.layout.inner and not math.isclose(rank.wire_bytes, wire):  # A split step sends less.
            raise CheckFailure(f"rank {rank.index} sends {rank.wire_bytes:.0f} bytes a step, and ZeRO sends {wire:.0f}")
        if held != state:
            raise CheckFailure(f"rank {rank.index} holds {held} bytes of state, and ZeRO holds {state}")
    return rank.wire_bytes, held
