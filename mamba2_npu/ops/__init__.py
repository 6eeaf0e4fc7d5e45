"""The ops that a Mamba2 block and the decoder are made of. Each runs on any back end."""

from . import embedding as embedding
from . import flops
from . import pointwise as pointwise
from . import quantized_linear as quantized_linear
from .activation import activation
from .add_rms_norm import add_rms_norm
from .attention import paged_attention, rope
from .causal_conv import causal_conv
from .chunk_cumsum import chunk_cumsum
from .experts import ExpertWeights, experts, route
from .gated_norm import gated_norm
from .linear import linear
from .lora import lora
from .scan import scan
from .selective_scan import selective_scan
from .ssd import ssd, ssd_documents
from .step import step
from .updates import conv_update, ssm_update
from .varlen import causal_conv_varlen, ssd_varlen

__all__ = [
    "ExpertWeights",
    "activation",
    "add_rms_norm",
    "causal_conv",
    "causal_conv_varlen",
    "chunk_cumsum",
    "conv_update",
    "experts",
    "gated_norm",
    "linear",
    "lora",
    "paged_attention",
    "rope",
    "route",
    "scan",
    "selective_scan",
    "ssd",
    "ssd_documents",
    "ssd_varlen",
    "ssm_update",
    "step",
]

flops.register()
