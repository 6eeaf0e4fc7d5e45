"""Each family, converted, against its unconverted self."""

import copy
import io

import peft
import pytest
import torch
import transformers
from accelerate import cpu_offload
from safetensors.torch import load_file, save_file

from mamba2_npu import convert, ops
from mamba2_npu.hf.hybrids import mamba2_mixers
from mamba2_npu.hf.loading import load_model
from mamba2_npu.nn.layout import SeqLayout

from .tiny import FAMILIES, close, gradients, padded, same_gradients, tiny_hybrid, tiny_model, tokens

every_family = pytest.mark.parametrize("family", FAMILIES)


def pair(family, backend=None, **changes):
    stock = tiny_hybrid(family, **changes)
    return stock, convert(copy.deepcopy(stock), backend=backend)


@every_family
def test_logits_and_gradients(family, target, monkeypatch):
    plain = {"attn_implementation": "eager", "num_local_experts": 0}  # only ops that every device has
    stock, converted = (model.to(target.device).train() for model in pair(family, target.backend, **plain))
    ids, mask = padded([tokens(n, device=target.device) for n in (37, 20)], "left")
    labels = ids.masked_fill(mask.cumsum(1) < 2, -100)
    scans, ssd = [], ops.ssd
    monkeypatch.setattr(ops, "ssd", lambda *args, **kwargs: scans.append(1) or ssd(*args, **kwargs))
    theirs = stock(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False)
    assert not scans
    ours = converted(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False)
    assert len(scans) == len(mamba2_mixers(converted)) > 1
    close(ours.logits[mask == 1], theirs.logits[mask == 1])
    same_gradients(gradients(converted, ours.loss), gradients(stock, theirs.loss))


@every_family
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_generation(family, options):
    stock, converted = pair(family)
    lookup = "prompt_lookup_num_tokens" in options
    ids, mask = padded([torch.randperm(63) + 1] if lookup else [tokens(7), tokens(2)], "left")
    expected = stock.generate(ids, attention_mask=mask, max_new_tokens=8, **({} if lookup else options))
    assert torch.equal(converted.generate(ids, attention_mask=mask, max_new_tokens=8, **options), expected)


@pytest.mark.parametrize("family", ["mamba2", "falcon_h1"])
def test_assisted_generation_with_both_models_converted(family):
    stock, converted = pair(family)
    ids, assistant = tokens(1, 2), copy.deepcopy(converted)
    with torch.no_grad():
        assistant.lm_head.weight += 0.1 * torch.randn_like(assistant.lm_head.weight)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    expected = stock.generate(ids, max_new_tokens=20)
    assert torch.equal(converted.generate(ids, max_new_tokens=20, assistant_model=assistant), expected)


@torch.no_grad()
@every_family
@pytest.mark.parametrize("batch", [1, 2])
def test_the_cache_is_transformers_own_and_passes_between_the_two(family, batch):
    stock, converted = pair(family)
    ids = tokens(batch, 12)
    expected = stock(input_ids=ids).logits
    caches = [transformers.DynamicCache(config=stock.config) for _ in range(3)]
    for turn, positions in enumerate(torch.arange(12).split([2, 1, 1, 5, 1, 2])):
        inputs = {"input_ids": ids[:, positions], "position_ids": positions[None], "use_cache": True}
        for model, cache in zip((stock, converted, (stock, converted)[turn % 2]), caches, strict=True):
            close(model(**inputs, cache=cache).logits, expected[:, positions])
        theirs, ours = (cache.layers[0] for cache in caches[:2])
        close(ours.conv_states[0], theirs.conv_states[0])
        close(ours.recurrent_states[0], theirs.recurrent_states[0])
        assert caches[0].get_seq_length() == caches[1].get_seq_length()


@every_family
@pytest.mark.parametrize("packing", ["position_ids", "seq_idx", "cu_seq_lens_q", "padded"])
def test_packed_documents_are_as_if_alone(family, packing):
    stock, converted = pair(family)
    documents = [tokens(length) for length in (6, 1, 11)]
    collator = transformers.DataCollatorWithFlattening(return_seq_idx=True, return_flash_attn_kwargs=True)
    batch = collator([{"input_ids": document} for document in documents])
    inputs = {key: batch[key] for key in ("input_ids", packing.replace("padded", "position_ids"))}
    real = torch.ones(18, dtype=torch.bool)
    if packing == "padded":
        inputs = {key: torch.nn.functional.pad(value, (2, 3)) for key, value in inputs.items()}
        real = inputs["input_ids"][0] != 0
        inputs["attention_mask"] = real[None].long()
    ours = converted(**inputs).logits[0, real]
    theirs = torch.cat([stock(input_ids=document[None], use_cache=False).logits[0] for document in documents])
    close(ours, theirs)
    same_gradients(gradients(converted, ours.square().mean()), gradients(stock, theirs.square().mean()))


@torch.no_grad()
def test_padding_and_documents_are_kept_out_of_the_cache():
    stock, converted = pair("mamba2", use_bias=True)
    first, second, last = tokens(5), tokens(2), tokens(1)
    cache = converted(tokens(1, 4), use_cache=True).cache
    converted(torch.cat([tokens(3), first])[None], seq_idx=torch.tensor([[0] * 3 + [1] * 5]), cache=cache)
    ids = torch.nn.functional.pad(second, (3, 1))[None]
    converted(ids, attention_mask=(ids != 0).long(), cache=cache)
    close(converted(last[None], cache=cache).logits[0], stock(torch.cat([first, second, last])[None]).logits[0, -1:])


@torch.no_grad()
@pytest.mark.parametrize("packing", ["seq_idx", "position_ids"])
@pytest.mark.parametrize("length", [1, 3])
def test_a_split_at_a_document_s_end_is_obeyed_or_refused(packing, length):
    first, second = tokens(1, 4), tokens(1, length)
    labels = {"seq_idx": [[0] * 4, [1] * length], "position_ids": [range(4), range(length)]}[packing]
    earlier, later = ({packing: torch.tensor([each])} for each in labels)
    stock, converted = pair("mamba2")
    cache = converted(first, use_cache=True, **earlier).cache
    close(converted(second, cache=cache, **later).logits, stock(second).logits)
    _, converted = pair("bamba")
    cache = converted(first, use_cache=True, **earlier).cache
    with pytest.raises(ValueError, match="packed documents were given with a cache"):
        converted(second, cache=cache, **later)


@torch.no_grad()
def test_the_ids_follow_a_reordered_cache():
    stock, converted = pair("mamba2")
    ids, documents = tokens(2, 6), torch.tensor([[3], [8]]).expand(2, 6)
    cache = converted(ids[:, :4], seq_idx=documents[:, :4], use_cache=True).cache
    cache.reorder_cache(torch.tensor([1, 0]))
    close(
        converted(ids[:, 4:].flip(0), seq_idx=documents[:, 4:].flip(0), cache=cache).logits,
        stock(ids).logits[:, 4:].flip(0),
    )
    cache.activate_past_recording(recurrent_states_to_keep=2)
    with pytest.raises(ValueError, match="could not roll the ids back"):
        converted(ids, seq_idx=documents, cache=cache)


@every_family
def test_the_layout_is_built_once_for_all_layers(family, monkeypatch):
    _, converted = pair(family)
    calls, build = [], SeqLayout.of
    monkeypatch.setattr(SeqLayout, "of", lambda *args: calls.append(1) or build(*args))
    converted(tokens(1, 4), attention_mask=torch.tensor([[0, 1, 1, 1]]), labels=tokens(1, 4))
    assert len(calls) == 1


@torch.no_grad()
@pytest.mark.parametrize("family", ["bamba", "falcon_h1"])
def test_ctrl_c_in_generate_leaves_the_cache_as_it_was(family):
    stock, converted = pair(family)
    ids = tokens(1, 8)
    cache = converted(ids[:, :5], use_cache=True).cache

    def interrupt(module, args, output):
        if output.shape[1] == 1:
            raise KeyboardInterrupt

    with converted.model.layers[0].mamba.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        converted.generate(ids, cache=cache, max_new_tokens=4)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    close(converted.generate(ids, cache=cache, **options).logits[0], stock.generate(ids, **options).logits[0])


def test_a_save_replaces_the_old_checkpoint_or_leaves_it_whole(tmp_path, monkeypatch):
    old, new, ids = convert(tiny_hybrid("bamba")), convert(tiny_hybrid("bamba")), tokens(1, 4)
    old.save_pretrained(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("transformers.modeling_utils.safe_save_file", lambda *_, **__: 1 / 0)
        new.save_pretrained(tmp_path, max_shard_size="8KB")
    close(load_model(tmp_path)(ids).logits, old(ids).logits)
    new.save_pretrained(tmp_path, max_shard_size="8KB")
    close(load_model(tmp_path)(ids).logits, new(ids).logits)


def test_decoding_calls_hooks_and_adapters_on_the_projections():
    stock, converted = pair("falcon_h1")
    ids = tokens(2, 5)
    for model in (stock, converted):
        model.model.layers[0].mamba.in_proj.register_forward_hook(lambda _, args, output: output * 2)
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=r".*1\.mamba\.in_proj", init_lora_weights=False)
        peft.inject_adapter_in_model(config, model)
    with torch.no_grad():
        cache = converted(ids[:, :4], use_cache=True).cache
        close(converted(ids[:, 4:], cache=cache).logits, stock(ids).logits[:, 4:])


def test_packing_on_a_cache_with_attention_is_refused():
    _, converted = pair("bamba")
    cache = transformers.DynamicCache(config=converted.config)
    with pytest.raises(ValueError, match="packed documents were given with a cache"):
        converted(tokens(1, 4), position_ids=torch.tensor([[0, 1, 0, 1]]), cache=cache)


def test_backward_through_cached_steps():
    stock, converted = pair("mamba2")
    ids, cache = tokens(2, 7), transformers.DynamicCache(config=stock.config)
    logits = torch.cat([converted(piece, cache=cache).logits for piece in ids.split([3, 1, 3], dim=1)], dim=1)
    expected = stock(ids, use_cache=False).logits
    same_gradients(gradients(converted, logits.square().mean()), gradients(stock, expected.square().mean()))


@torch.no_grad()
def test_the_step_size_limit_of_zamba2_holds_while_decoding():
    stock, converted = pair("zamba2", time_step_min=0.9, time_step_max=1.0)
    ids = tokens(1, 8)
    cache = converted(ids[:, :2], use_cache=True).cache
    steps = [converted(ids[:, t : t + 1], cache=cache).logits for t in range(2, 8)]
    close(torch.cat(steps, dim=1), stock(ids).logits[:, 2:])


@every_family
def test_parameters_stay_and_the_model_saves_copies_and_converts_again(family, tmp_path):
    model, ids = tiny_hybrid(family), tokens(1, 6)
    expected = model(ids).logits
    parameters, keys = [(name, id(value)) for name, value in model.named_parameters()], list(model.state_dict())
    assert convert(convert(model)) is model
    assert [(name, id(value)) for name, value in model.named_parameters()] == parameters
    assert list(model.state_dict()) == keys
    model.save_pretrained(tmp_path)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert all(type(mixer).__module__.startswith("transformers") for mixer in mamba2_mixers(stock).values())
    for other in (load_model(tmp_path), torch.load(file, weights_only=False), convert(stock)):
        assert all(type(mixer).__module__.startswith("mamba2_npu") for mixer in mamba2_mixers(other).values())
        close(other(ids).logits, expected)


@pytest.mark.parametrize("convert_first", [False, True])
def test_accelerate_hooks_call_the_converted_mixer(convert_first):
    model, ids = tiny_hybrid("falcon_h1-gate-first"), tokens(1, 8)
    expected = model(ids[:, 5:]).logits
    model = cpu_offload(convert(model), "cpu") if convert_first else convert(cpu_offload(model, "cpu"))
    assert model.model.layers[0].mamba.conv1d.weight.is_meta
    close(model(ids, position_ids=torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2]])).logits[:, 5:], expected)


@pytest.mark.parametrize("family", ["nemotron_h", "falcon_h1"])
def test_16_bit_weights_and_checkpointing(family):
    stock, converted = pair(family)
    ids = tokens(2, 9)
    expected = stock(ids, labels=ids, use_cache=False)
    converted.train().activation_checkpointing_enable()
    same_gradients(gradients(converted, converted(ids, labels=ids).loss), gradients(stock, expected.loss))
    with torch.no_grad():
        cache = converted.eval().bfloat16()(ids[:, :8], use_cache=True).cache
        close(converted(ids[:, 8:], cache=cache).logits.float(), expected.logits[:, 8:], 0.1)
    assert cache.layers[0].recurrent_states[0].dtype == torch.float32


@pytest.mark.parametrize("family", ["nemotron_h", "zamba2"])
def test_the_loader_keeps_a_hybrid_s_decay_in_fp32_and_names_a_missing_tensor(family, tmp_path):
    stock = tiny_hybrid(family)
    stock.save_pretrained(tmp_path)
    model = load_model(tmp_path, dtype=torch.bfloat16, device="cpu")
    assert isinstance(model, type(stock)) and model.dtype == torch.bfloat16
    assert type(type(model).from_pretrained(tmp_path)) is type(stock)
    for ours, theirs in zip(mamba2_mixers(model).values(), mamba2_mixers(stock).values(), strict=True):
        for name in ("A_log", "D", "dt_bias"):
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), rtol=0, atol=0)
    path = tmp_path / "model.safetensors"
    save_file({name: value.clone() for name, value in load_file(path).items() if not name.endswith("A_log")}, path)
    with pytest.raises(ValueError, match=r"missing: .*A_log"):
        load_model(tmp_path, device="cpu")


def test_what_cannot_be_converted_is_refused_and_left_alone():
    with pytest.raises(ValueError, match="no Mamba mixer"):
        convert(torch.nn.Linear(2, 2))
    model = tiny_hybrid("bamba")
    first, last = mamba2_mixers(model).values()
    last.activation = "gelu"
    with pytest.raises(ValueError, match=r"layers\.2\.mamba has the activation 'gelu'"):
        convert(model)
    last.__class__ = type("CustomMixer", (type(last),), {})
    with pytest.raises(ValueError, match=r"unknown mixer .*CustomMixer"):
        convert(model)
    assert type(first).__module__.startswith("transformers")
    ours = tiny_model()
    assert convert(ours) is ours
