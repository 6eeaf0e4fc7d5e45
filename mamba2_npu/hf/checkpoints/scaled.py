"""The quantised weights of ModelOpt and compressed-tensors: codes in one tensor, and their scales in others.

Their configs list modules by patterns, or by the thousand, and leave some out, so the tensors decide what a weight is.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ...backends.encoding import GROUP, Encoding
from ...quantization.rounding import check_range
from .formats import INSTEAD, Format
from .streamed import Rows, Stored, StoredWeight, row_range
from .weights import StoredTensor

# After the weight's name and an underscore. The first two are NVFP4's factor for the whole weight, and its inverse.
_PARTS = ("scale_2", "global_scale", "scale", "zero_point", "shape", "g_idx")
# Activations and the cache are not rounded here, so their scales have no use.
_UNUSED = {
    f"{what}_{part}" for what in ("input", "output", "q", "k", "v") for part in ("scale", "global_scale", "zero_point")
}
_CODES = {torch.float8_e4m3fn: "fp8", torch.int8: "int8", torch.uint8: "fp4"}


def _powers_of_two(exponents: Tensor) -> Tensor:
    """The e8m0 scales of MXFP4 and MXFP8, which bf16 holds exactly."""
    return (exponents.float() - 127).exp2().bfloat16()


class _Weight:
    """The tensors of one weight, checked against each other. parts: by their suffixes."""

    def __init__(self, name: str, codes: StoredTensor, parts: Mapping[str, StoredTensor], stored_as: Format) -> None:
        self.name, self.codes, self.parts = name, codes, parts
        self.scales = self._part("scale")
        self.zeros = self._part("zero_point") if stored_as.has_zeros else parts.get("zero_point")
        self.code, self.shape = self._code_and_shape()
        self.block = self._block(stored_as)
        self._check_order()
        self.has_factor = bool(parts.keys() & {"scale_2", "global_scale"})
        if self.has_factor != (self.scales.dtype == torch.float8_e4m3fn):
            raise ValueError(
                f"{name}_scale is {self.scales.dtype}; expected torch.float8_e4m3fn together with "
                f"{name}_scale_2 or {name}_global_scale, or neither"
            )
        if self.zeros is not None and not self.code.startswith("int"):
            if self.zeros[...].float().any():
                raise ValueError(f"{name} is {self.code} with zero points, which is not supported. {INSTEAD}")
            self.zeros = None

    def _part(self, suffix: str) -> StoredTensor:
        if suffix not in self.parts:
            raise ValueError(
                f"the checkpoint has {self.codes.name} in {self.codes.dtype}, but lacks {self.name}_{suffix}"
            )
        return self.parts[suffix]

    def _code_and_shape(self) -> tuple[str, torch.Size]:
        *rows, columns = self.codes.shape or (0,)
        found = f"{self.codes.name} is {self.codes.dtype} {self.codes.get_shape()}"
        if len(rows) not in (1, 2) or self.codes.dtype not in (*_CODES, torch.int32):
            raise ValueError(f"{found}; expected a matrix of e4m3, int8, or packed 4 or 8 bits. {INSTEAD}")
        if self.codes.dtype != torch.int32:
            code = _CODES[self.codes.dtype]
            return code, torch.Size((*rows, 2 * columns if code == "fp4" else columns))
        shape = torch.Size(self._part("shape")[...].flatten().tolist()[-len(rows) - 1 :])
        for bits in (4, 8):
            if shape and self.codes.shape == (*shape[:-1], -(-shape[-1] * bits // 32)):
                return f"int{bits}", shape
        raise ValueError(f"{found}; expected int32 words of 4 or 8 bits for {self.name}_shape, {list(shape)}")

    def _grid(self, tensor: StoredTensor) -> torch.Size:
        """The shape of scales or zero points, which files shorten if there is one for each weight or each row."""
        stack, count = self.shape[:-2], math.prod(tensor.shape)
        if count == 1:
            return torch.Size([1] * len(self.shape))
        if len(tensor.shape) < len(self.shape) and tensor.shape[: len(stack)] == stack:
            return torch.Size((*stack, count // math.prod(stack), 1))
        return tensor.shape

    def _block(self, stored_as: Format) -> tuple[int, int]:
        """The outputs and inputs that share a scale. The last block of either may be short."""
        *stack, outputs, inputs = self.shape
        blocks = {(min(o, outputs), min(i, inputs)) for o, i in (*stored_as.blocks, (1, inputs), (outputs, inputs))}
        grid = self._grid(self.scales)
        fits = [(o, i) for o, i in blocks if grid[-2:] == (-(-outputs // o), -(-inputs // i))]
        if len(fits) != 1 or list(grid[:-2]) not in (stack, [1] * len(stack)):
            raise ValueError(
                f"{self.name}_scale is {self.scales.get_shape()}; for a weight of {list(self.shape)}, expected a shape "
                f"that fits just one of the config's blocks, {sorted(blocks)}"
            )
        return fits[0]

    def _check_order(self) -> None:
        if (order := self.parts.get("g_idx")) is None:
            return
        groups = order[...].long()
        if not ((groups == -1).all() or (groups == torch.arange(self.shape[-1]) // self.block[1]).all()):
            raise ValueError(
                f"{self.name} has its groups in activation order (compressed-tensors' actorder 'group'), "
                f"which is not supported. {INSTEAD}"
            )

    @cached_property
    def factors(self) -> Tensor:
        """One for each expert, or one for all."""
        tensor = self.parts.get("scale_2") or self.parts["global_scale"]
        values = tensor[...].float().flatten()
        values = values if "scale_2" in self.parts else 1 / values
        check_range(tensor.name, values)
        if len(values) not in (1, math.prod(self.shape[:-2])):
            raise ValueError(f"{tensor.name} is {tensor.get_shape()}; expected one number for each weight")
        return values

    def _rows_of(self, tensor: StoredTensor, at: Rows, rows_per_line: int) -> Tensor:
        """For each of these rows, its line of the tensor."""
        rows, grid = row_range(at, self.shape[-2]), self._grid(tensor)
        lines = slice(rows.start // rows_per_line, -(-rows.stop // rows_per_line))
        if grid == tensor.shape and grid[:-2] == self.shape[:-2]:
            values = tensor.part((*at[:-1], lines))
        else:
            values = tensor[...].view(grid).expand(*self.shape[:-2], -1, -1)[(*at[:-1], lines)]
        if rows_per_line == 1:
            return values
        return values[torch.arange(rows.start, rows.stop) // rows_per_line - lines.start]

    def _zeros(self, zeros: StoredTensor, at: Rows, scales: Tensor) -> Tensor:
        if zeros.dtype != torch.int32:
            values = self._rows_of(zeros, at, self.block[0])
        else:  # packed down the rows
            bits, rows = Encoding(self.code).bits, row_range(at, self.shape[-2])
            shifts = torch.arange(rows.start, rows.stop)[:, None] * bits % 32
            values = (self._rows_of(zeros, at, 32 // bits) >> shifts & 2**bits - 1) - 2 ** (bits - 1)
        if values.shape != scales.shape:
            raise ValueError(f"{zeros.name} is {zeros.get_shape()}, which does not fit {self.name}_scale")
        return values.to(scales.dtype)

    def _read(self, at: Rows) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The arguments of `Encoding.pack`, with one scale for each block and the words as bytes."""
        codes, scales = self.codes.part(at).view(torch.uint8), self._rows_of(self.scales, at, self.block[0])
        scales = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales
        check_range(self.scales.name, scales.float())
        if self.code == "fp8" and (codes & 127).max() == 127:
            raise ValueError(f"{self.name} has values that are NaN; expected finite ones")
        factors = None
        if self.has_factor:
            factors = self.factors[at[0] if len(self.factors) > 1 else 0].expand(len(scales))
        zeros = None if self.zeros is None else self._zeros(self.zeros, at, scales)
        return codes ^ 128 if self.codes.dtype == torch.int8 else codes, scales, zeros, factors

    def _floats(self, at: Rows) -> Sequence[Tensor]:
        codes, scales, zeros, factors = self._read(at)
        blocks = torch.arange(self.shape[-1]) // self.block[1]
        values = Encoding(self.code).values(codes)[:, : self.shape[-1]]
        values = (values if zeros is None else values - zeros[:, blocks]) * scales.float()[:, blocks]
        return (values if factors is None else values * factors[:, None],)

    def streamed(self, dtype: torch.dtype) -> StoredWeight:
        inputs, block = self.shape[-1], self.block[1]
        group = block if block % GROUP == 0 else GROUP // 2
        if inputs % GROUP or block % group:
            return StoredWeight(self.name, self.shape, None, dtype, self._floats)
        scale_dtype = torch.bfloat16 if self.scales.dtype == torch.uint8 else self.scales.dtype
        encoding = Encoding(self.code, group, scale_dtype, None if self.zeros is None else "zero")

        def in_groups(values: Tensor) -> Tensor:
            return values if group == block else values[:, torch.arange(0, inputs, group) // block]

        def read(at: Rows) -> Sequence[Tensor]:
            codes, scales, zeros, factors = self._read(at)
            offsets = None if zeros is None else in_groups(zeros)
            return encoding.pack(codes.view(torch.int32), in_groups(scales), offsets, factors)

        return StoredWeight(self.name, self.shape, encoding, dtype, read)


def with_scaled_weights(stored: Mapping[str, StoredTensor], stored_as: Format, dtype: torch.dtype) -> dict[str, Stored]:
    """A checkpoint's tensors, with those of each quantised weight as one."""
    rest = {name: tensor for name, tensor in stored.items() if name.rpartition(".")[2] not in _UNUSED}
    weights: dict[str, Stored] = {}
    for key, tensor in stored.items():
        is_codes = not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1
        if key.endswith("_packed") or (key.endswith(".weight") and is_codes):
            name = key.removesuffix("_packed")
            parts = {suffix: rest.pop(f"{name}_{suffix}") for suffix in _PARTS if f"{name}_{suffix}" in rest}
            weights[name] = _Weight(name, rest.pop(key), parts, stored_as).streamed(dtype)
    return rest | weights
