"""Each framework on two groups of ranks that share a batch, against a plain loop in one process."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import zfx
from tests.ranks import fresh_ranks
from tests.training import assert_same_weights
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError

WORDS, RATE, LIMIT = 12, 0.3, 0.4
TENSOR = {"tensor_parallel": {"autotp_size": 2}, "zfx": {"tp_plan": {"up": "colwise", "down": "rowwise"}}}
CONTEXT = {"zfx": {"context_parallel": 2}}


@pytest.fixture(scope="module")
def four():
    """accelerate and Lightning keep process-wide state."""
    with fresh_ranks(4) as group:
        yield functools.partial(group.run, timeout=90)


class Tagger(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.up, self.down = nn.Embedding(WORDS, 4), nn.Linear(4, 6), nn.Linear(6, WORDS)

    def forward(self, input_ids, labels, num_items_in_batch=None, **_):
        logits = self.down(self.up(self.embed(input_ids)).tanh())
        total = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return {"loss": 4 * total / (labels.numel() if num_items_in_batch is None else num_items_in_batch), "y": logits}


def rows(count):
    """They differ in how many tokens count."""
    tokens = torch.randint(WORDS, (count, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": x, "labels": x.masked_fill(torch.arange(6) < n % 5, -100)} for n, x in enumerate(tokens)]


def joined(some):
    return torch.utils.data.default_collate(some)


def plain(batches, by_tokens=False, decay=1.0):
    model, losses, norms = Tagger(), [], []
    for step, batch in enumerate(map(joined, batches)):
        loss = model(**batch, num_items_in_batch=batch["labels"].ge(0).sum() if by_tokens else None)["loss"]
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), LIMIT).item())
        torch.optim.SGD(model.parameters(), RATE * decay**step).step()
        model.zero_grad()
    assert min(norms) > LIMIT
    return model, pytest.approx(losses, rel=1e-4), pytest.approx(norms, rel=1e-4)


def in_order(count, size):
    return [rows(count)[start : start + size] for start in range(0, count, size)]


def staged(stage, axes):
    return axes | {"zero_optimization": {"stage": stage}}


def scripted():
    config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": LIMIT}
    config |= {"optimizer": {"type": "SGD", "params": {"lr": RATE}}, "zfx": TENSOR["zfx"]}
    model = zfx.tp_model_init(Tagger(), 2, torch.float32)
    with pytest.raises(OptionError, match=r"tp_size=2, but tensor_parallel\.autotp_size is 4"):
        zfx.initialize(model=model, config=config | {"tensor_parallel": {"autotp_size": 4}})
    engine = zfx.initialize(model=model, config=config)[0]
    assert (engine.dp_world_size, engine.mp_world_size, engine.get_batch_info()) == (2, 2, (8, 2, 2))
    assert (engine.get_data_parallel_rank(), engine.get_tensor_parallel_rank()) == divmod(dist.get_rank(), 2)
    assert engine.zero_optimization_stage() == 0 and model.up.weight.to_local().numel() == 12
    for batch in engine.deepspeed_io(rows(16), route="eval"):
        engine.backward(engine(**batch)["loss"])
        engine.step()
    expected, _, norms = plain(in_order(16, 8))
    assert_same_weights(model, expected)
    assert (engine.global_samples, engine.get_global_grad_norm()) == (16, pytest.approx(norms.expected[-1]))

    everywhere = zfx.compile(Tagger(seed=1), stage=2)  # TRL mixes a reference at stage 0 with a model at another.
    for own, other in zip(model.parameters(), everywhere.parameters(), strict=True):
        own.data.mul_(0).add_(other.data)
    assert_same_weights(model, Tagger(seed=1))


def test_autotp_at_stage_0_splits_the_weights_and_counts_groups(four):
    four(scripted)


def trained(folder):
    import transformers

    class Trainer(zfx.hf.ZeroMixin, transformers.Trainer):
        pass

    def make(config, **changes):
        options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1, "save_steps": 1}
        options |= {"optim": "sgd", "learning_rate": RATE, "max_grad_norm": LIMIT, "lr_scheduler_type": "constant"}
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
        options |= {"per_device_eval_batch_size": 2, "train_sampling_strategy": "sequential"}
        args = transformers.TrainingArguments(folder, include_num_input_tokens_seen="all", **options | changes)
        config = config | {"gradient_clipping": "auto"}
        return Trainer(model_init=lambda: Tagger(), args=args, train_dataset=rows(20), zero_config=config)

    expected, losses, norms = plain(in_order(20, 8), by_tokens=True)
    resumed = {"resume_from_checkpoint": str(folder / "checkpoint-1")}
    for config, how in ((staged(3, CONTEXT), {}), (staged(2, TENSOR), resumed)):
        trainer = make(config)
        trainer.train(**how)
        assert_same_weights(trainer.model, expected)
        for name, values in (("loss", losses), ("grad_norm", norms)):
            assert [entry[name] for entry in trainer.state.log_history[:-1]] == values
        assert (trainer.state.num_input_tokens_seen, trainer.get_total_train_batch_size(trainer.args)) == (120, 8)
    predictions = trainer.predict(rows(7)).predictions
    torch.testing.assert_close(torch.tensor(predictions), expected(**joined(rows(7)))["y"])
    with pytest.raises(OptionError, match="batch_rebalance"):
        make(CONTEXT, train_sampling_strategy="batch_rebalance")


def test_a_trainer_counts_tokens_steps_and_predictions_once_and_resumes_on_another_axis(four, tmp_path):
    four(trained, tmp_path)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows(4))


def accelerated():
    accelerator = zfx.hf.ZeroAccelerator(zero_config=staged(1, TENSOR) | {"gradient_clipping": LIMIT})
    model = Tagger()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    parts = model, optimizer, DataLoader(rows(8), 2), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, scheduler = accelerator.prepare(*parts)
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert_same_weights(model, plain(in_order(8, 4), decay=0.9**2)[0])  # accelerate decays once for each batch.

    numbers = accelerator.prepare(DataLoader(range(7), 2))
    for gather in (accelerator.gather_for_metrics, lambda batch: accelerator.gather_for_metrics(batch.tolist())):
        assert [int(number) for batch in numbers for number in gather(batch)] == list(range(7))
    assert accelerator.reduce(torch.tensor(3)) == 6
    if dist.get_rank() == 3:
        accelerator.set_trigger()
    assert accelerator.check_trigger()
    with pytest.raises(OptionError, match="Set dispatch_batches=False"):
        accelerator.prepare(DataLoader(Stream()))
    other = accelerator.prepare(nn.Linear(2, 2).requires_grad_(False))  # The plan doesn't suit it.
    assert not Engine.of(other).layout.inner

    one_group = zfx.hf.ZeroAccelerator(zero_config={"zfx": {"context_parallel": 4}})
    torch.manual_seed(dist.get_rank())
    [shuffled] = one_group.prepare(DataLoader(range(9), 9, shuffle=True))
    assert len(list(one_group.prepare(DataLoader(Stream())))) == 4
    return shuffled.tolist()


def test_the_accelerator_counts_a_group_as_one_process(four):
    first, *others = four(accelerated)
    assert others == [first] * 3


def lit():
    import lightning

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Tagger()

        def training_step(self, batch):
            self.log("rows", 2.0, reduce_fx="sum", sync_dist=True, on_step=False, on_epoch=True, batch_size=2)
            assert len(self.all_gather(batch["labels"])) == 2
            return self.net(**batch)["loss"]

        def predict_step(self, batch):
            return self.net(**batch)["y"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    options = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    options |= {"accelerator": "cpu", "devices": 4, "max_epochs": 1, "gradient_clip_val": LIMIT}
    trainer = lightning.Trainer(strategy=zfx.lightning.ZeroStrategy(staged(3, TENSOR)), **options)
    trainer.fit(module := Module(), DataLoader(rows(8), 2))
    order = [rows(8)[n] for n in torch.utils.data.DistributedSampler(range(8), 1, 0)]
    expected = nn.ModuleDict({"net": plain([order[:4], order[4:]])[0]})
    assert_same_weights(module, expected)
    assert (trainer.global_step, trainer.callback_metrics["rows"]) == (2, 8)
    assert trainer.strategy.reduce_boolean_decision(True)
    assert trainer.strategy.reduce_boolean_decision(dist.get_rank() == 3, all=False)
    predictions = torch.cat(trainer.predict(module, DataLoader(rows(5), 2)))  # One group has a batch more.
    torch.testing.assert_close(predictions, expected.net(**joined(rows(5)[dist.get_rank() // 2 :: 2]))["y"])


def test_lightning_samples_and_logs_each_batch_once(four):
    four(lit)
