"""The router, the experts and LoRA on the simulated NPU: their launches, their graphs and their fallbacks."""

import copy
from importlib import import_module

import pytest
import torch
from peft import LoraConfig, get_peft_model

from mamba2_npu import Engine, ops, quantize
from mamba2_npu.backends import graph_capture
from mamba2_npu.backends.ascend import routing
from tests.ascend.standin import launches
from tests.closeness import assert_close
from tests.engine.support import WAIT
from tests.hf.tiny import close, tokens
from tests.ops.decoder.experts import EXPERTS, QUANTIZED_EXPERTS, check_experts, expert_weights
from tests.quantization.models import float_model

from .helpers import ASCEND
from .test_portable_audit import offences

WIDTH, INNER, COUNT = 256, 128, 5


def layer(bits=None, for_npu=False, rank=0, gated=True):
    """As in Granite if it is gated, and else as in Nemotron."""
    shapes = (COUNT, INNER * (1 + gated), WIDTH), (COUNT, WIDTH, INNER)
    up, down = (expert_weights(ASCEND, torch.bfloat16, "contiguous", shape, bits, rank, for_npu)[0] for shape in shapes)
    if for_npu:  # as in a bf16 model
        up, down = (each._replace(scales=each.scales.bfloat16()) for each in (up, down))
    weight = (torch.randn(COUNT, WIDTH) / 16).bfloat16().npu()
    options = {} if gated else dict(sigmoid=True, bias=torch.randn(COUNT).npu() / 9, scale=2.5)
    activation = "silu" if gated else "relu2"
    return lambda x: ops.experts(x, *ops.route(x, weight, 2, **options), up, down, activation=activation, gated=gated)


def inputs(count):
    return torch.randn(count, WIDTH).bfloat16().npu()


def launched(work, *args):
    work(*args)
    with launches.recording() as log:
        work(*args)
    assert offences(log) == set()
    return len(log)


def check_graph(step):
    x = inputs(3)
    graph = graph_capture(x.device)(lambda: step(x))
    x.copy_(inputs(3))
    assert torch.equal(graph.replay().cpu(), step(x).cpu())


def fail(monkeypatch, prefix):
    for check in routing.verdicts():
        if check.startswith(prefix):
            monkeypatch.setitem(routing.verdicts(), check, "differs")


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({}, 0),
        (dict(bits=8, for_npu=True), 0),
        (dict(bits=4, for_npu=True), 0),
        (dict(bits=4), 2),
        (dict(bits=8), 6),
        (dict(rank=2), 8),
    ],
    ids=str,
)
def test_a_layer_has_the_same_few_launches_for_any_batch_and_never_waits(options, more, gated):
    step, hidden = layer(**options, gated=gated), inputs(2)
    activation = launched(ops.activation, *((hidden, "silu", hidden) if gated else (hidden, "relu2")))
    counts = {launched(step, inputs(count)) for count in (1, 8, 64)}
    assert len(counts) == 1 and counts.pop() <= 2 + 4 + activation + more
    check_graph(step)


def test_an_adapter_has_the_same_few_launches_for_any_batch():
    down, up = torch.randn(2, WIDTH).npu(), torch.randn(2, WIDTH).npu()
    assert {launched(lambda x: ops.lora(x, down, up, x), inputs(count)) for count in (1, 70)} == {5}
    check_graph(lambda x: ops.lora(x, down, up, x))


@pytest.mark.parametrize(("failed", "options"), [("grouped_experts", dict(rank=2)), ("grouped_int4", dict(bits=4))])
def test_without_the_vendors_ops_a_few_tokens_still_make_a_graph(failed, options, monkeypatch):
    step, x = layer(**options), inputs(16)
    expected = step(x).cpu()
    fail(monkeypatch, failed)
    fail(monkeypatch, "moe_gating")
    monkeypatch.setattr(import_module("mamba2_npu.backends.portable.experts"), "_COPIED_ELEMENTS", 9 * WIDTH * WIDTH)
    with launches.recording() as log:
        y = step(x)
    assert offences(log) == set() and not any("grouped" in each.name or "moe" in each.name for each in log)
    assert max(torch.Size(shape).numel() for each in log for shape, _ in each.outputs) <= 9 * WIDTH * WIDTH
    assert_close(y, expected.double(), torch.bfloat16, times=4)
    check_graph(step)


@pytest.mark.parametrize("name", ["one-busy-expert", "int8-one-busy-expert", "int4-long-groups", "int8-long-groups"])
def test_the_fallbacks_are_right(name, monkeypatch):
    fail(monkeypatch, "grouped")
    check_experts(ASCEND, torch.float16, "sliced", **(EXPERTS | QUANTIZED_EXPERTS)[name])


def test_the_sizes_for_which_an_older_torch_npu_counts_in_int32():
    check_experts(ASCEND, torch.float16, "contiguous", tokens=3, count=128, width=2048, inner=1)


@pytest.mark.parametrize("kind", [None, "int8", "int4"])
@pytest.mark.parametrize("name", ["granite", "nemotron_h"])
@torch.no_grad()
def test_transformers_own_experts_run(name, kind):
    model, ids = float_model(name), tokens(1, 4)
    model = model if kind is None else quantize(model, kind)
    close(copy.deepcopy(model).npu()(ids.npu()).logits.cpu(), model(ids).logits, 2e-3)


@pytest.mark.parametrize(
    ("name", "kind", "changes", "stacks"),
    [
        ("granite", "int8", {}, ["experts.gate_up_proj"]),
        ("nemotron_h", "int4-npu", dict(moe_latent_size=128), ["experts.up_proj", "experts.down_proj"]),
    ],
)
def test_the_engine_captures_quantised_experts_with_adapters(name, kind, changes, stacks):
    model = float_model(name, **changes).half()
    config = LoraConfig(r=2, target_modules=["in_proj"], target_parameters=stacks, init_lora_weights=False)
    model, answers = get_peft_model(quantize(model, kind), config).eval(), []
    for device in ("cpu", "npu"):
        with Engine(model.to(device), frozen=True, max_batch=1, cache_bytes=0) as engine:
            answers.append(engine.submit([3, 1, 4], max_new_tokens=3).result(WAIT))
            assert device == "cpu" or engine.status().graph_batch_sizes == (1,)
    assert answers[0] == answers[1]
