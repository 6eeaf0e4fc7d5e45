"""Upstream's module paths and the names in them."""

# The metadata in each one's folder under entries/ names the release whose interface we follow.
PACKAGES = ("mamba_ssm", "causal_conv1d")


def _from(module: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), module)


_LAYERS = {"Mamba": "mamba1", "Mamba2": "mamba2", "Mamba3": "mamba3"}
_CONV = _from("conv", "causal_conv1d_fn causal_conv1d_update")
_SCAN = _from("scan", "mamba_chunk_scan_combined mamba_split_conv1d_scan_combined")
_SELECTIVE = _from("selective_scan", "mamba_inner_fn selective_scan_fn")
_FORKS = _from("selective_scan", "bimamba_inner_fn mamba_inner_fn_no_out_proj")
_NORM = _from("norms", "RMSNorm layer_norm_fn rms_norm_fn")
_NORM_MODULE = {**_NORM, "layer_norm_linear_fn": "norms", **_from("references", "layer_norm_ref rms_norm_ref")}
_HUB = _from("checkpoints", "load_config_hf load_state_dict_hf")

# Upstream's module -> a name in it -> our module, followed by our name where that differs.
# A module also has the names that upstream's imports, since other code takes them from there too.
IMPLEMENTED: dict[str, dict[str, str]] = {
    "causal_conv1d": _CONV,
    "causal_conv1d.causal_conv1d_interface": _CONV | _from("references", "causal_conv1d_ref causal_conv1d_update_ref"),
    "causal_conv1d.causal_conv1d_varlen": _from(
        "conv.causal_conv1d_varlen_states", "causal_conv1d_varlen_states causal_conv1d_varlen_states_ref"
    ),
    "mamba_ssm": {**_LAYERS, "MambaLMHeadModel": "model", **_SELECTIVE},
    "mamba_ssm.models.config_mamba": {"MambaConfig": "model"},
    "mamba_ssm.models.mixer_seq_simple": {
        **_from("model", "MambaConfig MambaLMHeadModel MixerModel create_block _init_weights"),
        **_from("layers", "Block GatedMLP"),
        **{**_LAYERS, "MHA": "attention", "GenerationMixin": "generation"},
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
    "mamba_ssm.modules.mamba2_simple": {"Mamba2Simple": "mamba2_simple", "RMSNormGated": "norms.GatedRMSNorm", **_SCAN},
    "mamba_ssm.modules.mamba3": {
        **_from("mamba3", "Mamba3 heavy_tail_activation"),
        **{"RMSNormGated": "norms.GatedRMSNorm", "mamba3_mimo_combined": "mamba3_functions.mamba3_mimo"},
        "mamba3_siso_combined": "mamba3_functions",
    },
    "mamba_ssm.modules.mamba_simple": {
        **{"Mamba": "mamba1", "Block": "layers.BlockWithoutMLP", "selective_state_update": "scan"},
        **{**_CONV, **_NORM, **_SELECTIVE, **_FORKS},
    },
    "mamba_ssm.modules.mha": {"MHA": "attention"},
    "mamba_ssm.modules.mlp": {"GatedMLP": "layers"},
    "mamba_ssm.modules.ssd_minimal": {
        **_from("stages", "segsum ssd_minimal_discrete"),
        "segsum_unstable": "stages.segsum",
    },
    "mamba_ssm.ops.selective_scan_interface": {
        # Upstream's mamba_inner_ref also calls the kernels.
        **{"selective_scan_ref": "selective_scan", "mamba_inner_ref": "selective_scan.mamba_inner_fn"},
        **{"causal_conv1d_fn": "conv", **_SELECTIVE, **_FORKS},
    },
    "mamba_ssm.ops.tilelang.mamba3.mamba3_mimo": {"mamba3_mimo": "mamba3_functions"},
    "mamba_ssm.ops.triton.k_activations": {"swiglu": "norms"},
    "mamba_ssm.ops.triton.layer_norm": _NORM_MODULE,
    "mamba_ssm.ops.triton.layernorm": _NORM_MODULE,  # its name in 1.x
    "mamba_ssm.ops.triton.layernorm_gated": {
        **{"LayerNorm": "norms.GatedLayerNorm", "RMSNorm": "norms.GatedRMSNorm"},
        **_from("norms", "layernorm_fn rmsnorm_fn"),
        "rms_norm_ref": "references.gated_rms_norm_ref",
    },
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined": {"mamba3_siso_combined": "mamba3_functions"},
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_step": {"mamba3_siso_step": "mamba3_functions"},
    "mamba_ssm.ops.triton.selective_state_update": {
        "selective_state_update": "scan",
        "selective_state_update_ref": "references",
    },
    "mamba_ssm.ops.triton.ssd_chunk_scan": _from("stages.chunk_scan", "chunk_scan chunk_scan_ref"),
    "mamba_ssm.ops.triton.ssd_chunk_state": _from("stages", "chunk_state chunk_state_ref"),
    "mamba_ssm.ops.triton.ssd_combined": {
        **_SCAN,
        **_from("references.mamba_chunk_scan", "mamba_chunk_scan ssd_chunk_scan_combined_ref"),
        **_from("references", "mamba_conv1d_scan_ref mamba_split_conv1d_scan_ref ssd_selective_scan"),
    },
    "mamba_ssm.ops.triton.ssd_state_passing": _from("stages.state_passing", "state_passing state_passing_ref"),
    "mamba_ssm.utils.generation": {"InferenceParams": "cache", **_from("generation", "GenerationMixin decode sample")},
    "mamba_ssm.utils.hf": _HUB,
}

# Upstream's module -> the names that can be imported, and raise when used. Any other that we lack fails at import, so
# that a project's fallback runs. These are the ones that known projects import on paths which do not use them.
UNIMPLEMENTED: dict[str, str] = {
    # The many copies of upstream's mamba2.py use these only with a process group.
    "mamba_ssm.distributed.distributed_utils": "all_reduce reduce_scatter",
    "mamba_ssm.distributed.tensor_parallel": "ColumnParallelLinear RowParallelLinear",
    # Hydra uses these only with use_mem_eff_path.
    "mamba_ssm.ops.triton.layernorm_gated": "_layer_norm_fwd _layer_norm_bwd",
    "mamba_ssm.ops.triton.ssd_combined": "_mamba_chunk_scan_combined_fwd _mamba_chunk_scan_combined_bwd",
    # Copies of upstream's `decode` use this only with cg.
    "mamba_ssm.utils.generation": "update_graph_cache",
}
