"""Finds a head: a wide projection of each token, from which forward keeps only a few numbers, such as a loss."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from zfx.ir import ops
from zfx.ir.effects import is_pure
from zfx.ir.graph import info, operands, value_of
from zfx.ir.tokens import CONSTANTS, Axis, name_of
from zfx.passes.memory.linearity import is_linear
from zfx.passes.memory.regions import Region, Survey, Untileable, is_forward

aten = torch.ops.aten
PROJECTIONS = (aten.mm.default, aten.addmm.default)


@dataclass
class Early:
    """How a head's backward can run in forward: with ones for `seed`, by which its results are scaled later."""

    region: Region
    seed: Node
    axis: Axis | None
    """The seed's, if it has a number for each token and not one for all."""
    hoisted: list[Node]
    """The other backward nodes that forward then needs."""
    last: Node
    overtaken: list[Node]


class Head:
    """Raises Untileable if `projection` begins none."""

    def __init__(self, survey: Survey, projection: Node) -> None:
        self.survey, self.projection = survey, projection
        self.region = region = Region(survey, selects=True)
        self._least_width = max(value_of(projection).shape[1] // 4, 2)
        self.wide: set[Node] = set()
        self.shown: dict[Node, int] = {}
        """The wide members that are outputs of the step, with their positions."""
        self.absent: set[Node] = set()
        """The backward nodes that are zero unless those get a gradient."""
        self.gradients: set[Node] = set()
        """The backward nodes that depend on the other tangents."""

        self._spread(region.add(projection, Axis((0,))), forward=True)
        if all(node in self.wide for node in region.splits):
            raise Untileable
        region.close(set(region.splits))
        self._trace_tangents()
        readers = {user for node in self.wide for user in node.users if not is_forward(user)} - self.absent
        for reader in survey.ordered(readers):
            self._spread([] if reader in region else self._add_user(reader), forward=False)
        region.close({node for node in region.splits if not is_forward(node)})

        backward = [node for node in region.splits if not is_forward(node)]
        self.slow = {node for node in backward if node in self.wide} | set(
            survey.descendants(self.wide, survey.ordered(backward))
        )
        """The backward members that need the wide values."""
        self.ends = [node for node in survey.ordered(self.slow) if self._leaves(node)]
        self.slow |= self.absent
        self._check()

    def _leaves(self, node: Node) -> bool:
        return any(user not in self.region and user not in self.absent for user in node.users)

    # Growing.

    def _spread(self, pending: list[Node], forward: bool) -> None:
        region = self.region
        while pending:
            node = pending.pop()
            if node.target in PROJECTIONS and any(source in self.wide for source in node.all_input_nodes):
                if forward:
                    raise Untileable
                continue
            for source, axis in region.splits[node].inputs.items() if node.target not in PROJECTIONS else ():
                width = value_of(source).numel // axis.length(value_of(source)).example
                if source not in region and is_forward(source) == forward and width >= self._least_width:
                    pending += self._add(source, axis)
            if region.width(node) < self._least_width:
                continue
            self.wide.add(node)
            for user in [user for user in node.users if is_forward(user) == forward and user not in self.absent]:
                if user.target is ops.results:
                    self.shown[node] = operands(user)[0].index(node)
                elif user not in region:
                    pending += self._add_user(user)

    def _passed_on(self, node: Node) -> Node | None:
        if node.target is ops.reached or (node.target is ops.output_gradient and node.args[1] in self.shown.values()):
            return operands(node)[0]
        terms = [term for term in node.all_input_nodes if term not in self.absent]
        adds_zero = node.target is aten.add.Tensor and not node.kwargs and len(terms) == 1 < len(node.all_input_nodes)
        return terms[0] if adds_zero and info(terms[0]).result == info(node).result else None

    def _add(self, node: Node, axis: Axis) -> list[Node]:
        source = self._passed_on(node)
        return self.region.pass_on(node, source, axis) if source else self.region.add(node, axis)

    def _add_user(self, user: Node) -> list[Node]:
        source = self._passed_on(user)
        axis = source and self.region.axis(source)
        if not (added := self._add(user, axis) if axis else self.region.add_user(user)):
            raise Untileable
        return added

    def _trace_tangents(self) -> None:
        for node in self.survey.nodes:
            sources = node.all_input_nodes
            if node.target is ops.tangent:
                (self.absent if node.args[0] in self.shown.values() else self.gradients).add(node)
            elif not self.gradients.isdisjoint(sources):
                self.gradients.add(node)
            elif not self.absent.isdisjoint(sources):
                self.absent.add(node)

    def _check(self) -> None:
        region, survey = self.region, self.survey
        unselected = region.unselected()
        for node in (node for node in region.splits if node not in region.same_as):
            outside = [source for source in node.all_input_nodes if source not in region]
            seeds = [] if name_of(node) in CONSTANTS else [source for source in outside if source in self.gradients]
            if is_forward(node):
                is_right = all(survey.is_final(source, node) for source in outside)
            else:
                is_right = node not in self.gradients or is_linear(node, self.gradients)
            if (
                not is_right
                or not self.absent.isdisjoint(outside)
                or (seeds and node in unselected - {*region.selections})
            ):
                raise Untileable
        shares_memory = len(set(map(survey.aliases.root, self.shown))) < len(self.shown)
        if shares_memory or not self.gradients.issuperset(self.ends) or not unselected.isdisjoint(self.kept(region)):
            raise Untileable

    def kept(self, region: Region) -> list[Node]:
        """The narrow forward members that are needed outside."""
        members = [node for node in self.survey.ordered(region.splits) if is_forward(node) and node not in self.wide]
        return [node for node in members if any(self.reads_result(user, region) for user in node.users)]

    def reads_result(self, user: Node, region: Region) -> bool:
        return user not in region if is_forward(user) else user not in self.slow

    # Backward within forward.

    def early(self) -> Early | None:
        """The seed nearest to the loss is best: where its gradient is 1, all rounds as in plain PyTorch."""
        choices = list(self._seeds()) if self.ends else []
        scalars = [choice for choice in reversed(choices) if not value_of(choice[0]).shape]
        for seed, chain in (*scalars, *(choice for choice in choices if value_of(choice[0]).shape)):
            try:
                return self._early(seed, chain)
            except Untileable:
                continue
        return None

    def _seeds(self) -> Iterator[tuple[Node, list[Node]]]:
        """Each node through which all gradients reach the head, with the linear nodes that follow it."""
        region, gradients = self.region, self.gradients
        members = [node for node in region.splits if not is_forward(node)]
        front = {source for node in members for source in node.all_input_nodes if source in gradients} - {*members}
        chain: list[Node] = []
        while front:
            node = max(front, key=self.survey.position.__getitem__)
            if len(front) == 1 and not isinstance(info(node).result, tuple):
                yield node, list(chain)
            if not (is_pure(node) and self.survey.aliases.is_stable(node) and is_linear(node, gradients)):
                return
            chain.append(node)
            front = (front - {node}) | gradients.intersection(node.all_input_nodes)

    def _early(self, seed: Node, chain: list[Node]) -> Early:
        region, survey, axis = self.region.copy(), self.survey, None
        if value_of(seed).shape:
            for node in chain:
                if not region.add(node, self._as_read(region, node)):
                    raise Untileable
            axis = self._as_read(region, seed)
            if axis.length(value_of(seed)).example != value_of(seed).numel or not all(map(region.axis, self.ends)):
                raise Untileable
        region.close(set(region.splits), but=seed)

        needed, pending = set(), list(region.splits)
        while pending:
            node = pending.pop()
            for source in [region.same_as[node]] if node in region.same_as else node.all_input_nodes:
                if source not in region and source not in needed and source is not seed:
                    needed.add(source)
                    pending += [] if is_forward(source) else [source]
        forward = {node for node in region.splits if is_forward(node)}
        inputs = set(filter(is_forward, needed))
        last = survey.ordered(forward | inputs)[-1]
        hoisted = survey.ordered(needed - inputs)
        can_move = all(
            (is_pure(node) or node.target is ops.size) and survey.aliases.is_stable(node) for node in hoisted
        )
        if not can_move or not all(survey.is_final(node, last.next) for node in inputs):
            raise Untileable
        return Early(region, seed, axis, hoisted, last, survey.overtaken(forward, last))

    def _as_read(self, region: Region, node: Node) -> Axis:
        readers = [user for user in node.users if user in region and name_of(user) not in CONSTANTS]
        axes = {region.splits[user].inputs.get(node) for user in readers}
        if len(axes) != 1 or (axis := axes.pop()) is None:
            raise Untileable
        return axis
