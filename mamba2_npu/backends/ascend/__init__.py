"""AscendC kernels and ATB operations, for Atlas A2 and A3. `mamba2-npu build-ascend` compiles and checks them."""

from contextlib import suppress

from . import runtime
from .routing import describe, gated_norm_fwd, linear_bwd, linear_fwd, refusal, unavailable

with suppress(ImportError):
    from .causal_conv import causal_conv_bwd, causal_conv_fwd
with suppress(ImportError):
    from .chunk_cumsum import chunk_cumsum_bwd, chunk_cumsum_fwd
with suppress(ImportError):
    from .gated_norm import gated_norm_bwd
with suppress(ImportError):
    from .scan import scan_bwd, scan_fwd
with suppress(ImportError):
    from .step import step

__all__ = [
    "causal_conv_bwd",
    "causal_conv_fwd",
    "chunk_cumsum_bwd",
    "chunk_cumsum_fwd",
    "describe",
    "gated_norm_bwd",
    "gated_norm_fwd",
    "linear_bwd",
    "linear_fwd",
    "refusal",
    "runtime",
    "scan_bwd",
    "scan_fwd",
    "step",
    "unavailable",
]
