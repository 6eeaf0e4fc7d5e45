"""What the ops refuse, and how they say so."""

import pytest
import torch

from mamba2_npu import ops
from tests.conftest import Target
from tests.ops import samples


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("chunk_cumsum", dict(dt=torch.ones(2, 3, 3)), r"dt has shape \[2, 3, 3\]; expected \[batch, chunks"),
        ("chunk_cumsum", dict(A=torch.ones(4)), r"A has shape \[4\]; expected \[3\]"),
        ("chunk_cumsum", dict(A=torch.ones(3, dtype=torch.int64)), "A has dtype torch.int64; expected torch.float32"),
        ("chunk_cumsum", dict(dt_bias=torch.ones(3, device="meta")), "dt_bias is on meta; expected cpu"),
        ("chunk_cumsum", dict(dt_bias=0.5), "dt_bias is a float; expected a tensor"),
        ("chunk_cumsum", dict(dt_mask=torch.ones(2, 1)), r"dt_mask has shape \[1, 1, 2, 1\]; expected \[1, 1, 5, 1\]"),
        ("chunk_cumsum", dict(dt_limit=(2, 1)), r"dt_limit is \(2, 1\)"),
        ("causal_conv", dict(weight=torch.ones(5, 1, 4)), r"weight has shape \[5, 1, 4\]; expected \[5, taps\]"),
        ("causal_conv", dict(state=torch.ones(2, 4, 5)), r"state has shape \[2, 4, 5\]; expected \[2, 3, 5\]"),
        ("causal_conv", dict(lengths=torch.tensor([3, 10])), r"lengths has \[3, 10\]"),
        ("causal_conv", dict(lengths=torch.tensor([3, 2**32])), r"lengths has \[3, 4294967296\]"),
        ("causal_conv", dict(seq_idx=torch.ones(2, 9)), "seq_idx has dtype torch.float32"),
        (
            "ssd",
            dict(B=torch.ones(1, 7, 3, 3), C=torch.ones(1, 7, 3, 3)),
            "B has 3 groups; expected a divisor of the 2",
        ),
        ("ssd", dict(C=torch.ones(1, 7, 2, 3).half()), "C has dtype torch.float16; expected torch.float32"),
        ("ssd", dict(D=torch.ones(2, 3)), r"D has shape \[2, 3\]; expected \[2, 2\]"),
        ("ssd", dict(chunk_size=0), "chunk_size is 0"),
        ("gated_norm", dict(group_size=4), "group_size is 4; expected a divisor of the 6"),
        ("gated_norm", dict(z=None, weight=None), "both None"),
        ("linear", dict(x=torch.ones(3, 6)), r"x has shape \[3, 6\]; expected \[..., 5\]"),
        ("linear", dict(x=torch.ones(3, 5).half()), "x has dtype torch.float16; expected torch.float32"),
    ],
)
def test_refused(name, change, message):
    sample = samples.SMALL[name]()
    with pytest.raises((ValueError, TypeError), match=message):
        sample.op(**{**sample.tensors, **sample.options, **change})


def test_scan_needs_a_step_size_for_every_token():
    x, B, dt = torch.ones(1, 9, 2, 3), torch.ones(1, 9, 1, 4), torch.ones(1, 2, 4, 2)
    with pytest.raises(ValueError, match="2 chunks of 4 steps; expected at least 9"):
        ops.scan(x, dt, dt, -torch.ones(2), B, B)


@pytest.mark.parametrize("slots", [[1, 1, 2], [0, 1, -2]])
def test_step_refuses_shared_or_missing_slots(slots):
    with pytest.raises(ValueError, match="expected distinct rows of the state"):
        samples.check_step(Target("cpu", "auto"), slots=slots)
