"""`generate` on a converted model, against its unconverted self."""

import copy
import gc
import weakref

import peft
import pytest
import torch
import transformers

from mamba2_npu import convert, ops, quantize
from mamba2_npu.decoder import lockstep
from mamba2_npu.hf.hybrids import mamba2_mixers
from mamba2_npu.hf.top_p import QuickTopP

from .test_convert import every_family, pair
from .tiny import close, padded, tiny_hybrid, tiny_model, tokens

FULL = {"return_dict_in_generate": True, "output_logits": True}


def filled_cache(model, ids):
    with torch.no_grad():
        return model(ids, cache=transformers.DynamicCache(config=model.config), use_cache=True).cache


@pytest.mark.parametrize("family", ["bamba", "falcon_h1", "mamba2"])
@pytest.mark.parametrize(
    "options", [{"prompt_lookup_num_tokens": 3}, {"num_return_sequences": 2, "do_sample": True}, {"num_beams": 2}]
)
def test_a_filled_cache_goes_on_under_every_way_of_decoding(family, options):
    stock, converted = pair(family)
    ids = tokens(1, 4).repeat(1, 3)
    cache = filled_cache(converted, ids[:, :7])
    torch.manual_seed(1)
    expected = stock.generate(ids, max_new_tokens=6, **({} if "prompt_lookup_num_tokens" in options else options))
    torch.manual_seed(1)
    text = converted.generate(ids, cache=cache, max_new_tokens=6, **options)
    assert torch.equal(text, expected)
    assert not cache.is_recording_past(0)
    assert torch.equal(converted.generate(text, cache=cache, max_new_tokens=3), stock.generate(text, max_new_tokens=3))


@pytest.fixture
def steps(monkeypatch):
    """The names of the calls that have run on the decoder."""
    calls = []
    for name in ("prefill", "decode"):
        method = getattr(lockstep.Lockstep, name)
        monkeypatch.setattr(lockstep.Lockstep, name, lambda *a, name=name, run=method: calls.append(name) or run(*a))
    return calls


def on_modules(model, *args, **options):
    with model.get_input_embeddings().register_forward_hook(lambda *_: None):
        return model.generate(*args, **options)


def same_output(ours, theirs, tolerance=1e-4):
    assert torch.equal(ours.sequences, theirs.sequences)
    close(torch.stack(ours.logits), torch.stack(theirs.logits), tolerance)


def same_cache(ours, theirs, mask=None):
    assert type(ours) is transformers.DynamicCache and "loan" not in vars(ours)
    for mine, other in zip(ours.layers, theirs.layers, strict=True):
        if hasattr(other, "conv_states"):
            close(mine.conv_states[0], other.conv_states[0], 1e-4)
            close(mine.recurrent_states[0], other.recurrent_states[0], 1e-4)
            assert mine.cumulative_length_linear == other.cumulative_length_linear
        if getattr(other, "keys", None) is not None:
            kept = torch.ones_like(other.keys[:, 0, :, 0], dtype=torch.bool)
            if mask is not None:
                kept[:, : mask.shape[1]] = mask == 1
            for name in ("keys", "values"):
                close(*(getattr(each, name).transpose(1, 2)[kept] for each in (mine, other)), 1e-4)


@every_family
def test_the_decoder_gives_transformers_logits_and_cache_over_two_turns(family, steps):
    stock, converted = pair(family)
    ids, mask = padded([tokens(9), tokens(4)], "left")
    ours, theirs = (each.generate(ids, attention_mask=mask, max_new_tokens=5, **FULL) for each in (converted, stock))
    assert steps == ["prefill"] + 4 * ["decode"]
    same_output(ours, theirs)
    same_cache(ours.cache, theirs.cache, mask)

    ids = torch.cat([ours.sequences, tokens(2, 3)], dim=1)
    mask = torch.cat([mask, mask.new_ones(2, 8)], dim=1)
    theirs = stock.generate(ids, attention_mask=mask, max_new_tokens=5, **FULL)
    same_output(converted.generate(ids, attention_mask=mask, cache=ours.cache, max_new_tokens=5, **FULL), theirs)
    assert steps == 2 * (["prefill"] + 4 * ["decode"])
    same_cache(ours.cache, theirs.cache, mask)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "num_return_sequences": 2, "repetition_penalty": 1.3, "top_p": 0.8},
        {"prefill_chunk_size": 4},
        {"guidance_scale": 1.5, "negative_prompt_ids": torch.tensor([[5, 6], [7, 8]])},
        {"position_ids": torch.arange(0, 18, 2).expand(2, -1)},
        {"eos_token_id": list(range(1, 12))},
    ],
    ids=lambda options: next(iter(options)),
)
def test_arguments_are_obeyed_on_the_decoder(options, steps):
    stock, converted = pair("falcon_h1")
    ids, outputs = tokens(2, 9), []
    for model in (converted, stock):
        torch.manual_seed(1)
        outputs.append(model.generate(ids, max_new_tokens=6, **FULL, **options))
    assert steps.count("decode") >= len(outputs[0].logits) - 1 > 0
    same_output(*outputs)
    same_cache(*(output.cache for output in outputs))


def test_rows_outgrow_their_pages_and_a_pass_with_padding_anywhere(steps, monkeypatch):
    monkeypatch.setattr(lockstep, "_SPARE_PAGES", 0)
    monkeypatch.setattr(lockstep, "_PASS_TOKENS", 25)
    stock, converted = pair("bamba")
    ids, mask = tokens(3, 62), torch.ones(3, 62, dtype=torch.long)
    mask[0, 20:30] = mask[1, 1:] = 0
    ours = converted.generate(ids, attention_mask=mask, max_new_tokens=6, **FULL)
    assert steps == ["prefill"] + 5 * ["decode"]
    for row in range(3):
        alone = stock.generate(ids[row, mask[row] == 1][None], max_new_tokens=6, **FULL)
        close(torch.stack(ours.logits)[:, row], torch.cat(alone.logits), 1e-4)


def test_a_prompt_of_embeddings_goes_on_on_the_decoder(steps):
    stock, converted = pair("granite")
    embeds = torch.randn(2, 5, 16)
    ours, theirs = (each.generate(inputs_embeds=embeds, max_new_tokens=4, **FULL) for each in (converted, stock))
    assert steps == 3 * ["decode"]
    same_output(ours, theirs)
    same_cache(ours.cache, theirs.cache)


@pytest.mark.parametrize("kind", ["int8", "bfloat16"])
def test_other_types_run_on_the_decoder(kind, steps):
    model = convert(tiny_hybrid("granite", hidden_size=32, mamba_n_heads=8))
    model = quantize(model, kind) if kind == "int8" else model.bfloat16()
    ids = tokens(1, 6)
    forced = {"prefix_allowed_tokens_fn": lambda row, text: [len(text)], "max_new_tokens": 3, **FULL}
    ours, theirs = model.generate(ids, **forced), on_modules(model, ids, **forced)
    assert steps == ["prefill", "decode", "decode"]
    same_output(ours, theirs, 0.1)
    assert ours.cache.layers[1].keys.dtype == theirs.cache.layers[1].keys.dtype


def with_lora(**options):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["in_proj", "q_proj"], init_lora_weights=False, **options
    )
    return peft.get_peft_model(convert(tiny_hybrid("granite")), config).eval()


def test_an_adapter_runs_on_the_decoder_as_it_is_at_each_call(steps):
    model, ids, options = with_lora(), tokens(2, 6), {"max_new_tokens": 4, **FULL}
    for _ in range(2):
        same_output(model.generate(ids, **options), on_modules(model, ids, **options))
        for name, weight in model.named_parameters():
            weight.data.mul_(-1 if "lora_B" in name else 1)
    with model.disable_adapter():
        same_output(model.generate(ids, **options), on_modules(model, ids, **options))
    assert steps == 3 * ["prefill", "decode", "decode", "decode"]


def after_two_tokens(prompt, action):
    def process(ids, scores):
        if ids.shape[1] == prompt.shape[1] + 1:
            action()
        return scores

    return transformers.LogitsProcessorList([process])


@pytest.mark.parametrize("change", ["hook", "adapter"])
def test_a_callback_that_changes_the_model_is_obeyed_from_the_next_token(change, steps):
    def act(model):
        if change == "adapter":
            return model.base_model.disable_adapter_layers
        return lambda: next(iter(mamba2_mixers(model).values())).register_forward_hook(lambda *call: -call[2])

    ours, ids = with_lora(), tokens(1, 6)
    theirs, options = copy.deepcopy(ours), {"max_new_tokens": 5, **FULL}
    same_output(
        ours.generate(ids, logits_processor=after_two_tokens(ids, act(ours)), **options),
        on_modules(theirs, ids, logits_processor=after_two_tokens(ids, act(theirs)), **options),
    )
    assert steps == ["prefill", "decode"]


def test_a_callback_finds_the_cache_up_to_date():
    stock, converted = pair("falcon_h1")
    ids, cache, copies = tokens(1, 6), transformers.DynamicCache(config=stock.config), []
    look = after_two_tokens(ids, lambda: copies.append(copy.deepcopy(cache)))
    ours = converted.generate(ids, cache=cache, logits_processor=look, max_new_tokens=5, **FULL)
    same_output(ours, stock.generate(ids, max_new_tokens=5, **FULL))
    same_cache(copies[0], filled_cache(stock, ours.sequences[:, :7]))


def test_a_failure_on_the_decoder_leaves_the_cache_as_it_was(steps):
    _, converted = pair("falcon_h1")
    ids = tokens(1, 6)
    cache = filled_cache(converted, ids[:, :3])
    before = copy.deepcopy(cache)
    with pytest.raises(ZeroDivisionError):
        converted.generate(ids, cache=cache, logits_processor=after_two_tokens(ids, lambda: 1 / 0), max_new_tokens=5)
    assert steps == ["prefill", "decode"]
    same_cache(cache, before)


def test_what_only_the_modules_do_is_left_to_them(steps):
    stock, converted = pair("granite")
    ids, options = tokens(1, 6), {"max_new_tokens": 3, "output_hidden_states": True, **FULL}
    close(*(each.generate(ids, **options).hidden_states[2][1] for each in (converted, stock)), 1e-4)
    with_lora(lora_dropout=0.5).train().generate(ids, max_new_tokens=3)
    with_lora().generate(ids, max_new_tokens=3, adapter_names=["__base__"])
    with pytest.raises(IndexError):
        converted.generate(ids + 64, max_new_tokens=3)
    assert not steps


def test_a_wider_head_runs_as_in_transformers():
    models, ids = pair("mamba2"), tokens(1, 6)
    for model in models:
        model.bfloat16().lm_head.weight = torch.nn.Parameter(model.lm_head.weight.float())
    forced = {"prefix_allowed_tokens_fn": lambda row, text: [len(text)], "max_new_tokens": 3, **FULL}
    same_output(*(model.generate(ids, **forced) for model in models), 0.1)


def test_a_cache_that_cannot_be_written_fails_before_the_first_token(steps):
    model, ids = pair("granite")[1], tokens(1, 6)
    with torch.inference_mode():
        cache = filled_cache(model, ids[:, :3])
    with pytest.raises(RuntimeError, match="InferenceMode"):
        model.generate(ids, cache=cache, max_new_tokens=3)
    assert not steps
    with torch.inference_mode():
        model.generate(ids, cache=cache, max_new_tokens=3)
    assert steps


def test_dynamic_rope_changes_beyond_its_limit(steps):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock, converted = pair("falcon_h1", max_position_embeddings=8, rope_parameters=rope)
    ids = tokens(1, 6)
    same_output(*(each.generate(ids, max_new_tokens=8, **FULL) for each in (converted, stock)))
    assert steps == ["prefill", "decode", "decode"]


def test_beams_that_split_outgrow_their_pages_from_a_filled_cache(steps, monkeypatch):
    monkeypatch.setattr(lockstep, "_SPARE_PAGES", 0)
    stock, converted = pair("zamba2")
    ids, options = tokens(2, 60), {"num_beams": 4, "max_new_tokens": 10, **FULL}
    ours = converted.generate(ids, cache=filled_cache(converted, ids[:, :59]), **options)
    assert steps == 10 * ["decode"]
    same_output(ours, stock.generate(ids, **options))


@pytest.mark.parametrize("top_p", [0, 0.3, 0.9, 1])
@pytest.mark.parametrize("kept", [1, 3, 300])
def test_the_quick_top_p_cuts_the_same_tokens(top_p, kept):
    scores = torch.randn(5, 200)
    scores[1], scores[2], scores[3, 20:], scores[4, 7] = scores[1].round(), 0, -torch.inf, torch.nan
    stock = transformers.TopPLogitsWarper(top_p, min_tokens_to_keep=kept)
    torch.testing.assert_close(QuickTopP(stock)(None, scores), stock(None, scores), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("make", [tiny_model, lambda: pair("bamba")[1]])
def test_generate_takes_the_quick_top_p(make, monkeypatch):
    calls = []
    monkeypatch.setattr(QuickTopP, "__call__", lambda self, ids, scores: calls.append(self.top_p) or scores)
    make().generate(tokens(1, 3), do_sample=True, top_p=0.5, max_new_tokens=2)
    assert calls == [0.5, 0.5]


@pytest.mark.parametrize("family", ["mamba2", "granite"])
def test_the_head_runs_on_our_gemm(family, monkeypatch):
    model, weights, linear = pair(family)[1].bfloat16(), [], ops.linear
    monkeypatch.setattr(ops, "linear", lambda x, weight, *a, **k: weights.append(weight) or linear(x, weight, *a, **k))
    model(tokens(1, 30))
    assert any(weight is model.lm_head.weight for weight in weights)


@pytest.fixture
def captures(monkeypatch):
    calls, capture = [], lockstep.Lockstep._new_step
    monkeypatch.setattr(lockstep.Lockstep, "_new_step", lambda self: calls.append(1) or capture(self))
    return calls


@pytest.mark.parametrize("make", [with_lora, lambda: pair("falcon_h1")[1], lambda: pair("nemotron_h")[1]])
def test_the_graph_is_kept_until_the_model_changes(make, captures):
    model, options = make(), {"max_new_tokens": 3, **FULL}
    norm = next(module for name, module in model.named_modules() if "norm" in name and hasattr(module, "weight"))
    changes = [
        (lambda: None, 1),
        (lambda: None, 0),
        (lambda: [weight.data.neg_() for name, weight in model.named_parameters() if "lora" not in name], 0),
        (lambda: setattr(norm.weight, "data", 2 * norm.weight.data), 1),
        (lambda: setattr(norm, "variance_epsilon", 0.5), 1),
    ]
    for change, expected in changes:
        change()
        captures.clear()
        ids = tokens(2, 5)
        same_output(model.generate(ids, **options), on_modules(model, ids, **options))
        assert len(captures) == expected
    with torch.inference_mode():
        model.generate(ids, **options)
    same_output(model.generate(ids, **options), on_modules(model, ids, **options))


def test_a_kept_graph_holds_neither_old_weights_nor_the_model():
    model = pair("granite")[1]
    model.generate(tokens(1, 3), max_new_tokens=3)
    storage, gone = weakref.ref(model.lm_head.weight.untyped_storage()), weakref.ref(model)
    model.bfloat16()
    assert storage() is None
    del model
    gc.collect()
    assert gone() is None
