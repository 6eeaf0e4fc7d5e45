"""Quantised weights in files: the `pack-quantized` format of compressed-tensors.

In place of a weight NAME, a file has NAME_packed, NAME_scale and NAME_shape, and config.json describes them.
Embeddings and the head are stored in fp16, since other tools do not open them packed. Rounding those values gives the
same integers and scales again. Groups are always of 32: a longer one repeats its scale.
"""

from typing import Any

from ...backends.encoding import GROUP

FORMAT = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
WEIGHTS = {"type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP, "scale_dtype": "torch.float16"}
_OTHER_FEATURES = ("kv_cache_scheme", "sparsity_config", "transform_config")


def is_ours(config: Any) -> bool:
    """Whether a checkpoint's quantization_config is one that we write."""
    if not isinstance(config, dict) or not FORMAT.items() <= config.items() or any(map(config.get, _OTHER_FEATURES)):
        return False
    return all(
        WEIGHTS.items() <= (weights := group.get("weights") or {}).items()
        and weights.get("num_bits") in (4, 8)
        and not (weights.get("actorder") or group.get("input_activations") or group.get("output_activations"))
        for group in (config.get("config_groups") or {}).values()
    )
