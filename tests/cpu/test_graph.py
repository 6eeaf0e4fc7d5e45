"""A captured step gives what running it would, or is refused."""

import gc

import pytest
import torch
import torch.nn.functional as F

from mamba2_npu import ops
from mamba2_npu.backends.cpu.graph import CannotCapture, CpuGraph, uncaptured


def test_replays_follow_their_inputs_through_kernels_torchs_ops_and_python():
    x, weight = torch.zeros(3, 40), torch.randn(40, 40)

    def step():
        hidden = x
        for _ in range(4):  # later rounds reuse the memory of earlier ones
            doubled = ops.linear(hidden, weight * 0.1).mul_(2)  # of a temporary, which only the graph keeps
            mixed = torch.cat([-doubled[:, 20:], doubled[:, :20].cos()], -1).add(hidden, alpha=3)
            hidden = uncaptured(lambda rows: rows * float(rows.max() > 5), F.silu(mixed.T).T) + ops.gated_norm(x, x)
        return hidden

    graph = CpuGraph(step)
    gc.collect()
    for scale in (0.1, 4):
        x.copy_(torch.randn(3, 40) * scale)
        torch.testing.assert_close(graph.replay(), step(), rtol=1e-4, atol=1e-4)


def test_tensors_of_inference_mode_are_copied_anew_by_each_replay():
    with torch.inference_mode():
        x = torch.zeros(3, 4)
        graph = CpuGraph(lambda: x.T.reshape(-1).to(torch.bfloat16))
        x.normal_()
        assert torch.equal(graph.replay(), x.T.reshape(-1).bfloat16())


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * (x + 1).tolist()[0],
        lambda x: x * (x + 1).numpy()[0],
        lambda x: x if (x > 0).all() else -x,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.mul_(2),
        lambda x: (x + 1).clamp_(0, 1),
    ],
)
def test_what_a_replay_would_get_wrong_is_refused_and_changes_nothing(step):
    x = torch.ones(4)
    with pytest.raises(CannotCapture):
        CpuGraph(lambda: step(x))
    assert x.tolist() == [1] * 4
