"""Quantised weights in files: the `pack-quantized` format of compressed-tensors.

In place of a weight NAME, a file has NAME_packed, NAME_scale and NAME_shape, and config.json describes them.
Embeddings and the head are stored in fp16, since other tools do not open them packed. Rounding those values gives the
same integers and scales again. Groups are always of 32: a longer one repeats its scale.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...backends.encoding import PLAIN
from ...backends.packing import GROUP, has_npu_groups, to_panels
from ...quantization import QuantizedWeight, bits_for, is_vocabulary
from ...quantization.rounding import check_range, round_again, round_rows
from ...utils.dtypes import FOR_NPU
from .weights import StoredTensor

FORMAT = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
WEIGHTS = {"type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP, "scale_dtype": "torch.float16"}
_OTHER_FEATURES = ("kv_cache_scheme", "sparsity_config", "transform_config")


def is_ours(config: Any) -> bool:
    """Whether a checkpoint's quantization_config is one that our kernels run. transformers opens the others."""
    if not isinstance(config, dict) or not FORMAT.items() <= config.items() or any(map(config.get, _OTHER_FEATURES)):
        return False
    return all(
        WEIGHTS.items() <= (weights := group.get("weights") or {}).items()
        and weights.get("num_bits") in (4, 8)
        and not (weights.get("actorder") or group.get("input_activations") or group.get("output_activations"))
        for group in (config.get("config_groups") or {}).values()
    )


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """A config for transformers, which would load our format through another package and turn it into floats."""
    return {key: value for key, value in config.items() if key != "quantization_config" or not is_ours(value)}


class StoredWeight:
    """Like a `StoredTensor`, but reading it gives a `QuantizedWeight`. `read` is that of its `from_rows`."""

    def __init__(self, name: str, shape: torch.Size, bits: int, dtype: torch.dtype, read: Callable) -> None:
        self.name, self.shape, self.bits, self.dtype, self.read = name, shape, bits, dtype, read

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return QuantizedWeight.from_rows(self.shape, PLAIN[self.bits], self.dtype, self.read)[index]


def _read_packed(words: StoredTensor, scales: StoredTensor, at: tuple) -> tuple[Tensor, Tensor]:
    check_range(scales.name, values := scales.part(at))
    return words.part(at), values


def _packed_weight(name: str, stored: dict[str, Any], dtype: torch.dtype) -> StoredWeight:
    """Takes the weight's three tensors out of `stored`."""
    words, scales, size = (stored.pop(f"{name}_{part}", None) for part in ("packed", "scale", "shape"))
    if scales is None or size is None:
        raise ValueError(f"the checkpoint has {name}_packed, but lacks {name}_{'scale' if scales is None else 'shape'}")
    *rows, groups = scales.shape or (0,)
    bits = next((bits for bits in (4, 8) if groups and words.shape == (*rows, groups * bits)), None)
    shape = torch.Size((*rows, groups * GROUP))
    if bits is None or not rows or words.dtype != torch.int32 or size[...].tolist() != list(shape):
        raise ValueError(
            f"{name}_packed is {words.dtype} {list(words.shape)} with scales {list(scales.shape)}; "
            f"expected int32 words of 4 or 8 bits, in groups of {GROUP}, that fit {name}_shape"
        )
    if scales.dtype != torch.float16:
        raise ValueError(f"{name}_scale is {scales.dtype}; expected torch.float16")
    return StoredWeight(name, shape, bits, dtype, partial(_read_packed, words, scales))


def has_long_groups(stored: Mapping[str, StoredTensor]) -> bool:
    """Whether the files hold a type for an NPU, which their config does not tell. It reads one row of each weight."""
    rest = dict(stored)
    names = (name.removesuffix("_packed") for name in stored if name.endswith("_packed"))
    weights = (_packed_weight(name, rest, torch.float16) for name in names)
    first_rows = (weight.read((*[0] * (len(weight.shape) - 2), slice(0, 1))) for weight in weights)
    return all(has_npu_groups(*map(to_panels, row)) for row in first_rows)


def _round(
    name: str, tensor: StoredTensor, rounding: Callable[[Tensor], tuple[Tensor, Tensor]], at: tuple
) -> tuple[Tensor, Tensor]:
    """From the stored values, so that an adapter meets the same integers in every dtype."""
    rows = tensor.part(at).float()
    check_range(name, rows)
    return rounding(rows)


def with_quantized_weights(stored: Mapping[str, StoredTensor], dtype: torch.dtype, kind: str | None) -> dict[str, Any]:
    """A checkpoint's tensors, with each packed weight as one. With `kind`, float weights are quantised when read."""
    is_packed = any(name.endswith("_packed") for name in stored)
    tensors: dict[str, Any] = {name: tensor for name, tensor in stored.items() if not is_packed or tensor.shape != (0,)}
    for name, tensor in stored.items():
        if name.endswith("_packed"):
            tensors[name.removesuffix("_packed")] = _packed_weight(name.removesuffix("_packed"), tensors, dtype)
        elif (
            is_packed and tensor.dtype == torch.float16 and is_vocabulary(name) and bits_for(name, tensor.shape, "int8")
        ):
            tensors[name] = StoredWeight(name, tensor.shape, 8, dtype, partial(_round, name, tensor, round_again))
        elif kind is not None and (bits := bits_for(name, tensor.shape, kind)):
            rounding = partial(round_rows, bits=bits, for_npu=kind.endswith(FOR_NPU))
            tensors[name] = StoredWeight(name, tensor.shape, bits, dtype, partial(_round, name, tensor, rounding))
    return tensors
