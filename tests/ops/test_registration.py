"""Schemas, fake kernels and autograd registration, and the choice of back end."""

import subprocess
import sys
from importlib import import_module

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mamba2_npu import ops
from tests.conftest import Target
from tests.ops import samples

OPS = {
    "chunk_cumsum": "chunk_cumsum",
    "causal_conv": "causal_conv",
    "scan": "ssd",
    "selective_scan": "selective_scan",
    "gated_norm": "gated_norm",
    "linear": "linear",
}


def recorded_call(monkeypatch, name, attribute, run):
    """The torch.library op that `run` reaches through this attribute of the op's module, and its arguments."""
    module, calls = import_module(f"mamba2_npu.ops.{name}"), []
    op = getattr(module, attribute)
    with monkeypatch.context() as patch:
        patch.setattr(module, attribute, lambda *args: calls.append(args) or op(*args))
        run()
    return op, tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), calls[0])


@pytest.mark.parametrize("attribute", ["_op", "_backward"])
@pytest.mark.parametrize("name", OPS)
def test_opcheck(target, name, attribute, monkeypatch):
    sample = samples.SMALL[OPS[name]]()

    def run():
        outputs = sample.call(target, sample.inputs(target.device, torch.float32, "sliced"))
        sum(output.sum() for output in tree_leaves(outputs)).backward()

    op, args = recorded_call(monkeypatch, name, attribute, run)
    if attribute == "_backward":
        args = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
    # torch's check of the autograd registration knows only its own devices.
    checks = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
    checks += ["test_autograd_registration"] if target.device in ("cpu", "cuda") else []
    assert set(torch.library.opcheck(op, args, test_utils=checks).values()) == {"SUCCESS"}


def test_opcheck_of_the_step(target, monkeypatch):
    op, args = recorded_call(monkeypatch, "step", "_op", lambda: samples.check_step(target, slots=[4, 0, 2]))
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", samples.SMALL)
def test_meta_outputs_are_like_the_real_ones(target, name):
    sample = samples.SMALL[name]()
    real, meta = (
        tree_leaves(sample.call(where, sample.inputs(where.device, torch.bfloat16)))
        for where in (target, Target("meta", "auto"))
    )
    assert [(t.shape, t.dtype, t.stride()) for t in meta] == [(t.shape, t.dtype, t.stride()) for t in real]


def test_a_named_back_end_never_falls_back():
    x = torch.randn(2, 4, dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r"backend='cpu' cannot run gated_norm_fwd: .*float64"):
        ops.gated_norm(x, x, backend="cpu")
    with pytest.raises(RuntimeError, match=r"backend='ascend' cannot run .* 'cpu' device"):
        ops.gated_norm(x, x, backend="ascend")
    assert ops.gated_norm(x, x, backend="auto").dtype == torch.float64


def test_the_environment_sets_the_default_back_end(monkeypatch):
    x = torch.randn(2, 4)
    monkeypatch.setenv("MAMBA2_NPU_BACKEND", "ascend")
    with pytest.raises(RuntimeError, match="backend='ascend'"):
        ops.gated_norm(x, x)
    monkeypatch.setenv("MAMBA2_NPU_BACKEND", "npu")
    with pytest.raises(ValueError, match="MAMBA2_NPU_BACKEND is 'npu'; expected one of auto, portable, cpu, ascend"):
        ops.gated_norm(x, x)


@pytest.mark.slow
def test_the_block_imports_neither_transformers_nor_torch_npu():
    script = (
        "import sys, torch; before = set(sys.modules); from mamba2_npu import Mamba2Block;"
        "Mamba2Block(32)(torch.ones(1, 3, 32)).sum().backward();"
        "print(sorted({'transformers', 'torch_npu', 'torch._dynamo'} & (set(sys.modules) - before)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
