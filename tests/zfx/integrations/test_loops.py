"""accelerate's and Lightning's loops on zfx, against the same on DDP."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zfx
from tests.ranks import fresh_ranks
from tests.training import assert_same_weights
from zfx.errors import OptionError


@pytest.fixture(scope="module")
def pair():
    """Both libraries keep process-wide state."""
    with fresh_ranks(2) as group:
        yield group


def parts(seed=0):
    """An epoch has five micro-batches on each rank: two full windows and a short one."""
    torch.manual_seed(seed)
    rows = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)), torch.utils.data.DataLoader(rows, batch_size=2)


def optimizers_for(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def config(stage):
    return {"zero_optimization": {"stage": stage}, "gradient_accumulation_steps": "auto", "bf16": {"enabled": "auto"}}


def accelerated(folder):
    import accelerate

    def train(stage, epochs, resumes=False):
        options = {"gradient_accumulation_steps": 2, "cpu": True}
        options |= {"zero_config": config(stage)} if stage else {}
        accelerator = (zfx.hf.ZeroAccelerator if stage else accelerate.Accelerator)(**options)
        model, loader = parts(seed=resumes)
        optimizer, scheduler, model, loader = accelerator.prepare(*optimizers_for(model), model, loader)
        if resumes:
            accelerator.load_state(folder)
        for rows in (rows for _ in range(epochs) for rows in loader):
            with accelerator.accumulate(model):
                accelerator.backward((model(rows) - rows).square().sum())
                if accelerator.sync_gradients:
                    assert accelerator.clip_grad_norm_(model.parameters(), 0.5) > 0.5
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if stage:
            accelerator.save_state(folder)
        return accelerator.unwrap_model(model)

    expected = train(None, 2)
    assert_same_weights(train(1, 2), expected)
    train(3, 1)
    assert_same_weights(train(2, 1, resumes=True), expected)

    plain = accelerate.Accelerator(cpu=True)
    model = zfx.compile(parts()[0])
    with pytest.raises(OptionError, match="can't be wrapped in DistributedDataParallel"):
        plain.prepare(model)
    plain = accelerate.Accelerator(cpu=True)
    optimizer = plain.prepare(optimizers_for(model)[0])
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    with pytest.raises(OptionError, match="only rank 0's part"):
        plain.save_state(folder / "plain")


def test_the_accelerator_trains_and_resumes_as_on_ddp(pair, tmp_path):
    pair.run(accelerated, tmp_path)


def lit(folder):
    import lightning

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")

    class Module(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.net, self.gain = parts(seed)[0], nn.Parameter(torch.ones(3))

        def training_step(self, rows, number):
            return (self.net(rows) * self.gain - rows).square().sum()

        def test_step(self, rows, number):
            self.log("loss", self.training_step(rows, number), sync_dist=True)

        def configure_optimizers(self):
            optimizer, scheduler = optimizers_for(self)
            return [optimizer], [scheduler]

    def fit(stage, epochs, resume=None, **options):
        strategy = zfx.lightning.ZeroStrategy(config(stage)) if stage else "ddp"
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
        options |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "max_epochs": epochs}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **quiet | options)
        module = Module(seed=resume is not None)
        trainer.fit(module, parts()[1], ckpt_path=resume and folder / resume)
        trainer.save_checkpoint(folder / f"{stage}-{epochs}.ckpt")
        dist.barrier()
        return module, trainer.test(module, parts()[1], verbose=False)[0]["loss"]

    expected, loss = fit(None, 2)
    fit(None, 1)
    fit(3, 1)
    for stage, resume in ((1, None), (2, "3-1.ckpt"), (3, "None-1.ckpt")):
        module, own_loss = fit(stage, 2, resume)
        assert_same_weights(module, expected)
        assert own_loss == pytest.approx(loss)
    assert 1e-6 < abs(fit(2, 2, precision="bf16-mixed")[1] / loss - 1) < 0.05

    def resumed_with_an_average(stage):
        """The callback moves the checkpoint's state dict to another key, and puts the average in its place."""
        callback = lightning.pytorch.callbacks.WeightAveraging
        each_epoch = lightning.pytorch.callbacks.ModelCheckpoint(folder / f"averaged-{stage}", "first")
        fit(stage, 1, callbacks=[callback(), each_epoch], enable_checkpointing=True)
        return fit(stage, 2, f"averaged-{stage}/first.ckpt", callbacks=[callback()])[0]

    assert_same_weights(resumed_with_an_average(3), resumed_with_an_average(None))


def test_the_strategy_trains_and_resumes_as_on_ddp(pair, tmp_path):
    pair.run(lit, tmp_path)
