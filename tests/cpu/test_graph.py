"""A captured step gives what running it would, or is refused."""

import gc

import pytest
import torch

from mamba2_npu import ops
from mamba2_npu.backends.cpu import linear
from mamba2_npu.backends.cpu.graph import CpuGraph
from mamba2_npu.backends.graphs import CannotCapture


def test_replays_follow_their_inputs():
    x, weight = torch.zeros(3, 40), torch.randn(80, 40)

    def step():
        hidden = x
        for _ in range(4):  # later rounds reuse the memory of earlier ones
            gate, value = ops.linear(hidden, weight * 0.1).chunk(2, 1)  # of a temporary, which only the graph keeps
            hidden = ops.add_rms_norm(ops.activation(gate, "silu", value), hidden, weight[0])[0]
        return hidden

    graph = CpuGraph(step)
    gc.collect()
    for scale in (0.1, 4):
        x.copy_(torch.randn(3, 40) * scale)
        assert torch.equal(graph.replay(), step())


def test_capturing_changes_no_state():
    x, state, weight = torch.ones(2, 4), torch.zeros(1, 3, 4), torch.ones(4, 4)
    sequences = {"cu_seqlens": torch.tensor([0, 2]).int(), "slots": torch.tensor([0]).int()}
    graph = CpuGraph(lambda: ops.causal_conv_varlen(x, state, weight, **sequences))
    assert not state.any()
    graph.replay()
    assert state.sum() == 8


def test_a_call_that_would_go_to_torch_is_refused(monkeypatch):
    x = torch.ones(30, 4)
    monkeypatch.setattr(linear, "torch_is_tuned", lambda x: True)
    for step in (
        lambda: ops.activation(x.double(), "relu"),
        lambda: ops.activation(x, "relu", backend="portable"),
        lambda: ops.linear(x, x),
    ):
        with pytest.raises(CannotCapture):
            CpuGraph(step)
