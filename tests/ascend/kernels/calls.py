"""One call of each launcher, at any size, for the tests that hold for every kernel."""

import functools
from typing import NamedTuple

import torch

from mamba2_npu.backends import CHUNK_LENGTH, ascend
from mamba2_npu.backends.ascend import causal_conv, cube_conv, fused_scan, gated_norm, padding, pointwise, scan
from mamba2_npu.backends.ascend.decoder import attention, race, rope, router
from mamba2_npu.backends.ascend.sequences import Sequences
from mamba2_npu.backends.ascend.step import convolve


class Sizes(NamedTuple):
    batch: int
    length: int
    heads: int
    headdim: int
    d_state: int
    groups: int
    chunk_length: int = CHUNK_LENGTH["npu"]


def launcher_calls(sizes, dtype, new=torch.rand, packed=False):
    """{name: function without arguments}. `new(*shape, dtype=)` makes each floating-point input.

    The fused scan and the cube cores' convolution are among them if they take these sizes.
    """
    batch, length, heads, headdim, d_state, groups, chunk_length = sizes
    inner = heads * headdim
    width = inner + 2 * groups * d_state
    activation, fp32 = functools.partial(new, dtype=dtype), functools.partial(new, dtype=torch.float32)
    seq_idx = (torch.arange(length, dtype=torch.int32) // 37).repeat(batch, 1) if packed else None
    per_head = -torch.ones(heads)

    steps = fp32(batch, -(-length // chunk_length), chunk_length, heads)
    cumsum = (per_head, activation(*steps.shape), per_head, steps if packed else None, 0.0, 1e7)

    xBC, weight, conv_state = activation(batch, length, width), activation(width, 4), fp32(batch, 3, width)
    conv = (xBC, weight, activation(width), conv_state, seq_idx, None, True)

    x, B, C = xBC.split([inner, groups * d_state, groups * d_state], dim=2)
    by_head, B, C = x.unflatten(2, (heads, -1)), B.unflatten(2, (groups, -1)), C.unflatten(2, (groups, -1))
    ssm_state = fp32(batch, heads, headdim, d_state)
    ssd = (by_head, steps, steps, per_head, B, C, per_head, ssm_state, seq_idx)

    few = B[..., :16]  # Mamba-1's d_state
    decays, first = fp32(inner, few.shape[3]), fp32(batch, inner, few.shape[3])
    selective = (x, x, decays, few, few, activation(inner), x, activation(inner), first, seq_idx, seq_idx, True)

    rows = x.flatten(0, 1)
    norm = (rows, rows, activation(inner), 1e-5, inner // groups, False)
    gate = (rows, rows, None, *norm[3:])
    token = (xBC[:, 0], activation(batch, heads), conv_state, ssm_state, weight, None, *[per_head] * 3, None, 0.0, 1e7)

    bounds = torch.arange(batch + 1, dtype=torch.int32)
    sequences = Sequences(ssm_state, len(rows), bounds * (length - 1), bounds[:-1], longest=length)

    def kept():
        return [new(*room.shape, dtype=room.dtype) for room in fused_scan.new_kept(by_head.to("meta"), ssd[4])]

    fused = {
        "fused_scan_fwd": lambda: fused_scan.fused_scan_fwd(*ssd),
        "fused_scan_bwd": lambda: fused_scan.fused_scan_bwd(by_head, ssm_state, *ssd, *kept()),
    }
    cube = {
        "cube_conv_fwd": lambda: cube_conv.cube_conv_fwd(*conv),
        "cube_conv_bwd": lambda: cube_conv.cube_conv_bwd(xBC, None, *conv[:3], None, *conv[4:]),
    }
    return {
        **(cube if cube_conv.refusal("cube_conv_fwd", conv) is None else {}),
        **(fused if fused_scan.refusal("fused_scan_fwd", ssd) is None else {}),
        "chunk_cumsum_fwd": lambda: ascend.chunk_cumsum_fwd(*cumsum),
        "chunk_cumsum_bwd": lambda: ascend.chunk_cumsum_bwd(steps, steps, None, *cumsum),
        "causal_conv_fwd": lambda: causal_conv.causal_conv_fwd(*conv),
        "causal_conv_bwd": lambda: causal_conv.causal_conv_bwd(xBC, conv_state, *conv),
        "scan_fwd": lambda: scan.scan_fwd(*ssd),
        "scan_bwd": lambda: scan.scan_bwd(by_head, ssm_state, *ssd),
        "selective_scan_fwd": lambda: ascend.selective_scan_fwd(*selective),
        "selective_scan_bwd": lambda: ascend.selective_scan_bwd(x, first, *selective),
        "gated_norm_fwd": lambda: gated_norm.gated_norm_fwd(*norm),
        "gated_norm_bwd": lambda: gated_norm.gated_norm_bwd(rows, *norm),
        "gate_fwd": lambda: gated_norm.gated_norm_fwd(*gate),
        "gate_bwd": lambda: gated_norm.gated_norm_bwd(rows, *gate),
        "add_rms_norm": lambda: gated_norm.add_two_rms_norm(rows, 0.5, rows, 2.0, rows, norm[2], 1e-5, False, False),
        "scaled_add": lambda: pointwise.scaled_add(rows, 0.5, norm[2], rows, dtype),
        "activation": lambda: pointwise.activation(rows, rows, 0, 0.5),
        "activation_bwd": lambda: pointwise.activation_bwd(rows, rows, rows, 0, 0.5),
        "padding": lambda: padding.Chunks(sequences, chunk_length).take(rows),
        "varlen_conv": lambda: convolve(
            xBC.flatten(0, 1), weight, None, True, sequences._replace(state=conv_state), new(len(rows), len(weight))
        ),
        "step": lambda: ascend.step(*token),
    }


def choose():
    """The router's two halves and the sampler's race."""
    router.chosen_softmax(router.vector_product(*torch.rand(2, 3, 70, dtype=torch.bfloat16)), 2, 1.0)
    race.race(-torch.rand(3, 4200), -torch.ones(3, 1), torch.rand(3, 273) + 0.1)


def attend_and_turn():
    """RoPE and paged attention. On one block, every ring's buffers are used again."""
    integers = functools.partial(torch.tensor, dtype=torch.int32)
    tables = torch.arange(10, dtype=torch.int32).view(2, 5)
    decodes, prompts = (integers([530, 3]), integers([0, 1, 2])), (integers([520, 3]), integers([0, 10, 12]))
    for dtype in (torch.bfloat16, torch.float16):
        query, key, value = torch.rand(12, 35, 16, dtype=dtype).split([33, 1, 1], dim=1)
        caches = torch.rand(2, 10, 1, 128, 16, dtype=dtype)
        attention.paged_attention(query[:3], key[:3], value[:3], *caches, tables, *decodes, 1.0, 2, 1)
        attention.paged_attention(query[:, :1], key, value, *caches, tables, *prompts, 1.0, 0, 10)
    rope.rope(query, key, torch.arange(12, dtype=torch.int32), torch.rand(4), 1.0, False)
