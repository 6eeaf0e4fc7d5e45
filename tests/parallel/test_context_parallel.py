"""Rows that are split over several processes give one process's outputs and gradients."""

import pytest
import torch
import torch.distributed as dist
import transformers

from mamba2_npu import Mamba2Block, Mamba2ForSequenceClassification, context_parallel, convert
from tests.closeness import assert_close
from tests.hf.tiny import tiny_hybrid, tiny_model, tokens

from . import hybrid_ranks, ranks


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("cases", [ranks, hybrid_ranks], ids=["ours", "converted"])
def test_outputs_and_gradients_equal_one_process_s(cases, count, tmp_path):
    torch.multiprocessing.spawn(cases.main, (count, tmp_path / "store"), nprocs=count)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny_hybrid("falcon_h1"), r"layers\.0\.mamba is a FalconH1Mixer"),
        (
            lambda: convert(tiny_hybrid("bamba", rope_parameters={"rope_type": "dynamic", "factor": 2.0})),
            "rotary_emb is a BambaRotaryEmbedding",
        ),
        (
            lambda: convert(transformers.Zamba2ForSequenceClassification(tiny_hybrid("zamba2").config)),
            "is a Zamba2ForSequenceClassification",
        ),
        (lambda: torch.nn.Sequential(Mamba2Block(32), torch.nn.LSTM(32, 32)), "1 is a LSTM"),
        (lambda: tiny_hybrid("mamba2"), r"layers\.0\.mixer is a Mamba2Mixer"),
        (lambda: torch.nn.Sequential(Mamba2Block(32), torch.nn.MultiheadAttention(32, 2)), "1 is a MultiheadAttention"),
        (lambda: tiny_model(Mamba2ForSequenceClassification), "is a Mamba2ForSequenceClassification"),
        (lambda: torch.nn.Linear(2, 2), "holds no Mamba2Block"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(one_rank, make, message):
    with pytest.raises(ValueError, match=message):
        context_parallel(make())


@pytest.mark.parametrize("make", [tiny_model, lambda: convert(tiny_hybrid("granite"))])
def test_calls_that_would_be_wrong_are_refused(one_rank, make):
    model, ids = context_parallel(make()), tokens(1, 4)
    assert model(ids).cache is None
    for call in (lambda: model(ids, use_cache=True), lambda: model.generate(ids, use_cache=False)):
        with pytest.raises(ValueError, match="cannot be used under context_parallel"):
            call()
    with pytest.raises(ValueError, match="give seq_idx"):
        model(ids, cu_seqlens=[0, 2, 4])


def test_a_converted_model_refuses_what_needs_whole_rows(one_rank):
    model, ids = context_parallel(convert(tiny_hybrid("bamba"))), tokens(1, 4)
    with pytest.raises(ValueError, match="output_attentions cannot"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="slice of a mask"):
        model(ids, attention_mask=torch.ones(1, 1, 4, 4))
    model.loss_function = lambda logits, **_: logits.sum()
    with pytest.raises(ValueError, match="loss_function of your own"):
        model(ids, labels=ids)


def test_other_models_on_its_config_and_its_files_keep_their_attention(one_rank, tmp_path):
    model, ids, mask = tiny_hybrid("bamba"), tokens(1, 4), torch.tensor([[0, 1, 1, 1]])
    other = type(model)(model.config)
    before = other(ids, mask).logits
    logits = context_parallel(convert(model))(ids).logits
    assert torch.equal(other(ids, mask).logits, before)
    model.save_pretrained(tmp_path)
    assert "context_parallel" not in (tmp_path / "config.json").read_text()
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, logits)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        context_parallel(Mamba2Block(32))
