"""The recurrence and the convolution over whole batches, a token at a time, with every option."""

import math

import torch
import torch.nn.functional as F

from mamba2_npu.nn import reference


def scan_operands(batch=2, length=11):
    """4 heads of 3 channels, and 2 groups with a state of 5."""
    x, z = torch.randn(2, batch, length, 4, 3)
    B, C = torch.randn(2, batch, length, 2, 5)
    steps = {"dt": torch.rand(batch, length, 4) - 0.1, "dt_bias": torch.rand(4) / 4, "A": -torch.rand(4)}
    return {"x": x, "z": z, "B": B, "C": C, "D": torch.randn(4, 3), "state": torch.randn(batch, 4, 3, 5), **steps}


def on(device, tensors):
    return {name: value.detach().to(device).requires_grad_() for name, value in tensors.items()}


def exact(tensors):
    return {name: value.detach().cpu().double().requires_grad_() for name, value in tensors.items()}


def recur(x, dt, A, B, C, D=None, z=None, dt_bias=0, state=None, seq_idx=None, softplus=True, dt_limit=(0, math.inf)):
    dt = (F.softplus(dt + dt_bias) if softplus else dt + dt_bias).clamp(*dt_limit)
    y, finals = torch.zeros_like(x), []
    for row in range(len(x)):
        S = x.new_zeros(*x.shape[2:], B.shape[3]) if state is None else state[row]
        for t in range(x.shape[1]):
            if seq_idx is not None and t and seq_idx[row, t] != seq_idx[row, t - 1]:
                S = torch.zeros_like(S)
            y[row, t], S = reference.ssm_step(S, x[row, t], dt[row, t], A, B[row, t], C[row, t], D)
        finals.append(S)
    return y if z is None else y * F.silu(z), torch.stack(finals)


def convolve(x, weight, bias):
    """x [B, T, W] with no history, before any activation."""
    return F.conv1d(F.pad(x.mT, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight)).mT
