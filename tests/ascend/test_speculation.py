"""Speculation on the simulated NPU: the same bits as without it, in two replays and one wait for each pass."""

from functools import partial

import pytest
import torch

from mamba2_npu import Engine
from mamba2_npu.decoder.decoder import Decoder
from mamba2_npu.engine.verifier import Verifier
from tests.ascend.standin import ledger
from tests.ascend.standin.launches import recording
from tests.engine.drafting import ACROSS_A_PAGE, assert_changes_nothing, drafts_are_free, foresee, run
from tests.engine.support import WAIT, hybrid, prompt, tiny_model

from .test_engine import on_npu
from .test_sampling import PENALTIES, waits

PROMPTS = [prompt(ACROSS_A_PAGE + 3), prompt(3, 1)]
SAMPLED = {"temperature": 1.5, "seed": 1, "logprobs": 2, "max_new_tokens": 14}
MODELS = {
    "mamba2": lambda: on_npu(tiny_model(torch.float32, num_hidden_layers=1)).bfloat16(),
    "falcon_h1": lambda: hybrid("falcon_h1", head_dim=16, num_hidden_layers=1).half().npu(),
    "nemotron_h": lambda: hybrid("nemotron_h", head_dim=16, hybrid_override_pattern="ME*").bfloat16().npu(),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_changes_nothing(name, monkeypatch):
    settings = [SAMPLED | PENALTIES | {"top_p": 0.9}, SAMPLED | {"temperature": 0}]
    with ledger.late():
        assert_changes_nothing(monkeypatch, MODELS[name](), PROMPTS, settings, most=4, max_batch=2)


def test_a_processor_sees_only_tokens_that_count_and_no_graphs_are_needed(monkeypatch):
    seen = []
    watched = SAMPLED | {"logits_processor": lambda ids, scores: seen.append(ids.shape[1]) or scores}
    prompts, options = [prompt(2), prompt(3, 1)], {"max_batch": 2, "graphs": False}
    assert_changes_nothing(monkeypatch, MODELS["mamba2"](), prompts, [watched, SAMPLED], most=4, **options)
    assert seen == [*range(2, 16)] * 2


def test_a_pass_is_two_replays_and_one_wait_and_launches_no_layer(monkeypatch):
    drafts_are_free(monkeypatch)
    passes, keep = [], Verifier.keep
    monkeypatch.setattr(Verifier, "keep", lambda self, accepted: passes.append(accepted) or keep(self, accepted))
    with Engine(MODELS["falcon_h1"](), frozen=True, max_batch=1) as engine:
        submit = partial(engine.submit, [5] * 20, max_new_tokens=9, logit_bias={5: 99})
        for _ in range(2):  # captures, compares, and caches the prompt
            submit().result(WAIT)
        passes.clear()
        replays = ledger.count("replays")
        tokens, count, log = waits(lambda: submit().result(WAIT))
    assert (tokens, passes) == ([5] * 9, [[7]])
    assert (count, ledger.count("replays") - replays) == (2, 2)  # one wait is for the first token
    assert not [launch.name for launch in log if launch.name.startswith(("varlen", "step", "attention"))]


def test_a_pass_without_graphs_launches_one_kernel_more_for_attention_and_two_for_the_replay(monkeypatch):
    drafts_are_free(monkeypatch)
    with Engine(MODELS["falcon_h1"](), frozen=True, max_batch=1, graphs=False) as engine:
        for _ in range(3):
            with recording() as log:
                engine.submit([5] * 20, max_new_tokens=9, logit_bias={5: 99}).result(WAIT)
    ours = [launch.name for launch in log if launch.name.startswith(("varlen", "step", "attention"))]
    attention = ["attention_finish", "attention_decode_fp16", "attention_finish"]
    assert ours == [*attention, *["varlen_conv", "varlen_scan"] * 2]


def test_a_gemm_that_rounds_by_its_rows_turns_drafts_off(monkeypatch):
    model, logits, settings = MODELS["mamba2"](), Decoder.logits, [SAMPLED]
    monkeypatch.setattr(Decoder, "logits", lambda *call: logits(*call) * (1 + (len(call[1]) > 1) / 128))
    plain, stored, _ = run(monkeypatch, model, PROMPTS[1:], settings, speculate=False, max_batch=1)
    foresee(monkeypatch, PROMPTS[1:], [plain[0][0]], most=4)
    results, states, status = run(monkeypatch, model, PROMPTS[1:], settings, max_batch=1)
    assert (results, status.draft_tokens) == (plain, 0)
    torch.testing.assert_close(states, stored, rtol=0, atol=0)


def test_a_gemm_that_rounds_a_lone_row_otherwise_turns_drafts_off_for_two_answers_too(monkeypatch):
    """Or the longer answer would go on alone from another token."""
    model, logits, settings = MODELS["mamba2"](), Decoder.logits, [SAMPLED | {"max_new_tokens": 9}, SAMPLED]
    monkeypatch.setattr(Decoder, "logits", lambda *call: logits(*call) * (1 + (len(call[1]) > 1) / 128))
    prompts = [prompt(2), prompt(3, 1)]
    plain, *_ = run(monkeypatch, model, prompts, settings, speculate=False, max_batch=2)
    foresee(monkeypatch, prompts, [tokens for tokens, *_ in plain], most=4)
    results, _, status = run(monkeypatch, model, prompts, settings, max_batch=2)
    assert (results, status.draft_tokens) == (plain, 0)


def test_the_portable_attention_keeps_a_wrong_drafts_nan_from_the_tokens_before_it(monkeypatch):
    """fp32 has no kernel. Torch's own ops may round by their rows, so the comparison is taken as passed."""
    model, settings = hybrid("falcon_h1", num_hidden_layers=1), [SAMPLED | {"logit_bias": {63: -torch.inf}}]
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.get_input_embeddings().weight.data[63] = torch.nan
    ((plain, *_),), *_ = run(monkeypatch, model.npu(), [[1, 2]], settings, speculate=False, max_batch=1)
    foresee(monkeypatch, [[1, 2]], [plain], most=4, wrong=0.4, mistake=lambda _: 63)
    monkeypatch.setattr(Verifier, "_run_compared", lambda self, _: self._run())
    ((tokens, *_),), _, status = run(monkeypatch, model, [[1, 2]], settings, max_batch=1)
    assert tokens == plain and 0 < status.accepted_tokens < status.draft_tokens
