import socket
from contextlib import ExitStack, closing

import llguidance
import openai
import pytest

from mamba2_npu.serve import listening

from .conftest import wait_until


def pattern_format(pattern):
    return {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": pattern}}}


def test_a_short_queue_refuses_nothing_while_slots_are_free(serve):
    server = serve(max_batch=4, max_queue=1)
    server.engine.pause()
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(server.send({"prompt": "a", "max_tokens": 1}))) for _ in range(5)]
        wait_until(lambda: server.engine.status().queued == 5)
        assert server.post({"prompt": "a"})[0] == 429
        server.engine.resume()
        assert [client.getresponse().status for client in clients] == [200] * 5
    assert len(server.complete(n=5, max_tokens=1).choices) == 5


def test_a_schema_is_compiled_once_for_all_choices(server, monkeypatch):
    made, matcher = [], llguidance.LLMatcher

    def counting(*arguments, **options):
        made.append(arguments)
        return matcher(*arguments, **options)

    counting.grammar_from_lark = matcher.grammar_from_lark
    monkeypatch.setattr(llguidance, "LLMatcher", counting)
    choices = server.chat(n=4, response_format=pattern_format("^ab$")).choices
    assert [choice.message.content for choice in choices] == ['"ab"'] * 4 and len(made) == 1


def test_a_pattern_that_is_too_costly_is_refused(server):
    both = [{"type": "string", "pattern": f"^[ab]*{letter}[ab]{{40}}$"} for letter in "ab"]
    with pytest.raises(openai.BadRequestError, match="json_schema cannot be used"):
        server.chat(response_format={"type": "json_schema", "json_schema": {"schema": {"allOf": both}}})


def test_a_long_pattern_is_refused_before_it_is_compiled(server):
    with pytest.raises(openai.BadRequestError, match="200,000 characters"):
        server.chat(response_format=pattern_format("(a|b)" * 50_000))


def test_a_pattern_that_gets_too_costly_during_the_answer_is_the_clients_fault(server):
    nested = pattern_format(r"^((\w{1,100}){1,100}){1,100}$")
    with pytest.raises(openai.BadRequestError, match="json_schema cannot be used"):
        server.chat(response_format=nested, logit_bias={"97": 100}, max_tokens=2000)
    assert server.chat(max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("earlier", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"])
def test_a_connection_with_late_headers_is_closed(server, monkeypatch, earlier):
    monkeypatch.setattr(listening, "HEADER_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", server.port), timeout=300) as client, client.makefile("rb") as reply:
        client.sendall(earlier + b"POST /v1/completions HTTP/1.1\r\nHo")
        assert reply.read().count(b"HTTP/1.1") <= bool(earlier)


def test_an_answer_may_take_longer_than_the_headers(serve, monkeypatch):
    monkeypatch.setattr(listening, "HEADER_SECONDS", 1)
    server = serve()
    server.engine.pause()
    with closing(server.send({"prompt": "a", "max_tokens": 1})) as waiting:
        wait_until(lambda: server.engine.status().queued == 1)
        with socket.create_connection(("127.0.0.1", server.port), timeout=300) as silent:
            assert silent.recv(1) == b""
        server.engine.resume()
        assert waiting.getresponse().status == 200


def test_connections_past_the_limit_get_a_503(serve, monkeypatch):
    monkeypatch.setattr(listening, "_SPARE_CONNECTIONS", 0)
    server = serve(max_batch=1, max_queue=1)
    server.engine.pause()
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(server.send({"prompt": "a", "max_tokens": 1}))) for _ in range(2)]
        wait_until(lambda: server.engine.status().queued == 2)
        assert stack.enter_context(closing(server.send(None, "/health", method="GET"))).getresponse().status == 503
        server.engine.resume()
        assert [client.getresponse().status for client in clients] == [200] * 2


def test_the_operator_s_answer_length_comes_before_the_generation_config_s_and_is_cut_to_fit(serve):
    server = serve(max_new_tokens=3, max_length=40)
    server.model.generation_config.max_new_tokens = 6
    endless = {"extra_body": {"ignore_eos": True}}
    usage = server.chat(**endless).usage
    assert (usage.completion_tokens, server.chat(max_tokens=5, **endless).usage.completion_tokens) == (3, 5)
    longer = [{"role": "user", "content": "Hello" + "!" * (38 - usage.prompt_tokens)}]
    assert server.chat(longer, **endless).usage.completion_tokens == 2
