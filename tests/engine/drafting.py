"""Making an engine speculate, whatever its model says and however fast the machine is, and comparing what it gives."""

import random
from itertools import count

import torch

from mamba2_npu import Engine
from mamba2_npu.decoder.cache import PAGE_SIZE
from mamba2_npu.engine import head_drafts, speculation
from mamba2_npu.engine.prefixes import Prefixes

from .support import WAIT


def drafts_are_free(monkeypatch):
    """Every step takes one second."""
    monkeypatch.setattr(speculation, "perf_counter", count().__next__)
    monkeypatch.setattr(speculation, "_CAPTURE_STEPS", 0)


def foresee(monkeypatch, prompts, answers, most=15, wrong=0.12, mistake=lambda token: token ^ 1):
    """Drafts are these answers, in runs of any length up to `most`, with some tokens wrong."""
    known = {tuple(prompt): answer for prompt, answer in zip(prompts, answers, strict=True)}

    class Seer:
        def __init__(self, prompt):
            self.answer, self.random = known[tuple(prompt.tolist())], random.Random(len(prompt))

        def follow(self, generated):
            self.rest, self.run = [*self.answer[len(generated) :], *[0] * most], self.random.randint(1, most)

        def chance(self, depth):
            return float(depth < self.run)

        def drafts(self, count):
            return [mistake(token) if self.random.random() < wrong else token for token in self.rest[:count]]

    drafts_are_free(monkeypatch)
    monkeypatch.setattr(speculation, "Lookup", Seer)


def run(monkeypatch, model, prompts, settings, **options):
    """All that each request gave, what the prefix cache was given after it, and the engine's status."""
    stored, after_answer = {}, Prefixes.after_answer

    def noted(prefixes, job, hidden):
        cache, pages = prefixes._slots, prefixes._tables.pages(job.number, job.position)
        paged = [layer[name] for layer in cache.layers for name in ("keys", "values") if name in layer]
        texts = [torch.cat([each[page] for page in pages], dim=1)[:, : job.position] for each in paged]
        stored[job.request] = [each.cpu().clone() for each in (cache.save_slot(job.slot), hidden, *texts)]
        after_answer(prefixes, job, hidden)

    with monkeypatch.context() as patch, Engine(model, frozen=True, **options) as engine:
        patch.setattr(Prefixes, "after_answer", noted)
        engine.pause()
        requests = [engine.submit(prompt, **each) for prompt, each in zip(prompts, settings, strict=True)]
        engine.resume()
        results = [(each.result(WAIT), each.logprobs, each.finish_reason, each.stop_string) for each in requests]
        return results, [stored[each] for each in requests], engine.status()


def assert_changes_nothing(monkeypatch, model, prompts, settings, most=15, **options):
    """Bit for bit. Returns the answers."""
    plain, plain_stored, before = run(monkeypatch, model, prompts, settings, speculate=False, **options)
    answers = [tokens for tokens, *_ in plain]
    foresee(monkeypatch, prompts, answers, most)
    results, stored, status = run(monkeypatch, model, prompts, settings, **options)
    assert results == plain
    torch.testing.assert_close(stored, plain_stored, rtol=0, atol=0)
    assert 0 == before.draft_tokens < status.accepted_tokens < status.draft_tokens
    assert (status.generated_tokens, status.cache_bytes) == (before.generated_tokens, before.cache_bytes)
    return answers


def only_the_head_drafts(monkeypatch):
    """And its passes take no time."""
    drafts_are_free(monkeypatch)
    monkeypatch.setattr(head_drafts, "perf_counter", float)
    monkeypatch.setattr(speculation.Lookup, "chance", lambda self, depth: 0.0)


def assert_the_head_changes_nothing(monkeypatch, model, prompts, settings, **options):
    """Bit for bit. Returns the engine's status."""
    plain, plain_stored, _ = run(monkeypatch, model, prompts, settings, speculate=False, **options)
    only_the_head_drafts(monkeypatch)
    results, stored, status = run(monkeypatch, model, prompts, settings, **options)
    assert results == plain
    torch.testing.assert_close([each[:-2] for each in stored], plain_stored, rtol=0, atol=0)  # less the head's pages
    assert 0 < status.accepted_tokens < status.draft_tokens
    return status


ACROSS_A_PAGE = PAGE_SIZE - 9  # a prompt's length
