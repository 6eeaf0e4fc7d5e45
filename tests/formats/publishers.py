"""Tiny checkpoints as publishers write them, each beside a float folder with the values that it stands for.

The compressed_tensors package rounds, packs and dequantises. ModelOpt's files have the same codes under other names.
"""

import json
import re

import torch
import torch.nn.functional as F
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from mamba2_npu.hf.loading import byte_tokenizer
from tests.quantization.models import float_model

_FP4 = {"num_bits": 4, "type": "float"}
SCHEMES = {
    "fp8": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "fp8-tensor": ("float-quantized", {"type": "float", "strategy": "tensor"}),
    "fp8-block": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [24, 64]}),
    "w8a8": ("int-quantized", {"strategy": "channel"}),
    "w8a8-zero": ("int-quantized", {"strategy": "channel", "symmetric": False}),
    "w8a16-zero": ("pack-quantized", {"group_size": 32, "symmetric": False}),
    "w4a16": ("pack-quantized", {"num_bits": 4, "group_size": 32}),
    "w4a16-channel": ("pack-quantized", {"num_bits": 4, "strategy": "channel"}),
    "w4a16-zero": ("pack-quantized", {"num_bits": 4, "group_size": 16, "symmetric": False}),
    "w4a16-8": ("pack-quantized", {"num_bits": 4, "group_size": 8, "symmetric": False}),
    "w4a16-48": ("pack-quantized", {"num_bits": 4, "group_size": 48}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
    ),
    "mxfp4": ("mxfp4-pack-quantized", _FP4 | {"group_size": 32, "scale_dtype": torch.uint8}),
    "mxfp8": ("mxfp8-quantized", {"type": "float", "group_size": 32, "scale_dtype": torch.uint8}),
}
PROJECTION = r"(_proj|_linear)\.weight$"


def _extremes(weight, args):
    outputs, inputs = weight.shape
    rows, columns = args.block_structure or (outputs if args.strategy == "tensor" else 1, args.group_size or inputs)
    padded = F.pad(weight, (0, -inputs % columns, 0, -outputs % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
    return [each.flatten() for each in extremes] if args.strategy == "tensor" else extremes


def compress(weight, scheme):
    """The tensors of a module, and the floats that they stand for."""
    layout, options = SCHEMES[scheme]
    args = QuantizationArgs(**options)
    factor = generate_gparam(weight.min(), weight.max()) if scheme == "nvfp4" else None
    scale, zero = calculate_qparams(*_extremes(weight, args), args, factor)
    scale = scale.bfloat16().float()
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    state |= {} if factor is None else {"weight_global_scale": factor}
    packed = BaseCompressor.get_value_from_registry(layout).compress(
        state, QuantizationScheme(targets=[], weights=args)
    )
    if packed["weight_scale"].dtype == torch.float32:
        packed["weight_scale"] = scale.bfloat16()
    return packed, fake_quantize(weight, scale, zero, args, global_scale=factor)


def compressed_tensors_config(scheme):
    layout, options = SCHEMES[scheme]
    group = {"targets": ["Linear"], "weights": QuantizationArgs(**options).model_dump(mode="json")}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*router.*"],
    }


def as_modelopt(parts):
    if "weight_packed" in parts:
        factor = 1 / parts["weight_global_scale"][0]
        parts = {"weight": parts["weight_packed"], "weight_scale": parts["weight_scale"], "weight_scale_2": factor}
    else:
        parts = {"weight": parts["weight"], "weight_scale": parts["weight_scale"][0].float()}
    return parts | {"input_scale": torch.ones(1)}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_tensors(tensors, path):
    save_file({name: value.contiguous().clone() for name, value in tensors.items()}, path, {"format": "pt"})


def _split(tensors, name, experts):
    """Granite's stack as one module for each expert and projection."""
    path, _, stack = name.removesuffix(".weight").rpartition(".")
    projections = ("gate", "up") if stack == "input_linear" else ("down",)
    for index, expert in enumerate(experts):
        for projection, weight in zip(projections, expert.chunk(len(projections)), strict=True):
            tensors[f"{path}.experts.{index}.{projection}_proj.weight"] = weight


def publish(root, family, scheme_of, *, split=False, modelopt=False, quantized=PROJECTION, **sizes):
    """Writes root/float and root/published, and returns the float model, as stock transformers opens it."""
    model = float_model(family, vocab_size=257, **sizes)
    for folder in (root / "float", root / "published"):
        model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    floats, published = load_file(root / "float/model.safetensors"), {}
    for name, weight in floats.items():
        if not re.search(quantized, name):
            published[name] = weight
            continue
        scheme = scheme_of if isinstance(scheme_of, str) else scheme_of(name)
        modules = {}
        if split and weight.dim() == 3:
            _split(modules, name, weight)
        else:
            modules[name] = weight
        for key, values in modules.items():
            each = [compress(matrix.clone(), scheme) for matrix in values.view(-1, *values.shape[-2:])]
            values.copy_(torch.stack([rounded for _, rounded in each]).view_as(values))
            parts = [as_modelopt(packed) if modelopt else packed for packed, _ in each]
            for part in parts[0]:
                stacked = torch.stack([packed[part] for packed in parts])
                published[key.removesuffix("weight") + part] = stacked if values.dim() == 3 else stacked[0]
    save_tensors(floats, root / "float/model.safetensors")
    save_tensors(published, root / "published/model.safetensors")
    if modelopt:
        settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
        (root / "published/hf_quant_config.json").write_text(json.dumps(settings))
    else:
        edit_json(root / "published/config.json", quantization_config=compressed_tensors_config(scheme_of))
    return transformers.AutoModelForCausalLM.from_pretrained(root / "float")
