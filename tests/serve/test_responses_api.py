"""/v1/responses, through the openai client and against its types."""

import contextlib
import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from .conftest import HELLO
from .templates import CALLS, FAMILIES, TOOLS
from .test_chat_api import Trip

PATH = "/v1/responses"
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


def events_of(server, **fields):
    """The events of a stream, each of which must be valid in its type."""
    with contextlib.closing(server.send(fields | {"stream": True}, PATH)) as connection:
        blocks = [block.split("\n") for block in connection.getresponse().read().decode().strip().split("\n\n")]
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_json(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def test_a_tool_loop_has_the_prompts_of_the_same_chat(serve):
    server, form = serve("nemotron_3"), FAMILIES["nemotron_3"]
    responses, fields = server.client.responses, {"model": "tiny", "tools": FLAT_TOOLS, "instructions": "Be brief."}
    server.script = f"{form.reasoning}Wait.\n{form.calls}{form.end}"
    with responses.stream(input="Hello", **fields) as stream:
        answers = [stream.get_final_response(), responses.create(input="Hello", **fields)]
    system = {"role": "system", "content": "Be brief."}
    message = server.chat([system, *HELLO], tools=TOOLS).choices[0].message
    assert server.prompts[-1] == server.prompts[-2] == server.prompts[-3]
    server.script = f"{form.reasoning}Sunny.{form.end}"
    server.chat([system, *HELLO, message, *[{"role": "tool", "content": "sun"}] * 2], tools=TOOLS)
    for answer in answers:
        thought, text, *calls = answer.output
        assert (thought.content[0].text, text.content[0].text, answer.status) == ("Hmm.", "Wait.", "completed")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert answer.usage.output_tokens_details.reasoning_tokens == len("Hmm.\n") + 1
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "sun"} for call in calls]
        assert responses.create(input=[*HELLO, *answer.output, *results], **fields).output_text == "Sunny."
        assert server.prompts[-1] == server.prompts[-2]


def test_events_and_responses_fit_the_client_s_types(serve):
    server, form = serve("nemotron_3"), FAMILIES["nemotron_3"]
    server.script = f"{form.reasoning}Wait.\n{form.calls}{form.end}"
    events = events_of(server, input="Hello", tools=FLAT_TOOLS, metadata={"a": "b"})
    whole = Response.model_validate(server.post({"input": "Hello", "tools": FLAT_TOOLS}, PATH)[1])
    last = events[-1].response
    assert [events[0].type, events[-1].type, last.metadata] == ["response.created", "response.completed", {"a": "b"}]
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.output
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert whole.usage.total_tokens == last.usage.total_tokens


def test_a_cut_an_empty_and_a_failed_answer(server):
    server.script = "abc"
    last = events_of(server, input="Hello", max_output_tokens=2)[-1]
    assert (last.type, last.response.output_text) == ("response.incomplete", "ab")
    assert (last.response.incomplete_details.reason, last.response.output[0].status) == (
        "max_output_tokens",
        "incomplete",
    )
    assert events_of(server, input="Hello")[-1].response.error.code == "server_error"  # the script runs out
    server.script = "<|end|>"
    assert [item.type for item in server.client.responses.create(input="Hello").output] == ["message"]


def test_structured_output_and_tool_choice(server):
    responses = server.client.responses
    assert isinstance(responses.parse(input="Hello", text_format=Trip, extra_body={"seed": 0}).output_parsed, Trip)
    now = {"type": "function", "name": "now"}
    for choice in (now, {"type": "allowed_tools", "mode": "required", "tools": [now]}):
        answer = responses.create(input="Hello", tools=FLAT_TOOLS, tool_choice=choice, parallel_tool_calls=False)
        assert [item.name for item in answer.output] == ["now"]


def test_instructions_come_first_and_labels_divide_the_cache(server):
    def cached(user):
        given = [{"role": "developer", "content": [{"type": "input_text", "text": "B"}]}, *HELLO]
        answer = server.client.responses.create(input=given, instructions="A", max_output_tokens=1, user=user)
        return answer.usage.input_tokens_details.cached_tokens > 0

    assert [cached(user) for user in ("ann", "ann", "bob")] == [False, True, False]
    assert server.tokenizer.decode(server.prompts[-1]).startswith("<|go|>system\nA<|end|>\n<|go|>system\nB<|end|>")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "a"}, "stores no conversations"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "stores no conversations"),
        ({"background": True}, "background: this field"),
        ({"input": []}, "input: "),
        ({"input": [{"type": []}, {"type": {"a": 1}}]}, "input.0: "),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
        ({"input": [HELLO[0] | {"mood": 1}]}, "input.0.mood: this field"),
        ({"input": [{"type": "function_call", "name": "a", "arguments": "{"}]}, "is not JSON"),
        ({"tools": [{"type": "web_search"}]}, "tools.0: only tools of the type function"),
        ({"tools": [{"type": "function", "name": "a", "defer_loading": True}]}, "tools.0.defer_loading: this field"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type: "),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_we_lack_is_a_400_that_names_it(server, fields, message):
    status, answer = server.post({"input": "Hello"} | fields, PATH)
    assert status == 400 and message in answer["error"]["message"]
