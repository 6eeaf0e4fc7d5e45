"""A model's projections and its embeddings, with their adapters, as calls of our ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from .. import ops
from ..nn.layers import Projection, linear
from ..ops.embedding import embedding
from ..ops.linear import filled_linear, linears
from ..ops.pointwise import replace_columns, scaled_add
from ..quantization.weight import QuantizedWeight

# [T, I] -> [T, O], or for embeddings int32 [T] -> [T, d]. It also takes the tokens' adapter ids
Project = Callable[[Tensor, Tensor | None], Tensor]


def stored(weight: Tensor) -> tuple[Tensor, Tensor | None, int]:
    """A weight as ops take it: its values, and a quantised one's scales and the number of its encoding."""
    return (weight.packed, weight.scales, weight.number) if type(weight) is QuantizedWeight else (weight, None, 0)


@dataclass
class Linear:
    weight: Tensor
    bias: Tensor | None
    backend: str

    def __call__(self, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        weight = self.weight
        if type(weight) is QuantizedWeight and x.device.type == "npu" and self.bias is None:
            # Its outputs are filled up to whole blocks. Our kernels read a view of those, which saves a copy.
            return filled_linear(x, weight.packed, weight.scales, self.backend, weight.number)[:, : len(weight)]
        return linear(self.backend, x, weight, self.bias)


def project_all(x: Tensor, *projections: Project, adapter_ids: Tensor | None = None) -> Sequence[Tensor]:
    """Several projections of the same input. On an NPU, those without a bias may share a launch."""
    if x.device.type == "npu":
        plain = [each for each in projections if type(each) is Linear and each.bias is None]
        weights = [each.weight for each in plain if stored(each.weight)[1] is None and each.weight.dtype == x.dtype]
        if len(weights) == len(projections):
            return linears(x, weights, [], plain[0].backend)
        quantized = [each.weight for each in plain if type(each.weight) is QuantizedWeight and not each.weight.number]
        if len(quantized) == len(projections):
            packed, scales = [each.packed for each in quantized], [each.scales for each in quantized]
            filled = linears(x, packed, scales, plain[0].backend)
            return [y[:, : len(weight)] for y, weight in zip(filled, quantized, strict=True)]
    return [project(x, adapter_ids) for project in projections]


@dataclass
class Embedding:
    """The rows of new_ids, int32 [K], come from new_rows [K, d]."""

    weight: Tensor
    backend: str
    new_ids: Tensor | None = None
    new_rows: Tensor | None = None

    def __call__(self, ids: Tensor, adapter_ids: Tensor | None) -> Tensor:
        weight = self.weight
        return embedding(ids, *stored(weight), len(weight), self.new_ids, self.new_rows, weight.dtype, self.backend)


@dataclass
class Called:
    """A module that must run itself, since it has hooks or a forward that the decoder does not know.

    It sees the tokens as one row, [1, T, ...], unless it is the head.
    """

    module: nn.Module
    backend: str
    is_head: bool = False

    def __call__(self, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        call = Projection(self.module, self.backend)
        if self.is_head:
            return call(x)
        return call(x[None] if x.is_floating_point() else x[None].long())[0]


@dataclass
class Lora:
    """base(x) + x @ down.T @ up. down: [rank, I]. up: [rank, O]."""

    base: Project
    down: Tensor
    up: Tensor
    backend: str

    def __call__(self, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        return ops.lora(x, self.down, self.up, self.base(x, adapter_ids), backend=self.backend)


@dataclass
class Affine:
    """base(x) * gains + bias, both [O]."""

    base: Project
    gains: Tensor | None
    bias: Tensor | None
    backend: str

    def __call__(self, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        y = self.base(x, adapter_ids)
        return scaled_add(
            y, 1.0, self.gains, None if self.bias is None else self.bias.expand(y.shape), backend=self.backend
        )


@dataclass
class Sum:
    """base(x) + second(first(x)): an adapter whose two parts are projections of any kind."""

    base: Project
    first: Project
    second: Project
    backend: str

    def __call__(self, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        return scaled_add(
            self.base(x, adapter_ids), other=self.second(self.first(x, adapter_ids), adapter_ids), backend=self.backend
        )


@dataclass
class NewLogits:
    """A head whose outputs new_ids, int32 [K], come from a projection of their own."""

    base: Project
    new_ids: Tensor
    new: Project
    backend: str

    def __call__(self, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        return replace_columns(self.base(x, adapter_ids), self.new_ids, self.new(x, adapter_ids), backend=self.backend)
