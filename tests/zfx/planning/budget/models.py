"""A small model whose state and activations are of one order, so that every way to save memory matters."""

import torch
from torch import nn

from zfx.ir.setting import Setting
from zfx.options import Options
from zfx.report.planner import Planner

WIDTH = 64


class Stack(nn.Module):
    def __init__(self, width=WIDTH, depth=4, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(dropout), nn.Linear(4 * width, width))
            for _ in range(depth)
        )

    def forward(self, hidden):
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden.float().square().mean()


def traced(model, inputs, world_size=2, device="cpu", **options) -> tuple[torch.fx.Graph, Setting]:
    planner = Planner(model, inputs, Options.from_keywords(**options), world_size, device)
    return planner.trace, planner.step(3 if options["stage"] == "auto" else options["stage"], False).setting.but(
        options=planner.options
    )
