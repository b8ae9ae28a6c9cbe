"""A Llama with random weights, sharded at stage 3, generates greedily between training steps, as in GRPO. Each peer
gathers its weights once for the whole call: FSDP2 with resharding switched off, and DeepSpeed in TRL's own block, which
also removes its hooks. `narrow` spends its time in Python, as decoding on a GPU does, and `wide` in matmuls. `plain`
is the model without sharding, and is not counted as a peer. All run in fp32.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import models, systems
from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.measure import now
from benchmarks.harness.results import Results
from benchmarks.harness.tables import speed, spread, table

PEERS = ["fsdp2", "deepspeed"]
VOCABULARY = 2048
Block = Callable[[], contextlib.AbstractContextManager]
_BUILT: dict[str, tuple[Any, Block]] = {}


def ours(model: Any, case: Case) -> Block:
    import zfx

    zfx.compile(model, stage=3)
    return contextlib.nullcontext


def fsdp2(model: Any, case: Case) -> Block:
    systems.shard(model.to(case.device), stage=2, device=case.device)

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        yield
        for module in (model, *systems.blocks_of(model)):
            module.reshard()

    return block


def deepspeed(model: Any, case: Case) -> Block:
    from deepspeed import initialize, zero
    from trl.models.utils import add_hooks, remove_hooks

    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    engine, *_ = initialize(model=model.to(case.device), config=config)

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        with zero.GatheredParameters(model.parameters()):
            remove_hooks(engine)
            yield
            add_hooks(engine)

    return block


def plain(model: Any, case: Case) -> Block:
    model.to(case.device)
    return contextlib.nullcontext


BUILDERS = {"zfx": ours, "fsdp2": fsdp2, "deepspeed": deepspeed, "plain": plain}


def measure(system: str, case: Case) -> Figures:
    if is_new := system not in _BUILT:
        model = models.decoder("llama", case.layers, case.width, 3 * case.width, VOCABULARY, eos_token_id=None).eval()
        _BUILT[system] = model, BUILDERS[system](model, case)
    model, block = _BUILT[system]
    prompts = torch.randint(VOCABULARY, (case.batch, case.prompt), generator=torch.Generator().manual_seed(0))
    generate = functools.partial(model.generate, prompts.to(case.device), use_cache=True, synced_gpus=False)
    for tokens in [2] * is_new + [case.tokens]:
        dist.barrier()
        start = now(case.device)
        with block():
            answers = generate(max_new_tokens=tokens)
        seconds = now(case.device) - start
    return {"seconds": seconds, "checksum": int(answers.sum())}


def report(runs: Results) -> list:
    columns = {"generate, s": spread("seconds"), "speed": speed("seconds", PEERS)}
    same = lambda run: "yes" if run["checksum"] == run.beside("plain")["checksum"] else "no"  # noqa: E731
    return [table(runs, columns | {"plain's tokens": same})]


JOB = Job(
    measure,
    report,
    {"systems": list(BUILDERS), "rounds": 5, "batch": 4, "prompt": 16, "tokens": 64},
    cases={"narrow": {"layers": 12, "width": 64}, "wide": {"layers": 4, "width": 512}},
    quick={"layers": 1, "width": 32, "tokens": 4},
    shared=True,
)
