"""A tokenizer's chat template, as training and generation both render it."""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
from transformers import PreTrainedTokenizerBase

from ..hf.tokenizers.tokenizer import byte_tokenizer, load_tokenizer
from ..utils.errors import DataError
from .messages import REASONING_KEYS, Message, Tool

# For tokenizers that have no chat template. It is saved with the model, so that generation uses it too.
DEFAULT_CHAT_TEMPLATE = (
    "{% if tools %}{{ 'Tools:\\n' }}"
    "{% for tool in tools %}{{ tool | tojson + '\\n' }}{% endfor %}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' }}"
    "{% if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
# Falcon-H1's template asks for calls in these tags, but renders only a message's content, and Falcon-H1R's renders
# calls only while there are tools. This goes before them.
_CALLS_INTO_CONTENT = (
    "{% set rewritten = namespace(messages=[]) %}{% for message in messages %}"
    "{% set content %}{{ message.content }}{% for call in message.tool_calls or [] %}"
    "{{ '\\n' if message.content or not loop.first else '' }}"
    "{{ '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}{% endfor %}{% endset %}"
    "{% set rewritten.messages = rewritten.messages + [dict(message, content=content, tool_calls=[])] %}"
    "{% endfor %}{% set messages = rewritten.messages %}"
)
QUESTION = {"role": "user", "content": "Question"}
# A chat and its tools, which show how a template writes a call.
_CALL = {"type": "function", "function": {"name": "probe", "arguments": {}}}
CALLING_CHAT: list[Message] = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, QUESTION]
OTHER_TOOLS = [{"type": "function", "function": {"name": "other"}}]
ADVICE = "borrow a template that can with --chat-template, or give --chat-template default"
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")


def _check_syntax(template: str, path: str) -> None:
    try:
        byte_tokenizer().apply_chat_template([QUESTION], chat_template=template, tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise DataError(f"{path}, line {error.lineno}", f"this is not valid Jinja: {error.message}") from None
    except (jinja2.TemplateError, TypeError):
        pass  # it may need other messages, or its own tokenizer


def read_template(source: str) -> tuple[Any, set[str]]:
    """The template of a Jinja file, of a model or "default", and the special tokens that it writes."""
    if source == "default":
        return DEFAULT_CHAT_TEMPLATE, set()
    if (path := Path(source).expanduser()).is_file() or path.suffix in (".jinja", ".jinja2", ".j2"):
        template = path.read_text("utf-8-sig")
        if not re.search(r"\{%.*\bmessages\b", template, re.DOTALL) or path.suffix == ".json":
            raise ValueError(f"{source} is not a chat template; expected a Jinja file, or a model's folder or hub id")
        _check_syntax(template, source)
        return template, set(_CONTROL_TOKEN.findall(template))
    lender = load_tokenizer(source)
    if not lender.chat_template:
        raise ValueError(f"{source} has no chat template to borrow")
    special = {token.content for token in lender.added_tokens_decoder.values() if token.special}
    return lender.chat_template, {token for token in special if token in str(lender.chat_template)}


@lru_cache
def template_variables(source: str) -> set[str]:
    """The names that a template reads from its caller."""
    source = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source)  # transformers' own tag
    tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    return jinja2.meta.find_undeclared_variables(tree) - {"raise_exception", "strftime_now"}


class ChatTemplate:
    """The tokenizer's template, or the default one. `endings` holds the texts with which it ends an answer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, where: str = "a plain chat") -> None:
        self.tokenizer = tokenizer
        self.reasoning_key = REASONING_KEYS[0]
        self.sources = [self._source(None), self._source(OTHER_TOOLS)]  # there may be another template for tools
        if "<tool_call>" in self.sources[1]:
            self.sources = [self._showing_calls(None), self._showing_calls(OTHER_TOOLS)]
        answer = {"role": "assistant", "content": "Answer"}
        thinking = ((key, self.render([QUESTION, answer | {key: "Thought"}], where)) for key in REASONING_KEYS)
        self.reasoning_key = next((key for key, text in thinking if "Thought" in text), REASONING_KEYS[0])
        last = self.render([QUESTION, answer], where).rpartition("Answer")[2]
        earlier = self.render([QUESTION, answer] * 2, where).partition("Answer")[2].partition("Question")[0]
        added = sorted(tokenizer.added_tokens_decoder.values(), key=lambda token: -len(token.content))
        special = re.compile("|".join(re.escape(token.content) for token in added if token.content.strip()) or "(?!)")
        if end := special.search(last):  # some templates end the last answer with another token than earlier ones
            self.endings = [end[0], *special.findall(earlier)[:1]]
        else:
            self.endings = [last.strip() or last]

    def _source(self, tools: Any) -> str:
        return self.tokenizer.get_chat_template(tools=tools) if self.tokenizer.chat_template else DEFAULT_CHAT_TEMPLATE

    def _showing_calls(self, tools: list[Tool] | None) -> str:
        source = self.sources[bool(tools)]
        with suppress(DataError):  # it may need more of a call, such as an id
            if "probe" not in self.render(CALLING_CHAT, "a call", tools):
                return _CALLS_INTO_CONTENT + source
        return source

    def render(self, messages: list[Message], where: str, tools: Any = None, **options: Any) -> Any:
        key = self.reasoning_key
        messages = [{key if name == "reasoning_content" else name: m[name] for name in m} for m in messages]
        if "developer" not in self.sources[bool(tools)]:  # OpenAI's newer name for the system's role
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        options = {"tokenize": False, "chat_template": self.sources[bool(tools)], **options}
        try:
            return self.tokenizer.apply_chat_template(messages, tools, **options)
        except (jinja2.TemplateError, TypeError, AttributeError, ArithmeticError) as error:
            raise DataError(where, f"the chat template refuses these messages: {error}") from error
