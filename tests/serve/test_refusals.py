"""Bad requests, and callers that are not let in."""

import json

import openai
import pytest

from mamba2_npu.serve import body

from .conftest import HELLO
from .templates import TOOLS

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}


def nested(depth):
    return b'{"prompt": ' + b"[" * depth + b"]" * depth + b"}"


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}}


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"audio": {}}, "audio: this field is not supported"),
        (CHAT, {"verbosity": "low"}, "verbosity: this field"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities: this field"),
        (CHAT, {"stream": True, "stream_options": {"other": 1}}, "stream_options.other: this field"),
        (CHAT, {"reasoning_effort": "some"}, "reasoning_effort: "),
        (CHAT, {"min_tokens": 3, "max_tokens": 2}, "min_tokens is 3"),
        (CHAT, {"stop_token_ids": [9999]}, "9999"),
        (CHAT, {"documents": [{"text": "a"}]}, "no variable 'documents'"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        (CHAT, {"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar: this field"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["b"]}}, "several forms"),
        (TEXT, {"structured_outputs": {"regex": "(a"}}, "unclosed group"),
        (TEXT, {"structured_outputs": {"regex": "a" * 200_001}}, "too large"),
        (TEXT, {"structured_outputs": {"choice": []}}, "structured_outputs.choice: "),
        (CHAT, {"messages": []}, "messages: "),
        (CHAT, {"messages": HELLO * 4097}, "at most 4096"),
        (CHAT, {"messages": [HELLO[0] | {"mood": "x"}]}, "messages.0.mood: this field"),
        (CHAT, {"messages": [HELLO[0] | {"reasoning_content": "x"}]}, "messages.0.reasoning_content: this field"),
        (CHAT, {"messages": [HELLO[0] | {"content": [{"type": "text", "text": "", "a": 1}]}]}, "0.content.0.a: this"),
        (CHAT, {"messages": [HELLO[0] | {"name": 5}]}, "the name of message 1 is 5; expected text"),
        (CHAT, {"messages": [HELLO[0] | {"tool_calls": [{"name": "a", "arguments": r'{"\ud800": 1}'}]}]}, "half of"),
        (CHAT, {"messages": [{"role": "<|go|>", "content": "x"}]}, "has role"),
        (CHAT, {"messages": [{"role": "user"}]}, "content of message 1 is missing"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"name": "a", "arguments": "[" * 9999}]}]}, "nested"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        (CHAT, {"max_tokens": 10**30}, "maximum context length is 32768"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 20, "n": 100}, "logprobs; the limit"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools.0.type"),
        (CHAT, {"tool_choice": "required"}, "not in tools"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "a"}}}, "not in tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs the field json_schema"),
        (CHAT, schema({"type": "thing"}), "thing"),
        (CHAT, schema({"required": list(map(str, range(1001)))}), "schema is too large"),
        (TEXT, schema({"anyOf": [{"enum": list(range(1000))}] * 10}), "schema is too large"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable 'chat_template'"),
        (TEXT, {"suffix": "x"}, "suffix: this field"),
        (TEXT, {"best_of": 2}, "best_of: "),
        (TEXT, {"prompt": None}, "prompt: Field required"),
        (TEXT, {"prompt": [1, "a"]}, "expected text"),
        (TEXT, {"prompt": [[]]}, "is empty"),
        (TEXT, {"prompt": [[1], [9999]]}, "prompt[0] is 9999"),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, "130 choices"),
        (TEXT, {"temperature": "1"}, "temperature: "),
        (TEXT, {"temperature": float("nan")}, "temperature: "),
        (TEXT, {"n": True}, "n: "),
        (TEXT, {"stop": [""]}, "stop.0: "),
        (TEXT, {"logit_bias": {"9999": 1}}, "9999"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_a_400_that_names_it(server, path, fields, message):
    before = server.engine.status().submitted
    status, answer = server.post(({"messages": HELLO} if path == CHAT else {"prompt": "a"}) | fields, path)
    assert status == 400 and message in answer["error"]["message"]
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    assert answer["error"]["type"] == "invalid_request_error" and server.engine.status().submitted == before


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "Invalid JSON"),
        (b'{"prompt": "a"', "Invalid JSON"),
        (b'{"prompt": "\xff"}', "Invalid JSON"),
        (b'{"prompt": "\\ud800"}', "Invalid JSON"),
        (b"[]", "must be a JSON object"),
        (nested(63), "expected text"),
        (nested(64), "more than 64 levels"),
        (nested(10**6), "more than 64 levels"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_a_400(server, data, message):
    status, answer = server.post(data)
    assert status == 400 and message in answer["error"]["message"]


def test_nulls_neutral_values_and_a_byte_order_mark_are_accepted(server):
    fields = SHORT | {"suffix": None, "stop": None, "best_of": 1, "top_k": -1, "top_p": 0, "user": "me"}
    headers = {"content-type": "Application/JSON; charset=utf-8"}
    assert server.post(json.dumps(fields).encode("utf-8-sig"), headers=headers)[0] == 200


def test_the_nulls_of_a_tool_do_not_reach_the_template(server):
    function = {"name": "now", "parameters": {"default": None}}
    server.chat(tools=[{"type": "function", "function": function}], max_tokens=1)
    server.chat(tools=[{"type": "function", "function": function | {"description": None}, "a": None}], max_tokens=1)
    assert server.prompts[-1] == server.prompts[-2] and '"default": null' in server.tokenizer.decode(server.prompts[-1])


def test_a_large_or_stalled_body_is_refused_before_its_end(serve, monkeypatch):
    server = serve(max_body_bytes=100)
    assert server.post(b"", headers={"content-length": "101"})[0] == 413
    assert server.post(b"65\r\n" + b" " * 101 + b"\r\n", headers={"transfer-encoding": "chunked"})[0] == 413
    monkeypatch.setattr(body, "UPLOAD_SECONDS", 0.01)
    assert server.post(b"{", headers={"content-length": "2"})[0] == 408


def test_the_length_limit_is_exact_and_a_huge_prompt_is_not_tokenized_whole(serve, monkeypatch):
    server = serve(max_length=40)
    assert server.complete("a" * 38, max_tokens=2).usage.total_tokens == 40
    assert server.chat(logit_bias={"97": 100}).usage.total_tokens == 40
    sizes, kind = [], type(server.tokenizer)
    call = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda self, text, **k: (sizes.append(len(text)), call(self, text, **k))[1])
    monkeypatch.setattr(kind, "encode", lambda self, text, **k: self(text, **k).input_ids)
    huge = "a b " * 10**6
    for ask in (
        lambda: server.complete("a" * 38, max_tokens=3),
        lambda: server.complete(huge),
        lambda: server.chat([{"role": "user", "content": huge}]),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            ask()
        assert refusal.value.code == "context_length_exceeded"
    assert sum(sizes) < len(huge) / 20


def test_unknown_models_routes_and_methods(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'"):
        server.client.completions.create(model="other", prompt="a")
    for method, path, status in (("GET", "/v1/models/a/b", 404), ("GET", "/docs", 404), ("GET", TEXT, 405)):
        found, answer = server.post(None, path, method=method)
        assert found == status and answer["error"]["message"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://page.invalid"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "page.invalid:8000"}, 403),
        ({"host": "localhost.page.invalid"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"host": "localhost:8000", "sec-fetch-mode": "cors"}, 200),  # Node's fetch
        ({"host": "[::1]:8000"}, 200),
    ],
    ids=str,
)
def test_a_web_page_cannot_call_the_server(server, headers, status):
    assert server.post(SHORT, headers=headers)[0] == status


def test_a_key_guards_all_but_health(serve):
    server = serve(api_key="secret")
    assert server.complete(max_tokens=1, extra_headers={"host": "balancer.invalid"}).usage.completion_tokens == 1
    for headers in ({}, {"authorization": "Bearer secre"}, {"authorization": "Bearer é"}, {"authorization": "secret"}):
        assert server.post(SHORT, headers=headers)[0] == 401
    statuses = [server.post(None, path, method="GET")[0] for path in ("/health", "/metrics", "/v1/models")]
    assert statuses == [200, 401, 401]
