import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

import zfx
from tests.training import seeded
from tests.zfx.optim.common import Shapes, compiled, take_steps, weights_of
from zfx.checkpoint import CheckpointError, values
from zfx.optim import foreign
from zfx.optim.kinds import is_elementwise


class Lion(torch.optim.Optimizer):
    """`twist(update, group)` stands for what other optimizers add."""

    def __init__(self, params, twist=lambda update, group: update):
        super().__init__(params, {"lr": 0.01, "step": 0})
        self.twist, self.calls = twist, [0]

    @torch.no_grad()
    def step(self, closure=None):
        self.calls[0] += 1
        for group in self.param_groups:
            group["step"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
                update = self.twist(mean.lerp(p.grad, 0.1).sign_(), group)
                p.data.mul_(1 - 0.01 * p.ndim).add_(update, alpha=-group["lr"] / group["step"])
                mean.mul_(0.99).add_(p.grad, alpha=0.01)


class OwnShards(Lion):
    """It makes its state as torchao's optimizers do."""

    def step(self, closure=None):
        for p in (p for group in self.param_groups for p in group["params"]):
            if isinstance(p, DTensor) and p.grad is not None and not self.state[p]:
                rows, whole = torch.zeros_like(p.detach().to_local()), {"shape": p.shape, "stride": p.stride()}
                self.state[p]["exp_avg"] = DTensor.from_local(rows, p.device_mesh, p.placements, **whole)
        Lion.step(self)


def normalized(update, group):
    return update / update.norm()


def centered_later(update, group):
    return update - update.mean(0) if group["step"] > 2 and update.ndim == 2 else update


def adafactor_of_transformers(parameters):
    return pytest.importorskip("transformers").Adafactor(parameters)


def muon(parameters):
    return torch.optim.Muon([p for p in parameters if p.ndim == 2], lr=0.02)


def train(make, load=None, save=None, steps=range(4), **options):
    """Gives the most bytes of whole tensors alive at once, and this rank's share of the optimizer's state."""
    reference, model, alive, most = seeded(Shapes), compiled(**options), weakref.WeakValueDictionary(), [0]
    optimizer = make(model.parameters())
    gather = foreign.gather_whole

    def counted(*args):
        whole = gather(*args)
        alive[id(whole)] = whole.untyped_storage()
        most[0] = max(most[0], sum(storage.nbytes() for storage in alive.values()))
        return whole

    if load:
        zfx.load(load, model, optimizer)
    with mock.patch.object(foreign, "gather_whole", counted):
        take_steps(model, [optimizer], steps, lambda: optimizer.register_step_pre_hook(has_gradients))
    if save:
        zfx.save(save, model, optimizer)
    take_steps(reference, [make(reference.parameters())], range(steps.stop))
    torch.testing.assert_close(weights_of(model), dict(reference.state_dict()), rtol=1e-5, atol=1e-6)
    assert getattr(optimizer, "calls", [len(steps)]) == [len(steps)]
    state = [value for entry in optimizer.state.values() for value in entry.values() if torch.is_tensor(value)]
    return most[0], sum(getattr(t, "to_local", t.detach)().numel() for t in state) / sum(t.numel() for t in state)


def has_gradients(optimizer, *call):
    assert optimizer.param_groups[0]["params"][0].grad is not None


def train_each():
    for make in (Lion, OwnShards, functools.partial(Lion, twist=centered_later)):
        most, share = train(make, stage=3, precision="bf16", grad_dtype="bf16")
        assert most == 0 and share < 0.52
    largest = max(p.nbytes for p in Shapes().parameters())
    for make in (muon, torch.optim.Adafactor, adafactor_of_transformers):
        assert train(make, stage=2, offload_optimizer="cpu")[0] < 2.1 * largest  # one weight and its gradient
    assert train(functools.partial(Lion, twist=normalized), stage=1)[1] == 1


def test_a_compiled_step_gets_whole_tensors_and_still_compiles_after_the_rehearsal():
    twist = torch.compile(lambda update, group: update * 2, fullgraph=True, backend="eager")
    assert not is_elementwise(Lion([torch.nn.Parameter(torch.ones(3))], twist))
    assert twist(torch.ones(3), None).tolist() == [2, 2, 2]


def test_each_kind_sees_as_little_as_it_needs_and_gives_the_plain_result(ranks):
    ranks(2).run(train_each)


class Keyed(torch.optim.Optimizer):
    """It keeps its momentum beside `state`, under `key(parameter)`."""

    def __init__(self, params, key=lambda p: p, lazily=False):
        super().__init__(params, {})
        self.key = key
        self.means = {} if lazily else {key(p): torch.full(p.shape, 0.1) for p in self.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self, closure=None):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            mean = self.means[self.key(p)] = self.means.get(self.key(p), 0) * 0.9 + p.grad
            p.sub_(mean / (1 + mean.norm()), alpha=0.1)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.1, momentum=0.9)

    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        self.inner.step()


def train_with_references():
    reference, model = seeded(Shapes), seeded(Shapes)
    makers = (Keyed, functools.partial(Keyed, key=id), functools.partial(Keyed, lazily=True), Wrapper)
    pairs = [(make(reference.layers[1].parameters()), make(model.layers[1].parameters())) for make in makers]
    zfx.compile(model, stage=1)
    for theirs, ours in pairs:
        take_steps(reference, [theirs], range(2))
        take_steps(model, [ours], range(2))
        torch.testing.assert_close(weights_of(model), dict(reference.state_dict()), rtol=1e-5, atol=1e-6)


def test_an_optimizer_finds_its_parameters_by_its_own_references(ranks):
    ranks(2).run(train_with_references)


def test_an_elementwise_optimizers_checkpoint_loads_into_shards(ranks, tmp_path):
    ranks(2).run(train, Lion, None, tmp_path, range(2), stage=1)
    for _, share in ranks(4).run(train, Lion, tmp_path, None, range(2, 4), stage=3, mesh={"replicate": 2, "shard": 2}):
        assert share < 0.52


def resume_torchaos_8_bit_state(folder):
    from torchao.optim import AdamW8bit

    def steps(numbers, load=False, save=False):
        model = zfx.compile(seeded(lambda: torch.nn.Linear(64, 64)), stage=3)
        optimizer = AdamW8bit(model.parameters(), lr=0.01)
        if load:
            zfx.load(folder, model, optimizer)
        take_steps(model, [optimizer], numbers)
        if save:
            zfx.save(folder, model, optimizer)
        return weights_of(model), optimizer.state[model.weight]["exp_avg"].codes

    with torch.compiler.set_stance("force_eager"):  # Inductor would take a minute.
        steps([0], save=True)
        torch.testing.assert_close(steps([1], load=True), steps([0, 1]), rtol=0, atol=0)


def test_quantized_state_of_another_library_resumes_exactly(ranks, tmp_path):
    ranks(2).run(resume_torchaos_8_bit_state, tmp_path)


def test_a_checkpoint_rebuilds_no_class_that_is_not_declared_safe():
    with pytest.raises(CheckpointError, match="import the library"):
        values.decode({"subclass": ["pathlib.Path", "x"]}, None)


def drop_a_step_that_raised():
    """As the interpreter does at exit, when an op on the tensors that it is clearing would abort the process."""

    def raising_at_the_bias(update, group):
        return normalized(update, group) if update.ndim == 2 else 1 / 0

    model = compiled(stage=1)
    optimizer, before = Lion(model.layers.parameters(), raising_at_the_bias), weights_of(model)
    with pytest.raises(ZeroDivisionError):
        take_steps(model, [optimizer], [0])
    foreign._UNDER_WAY.pop(optimizer)
    gc.collect()
    assert torch.equal(model.layers[0].weight.full_tensor(), before["layers.0.weight"])


def test_nothing_is_written_back_when_the_collector_ends_a_step(ranks):
    ranks(2).run(drop_a_step_that_raised)


def test_only_what_is_seen_to_be_elementwise_counts_as_such():
    model = seeded(Shapes)
    twists = [
        normalized,
        lambda update, _: update + torch.randn_like(update),
        lambda update, _: update + torch.zeros(update.shape, device=update.device),
        lambda update, _: update.flatten().view_as(update),
        lambda update, _: update * update.max().item(),
    ]
    state = torch.get_rng_state()
    assert not any(is_elementwise(Lion(model.parameters(), twist)) for twist in twists)
    assert torch.equal(state, torch.get_rng_state())
    holder, idle, scheduled = (Lion(model.parameters()) for _ in range(3))
    holder.model = model
    torch.optim.lr_scheduler.StepLR(scheduled, 1)
    assert not is_elementwise(holder) and is_elementwise(scheduled)
    with mock.patch.object(Lion, "step", lambda _: None):
        assert not is_elementwise(idle)
