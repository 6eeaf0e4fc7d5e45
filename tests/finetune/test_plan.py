"""The memory that a preview announces."""

import pytest
import torch
import transformers
from torch import nn

from mamba2_npu.cli import main
from mamba2_npu.finetune.rehearsal import Rehearsal

from .peaks import announced, measured
from .runs import write_reviews

NEMOTRON = (
    {"hidden_size": 512, "vocab_size": 4096, "hybrid_override_pattern": "ME*EME", "head_dim": 64, "n_groups": 2}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "mamba_num_heads": 16, "mamba_head_dim": 64}
    | {"n_routed_experts": 48, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
    | {"moe_shared_expert_intermediate_size": 512}
)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "squares.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(500)))
    return ["--data", str(tmp_path / "squares.txt"), "--tokenizer", "bytes", "--held-out", "0", "--batch-size", "1"]


def test_a_rehearsal_counts_what_a_backward_keeps_and_holds_none_of_it():
    rehearsal = Rehearsal()
    weight = nn.Parameter(rehearsal.hollow(torch.empty(4096, 4096, device="meta")))
    x = rehearsal.hollow(torch.empty(8192, 4096, device="meta"))
    with rehearsal:
        y = (x @ weight).relu_().exp().view(-1)
        assert (rehearsal.size, type(y)) == (2 * x.nbytes, torch.Tensor)
        assert y.data_ptr() == x.data_ptr() and not y[:9].any()
        assert y.new_ones(3, dtype=torch.long).cumsum(0).tolist() == [1, 2, 3]
        y.sum().backward()
        del y
    assert rehearsal.size == weight.grad.nbytes
    assert rehearsal.peak >= 3 * x.nbytes


def test_a_plan_needs_neither_the_weights_nor_the_devices(text, tmp_path, capsys):
    config = transformers.NemotronHConfig(**NEMOTRON | {"hybrid_override_pattern": "ME", "n_routed_experts": 4})
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        size = 4 * transformers.NemotronHForCausalLM(config).num_parameters() / 8 / 2**20
    command = ["finetune", "fsdp", "--model", str(tmp_path), *text, "--device", "npu", "--processes", "8"]
    assert main([*command, "--preview"]) == 0
    shown = capsys.readouterr().out
    assert "Memory on each of 8 NPUs" in shown and "1 row of 2,048 tokens in bf16" in shown
    assert f" {size:.1f} MiB  weights" in shown and f" {2 * size:.1f} MiB  optimiser state" in shown
    assert main(command) == 1 and "needs --preview" in capsys.readouterr().err


def test_a_preview_refuses_what_the_run_would(text, tmp_path, capsys):
    command = ["finetune", "demo", "--preview", "--processes", "2"]
    assert main([*command, "--data", write_reviews(tmp_path / "reviews.csv"), "--context-parallel", "2"]) == 1
    assert "context_parallel cannot split" in capsys.readouterr().err
    assert main([*command, *text, "--fsdp", "--set", "trainer.optim=adafactor"]) == 1
    assert "cannot update sharded weights" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "flags"), [(1, "--lora {} --quantize int4 --max-length 2048"), (2, "--fsdp --max-length 256")]
)
def test_the_plan_is_within_a_fifth_of_the_peak(text, tmp_path, processes, flags):
    transformers.NemotronHForCausalLM(transformers.NemotronHConfig(**NEMOTRON)).bfloat16().save_pretrained(
        tmp_path / "m"
    )
    arguments = ["--model", tmp_path / "m", *text, "--output-dir", tmp_path / "run", "--max-steps", 2, *flags.split()]
    each, first = announced(arguments, processes)
    peaks = measured(arguments, processes)
    assert [first, each][:processes] == pytest.approx(peaks, rel=0.2)
