"""Small models made of the layers that sharding tends to get wrong."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from zfx.errors import OptionError

VOCABULARY = 11
WIDE = 2003  # rows, so that a shard is moved between tiers in more than one piece


class Residual(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.inner(x)


class Branches(nn.Module):
    """The gate has one row, so most ranks hold nothing of it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.left, self.right = nn.Linear(width, 1), nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.right(x).tanh() + self.left(x) * self.gate(x).sigmoid()


class Stacked(nn.Module):
    """Experts and an adapter, with too few rows to split evenly."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(2, width, 19) / 4), nn.Parameter(torch.randn(1, 19, width) / 4)

    def forward(self, x: Tensor) -> Tensor:
        return x + ((x @ self.up).tanh() @ self.down).mean(0)


class Attention(nn.Module):
    """Each row is three tokens of one sequence, with four heads that share two keys."""

    _tp_plan: ClassVar = {"query": "colwise", "key": "colwise", "value": "colwise", "out": "rowwise"}

    def __init__(self, width: int, window: int | None = None) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, size) for size in (16, 8, 8))
        self.out, self.window = nn.Linear(16, width), window

    def forward(self, x: Tensor) -> Tensor:
        tokens = torch.stack([x, x.sin(), x.cos()], 1).flatten(0, 1)[None]
        q, k, v = (layer(tokens).unflatten(2, (-1, 4)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        places = torch.arange(tokens.shape[1])
        mask = None if self.window is None else (places[:, None] - places).abs() < self.window
        y = nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        return x + self.out(y.transpose(1, 2).flatten(2)).view(-1, 3, x.shape[1]).mean(1)


class Experts(nn.Module):
    """With so few rows, some of the four get none."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router, self.into, self.back = nn.Linear(width, 4), nn.Linear(width, 8), nn.Linear(8, width)
        self.up, self.down = nn.Parameter(torch.randn(4, 16, 8) / 3), nn.Parameter(torch.randn(4, 8, 8) / 3)

    def forward(self, x: Tensor) -> Tensor:
        shares, chosen = self.router(x).softmax(1).topk(2)
        chosen, order = chosen.flatten().sort(stable=True)
        ends = (chosen[:, None] <= torch.arange(4)).sum(0, dtype=torch.int32)
        gate, up = nn.functional.grouped_mm(self.into(x)[order // 2], self.up.mT, offs=ends).chunk(2, 1)
        rows = nn.functional.grouped_mm(gate.tanh() * up, self.down, offs=ends)[order.argsort()]
        return x + self.back((rows.view(-1, 2, 8) * shares[..., None]).sum(1))


class Scalar(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.3))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale.exp()


class Unused(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return x


class InPlace(nn.Linear):
    calls: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width, width)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        self.calls.add_(1)
        y = super().forward(x)
        y[:, :1].mul_(2)
        return y.tanh_()


class Checkpointed(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.25), nn.Tanh())

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.utils.checkpoint.checkpoint(self.inner, x, use_reentrant=False)


class _AddLoss(torch.autograd.Function):
    """Its backward isn't linear: `loss` gets a gradient whenever `x` does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, torch.ones((), dtype=gradient.dtype)


class Auxiliary(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _AddLoss.apply(x, super().forward(x).square().mean())


MAKERS: dict[str, Callable[[int], nn.Module]] = {
    "linear": lambda width: nn.Linear(width, width),
    "residual": lambda width: Residual(width, 2 * width + 1),
    "branches": Branches,
    "stacked": Stacked,
    "norm": nn.LayerNorm,
    "scalar": lambda width: Scalar(),
    "unused": lambda width: Unused(width, 3),
    "reused": lambda width: nn.Linear(width, width),
    "tied": lambda width: nn.Linear(width, width),
    "embedding": lambda width: nn.Embedding(VOCABULARY, width, padding_idx=0),
    "extra output": lambda width: nn.Linear(width, 2),
    "auxiliary loss": lambda width: Auxiliary(width, 2),
    "in place": InPlace,
    "dropout": lambda width: nn.Dropout(0.25),
    "checkpointed": Checkpointed,
    "wide": lambda width: Residual(width, WIDE),
    "attention": Attention,
    "window": lambda width: Attention(width, window=3),
    "experts": Experts,
}


class RandomModel(nn.Module):
    """A chain of `layers`, each a key of `MAKERS` such as "linear", and a trained head. Its repr rebuilds it.

    A "reused" layer runs again at the end. A "tied" one shares its weight with a module that runs there, and so does
    an "embedding". An "extra output" is returned and gets no gradient. An "auxiliary loss" is applied to such an
    output and to the chain, whose value there is returned too. `frozen` holds positions in the chain.
    """

    def __init__(self, layers: Sequence[str] = (), width: int = 3, frozen: Collection[int] = ()) -> None:
        super().__init__()
        for kind in (kind for kind in layers if kind not in MAKERS):
            raise OptionError(f"Unknown layer {kind!r}: use one of {', '.join(map(repr, MAKERS))}.")
        self.kinds, self.width, self.frozen = list(layers), width, sorted(frozen)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.layers = nn.ModuleList(MAKERS[kind](width) for kind in layers)
            self.tail = nn.ModuleList()
            for kind, layer in zip(layers, self.layers, strict=True):
                if kind == "reused":
                    self.tail.append(layer)
                elif kind in ("tied", "embedding"):
                    twin = nn.Linear(width, len(layer.weight))  # type: ignore[arg-type]
                    twin.weight = layer.weight  # type: ignore[assignment]
                    self.tail.append(twin)
            self.head = nn.Linear(width, 2)
        for position in frozen:
            self.layers[position].requires_grad_(False)

    def __repr__(self) -> str:
        return f"RandomModel({self.kinds}, width={self.width}{f', frozen={self.frozen}' if self.frozen else ''})"

    def inputs(self, generator: torch.Generator, rows: int) -> tuple[Tensor, Tensor]:
        return torch.randn(rows, self.width, generator=generator), torch.randint(
            VOCABULARY, (rows,), generator=generator
        )

    def forward(self, x: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        extras = []
        for kind, layer in zip(self.kinds, self.layers, strict=True):
            if kind == "extra output":
                extras.append(layer(x))
            elif kind == "auxiliary loss":
                extras += [layer(x * 2), x := layer(x)]
            else:
                x = x + layer(tokens) if kind == "embedding" else layer(x)
        for layer in self.tail:
            x = layer(x)[:, : self.width].tanh()
        return nn.functional.cross_entropy(self.head(x).float(), tokens % 2), *extras
