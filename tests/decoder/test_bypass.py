"""The user's code in a model either runs, or the model is refused."""

import functools

import peft
import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState
from torch import nn
from torch.nn.utils import prune

from mamba2_npu import Engine
from mamba2_npu.decoder.decoder import Decoder
from tests.engine.support import hybrid, prompt, tiny_model

from .support import assert_like_its_forward
from .test_families import state_spaces, variant

MODELS = {
    **{name: functools.partial(variant, name) for name in ("bamba", "falcon_h1", "granite", "nemotron_h", "zamba2")},
    "mamba2": lambda: tiny_model(torch.float32),
    "state-spaces": lambda: state_spaces("published"),
    "state-spaces-mlps": lambda: state_spaces("mlps"),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_every_hook_that_the_model_would_run_is_called_or_refused(make):
    model, ran = make(), set()
    hooks = [module.register_forward_hook(lambda module, *_: ran.add(module)) for module in model.modules()]
    model(torch.tensor([prompt(3)]))
    for hook in hooks:
        hook.remove()
    # Stock mixers read their convolution's weights without calling it.
    for module in ran | {module for module in model.modules() if isinstance(module, nn.Conv1d)}:
        with module.register_forward_pre_hook(lambda *_: None):
            if isinstance(module, nn.Linear | nn.Embedding):
                assert Decoder(model).calls_modules
            else:
                with pytest.raises(ValueError, match=r"has a forward hook, which Engine would skip.*generate"):
                    Decoder(model)


def test_hooks_on_projections_the_embeddings_and_the_head_change_the_answer():
    model = hybrid("granite")
    layer = model.model.layers[0]
    for module in (layer.mamba.in_proj, layer.shared_mlp.output_linear, model.model.embed_tokens, model.lm_head):
        module.register_forward_hook(lambda module, args, y: y * 0.5 + 0.1)
    assert_like_its_forward(model, captured=False)


def test_pruned_embeddings_are_called():
    model = tiny_model(torch.float32)
    prune.l1_unstructured(model.backbone.embeddings, "weight", 0.3)
    assert_like_its_forward(model, captured=False)


@pytest.mark.parametrize("kind", ["global hook", "module", "subclass", "forward", "decorator", "accelerate", "conv"])
def test_other_code_of_the_users_is_refused(kind, request, monkeypatch):
    model = hybrid("falcon_h1")
    layer = model.model.layers[0]
    forward = type(layer.feed_forward).forward
    if kind == "global hook":
        request.addfinalizer(nn.modules.module.register_module_forward_hook(lambda *_: None).remove)
    elif kind == "module":
        layer.input_layernorm = nn.LayerNorm(16)
    elif kind == "subclass":
        model.__class__ = type("Mine", (type(model),), {"forward": lambda self, *args: None})
    elif kind == "forward":
        layer.self_attn.forward = functools.partial(layer.self_attn.forward)
    elif kind == "decorator":
        monkeypatch.setattr(type(layer.feed_forward), "forward", functools.wraps(forward)(lambda *a: forward(*a)))
    elif kind == "accelerate":
        add_hook_to_module(layer, type("Mine", (ModelHook,), {})())
    else:
        layer.mamba.conv1d.dilation = (2,)
    with pytest.raises(ValueError, match=r"which Engine would skip.*generate"):
        Engine(model)


def test_a_hook_on_pefts_wrapper_is_refused():
    model = peft.get_peft_model(hybrid("falcon_h1"), peft.LoraConfig(target_modules=["q_proj"]))
    model.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="the PEFT model has a forward hook"):
        Engine(model)


def test_lora_on_the_convolution_is_refused():
    model = hybrid("bamba")
    rank = model.model.layers[0].mamba.conv1d.groups  # PEFT asks for a multiple of the groups
    config = peft.LoraConfig(r=rank, target_modules=["conv1d"])
    with pytest.raises(ValueError, match=r"conv1d is a peft\..* in place of Conv1d"):
        Engine(peft.get_peft_model(model, config))


def test_what_changes_no_answer_is_accepted():
    model = hybrid("falcon_h1")
    model.__class__ = type("Mine", (type(model),), {"__module__": __name__, "describe": lambda self: "mine"})
    model(torch.tensor([prompt(3)]), output_hidden_states=True)  # which leaves transformers' hooks behind
    model.enable_input_require_grads()
    for module in model.modules():
        add_hook_to_module(module, ModelHook())
    assert_like_its_forward(model)
    remove_hook_from_module(model, recurse=True)
    assert_like_its_forward(model)


@pytest.mark.parametrize("before", ["nothing", "device map", "own forward"])
def test_the_autocast_that_a_trainer_leaves_is_accepted_and_hides_no_code(before, monkeypatch):
    monkeypatch.setattr(AcceleratorState, "_shared_state", {})  # a process has one precision
    model = hybrid("falcon_h1")
    if before == "device map":
        add_hook_to_module(model, ModelHook())
    elif before == "own forward":
        model.forward = functools.partial(model.forward)
    model = Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    if before != "own forward":
        assert_like_its_forward(model, reference=hybrid("falcon_h1"))
        forward = model.forward
        model.forward = functools.wraps(forward)(lambda *args: forward(*args))
    with pytest.raises(ValueError, match="the model has a forward of its own"):
        Engine(model)
