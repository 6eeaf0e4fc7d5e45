"""Several adapters in one batch on the simulated NPU."""

import copy

import pytest
import torch

from benchmarks.ascend_decode import count_step
from mamba2_npu import Engine, quantize
from mamba2_npu.cli.model_report import error, prompt
from mamba2_npu.cli.small_models import MODELS, small_model
from tests.decoder.test_mixed import saved

DEVICE = torch.device("npu", 0)
NEMOTRON, GRANITE, *_ = MODELS
TARGETS = {
    NEMOTRON: {"target_modules": ["in_proj", "q_proj"], "target_parameters": ["experts.up_proj", "experts.down_proj"]},
    GRANITE: {"target_modules": ["input_linear"], "target_parameters": ["experts.gate_up_proj", "router.weight"]},
}


@pytest.mark.parametrize(("name", "kind"), [(NEMOTRON, "int8"), (NEMOTRON, None), (GRANITE, None)])
def test_answers_are_the_cpus_and_a_token_is_one_replay_and_one_wait(name, kind, tmp_path):
    on_cpu = small_model(name, shallow=True)
    on_cpu = quantize(on_cpu, kind, device=DEVICE) if kind else on_cpu  # so that every reference has the same weights
    other = {"target_modules": ["in_proj"], "use_dora": True, "trainable_token_indices": prompt(3)[:2]}
    sources, models = saved(on_cpu, tmp_path, TARGETS[name], other)
    # CANN's quantised GEMMs need 16 bits, and bf16 would give a token other experts.
    model = copy.deepcopy(on_cpu).to(DEVICE, torch.float16 if kind else torch.float32)
    with Engine(model, adapters=sources, frozen=True, max_batch=4, piece_length=5, cache_bytes=0) as engine:
        engine.pause()
        requests = [engine.submit(prompt(3), max_new_tokens=3, logprobs=0, adapter=each) for each in (*sources, None)]
        engine.resume()
        for at, request in enumerate(requests):
            errors = [error(reference, [prompt(3)], [request]) for reference in (*models, on_cpu)]
            assert errors.pop(at) < (min(errors) / 20 if kind else min(1e-3, min(errors) / 20))
        step = count_step(engine, 3, adapter="0")
    assert (step.replays, step.waits) == (1, 1)
