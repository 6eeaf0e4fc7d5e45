"""`vllm serve` with its usual processes and torch.compile, through OpenAI's client."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import pytest
import tokenizers
import transformers

from tests.vllm.models import VOCAB, expected_logprobs, small_model

ANNOUNCEMENT = "mamba2_npu runs the Mamba2 mixer and its gated norm on its cpu kernels"


def save_tokenizer(folder):
    """Token i is the word `wi`."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


@contextmanager
def server(folder, log, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_CPU_CI_ENV": "1",
    }  # no Inductor
    with log.open("w") as file:
        process = subprocess.Popen([*command, *options], env=environment, stdout=file, stderr=file, process_group=0)
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        deadline = time.monotonic() + 1200
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(0.5)
        yield client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def test_two_workers_serve_nemotron_and_say_so_once(tmp_path):
    model, folder, log = small_model("nemotron_h"), tmp_path / "model", tmp_path / "log"
    model.save_pretrained(folder)
    save_tokenizer(folder)
    prompts = [[5, 6, 7], list(range(10, 210))]
    options = "--tensor-parallel-size 2 --dtype float32 --max-model-len 512 --max-num-seqs 4"
    options += ' --max-num-batched-tokens 160 --kv-cache-memory-bytes 64M --kernel-config {"enable_jit_warmup":false}'
    with server(folder, log, *options.split()) as client:
        answer = client.completions.create(
            model=str(folder),
            prompt=[" ".join(f"w{token}" for token in prompt) for prompt in prompts],
            max_tokens=6,
            temperature=0,
            logprobs=0,
            extra_body={"ignore_eos": True},
        )
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        new = [int(word[1:]) for word in choice.text.split()]
        best = expected_logprobs(model, prompt, new).max(1)
        assert len(new) == 6 and new == best.indices.tolist()
        assert choice.logprobs.token_logprobs == pytest.approx(best.values.tolist(), abs=1e-4)
    assert log.read_text().count(ANNOUNCEMENT) == 1
