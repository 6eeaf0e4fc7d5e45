"""AscendC kernels and ATB operations, for Atlas A2 and A3. `mamba2-npu build-ascend` compiles and checks them."""

from ..portable import quantized_linear_bwd
from . import runtime
from .chunk_cumsum import chunk_cumsum_bwd, chunk_cumsum_fwd
from .command import build_and_check
from .decoder import offered
from .decoder.experts import experts_fwd
from .decoder.experts_backward import experts_bwd, trains_experts
from .fused_scan import new_kept
from .gated_norm import gated_norm_bwd
from .graph import graph_capture
from .routing import (
    causal_conv_bwd,
    causal_conv_fwd,
    describe,
    fastest,
    fused_scan_bwd,
    fused_scan_fwd,
    fuses_scan,
    gated_norm_fwd,
    linear_bwd,
    linear_fwd,
    quantized_linear_fwd,
    refusal,
    speeds_up_linear,
    unavailable,
)
from .scan import scan_bwd, scan_fwd
from .selective_scan import selective_scan_bwd, selective_scan_fwd
from .step import step

__all__ = [
    "build_and_check",
    "causal_conv_bwd",
    "causal_conv_fwd",
    "chunk_cumsum_bwd",
    "chunk_cumsum_fwd",
    "describe",
    "experts_bwd",
    "experts_fwd",
    "fastest",
    "fused_scan_bwd",
    "fused_scan_fwd",
    "fuses_scan",
    "gated_norm_bwd",
    "gated_norm_fwd",
    "graph_capture",
    "linear_bwd",
    "linear_fwd",
    "new_kept",
    "offered",
    "quantized_linear_bwd",
    "quantized_linear_fwd",
    "refusal",
    "runtime",
    "scan_bwd",
    "scan_fwd",
    "selective_scan_bwd",
    "selective_scan_fwd",
    "speeds_up_linear",
    "step",
    "trains_experts",
    "unavailable",
]
