import io
import sys
from typing import NamedTuple

import pytest
import torch

from mamba2_npu import cli
from mamba2_npu.hf.loading import byte_tokenizer

from ..hf.tiny import tiny_model


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return Result(cli.main([*map(str, arguments), "--device", "cpu"]), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A byte-level model that only ever says ASCII, and its folder."""
    torch.manual_seed(0)
    model, folder = tiny_model(vocab_size=257), tmp_path_factory.mktemp("checkpoint")
    with torch.no_grad():
        model.lm_head.weight[:33] = model.lm_head.weight[127:] = 0
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model, folder
