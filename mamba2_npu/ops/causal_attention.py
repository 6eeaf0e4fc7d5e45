"""`scaled_dot_product_attention`, on the CPU's kernels where it is causal over whole sequences."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..backends import load, runs_on_cpu_kernels
from .library import Context, Gradients, define_inference_kernel, runs_eagerly
from .linear import autocast_dtype

_FEWEST_TOKENS = 64  # the kernels take a batch's rows in turn, and shorter ones leave threads idle
_OPERANDS = "Tensor query, Tensor key, Tensor value"
_forward = define_inference_kernel("causal_attention_fwd", f"{_OPERANDS}, float scale", "(Tensor, Tensor)")
_backward = define_inference_kernel(
    "causal_attention_bwd",
    f"Tensor dy, {_OPERANDS}, Tensor y, Tensor log_totals, float scale",
    "(Tensor, Tensor, Tensor)",
)


class CausalAttention(torch.autograd.Function):
    """query and the result: [batch, T, H, D]. key, value: [batch, T, G, D]."""

    @staticmethod
    def forward(
        ctx: Context[tuple[float, str]], query: Tensor, key: Tensor, value: Tensor, scale: float, backend: str
    ) -> Tensor:
        y, log_totals = _forward(query, key, value, scale, backend)
        ctx.save_for_backward(query, key, value, y, log_totals)
        ctx.options = scale, backend
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Context[tuple[float, str]], dy: Tensor) -> Gradients:
        return *_backward(dy, *ctx.saved_tensors, *ctx.options), None, None


def _fits_kernels(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, backend: str) -> bool:
    dtype = autocast_dtype(query)
    if not runs_eagerly() or not runs_on_cpu_kernels(query.device, dtype, backend):
        return False
    # The switch is the CPU's too. Those who need second derivatives turn it off, with `sdpa_kernel`.
    if not torch.backends.cuda.flash_sdp_enabled() or (dtype == torch.bfloat16 and load("cpu").has_bf16_instructions()):
        return False
    if not all(type(each) is Tensor and each.dim() == 4 and each.numel() for each in (query, key, value)):
        return False
    (batch, heads, length, head_dim), groups = query.shape, key.shape[1]
    return (
        length >= _FEWEST_TOKENS
        and key.shape == value.shape == (batch, groups, length, head_dim)
        and (heads % groups == 0 if enable_gqa else heads == groups)
        and all(each.is_cpu and autocast_dtype(each) == dtype for each in (key, value))
    )


def attention(
    backend: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention`. query: [batch, H, T, D]. key, value: [batch, G, T, D]."""
    if attn_mask is None and is_causal and not dropout_p and _fits_kernels(query, key, value, enable_gqa, backend):
        operands = (each.to(autocast_dtype(each)).transpose(1, 2) for each in (query, key, value))
        scale = query.shape[3] ** -0.5 if scale is None else scale
        return CausalAttention.apply(*operands, scale, backend).transpose(1, 2)
    return F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=attn_mask,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )
