"""transformers' Mamba-1 families, converted, against their unconverted selves."""

import copy
import io

import peft
import pytest
import torch
import transformers

from mamba2_npu import convert, ops
from mamba2_npu.engine import Engine
from mamba2_npu.hf.loading import load_model

from .tiny import close, gradients, padded, same_gradients, scramble, tokens

_MAMBA = {"num_hidden_layers": 2, "state_size": 5, "use_bias": True}
FAMILIES = {
    "mamba": _MAMBA,
    "falcon_mamba": _MAMBA,
    "jamba": {
        **{"num_hidden_layers": 3, "attn_layer_period": 3, "attn_layer_offset": 1, "mamba_d_state": 5},
        **{"intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 1},
        "attn_implementation": "eager",
    },
}
every_family = pytest.mark.parametrize("family", FAMILIES)


def pair(family, backend=None, **changes):
    sizes = {"vocab_size": 64, "hidden_size": 24, "pad_token_id": 0, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **sizes | FAMILIES[family] | changes)
    stock = scramble(transformers.AutoModelForCausalLM.from_config(config))
    return stock, convert(copy.deepcopy(stock), backend=backend)


@every_family
def test_logits_and_gradients(family, target, monkeypatch):
    stock, converted = pair(family, target.backend)
    rows, scans, scan = [tokens(13), tokens(6)], [], ops.selective_scan
    monkeypatch.setattr(ops, "selective_scan", lambda *args, **kwargs: scans.append(1) or scan(*args, **kwargs))
    theirs = torch.cat([stock.train()(row[None], use_cache=False).logits[0] for row in rows])
    ids, mask = (each.to(target.device) for each in padded(rows, "left"))
    ours = converted.to(target.device).train()(ids, attention_mask=mask, use_cache=False).logits[mask == 1]
    assert len(scans) == 2
    close(ours.cpu(), theirs)
    found = {name: value.cpu() for name, value in gradients(converted, ours.square().mean()).items()}
    same_gradients(found, gradients(stock, theirs.square().mean()))


@every_family
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}])
def test_generation(family, options):
    stock, converted = pair(family, use_bias=False)  # with a bias, transformers lets the padding into the state
    ids, mask = padded([tokens(7), tokens(2)], "left")
    options = {"attention_mask": mask, "max_new_tokens": 6, **options}
    assert torch.equal(converted.generate(ids, **options), stock.generate(ids, **options))


@every_family
def test_drafts_are_rolled_back(family):
    stock, converted = pair(family)
    ids = torch.randperm(63)[None] + 1
    ours = converted.generate(ids, max_new_tokens=8, prompt_lookup_num_tokens=3)
    assert torch.equal(ours, stock.generate(ids, max_new_tokens=8))


@torch.no_grad()
@every_family
def test_the_cache_passes_between_the_two(family):
    stock, converted = pair(family)
    ids, cache = tokens(2, 12), transformers.DynamicCache(config=stock.config)
    # Only ours continues a cache with several tokens.
    turns = zip([stock, converted, stock, converted, stock, converted], ids.split([2, 1, 1, 5, 1, 2], 1), strict=True)
    close(torch.cat([model(piece, cache=cache, use_cache=True).logits for model, piece in turns], 1), stock(ids).logits)


@pytest.mark.parametrize("packing", ["position_ids", "seq_idx", "cu_seq_lens_q"])
@pytest.mark.parametrize(("family", "changes"), [("mamba", {}), ("jamba", {}), ("jamba", {"num_hidden_layers": 1})])
def test_packed_documents_are_as_if_alone(family, changes, packing):
    stock, converted = pair(family, **changes)
    documents = [tokens(length) for length in (6, 1, 4)]
    collator = transformers.DataCollatorWithFlattening(return_seq_idx=True, return_flash_attn_kwargs=True)
    batch = collator([{"input_ids": document} for document in documents])
    theirs = torch.cat([stock(document[None], use_cache=False).logits for document in documents], 1)
    close(converted(batch["input_ids"], use_cache=False, **{packing: batch[packing]}).logits, theirs)


def test_adapters_and_checkpointing():
    stock, converted = pair("mamba")
    for model in (stock, converted):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["in_proj", "x_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, model).requires_grad_()
    converted.activation_checkpointing_enable()
    ids = tokens(2, 5)
    ours, theirs = (model(ids, labels=ids, use_cache=False).loss for model in (converted.train(), stock))
    same_gradients(gradients(converted, ours), gradients(stock, theirs))


def test_it_converts_again_and_pickles():
    stock, converted = pair("falcon_mamba")
    file, ids = io.BytesIO(), tokens(1, 5)
    torch.save(convert(converted, backend="portable"), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert (
        list(loaded.state_dict()) == list(stock.state_dict()) and loaded.backbone.layers[0].mixer.backend == "portable"
    )
    close(loaded(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("family", ["mamba", "jamba"])
def test_the_engine_and_the_loader_refuse_it(family, tmp_path):
    _, converted = pair(family)
    converted.save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="ForCausalLM; expected a mamba2_npu"):
        Engine(converted)
    with pytest.raises(ValueError, match="Mamba-1"):
        load_model(tmp_path)
