"""The router's two kernels and the sampler's race."""

import pytest
import torch

from mamba2_npu.backends import portable
from mamba2_npu.backends.ascend.decoder import race, router
from mamba2_npu.backends.portable.race import noise_size

from .compare import assert_near, column_slice

pytestmark = pytest.mark.usefixtures("chip")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "count", "width", "cores"), [(1, 128, 2688, 40), (5, 21, 37, 3), (2, 3, 8192, 1), (3, 600, 1, 1)]
)
def test_the_logits_are_not_rounded(chip, tokens, count, width, cores, dtype):
    chip.cores = cores
    x, weight = column_slice(tokens, width, dtype=dtype), torch.randn(count, width).to(dtype)
    logits = router.vector_product(x, weight)
    assert logits.dtype == torch.float32
    assert_near(logits, x.double() @ weight.double().T)


@pytest.mark.parametrize(("count", "top_k", "cores"), [(64, 6, 40), (3, 3, 1), (2048, 70, 2), (5, 1, 1)])
def test_the_softmax_of_the_chosen_and_a_nan_that_stays_in_its_token(chip, count, top_k, cores):
    chip.cores = cores
    logits = torch.randn(4, count) + 200
    logits[0] = torch.nan
    weights, ids = router.chosen_softmax(logits, top_k, 0.5)
    chosen, expected = logits[1:].double().topk(top_k)
    assert ids[1:].tolist() == expected.tolist() and ((ids >= 0) & (ids < count)).all() and weights[0].isnan().all()
    assert_near(weights[1:], chosen.softmax(1) / 2)


@pytest.mark.parametrize(
    ("rows", "vocab_size", "cores"), [(9, 1, 2), (30, 300, 40), (20, 4096, 3), (20, 4097, 1), (1, race.MOST_TOKENS, 1)]
)
def test_the_race_has_the_portable_winners(chip, rows, vocab_size, cores):
    chip.cores = cores
    scores, settings = -3 * torch.rand(rows, vocab_size), torch.empty(rows, 1 + noise_size(vocab_size)).exponential_()
    scores[:, 1::3], scores[:, -1] = -torch.inf, 0
    settings[:, 0].neg_()[0] = 0  # which leaves only the last token
    args = scores, settings[:, :1], settings[:, 1:]
    tokens = race.race(*args)
    assert torch.equal(tokens, portable.race(*args)) and tokens[0] == vocab_size - 1
