"""Layers for which torch takes other ops on CUDA, where fp32 inputs and buffers may meet 16-bit weights."""

import torch
from torch import nn
from torch.nn import functional

IMAGES, SEQUENCES = (4, 8, 6, 6), (4, 16, 32)


class Around(nn.Module):
    def __init__(self, layer, call, is_eager):
        super().__init__()
        self.layer, self.call, self.scale = layer, call, nn.Parameter(torch.ones(1))
        for module in (self, layer) if is_eager else ():
            module.register_forward_pre_hook(lambda *_: print(end=""))

    def forward(self, x):
        return (self.call(self.layer, x).float() * self.scale).sin().sum()


def as_given(layer, x):
    return layer(x)


def in_fp32(layer, x):
    return layer(x.float())


def attention(layer, x):
    heads = layer(x)[None]
    mask = torch.ones(16, 16, dtype=torch.bool, device=x.device).tril()
    return sum(functional.scaled_dot_product_attention(heads, heads, heads, each) for each in (None, mask))


def convolutions():
    return nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, groups=8))


# The layer, how it is called, its input, and a word in the name of a kernel that it must launch.
CASES = {
    "batch norm": (lambda: nn.BatchNorm2d(8), as_given, IMAGES, "atch"),
    "batch norm on fp32": (lambda: nn.BatchNorm2d(8), in_fp32, IMAGES, "atch"),
    "frozen batch norm on fp32": (lambda: nn.BatchNorm2d(8).eval(), in_fp32, IMAGES, "atch"),
    "batch norm without statistics": (lambda: nn.BatchNorm2d(8, track_running_stats=False), in_fp32, IMAGES, "atch"),
    "instance norm on fp32": (lambda: nn.InstanceNorm2d(8, affine=True), in_fp32, IMAGES, "atch"),
    "group norm on fp32": (lambda: nn.GroupNorm(2, 8), in_fp32, IMAGES, "Moments"),
    "layer norm on fp32": (lambda: nn.LayerNorm(32), in_fp32, SEQUENCES, "layer_norm"),
    "rms norm": (lambda: nn.RMSNorm(32), as_given, SEQUENCES, "layer_norm"),
    "convolutions": (convolutions, as_given, IMAGES, "onv"),
    "attention": (lambda: nn.Linear(32, 32), attention, SEQUENCES, "fmha"),
    "lstm cell on fp32": (lambda: nn.LSTMCell(32, 32), lambda cell, x: cell(x[0].float())[0], SEQUENCES, "lstm_cell"),
    "gru cell on fp32": (lambda: nn.GRUCell(32, 32), lambda cell, x: cell(x[0].float()), SEQUENCES, "gru_cell"),
    "softmax to fp32": (lambda: nn.Linear(32, 32), lambda f, x: f(x).softmax(-1, torch.float32), SEQUENCES, "softmax"),
}
