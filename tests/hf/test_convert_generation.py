"""`generate` on a converted model, against its unconverted self."""

import pytest
import torch
import transformers

from .test_convert import pair
from .tiny import tokens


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
