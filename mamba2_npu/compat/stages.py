"""The stages of the chunked scan, in plain torch. Our kernels fuse them, but upstream also offers each alone.

c counts the chunks and l the steps in one. dt and dA_cumsum, the running sum of dt * A, are [batch, H, c, l].
"""

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from ..backends.precision import state_dtype
from ..ops.checks import check_positive, check_tensor
from ..ops.scan import check_scan_operands


def _causal(sums: Tensor) -> Tensor:
    return sums.masked_fill(torch.ones(sums.shape[-2:], dtype=torch.bool, device=sums.device).triu(1), -torch.inf)


def segsum(x: Tensor) -> Tensor:
    """x [..., T] -> [..., t, s], the sum of x[s + 1 : t + 1], or -inf where s > t."""
    return _causal(x[..., None].expand(*x.shape, x.shape[-1]).tril(-1).cumsum(-2))


def _chunked(values: Tensor, dt: Tensor) -> Tensor:
    """[batch, T, H or G, d] -> fp32 [batch, H, c, l, d], zero-filled."""
    _, heads, chunks, size = dt.shape
    values = F.pad(values.to(state_dtype(values)), (0, 0, 0, 0, 0, chunks * size - values.shape[1]))
    return repeat(values, "b (c l) g d -> b (g r) c l d", l=size, r=heads // values.shape[2])


def _check_steps(x: Tensor, dt: Tensor, dA_cumsum: Tensor) -> None:
    check_tensor("dt", dt, (len(x), x.shape[2], "chunks", "chunk_length"), device=x.device)
    check_tensor("dA_cumsum", dA_cumsum, dt.shape, device=x.device)
    if x.shape[1] > dt.shape[2] * dt.shape[3]:
        raise ValueError(f"dt has {dt.shape[2]} chunks of {dt.shape[3]} steps; expected at least {x.shape[1]} steps")


def chunk_state(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, states_in_fp32: bool = True) -> Tensor:
    """B [batch, T, G, N] and x [batch, T, H, P] -> what each chunk adds to the state, [batch, c, H, P, N]."""
    check_scan_operands(x, B, B, None, None)
    _check_steps(x, dt, dA_cumsum)
    inputs = _chunked(x, dt) * (dt * (dA_cumsum[..., -1:] - dA_cumsum).exp())[..., None]
    states = (inputs.mT @ _chunked(B, dt)).transpose(1, 2)
    return states if states_in_fp32 else states.to(B.dtype)


def chunk_state_ref(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor) -> Tensor:
    return chunk_state(B, x, dt, dA_cumsum, states_in_fp32=False)


def state_passing(
    states: Tensor, dA_chunk_cumsum: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each chunk's own states [batch, c, H, d] and log decay [batch, H, c] -> those that enter it, and the last."""
    check_tensor("states", states, ("batch", "chunks", "heads", "dim"))
    batch, chunks, heads, dim = states.shape
    check_tensor("dA_chunk_cumsum", dA_chunk_cumsum, (batch, heads, chunks), device=states.device)
    passed = [states.new_zeros(batch, heads, dim) if initial_states is None else initial_states]
    check_tensor("initial_states", passed[0], (batch, heads, dim), device=states.device)
    for own, decay in zip(states.unbind(1), dA_chunk_cumsum.exp().unbind(2), strict=True):
        passed.append(passed[-1] * decay[..., None] + own)
    return torch.stack(passed, dim=1)[:, :-1].to(states.dtype), passed[-1]


def chunk_scan(
    B: Tensor,
    C: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    prev_states: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
) -> Tensor:
    """y [batch, T, H, P], given the states [batch, c, H, P, N] that enter the chunks. D: [H] or [H, P]. z: like x."""
    check_scan_operands(x, B, C, D, None)
    _check_steps(x, dt, dA_cumsum)
    check_tensor("prev_states", prev_states, (len(x), dt.shape[2], *x.shape[2:], B.shape[3]), device=x.device)
    B, C, inputs = _chunked(B, dt), _chunked(C, dt), _chunked(x, dt) * dt[..., None]
    decay = _causal(dA_cumsum[..., None] - dA_cumsum[..., None, :]).exp()
    y = (C @ B.mT * decay) @ inputs + C @ prev_states.to(C.dtype).transpose(1, 2).mT * dA_cumsum.exp()[..., None]
    y = rearrange(y, "b h c l p -> b (c l) h p")[:, : x.shape[1]]
    if D is not None:
        y = y + x * D.reshape(x.shape[2], -1)
    if z is not None:
        check_tensor("z", z, x.shape, device=x.device)
        y = y * F.silu(z.to(y.dtype))
    return y.to(x.dtype)


def ssd_minimal_discrete(
    X: Tensor, A: Tensor, B: Tensor, C: Tensor, block_len: int, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The scan of X [batch, T, H, P] with the log decays A [batch, T, H]. Returns y and the last state.

    B, C: [batch, T, H, N]. initial_states: [batch, 1, H, P, N].
    """
    check_scan_operands(X, B, C, None, None)
    check_tensor("A", A, X.shape[:3], device=X.device)
    check_positive(block_len=block_len)
    A = F.pad(A.to(state_dtype(X)), (0, 0, 0, -A.shape[1] % block_len))
    sums = rearrange(A, "b (c l) h -> b h c l", l=block_len).cumsum(-1)
    own = chunk_state(B, X, torch.ones_like(sums), sums)
    if initial_states is not None:
        check_tensor("initial_states", initial_states, (len(X), 1, *own.shape[2:]), device=X.device)
        initial_states = initial_states[:, 0].flatten(2)
    entering, final = state_passing(own.flatten(3), sums[..., -1], initial_states)
    y = chunk_scan(B, C, X, torch.ones_like(sums), sums, entering.reshape(own.shape))
    return y, final.unflatten(2, own.shape[3:]).to(X.dtype)
