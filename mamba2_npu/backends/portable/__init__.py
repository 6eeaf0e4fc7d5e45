"""The kernels in plain torch: for every device and for fp64, using only ops that are fast on an NPU."""

from collections.abc import Sequence
from typing import Any

from .activation import activation, activation_bwd
from .attention import paged_attention, rope
from .causal_conv import causal_conv_bwd, causal_conv_fwd
from .chunk_cumsum import chunk_cumsum_bwd, chunk_cumsum_fwd
from .embedding import embedding
from .experts import experts
from .gated_norm import gated_norm_bwd, gated_norm_fwd
from .graph import graph_capture
from .linear import linear_bwd, linear_fwd, lora
from .pointwise import concat, replace_columns, scaled_add
from .quantized_linear import quantized_linear_bwd, quantized_linear_fwd
from .race import race
from .rounding import column_sizes, int4_scales, largest_sizes, nearest_words, write_panels
from .router import route
from .scan import scan_bwd, scan_fwd
from .selective_scan import selective_scan_bwd, selective_scan_fwd
from .step import step, step_varlen

__all__ = [
    "activation",
    "activation_bwd",
    "causal_conv_bwd",
    "causal_conv_fwd",
    "chunk_cumsum_bwd",
    "chunk_cumsum_fwd",
    "column_sizes",
    "concat",
    "embedding",
    "experts",
    "gated_norm_bwd",
    "gated_norm_fwd",
    "graph_capture",
    "int4_scales",
    "largest_sizes",
    "linear_bwd",
    "linear_fwd",
    "lora",
    "nearest_words",
    "paged_attention",
    "quantized_linear_bwd",
    "quantized_linear_fwd",
    "race",
    "replace_columns",
    "rope",
    "route",
    "scaled_add",
    "scan_bwd",
    "scan_fwd",
    "selective_scan_bwd",
    "selective_scan_fwd",
    "step",
    "step_varlen",
    "write_panels",
]


def unavailable() -> str | None:
    return None


def refusal(kernel: str, args: Sequence[Any]) -> str | None:
    return None


def describe() -> list[str]:
    return ["plain torch, on every device"]
