"""Mamba2 as its definition reads, one token at a time in fp64. The tests hold every back end to this."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..state import NO_DOCUMENT, Mamba2State, as_state
from .block import Mamba2Block


def rms_norm(x: Tensor, weight: Tensor, eps: float, group_size: int) -> Tensor:
    """x: [..., W]. weight: [W]."""
    groups = x.unflatten(-1, (-1, group_size))
    return (groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2) * weight


def conv_step(history: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """history [K - 1, W], x [W], weight [W, K] -> the output before SiLU [W], and the next history."""
    window = torch.cat([history, x[None]])
    return (window * weight.T).sum(0) + (0 if bias is None else bias), window[1:]


def ssm_step(
    S: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None
) -> tuple[Tensor, Tensor]:
    """S [H, P, N], x [H, P], dt and A [H], B and C [G, N], D [H] or [H, P] -> y [H, P], and the next S."""
    heads = len(x)
    B, C = (values.repeat_interleave(heads // len(values), dim=0)[:, None, :] for values in (B, C))
    S = torch.exp(dt * A)[:, None, None] * S + dt[:, None, None] * x[:, :, None] * B
    return (S * C).sum(-1) + (0 if D is None else D.view(heads, -1) * x), S


def token_step(
    block: Mamba2Block, weights: dict[str, Tensor], u: Tensor, state: Mamba2State
) -> tuple[Tensor, Mamba2State]:
    """One token u [d_model] of one row through the whole block."""
    d_mlp, d_group = block.d_inner - block.d_ssm, block.ngroups * block.d_state
    projected = F.linear(u, weights["in_proj.weight"], weights.get("in_proj.bias"))
    z0, x0, z, xBC, dt = projected.split([d_mlp, d_mlp, block.d_ssm, block.d_ssm + 2 * d_group, block.nheads])

    xBC, history = conv_step(state.conv, xBC, weights["conv1d.weight"][:, 0], weights.get("conv1d.bias"))
    x, B, C = F.silu(xBC).split([block.d_ssm, d_group, d_group])
    x, B, C = x.view(block.nheads, -1), B.view(block.ngroups, -1), C.view(block.ngroups, -1)
    dt = F.softplus(dt + weights["dt_bias"]).clamp(max=1e7).clamp(*block.dt_limit)
    y, S = ssm_step(state.ssm, x, dt, -weights["A_log"].exp(), B, C, weights["D"])

    y, gate, group_size = y.flatten(), F.silu(z), block.d_ssm // block.ngroups
    if block.norm is None:
        y = y * gate
    elif block.norm.norm_before_gate:
        y = rms_norm(y, weights["norm.weight"], block.norm.eps, group_size) * gate
    else:
        y = rms_norm(y * gate, weights["norm.weight"], block.norm.eps, group_size)
    y = torch.cat([F.silu(z0) * x0, y])
    return F.linear(y, weights["out_proj.weight"], weights.get("out_proj.bias")), Mamba2State(history, S)


def forward(
    block: Mamba2Block,
    x: Tensor,
    attention_mask: Tensor | None = None,
    seq_idx: Tensor | None = None,
    state: Mamba2State | None = None,
) -> tuple[Tensor, Mamba2State]:
    """What `block(x, ...)` should give, on the CPU in fp64; gradients reach x, the state and the parameters."""
    weights = {name: parameter.cpu().double() for name, parameter in block.named_parameters()}
    first = block.init_state(len(x)) if state is None else as_state(state)
    outputs, finals, documents = [], [], []
    for row, tokens in enumerate(x.cpu().double()):
        current = Mamba2State(first.conv[row].cpu().double(), first.ssm[row].cpu().double())
        document = NO_DOCUMENT if first.seq_idx is None else int(first.seq_idx[row])
        for t, token in enumerate(tokens):
            if attention_mask is not None and not attention_mask[row, t]:
                outputs.append(torch.zeros_like(token))
                continue
            if seq_idx is not None:
                if document not in (NO_DOCUMENT, int(seq_idx[row, t])):
                    current = Mamba2State(torch.zeros_like(current.conv), torch.zeros_like(current.ssm))
                document = int(seq_idx[row, t])
            y, current = token_step(block, weights, token, current)
            outputs.append(y)
        finals.append(current)
        documents.append(document)
    conv, ssm = map(torch.stack, zip(*finals, strict=True))
    ids = None if seq_idx is None and first.seq_idx is None else torch.tensor(documents)
    return torch.stack(outputs).view(x.shape), Mamba2State(conv, ssm, ids)
