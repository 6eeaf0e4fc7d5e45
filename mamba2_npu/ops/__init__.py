"""The ops that a Mamba2 block is made of. Each runs on any back end."""

from . import flops
from . import quantized_linear as quantized_linear
from .causal_conv import causal_conv
from .chunk_cumsum import chunk_cumsum
from .gated_norm import gated_norm
from .linear import linear
from .scan import scan
from .selective_scan import selective_scan
from .ssd import ssd, ssd_documents
from .step import step
from .updates import conv_update, ssm_update

__all__ = [
    "causal_conv",
    "chunk_cumsum",
    "conv_update",
    "gated_norm",
    "linear",
    "scan",
    "selective_scan",
    "ssd",
    "ssd_documents",
    "ssm_update",
    "step",
]

flops.register()
