"""A tiny DeepSpeed job. Run as a script, on real DeepSpeed, it writes the checkpoints beside this file:

torchrun --standalone --nproc-per-node 2 tests/zfx/checkpoint/deepspeed/job.py
"""

import json
from pathlib import Path

import torch
from torch import nn

HERE = Path(__file__).parent
SAVED_AT, STEPS, ROWS = 3, 6, 12
CASES = {
    "stage-1": {"zero_optimization": {"stage": 1}},
    "stage-2-bf16": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}, "bf16": {"enabled": True}},
    "stage-3": {"zero_optimization": {"stage": 3, "sub_group_size": 7, "stage3_param_persistence_threshold": 0}},
}


class Model(nn.Module):
    """Odd sizes, a tied matrix, a frozen one and a buffer."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.frozen, self.second, self.tied = (nn.Linear(*shape) for shape in ((3, 5), *[(5, 5)] * 3))
        self.frozen.requires_grad_(False)
        self.tied.weight = self.second.weight
        self.register_buffer("shift", torch.randn(5))

    def forward(self, rows):
        hidden = self.frozen(self.first(rows.to(self.first.bias.dtype)).tanh())
        hidden = self.tied(self.second(hidden).tanh())
        return (hidden.float() + self.shift.float() - rows.sum(1, keepdim=True)).square().mean()


def start(deepspeed, case, ranks, seed=0):
    model = Model(seed)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == 2]}, {"params": [p for p in trained if p.dim() == 1]}]
    groups[1]["weight_decay"] = 0.0
    config = CASES[case] | {
        "train_micro_batch_size_per_gpu": ROWS // ranks,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.05, "weight_decay": 0.1, "torch_adam": True}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 0.05, "total_num_steps": 9}},
    }
    config["scheduler"]["params"]["warmup_num_steps"] = 2
    return deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]


def train(engine, until):
    losses = []
    for step in range(engine.global_steps, until):
        rows = torch.randn(ROWS, 3, generator=torch.Generator().manual_seed(step))
        loss = engine(rows.chunk(engine.world_size)[engine.global_rank])
        engine.backward(loss)
        engine.step()
        torch.distributed.all_reduce(total := loss.detach().clone())
        losses.append(float(total) / engine.world_size)
    return losses


def main():
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    deepspeed.init_distributed("gloo")
    for case in CASES:
        engine = start(deepspeed, case, torch.distributed.get_world_size())
        train(engine, SAVED_AT)
        engine.save_checkpoint(HERE / case, client_state={"epoch": 7})
        torch.distributed.barrier()
        weights = {name: t.tolist() for name, t in get_fp32_state_dict_from_zero_checkpoint(HERE / case).items()}
        losses = train(engine, STEPS)
        if engine.global_rank == 0:
            for script in (HERE / case).glob("*.py"):  # DeepSpeed copies its converters here.
                script.unlink()
            (HERE / case / "expected.json").write_text(json.dumps({"weights": weights, "losses": losses}))


if __name__ == "__main__":
    main()
