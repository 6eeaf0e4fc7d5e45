"""With any axes empty, an op gives what plain torch gives or raises a clear error. It never kills the process."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from mamba2_npu import ops
from tests.closeness import assert_close, with_gradients

# Each op's tensors, with a letter for each axis.
CALLS = {
    "linear": (ops.linear, dict(x="bti", weight="oi", bias="o")),
    "gated_norm": (ops.gated_norm, dict(x="btw", z="btw", weight="w")),
    "causal_conv": (ops.causal_conv, dict(x="btw", weight="wk", bias="w")),
    "chunk_cumsum": (ops.chunk_cumsum, dict(A="h", dt="bclh", dt_bias="h")),
    "ssd": (ops.ssd, dict(x="bthp", dt="bth", A="h", B="btgn", C="btgn", D="h", dt_bias="h", state="bhpn")),
    "scan": (ops.scan, dict(x="bthp", dt="bclh", dacs="bclh", A="h", B="btgn", C="btgn")),
    "selective_scan": (ops.selective_scan, dict(x="btw", dt="btw", A="wn", B="btgn", C="btgn", D="w", state="bwn")),
    "step": (
        ops.step,
        dict(
            xBC="bW",
            dt="bh",
            conv_state="bkW",
            ssm_state="bhpn",
            conv_weight="WK",
            conv_bias="W",
            A_log="h",
            dt_bias="h",
        ),
    ),
}


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=60)
@given(data=st.data())
def test_empty_axes(target, name, data):
    op, axes = CALLS[name]
    letters = sorted(set("".join(axes.values())) - set("WK"))
    empty = data.draw(st.sets(st.sampled_from(letters), min_size=1, max_size=2))
    sizes = {letter: 0 if letter in empty else 2 for letter in letters}
    if name == "step":
        sizes |= {"W": sizes["h"] * sizes["p"] + 2 * sizes["n"], "K": sizes["k"] + 1}
    values = {key: torch.rand([sizes[letter] for letter in shape]) for key, shape in axes.items()}

    def run(device, backend, dtype):
        inputs = {
            key: value.to(dtype, copy=True).to(device).requires_grad_(name != "step") for key, value in values.items()
        }
        outputs = op(**inputs, backend=backend)
        return with_gradients(outputs, inputs) if tree_leaves(outputs)[0].requires_grad else outputs

    try:
        expected = run("cpu", "portable", torch.float64)
    except ValueError as error:
        assert "expected" in str(error)
        with pytest.raises(ValueError, match="expected"):
            run(*target, torch.float32)
    else:
        assert_close(run(*target, torch.float32), expected)
