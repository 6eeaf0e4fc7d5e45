"""Drafts from the text, against a plain search."""

import random

import numpy as np
import pytest

from mamba2_npu.engine.lookup import Lookup


def following(prompt, generated):
    lookup = Lookup(np.array(prompt, np.int32))
    lookup.follow(generated)
    return lookup


@pytest.mark.parametrize("tokens", [[0, 1, 2], [0, 0xD800, 0xDC00, 200_000], list(range(50))])
def test_a_draft_follows_a_longest_earlier_match(tokens, monkeypatch):
    monkeypatch.setattr("mamba2_npu.engine.lookup._RESUMED", 0)
    text = random.Random(0).choices(tokens, k=120)
    lookup = following(text[:10], [])
    for end in range(11, len(text)):
        lookup.follow(text[10:end])
        matches = [(n, text[at]) for at in range(1, end) for n in range(1, 13) if text[:at][-n:] == text[end - n : end]]
        assert bool(lookup.chance(0)) == bool(matches)
        if matches:
            assert (max(matches)[0], *lookup.drafts(1)) in matches


def test_drafts_go_on_past_the_end_of_the_text():
    assert following([9, 1, 2, 3], [1]).drafts(7) == [2, 3, 1, 2, 3, 1, 2]


def test_a_quotation_goes_on_after_a_replaced_token():
    assert following(range(20), [*range(9), 77]).drafts(2) == [10, 11]
    assert following(range(20), [*range(3), 77]).chance(0) == 0


def test_chances_follow_the_answer_so_far():
    """The first answer repeats each pair's second token, and the other never does."""
    prompt = [token for first in range(40) for token in (first, 100 + first)]
    steady = following(prompt, [*(token for first in range(39, 0, -1) for token in (first, 100 + first)), 0])
    fickle = following(prompt, [*(token for first in range(39, 0, -1) for token in (first, 200 + first)), 0])
    assert fickle.chance(0) < 0.1 < 0.5 < steady.chance(0)


def test_catching_up_with_a_long_answer_takes_few_searches(monkeypatch):
    searches, search = [], Lookup._search
    monkeypatch.setattr(Lookup, "_search", lambda self: searches.append(1) or search(self))
    lookup = Lookup([0])
    lookup.follow([*range(1, 5000), 7, 8, 9])
    assert lookup.drafts(3) == [10, 11, 12] and len(searches) <= 64
