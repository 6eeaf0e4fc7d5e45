"""A checkpoint's files in any format -> the tensors that `from_pretrained` takes, none of the large ones read yet."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ...backends.encoding import PLAIN, Encoding
from ...quantization import bits_for, is_vocabulary, rounded_rows
from ...quantization.floats import UNREAD, UnreadWeight
from ...quantization.rounding import checked_rows, round_again
from .compressed import is_ours
from .formats import Format, format_of, quantization_config
from .gguf.container import read_contents
from .gguf.names import SUFFIX
from .gguf.tensors import model_tensors
from .multimodal import text_config, text_tensors, with_single_experts
from .published import HEAD_PREFIX
from .scaled import with_scaled_weights
from .streamed import Rows, Stored, StoredWeight, as_floats, encoding_of, joined, stacked
from .weights import open_weights

Tensors = dict[str, Stored | Tensor]
Maker = Literal["us", "publisher"] | None  # of a checkpoint's quantised weights

_HALF_CODES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_EXPERT = re.compile(r"(.*\.(?:mixer|block_sparse_moe))\.experts\.(\d+)\.(gate|up|down)_proj\.weight")


def _unwidened(tensor: Stored, code: str) -> StoredWeight:
    """In fp32, what a publisher left in 16 bits would take a good part of the file's size again."""
    encoding = Encoding(code, tensor.shape[-1])

    def read(at: Rows) -> tuple[Tensor, Tensor]:
        rows = tensor.part(at)
        return encoding.pack(rows, torch.ones(len(rows), 1, dtype=encoding.scale_dtype))

    return StoredWeight(tensor.name, tensor.shape, encoding, torch.float32, read)


def _as_it_runs(name: str, stored: Mapping[str, Stored], dtype: torch.dtype, kind: str | None, maker: Maker) -> Stored:
    """Rounding starts from the stored values, so that an adapter meets the same integers in every dtype."""
    tensor = stored[name]
    if bits_for(name, tensor.shape, "int8") is None:  # such as a router, which the kernels take only as floats
        return as_floats(tensor) if encoding_of(tensor) else tensor
    if encoding_of(tensor) or not tensor.dtype.is_floating_point:
        return tensor
    if maker == "publisher" and dtype == torch.float32 and tensor.dtype in _HALF_CODES:
        return _unwidened(tensor, _HALF_CODES[tensor.dtype])
    if maker == "us" and tensor.dtype == torch.float16 and is_vocabulary(name):
        return StoredWeight(name, tensor.shape, PLAIN[8], dtype, lambda at: round_again(checked_rows(tensor, at)))
    if kind is not None and kind != UNREAD and (bits := bits_for(name, tensor.shape, kind)):
        return StoredWeight(name, tensor.shape, PLAIN[bits], dtype, rounded_rows(name, stored, kind))
    return tensor


def _with_stacks(tensors: Tensors) -> Tensors:
    """Stacks the experts as they are read. transformers stacks only Nemotron's, and holds those twice meanwhile."""
    experts: defaultdict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for name in tensors:
        if match := _EXPERT.fullmatch(name):
            experts[match[1], match[3]][int(match[2])] = name
    rest: dict[str, Any] = dict(tensors)
    stacks = {}
    for (path, projection), names in experts.items():
        if absent := set(range(max(names))) - names.keys():
            raise ValueError(f"the checkpoint lacks {path}.experts.{min(absent)}.{projection}_proj.weight")
        stacks[path, projection] = stacked([rest.pop(names[index]) for index in sorted(names)])
    for (path, projection), stack in stacks.items():
        if path.endswith("mixer"):
            rest[f"{path}.experts.{projection}_proj"] = stack
        elif projection == "down":
            rest[f"{path}.output_linear.weight"] = stack
        elif {(path, "gate"), (path, "up")} <= stacks.keys():
            rest[f"{path}.input_linear.weight"] = joined(stacks[path, "gate"], stacks[path, "up"])
    return rest


def _is_large(name: str, shape: Sequence[int]) -> bool:
    return len(shape) > 1 and not name.endswith(".gate.weight")  # Nemotron's router is fp32 in any model


def _stored(
    files: Sequence[str], values: Mapping[str, Any], stored_as: Format | None, dtype: torch.dtype, rename: bool
) -> Tensors:
    if files and files[0].endswith(SUFFIX):
        return dict(model_tensors(read_contents(files[0]), dtype))
    stored = {name if rename else tensor.name: tensor for name, tensor in open_weights(files).items()}
    stored = stored if text_config(values) is None else text_tensors(stored)
    stored = {name: tensor for name, tensor in stored.items() if not name.startswith(HEAD_PREFIX)}
    if any(name.endswith("_packed") for name in stored):  # we save an empty tensor in place of a packed stack
        stored = {name: tensor for name, tensor in stored.items() if tensor.shape != (0,)}
    return dict(with_single_experts(stored if stored_as is None else with_scaled_weights(stored, stored_as, dtype)))


def _cast_while_reading(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """So that no large tensor exists in two dtypes."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) and tensor.dtype.is_floating_point and _is_large(name, tensor.shape):
            tensor.dtype = dtype
    return tensors


def head_tensors(stored: Mapping[str, Stored], dtype: torch.dtype, kind: str | None) -> Tensors:
    """`read_tensors` for the `stored_tensors` of Nemotron's head, under the names of its parameters."""
    stored = with_single_experts(stored)
    tensors: Tensors = {name: _as_it_runs(name, stored, dtype, kind, None) for name in stored}
    return _cast_while_reading(_with_stacks(tensors), dtype)


def read_tensors(
    files: Sequence[str], values: Mapping[str, Any], dtype: torch.dtype, kind: str | None = None, rename: bool = False
) -> Tensors:
    """values: the checkpoint's config. kind: a type of `quantize`, for float weights, or UNREAD.

    rename: from a pure Mamba2's other layouts into transformers'.
    """
    stated = quantization_config(text_config(values) or values)
    tensors = _stored(files, values, format_of(stated), dtype, rename)
    maker: Maker = None
    if any(map(encoding_of, tensors.values())):
        maker = "us" if is_ours(stated) else "publisher"
    stored = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, Tensor)}
    tensors |= {name: _as_it_runs(name, stored, dtype, kind, maker) for name in stored}
    tensors = _with_stacks(tensors)
    for name, tensor in tensors.items():
        is_float = not isinstance(tensor, Tensor) and not encoding_of(tensor) and tensor.dtype.is_floating_point
        if kind == UNREAD and is_float and bits_for(name, tensor.shape, "int8"):
            tensors[name] = UnreadWeight(tensor, dtype)  # type: ignore[arg-type]
    return _cast_while_reading(tensors, dtype)
