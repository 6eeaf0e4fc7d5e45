import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mamba2_npu.hf.model import loss as loss_module
from mamba2_npu.hf.model.loss import IGNORED
from mamba2_npu.nn.layers import Projection
from mamba2_npu.nn.layout import SeqLayout

VOCABULARY, WIDTH = 50, 12


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss_module, "LOGITS_PER_CHUNK", 7 * VOCABULARY)
    monkeypatch.setattr(loss_module, "MIN_ROWS_PER_CHUNK", 1)
    monkeypatch.setattr(loss_module, "WEIGHT_ROWS_PER_SLAB", 16)


def next_token_targets(labels, *padding_and_documents):
    return loss_module.next_token_targets(labels, SeqLayout.of(labels, *padding_and_documents), labels)


def causal_lm_loss(hidden, head, labels, attention_mask=None, shift_labels=None, **options):
    targets = loss_module.next_token_targets(hidden, SeqLayout.of(hidden, attention_mask), labels, shift_labels)
    return loss_module.causal_lm_loss(hidden, Projection(head, "auto"), targets, **options)


def sample(dtype=torch.float32, length=20):
    hidden = torch.randn(2, length, WIDTH, dtype=dtype, requires_grad=True)
    labels = torch.randint(VOCABULARY, (2, length)).masked_fill(torch.rand(2, length) < 0.3, IGNORED)
    return hidden, nn.Linear(WIDTH, VOCABULARY, bias=False, dtype=dtype), labels


def with_all_logits(hidden, head, labels):
    return F.cross_entropy(head(hidden).double()[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def loss_and_gradients(function, hidden, head, labels):
    loss = function(hidden, head, labels)
    return [value.double() for value in (loss, *torch.autograd.grad(3 * loss, [hidden, *head.parameters()]))]


@pytest.mark.parametrize("head_kind", ["plain", "hooked", "biased"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 1e-2), (torch.half, 2e-3)]
)
def test_loss_and_gradients_are_those_of_the_whole_logits(dtype, tolerance, head_kind):
    hidden, head, labels = sample(dtype)
    if head_kind == "hooked":
        head.register_forward_hook(lambda module, args, logits: 2 * logits)
    if head_kind == "biased":
        head = nn.Linear(WIDTH, VOCABULARY, dtype=dtype)
    torch.testing.assert_close(
        loss_and_gradients(causal_lm_loss, hidden, head, labels),
        loss_and_gradients(with_all_logits, hidden, head, labels),
        atol=tolerance,
        rtol=tolerance,
    )


def test_autocast_gives_an_fp32_loss_and_fp32_gradients():
    hidden, head, labels = sample()
    with torch.autocast("cpu", torch.bfloat16):
        loss = causal_lm_loss(hidden, head, labels)
    loss.backward()
    assert loss.dtype == head.weight.grad.dtype == torch.float32
    expected = loss_and_gradients(with_all_logits, hidden, head, labels)
    torch.testing.assert_close(
        [loss, hidden.grad, head.weight.grad],
        [expected[0], expected[1] / 3, expected[2] / 3],
        atol=1e-2,
        rtol=1e-2,
        check_dtype=False,
    )


def test_gradcheck_with_a_frozen_head():
    hidden, head, labels = sample(torch.float64, length=5)
    head.requires_grad_(False)
    assert torch.autograd.gradcheck(lambda x: causal_lm_loss(x, head, labels), hidden)


def test_second_derivatives():
    hidden, head, labels = sample(torch.float64, length=3)
    assert torch.autograd.gradgradcheck(
        lambda x, _: causal_lm_loss(x, head, labels), (hidden, head.weight), fast_mode=True
    )


@pytest.mark.slow
def test_compiles_into_one_graph():
    hidden, head, labels = sample()
    compiled = torch.compile(causal_lm_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(
        loss_and_gradients(compiled, hidden, head, labels), loss_and_gradients(causal_lm_loss, hidden, head, labels)
    )


@pytest.mark.parametrize("hooked", [False, True])
def test_no_tensor_holds_more_than_a_chunk_of_logits(hooked):
    hidden, head, labels = sample(length=200)
    if hooked:
        head.register_forward_hook(lambda *_: None)
    with torch.profiler.profile(record_shapes=True) as profile:
        causal_lm_loss(hidden, head, labels).backward()
    shapes = [shape for event in profile.events() for shape in event.input_shapes if shape[-1:] == [VOCABULARY]]
    assert 0 < max(shape[0] for shape in shapes if shape[0] != WIDTH) <= 7


def test_targets_stop_at_documents_and_skip_masked_positions():
    labels = torch.tensor([[10, 11, 12, 13, 14, 15, 16, 17]])
    mask = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 0]])
    documents = torch.tensor([[0, 0, 0, 0, 0, 1, 1, 1]])
    none = IGNORED
    assert next_token_targets(labels).tolist() == [[11, 12, 13, 14, 15, 16, 17, none]]
    assert next_token_targets(labels, None, documents).tolist() == [[11, 12, 13, 14, none, 16, 17, none]]
    assert next_token_targets(labels, mask, documents).tolist() == [[none, 12, 14, none, none, 16, none, none]]


def test_nan_at_a_masked_position_reaches_nothing():
    hidden, head, labels = sample()
    mask = torch.ones_like(labels)
    mask[0, 3] = 0
    clean = causal_lm_loss(hidden, head, labels, attention_mask=mask)
    loss = causal_lm_loss(hidden.masked_fill(mask[..., None] == 0, torch.nan), head, labels, attention_mask=mask)
    loss.backward()
    assert loss == clean
    assert head.weight.grad.isfinite().all()


def test_the_divisor_and_shifted_labels_can_be_given():
    hidden, head, labels = sample()
    mean, count = causal_lm_loss(hidden, head, labels), (labels[:, 1:] != IGNORED).sum()
    torch.testing.assert_close(causal_lm_loss(hidden, head, labels, num_items_in_batch=1), mean * count)
    assert causal_lm_loss(hidden, head, labels, shift_labels=F.pad(labels[:, 1:], (0, 1), value=IGNORED)) == mean


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_batch_with_no_target_has_zero_loss_and_gradients(dtype):
    hidden, head, labels = sample(dtype)
    values = loss_and_gradients(causal_lm_loss, hidden, head, torch.full_like(labels, IGNORED))
    assert not any(value.any() for value in values)


def test_wrong_labels_are_refused():
    hidden, head, labels = sample()
    with pytest.raises(ValueError, match="labels has 50 among its values; expected token ids below 50"):
        causal_lm_loss(hidden, head, torch.full_like(labels, VOCABULARY))
    with pytest.raises(ValueError, match=r"shape \[2, 19\]; expected \[2, 20\]"):
        causal_lm_loss(hidden, head, labels[:, 1:])
