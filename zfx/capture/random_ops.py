"""Finds the random ops that checkpointing repeats.

Each recorded op moves the real generator on, so its state names a place in the stream of random ops. Code that
restores a state, by whatever means, is seen when an op starts from a place that was used before.
"""

from typing import Any

import torch
from torch.fx import Node

from zfx.capture.untraceable import Untraceable
from zfx.ir import ops
from zfx.ir.graph import Cursor, info
from zfx.ir.values import Phase


class RandomOps:
    def __init__(self, device: torch.device) -> None:
        self._initial: dict[torch.Generator, torch.Tensor] = {}
        self._latest: dict[torch.Generator, bytes] = {}
        self._first_at: dict[bytes, Node] = {}
        self.devices: dict[Node, torch.device] = {}
        """Where each random op draws."""
        for generator in (torch.default_generator, self._generator(device)):
            self._initial[generator] = generator.get_state()
            self._latest[generator] = self._place(generator)

    @staticmethod
    def _generator(device: torch.device) -> torch.Generator:
        return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator

    @staticmethod
    def _place(generator: torch.Generator) -> bytes:
        return generator.get_state().numpy().tobytes()

    def note(self, node: Node, device: torch.device) -> None:
        generator, self.devices[node] = self._generator(device), device
        place = self._place(generator)
        first = self._first_at.setdefault(place, node)
        torch.rand(1, device=device)
        if first is node and place == self._latest.get(generator):
            self._latest[generator] = self._place(generator)
            return
        if first is node or first.target is not node.target or info(node).phase is Phase.FORWARD:
            raise Untraceable("seeds or rewinds torch's random generator")
        state = first.prev
        if state.target is not ops.random_state:
            state = Cursor.before(first).add(ops.random_state, str(device))
        op: Any = node.target
        node.args, node.target = (state, op, *node.args), ops.replay

    def check_untouched(self) -> None:
        if any(self._place(generator) != place for generator, place in self._latest.items()):
            raise Untraceable("seeds or rewinds torch's random generator")

    def restore(self) -> None:
        for generator, state in self._initial.items():
            generator.set_state(state)
