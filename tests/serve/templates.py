"""Small chat templates, each with one family's way of writing turns, reasoning and tool calls."""

from typing import NamedTuple

from mamba2_npu.chat.template import DEFAULT_CHAT_TEMPLATE
from mamba2_npu.hf.loading import byte_tokenizer


class Family(NamedTuple):
    template: str
    end: str
    calls: str = ""  # what the model writes to make CALLS
    reasoning: str = ""  # and what it writes first, to think "Hmm."


TAGS = ["<|go|>", "<|end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
VOCAB = 257 + len(TAGS)
PROPERTIES = {"city": {"type": "string", "maxLength": 8}, "days": {"type": "integer", "minimum": 0, "maximum": 9}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [("weather", {"city": "7 Zürich", "days": 3}), ("now", {})]
_WEATHER, _NOW = '{"name": "weather", "arguments": {"city": "7 Zürich", "days": 3}}', '{"name": "now", "arguments": {}}'

_TOOLS = "{% if tools %}<|go|>tools {{ tools | tojson }}<|end|>{% endif %}"
_TURNS = "{% for m in messages %}<|go|>{{ m.role + '\\n' }}BODY<|end|>{{ '\\n' }}{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}<|go|>assistant{{ '\\n' }}OPENING{% endif %}"
_EACH_CALL = "{% for call in m.tool_calls or [] %}CALL{% endfor %}"


def _template(body, opening="", tools=_TOOLS):
    return tools + _TURNS.replace("BODY", body) + _PROMPT.replace("OPENING", opening)


_JSON_CALLS = _EACH_CALL.replace("CALL", "{{ '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}")
_XML_CALL = (
    "{{ '<tool_call>\\n<function=' + call.function.name + '>\\n' }}"
    "{% for key, value in call.function.arguments | items %}"
    "{% set is_json = value is iterable and value is not string %}"
    "{{ '<parameter=' ~ key ~ '>\\n' ~ (value | tojson if is_json else value) ~ '\\n</parameter>\\n' }}"
    "{% endfor %}{{ '</function>\\n</tool_call>\\n' }}"
)
FAMILIES = {
    "default": Family(
        DEFAULT_CHAT_TEMPLATE,
        "<|endoftext|>",
        f"<tool_call>{_WEATHER}</tool_call><tool_call>{_NOW}</tool_call>",
        "<think>Hmm.</think>",
    ),
    "granite": Family(
        _template("{{ m.content }}" + _JSON_CALLS),
        "<|end|>",
        f"<tool_call>\n{_WEATHER}\n</tool_call>\n<tool_call>\n{_NOW}\n</tool_call>",
    ),
    "falcon_h1": Family(
        _template("{{ m.content }}", tools=_TOOLS.replace("<|end|>", "Use <tool_call></tool_call>")),
        "<|end|>",
        f"<tool_call>\n{{'arguments': {CALLS[0][1]}, 'name': 'weather'}}\n</tool_call>\n<tool_call>{_NOW}</tool_call>",
    ),
    "falcon_h1r": Family(  # its model opens the reasoning itself, and it shows calls only while there are tools
        _template(
            "{{ m.content.split('</think>')[-1] }}{% if tools %}" + _JSON_CALLS + "{% endif %}",
        ),
        "<|end|>",
        f"<tool_call>\n{_WEATHER}\n</tool_call>\n<tool_call>\n{_NOW}\n</tool_call>\n",
        "<think>\nHmm.\n</think>\n\n",
    ),
    "nemotron_nano_2": Family(
        _template(
            "{{ m.content.split('</think>')[-1].replace('/think', '').strip() }}{% if m.tool_calls %}<TOOLCALL>"
            "{{ m.tool_calls | map(attribute='function') | list | tojson }}</TOOLCALL>{% endif %}{{ '\\n' }}",
            "{{ '<think>\\n' }}",
        ),
        "\n<|end|>",
        f"<TOOLCALL>[{_WEATHER}, {_NOW}]</TOOLCALL>",
        "Hmm.\n</think>\n\n",
    ),
    "nemotron_3": Family(
        _template(
            "{% if m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
            + _EACH_CALL.replace("CALL", _XML_CALL),
            "{{ '<think></think>' if enable_thinking is false else '<think>\\n' }}",
            "{% for tool in tools or [] %}{{ tool.function.name }}"
            "{% for key, value in tool.function.parameters | items %}"
            "{{ '<' ~ key ~ '>' ~ value }}{% endfor %}{% endfor %}",
        ),
        "<|end|>",
        "<tool_call>\n<function=weather>\n<parameter=city>\n7 Zürich\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>\n",
        "Hmm.\n</think>\n",
    ),
    "chatml": Family(_template("{{ m.content }}", tools=""), "<|end|>"),
}
WITH_TOOLS = [name for name, family in FAMILIES.items() if family.calls]


def tokenizer_for(family, special=True):
    """`special` is whether the tags of reasoning and calls are special tokens, or only added ones."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(TAGS[:2], special_tokens=True)
    tokenizer.add_tokens(TAGS[2:], special_tokens=special)
    tokenizer.chat_template = FAMILIES[family].template if family else None
    return tokenizer
