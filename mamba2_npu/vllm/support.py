"""The releases and settings of vLLM that the plugin takes. Each function gives the reason for a refusal, or None."""

from typing import TYPE_CHECKING

from packaging.version import InvalidVersion, Version

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM changes its layers' interface without notice, so each release is read before it is added here.
RELEASES = ("0.23", "0.30", "0.35", "0.36")
_STATE_DTYPES = ("auto", "float32", "float16", "bfloat16")


def unsupported_release(version: str) -> str | None:
    try:
        parsed = Version(version)
        # A build from vLLM's main branch is named after the release before it, with a count of the commits since.
        is_known = f"{parsed.major}.{parsed.minor}" in RELEASES and not parsed.dev
    except InvalidVersion:
        is_known = False
    return None if is_known else f"it supports vLLM {', '.join(RELEASES)}, and this is {version}"


def unsupported_speculation(config: "VllmConfig", version: str) -> str | None:
    """The model runner of earlier releases does not always say how many drafts were accepted, and on an NPU never.

    A state would then keep the rejected ones.
    """
    if config.speculative_config is None or Version(version).release >= (0, 35):
        return None
    return f"speculative decoding on vLLM {version}; leave out --speculative-config, or use vLLM 0.35 or 0.36"


def unsupported_setting(config: "VllmConfig", device_type: str, activation: str, channels_first: bool) -> str | None:
    """channels_first: whether the convolution's state has the layout DS. Not every release has every option."""
    cache = config.cache_config
    if getattr(cache, "use_replayssm", False):
        return "--use-replayssm; leave it out"
    if getattr(cache, "mamba_cache_mode", None) == "all":
        return "--mamba-cache-mode all; pass --mamba-cache-mode align"
    if cache.mamba_ssm_cache_dtype not in _STATE_DTYPES:
        return f"--mamba-ssm-cache-dtype {cache.mamba_ssm_cache_dtype}; choose one of {', '.join(_STATE_DTYPES)}"
    if activation not in ("silu", "swish"):
        return f"a mixer whose activation is {activation}; it must be silu"
    if device_type != "npu":
        return None
    if channels_first:
        return "VLLM_SSM_CONV_STATE_LAYOUT=DS on an NPU; set it to SD"
    if config.parallel_config.prefill_context_parallel_size > 1:
        return "--prefill-context-parallel-size above 1; use --tensor-parallel-size"
    # Only for a hybrid does vllm-ascend carry a state into its next block, or count the accepted drafts.
    if config.model_config.is_attention_free and cache.enable_prefix_caching:
        return "prefix caching for a model without attention on an NPU; pass --no-enable-prefix-caching"
    if config.model_config.is_attention_free and config.speculative_config is not None:
        return "speculative decoding for a model without attention on an NPU; leave out --speculative-config"
    return None


def unsupported_model(config: "VllmConfig", device_type: str) -> str | None:
    """vllm-ascend would take the one projection of an ungated expert for a gate and a value."""
    model = config.model_config
    if device_type != "npu" or "E" not in getattr(model.hf_text_config, "hybrid_override_pattern", ""):
        return None
    return (
        f"{model.model} ({model.architecture}) has Nemotron's ungated squared-ReLU experts, which vllm-ascend lacks. "
        "Serve it with `mamba2-npu serve`"
    )
