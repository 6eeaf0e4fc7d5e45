"""What the hybrids' benchmark counts and writes, and that each of its rows runs."""

import gguf
import pytest
import torch
import transformers

from benchmarks import hybrids, shapes, streaming
from benchmarks.gguf_file import write_gguf
from mamba2_npu import quantize

SMALL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["mamba", "attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "mamba_n_heads": 2,
    "mamba_d_state": 16,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "intermediate_size": 32,
    "shared_intermediate_size": 32,
}


def small_granite(monkeypatch, **changes):
    monkeypatch.setitem(shapes.SHAPES, "small", shapes.SHAPES["granite"] | SMALL | changes)
    torch.manual_seed(0)
    return shapes.random_hybrid("small", torch.float32)


@pytest.mark.parametrize(("kind", "bytes_per_group"), [("int8", 34), ("int4", 18)])
def test_a_token_reads_its_own_experts_and_the_head(monkeypatch, kind, bytes_per_group):
    def active(**changes):
        return streaming.active_bytes(quantize(small_granite(monkeypatch, **changes), kind))

    layers, expert, router_row = 2, 3 * 64 * 32 // 32 * bytes_per_group, 64 * 4
    assert active(num_experts_per_tok=3) - active() == layers * expert
    assert active(num_local_experts=9) - active() == layers * router_row
    assert active(tie_word_embeddings=False) == active()


def test_the_gguf_file_has_every_weight_with_gates_apart(monkeypatch, tmp_path):
    model = small_granite(monkeypatch)
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(write_gguf(model, tmp_path / "m.gguf")).tensors}
    assert sum(values.size for values in stored.values()) == model.num_parameters()
    halves = [torch.tensor(stored[f"blk.1.ffn_{half}_exps.weight"]) for half in ("gate", "up")]
    assert torch.equal(torch.cat(halves, dim=1), model.model.layers[1].block_sparse_moe.experts.gate_up_proj)


@pytest.mark.slow
def test_every_row_runs_on_a_checkpoint(monkeypatch, tmp_path, capsys):
    small_granite(monkeypatch).save_pretrained(tmp_path / "small")
    monkeypatch.setattr(streaming, "BUFFER_BYTES", 2**20)
    monkeypatch.setattr(hybrids, "LONG_PROMPT", 64)
    models = ["--shapes", "--checkpoint", tmp_path / "small", "--types", "int4", "--work", tmp_path / "work"]
    sizes = ["--rounds", 1, "--new-tokens", 4, "--threads", torch.get_num_threads()]
    hybrids.main([*map(str, models + sizes), "--no-llama-cpp", "--only", *hybrids.ROWS])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| small, ")]
    assert [row[0].removeprefix("| small, ") for row in rows] == [
        "prefill of 512",
        "decode",
        "decode of 8 sequences",
        "decode after 64 tokens",
        "decode with an adapter",
        "8 requests",
    ]


@pytest.mark.slow
def test_every_interface_is_timed(monkeypatch, tmp_path, capsys):
    from benchmarks import interfaces  # it imports lm-eval

    small_granite(monkeypatch, vocab_size=320).save_pretrained(tmp_path / "small")
    models = ["--shapes", "--checkpoint", tmp_path / "small", "--types", "int8", "--work", tmp_path / "work"]
    sizes = ["--rounds", 1, "--new-tokens", 3, "--batches", 2, "--length", 64, "--context", 96]
    options = ["--threads", torch.get_num_threads(), "--only", *interfaces.ROWS, "context"]
    monkeypatch.setattr(transformers.logging, "set_verbosity_error", lambda: None)
    interfaces.main(list(map(str, models + sizes + options)))
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| small in int8, ")]
    assert len(rows) == 16 and all(float(row[3].split()[0]) >= 0 for row in rows)
