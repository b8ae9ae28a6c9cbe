"""Language models' heads and losses, as people write them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

CLASSES, WIDTH = 40, 6


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


def log_probabilities(logits, labels):
    return logits.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1) - logits.logsumexp(-1)


def masked_mean(values, labels):
    return (values * (labels >= 0)).sum() / (labels >= 0).sum()


def focal(logits, labels):
    each = flat(logits, labels, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


def class_weights(logits):
    return torch.linspace(0.5, 2, logits.shape[-1])


def log_of(labels):
    return labels.clamp(min=1).float().log().sum(1)


def flat_soft(logits, labels):
    wanted = (torch.arange(logits.shape[-1]) - labels.flatten()[:, None]).abs().neg().float().softmax(-1)
    return F.cross_entropy(logits.flatten(0, 1).float(), wanted)


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


ONE_PASS = {
    "mean": flat,
    "in the working dtype": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten()),
    "shifted labels": lambda x, y: flat(x, F.pad(y, (0, 1), value=-100)[:, 1:]),
    "shifted logits": lambda x, y: flat(x[:, :-1].contiguous(), y[:, 1:]),
    "items in batch": lambda x, y: flat(x, y, reduction="sum") / (y >= 0).sum(),
    "another ignored label": lambda x, y: flat(x, y.clamp(min=0), ignore_index=0),
    "weights": lambda x, y: flat(x, y, weight=class_weights(x)),
    "smoothing": lambda x, y: flat(x, y, label_smoothing=0.1),
    "weights and smoothing": lambda x, y: flat(x, y, weight=class_weights(x), label_smoothing=0.2),
    "soft cap": lambda x, y: flat(torch.tanh(x / 3) * 3, y),
    "padded vocabulary": lambda x, y: flat(x[..., :-2], y.clamp(max=CLASSES - 3)),
    "classes second": lambda x, y: F.cross_entropy(x.float().transpose(1, 2), y),
    "log-probabilities": lambda x, y: -masked_mean(log_probabilities(x.float(), y), y),
    "z loss": lambda x, y: flat(x, y) + 0.01 * x.float().logsumexp(-1).square().mean(),
    "focal": focal,
    "perplexity": lambda x, y: (flat(x, y) / 4).exp(),
    "soft labels": flat_soft,
}
"""Their gradients can be made in forward."""
TWO_PASSES = {
    "preference": lambda x, y: F.softplus(log_probabilities(x.float(), y).sum(1) + log_of(y)).mean(),
    "shifted preference": lambda x, y: (
        (flat(x[:, 1:], y[:, :-1], reduction="none").view(y.shape[0], -1).sum(1) / 9).softmax(0).mul(log_of(y)).sum()
    ),
}
UNTILED = {
    "clipped gradient": lambda x, y: flat(Clip.apply(x), y),
    "centred over tokens": lambda x, y: flat(x - x.mean(1, keepdim=True), y),
    "neighbours": lambda x, y: flat(x[:, 1:] - x[:, :-1], y[:, 1:]),
    "dropout": lambda x, y: flat(F.dropout(x, 0.5), y),
}
LOSSES = ONE_PASS | TWO_PASSES | UNTILED


class LanguageModel(nn.Module):
    def __init__(self, loss="mean", head="plain", classes=CLASSES, width=WIDTH, length=5):
        super().__init__()
        torch.manual_seed(0)
        self.loss, self.kind, self.length = LOSSES[loss], head, length
        self.embedding, self.block = nn.Embedding(classes, width), nn.Linear(width, width)
        self.head = nn.Linear(width, classes, bias=head == "bias").requires_grad_(head not in ("frozen", "adapted"))
        if head == "tied":
            self.head.weight = self.embedding.weight
        if head == "adapted":
            self.adapter = nn.Sequential(nn.Linear(width, 2, bias=False), nn.Linear(2, classes, bias=False))

    def inputs(self, generator, rows):
        tokens, labels = torch.randint(self.head.out_features, (2, rows, self.length), generator=generator)
        is_ignored = torch.rand(labels.shape, generator=generator) < 0.3
        is_ignored[:, 2] = False
        return tokens, labels.clamp(min=1).masked_fill(is_ignored, -100)

    def forward(self, tokens, labels):
        hidden = self.block(self.embedding(tokens)).tanh()
        if self.kind == "checkpointed":
            return (checkpoint(lambda x: self.loss(self.head(x), labels), hidden, use_reentrant=False),)
        logits = self.head(hidden)
        if self.kind == "adapted":
            logits = logits + 2 * self.adapter(hidden)
        if self.kind == "scaled in place":
            logits /= 2
        return self.loss(logits, labels), logits, hidden
