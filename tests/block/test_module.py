"""The block as a torch module: parameters, initialisation and what it refuses."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from mamba2_npu import Mamba2Block, Mamba2State, backends
from mamba2_npu.nn import mixer
from tests.block.blocks import make_block, make_input, make_state
from tests.closeness import assert_identical
from tests.conftest import Target

CPU = Target("cpu", "auto")


def test_state_dict_is_that_of_mamba_ssm():
    shapes = {name: list(value.shape) for name, value in Mamba2Block(768, device="meta").state_dict().items()}
    assert shapes == {
        "in_proj.weight": [3352, 768],
        "conv1d.weight": [1792, 1, 4],
        "conv1d.bias": [1792],
        "dt_bias": [24],
        "A_log": [24],
        "D": [24],
        "norm.weight": [1536],
        "out_proj.weight": [768, 1536],
    }


@pytest.mark.parametrize("meta", [False, True])
def test_initialisation(meta):
    block = Mamba2Block(64, headdim=2, conv_init=0.01, device="meta" if meta else "cpu")
    if meta:
        assert block(torch.empty(2, 5, 64, device="meta")).shape == (2, 5, 64)
        block.to_empty(device="cpu")
        for parameter in block.parameters():
            parameter.data.fill_(torch.nan)
        block.reset_parameters()
    dt, rate = F.softplus(block.dt_bias), block.A_log.exp()
    assert 0.001 <= dt.min() < 0.002 and 0.05 < dt.max() <= 0.1
    assert 1 <= rate.min() < 2 and 15 < rate.max() <= 16
    assert (block.D == 1).all() and (block.norm.weight == 1).all() and block.conv1d.weight.abs().max() <= 0.01
    assert all(parameter.isfinite().all() for parameter in block.parameters())


def test_state_is_a_pytree_that_saves_and_detaches():
    block = make_block(CPU)
    _, state = block(make_input(block, 2, 3), state=block.init_state(2))
    assert isinstance(tree_map(torch.neg, state), Mamba2State)
    assert state.ssm.requires_grad and not any(t.requires_grad for t in state.detach())
    file = io.BytesIO()
    torch.save(state.detach(), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert isinstance(loaded, Mamba2State)
    assert_identical(loaded, state)


def test_a_copy_runs_on_its_own_weights():
    block = make_block(CPU)
    x = make_input(block, 1, 5)
    before, twin = block(x), copy.deepcopy(block)
    twin.in_proj.weight.data.mul_(2)
    assert torch.equal(block(x), before) and not torch.allclose(twin(x), before)


def test_hooks_see_each_projection_once_and_whole(monkeypatch):
    monkeypatch.setattr(mixer, "_SEGMENT_ELEMENTS", 1)
    block, seen = make_block(CPU), []
    assert mixer.segment_length(block.parts(), make_input(block, 1, 9000)) < 9000
    for module in (block.in_proj, block.out_proj):
        module.register_forward_hook(lambda module, args, output: seen.append(output.shape[:2]))
    block(make_input(block, 1, 9000))
    assert seen == [(1, 9000)] * 2


def test_memory_follows_the_real_length(monkeypatch):
    largest = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            largest.extend(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))
            return result

    x, dt, B = torch.ones(1, 10, 128, 4), torch.ones(1, 1, 256, 128), torch.ones(1, 10, 1, 4)
    with Sizes():
        backends.portable.scan_fwd(x, dt, -dt, -torch.ones(128), B, B, None, None, None)
    assert max(largest) <= dt.numel()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(d_model=16), r"headdim is 64; expected a divisor of d_ssm = 32 .* such as headdim=32"),
        (dict(d_model=64, ngroups=3), "ngroups is 3; expected a divisor of the 2 heads"),
        (dict(d_model=64, d_ssm=256), "d_ssm is 256; expected at most"),
        (dict(d_model=64, d_state=0), "d_state is 0; expected a positive integer"),
        (dict(d_model=64, expand=1.3), "expand . d_model is 83.2"),
        (dict(d_model=64, dt_limit=(1, 0)), r"dt_limit is \(1, 0\)"),
        (dict(d_model=64, A_init_range=(0, 1)), r"A_init_range is \(0, 1\)"),
        (dict(d_model=64, backend="gpu"), "backend is 'gpu'; expected one of"),
    ],
)
def test_bad_sizes(options, message):
    with pytest.raises(ValueError, match=message):
        Mamba2Block(**options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(x=torch.ones(4, 16)), r"x has shape \[4, 16\]; expected \[batch, length, 16\]"),
        (dict(x=torch.ones(1, 4, 16).double()), "x has dtype torch.float64; expected torch.float32"),
        (dict(x=torch.ones(1, 4, 16).long()), "x has dtype torch.int64"),
        (dict(x=torch.ones(1, 4, 16, device="meta")), "x is on meta; expected cpu"),
        (dict(attention_mask=torch.ones(1, 5)), r"attention_mask has shape \[1, 5\]; expected \[1, 4\]"),
        (dict(attention_mask=torch.tensor([[0, 0, -torch.inf, 0]])), "attention_mask has .*-inf.*only 0 and 1"),
        (dict(attention_mask=torch.tensor([[1, 1, 2, 2]])), "only 0 and 1"),
        (dict(seq_idx=torch.ones(4).long()), r"seq_idx has shape \[4\]; expected \[1, 4\]"),
        (dict(cu_seqlens=[0, 3]), r"cu_seqlens has \[0, 3\]; expected boundaries that rise from 0 to 4"),
        (dict(cu_seqlens=[0, 3, 2, 4]), "boundaries that rise"),
        (dict(cu_seqlens=[1, 4]), "boundaries that rise"),
        (dict(cu_seqlens=[0, 4], x=torch.ones(2, 4, 16)), "for a batch of 2; expected a batch of 1"),
        (dict(cu_seqlens=[0, 4], seq_idx=torch.ones(1, 4).long()), "both seq_idx and cu_seqlens"),
        (dict(state=torch.ones(2)), "state is a Tensor; expected a Mamba2State"),
        (
            dict(state=(torch.ones(2, 3, 48), torch.ones(2, 4, 8, 8))),
            r"state.conv has shape \[2, 3, 48\]; expected \[1, 3, 48\]",
        ),
        (dict(state=(torch.ones(1, 3, 48), torch.ones(1, 4, 8, 8).half())), "state.ssm has dtype torch.float16"),
    ],
)
def test_bad_input_is_refused_before_any_kernel(arguments, message, monkeypatch):
    monkeypatch.setattr(backends, "select", lambda *args: pytest.fail("a kernel ran"))
    with pytest.raises((ValueError, TypeError), match=message):
        make_block(CPU)(**{"x": torch.ones(1, 4, 16), **arguments})


def test_step_refuses_a_state_that_it_cannot_update_in_place():
    block, x = make_block(CPU), torch.ones(2, 16)
    with pytest.raises(ValueError, match="requires a gradient"):
        block.step(x, make_state(block, 2))
    with pytest.raises(ValueError, match="expected a contiguous tensor"):
        block.step(x, [t.expand(2, *t.shape[1:]) for t in block.init_state(1)])
    with pytest.raises(ValueError, match=r"slots has \[0, 2\]"):
        block.step(x, block.init_state(2), torch.tensor([0, 2]))


def test_a_step_on_a_state_that_a_backward_needs_is_caught():
    block = make_block(CPU)
    state = block.init_state(1)
    y, _ = block(make_input(block, 1, 3), state=state)
    block.step(torch.ones(1, 16), state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
