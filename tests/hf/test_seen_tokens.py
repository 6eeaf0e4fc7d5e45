"""`generate` continues a cache only with the text that it has seen."""

import copy
import io

import pytest
import torch
from transformers import DynamicCache

from mamba2_npu import convert
from mamba2_npu.hf import Mamba2Cache, seen_tokens

from .test_convert_mamba1 import pair
from .tiny import tiny_hybrid, tiny_model, tokens

OTHER = "does not start with the .* tokens that the cache has seen"
GREEDY = {"max_new_tokens": 3, "eos_token_id": None}


@pytest.fixture(scope="module", params=["ours", "bamba", "falcon_h1", "mamba2", "mamba"])
def model(request):
    if request.param == "ours":
        return tiny_model()
    return (pair("mamba")[1] if request.param == "mamba" else convert(tiny_hybrid(request.param))).eval()


@pytest.fixture(autouse=True)
def few_recent_tokens(monkeypatch):
    monkeypatch.setattr(seen_tokens, "RECENT", 6)


def changed(text, position):
    text = text.clone()
    text[-1, position] = text[-1, position] % 50 + 1
    return text


def assert_continues_only(model, cache, seen):
    text = torch.cat([seen, tokens(len(seen), 2)], dim=1)
    options = GREEDY | {"attention_mask": torch.ones_like(text)}
    for position in (0, int(cache.get_seq_length()) - 1):
        with pytest.raises(ValueError, match=f"row {len(text) - 1} of the text {OTHER}"):
            model.generate(changed(text, position), cache=cache, **options)
    result = model.generate(text, cache=cache, **options)
    assert torch.equal(result, model.generate(text, **options))
    return result


@torch.no_grad()
def read(model, ids, cache=None):
    return model(ids, cache=cache, use_cache=True).cache


def test_turns_after_generate_and_after_a_call(model):
    output = model.generate(tokens(2, 2), return_dict_in_generate=True, **GREEDY)
    text = assert_continues_only(model, output.cache, output.sequences)
    with pytest.raises(ValueError, match="4 positions and a cache that has seen 9"):
        model.generate(tokens(2, 4), cache=output.cache, **GREEDY)
    assert_continues_only(model, read(model, text[:, -1:], output.cache), text)


def test_only_the_new_tokens_with_the_whole_mask(model):
    text, options = tokens(1, 8), GREEDY | {"attention_mask": torch.ones(1, 8, dtype=torch.long)}
    cache = read(model, text[:, :5])
    new = model.generate(text[:, 5:], cache=cache, **options)
    assert_continues_only(model, cache, torch.cat([text[:, :5], new], dim=1))


@pytest.mark.parametrize("length", [4, 9])
def test_reordered_copied_and_stored(model, length):
    text = tokens(2, length)
    cache = read(model, text)
    cache.reorder_cache(torch.tensor([1, 0]))
    torch.save(cache, stored := io.BytesIO())
    stored.seek(0)
    for each in (copy.deepcopy(cache), torch.load(stored, weights_only=isinstance(cache, Mamba2Cache)), cache):
        assert_continues_only(model, each, text.flip(0))


def test_cropped_and_reset(model):
    text = tokens(1, 12)
    cache = read(model, text[:, :4])
    cache.activate_past_recording(recurrent_states_to_keep=8)
    read(model, text[:, 4:], cache).crop(-3)
    assert_continues_only(model, cache, text[:, :9])
    cache = read(model, text)
    cache.reset()
    assert_continues_only(model, read(model, text.flip(1), cache), text.flip(1))


def test_our_caches_own_methods(tmp_path):
    model, text = tiny_model(), tokens(2, 5)
    cache = read(model, text)
    cache.save(tmp_path / "cache")
    for each in (cache.copy(), cache.detach(), Mamba2Cache.load(tmp_path / "cache")):
        assert_continues_only(model, each, text)
    cache.batch_select_indices(torch.tensor([1]))
    cache.batch_repeat_interleave(2)
    assert_continues_only(model, cache, text[[1, 1]])
    assert_continues_only(model, read(model, text, DynamicCache()), text)


def test_what_came_as_states_or_embeddings_is_taken_on_trust():
    model, text = tiny_model(), tokens(1, 5)
    with torch.no_grad():
        embedded = model(inputs_embeds=model.get_input_embeddings()(text)).cache
    for cache in (embedded, Mamba2Cache(embedded.states, 5)):
        more = model.generate(torch.cat([text, tokens(1, 2)], dim=1), cache=cache, **GREEDY)
        with pytest.raises(ValueError, match=OTHER):
            model.generate(changed(more, 5), cache=cache, **GREEDY)


def test_a_long_text_takes_no_more_room():
    model = tiny_model()
    cache = read(model, tokens(1, 40))
    assert cache.layers[0].seen.recent.untyped_storage().nbytes() <= 4 * seen_tokens.RECENT
