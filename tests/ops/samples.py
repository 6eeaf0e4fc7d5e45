"""Sample calls of each op, with the token-by-token fp64 result. Value, gradient and registration tests all use them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from mamba2_npu import ops
from mamba2_npu.nn import reference
from tests.closeness import assert_close, with_gradients

ACTIVATIONS = {"x", "z", "B", "C", "dt"}


def scattered(tensor, layout):
    """The same values in other memory: a slice of wider rows, or with the axes reversed and gaps between elements."""
    if layout == "contiguous" or tensor.dim() == 0:
        return tensor
    if layout == "sliced":
        room = tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 5)[..., 3:-2]
    else:
        room = tensor.new_zeros(*reversed(tensor.shape), 2)[..., 1].permute(*reversed(range(tensor.dim())))
    return room.copy_(tensor)


@dataclass
class Sample:
    op: Callable
    reference: Callable
    tensors: dict  # differentiable
    options: dict = field(default_factory=dict)

    def inputs(self, device, dtype, layout="contiguous", parameter_dtype=None):
        def typed(name):
            if name == "state":
                return torch.promote_types(dtype, torch.float32)
            return dtype if name in ACTIVATIONS else parameter_dtype or dtype

        return {
            name: scattered(value.to(typed(name)).to(device), layout).detach().requires_grad_()
            for name, value in self.tensors.items()
        }

    def call(self, target, inputs):
        options = {k: v.to(target.device) if torch.is_tensor(v) else v for k, v in self.options.items()}
        return self.op(**inputs, **options, backend=target.backend)

    def check(self, target, dtype=torch.float32, layout="contiguous", parameter_dtype=None):
        inputs = self.inputs(target.device, dtype, layout, parameter_dtype)
        exact = {name: value.detach().cpu().double().requires_grad_() for name, value in inputs.items()}
        actual = with_gradients(self.call(target, inputs), inputs)
        assert_close(actual, with_gradients(self.reference(**exact, **self.options), exact), dtype)


def present(**tensors):
    return {name: value for name, value in tensors.items() if value is not None}


def random_documents(batch, length):
    """Ids that change often, at times twice in a row, and that come back."""
    return (torch.rand(batch, length) < 0.12).cumsum(1) % 3 + 7


def starts_document(seq_idx, row, t):
    return seq_idx is not None and t > 0 and seq_idx[row, t] != seq_idx[row, t - 1]


def chunk_cumsum(batch=2, chunks=3, length=5, heads=3, mask=False, dt_limit=(0.0, math.inf)):
    def expected(A, dt, dt_bias, dt_mask, dt_limit):
        dt_out = F.softplus(dt + dt_bias).clamp(max=1e7).clamp(*dt_limit) * (1 if dt_mask is None else dt_mask)
        dacs = (dt_out * A).cumsum(2)
        return dt_out, dacs, dacs[:, :, -1:]

    tensors = dict(
        A=-0.1 - torch.rand(heads), dt=3 * torch.randn(batch, chunks, length, heads), dt_bias=torch.randn(heads)
    )
    dt_mask = torch.randint(0, 3, (chunks, length, 1)) / 2 if mask else None
    return Sample(ops.chunk_cumsum, expected, tensors, dict(dt_mask=dt_mask, dt_limit=dt_limit))


def causal_conv(batch=2, length=9, width=5, taps=4, bias=True, state=False, packed=False, padded=False, silu=True):
    def expected(x, weight, seq_idx, lengths, silu, bias=None, state=None):
        outputs, finals = [], []
        for row, tokens in enumerate(x):
            history = x.new_zeros(taps - 1, width) if state is None else state[row]
            for t, token in enumerate(tokens):
                y = torch.zeros_like(token)
                if lengths is None or t < lengths[row]:
                    history = history * 0 if starts_document(seq_idx, row, t) else history
                    y, history = reference.conv_step(history, token, weight, bias)
                outputs.append(F.silu(y) if silu else y)
            finals.append(history)
        return torch.stack(outputs).view(x.shape) + 0 * x, torch.stack(finals)

    tensors = present(
        x=torch.randn(batch, length, width),
        weight=torch.randn(width, taps) / 2,
        bias=torch.randn(width) if bias else None,
        state=torch.randn(batch, taps - 1, width) if state else None,
    )
    seq_idx = random_documents(batch, length) if packed else None
    lengths = torch.randint(0, length + 1, (batch,)) if padded else None
    return Sample(ops.causal_conv, expected, tensors, dict(seq_idx=seq_idx, lengths=lengths, silu=silu))


def ssd(
    batch=2,
    length=11,
    groups=2,
    per_group=2,
    headdim=3,
    d_state=5,
    chunk_size=4,
    skip="head",
    state=False,
    packed=False,
):
    heads = groups * per_group

    def expected(x, dt, A, B, C, dt_bias, seq_idx, chunk_size, D=None, state=None):
        steps, outputs, finals = F.softplus(dt + dt_bias), [], []
        for row in range(batch):
            S = x.new_zeros(heads, headdim, d_state) if state is None else state[row]
            for t, (x_t, dt_t, B_t, C_t) in enumerate(zip(x[row], steps[row], B[row], C[row], strict=True)):
                y, S = reference.ssm_step(S * 0 if starts_document(seq_idx, row, t) else S, x_t, dt_t, A, B_t, C_t, D)
                outputs.append(y)
            finals.append(S)
        return torch.stack(outputs).view(x.shape), torch.stack(finals)

    tensors = present(
        x=torch.randn(batch, length, heads, headdim),
        dt=torch.randn(batch, length, heads),
        A=-0.05 - torch.rand(heads),
        B=torch.randn(batch, length, groups, d_state) / d_state**0.5,
        C=torch.randn(batch, length, groups, d_state),
        dt_bias=torch.randn(heads) - 2,
        D={"head": torch.randn(heads), "channel": torch.randn(heads, headdim), None: None}[skip],
        state=torch.randn(batch, heads, headdim, d_state) / d_state**0.5 if state else None,
    )
    seq_idx = random_documents(batch, length) if packed else None
    return Sample(ops.ssd, expected, tensors, dict(seq_idx=seq_idx, chunk_size=chunk_size))


def selective_scan(batch=2, length=11, groups=2, per_group=3, d_state=5, extras=True, packed=False, softplus=True):
    """extras: whether it has D, z, dt_bias and a state. packed: whether it has documents and a mask."""
    width = groups * per_group

    def expected(x, dt, A, B, C, seq_idx, dt_mask, softplus, D=0, z=None, dt_bias=0, state=None):
        steps = F.softplus(dt + dt_bias) if softplus else dt + dt_bias
        steps = steps if dt_mask is None else steps * dt_mask[..., None]
        B, C = (values.repeat_interleave(per_group, 2) for values in (B, C))
        S, outputs = x.new_zeros(batch, width, d_state) if state is None else state, []
        for t, (step, x_t, B_t, C_t) in enumerate(zip(*(each.unbind(1) for each in (steps, x, B, C)), strict=True)):
            if seq_idx is not None and t:
                S = S * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None]
            S = (step[..., None] * A).exp() * S + (step * x_t)[..., None] * B_t
            outputs.append((S * C_t).sum(-1))
        return (torch.stack(outputs, 1) + D * x) * (1 if z is None else F.silu(z)), S

    tensors = present(
        x=torch.randn(batch, length, width),
        dt=torch.randn(batch, length, width) - 1 if softplus else torch.rand(batch, length, width),
        A=-0.05 - 2 * torch.rand(width, d_state),
        B=torch.randn(batch, length, groups, d_state) / d_state**0.5,
        C=torch.randn(batch, length, groups, d_state),
        D=torch.randn(width) if extras else None,
        z=torch.randn(batch, length, width) if extras else None,
        dt_bias=torch.rand(width) / 4 if extras else None,
        state=torch.randn(batch, width, d_state) / d_state**0.5 if extras else None,
    )
    seq_idx, dt_mask = (random_documents(batch, length), torch.rand(batch, length) < 0.8) if packed else (None, None)
    return Sample(ops.selective_scan, expected, tensors, dict(seq_idx=seq_idx, dt_mask=dt_mask, softplus=softplus))


def gated_norm(rows=5, groups=2, group_size=3, gate=True, norm=True, norm_before_gate=False):
    def expected(x, eps, group_size, norm_before_gate, z=None, weight=None):
        gate = 1 if z is None else F.silu(z)
        if weight is None:
            return x * gate
        if norm_before_gate:
            return reference.rms_norm(x, weight, eps, group_size) * gate
        return reference.rms_norm(x * gate, weight, eps, group_size)

    shape = (rows, groups * group_size)
    tensors = present(
        x=torch.randn(shape), z=torch.randn(shape) if gate else None, weight=torch.randn(shape[1]) if norm else None
    )
    return Sample(
        ops.gated_norm, expected, tensors, dict(eps=0.01, group_size=group_size, norm_before_gate=norm_before_gate)
    )


def linear(rows=3, inputs=5, outputs=4, bias=True):
    tensors = present(
        x=torch.randn(rows, inputs),
        weight=torch.randn(outputs, inputs) / inputs**0.5,
        bias=torch.randn(outputs) if bias else None,
    )
    return Sample(ops.linear, lambda x, weight, bias=None: F.linear(x, weight, bias), tensors)


SMALL = {
    "chunk_cumsum": lambda: chunk_cumsum(mask=True, dt_limit=(0.1, 3.0)),
    "causal_conv": lambda: causal_conv(state=True, packed=True, padded=True),
    "ssd": lambda: ssd(batch=1, length=7, per_group=1, headdim=2, d_state=3, chunk_size=3, state=True, packed=True),
    "selective_scan": lambda: selective_scan(length=6, per_group=2, d_state=2, packed=True),
    "gated_norm": gated_norm,
    "linear": linear,
}

# Sizes on both sides of the kernels' vector widths and tiles.
VARIED = {
    **SMALL,
    "chunk_cumsum-wide": lambda: chunk_cumsum(batch=3, chunks=4, length=33, heads=35),
    "causal_conv-long": lambda: causal_conv(length=131, width=37, state=True, packed=True),
    "causal_conv-wide": lambda: causal_conv(length=10, width=530, taps=6, bias=False, padded=True),
    "causal_conv-short": lambda: causal_conv(length=2, width=16, state=True, silu=False),
    "causal_conv-whole-vectors": lambda: causal_conv(length=130, width=16, state=True, packed=True),
    "causal_conv-one-tap": lambda: causal_conv(taps=1, state=True, packed=True),
    "ssd-one-group": lambda: ssd(1, 75, 1, 3, headdim=64, d_state=32, chunk_size=None, state=True),
    "ssd-odd": lambda: ssd(2, 43, 2, 2, headdim=21, d_state=17, chunk_size=19, skip="channel", state=True, packed=True),
    "ssd-many-heads": lambda: ssd(3, 11, 1, 6, headdim=3, d_state=2, chunk_size=4, state=True, packed=True),
    "ssd-one-token": lambda: ssd(length=1, headdim=80, d_state=1, chunk_size=None, skip=None),
    "selective_scan-usual": lambda: selective_scan(1, 70, 1, 64, d_state=16),
    "selective_scan-odd": lambda: selective_scan(3, 37, 2, 21, d_state=19, packed=True),
    "selective_scan-bare": lambda: selective_scan(1, 9, 1, 150, d_state=1, extras=False, softplus=False),
    "selective_scan-one-token": lambda: selective_scan(length=1, per_group=16, d_state=8),
    "gated_norm-wide": lambda: gated_norm(rows=41, groups=3, group_size=77),
    "gated_norm-whole-vectors": lambda: gated_norm(group_size=32),
    "gated_norm-gate-last": lambda: gated_norm(group_size=32, norm_before_gate=True),
    "gated_norm-no-gate": lambda: gated_norm(groups=1, group_size=48, gate=False),
    "gated_norm-no-norm": lambda: gated_norm(group_size=19, norm=False),
    "linear-one-row": lambda: linear(rows=1, inputs=261, outputs=135, bias=False),
    "linear-few-rows": lambda: linear(rows=7, inputs=96, outputs=50),
    "linear-many-rows": lambda: linear(rows=59, inputs=48, outputs=80),
    "linear-deep": lambda: linear(rows=29, inputs=803, outputs=131),
}


def check_step(
    target,
    dtype=torch.float32,
    batch=3,
    groups=2,
    per_group=2,
    headdim=5,
    d_state=19,
    taps=4,
    skip="head",
    slots=None,
    layout="contiguous",
):
    """One `ops.step` on five slots, or on one per row, against the recurrence."""
    heads, state_dtype = groups * per_group, torch.promote_types(dtype, torch.float32)
    sizes = [heads * headdim, groups * d_state, groups * d_state]
    width, count, limit = sum(sizes), batch if slots is None else 5, (0.05, 1.0)
    D = {"head": torch.randn(heads), "channel": torch.randn(heads, headdim), None: None}[skip]
    shapes = [(batch, width), (batch, heads), (width, taps), (width,), (heads,), (heads,)]
    values = [None if value is None else value.to(dtype) for value in (*map(torch.randn, shapes), D)]
    conv, ssm = (
        torch.randn(count, taps - 1, width).to(state_dtype),
        torch.randn(count, heads, headdim, d_state).to(state_dtype),
    )

    xBC, dt, weight, bias, A_log, dt_bias, D = (None if value is None else value.double() for value in values)
    expected = [torch.zeros(batch, heads * headdim, dtype=torch.float64), conv.double().clone(), ssm.double().clone()]
    for row, slot in enumerate(range(batch) if slots is None else slots):
        if slot >= 0:
            convolved, expected[1][slot] = reference.conv_step(conv[slot].double(), xBC[row], weight, bias)
            x, B, C = F.silu(convolved).split(sizes)
            size = F.softplus(dt[row] + dt_bias).clamp(*limit)
            operands = x.view(heads, -1), size, -A_log.exp(), B.view(groups, -1), C.view(groups, -1), D
            y, expected[2][slot] = reference.ssm_step(ssm[slot].double(), *operands)
            expected[0][row] = y.flatten()
        else:
            values[0][row] = values[1][row] = math.nan

    values = [None if value is None else scattered(value.to(target.device), layout) for value in values]
    states = conv.clone().to(target.device), ssm.clone().to(target.device)
    on_device = None if slots is None else torch.tensor(slots).to(target.device)
    y = ops.step(*values[:2], *states, *values[2:], slots=on_device, dt_limit=limit, backend=target.backend)
    assert y.dtype == dtype
    assert_close(y, expected[0], dtype)
    assert_close(states, expected[1:], state_dtype)
    for untouched in set(range(count)) - set(range(batch) if slots is None else slots):
        assert torch.equal(states[0][untouched].cpu(), conv[untouched])
        assert torch.equal(states[1][untouched].cpu(), ssm[untouched])
