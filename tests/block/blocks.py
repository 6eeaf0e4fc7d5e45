"""Small blocks and inputs."""

import torch

from mamba2_npu import Mamba2Block, Mamba2State
from mamba2_npu.nn import reference
from tests.closeness import assert_close, with_gradients


def make_block(target, d_model=16, dtype=torch.float32, **options):
    """A block whose every parameter matters, and whose state lasts long enough to show."""
    options = dict(d_state=8, headdim=8, A_init_range=(0.2, 2), dt_min=0.02, dt_max=0.3) | options
    block = Mamba2Block(d_model, backend=target.backend, **options)
    with torch.no_grad():
        for name, parameter in block.named_parameters():
            if name in ("D", "norm.weight"):
                parameter.uniform_(0.5, 1.5)
    return block.to(dtype).to(target.device)


def make_input(block, batch, length):
    return torch.randn(batch, length, block.d_model).to(block.A_log.dtype).to(block.A_log.device).requires_grad_()


def make_state(block, batch):
    zeros = block.init_state(batch)
    return Mamba2State(*(torch.randn(t.shape, dtype=t.dtype).to(t.device).requires_grad_() for t in zeros))


def check_against_recurrence(block, x, mask=None, seq_idx=None, state=None, times=1):
    inputs = [x, *block.parameters(), *(state or ())]
    expected = reference.forward(block, x, mask, seq_idx, state)
    mask, seq_idx = (None if value is None else value.to(x.device) for value in (mask, seq_idx))
    actual = block(x, attention_mask=mask, seq_idx=seq_idx, state=state)
    expected = expected[0] if state is None else expected
    assert_close(with_gradients(actual, inputs), with_gradients(expected, inputs), x.dtype, times=times)
