"""GGUF's quantised types as our encodings. Each keeps its codes, and its scales are multiplied out."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....backends.encoding import Encoding
from ....quantization.rounding import check_range
from ..streamed import Rows, StoredWeight, row_range
from .container import FLOATS, Entry

Array = np.ndarray


def _fields(values: Array, bits: int, run: int) -> Array:
    """Bytes [blocks, n] -> their fields. Each `run` bytes give their lowest fields first, and then the next."""
    runs = np.dtype((np.void, run))  # NumPy is slow along a short axis, but moves a run as one element
    whole = np.ascontiguousarray(values.view(runs)).view(np.uint8)
    fields = [(whole >> shift & 2**bits - 1).view(runs) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).view(np.uint8).reshape(len(values), -1)


def _from_zero(codes: Array, scales: Array, minima: Array, bits: int) -> tuple[Array, ...]:
    """These types count their codes from zero, and our integers from -2^(bits - 1)."""
    scales = scales.astype(np.float32, copy=False)
    return codes, scales, minima + scales * 2 ** (bits - 1)


def _five_bits(block: Array) -> Array:
    high = np.unpackbits(block["high"].ravel(), bitorder="little").reshape(len(block), -1)
    return _fields(block["low"], 4, 16) | high * 16


def _with_six_bit_scales(block: Array, codes: Array, bits: int) -> tuple[Array, ...]:
    """Four scales and four minima have a byte each. The other eight share four bytes, and those bytes' top bits."""
    first, rest = block["scales"][:, :8], block["scales"][:, 8:]
    both = np.stack([first & 63, _fields(rest, 4, 4) | first >> 6 << 4], axis=1).reshape(-1, 2, 2, 4)
    scales, minima = (both[:, :, kind].reshape(-1, 8).astype(np.float32) for kind in (0, 1))
    return _from_zero(codes, block["d"] * scales, -block["m"] * minima, bits)


def _q2_k(block: Array) -> tuple[Array, ...]:
    scales, minima = (half.astype(np.float32) for half in (block["scales"] & 15, block["scales"] >> 4))
    return _fields(block["low"], 2, 32) + 8, block["d"] * scales, -block["m"] * minima


def _q3_k(block: Array) -> tuple[Array, ...]:
    scales = _fields(block["scales"][:, :8], 4, 8) | _fields(block["scales"][:, 8:], 2, 4) << 4
    codes = _fields(block["low"], 2, 32) | _fields(block["high"], 1, 32) * 4
    return codes + 4, block["d"] * (scales.astype(np.float32) - 32)


def _q5_k(block: Array) -> tuple[Array, ...]:
    return _with_six_bit_scales(block, _fields(block["low"], 4, 32) | _fields(block["high"], 1, 32) * 16, 5)


def _q6_k(block: Array) -> tuple[Array, ...]:
    codes = _fields(block["low"], 4, 64) | _fields(block["high"], 2, 32) * 16
    return codes, block["d"] * block["scales"].view(np.int8).astype(np.float32)


def _iq4_xs(block: Array) -> tuple[Array, ...]:
    scales = _fields(block["scales"], 4, 1) | _fields(block["high"], 2, 1) << 4
    return _fields(block["low"], 4, 16), block["d"] * (scales.astype(np.float32) - 32)


def _mxfp4(block: Array) -> tuple[Array, ...]:
    return _fields(block["low"], 4, 16), np.exp2(block["scales"].astype(np.float32) - 127)


def _nvfp4(block: Array) -> tuple[Array, ...]:
    scales = block["scales"]
    return _fields(block["low"], 4, 8), (scales & 127) * (scales != 127)  # they have no sign, and NaN stands for zero


class _Type(NamedTuple):
    """layout: a block's fields, with their bytes. d and m are one fp16 each.

    split: blocks [n] -> their codes, their scales, and any minima, each [n, ...].
    """

    encoding: Encoding
    layout: str
    split: Callable[[Array], tuple[Array, ...]]

    def block_dtype(self) -> np.dtype:
        fields = (field.partition(":") for field in self.layout.split())
        return np.dtype([(name, "u1", (int(size),)) if size else (name, "<f2", (1,)) for name, _, size in fields])


def _in_fp32(code: str, group: int, offsets: str | None = None) -> Encoding:
    return Encoding(code, group, torch.float32, offsets)


_TYPES = {
    "Q8_0": _Type(Encoding("int8"), "d low:32", lambda block: (block["low"] ^ 128, block["d"])),
    "Q4_0": _Type(Encoding("int4"), "d low:16", lambda block: (_fields(block["low"], 4, 16), block["d"])),
    "Q5_0": _Type(Encoding("int5"), "d high:4 low:16", lambda block: (_five_bits(block), block["d"])),
    "Q4_1": _Type(
        _in_fp32("int4", 32, "minimum"),
        "d m low:16",
        lambda block: _from_zero(_fields(block["low"], 4, 16), block["d"], block["m"], 4),
    ),
    "Q5_1": _Type(
        _in_fp32("int5", 32, "minimum"),
        "d m high:4 low:16",
        lambda block: _from_zero(_five_bits(block), block["d"], block["m"], 5),
    ),
    "Q2_K": _Type(_in_fp32("int4", 16, "minimum"), "scales:16 low:64 d m", _q2_k),
    "Q3_K": _Type(_in_fp32("int4", 16), "high:32 low:64 scales:12 d", _q3_k),
    "Q4_K": _Type(
        _in_fp32("int4", 32, "minimum"),
        "d m scales:12 low:128",
        lambda block: _with_six_bit_scales(block, _fields(block["low"], 4, 32), 4),
    ),
    "Q5_K": _Type(_in_fp32("int5", 32, "minimum"), "d m scales:12 high:32 low:128", _q5_k),
    "Q6_K": _Type(_in_fp32("int6", 16), "low:128 high:64 scales:16 d", _q6_k),
    "IQ4_NL": _Type(Encoding("iq4"), "d low:16", lambda block: (_fields(block["low"], 4, 16), block["d"])),
    "IQ4_XS": _Type(_in_fp32("iq4", 32), "d high:2 scales:4 low:128", _iq4_xs),
    "MXFP4": _Type(Encoding("fp4", 32, torch.bfloat16), "scales:1 low:16", _mxfp4),
    "NVFP4": _Type(Encoding("fp4", 16, torch.float8_e4m3fn), "scales:4 low:32", _nvfp4),
}


def _bytes(entry: Entry, at: Rows) -> Array:
    rows, expert = row_range(at, entry.shape[-2]), at[0] if isinstance(at[0], int) else 0
    return entry.rows(expert * entry.shape[-2] + rows.start, len(rows))


def streamed(entry: Entry, dtype: torch.dtype, factors: Entry | None = None) -> StoredWeight:
    """A matrix, or a stack of them. factors: for NVFP4, one for each."""
    if (stored := FLOATS.get(entry.kind.name)) is not None:
        return StoredWeight(
            entry.name, entry.shape, None, stored, lambda at: (torch.from_numpy(_bytes(entry, at)).view(stored),)
        )
    if (kind := _TYPES.get(entry.kind.name)) is None:
        raise ValueError(
            f"{entry.name} of {entry.path} is quantised as {entry.kind.name}, which is not supported. Take a file "
            f"such as Q4_K_M or Q8_0, whose tensors are all in {', '.join([*_TYPES, *FLOATS])}"
        )
    encoding, block_dtype = kind.encoding, kind.block_dtype()
    factor = (torch.ones(1) if factors is None else factors.whole().flatten()).expand(math.prod(entry.shape[:-2]))

    def read(at: Rows) -> Sequence[Tensor]:
        rows = _bytes(entry, at)
        with np.errstate(all="ignore"):  # a damaged scale is reported below
            parts = kind.split(rows.view(block_dtype).ravel())
        codes, scales, *minima = (torch.from_numpy(np.ascontiguousarray(part)).view(len(rows), -1) for part in parts)
        if encoding.has_factors:
            factors = factor[at[0] if len(at) > 1 else 0].expand(len(rows))
            return encoding.pack(codes, scales.view(encoding.scale_dtype), factors=factors)
        check_range(f"a scale of {entry.name}", scales)
        return encoding.pack(codes, scales.to(encoding.scale_dtype), *minima)

    return StoredWeight(entry.name, entry.shape, encoding, dtype, read)
