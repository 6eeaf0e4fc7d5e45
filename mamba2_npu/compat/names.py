"""Upstream's module paths and the names in them."""

import re

# The releases whose interfaces we follow.
VERSIONS = {"mamba_ssm": "2.3.2+mamba2npu", "causal_conv1d": "1.6.1+mamba2npu"}


def _from(module: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), module)


_CONV = _from("conv", "causal_conv1d_fn causal_conv1d_update")
_SCAN = _from("scan", "mamba_chunk_scan_combined mamba_split_conv1d_scan_combined")
_SELECTIVE = _from("selective_scan", "mamba_inner_fn selective_scan_fn")
_FORKS = _from("selective_scan", "bimamba_inner_fn mamba_inner_fn_no_out_proj")
_NORM = _from("norms", "RMSNorm layer_norm_fn rms_norm_fn")
_HUB = _from("checkpoints", "load_config_hf load_state_dict_hf")

# Upstream's module -> a name in it -> our module, followed by our name where that differs.
# A module also has the names that upstream's imports, since other code takes them from there too.
IMPLEMENTED: dict[str, dict[str, str]] = {
    "causal_conv1d": _CONV,
    "causal_conv1d.causal_conv1d_interface": _CONV,
    "causal_conv1d.causal_conv1d_varlen": {"causal_conv1d_varlen_states": "conv"},
    "mamba_ssm": {"Mamba": "mamba1", "Mamba2": "mamba2", "MambaLMHeadModel": "model", **_SELECTIVE},
    "mamba_ssm.models.config_mamba": {"MambaConfig": "model"},
    "mamba_ssm.models.mixer_seq_simple": {
        **_from("model", "MambaConfig MambaLMHeadModel MixerModel create_block _init_weights"),
        **_from("layers", "Block GatedMLP"),
        **{"Mamba": "mamba1", "Mamba2": "mamba2", "MHA": "attention", "GenerationMixin": "generation"},
        **_NORM,
        **_HUB,
    },
    "mamba_ssm.modules.block": {"Block": "layers", **_from("norms", "RMSNorm layer_norm_fn")},
    "mamba_ssm.modules.mamba2": {
        **{"Mamba2": "mamba2", "RMSNormGated": "norms.GatedRMSNorm"},
        **{"selective_state_update": "scan", "causal_conv1d_varlen_states": "conv"},
        **_CONV,
        **_SCAN,
    },
    "mamba_ssm.modules.mamba_simple": {
        **{"Mamba": "mamba1", "Block": "layers.BlockWithoutMLP", "selective_state_update": "scan"},
        **{**_CONV, **_NORM, **_SELECTIVE, **_FORKS},
    },
    "mamba_ssm.modules.mha": {"MHA": "attention"},
    "mamba_ssm.modules.mlp": {"GatedMLP": "layers"},
    "mamba_ssm.ops.selective_scan_interface": {
        # Upstream's mamba_inner_ref also calls the kernels.
        **{"selective_scan_ref": "selective_scan", "mamba_inner_ref": "selective_scan.mamba_inner_fn"},
        **{"causal_conv1d_fn": "conv", **_SELECTIVE, **_FORKS},
    },
    "mamba_ssm.ops.triton.layer_norm": _NORM,
    "mamba_ssm.ops.triton.layernorm": _NORM,  # its name in 1.x
    "mamba_ssm.ops.triton.layernorm_gated": {
        **{"LayerNorm": "norms.GatedLayerNorm", "RMSNorm": "norms.GatedRMSNorm"},
        **_from("norms", "layernorm_fn rmsnorm_fn"),
    },
    "mamba_ssm.ops.triton.selective_state_update": {"selective_state_update": "scan"},
    "mamba_ssm.ops.triton.ssd_combined": _SCAN,
    "mamba_ssm.utils.generation": {"InferenceParams": "cache", **_from("generation", "GenerationMixin decode sample")},
    "mamba_ssm.utils.hf": _HUB,
}

# Upstream's module -> the names that can be imported, and raise when used.
UNIMPLEMENTED: dict[str, str] = {
    "causal_conv1d.causal_conv1d_interface": "CausalConv1dFn causal_conv1d_ref causal_conv1d_update_ref",
    "causal_conv1d.causal_conv1d_varlen": "_causal_conv1d_varlen_states causal_conv1d_varlen_states_ref",
    "causal_conv1d.cpp_functions": "causal_conv1d_fwd_function causal_conv1d_bwd_function "
    "causal_conv1d_update_function",
    "mamba_ssm": "Mamba3",
    "mamba_ssm.distributed.distributed_utils": "all_gather all_gather_raw all_reduce all_reduce_raw reduce_scatter "
    "reduce_scatter_raw sync_shared_params allreduce_sequence_parallel_grad get_dim_for_local_rank",
    "mamba_ssm.distributed.tensor_parallel": "ColumnParallelLinear RowParallelLinear VocabParallelEmbedding "
    "ColumnParallelEmbedding ParallelEmbeddings parallel_linear_func",
    "mamba_ssm.models.mixer_seq_simple": "Mamba3",
    "mamba_ssm.modules.mamba2_simple": "Mamba2Simple",
    "mamba_ssm.modules.mamba3": "Mamba3",
    "mamba_ssm.modules.mha": "_update_kv_cache",
    "mamba_ssm.modules.ssd_minimal": "segsum segsum_unstable ssd_minimal_discrete",
    "mamba_ssm.ops.selective_scan_interface": "MambaInnerFn SelectiveScanFn _check_selective_scan_cuda "
    "rms_norm_forward",
    "mamba_ssm.ops.triton.k_activations": "SwiGLU swiglu",
    "mamba_ssm.ops.triton.layer_norm": "LayerNormFn LayerNormLinearFn layer_norm_linear_fn layer_norm_ref rms_norm_ref",
    "mamba_ssm.ops.triton.layernorm_gated": "LayerNormFn rms_norm_ref",
    "mamba_ssm.ops.triton.selective_state_update": "selective_state_update_ref",
    "mamba_ssm.ops.triton.softplus": "softplus",
    "mamba_ssm.ops.triton.ssd_bmm": "",
    "mamba_ssm.ops.triton.ssd_chunk_scan": "ChunkScanFn chunk_scan chunk_scan_ref",
    "mamba_ssm.ops.triton.ssd_chunk_state": "ChunkStateFn chunk_state chunk_state_ref chunk_state_varlen",
    "mamba_ssm.ops.triton.ssd_combined": "MambaChunkScanCombinedFn MambaSplitConv1dScanCombinedFn ensure_stride "
    "mamba_chunk_scan mamba_conv1d_scan_ref mamba_split_conv1d_scan_ref selective_scan_bwd "
    "ssd_chunk_scan_combined_ref ssd_selective_scan",
    "mamba_ssm.ops.triton.ssd_state_passing": "StatePassingFn state_passing state_passing_ref",
    "mamba_ssm.utils.determinism": "_estimate_config_cost _filter_configs_by_block_sizes alloc_tile_workspace "
    "autotune_configs finalize_tile_workspace set_deterministic_mode use_deterministic_mode",
    "mamba_ssm.utils.generation": "DecodingCGCache capture_graph modify_logit_for_repetition_penalty "
    "modify_logits_for_min_p_filtering modify_logits_for_top_k_filtering modify_logits_for_top_p_filtering "
    "update_graph_cache",
}

_MAMBA3_KERNELS = {
    "cute": "mamba3_step_fn",
    "tilelang": "mamba3_mimo mamba3_mimo_bwd mamba3_mimo_bwd_varlen mamba3_mimo_fwd mamba3_mimo_fwd_varlen",
    "triton": "angle_dt grouped_head_reduction mamba3_mimo_rotary_step mamba3_mimo_utils mamba3_siso_bwd "
    "mamba3_siso_combined mamba3_siso_fwd mamba3_siso_step utils",
}
_MAMBA3_MODULES = [
    f"mamba_ssm.ops.{language}.mamba3.{name}" for language, names in _MAMBA3_KERNELS.items() for name in names.split()
]
MODULES = [*IMPLEMENTED, *UNIMPLEMENTED, *_MAMBA3_MODULES]


def is_unlisted_kernel(module: str, name: str) -> bool:
    """Whether this is one of Mamba-3's kernels, or named like a private one, such as `_chunk_scan_fwd`."""
    if module in _MAMBA3_MODULES:
        return not name.endswith("_")
    in_ops = module.startswith(("mamba_ssm.ops.", "causal_conv1d."))
    return in_ops and re.fullmatch(r"_[a-z]\w*_(fwd|bwd|kernel|cpp)(_\w+)?", name) is not None
