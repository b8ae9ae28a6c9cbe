"""In fp32, every stage gives the weights of one plain PyTorch process on the joined batch."""

import itertools

import pytest

from tests.training import parity

STAGES = [0, 1, 2, 3]
ADAMW = ("AdamW", {"lr": 0.01, "weight_decay": 0.1})
LOOPS = {
    "sgd": {},
    "adamw, clipped": {"optimizer": ADAMW, "clip": 0.5},
    "sgd, clipped, accumulated": {"clip": 0.5, "micro_batches": 3},
    "no_sync": {"micro_batches": 3, "no_sync": True, "clip": 0.5},
    "torch's sgd": {"family": "torch", "clip": 0.5, "micro_batches": 2, "no_sync": True},
    "torch's adamw": {"family": "torch", "optimizer": ADAMW},
}


# Each stage meets each loop, and each number of ranks meets every stage and every loop.
GRID = [(1 + (stage + place) % 3, stage, loop) for stage in STAGES for place, loop in enumerate(LOOPS)]


@pytest.mark.parametrize(("size", "stage", "loop"), [*GRID, (2, 0, "no_sync"), (3, 1, "no_sync")])
def test_weights_equal_plain_pytorch(ranks, size, stage, loop):
    ranks(size).run(parity, stage=stage, bucket_size=200, **LOOPS[loop])


@pytest.mark.parametrize(("stage", "loop"), list(zip(itertools.cycle(STAGES), LOOPS)))
def test_without_a_process_group(stage, loop):
    parity(stage=stage, bucket_size=200, **LOOPS[loop])


@pytest.mark.parametrize(
    "optimizer",
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.01, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
        ("Adam", {"lr": 0.01, "weight_decay": 0.1, "amsgrad": True, "betas": (0.8, 0.9)}),
    ],
)
def test_optimizer_arguments(ranks, optimizer):
    ranks(2).run(parity, stage=2, optimizer=optimizer)


@pytest.mark.parametrize(("name", "stage"), [("Adafactor", 0), ("Adafactor", 3), ("RMSprop", 2), ("Adagrad", 3)])
def test_other_torch_optimizers(ranks, name, stage):
    ranks(2).run(parity, stage=stage, family="torch", optimizer=(name, {"lr": 0.003}), tolerance=1e-4)
