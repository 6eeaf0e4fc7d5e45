"""The native CPU kernels of `kernels/cpu`, on the widest instruction set that the processor has."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .extension import describe, kernel, release_threads, unavailable
from .graph import graph_capture
from .linear import has_bf16_instructions, linear_bwd, linear_fwd
from .quantized_linear import quantized_linear_bwd, quantized_linear_fwd
from .rounding import column_sizes, int4_scales, largest_sizes, nearest_words, write_panels

__all__ = [
    "column_sizes",
    "describe",
    "graph_capture",
    "has_bf16_instructions",
    "int4_scales",
    "largest_sizes",
    "linear_bwd",
    "linear_fwd",
    "nearest_words",
    "quantized_linear_bwd",
    "quantized_linear_fwd",
    "refusal",
    "release_threads",
    "unavailable",
    "write_panels",
]

chunk_cumsum_fwd = kernel("chunk_cumsum_fwd")
chunk_cumsum_bwd = kernel("chunk_cumsum_bwd")
causal_conv_fwd = kernel("causal_conv_fwd")
causal_conv_bwd = kernel("causal_conv_bwd")
scan_fwd = kernel("scan_fwd")
scan_bwd = kernel("scan_bwd")
selective_scan_fwd = kernel("selective_scan_fwd")
selective_scan_bwd = kernel("selective_scan_bwd")
gated_norm_fwd = kernel("gated_norm_fwd")
gated_norm_bwd = kernel("gated_norm_bwd")
step = kernel("step")
step_varlen = kernel("step_varlen")
causal_conv_varlen = kernel("causal_conv_varlen")
ssd_varlen = kernel("ssd_varlen")
paged_attention = kernel("paged_attention")
causal_attention_fwd = kernel("causal_attention_fwd")
causal_attention_bwd = kernel("causal_attention_bwd")
rope = kernel("rope")
route = kernel("route")
experts = kernel("experts")
add_rms_norm = kernel("add_rms_norm")
activation = kernel("activation")
activation_bwd = kernel("activation_bwd")
lora = kernel("lora")
concat = kernel("concat")
replace_columns = kernel("replace_columns")
scaled_add = kernel("scaled_add", takes_dtype=True)
embedding = kernel("embedding", takes_dtype=True)


def refusal(kernel: str, args: Sequence[Any]) -> str | None:
    for arg in args:
        if (arg.dtype if isinstance(arg, Tensor) else arg) is torch.float64:
            return "it computes in fp32, and a tensor is float64"
    return None
