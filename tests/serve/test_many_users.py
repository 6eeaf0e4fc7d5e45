"""Keys, fair shares, health, web pages and the operator's defaults."""

import argparse
import socket
import threading
from contextlib import ExitStack, closing

import pytest
import torch

from mamba2_npu.cli import serve as command
from mamba2_npu.cli.sampling_options import set_default_settings
from mamba2_npu.serve import app, delivery, health, listening

from ..engine.support import Gate
from .conftest import ENDLESS, seeded_model, wait_until
from .templates import tokenizer_for
from .test_load import metrics

ANN, BOB = ({"authorization": f"Bearer {key}"} for key in ("ann", "bob"))
ONE = {"prompt": "a", "max_tokens": 1}
PAGE = "https://chat.example"


def arguments(*flags):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(["model", *flags])


def get(server, path, headers=None, method="GET"):
    with closing(server.send(None, path, headers, method)) as connection:
        return connection.getresponse()


def test_each_key_and_each_label_has_its_own_prefixes(serve):
    server = serve(api_key=["ann", "bob"])
    labels = [
        {name: value} for name in ("user", "safety_identifier", "prompt_cache_key", "cache_salt") for value in "xy"
    ]
    callers = [(key, label) for key in (ANN, BOB) for label in [{}, {"user": "x", "cache_salt": "x"}, *labels]]
    for expected in (0, 20):
        answers = [server.post(ONE | {"prompt": "a" * 20} | label, headers=key)[1] for key, label in callers]
        assert {answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers} == {expected}
    assert server.post(ONE, headers={"authorization": "Bearer annbob"})[0] == 401
    assert [get(server, "/metrics", key).status for key in (ANN, BOB, None)] == [200, 403, 401]


def test_keys_come_from_flags_or_from_the_lines_of_the_variable(monkeypatch):
    monkeypatch.setenv(command.KEY_VARIABLE, "a,b\r\n\nc\n")
    assert command._api_keys(arguments()) == ["a,b", "c"]
    assert command._api_keys(arguments("--api-key=d", "--api-key=e")) == ["d", "e"]
    assert command._api_keys(arguments("--no-api-key")) == []
    monkeypatch.setenv(command.KEY_VARIABLE, "\n")
    with pytest.raises(ValueError, match="not empty"):
        command._api_keys(arguments())


def test_a_request_that_takes_every_slot_and_the_whole_queue_holds_up_no_other(serve):
    server = serve(max_batch=2, max_queue=2)
    with closing(server.send({"prompt": "a", "n": 4} | ENDLESS)):
        wait_until(lambda: server.engine.status().submitted == 4)
        assert server.post(ONE)[0] == 200 and server.engine.status().completed == 1


def test_a_key_that_fills_the_queue_leaves_another_its_share(serve):
    server = serve(api_key=["ann", "bob"], max_batch=2, max_queue=2)
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(closing(server.send({"prompt": "a"} | ENDLESS, headers=ANN)))
        wait_until(lambda: server.engine.status().submitted == 4)
        assert [server.post(ONE | {"n": n}, headers=key)[0] for key, n in [(ANN, 1), (BOB, 2), (BOB, 3)]] == [
            429,
            200,
            429,
        ]


def test_large_bodies_keep_no_smaller_one_waiting_and_are_dropped_when_their_clients_leave(serve, monkeypatch):
    server, parse, release, parsed = serve(), app.parse_body, threading.Event(), []

    def slowly(body, kind):
        if len(body) > 100_000:
            parsed.append(1)
            release.wait()
        return parse(body, kind)

    monkeypatch.setattr(app, "parse_body", slowly)
    try:
        with ExitStack() as stack:
            for _ in range(40):
                stack.enter_context(closing(server.send(ONE | {"user": "a" * 100_000})))
            wait_until(lambda: parsed)
            assert [server.post(ONE | {"user": "a" * size})[0] for size in (1, 10_000)] == [200, 200]
        assert server.post(ONE)[0] == 200
    finally:
        release.set()
    wait_until(lambda: sum(count for (name, *_), count in metrics(server).items() if name == "responses_total") == 43)
    assert len(parsed) < 40


def test_every_response_is_counted_once(serve, monkeypatch):
    server = serve(api_key="ann", max_batch=1, max_queue=1)
    statuses = [
        server.post(ONE, headers=ANN)[0],
        server.post(ONE)[0],
        server.post(ONE, headers=ANN | {"origin": PAGE})[0],
        get(server, "/absent", ANN).status,
        get(server, "/v1/completions", ANN).status,
    ]
    with socket.create_connection(("127.0.0.1", server.port), timeout=300) as client:
        client.sendall(b"not HTTP\r\n\r\n")
        statuses.append(int(client.recv(100).split()[1]))
    assert statuses == [200, 401, 403, 404, 405, 400] and get(server, "/health").status == 200
    value = server.service.metrics.registry.get_sample_value
    wait_until(lambda: all(value("mamba2_npu_responses_total", {"status": str(each)}) == 1 for each in statuses))
    assert value("mamba2_npu_monitoring_responses_total", {"status": "200"}) == 1

    monkeypatch.setattr(listening, "_SPARE_CONNECTIONS", -1)
    crowded = serve(max_batch=1, max_queue=1)
    with socket.create_connection(("127.0.0.1", crowded.port)):
        assert crowded.post(ONE)[0] == 503
    assert crowded.service.metrics.registry.get_sample_value("mamba2_npu_responses_total", {"status": "503"}) == 1


@torch.no_grad()
def test_health_follows_whether_the_model_can_answer(serve, monkeypatch):
    monkeypatch.setattr(health, "WAIT_SECONDS", 300)
    server = serve()
    weight = server.model.backbone.norm_f.weight
    assert get(server, "/health").status == 200
    weight.fill_(torch.nan)
    assert get(server, "/health").status == 503
    weight.fill_(1)
    assert get(server, "/health").status == 200


def test_health_bears_a_slow_step_but_not_a_stuck_one_and_asks_for_one_token(serve, monkeypatch):
    monkeypatch.setattr(health, "WAIT_SECONDS", 0.01)
    server, gate = serve(), Gate()
    server.engine.submit([1], on_token=gate)
    gate.wait()
    try:
        assert [get(server, "/health").status for _ in range(3)] == [200] * 3 and server.engine.status().queued == 1
        monkeypatch.setattr(health, "STUCK_SECONDS", 0.005)
        assert get(server, "/health").status == 503
    finally:
        gate.open()
    wait_until(lambda: get(server, "/health").status == 200)


@torch.no_grad()
def test_the_command_does_not_say_that_it_serves_a_model_that_cannot_answer(tmp_path, capsys):
    model = seeded_model()
    model.backbone.norm_f.weight.fill_(torch.nan)
    model.save_pretrained(tmp_path)
    tokenizer_for(None).save_pretrained(tmp_path)
    args = arguments("--port=0", "--device=cpu")
    args.model = str(tmp_path)
    with pytest.raises(ValueError, match=r"the model cannot answer.*not finite"):
        command.run(args)
    assert "Serving" not in capsys.readouterr().err


def test_only_a_named_page_may_call_and_it_needs_the_key_too(serve, server):
    named = serve(api_key="ann", origins=[PAGE])
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization, x-stainless-os",
    }
    for each, origin, allowed in [
        (named, PAGE, True),
        (named, PAGE + ".org", False),
        (named, "null", False),
        (server, PAGE, False),
    ]:
        page = {"origin": origin, "sec-fetch-site": "cross-site"}
        preflight = get(each, "/v1/completions", page | asking, "OPTIONS")
        responses = [preflight, get(each, "/v1/models", page | ANN), get(each, "/v1/models", page)]
        assert {response.getheader("access-control-allow-origin") for response in responses} == {
            PAGE if allowed else None
        }
        assert [response.status for response in responses[1:]] == ([200, 401] if allowed else [403, 403])
        assert (preflight.status == 200) == allowed
    assert get(named, "/v1/models", ANN | {"sec-fetch-site": "cross-site"}).status == 403


def test_an_origin_is_one_site_as_a_browser_writes_it(capsys):
    given = ["HTTPS://Chat.Example:443/", "http://localhost:3000", "http://[::1]:80"]
    assert arguments(*(f"--allow-origin={url}" for url in given)).allow_origin == [PAGE, given[1], "http://[::1]"]
    for url in ("*", "null", "chat.example", "https://*.example", f"{PAGE}/app", f"{PAGE}:port", "https://a@b"):
        with pytest.raises(SystemExit):
            arguments(f"--allow-origin={url}")
        assert "--allow-origin" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0.3, "top_p": 0.6},
        {"top_k": 2},
        {"min_p": 0.9},
        {"top_k": 3, "repetition_penalty": 1.9},
        {"top_k": 3, "presence_penalty": -2, "frequency_penalty": -1},
    ],
)
def test_the_operators_sampling_is_that_of_a_request_that_gives_none(serve, server, settings):
    model = seeded_model()
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in settings.items())
    set_default_settings(model.generation_config, arguments(*flags))
    flagged = serve(model=model)

    def text(each, **fields):
        return each.post({"prompt": "a", "max_tokens": 12, "seed": 1} | fields)[1]["choices"][0]["text"]

    neutral = dict.fromkeys(("temperature", "top_p", "repetition_penalty"), 1)
    neutral |= dict.fromkeys(("top_k", "min_p", "presence_penalty", "frequency_penalty"), 0)
    assert text(flagged) == text(server, **settings) != text(server) == text(flagged, **neutral)


def test_an_object_with_too_many_keys_is_refused(server):
    status, answer = server.post(ONE | {"logit_bias": dict.fromkeys(range(2**16 + 1), 0)})
    assert status == 400 and "more than 65,536 keys" in answer["error"]["message"]


def test_a_large_response_arrives_whole_in_several_writes(server, monkeypatch):
    fields = {"prompt": "a" * 300, "echo": True, "logprobs": 2, "max_tokens": 0}
    expected = server.post(fields)[1]["choices"]
    server.engine.clear_cache()  # or the chunks would end elsewhere, and round otherwise
    monkeypatch.setattr(delivery, "_WRITE_BYTES", 100)
    assert server.post(fields)[1]["choices"] == expected and len(expected[0]["logprobs"]["tokens"]) == 300
