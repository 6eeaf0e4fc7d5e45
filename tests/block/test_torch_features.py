"""Compile, export, autocast and activation checkpointing."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from mamba2_npu.nn import reference
from tests.block.blocks import make_block, make_input, make_state
from tests.closeness import assert_close, assert_identical, with_gradients
from tests.ops.samples import random_documents


def check_one_graph(block, compiler, extras):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
    for length in (37, 2, 32, 64, 65, 200):
        x = make_input(block, 1 if extras == "cu_seqlens" else 5, length)
        arguments = {}
        if extras == "all":
            mask, seq_idx = torch.rand(5, length) < 0.8, random_documents(5, length)
            arguments = dict(
                attention_mask=mask.long().to(x.device), seq_idx=seq_idx.to(x.device), state=make_state(block, 5)
            )
        elif extras == "cu_seqlens":
            arguments = dict(cu_seqlens=torch.tensor([0, 1, length]).to(x.device))
        inputs = [x, *block.parameters(), *arguments.get("state", ())]
        assert_close(with_gradients(compiled(x, **arguments), inputs), with_gradients(block(x, **arguments), inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("extras", ["none", "all", "cu_seqlens"])
@pytest.mark.slow
def test_one_graph_for_all_lengths(target, extras):
    check_one_graph(make_block(target), "aot_eager", extras)


@pytest.mark.parametrize("how", ["compile", "export"])
def test_a_traced_block_keeps_documents_apart_across_calls(target, how):
    torch._dynamo.reset()
    block = make_block(target)
    x, ids = make_input(block, 2, 4), torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0]]).to(target.device)
    arguments = {"seq_idx": ids, "state": block(x, seq_idx=ids, state=block.init_state(2))[1].detach()}
    if how == "compile":
        traced = torch.compile(block, backend="eager", fullgraph=True)
    else:
        traced = torch.export.export(block, (x,), arguments).module()
    assert_close(traced(x, **arguments), reference.forward(block, x, **arguments))


def test_compiled_step(target):
    torch._dynamo.reset()
    block = make_block(target)
    x, state, slots = (
        make_input(block, 2, 1)[:, 0].detach(),
        make_state(block, 3).detach(),
        torch.tensor([2, 0]).to(target.device),
    )
    twin = state.clone()
    compiled = torch.compile(block.step, backend="aot_eager", fullgraph=True)
    assert_close([compiled(x, state, slots), state], [block.step(x, twin, slots), twin])


@pytest.mark.slow
def test_export_keeps_any_length_and_the_gradients(target):
    block = make_block(target)
    shapes = {"x": {1: torch.export.Dim("length", min=2, max=2**20)}, "state": [None, None]}
    program = torch.export.export(
        block, (make_input(block, 2, 9),), {"state": block.init_state(2)}, dynamic_shapes=shapes
    )
    if target.device == "cpu":
        file = io.BytesIO()
        torch.export.save(program, file)
        program = torch.export.load(file)
    x, state = make_input(block, 2, 100), make_state(block, 2)
    expected = with_gradients(block(x, state=state), [x, *state])
    assert_close(with_gradients(program.module()(x, state=state), [x, *state]), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_keeps_the_state_in_fp32(target, dtype):
    block = make_block(target)
    x, first = make_input(block, 2, 40), make_state(block, 2)
    inputs = [x, *block.parameters()]
    with torch.autocast(target.device, dtype):
        y, state = block(x, state=first)
        stepped = block.step(x[:, 0], first.detach().clone())
    assert (y.dtype, stepped.dtype, state.ssm.dtype, state.conv.dtype) == (dtype, dtype, torch.float32, torch.float32)
    assert_close(with_gradients((y, state), inputs), with_gradients(block(x, state=first), inputs), dtype, times=2)
    assert_close(stepped, y[:, 0], dtype)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, reentrant):
    block = make_block(target)
    x, gradients = make_input(block, 2, 40), []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        block.zero_grad()
        x.grad = None
        run(x).square().sum().backward()
        gradients.append([x.grad, *(parameter.grad for parameter in block.parameters())])
    assert_identical(*gradients)


def test_inference_mode(target):
    block = make_block(target)
    x = make_input(block, 2, 4)
    with torch.inference_mode():
        _, state = block(x[:, :3], state=block.init_state(2))
        last = block.step(x[:, 3], state)
    assert_close(last, block(x)[:, 3])
