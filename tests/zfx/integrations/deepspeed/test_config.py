import copy
import re
from pathlib import Path

import pytest

from zfx.integrations.deepspeed import keys
from zfx.integrations.deepspeed.config import read_config
from zfx.integrations.deepspeed.document import ConfigError
from zfx.integrations.deepspeed.optimization import Recipe
from zfx.options import LossScale, Options

TRAINER = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "max_grad_norm": 0.5,
    "learning_rate": 2e-5,
    "adam_beta1": 0.9,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.1,
    "lr_scheduler_type": "linear",
    "fp16": False,
    "bf16": True,
    "hidden_size": 100,
}
BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
SHORT = {"zero": "zero_optimization", "opt": "optimizer.params", "sched": "scheduler.params"}


def full(path):
    first, dot, rest = path.partition(".")
    return SHORT.get(first, first) + dot + rest


def nested(flat):
    document = {}
    for path, value in flat.items():
        *sections, key = full(path).split(".")
        section = document
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    return document


def read(flat, **keywords):
    return read_config(nested(flat), **keywords)


def test_every_setting_maps_to_options_that_compile_accepts():
    document = nested(
        {
            "fp16": {"enabled": True, "initial_scale_power": 12, "loss_scale_window": 50, "hysteresis": 3},
            "fp16.min_loss_scale": 0.5,
            "data_types.grad_accum_dtype": "float32",
            "zero": {"stage": 3, "reduce_bucket_size": 5e8, "stage3_prefetch_bucket_size": "5e7"},
            "zero.stage3_param_persistence_threshold": 0,
            "zero.offload_optimizer": {"device": "cpu"},
            "zero.offload_param": {"device": "nvme", "nvme_path": Path("/fast")},
            "zfx": {"fuse": True, "memory_budget": "1GiB", "timeout": 60},
            "steps_per_print": 2e3,
            "wall_clock_breakdown": "true",
            "dataloader_drop_last": True,
        }
    )
    before = copy.deepcopy(document)
    config = read_config(document)
    assert Options.from_keywords(**config.compile_options()) == Options(
        stage=3,
        precision="fp16",
        grad_dtype="fp32",
        loss_scale=LossScale(initial=4096, window=50, hysteresis=3, minimum=0.5),
        offload_optimizer="cpu",
        offload_params="nvme",
        offload_dir="/fast",
        bucket_size=500_000_000,
        prefetch_size=50_000_000,
        persistence_threshold=0,
        fuse=True,
        memory_budget=2**30,
        timeout=60,
    )
    assert (config.steps_per_print, config.wall_clock_breakdown, config.dataloader_drop_last) == (2000, True, True)
    assert type(config.bucket_size) is type(config.prefetch_size) is int
    assert not config.warnings
    assert document == before


def test_defaults_are_deepspeeds():
    empty = read({})
    assert empty.compile_options() == {"stage": 0}
    assert (empty.max_grad_norm, empty.optimizer, empty.scheduler, empty.steps_per_print) == (1.0, None, None, None)
    assert read({"bf16.enabled": True}).compile_options() == {"stage": 0, "precision": "bf16", "grad_dtype": "bf16"}
    assert read({"bf16.enabled": True, "communication_data_type": "fp32"}).grad_dtype == "fp32"
    assert read({"fp16.enabled": True}).loss_scale == LossScale(2**16, 1000, 2, 1, dynamic=True)
    assert read({"fp16.enabled": True, "fp16.loss_scale": 128}).loss_scale == LossScale(128, dynamic=False)


def test_keys_about_communication_take_effect():
    def options(flat, stage=3):
        config = read({"zero.stage": stage, **flat}, world_size=8)
        Options.from_keywords(**config.compile_options())
        return config.reduce_dtype, config.predivide, config.mesh, bool(config.warnings)

    assert options({"fp32_allreduce": True, "gradient_predivide_factor": 4}) == ("fp32", 4, None, False)
    assert options({"communication_data_type": "bf16", "prescale_gradients": True}) == ("bf16", 8, None, False)
    for key in ("zero.zero_hpz_partition_size", "zero.mics_shard_size"):
        assert options({key: 4}) == (None, None, {"replicate": 2, "shard": 4}, False)
        assert options({key: 4}, stage=2) == (None, None, None, True)
        assert options({key: 16}) == (None, None, None, False)
    assert options({"zero.zero_hpz_partition_size": 1, "zero.mics_shard_size": -1}) == (None, None, None, False)
    for wrong in ({"zero.mics_shard_size": 3}, {"gradient_predivide_factor": 0}):
        with pytest.raises(ConfigError, match=next(iter(wrong)).removeprefix("zero.")):
            options(wrong)


def test_the_axes_compose_with_replicas_and_the_batch_counts_groups():
    def layout(stage, **more):
        flat = {"zero.stage": stage, "tensor_parallel.autotp_size": 2} | more
        options = read(flat, world_size=16).compile_options()
        return options["stage"], list(options["mesh"].values())

    assert layout(2) == (2, [1, 8, 2])
    assert layout(0) == (1, [8, 1, 2])
    assert layout(0, zfx={"context_parallel": 2, "expert_parallel": 2}) == (1, [2, 2, 2, 2])
    assert layout(3, **{"zero.mics_shard_size": 8, "zfx.context_parallel": 2}) == (3, [2, 2, 2, 2])
    with pytest.raises(ConfigError, match=r"autotp_size is 2, .*context_parallel \(2\) doesn't divide .*hpz"):
        layout(3, **{"zero.zero_hpz_partition_size": 2, "zfx.context_parallel": 2})
    assert read({"tensor_parallel": {"autotp_size": 1, "preset_model": "llama"}}).compile_options() == {"stage": 0}

    def batch(*sizes, trainer=None):
        config = read(dict(zip(BATCH, sizes, strict=True)) | {"zfx.context_parallel": 4}, world_size=8, trainer=trainer)
        return config.train_batch_size, config.micro_batch_size, config.gradient_accumulation_steps

    for sizes in ((12, 2, 3), (48, 2, 3), (None, 2, 3), (12, None, 3), (12, 2, None)):
        assert batch(*sizes) == batch(*sizes, trainer=TRAINER) == (12, 2, 3)
    with pytest.raises(ConfigError, match=r"x groups of 4 ranks \(2\)"):
        batch(24, 2, 3)


ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}


@pytest.mark.parametrize(
    ("kind", "params", "recipe"),
    [
        ("Adam", None, Recipe("AdamW", ADAM)),
        ("adam", {"adam_w_mode": False}, Recipe("Adam", ADAM)),
        ("AdamW", {"adam_w_mode": False, "lr": "3e-4"}, Recipe("AdamW", ADAM | {"lr": 3e-4})),
        ("AdamW", {"torch_adam": True}, Recipe("AdamW", ADAM | {"weight_decay": 0.01})),
        ("SGD", {"momentum": 0.9}, Recipe("SGD", {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0})),
    ],
)
def test_optimizers(kind, params, recipe):
    assert read_config({"optimizer": {"type": kind, "params": params}}).optimizer == recipe


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ({"zero": True}, {"zero.stage": 1}),
        ({"zero": False, "fp16": None, "optimizer": {}}, {}),
        ({"bfloat16.enabled": True}, {"bf16.enabled": True}),
        ({"zero.stage": "2", "zero.cpu_offload": True}, {"zero.stage": 2, "zero.offload_optimizer.device": "cpu"}),
        ({"zero.stage": 3, "zero.cpu_offload_param": True}, {"zero.stage": 3, "zero.offload_param.device": "cpu"}),
        ({"zero.stage": 3, "zero.prefetch_bucket_size": 9}, {"zero.stage": 3, "zero.stage3_prefetch_bucket_size": 9}),
        ({"zero.stage": 3, "zero.offload_param": {"device": "none", "nvme_path": None}}, {"zero.stage": 3}),
        ({"gradient_clipping": -1, "steps_per_print": float("inf")}, {"gradient_clipping": 0, "steps_per_print": -1}),
        ({"amp": {"enabled": "auto"}, "zero.zero_quantized_weights": False, "sequence_parallel_size": 1}, {}),
    ],
)
def test_other_spellings_read_as_the_clean_one(written, clean):
    assert read(written) == read(clean)
    assert not read(written).warnings


@pytest.mark.parametrize(
    ("given", "solved"),
    [
        ((24, 2, 3), (24, 2, 3)),
        ((24, 2, None), (24, 2, 3)),
        ((24, None, 3), (24, 2, 3)),
        ((None, 2, 3), (24, 2, 3)),
        (("auto", 2, 3), (24, 2, 3)),
        ((24, None, None), (24, 6, 1)),
        ((None, 2, None), (8, 2, 1)),
        ((None, None, 3), (None, None, 3)),
        ((None, None, None), (None, None, 1)),
    ],
)
def test_batch_sizes_on_four_ranks(given, solved):
    config = read(dict(zip(BATCH, given, strict=True)), world_size=4)
    assert (config.train_batch_size, config.micro_batch_size, config.gradient_accumulation_steps) == solved
    assert not config.warnings


@pytest.mark.parametrize("given", [(24, 2, 2), (24, 4, None), (24, None, 4), (6, None, None), (2, 8, None)])
def test_batch_sizes_that_disagree(given):
    with pytest.raises(ConfigError, match=rf"train_batch_size is {given[0]}, which is not .* ranks \(4\)"):
        read(dict(zip(BATCH, given, strict=True)), world_size=4)


def test_keys_without_effect_share_one_warning_on_rank_0(caplog, monkeypatch):
    idle = {
        "zero.overlap_comm": True,
        "zero.stage3_max_reuse_distance": -1,
        "zero.stage3_prefetch_bucket_size": "auto",
        "zero.stage3_gather_fp16_weights_on_model_save": True,
        "zero._stage": 3,
        "zero.offload_param.device": "cpu",
        "opt.momentum": 0.9,
        "tensorboard": {"enabled": True},
        "another_tool": {"x": 1},
    }
    for rank in ("0", "1"):
        monkeypatch.setenv("RANK", rank)
        config = read(idle | {"zero.stage": 2, "optimizer.type": "Adam"})
    (warning,) = caplog.messages
    assert set(warning.partition("no effect in zfx: ")[2].split(", ")) == set(map(full, idle))
    assert config.compile_options() == {"stage": 2}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("zero.stage3_param_persitance_threshold", "zero.stage3_param_persistence_threshold"),
        ("zero_optimisation", "zero"),
        ("fp16.enable", "fp16.enabled"),
        ("Gradient_Clipping", "gradient_clipping"),
        ("offload_optimizer", "zero.offload_optimizer"),
        ("zero.gradient_clipping", "gradient_clipping"),
    ],
)
def test_a_misspelt_or_misplaced_key_gets_the_nearest_real_one(written, meant):
    (warning,) = read({written: 1}).warnings
    assert f"{full(written)} is not a known key" in warning
    assert warning.endswith(f"Did you mean {full(meant)}?")


@pytest.mark.parametrize(
    ("path", "value", "others", "remedy"),
    [
        ("zero.stage", 4, {}, "from 0 to 3"),
        ("zero.stage", True, {}, "whole number"),
        ("zero.reduce_bucket_size", 1.5, {}, "whole number"),
        ("zero.overlap_comm", "perhaps", {}, "true or false"),
        ("zero.offload_param.device", "gpu", {}, '"none", "cpu", "nvme"'),
        ("zero.offload_param.nvme_path", None, {"zero.stage": 3, "zero.offload_param.device": "nvme"}, "a folder"),
        ("bf16", True, {}, 'such as {"enabled"'),
        ("gradient_clipping", float("nan"), {}, "a number"),
        ("train_batch_size", 0, {}, "1 or more"),
        ("opt.betas", [0.9], {"optimizer.type": "Adam"}, "two numbers"),
        ("fp16.enabled", True, {"bf16.enabled": True}, "both true"),
        ("fp16.loss_scale_window", 0, {"fp16.enabled": True}, "above 0"),
        ("fp16.consecutive_hysteresis", True, {"fp16.enabled": True}, "zfx lacks"),
        ("bfloat16.enabled", True, {"bf16.enabled": False}, "disagree"),
        ("bf16.enabled", "auto", {}, "nothing here resolves it"),
        ("train_batch_size", "auto", {}, "nothing here resolves it"),
        ("sched.warmup_num_steps", "auto", {"scheduler.type": "WarmupLR"}, "nothing here resolves it"),
        ("sched.total_num_steps", None, {"scheduler.type": "WarmupDecayLR"}, "needs it"),
        ("optimizer.type", "", {"opt.lr": 1}, "not empty"),
        ("optimizer.type", None, {"opt.lr": 1}, "is absent"),
        ("optimizer.type", "OneBitAdam", {}, "change the training.*Adam, AdamW, SGD"),
        ("scheduler.type", "WarmupCosLR", {}, "Did you mean WarmupCosineLR"),
        ("zero.zero_quantized_nontrainable_weights", True, {}, "change the training"),
        ("opt.max_grad_norm", 1, {}, "Use gradient_clipping"),
        ("compression_training", {"pruning": {"shared": {"enabled": True}}}, {}, "change the training"),
        ("tensor_parallel.autotp_size", 2, {}, r"doesn't divide the ranks \(1\)"),
        ("tensor_parallel.preset_model", "llama", {"tensor_parallel.autotp_size": 2}, "zfx.tp_plan"),
        ("tensor_parallel.tp.tp_size", 4, {"tensor_parallel.autotp_size": 2}, "autotp_size is 2"),
        ("zfx.tp_plan", {"up": "colwise"}, {}, "needs tensor_parallel.autotp_size"),
        ("sequence_parallel_size", 2, {}, "context_parallel"),
        ("zfx.memory_budget", "plenty", {}, "20GiB"),
        ("zfx.timeout", 0, {}, "above 0"),
    ],
)
def test_a_bad_value_gets_its_path_and_the_remedy(path, value, others, remedy):
    with pytest.raises(ConfigError, match=rf"(config:|\n ) {re.escape(full(path))} .*{remedy}"):
        read({path: value} | others)


def test_all_problems_are_reported_at_once():
    with pytest.raises(ConfigError, match=r"(?s)2 problems.*zero_optimization\.stage.*gradient_clipping"):
        read({"zero.stage": 9, "gradient_clipping": "auto"})


@pytest.mark.parametrize("trainer", [None, TRAINER | {"fp16": True, "bf16": False}])
def test_any_value_at_any_key_is_refused_or_gives_valid_options(trainer):
    base = {"zero.stage": 3, "fp16.enabled": True, "optimizer.type": "Adam", "scheduler.type": "WarmupLR"}
    assert Options.from_keywords(**read(base, trainer=trainer).compile_options()).stage == 3
    accepted, refused = {}, set()
    for path in keys.KNOWN:
        for value in ("auto", "x", -1, 0, 0.5, 10**400, True, [], [1, "x"], {}, {"enabled": []}):
            try:
                options = read(base | {path: value}, trainer=trainer).compile_options()
            except ConfigError:
                refused.add((path, repr(value)))
            else:
                accepted[path, repr(value)] = Options.from_keywords(**options)
    stages = {key: options.stage for key, options in accepted.items() if options.stage != 3}
    section, stage = "zero_optimization", "zero_optimization.stage"
    legacy = {(section, "True"): 1, (section, "{}"): 0, (section, "{'enabled': []}"): 0}
    assert stages == legacy | {(stage, "0"): 0, (stage, "'auto'"): "auto"}
    for path in ("gradient_clipping", "zfx.timeout"):
        assert (full(path), "0.5") in accepted
        assert {(full(path), "'x'"), (full(path), "[1, 'x']")} <= refused


AUTOS = """gradient_clipping fp16.enabled bf16.enabled opt.lr opt.betas opt.eps opt.weight_decay sched.warmup_min_lr
    sched.warmup_max_lr sched.warmup_num_steps sched.total_num_steps zero.reduce_bucket_size
    zero.stage3_prefetch_bucket_size zero.stage3_param_persistence_threshold"""
ALL_AUTO = dict.fromkeys([*BATCH, *AUTOS.split()], "auto") | {
    "zero.stage": 3,
    "optimizer.type": "AdamW",
    "scheduler.type": "WarmupDecayLR",
}


def test_a_trainer_resolves_auto():
    config = read(ALL_AUTO, world_size=4, trainer=TRAINER)
    assert (config.train_batch_size, config.micro_batch_size, config.gradient_accumulation_steps) == (24, 2, 3)
    assert (config.bucket_size, config.prefetch_size, config.persistence_threshold) == (10_000, 9_000, 1_000)
    assert (config.precision, config.max_grad_norm, config.warnings) == ("bf16", 0.5, ())
    assert config.optimizer == Recipe("AdamW", {"lr": 2e-5, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1})
    assert read(ALL_AUTO, trainer=TRAINER | {"max_grad_norm": 0}).max_grad_norm is None
    assert read(ALL_AUTO, trainer=TRAINER | {"hidden_size": None}).bucket_size is None


@pytest.mark.parametrize(
    ("path", "agrees", "contradicts"),
    [
        ("train_batch_size", 24, 6),
        ("train_micro_batch_size_per_gpu", 2, 1),
        ("gradient_accumulation_steps", 3, 1),
        ("gradient_clipping", 0.5, 0),
        ("bf16.enabled", True, False),
        ("opt.lr", "2e-5", 1e-5),
        ("opt.betas", [0.9, 0.95], [0.9, 0.999]),
        ("opt.weight_decay", 0.1, 0),
        ("sched.warmup_max_lr", 2e-5, 1e-3),
    ],
)
def test_an_explicit_value_must_agree_with_the_trainer(path, agrees, contradicts):
    keywords = {"world_size": 4, "trainer": TRAINER}
    assert read(ALL_AUTO | {path: agrees}, **keywords) == read(ALL_AUTO, **keywords)
    with pytest.raises(ConfigError, match=rf'{re.escape(full(path))} is .* but the Trainer\'s .* Write "auto"'):
        read(ALL_AUTO | {path: contradicts}, **keywords)


def test_absent_keys_that_lose_a_trainers_arguments_are_named():
    config = read({"optimizer.type": "AdamW", "opt.lr": "auto", "scheduler.type": "WarmupLR"}, trainer=TRAINER)
    (warning,) = config.warnings
    for lost in ("max_grad_norm is 0.5", "adam_beta2] is [0.9, 0.95]", "weight_decay is 0.1", 'is "linear"'):
        assert lost in warning
    assert "eps" not in warning
    assert config.optimizer == Recipe("AdamW", ADAM | {"lr": 2e-5})
    assert (config.max_grad_norm, config.precision, config.gradient_accumulation_steps) == (1.0, "bf16", 3)


def test_the_manual_lists_every_key():
    listed = re.findall(r"`([\w.]+)`", (Path(__file__).parents[4] / "docs/reference/deepspeed-keys.md").read_text())
    names = {name for path in listed for name in path.split(".")}
    paths = [*keys.HONOURED, *keys.NO_EFFECT, *keys.REFUSED, *keys.SWITCHES]
    assert [path for path in paths if path.rpartition(".")[2] not in names] == []
