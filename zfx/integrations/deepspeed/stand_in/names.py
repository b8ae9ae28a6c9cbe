"""Every public name of DeepSpeed that the stand-in has: for each of its modules, the module of zfx that defines it."""

_LAYER = "zfx.integrations.deepspeed."
_OWN = _LAYER + "stand_in."


def _from(home: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), home)


_ZERO = _from(_LAYER + "zero", "Init") | _from(
    _OWN + "sharding", "GatheredParameters ZeroParamStatus register_external_parameter unregister_external_parameter"
)
_GENERATION = _from(_OWN + "sharding", "unwrap_model_for_generation")
_LEAVES = _from(_OWN + "sharding", "set_z3_leaf_modules unset_z3_leaf_modules get_z3_leaf_modules z3_leaf_module")
_FRAGMENTS = {
    f"safe_{verb}_{extent}_{what}": _OWN + "fragments"
    for verb in ("get", "set")
    for extent in ("full", "local")
    for what in ("fp32_param", "grad", "optimizer_state")
}
_LOGGING = _from(_OWN + "utilities", "logger log_dist")
_ACCELERATOR = _from(_OWN + "accelerator", "get_accelerator")
_ENGINE = _from(_OWN + "engine", "DeepSpeedEngine")
_COMM = _from(_OWN + "comm", "get_rank get_world_size get_local_rank get_world_group") | _from(
    "torch.distributed",
    """ReduceOp ProcessGroup P2POp is_available is_initialized destroy_process_group new_group get_backend
    get_global_rank barrier monitored_barrier broadcast broadcast_object_list all_gather all_gather_object
    all_gather_into_tensor all_reduce reduce reduce_scatter reduce_scatter_tensor all_to_all all_to_all_single gather
    scatter send recv isend irecv batch_isend_irecv""",
)

MODULES = {
    f"deepspeed.{name}".rstrip("."): names
    for name, names in {
        "": _from(_LAYER + "entry", "add_config_arguments init_distributed")
        | _from(_LAYER + "autotp", "tp_model_init")
        | _from(_OWN + "engine", "initialize")
        | _from(_OWN + "optimizers", "DeepSpeedOptimizer")
        | _from(_OWN + "utilities", "DeepSpeedConfigError OnDevice __version__ version")
        | _ENGINE
        | _ACCELERATOR
        | _LOGGING,
        "accelerator": _ACCELERATOR,
        "accelerator.real_accelerator": _ACCELERATOR,
        "checkpoint.utils": _from(_OWN + "utilities", "clone_tensors_for_torch_save"),
        "comm": _COMM | _from(_LAYER + "entry", "init_distributed"),
        "launcher.runner": _from("zfx.cli.as_deepspeed", "DEEPSPEED_ENVIRONMENT_NAME main"),
        "ops.adam": _from(_OWN + "optimizers", "FusedAdam DeepSpeedCPUAdam"),
        "runtime.activation_checkpointing.checkpointing": _from(
            _OWN + "activations", "checkpoint non_reentrant_checkpoint configure is_configured reset"
        ),
        "runtime.config": _from(_OWN + "utilities", "DeepSpeedConfigError"),
        "runtime.dataloader": _from(_OWN + "utilities", "RepeatingLoader"),
        "runtime.engine": _ENGINE,
        "runtime.lr_schedules": _from(
            _LAYER + "schedulers", "WarmupLR WarmupDecayLR WarmupCosineLR VALID_LR_SCHEDULES"
        ),
        "runtime.utils": _from(_OWN + "utilities", "see_memory_usage"),
        "runtime.zero": _ZERO | _GENERATION,
        "runtime.zero.config": _from(_OWN + "sharding", "ZeroStageEnum"),
        "runtime.zero.offload_config": _from(_OWN + "sharding", "OffloadDeviceEnum"),
        "runtime.zero.partition_parameters": _ZERO | _from(_OWN + "sharding", "zero_wrapper_for_fp_tensor_constructor"),
        "runtime.zero.stage3": _GENERATION,
        "utils": _FRAGMENTS | _LEAVES | _LOGGING | _from(_OWN + "utilities", "OnDevice RepeatingLoader"),
        "utils.logging": _LOGGING,
        "utils.tensor_fragment": _FRAGMENTS,
        "utils.zero_to_fp32": _from(
            _OWN + "zero_to_fp32",
            """get_fp32_state_dict_from_zero_checkpoint convert_zero_checkpoint_to_fp32_state_dict
            load_state_dict_from_zero_checkpoint""",
        ),
    }.items()
}

ALIASES = {
    "deepspeed.zero": "deepspeed.runtime.zero",
    "deepspeed.checkpointing": "deepspeed.runtime.activation_checkpointing.checkpointing",
    "deepspeed.comm.comm": "deepspeed.comm",
    "deepspeed.ops.adam.cpu_adam": "deepspeed.ops.adam",
    "deepspeed.ops.adam.fused_adam": "deepspeed.ops.adam",
}
