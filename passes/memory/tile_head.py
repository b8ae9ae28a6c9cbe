"""Runs a head and its loss tile by tile, so that whole logits never exist.

Backward is linear in the loss's gradient. So each tile makes its gradients in forward, while its logits are there, and
backward only scales them. Logits that the step returns are `deferred`. The traced backward stays for the caller who
differentiates them, and `prune` picks one of the two.
"""

import functools
from collections.abc import Callable, Collection

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import remove_dead_code
from zfx.ir.graph import Cursor, find, info, operands, value_of
from zfx.ir.loop import TILE, Body, Combine, Loop
from zfx.ir.pass_spec import declare
from zfx.ir.roofline import LAUNCHES_TO_READ_A_COUNT
from zfx.ir.setting import Logits, Setting
from zfx.ir.sizes import ONE, Size, sizes_of, with_shape
from zfx.ir.tokens import CONSTANTS, arguments_of, name_of
from zfx.ir.values import Phase, Value
from zfx.passes.memory.head import PROJECTIONS, Early, Head
from zfx.passes.memory.likelihoods import LIKELIHOODS, differentiate_in_place, reduce_outside
from zfx.passes.memory.regions import Survey, Untileable, is_forward, make_room, tile_rows
from zfx.passes.memory.shaping import Shaper, new_body

aten = torch.ops.aten
FEWEST_CLASSES = 4096
SMALLEST_LOGITS = 1 << 22  # elements
FP16_SEED = 64.0  # Small probabilities then don't underflow, and no gradient overflows.
SCALED_PER_ROW = 1 << 14  # elements that are scaled at once, for each row of a tile


@declare(optional=True)
def tile_head(graph: Graph, setting: Setting) -> Graph:
    if setting.strategy.logits == Logits.DIFFERENTIATED:
        return graph
    projections = [node for node in find(graph, *PROJECTIONS, phase=Phase.FORWARD) if _is_large(node, setting)]
    if projections:
        reduce_outside(graph, min(value_of(node).shape[1] for node in projections) // 4)
    for projection in reversed(projections):
        try:
            _Tiling(Head(Survey(graph), projection), setting).apply() if projection.users else None
        except Untileable:
            continue
    return graph


def untiled_head(trace: Graph, rewritten: Graph, setting: Setting) -> str | None:
    """The module of a training step's last projection, if that is large and ends up in no loop."""
    last = find(trace, *PROJECTIONS, phase=Phase.FORWARD)[-1:]
    if not last or not _is_large(last[0], setting) or not find(trace, ops.gradient):
        return None
    module = info(last[0]).module
    return None if any(info(loop).module == module for loop in find(rewritten, ops.loop)) else module


def _is_large(projection: Node, setting: Setting) -> bool:
    """Where lengths vary, ranks must choose alike whatever theirs is, since backward then gathers fewer weights."""
    value, width = value_of(projection), value_of(projection.args[-1]).shape[0]
    if setting.strategy.tile is not None or not value.numel:
        return min(value.shape) > 1
    tokens, classes = value.shape
    is_long = value.symbolic_shape is not None or (2 * tokens >= width and value.numel >= SMALLEST_LOGITS)
    return is_long and classes >= max(FEWEST_CLASSES, 2 * width)


class _Tiling:
    """Making one changes nothing, and may raise Untileable."""

    def __init__(self, head: Head, setting: Setting) -> None:
        self.head, self.survey, self.setting = head, head.survey, setting
        self.tile = tile_rows(setting)
        self.early = head.early()
        self.region = self.early.region if self.early else head.region
        members = self.survey.ordered(self.region.splits)
        self.forward = [node for node in members if is_forward(node)]
        self.backward = [node for node in members if not is_forward(node)]
        self.kept = head.kept(self.region)
        self.built = [node for node in head.shown if self._is_built(node)]
        if not self.kept or not self.region.unselected().isdisjoint([*self.kept, *self.built]):
            raise Untileable
        self.region.check_strides([*self.kept, *self.built, *head.ends])
        early = self.early
        self.last = early.last if early else self.forward[-1]
        self.overtaken = early.overtaken if early else self.survey.overtaken(set(self.forward), self.last)
        slow = [node for node in self.backward if node in head.slow]
        self.last_slow = slow[-1] if head.ends else None
        waiting = set(slow if early else self.backward)
        self.overtaken_in_backward = self.survey.overtaken(waiting, slow[-1]) if head.ends else []

    def _ancestors(self, nodes: Collection[Node], stop: Collection[Node] = ()) -> list[Node]:
        """These members, and those that they need."""
        found = set(nodes)
        for node in reversed([*self.forward, *self.backward]):
            if node in found:
                found.update(source for source in node.all_input_nodes if source in self.region and source not in stop)
        return self.survey.ordered(found)

    def _is_built(self, output: Node) -> bool:
        if self.setting.strategy.logits == Logits.READ:
            return True
        sources = {s for node in self._ancestors([output]) for s in node.all_input_nodes if s not in self.region}
        kept = sum(value_of(source).nbytes for source in sources if info(source).result)
        is_smaller = not value_of(output).symbolic_shape and value_of(output).nbytes <= kept
        return is_smaller and self.setting.strategy.tile is None and not self.region.selections

    def apply(self) -> None:
        head, region = self.head, self.region
        self._repeat_for_slow_path()
        shaper = Shaper(make_room(self.last, self.overtaken))
        shaper.cursor.module = info(head.projection).module
        outputs = [*self.kept, *self.built]
        if self.early:
            outside, unit = self._hoist(shaper, self.early)
            made = self._loop(shaper, [*outputs, *head.ends], outside)
        else:
            made = self._loop(shaper, outputs)
        results = {node: region.restore(shaper, node, made[node]) for node in outputs}
        copies: dict[Node, Node] = {}
        results |= {node: self._defer(shaper, node, copies) for node in head.shown if node not in results}

        if self.last_slow is not None:
            shaper = Shaper(make_room(self.last_slow, self.overtaken_in_backward))
            if self.early:
                made = self._scale(shaper, self.early, made, unit)
            else:
                made = self._loop(shaper, head.ends, stop=list(filter(self.survey.aliases.is_stable, self.kept)))
            for end in head.ends:
                fast = region.restore(shaper, end, made[end])
                users = list(end.users)
                either = shaper.add(ops.either, fast, end, sorted(head.shown.values()), result=value_of(end))
                end.replace_all_uses_with(either, lambda user: user in users and user not in region)  # noqa: B023
        for reader, source, copy in self._slow_reads:
            reader.replace_input_with(source, copy)
        for node, result in results.items():
            node.replace_all_uses_with(result, lambda user: head.reads_result(user, region))
        remove_dead_code(self.survey.graph)

    def _repeat_for_slow_path(self) -> None:
        forward = set(self.forward)
        readers = self.survey.ordered({user for node in forward for user in node.users if user in self.head.slow})
        copies: dict[Node, Node] = {}
        for node in self.forward if readers else ():
            copies[node] = Cursor.before(readers[0]).copy(node, lambda source: copies.get(source, source))
        self._slow_reads = [(user, s, copies[s]) for user in readers for s in user.all_input_nodes if s in forward]

    def _loop(
        self,
        shaper: Shaper,
        outputs: list[Node],
        outside: Callable[[Node], Node] = lambda node: node,
        stop: Collection[Node] = (),
    ) -> dict[Node, Node]:
        members = self._ancestors(outputs, stop)
        loss = self._loss_that_ignores(members, outputs)

        def skipped(rows_of: Callable[[Node], Node]) -> Node | None:
            if loss is None:
                return None
            labels = rows_of(loss[0])
            return shaper.add(aten.eq.Scalar, labels, loss[1], result=value_of(labels).but(dtype=torch.bool))

        shows = tuple(self.head.shown.values())
        made = self.region.add_loop(shaper, members, outputs, self.tile, outside, skipped, shows)
        if not self.setting.options.fuse:
            differentiate_in_place(operands(operands(made[outputs[0]])[0])[0].graph)
        return made

    # Tokens that the loss ignores.

    def _loss_that_ignores(self, members: list[Node], outputs: list[Node]) -> tuple[Node, int] | None:
        """The labels and their ignored value, if those tokens add nothing to any of `outputs`."""
        cost, projection = self.setting.cost, self.head.projection
        seconds = 6 * value_of(projection).numel * value_of(projection.args[-1]).shape[0] / cost.flops_16bit
        losses = [arguments_of(node) for node in members if node.target in LIKELIHOODS]
        choices = {(loss["target"], loss["ignore_index"]) for loss in losses}
        is_worthwhile = self.setting.strategy.tile or seconds > LAUNCHES_TO_READ_A_COUNT * cost.launch_seconds
        if not is_worthwhile or len(choices) != 1 or (loss := choices.pop())[0] in self.region:
            return None

        def masks(node: Node) -> bool:
            mask = operands(node)[1] if name_of(node) == "masked_fill" else None
            return mask is not None and mask.target is aten.eq.Scalar and mask.args == loss

        @functools.cache
        def is_zero(node: Node) -> bool:
            if node.target in LIKELIHOODS or (masks(node) and node.args[2] == 0):
                return True
            if node in self.region.same_as:
                return is_zero(self.region.same_as[node])
            # Members are linear in the gradients. Of other nodes, only these are known to keep each token in its row.
            if name_of(node) == "getitem" or (name_of(node) in ("neg", "unsqueeze") and node.args[1:] in ((), (1,))):
                return is_zero(operands(node)[0])
            terms = [source for source in node.all_input_nodes if source in self.head.gradients]
            return node in self.region and (name_of(node) == "new_zeros" or (bool(terms) and all(map(is_zero, terms))))

        def is_masked(node: Node) -> bool:
            users = [user for user in node.users if user not in self.head.slow]
            return all(masks(user) or (name_of(user) == "neg" and is_masked(user)) for user in users)

        return loss if all(is_zero(node) or (is_forward(node) and is_masked(node)) for node in outputs) else None

    # Gradients in forward.

    def _hoist(self, shaper: Shaper, early: Early) -> tuple[Callable[[Node], Node], Node | None]:
        """Gives what stands in for backward's nodes, and the seed's value if that isn't 1."""
        seed = value_of(early.seed)
        zeros = shaper.add(ops.zeros, shaper.numbers(sizes_of(seed)), seed.dtype, result=seed)
        copies = {early.seed: shaper.like(aten.add.Tensor, zeros, 1)}
        for node in early.hoisted:
            copies[node] = shaper.cursor.copy(node, lambda source: copies.get(source, source))
        unit = None
        if value_of(self.head.projection).dtype is torch.float16:
            # The loss scale comes with the gradient, too late to keep fp16 from underflowing here.
            entering = [node for node in copies if node in self.head.gradients and self._enters(node)]
            unit = _factor_to_reach(shaper, [copies[node] for node in entering], FP16_SEED)
            for node in entering:
                wide = shaper.like(aten.mul.Tensor, shaper.cast(copies[node], torch.float32), unit)
                copies[node] = shaper.cast(wide, value_of(node).dtype)
        return lambda node: copies.get(node, node), unit

    def _enters(self, node: Node) -> bool:
        return any(user in self.region and name_of(user) not in CONSTANTS for user in node.users)

    def _scale(self, shaper: Shaper, early: Early, made: dict[Node, Node], unit: Node | None) -> dict[Node, Node]:
        factor = shaper.cast(early.seed, torch.promote_types(value_of(early.seed).dtype, torch.float32))
        factor = factor if unit is None else shaper.like(aten.div.Tensor, factor, unit)
        factor = factor if early.axis is None else shaper.to_rows(factor, early.axis)
        return {end: _scaled(shaper, made[end], factor, value_of(end).dtype, self.tile) for end in self.head.ends}

    # Outputs.

    def _defer(self, shaper: Shaper, output: Node, copies: dict[Node, Node]) -> Node:
        """It gets copies of what others may change or free: weights, and the step's inputs and outputs."""
        root = self.survey.aliases.root
        (end,) = find(self.survey.graph, ops.results)
        shown = set(map(root, end.all_input_nodes))
        body, taken = new_body(shaper.cursor.module), dict[Node, Node]()
        inner: dict[Node, Node] = {}
        for node in self._ancestors([output]):
            inner[node] = body.cursor.copy(node, lambda source: inner.get(source) or body.take(source, taken))
        graph, symbols = body.finish([inner[output]], list(taken.values()))
        for source in (source for source in taken if source not in copies):
            is_ours = root(source).op != "placeholder" and root(source).target is not ops.parameter
            copies[source] = (
                source if is_ours and root(source) not in shown else shaper.like(aten.clone.default, source)
            )
        inputs = (*map(copies.__getitem__, taken), *map(shaper.symbol, symbols))
        return shaper.add(ops.deferred, Body(graph), *inputs, result=value_of(output))


def _factor_to_reach(shaper: Shaper, tensors: list[Node], largest: float) -> Node:
    scalar = Value((), torch.float32)
    sizes = []
    for tensor in tensors:
        finite = shaper.like(aten.nan_to_num.default, shaper.cast(tensor, torch.float32), 0.0, 0.0, 0.0)
        sizes.append(shaper.add(aten.max.default, shaper.like(aten.abs.default, finite), result=scalar))
    size = functools.reduce(functools.partial(shaper.like, aten.maximum.default), sizes)
    inverse = shaper.like(aten.reciprocal.default, shaper.like(aten.clamp_min.default, size, 1e-20))
    return shaper.like(aten.mul.Tensor, inverse, largest)


def _scaled(shaper: Shaper, rows: Node, factor: Node, dtype: torch.dtype, tile: int) -> Node:
    """The product is rounded once. A loop keeps a large one from existing whole in fp32."""
    value, by_row = value_of(rows), bool(value_of(factor).shape)
    if by_row:
        factor = shaper.reshape(factor, [sizes_of(value)[0], *[ONE] * (len(value.shape) - 1)])

    def multiply(shaper: Shaper, rows: Node, factor: Node) -> Node:
        wide = shaper.cast(rows, torch.promote_types(dtype, torch.float32))
        return shaper.cast(shaper.like(aten.mul.Tensor, wide, shaper.cast(factor, value_of(wide).dtype)), dtype)

    if dtype.itemsize > 2 or not value.shape or value.shape[0] == 1:
        return multiply(shaper, rows, factor)
    tile = max(tile * SCALED_PER_ROW * value.shape[0] // value.numel, 2)
    body = new_body(shaper.cursor.module)
    parts = [
        with_shape(value_of(node), [Size.of(tile, TILE), *sizes_of(value_of(node))[1:]]) for node in (rows, factor)
    ]
    inputs = [body.placeholder(parts[0]), body.placeholder(parts[1] if by_row else value_of(factor))]
    graph, symbols = body.finish([multiply(body, *inputs)], inputs, last=TILE)
    loop = Loop(graph, 1 + by_row, (Combine.JOIN,), tile)
    return shaper.loop(loop, None, [rows, factor], symbols, [value.but(dtype=dtype)])[0]
