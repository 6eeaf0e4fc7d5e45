"""The experts' gradients on the simulated NPU: their values, their launches, and that the host never waits."""

import copy
from itertools import dropwhile

import pytest
import torch
from peft import LoraConfig, get_peft_model

from mamba2_npu import convert, ops, quantize
from mamba2_npu.backends.ascend import checks
from tests.ascend.standin import launches
from tests.closeness import assert_close, with_gradients
from tests.hf.tiny import tokens
from tests.ops.decoder.experts import expert_weights
from tests.ops.decoder.rows import ACTIVATIONS
from tests.quantization.models import float_model

from .helpers import ASCEND
from .test_experts import fail
from .test_portable_audit import offences

WIDTH, INNER = 256, 160  # so that some quantised stacks are filled up


class Layer:
    """The last expert is idle. Float weights are trained unless there is an adapter."""

    def __init__(self, dtype, bits=None, rank=0, for_npu=False, activation="silu", count=5, length=9, top_k=2):
        self.activation, self.gated = activation, activation != "relu2"
        shapes = (count, INNER * (1 + self.gated), WIDTH), (count, WIDTH, INNER)
        made = [expert_weights(ASCEND, dtype, "contiguous", shape, bits, rank, for_npu) for shape in shapes]
        self.stacks, self.merged = zip(*made, strict=True)
        self.ids = torch.rand(length, count - 1).topk(top_k).indices.int().npu()
        self.inputs = [torch.randn(length, WIDTH).to(dtype).npu(), torch.rand(length, top_k).npu()]
        self.trained = slice(2, 4) if rank else slice(0 if bits else 1)
        self.inputs += [each for stack in self.stacks for each in stack[self.trained]]
        for each in self.inputs:
            each.requires_grad_()

    def __call__(self):
        return ops.experts(*self.inputs[:2], self.ids, *self.stacks, activation=self.activation, gated=self.gated)

    def exact(self):
        """The result and its inputs, in fp64."""
        x, weights, *trained = inputs = [each.detach().cpu().double().requires_grad_() for each in self.inputs]
        if len(trained) == 4:
            trained = [up.mT @ down for down, up in (trained[:2], trained[2:])]
        changes = [each - each.detach() for each in trained] or (0, 0)
        up, down = ((merged + change)[self.ids.cpu()] for merged, change in zip(self.merged, changes, strict=True))
        hidden = torch.einsum("tkoi,ti->tko", up, x)
        hidden = ACTIVATIONS[self.activation](hidden[..., :INNER]) * (hidden[..., INNER:] if self.gated else 1)
        return torch.einsum("tkoi,tki,tk->to", down, hidden, weights), inputs

    def log(self):
        dy = torch.ones_like(self())
        torch.autograd.grad(self(), self.inputs, dy)
        with launches.recording() as log:
            torch.autograd.grad(self(), self.inputs, dy)
        return log


def waits(log):
    return sum(each.reads_back or each.blocks_host for each in log)


CASES = {
    "full": {},
    "full-ungated": dict(activation="relu2"),
    "gelu": dict(activation="gelu"),
    "lora": dict(rank=3),
    "lora-one-row": dict(rank=1, length=1, top_k=1),
    "int8-npu": dict(bits=8, for_npu=True, rank=2),
    "int4-npu": dict(bits=4, for_npu=True, rank=2, activation="relu2"),
    "int8": dict(bits=8, activation="relu2"),
    "int4": dict(bits=4, rank=2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_gradients(name, dtype):
    layer = Layer(dtype, **CASES[name])
    assert_close(with_gradients(layer(), layer.inputs), with_gradients(*layer.exact()), dtype, times=2)
    assert waits(layer.log()) == 0 or (dtype == torch.float32 and "bits" in CASES[name])


@pytest.mark.parametrize(("name", "most"), [("full", 28), ("lora", 50), ("int8-npu", 58), ("int4", 58)])
def test_the_launches_grow_neither_with_the_experts_nor_with_the_tokens(name, most):
    logs = [Layer(torch.bfloat16, **CASES[name], **sizes).log() for sizes in ({}, dict(count=24, length=70))]
    assert offences(logs[1]) == set() and "activate_bwd" in {each.name for each in logs[1]}
    assert len(logs[0]) == len(logs[1]) <= most


@pytest.mark.parametrize("name", ["full", "lora", "int4"])
def test_under_autocast_the_products_have_16_bits_and_only_one_projection_s_result_is_kept(name):
    layer, kept = Layer(torch.float32, **CASES[name]), []
    with torch.autocast("npu", torch.bfloat16):
        log = layer.log()
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
            y = layer()
    products = [each for each in log if "grouped_matmul" in each.name]
    assert waits(log) == 0 and {dtype for each in products for _, dtype in each.outputs} == {torch.bfloat16}
    assert [each.shape for each in kept if each.dim() == 2 and len(each) == layer.ids.numel()] == [(18, 2 * INNER)]
    assert_close(with_gradients(y, layer.inputs), with_gradients(*layer.exact()), torch.bfloat16, times=2)


@pytest.mark.parametrize(
    ("failed", "name"),
    [("grouped_weight_gradient", "full"), ("grouped_weight_gradient", "lora"), ("grouped_input_gradient_int4", "int4")],
)
def test_after_a_failed_check_the_experts_run_one_at_a_time(failed, name, monkeypatch):
    fail(monkeypatch, failed)
    layer = Layer(torch.float16, **CASES[name])
    assert not any("grouped" in each.name for each in layer.log())
    assert_close(with_gradients(layer(), layer.inputs), with_gradients(*layer.exact()), torch.float16, times=2)


def test_second_derivatives():
    def curvature(y, inputs):
        slopes = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in slopes), inputs)

    layer = Layer(torch.float32, rank=2)
    assert_close(curvature(layer(), layer.inputs), curvature(*layer.exact()), times=5)


@pytest.mark.parametrize("check", [name for name in checks.CHECKS if "_gradient" in name or "activation_bwd" in name])
def test_the_self_check_passes(check):
    assert checks.disagreement(check, torch.device("npu", 0)) is None


@pytest.mark.parametrize("kind", ["full", "lora", "int4-npu"])
@pytest.mark.parametrize("name", ["granite", "nemotron_h"])
def test_a_converted_model_s_layers_train_without_waiting(name, kind):
    model, ids = convert(float_model(name)).train(), tokens(1, 6)
    if kind != "full":
        stacks = [key for key, _ in model.named_parameters() if ".experts." in key]
        config = LoraConfig(r=2, target_modules=["in_proj"], target_parameters=stacks, init_lora_weights=False)
        model = get_peft_model(model if kind == "lora" else quantize(model.half(), kind), config)
    there, ids_there = copy.deepcopy(model).npu(), ids.npu()

    def gradients(model, ids):
        loss = model(ids, use_cache=False).logits.float().square().mean()
        return torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])

    gradients(there, ids_there)
    with launches.recording() as log:
        found = gradients(there, ids_there)
    layers = list(dropwhile(lambda each: "conv" not in each.name, log))  # before them, transformers reads the positions
    assert any("grouped_matmul" in each.name for each in layers) and waits(layers) == 0
    dtype = torch.float16 if kind == "int4-npu" else torch.float32
    assert_close(found, gradients(model, ids), dtype, times=20, floor=1e-3)
