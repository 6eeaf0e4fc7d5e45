"""Converted models under bare PEFT and an optimiser, beside transformers' own."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn

from . import test_convert_mamba1, test_convert_training
from .tiny import close, tokens

NAMES = [*test_convert_training.MODELS, *test_convert_mamba1.FAMILIES]
REFUSING = ("mamba2", "falcon_h1", "nemotron_h", "mamba", "falcon_mamba")  # PEFT does, for out_proj


def pair(name):
    return (test_convert_training if name in test_convert_training.MODELS else test_convert_mamba1).pair(name)


def all_linear(**options):
    return peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options)


def adapted_names(model):
    return {name.rpartition(".")[2] for name in model.base_model.targeted_module_names}


@pytest.mark.parametrize("name", NAMES)
def test_all_linear_makes_an_adapter_that_transformers_own_model_loads(name, tmp_path):
    (stock, converted), ids = pair(name), tokens(1, 5)
    linear = {key.rpartition(".")[2] for key, module in stock.named_modules() if isinstance(module, nn.Linear)}
    model = peft.get_peft_model(converted, all_linear(init_lora_weights=False))
    assert adapted_names(model) == linear - {"lm_head", *(["out_proj"] if name in REFUSING else [])}
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(stock, tmp_path)
    if name not in test_convert_mamba1.FAMILIES:  # Mamba-1's own forward reads dt_proj's weight, past its adapter
        close(model(ids).logits, loaded(ids).logits, 1e-4)


@pytest.mark.parametrize("excluded", [["q_proj"], r".*\.q_proj"])
def test_all_linear_keeps_the_user_s_exclusions_and_serves_later_adapters(excluded):
    model = peft.get_peft_model(pair("falcon_h1")[1], all_linear(exclude_modules=excluded))
    assert "k_proj" in adapted_names(model) and not {"q_proj", "out_proj"} & adapted_names(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.add_adapter("second", all_linear())
        assert "q_proj" in adapted_names(other) and "q_proj" not in adapted_names(model)


def test_peft_still_refuses_out_proj_by_name_and_in_other_models():
    stock, converted = pair("falcon_h1")
    for model, config in ((stock, all_linear()), (converted, peft.LoraConfig(target_modules=["out_proj"]))):
        with pytest.raises(ValueError, match="incompatible with Mamba-based models"):
            peft.get_peft_model(model, config)


def losses(model, batches, rate):
    optimizer, found = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], rate), []
    for ids in batches:
        loss = model.train()(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", NAMES)
def test_the_losses_follow_transformers_over_50_steps(name, lora):
    (stock, converted), batches = pair(name), list(tokens(2, 2, 12)) * 25
    if lora:
        stacks = [key for key, _ in stock.named_parameters() if ".experts." in key]
        config = all_linear(
            target_parameters=stacks or None,
            exclude_modules=["dt_proj"] if name in test_convert_mamba1.FAMILIES else None,
        )
        converted = peft.get_peft_model(converted, config)
        stock = peft.get_peft_model(stock, copy.deepcopy(config))
        stock.load_state_dict(converted.state_dict())
    # At higher rates, a change in the last bit of these scrambled weights sends transformers' own run elsewhere.
    rate = 1e-3 if lora else 1e-4 if name == "granite" else 3e-4
    expected = losses(stock, batches, rate)
    assert expected[-2:].mean() < 0.98 * expected[:2].mean()
    torch.testing.assert_close(losses(converted, batches, rate), expected, rtol=1e-4, atol=0)
