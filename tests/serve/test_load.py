"""Clients that leave, stall or crowd the server, and what it reports."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import serve_soak
from mamba2_npu import cli

from .conftest import ENDLESS, HELLO, seeded_model, wait_until
from .templates import tokenizer_for


def metrics(server):
    with closing(server.send(None, "/metrics", method="GET")) as connection:
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name.removeprefix("mamba2_npu_"), *sample.labels.values()): sample.value for sample in samples}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slots_and_its_places_in_the_queue(serve, stream):
    server = serve(max_batch=2)
    with closing(server.send({"prompt": "a", "n": 3, "stream": stream} | ENDLESS)):
        wait_until(lambda: (server.engine.status().active, server.engine.status().queued) == (2, 1))
    wait_until(lambda: ("responses_total", "499") in metrics(server))
    assert server.engine.status().cancelled == 3 and server.complete(max_tokens=1).usage.completion_tokens == 1


def test_a_client_that_does_not_read_holds_up_nobody_and_loses_nothing(serve):
    server = serve(max_batch=1)
    server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    fields = ENDLESS | {"messages": HELLO, "max_tokens": 500, "stream": True, "logprobs": True, "top_logprobs": 20}
    with closing(server.send(fields, "/v1/chat/completions")) as slow:
        wait_until(lambda: server.engine.status().submitted)
        assert server.complete(max_tokens=1).usage.completion_tokens == 1
        wait_until(lambda: server.engine.status().completed == 2)
        assert metrics(server)["responses_total", "200"] == 1
        *events, done = slow.getresponse().read().decode().strip().split("\n\n")
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    assert "".join(delta.get("content", "") for delta in deltas) == "a" * 500 and done == "data: [DONE]"


def test_a_full_queue_is_a_429_and_a_request_is_queued_whole_or_not_at_all(serve):
    server = serve(max_batch=2, max_queue=1)
    server.engine.pause()
    with closing(server.send({"prompt": "a", "n": 2, "max_tokens": 1})) as waiting:
        wait_until(lambda: server.engine.status().queued == 2)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.complete(n=2)
        assert refusal.value.response.headers["retry-after"] == "1" and server.engine.status().queued == 2
        server.engine.resume()
        assert waiting.getresponse().status == 200


def test_a_failure_reaches_only_its_client_and_logs_no_prompt(serve, caplog):
    def fail(module, inputs):
        if (inputs[0] == ord("!")).any():
            raise RuntimeError("cannot take " + bytes(inputs[0][0].tolist()).decode())

    model = seeded_model()
    model.get_input_embeddings().register_forward_pre_hook(fail)
    server, prompt = serve(model=model), "private!"
    with pytest.raises(openai.InternalServerError, match=prompt):
        server.complete(prompt)
    with pytest.raises(openai.APIError, match=prompt):
        list(server.complete(prompt, stream=True))
    assert server.complete(max_tokens=1).usage.completion_tokens == 1
    assert caplog.text.count("failed with RuntimeError") == 2 and prompt not in caplog.text
    assert metrics(server)["responses_total", "500"] == 2


def test_metrics_and_health(serve):
    server = serve()
    for _ in range(2):
        server.complete("a" * 20, **ENDLESS | {"max_tokens": 3})
    server.post({})
    expected = {
        ("responses_total", "200"): 2,
        ("responses_total", "400"): 1,
        ("requests_running",): 0,
        ("prefilled_tokens_total",): 20,
        ("cached_tokens_total",): 20,
        ("generated_tokens_total",): 6,
        ("first_token_seconds_count",): 2,
        ("request_seconds_count",): 2,
    }
    wait_until(lambda: expected.items() <= metrics(server).items())
    assert server.post(None, "/health", method="GET") == (200, {"status": "ok"})
    server.engine.close()
    assert server.post(None, "/health", method="GET")[0] == 503


@pytest.mark.slow
def test_no_answer_is_lost_or_wrong_among_disconnects_and_bad_bodies(serve):
    server = serve("default")
    soak = serve_soak.Soak(server.url, "tiny", server.model, server.tokenizer)
    outcomes = soak.run(range(150))
    assert outcomes.keys() == {"right", "left", "refused"} and outcomes.total() == 150
    wait_until(lambda: not (server.engine.status().active or server.engine.status().queued))
    assert server.engine.status().failed == 0


@pytest.mark.slow
def test_the_command_finishes_its_requests_at_sigterm_and_logs_no_prompt(tmp_path):
    seeded_model().save_pretrained(tmp_path)
    tokenizer_for(None).save_pretrained(tmp_path)
    flags = ["--port=0", "--device=cpu", "--served-model-name=tiny", "--chat-template=default", "--max-batch=1"]
    command = [sys.executable, "-m", "mamba2_npu", "serve", tmp_path, *flags]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"MAMBA2_NPU_API_KEY": "k"}
    ) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith("Serving"))
            address = re.fullmatch(r"Serving tiny at (http://127.0.0.1:\d+/v1)\n", ready)[1]
            client = openai.OpenAI(base_url=address, api_key="k", max_retries=0)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list(extra_query={"prompt": "Hello"})
            fields = ENDLESS | {"model": "tiny", "messages": HELLO, "max_tokens": 600, "stream": True}
            running, queued = (client.chat.completions.create(**fields) for _ in range(2))
            process.send_signal(signal.SIGTERM)
            for stream in (running, queued):
                assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "a" * 600
            assert (process.wait(), process.stderr.read()) == (0, "")
        finally:
            with suppress(ProcessLookupError):
                process.kill()


def test_the_command_refuses_before_it_loads_the_model(capsys, monkeypatch):
    def refusal(*flags):
        assert cli.main(["serve", "absent/folder/model", *flags]) == 1
        return capsys.readouterr().err

    monkeypatch.delenv("MAMBA2_NPU_API_KEY", raising=False)
    assert "not empty" in refusal("--port=0", "--api-key=")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on 127.0.0.1" in refusal(f"--port={taken.getsockname()[1]}")
    monkeypatch.setattr("mamba2_npu.serve.guard.is_loopback", lambda host: False)
    assert "give --api-key, or --no-api-key" in refusal("--port=0")
    for flag in ("--api-key=k", "--no-api-key"):
        assert "absent/folder/model" in refusal("--port=0", flag)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.delitem(sys.modules, "mamba2_npu.serve.listening")
    assert "pip install '.[serve]'" in refusal("--port=0")
