"""Every key that zfx knows, by its dotted path: honoured, without effect, or refused."""

from collections.abc import Callable
from typing import Any, NamedTuple

from zfx.integrations.deepspeed import values
from zfx.integrations.deepspeed.values import Kind, anything, boolean, choice, dtype, integer, limit, number, text

ZERO = "zero_optimization."
OPTIMIZER = "optimizer.params."
SCHEDULER = "scheduler.params."
TENSORS = "tensor_parallel."


def _keys(section: str, kind: Kind, names: str) -> dict[str, Kind]:
    return {section + name: kind for name in names.split()}


HONOURED: dict[str, Kind] = {
    **_keys("", integer(1), "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
    **_keys("", boolean, "wall_clock_breakdown dataloader_drop_last fp16.enabled bf16.enabled zfx.fuse"),
    **_keys("", dtype, "communication_data_type data_types.grad_accum_dtype data_types.param_dtype"),
    **_keys("", text, "optimizer.type scheduler.type"),
    **_keys("", boolean, "fp32_allreduce prescale_gradients managed_gradient_accumulation"),
    **_keys("", limit, "gradient_clipping gradient_predivide_factor"),
    "steps_per_print": values.interval,
    **_keys("fp16.", number, "loss_scale min_loss_scale"),
    **_keys("fp16.", integer(0), "loss_scale_window hysteresis"),
    "fp16.initial_scale_power": integer(0, 127),
    "fp16.consecutive_hysteresis": boolean,
    ZERO + "stage": integer(0, 3),
    **_keys(ZERO, boolean, "zero_quantized_weights zero_quantized_gradients"),
    ZERO + "reduce_bucket_size": integer(1),
    **_keys(ZERO, integer(-1), "zero_hpz_partition_size mics_shard_size"),
    **_keys(ZERO, integer(0), "stage3_prefetch_bucket_size stage3_param_persistence_threshold"),
    **_keys(ZERO, choice("none", "cpu", "nvme"), "offload_optimizer.device offload_param.device"),
    **_keys(ZERO, anything, "offload_optimizer.nvme_path offload_param.nvme_path"),  # Checked only when in use.
    **_keys(OPTIMIZER, number, "lr eps weight_decay momentum dampening"),
    **_keys(OPTIMIZER, boolean, "adam_w_mode torch_adam amsgrad nesterov maximize"),
    OPTIMIZER + "betas": values.betas,
    **_keys(SCHEDULER, values.rates, "warmup_min_lr warmup_max_lr"),
    **_keys(SCHEDULER, number, "warmup_min_ratio cos_min_ratio"),
    **_keys(SCHEDULER, integer(0), "warmup_num_steps total_num_steps"),
    SCHEDULER + "warmup_type": choice("log", "linear"),
    SCHEDULER + "last_batch_iteration": integer(-1),
    "zfx.memory_budget": values.byte_count,
    "zfx.timeout": values.seconds,
    **_keys(TENSORS, integer(-1), "autotp_size tp.tp_size"),
    **_keys("zfx.", integer(1), "context_parallel expert_parallel"),
    "zfx.tp_plan": values.plan,
}

_USE_PLAN = "Remove it: zfx follows the model's tp_plan, or zfx.tp_plan in the config"
_NEIGHBOURS = "Remove it: zfx splits tensors over neighbouring ranks"

# DeepSpeed's own ways to split a model, with remedies. They are refused only while autotp_size is on.
SPLIT_RULES: dict[str, str] = {
    **{TENSORS + name: _USE_PLAN for name in ("partition_config", "preset_model", "injection_policy_tuple")},
    **{TENSORS + name: _NEIGHBOURS for name in ("tp.mpu", "tp.tp_group")},
    TENSORS + "replace_with_kernel_inject": "Remove it: zfx has none of DeepSpeed's kernels",
}

NO_EFFECT: dict[str, Kind] = {
    **_keys(
        "",
        boolean,
        """zero_allow_untested_optimizer zero_force_ds_cpu_optimizer dump_state memory_breakdown
        disable_allgather disable_python_gc sparse_gradients graph_harvesting
        use_data_before_expert_parallelism optimizer.legacy_fusion fp16.auto_cast bf16.immediate_grad_update
        bf16.check_grad_overflow""",
    ),
    **_keys("", limit, "vocabulary_size allgather_size"),
    **_keys(
        "",
        anything,
        """activation_checkpointing aio autotuning checkpoint comet comms_logger compile csv_monitor datastates
        flops_profiler hybrid_engine log_level monitor_config nebula pipeline seq_parallel_communication_data_type
        tensorboard timers wandb""",
    ),
    **_keys(OPTIMIZER, boolean, "fused foreach set_grad_none"),
    **_keys(
        ZERO,
        boolean,
        """allgather_partitions compute_grad_norm contiguous_gradients cpu_offload_use_pin_memory elastic_checkpoint
        enable_sanity_checks ignore_unused_parameters legacy_stage1 load_from_fp32_weights log_trace_cache_warnings
        memory_efficient_linear mics_hierarchical_params_gather overlap_comm override_module_apply parameter_alignment
        pipeline_loading_checkpoint reduce_scatter retain_gpu_grad_partition_until_step round_robin_gradients
        save_muon_momentum_buffer_in_memory stage3_allgather_sequential stage3_gather_16bit_weights_on_model_save
        stage3_use_all_reduce_for_fetch_params use_multi_rank_bucket_allreduce""",
    ),
    **_keys(
        ZERO,
        limit,
        """allgather_bucket_size stage3_max_live_parameters stage3_max_reuse_distance
        stage3_model_persistence_threshold stage3_module_granularity_threshold sub_group_size""",
    ),
    **_keys(ZERO, anything, "leaf_module reflow"),
    **_keys(ZERO + "offload_optimizer.", boolean, "pin_memory pipeline_read pipeline_write fast_init super_offload"),
    **_keys(ZERO + "offload_optimizer.", limit, "buffer_count ratio cpuadam_cores_perc"),
    **_keys(ZERO + "offload_param.", limit, "buffer_count buffer_size max_in_cpu"),
    ZERO + "offload_param.pin_memory": boolean,
    **_keys(TENSORS, boolean, "tp_overlap_comm keep_module_on_host vocab_parallel_lm_head vocab_parallel_embedding"),
    **_keys(TENSORS, anything, "dtype vocab_parallel_ce_backend tp.tp_grain_size"),
    **dict.fromkeys(SPLIT_RULES, anything),
}


class Refusal(NamedTuple):
    """A feature that zfx lacks. A value that leaves it off is accepted."""

    is_on: Callable[[Any], bool]
    remedy: str = "Remove it to train without"


def _is_false(value: Any) -> bool:
    return not boolean(value)


def _is_set(value: Any) -> bool:
    return bool(value)


def _is_enabled(section: Any) -> bool:
    """Whether the section, or one inside it, is switched on. An inner switch counts only without an outer one."""
    if not isinstance(section, dict):
        return boolean(section)
    if (switch := section.get("enabled")) is not None:
        return not values.is_auto(switch) and boolean(switch)
    return any(_is_enabled(inner) for inner in section.values() if isinstance(inner, dict))


_USE_PRECISION = 'Use "bf16": {"enabled": true} or "fp16": {"enabled": true}'
_FP32_STATE = "Remove it: zfx keeps master weights and optimizer state in fp32"

REFUSED: dict[str, Refusal] = {
    "amp": Refusal(_is_enabled, _USE_PRECISION),
    "torch_autocast": Refusal(_is_enabled, _USE_PRECISION),
    "compression_training": Refusal(_is_enabled),
    "curriculum_learning": Refusal(_is_enabled),
    "data_efficiency": Refusal(_is_enabled),
    "eigenvalue": Refusal(_is_enabled),
    "elasticity": Refusal(_is_enabled, "Remove it, and give the batch sizes"),
    "expert_parallel": Refusal(_is_enabled, 'Use "zfx": {"expert_parallel": N}'),
    "progressive_layer_drop": Refusal(_is_enabled),
    "quantize_training": Refusal(_is_enabled),
    "sparse_attention": Refusal(_is_set),
    "weight_quantization": Refusal(_is_set),
    "sequence_parallel_size": Refusal(
        lambda size: limit(size) > 1, 'Use "zfx": {"context_parallel": N}, which takes whole sequences'
    ),
    "gradient_allreduce_op": Refusal(lambda op: choice("mean", "sum")(op) == "sum", "Remove it, and scale the loss"),
    "deterministic_mode": Refusal(boolean, "Remove it, and call torch.use_deterministic_algorithms(True)"),
    "data_types.buffer_dtype": Refusal(_is_set),
    "data_types.keep_in_fp32_modules": Refusal(_is_set),
    "fp16.fp16_master_weights_and_grads": Refusal(boolean, _FP32_STATE),
    "bf16.bf16_master_weights_and_grads": Refusal(boolean, _FP32_STATE),
    "bf16.bf16_optimizer_states": Refusal(boolean, _FP32_STATE),
    OPTIMIZER + "fp32_optimizer_states": Refusal(_is_false, _FP32_STATE),
    OPTIMIZER + "bias_correction": Refusal(_is_false, "Remove it: zfx's Adam always corrects the bias"),
    OPTIMIZER + "max_grad_norm": Refusal(lambda norm: limit(norm) > 0, "Use gradient_clipping"),
    ZERO + "zenflow": Refusal(lambda section: section is not False),
    ZERO + "zero_quantized_nontrainable_weights": Refusal(boolean, "Remove it, and load the frozen weights quantised"),
    ZERO + "zeropp_loco_param": Refusal(_is_set),
}

# Older names of the same key or section. DeepSpeed also takes each stage3_ key without that prefix.
RENAMED: dict[str, str] = {
    "bfloat16": "bf16",
    TENSORS + "tensor_parallel": TENSORS + "tp",
    TENSORS + "kernel_inject": TENSORS + "replace_with_kernel_inject",
    ZERO + "stage3_gather_fp16_weights_on_model_save": ZERO + "stage3_gather_16bit_weights_on_model_save",
    **{path.replace("stage3_", ""): path for path in HONOURED | NO_EFFECT if "stage3_" in path},
}

# Older switches, and the key and value that true stands for.
SWITCHES: dict[str, tuple[str, Any]] = {
    "zero_optimization": (ZERO + "stage", 1),
    ZERO + "cpu_offload": (ZERO + "offload_optimizer.device", "cpu"),
    ZERO + "cpu_offload_param": (ZERO + "offload_param.device", "cpu"),
    ZERO + "cpu_offload_params": (ZERO + "offload_param.device", "cpu"),
}

_LEAVES = {*HONOURED, *NO_EFFECT, *REFUSED}
SECTIONS = {path[:end] for path in _LEAVES for end, character in enumerate(path) if character == "."}
KNOWN = sorted({*_LEAVES, *SECTIONS, *RENAMED, *SWITCHES})
