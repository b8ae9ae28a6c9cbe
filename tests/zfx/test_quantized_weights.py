"""Frozen weights from bitsandbytes and torchao, against the plain model with those libraries' own layers."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from zfx.checkpoint import CheckpointError
from zfx.checkpoint.export import export
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError, ZfxError
from zfx.ir import ops
from zfx.ir.graph import find
from zfx.quantized.linear import QUANTIZED_MATMULS

WIDTH = 64
KINDS = ("nf4", "nf4-double", "fp4-in-bf16", "int8", "ao-int8", "ao-nf4")


def quantized(kind, inputs=WIDTH, outputs=WIDTH):
    import bitsandbytes as bnb
    from torchao.quantization import Int8WeightOnlyConfig, quantize_
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    if kind.startswith("ao"):
        layer = nn.Linear(inputs, outputs).requires_grad_(False)
        if kind == "ao-nf4":
            layer.weight = nn.Parameter(to_nf4(layer.weight, 32, 16), requires_grad=False)
        else:
            quantize_(layer, Int8WeightOnlyConfig())
        return layer
    if kind == "int8":
        return bnb.nn.Linear8bitLt(inputs, outputs, has_fp16_weights=False, threshold=2.0).to("cpu")
    storage = torch.bfloat16 if "bf16" in kind else torch.uint8
    layer = bnb.nn.Linear4bit(inputs, outputs, True, torch.float32, "double" in kind, kind[:3], storage).to("cpu")
    layer.support_avx512bf16_for_cpu = False  # In eval mode the plain layer would go to a bf16 kernel for good.
    return layer


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.up, self.down = quantized(kind, outputs=2 * WIDTH), quantized(kind, inputs=2 * WIDTH)
        self.a, self.b = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, 2 * WIDTH, bias=False)

    def forward(self, x):
        return x + self.down((self.up(x) + self.b(self.a(x))).tanh())


class OwnCode(Block):
    """It reads the library's object, as DoRA and torchtune's layers do."""

    def forward(self, x):
        from peft.utils.integrations import dequantize_bnb_weight, dequantize_module_weight
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import NF4Tensor, linear_nf4

        if isinstance(self.up.weight, NF4Tensor):
            return x + self.down(linear_nf4(x, self.up.weight) + self.b(self.a(x)))
        if hasattr(self.up, "state"):  # On the CPU, peft's other call drops a plain int8 layer's scales.
            norms = dequantize_bnb_weight(self.up.weight, self.up.state).norm(dim=1)
        else:
            norms = dequantize_module_weight(self.up).norm(dim=1)
        return x + self.down((self.up(x) + self.b(self.a(x))) / norms)


class Model(nn.Module):
    def __init__(self, kinds=KINDS, block=Block, checkpoints=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks, self.checkpoints = nn.ModuleList(map(block, kinds)), checkpoints

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return x.float().square().mean()


def batch(step, rank, length=5):
    return torch.randn(2, length + step, WIDTH, generator=torch.Generator().manual_seed(10 * step + rank))


def train(model, optimizer_class, ranks, steps=3):
    """The losses of each step, on the batches of `ranks`."""
    optimizer = optimizer_class([p for p in model.parameters() if p.requires_grad], lr=0.01)
    losses = []
    for step in range(steps):
        losses.append(torch.stack([model(batch(step, rank)) for rank in ranks]))
        losses[-1].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def graph_of(model):
    call = Engine.of(model).last_call
    assert call.whole is not None, [str(cause) for cause in call.opaque.values()]
    return call.whole.compiled.forward.graph


def assert_same_state(ours, theirs, atol=1e-5):
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        assert type(ours[name]) is type(value) and ours[name].dtype is value.dtype, name
        for part in value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else ["data"]:
            mine, expected = getattr(ours[name], part), getattr(value, part)
            if expected.dtype is torch.bfloat16:  # Codes that are stored so may look like NaN.
                mine, expected = mine.view(torch.uint8), expected.view(torch.uint8)
            torch.testing.assert_close(mine, expected, rtol=1e-4, atol=atol, msg=name)


def trains_as_the_plain_model(options, optimizer_class, built):
    rank, plain = dist.get_rank(), Model(**built)
    # Ranks that quantize other weights get rank 0's, scales included.
    model = zfx.compile(Model(**built, seed=rank), bucket_size=3000, persistence_threshold=0, **options)
    expected = train(plain, optimizer_class, range(dist.get_world_size()))
    torch.testing.assert_close(train(model, optimizer_class, [rank])[:, 0], expected[:, rank], rtol=1e-4, atol=0)
    assert all(hasattr(p, "to_local") for p in model.parameters())
    if "block" not in built:
        assert len(find(graph_of(model), QUANTIZED_MATMULS[0], phase="forward")) == 2 * len(KINDS)
    # Adam magnifies the rounding of a gradient near zero: two plain runs an ulp apart differ by 7e-5.
    assert_same_state(
        zfx.full_state_dict(model), plain.state_dict(), 1e-5 if optimizer_class is torch.optim.SGD else 3e-4
    )
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(batch(0, 0)), plain.eval()(batch(0, 0)), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("options", "optimizer_class", "built"),
    [
        ({"stage": 3}, torch.optim.AdamW, {"checkpoints": True}),
        ({"stage": 1}, torch.optim.SGD, {}),
        ({"stage": 3, "offload_params": "nvme", "offload_optimizer": "cpu"}, torch.optim.SGD, {}),
        ({"stage": 3}, torch.optim.SGD, {"block": OwnCode}),
    ],
)
def test_training_gives_the_plain_losses(ranks, options, optimizer_class, built):
    ranks(2).run(trains_as_the_plain_model, options, optimizer_class, built)


def holds_and_sends_packed_bytes():
    options = {"stage": 3, "persistence_threshold": 0, "precision": "bf16"}
    for kind, bits in {"nf4": 4.5, "nf4-double": 4.2, "int8": 8.1, "ao-int8": 8.2, "ao-nf4": 4.4}.items():
        torch.manual_seed(0)
        model = nn.Sequential(quantized(kind, 512, 512))
        x = torch.randn(3, 512, requires_grad=True)
        expected = model(x)
        planned = zfx.plan(model, (x,), world_size=2, **options)
        torch.testing.assert_close(model(x), expected)
        zfx.compile(model, **options)
        assert bits - 0.2 < model[0].weight.to_local().nbytes * 2 * 8 / 512**2 < bits + 0.05, kind
        torch.testing.assert_close(model(x).float(), expected, atol=0.05, rtol=0)
        model(x).sum().backward()
        ran = zfx.explain(model)
        assert (planned.state_bytes, planned.wire_bytes) == (ran.state_bytes, ran.wire_bytes)
        # Half of the weight goes to the other rank, in forward and in backward.
        assert ran.wire_bytes * 8 / 512**2 == pytest.approx(bits, abs=0.2) and not planned.opaque


def test_ranks_hold_and_gather_the_quantized_form(ranks):
    ranks(2).run(holds_and_sends_packed_bytes)


def test_long_sequences_run_in_tiles(monkeypatch):
    monkeypatch.setattr("zfx.passes.memory.tile._rows", lambda setting: 8)
    monkeypatch.setattr("zfx.passes.memory.tile.SMALLEST_GAIN", 0)
    plain, model = (Model(["nf4-double", "ao-int8"], checkpoints=True) for _ in range(2))
    for each in (plain, zfx.compile(model)):
        each(batch(0, 0, length=70)).backward()
    assert find(graph_of(model), ops.loop) and not find(graph_of(model), QUANTIZED_MATMULS[0], phase="forward")
    torch.testing.assert_close(model.blocks[0].a.weight.grad, plain.blocks[0].a.weight.grad)


def saves(folder):
    model = zfx.compile(Model(), stage=3, persistence_threshold=0)
    train(model, torch.optim.SGD, [dist.get_rank()], steps=1)
    zfx.save(folder, model)
    return model(batch(0, 0)).item()


def test_a_checkpoint_loads_on_another_layout_and_only_in_its_format(ranks, tmp_path):
    loss, _ = ranks(2).run(saves, tmp_path / "all")
    model = zfx.compile(Model(seed=1), stage=2)
    zfx.load(tmp_path / "all", model)
    assert model(batch(0, 0)).item() == pytest.approx(loss, rel=1e-6)
    with pytest.raises(CheckpointError, match=r"blocks\.0\.up\.weight \(bitsandbytes nf4.*not bitsandbytes fp4"):
        zfx.load(tmp_path / "all", zfx.compile(Model(("fp4", *KINDS[1:]))))
    with pytest.raises(CheckpointError, match="has quantized weights"):
        export(tmp_path / "all", tmp_path / "out", None, 1 << 30, False)


def gives_the_libraries_objects():
    plain, x = Model(), batch(0, 0)
    model = zfx.compile(Model(seed=1), stage=3, persistence_threshold=0)
    model.load_state_dict(plain.state_dict())
    torch.testing.assert_close(model(x), plain(x))
    with zfx.gathered(model):
        assert [type(p) for p in model.parameters()] == [type(p) for p in plain.parameters()]
        assert_same_state(model.state_dict(), plain.state_dict())
        for each in (model, plain):
            each.blocks[0].up.weight.quant_state.absmax *= 2
    torch.testing.assert_close(model(x), plain(x))
    with pytest.raises(ZfxError, match="quantize both alike"):
        model.blocks[0].up.load_state_dict(nn.Linear(WIDTH, 2 * WIDTH).state_dict())
    zfx.compiler.uncompile(model)
    torch.testing.assert_close(model(x), plain(x))
    torch.testing.assert_close(copy.deepcopy(zfx.compile(model, stage=2))(x), plain(x))


def test_whole_weights_are_the_libraries_objects(ranks):
    ranks(2).run(gives_the_libraries_objects)


def test_a_changed_setting_or_weight_is_seen():
    x, other = batch(0, 0), quantized("nf4", outputs=2 * WIDTH).weight
    for name, value in {"training": True, "compute_dtype": torch.bfloat16, "weight": other}.items():
        plain, model = Model(["nf4"]), zfx.compile(Model(["nf4"]))
        assert model(x) == plain(x)
        for each in (plain, model):
            setattr(each.blocks[0].up, name, value)
        assert model(x) == plain(x), name


def test_a_layers_own_forward_may_cast_its_bias():
    plain, model, x = Model(["nf4"]), Model(["nf4"]), batch(0, 0)
    for each in (plain, model):
        layer = each.blocks[0].up
        layer.compute_dtype, layer.forward = torch.bfloat16, layer.forward  # as accelerate's hooks wrap it
    zfx.compile(model, stage=3)
    for each in (plain, model):
        each(x).backward()
    assert model(x) == plain(x) and model.blocks[0].up.bias.dtype is torch.float32
    for name in ("a.weight", "up.bias"):
        ours, theirs = (each.blocks[0].get_parameter(name).grad.float() for each in (model, plain))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("kind", "training"), [("int8", True), ("int8", False), ("nf4", True)])
def test_a_layer_under_autocast_rounds_where_the_librarys_does(kind, training):
    seen = []
    for compiles in (False, True):
        torch.manual_seed(0)
        model, x = nn.Sequential(quantized(kind)).train(training), batch(0, 0).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            y = (zfx.compile(model) if compiles else model)(x)
        y.float().square().sum().backward()
        # In eval mode the library's dtype depends on whether the batch has outliers.
        seen.append((y if training else y.float(), x.grad, model[0].bias.grad))
    assert graph_of(model)
    torch.testing.assert_close(*seen)


def test_a_trained_bias_keeps_the_precision_that_the_library_takes_from_it():
    """Its layer turns the parameter itself into `compute_dtype`, where small updates are lost."""
    plain, model = Model(["nf4"]), Model(["nf4"])
    layers = [each.blocks[0].up for each in (plain, model)]
    for layer in layers:
        layer.compute_dtype = torch.bfloat16
    zfx.compile(model)
    exact = layers[0].bias.data
    layers[0].register_forward_hook(lambda layer, *_: setattr(layer.bias, "data", exact))
    torch.testing.assert_close(*(train(each, torch.optim.SGD, [0]) for each in (model, plain)), rtol=1e-4, atol=0)
    assert layers[1].bias.dtype is torch.float32
    torch.testing.assert_close(layers[1].bias.data, exact, rtol=0, atol=1e-5)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Model(["nf4", "int8", "ao-nf4"], OwnCode).blocks, quantized("nf4")

    def generate(self, x):
        for _ in range(4):
            for module in (*self.body, self.head):
                x = module(x)
        return x


@torch.no_grad()
def test_generation_gets_the_libraries_objects_at_every_token():
    torch.testing.assert_close(zfx.compile(Decoder()).generate(batch(0, 0)), Decoder().generate(batch(0, 0)))


def test_a_packed_weight_says_where_the_librarys_attributes_are():
    model = zfx.compile(Model(["nf4"]))
    with pytest.raises(AttributeError, match=r"quant_state.*zfx\.gathered"):
        model.blocks[0].up.weight.quant_state  # noqa: B018


class Doubled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is nn.functional.linear else result


def test_what_cannot_be_held_is_refused_by_name_and_nothing_changes():
    import bitsandbytes as bnb

    doubled, buffered, trained = nn.Linear(4, 4), nn.Linear(4, 4), quantized("ao-nf4")
    doubled.weight = nn.Parameter(doubled.weight.detach().as_subclass(Doubled))
    buffered.register_buffer("table", quantized("ao-int8").weight.detach())
    trained.weight.requires_grad_()
    for layer, message in {
        doubled: "1.weight is a Doubled whose own rules",
        buffered: "buffer 1.table is a Int8Tensor",
        trained: "1.weight is a NF4Tensor that requires a gradient",
        bnb.nn.Linear4bit(4, 4): "1.weight is a Params4bit that isn't quantized yet",
        bnb.nn.Linear8bitLt(4, 4): "1.weight is a Int8Params with has_fp16_weights=True",
    }.items():
        model = nn.Sequential(quantized("nf4"), layer)
        before = [(p, type(p)) for p in model.parameters()]
        with pytest.raises(OptionError, match=message):
            zfx.compile(model)
        assert all(p is kept and type(p) is cls for p, (kept, cls) in zip(model.parameters(), before, strict=True))
