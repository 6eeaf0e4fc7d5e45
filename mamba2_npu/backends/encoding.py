"""What the bits of a quantised weight mean, in any of the formats that we open, for all back ends.

A row of a weight is codes, and a scale for each group of them. Its words hold consecutive codes, the first in the
lowest bits. With 5 or 6 bits, each 32 codes are four words of their low halves, and then one or two of the bits above.
Its scale lines are each group's scale, followed by that group's offset if there are any.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

GROUP = 32  # a row is a whole number of these

# The integers are stored as unsigned numbers that are 2^(bits - 1) too large. The order is that of the CPU's kernels.
_BITS = {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "fp4": 4, "iq4": 4, "fp8": 8, "bf16": 16, "fp16": 16}
# These have a code to a word, so that a panel's line widens without a shuffle.
_FLOAT_WORDS = {"fp8": torch.uint8, "bf16": torch.bfloat16, "fp16": torch.float16}
_SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn)
_OFFSETS = (None, "zero", "minimum")
_FP4 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_FP8 = [(code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(128)]
_VALUES = {
    "fp4": [*_FP4, *(-value for value in _FP4)],
    "iq4": [-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
    "fp8": [*_FP8, *(-value for value in _FP8)],
}
_FACTOR_LINES = torch.float32.itemsize


@dataclass(frozen=True)
class Encoding:
    """code: "int4", "int5", "int6", "int8", "fp8" (e4m3), "fp4" (e2m1), "iq4" (the 16 values of GGUF's IQ4 types),
        or "bf16" or "fp16", for what a publisher left in 16 bits in a model that computes in fp32.
    group: the inputs that share a scale, 16 or a multiple of 32. A row's last group may be shorter.
    scale_dtype: fp16, bf16, fp32, or e4m3. With e4m3, each row also has an fp32 factor, whose bytes end its lines.
    offsets: for integers, "zero" gives (value - zero) * scale, and "minimum" gives value * scale + minimum.
    """

    code: str
    group: int = GROUP
    scale_dtype: torch.dtype = torch.float16
    offsets: str | None = None

    def __post_init__(self) -> None:
        if self.code not in _BITS:
            raise ValueError(f"the code is {self.code!r}; expected one of {', '.join(_BITS)}")
        if self.group != GROUP // 2 and (self.group <= 0 or self.group % GROUP):
            raise ValueError(f"the groups have {self.group} inputs; expected {GROUP // 2} or a multiple of {GROUP}")
        if self.scale_dtype not in _SCALE_DTYPES:
            raise ValueError(f"the scales are {self.scale_dtype}; expected one of {_SCALE_DTYPES}")
        if self.offsets not in (_OFFSETS if self.is_integer and not self.has_factors else (None,)):
            raise ValueError(f"{self.code} with scales in {self.scale_dtype} cannot have offsets={self.offsets!r}")

    @property
    def bits(self) -> int:
        return _BITS[self.code]

    @property
    def is_integer(self) -> bool:
        return self.code.startswith("int")

    @property
    def has_factors(self) -> bool:
        return self.scale_dtype == torch.float8_e4m3fn

    @property
    def number(self) -> int:
        """How ops are told of it. 0 stands for both of `PLAIN`, which their shapes tell apart."""
        if self in PLAIN.values():
            return 0
        kinds = list(_BITS).index(self.code) | _SCALE_DTYPES.index(self.scale_dtype) << 4
        return kinds | _OFFSETS.index(self.offsets) << 6 | self.group << 8

    @staticmethod
    def numbered(number: int) -> "Encoding":
        if torch.compiler.is_compiling():  # it warns of any cache
            return _numbered.__wrapped__(number)
        return _numbered(number)

    def words(self, inputs: int) -> tuple[int, torch.dtype]:
        """The length and the dtype of a row's words."""
        dtype = _FLOAT_WORDS.get(self.code, torch.int32)
        return inputs * self.bits // (8 * dtype.itemsize), dtype

    def lines(self, inputs: int) -> tuple[int, torch.dtype]:
        """The number and the dtype of a row's scale lines."""
        groups = -(-inputs // self.group)
        if self.has_factors:
            return groups + _FACTOR_LINES, torch.uint8
        return 2 * groups if self.offsets else groups, self.scale_dtype

    def inputs(self, words: int) -> int:
        """Of a row with so many words."""
        return words if self.code in _FLOAT_WORDS else words * 32 // self.bits

    def row_bytes(self, inputs: int) -> int:
        return sum(count * dtype.itemsize for count, dtype in (self.words(inputs), self.lines(inputs)))

    def to_words(self, codes: Tensor) -> Tensor:
        """codes: uint8 [..., I], one to a byte; or words that are packed already, as int32 or as 16-bit floats."""
        words = _joined(codes, self.bits) if codes.dtype == torch.uint8 else codes
        return words.contiguous().view(self.words(GROUP)[1])

    def pack(
        self, codes: Tensor, scales: Tensor, offsets: Tensor | None = None, factors: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The words and scale lines of some rows.

        codes: as for `to_words`. scales and offsets: [..., groups], in `scale_dtype`. factors: fp32 [...].
        """
        if (offsets is not None, factors is not None) != (self.offsets is not None, self.has_factors):
            raise ValueError(f"the offsets and factors given are not those of {self}")
        if any(part is not None and part.dtype != self.scale_dtype for part in (scales, offsets)):
            raise ValueError(f"the scales or offsets are not in {self.scale_dtype}")
        if offsets is not None:
            scales = torch.stack([scales, offsets], dim=-1).flatten(-2)
        if factors is not None:
            scales = torch.cat([scales.view(torch.uint8), factors.float()[..., None].clone().view(torch.uint8)], -1)
        return self.to_words(codes), scales

    def values(self, words: Tensor) -> Tensor:
        """What the codes stand for, before any scale: fp32 [..., I]."""
        if self.bits == 16:
            return words.float()
        codes = _split(words.contiguous().view(torch.uint8).float(), self.bits)
        return codes - 2 ** (self.bits - 1) if self.is_integer else _looked_up(self.code, codes)

    def dequantize(self, words: Tensor, lines: Tensor) -> Tensor:
        """The words and scale lines of some rows -> fp32 [..., I]"""
        values = self.values(words)
        inputs, factors, offsets = values.shape[-1], None, None
        if self.has_factors:
            factors = lines[..., -_FACTOR_LINES:].flatten().clone().view(torch.float32).view(*lines.shape[:-1], 1)
            lines = _looked_up("fp8", lines[..., :-_FACTOR_LINES])
        group = min(self.group, inputs)
        if inputs % group:
            values = torch.nn.functional.pad(values, (0, -inputs % group))
        values, scales = values.unflatten(-1, (-1, group)), lines[..., None]
        if self.offsets:
            scales, offsets = scales[..., ::2, :], scales[..., 1::2, :]
        weights = (values - offsets if self.offsets == "zero" else values) * scales
        weights = (weights + offsets if self.offsets == "minimum" else weights).flatten(-2)[..., :inputs]
        return weights if factors is None else weights * factors


# What `quantize` makes, by the bits.
PLAIN = {4: Encoding("int4"), 8: Encoding("int8")}


@cache
def _numbered(number: int) -> Encoding:
    return Encoding(list(_BITS)[number & 15], number >> 8, _SCALE_DTYPES[number >> 4 & 3], _OFFSETS[number >> 6 & 3])


@cache
def _table_on(code: str, device: torch.device) -> Tensor:
    """It is kept, since a graph cannot copy it from the host."""
    return torch.tensor(_VALUES[code], dtype=torch.float32, device="cpu").to(device)


def _looked_up(code: str, codes: Tensor) -> Tensor:
    is_real = type(codes) is Tensor and not codes.is_cpu
    table = _table_on(code, codes.device) if is_real else codes.new_tensor(_VALUES[code], dtype=torch.float32)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def _paired(fields: Tensor, bits: int) -> Tensor:
    """uint8 [..., 2 n] -> [..., n], the first of each two in the lowest bits."""
    pairs = fields.contiguous().view(torch.int16)
    return (pairs | pairs >> 8 - bits).to(torch.uint8)


def _from_bytes(values: Tensor, bits: int) -> Tensor:
    """Bytes [...] -> their fields [..., 8 / bits], lowest first. On floats, which every device can divide."""
    fields = []
    for _ in range(8 // bits - 1):
        rest = (values * 2.0**-bits).floor()
        fields.append(values.sub(rest, alpha=2**bits))
        values = rest
    return torch.stack([*fields, values], dim=-1)


def _joined(codes: Tensor, bits: int) -> Tensor:
    """[..., I] -> the bytes of their words. The upper bits lie so that one shift puts them above their half bytes."""
    if bits == 8:
        return codes
    low = _paired(codes & 15, 4)
    if bits == 4:
        return low
    words, width = _paired(codes >> 4, bits - 4).view(torch.int32), 2 * (bits - 4)
    while width < 8:
        words, width = words[..., ::2] | words[..., 1::2] << width, 2 * width
    parts = low.view(torch.int32).unflatten(-1, (-1, 4)), words.unflatten(-1, (-1, bits - 4))
    return torch.cat(parts, dim=-1).flatten(-2).view(torch.uint8)


def _split(values: Tensor, bits: int) -> Tensor:
    """The inverse of `_joined`, on floats."""
    if bits == 8:
        return values
    if bits == 4:
        return _from_bytes(values, 4).flatten(-2)
    groups = values.unflatten(-1, (-1, 4 * bits))
    low = _from_bytes(groups[..., :16], 4).flatten(-2)
    high = _from_bytes(groups[..., 16:].unflatten(-1, (-1, 4)), bits - 4).mT.flatten(-3, -2)
    return low.add(high.unflatten(-2, (4, 2)).mT.flatten(-3), alpha=16).flatten(-2)
