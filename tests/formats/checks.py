import copy

import pytest
import torch

from mamba2_npu import Engine
from mamba2_npu.nn.layers import set_backend
from mamba2_npu.quantization import prepare
from tests.hf.tiny import close, tokens


@torch.no_grad()
def assert_same_logits(model, expected):
    """The CPU's kernels round activations to 16 bits, which these lively models magnify. The portable ones do not."""
    ids, portable = tokens(2, 9), copy.deepcopy(model)
    set_backend(portable, "portable")
    close(prepare(portable)(ids).logits, expected(ids).logits, 1e-4)
    close(model(ids).logits, expected(ids).logits, 5e-3)


@torch.no_grad()
def assert_the_engine_agrees(source, expected):
    prompt = tokens(7).tolist()
    with Engine(source) as engine:
        request = engine.submit(prompt, max_new_tokens=3, logprobs=0, stop_tokens=())
        answer = request.result()
    rows = expected(torch.tensor([prompt + answer[:-1]])).logits[0, -3:].log_softmax(-1)
    wanted = [row[token].item() for row, token in zip(rows, answer, strict=True)]
    assert [each.logprob for each in request.logprobs] == pytest.approx(wanted, abs=1e-2)
