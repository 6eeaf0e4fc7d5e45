"""Whatever a user does to a submodule takes effect."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from mamba2_npu import Mamba2Block
from mamba2_npu.backends.cpu import extension
from mamba2_npu.nn import reference
from tests.block.blocks import make_block, make_input, make_state
from tests.closeness import assert_close, with_gradients
from tests.conftest import Target
from tests.hf.tiny import tiny_model, tokens, uncached_greedy
from tests.ops.samples import random_documents

CHANGES = {
    "prune": lambda module: prune.l1_unstructured(module, "weight", 0.3),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrized weight_norm": parametrizations.weight_norm,
    "parametrized spectral_norm": parametrizations.spectral_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["in_proj", "conv1d", "norm", "out_proj"])
def test_a_weight_that_a_hook_computes_is_never_stale(name, change):
    block = make_block(Target("cpu", "auto"))
    twin, module, x = copy.deepcopy(block), getattr(block, name), make_input(block, 2, 9)
    CHANGES[change](module)
    block.eval()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(torch.rand_like(parameter) + 0.5)
    y = block(x)
    assert all(gradient.any() for gradient in torch.autograd.grad(y.square().sum(), [*module.parameters()]))
    getattr(twin, name).load_state_dict({key: getattr(module, key) for key in getattr(twin, name).state_dict()})
    assert_close([y, block.step(x[:, 0], block.init_state(2))], [twin(x), twin(x)[:, 0]])
    assert not torch.allclose(y, make_block(Target("cpu", "auto"))(x))


@pytest.mark.parametrize("d_conv", [1, 4])
@pytest.mark.parametrize("with_state", [False, True])
def test_a_hooked_convolution_keeps_masks_documents_and_states(target, d_conv, with_state):
    block = make_block(target, d_conv=d_conv, bias=True)
    twin = copy.deepcopy(block)
    block.conv1d.register_forward_hook(lambda module, args, output: 2 * output)
    with torch.no_grad():
        twin.conv1d.weight *= 2
        twin.conv1d.bias *= 2
    x, mask, ids = make_input(block, 3, 21), torch.rand(3, 21) < 0.7, random_documents(3, 21)
    mask[2] = False
    state = make_state(block, 3) if with_state else None
    expected = reference.forward(twin, x, mask, ids, state)
    actual, inputs = block(x, mask.to(x.device), ids.to(x.device), state=state), [x, *(state or ())]
    assert_close(with_gradients(actual, inputs), with_gradients(expected if with_state else expected[0], inputs))

    pool, slots = make_state(block, 3).detach(), torch.tensor([2, -1, 0]).to(x.device)
    other = pool.clone()
    assert_close([block.step(x[:, 0], pool, slots)[::2], pool], [twin.step(x[:, 0], other, slots)[::2], other])


def test_generate_calls_a_hook_on_the_convolution():
    model, row = tiny_model(), tokens(5)
    before = uncached_greedy(model, row, 6)
    model.backbone.layers[0].mixer.conv1d.register_forward_pre_hook(lambda module, args: -args[0])
    assert (
        model.generate(row[None], max_new_tokens=6)[0, 5:].tolist()
        == uncached_greedy(model, row, 6).tolist()
        != before.tolist()
    )


def test_a_convolution_that_is_not_causal_is_refused():
    block = make_block(Target("cpu", "auto"))
    block.conv1d.dilation = (2,)
    with pytest.raises(ValueError, match="conv1d gave 6 steps for 6; expected 3 more"):
        block(make_input(block, 1, 6))


def test_a_wrapped_projection_still_runs_on_our_gemm(monkeypatch):
    block, names, run = make_block(Target("cpu", "cpu")), [], extension.run
    block.in_proj = nn.Sequential(block.in_proj)
    monkeypatch.setattr(extension, "run", lambda name, *args: run(name, *args) or names.append(name))
    block(make_input(block, 1, 3))
    assert names.count("linear_fwd") == 2


def test_a_sparse_projection_and_numpy_s_integers():
    block, x = (
        Mamba2Block(np.int64(16), np.int32(8), headdim=np.int64(8), chunk_size=np.int64(4)),
        torch.randn(1, 5, 16),
    )
    expected = block(x)
    block.in_proj.weight = nn.Parameter(block.in_proj.weight.detach().to_sparse())
    assert_close(block(x), expected)
