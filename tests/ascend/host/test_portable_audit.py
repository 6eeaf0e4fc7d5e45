"""What the portable back end sends to an NPU: nothing that leaves its AI cores, and nothing that the host waits for."""

import pytest
import torch

from tests.ascend.standin import launches
from tests.block.blocks import make_block, make_input, make_state
from tests.conftest import Target
from tests.hf.tiny import tiny_model, tokens
from tests.ops.samples import random_documents

PORTABLE = Target("npu", "portable")


def offences(log):
    found = set()
    for launch in log:
        tensors = [*launch.inputs, *launch.outputs]
        dtypes = {dtype for _, dtype in tensors}
        faults = {
            "fp64": torch.float64 in dtypes,
            "int64 cumsum": "cumsum" in launch.name and torch.int64 in dtypes,
            "rank above 8": any(len(shape) > 8 for shape, _ in tensors),
            "read-back": launch.reads_back,
        }
        found |= {(fault, launch.name) for fault, present in faults.items() if present}
    return found


def test_the_audit_sees_each_offence():
    x, doubles = torch.ones(4).npu(), torch.empty(4, dtype=torch.float64, device="npu")
    with launches.recording() as log:
        doubles.exp(), (x > 0).cumsum(0), x.view([1] * 8 + [4]).neg(), x.sum().item(), x.cpu(), x[x > 0], x.nonzero()
    faults = [fault for fault, _ in offences(log)]
    assert sorted(faults) == ["fp64", "int64 cumsum", "rank above 8", *["read-back"] * 4]


@pytest.mark.parametrize("backend", ["portable", "ascend"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("extras", ["none", "mask", "all", "cu_seqlens"])
def test_forward_and_backward(backend, dtype, extras):
    block = make_block(Target("npu", backend), dtype=dtype, ngroups=2)
    x = make_input(block, 1 if extras == "cu_seqlens" else 2, 70)
    mask = dict(attention_mask=(torch.rand(2, 70) < 0.8).long().npu())
    arguments = {
        "none": {},
        "mask": mask,
        "all": dict(mask, seq_idx=random_documents(2, 70).npu(), state=make_state(block, 2)),
        "cu_seqlens": dict(cu_seqlens=torch.tensor([0, 9, 70]).npu()),
    }[extras]
    with launches.recording() as log:
        y = block(x, **arguments)
        (y[0] if extras == "all" else y).sum().backward()
    assert len(log) > 20 and offences(log) == set()


@pytest.mark.parametrize("slots", [None, [2, -1, 0]])
def test_step(slots):
    block = make_block(PORTABLE, dtype=torch.bfloat16)
    x, state = make_input(block, 3, 1)[:, 0], block.init_state(3)
    slots = slots and torch.tensor(slots, dtype=torch.int32).npu()
    with launches.recording() as log, torch.no_grad():
        block.step(x, state, slots)
    assert len(log) > 10 and offences(log) == set()


def test_the_language_model():
    model, ids = tiny_model(backend="portable").npu(), tokens(2, 9, device="npu")
    mask, positions = torch.ones_like(ids), (torch.arange(9) % 5).expand(2, 9).npu()
    with launches.recording() as log, torch.no_grad():
        model(ids, position_ids=positions, use_cache=False)
        cache = model(ids, attention_mask=mask, use_cache=True).cache_params
        model(ids[:, :1], cache_params=cache, use_cache=True)
    assert len(log) > 100 and offences(log) == set()
