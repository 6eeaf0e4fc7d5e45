"""What a checkpoint's quantization_config says: the formats that we read, and the refusal of all others."""

from collections.abc import Mapping
from typing import Any, NamedTuple

MODELOPT_CONFIG = "hf_quant_config.json"
GGUF_METHOD = "gguf"

KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' earlier one
_OF_OTHER_LIBRARIES = ("bitsandbytes", "torchao")  # transformers opens these, and they run on their own kernels
_MODELOPT = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"}
_COMPRESSED_TENSORS = {
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
}
_NVFP4_GROUP = 16
INSTEAD = (
    "Take the model's float checkpoint, with quantize='int8' or 'int4' (--quantize) if need be, or one in ModelOpt's "
    "FP8 or NVFP4, in compressed-tensors' FP8, W8A8, W4A16 or NVFP4, or a GGUF file"
)


class Format(NamedTuple):
    """A quantised checkpoint that we read. Its tensors tell which weights are quantised, and to what.

    blocks: the (outputs, inputs) that may share a scale, apart from a row and a whole weight.
    has_zeros: every weight of integers has zero points.
    """

    name: str
    blocks: frozenset[tuple[int, int]] = frozenset()
    has_zeros: bool = False


def _refusal(name: str) -> ValueError:
    return ValueError(f"the checkpoint is quantised with {name}, which is not supported. {INSTEAD}")


def _modelopt(config: Mapping[str, Any]) -> Format:
    settings = config.get("quantization") or config
    layers = (settings.get("quantized_layers") or {}).values()
    algorithms = {each["quant_algo"] for each in (settings, *layers) if each.get("quant_algo")}
    if others := algorithms - _MODELOPT:
        raise _refusal(f"ModelOpt's {min(others)}")
    name = " and ".join(sorted(algorithms - {"MIXED_PRECISION"}))
    return Format(f"ModelOpt {name}".strip(), frozenset({(1, _NVFP4_GROUP)}))


def _compressed_tensors(config: Mapping[str, Any]) -> Format:
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    if (layout := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _refusal(f"compressed-tensors' {layout}")
    if config.get("transform_config"):
        raise _refusal("compressed-tensors' transforms, such as QuIP and SpinQuant")
    layouts, blocks = set(), set()
    for group in groups:
        weights, layout = group["weights"], group.get("format") or config.get("format")
        if layout not in _COMPRESSED_TENSORS:
            raise _refusal(f"compressed-tensors' format {layout!r}")
        if (bits := weights.get("num_bits", 8)) not in (4, 8):
            raise _refusal(f"compressed-tensors' weights of {bits} bits")
        layouts.add(layout)
        if block := weights.get("block_structure"):
            outputs, inputs = map(int, block.split("x")) if isinstance(block, str) else block
            blocks.add((outputs, inputs))
        elif (weights.get("group_size") or 0) > 0:
            blocks.add((1, weights["group_size"]))
    has_zeros = not any(group["weights"].get("symmetric", True) for group in groups)
    return Format(f"compressed-tensors {' and '.join(sorted(layouts))}".strip(), frozenset(blocks), has_zeros)


def quantization_config(values: Mapping[str, Any]) -> dict[str, Any] | None:
    """Of a model's config."""
    return next(filter(None, map(values.get, KEYS)), None)


def without_quantization(values: Mapping[str, Any]) -> dict[str, Any]:
    """A config for transformers, which would give a format that we read to another package, or pass over it."""
    dropped = KEYS if format_of(quantization_config(values)) else ()
    return {key: value for key, value in values.items() if key not in dropped}


def format_of(config: Mapping[str, Any] | None) -> Format | None:
    """Of a quantization_config. None for floats, bitsandbytes and torchao; any other that we do not read is refused."""
    if not config:
        return None
    method = str(config.get("quant_method") or "").lower()
    if method in _OF_OTHER_LIBRARIES or config.keys() & {"load_in_4bit", "load_in_8bit"}:
        return None
    if method == GGUF_METHOD:
        return Format("GGUF")
    if method.startswith("modelopt") or config.keys() & {"quant_algo", "quantization"}:
        return _modelopt(config)
    if method.replace("_", "-") == "compressed-tensors":
        return _compressed_tensors(config)
    if method:
        raise _refusal(f"the method {method!r}")
    raise _refusal("MLX" if config.keys() >= {"bits", "group_size"} else "a method that its config does not name")
