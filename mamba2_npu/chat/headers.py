"""Some templates start a turn with plain text, such as `User:`, which a message could spell too."""

import re
from contextlib import suppress

from ..utils.errors import DataError
from .messages import ROLES, Message
from .template import QUESTION, ChatTemplate


def _between_turns(template: ChatTemplate) -> list[str]:
    """What the template writes between a question and its answer, and between that and a message of each role."""
    chat = [QUESTION, {"role": "assistant", "content": "Answer"}]
    gaps = [template.render(chat, "a plain chat").partition("Question")[2].partition("Answer")[0]]
    for role in ROLES:
        with suppress(DataError):  # it does not take this role here
            text = template.render([*chat, {"role": role, "content": "Sequel"}], "a plain chat")
            gaps += re.findall("Answer(.*)Sequel", text, re.DOTALL)
    return gaps


def _with_backslash(found: re.Match[str]) -> str:
    header = found[0].rstrip()
    return f"{header[:-1]}\\{found[0][len(header) - 1 :]}"


class PlainHeaders:
    """The headers of a template whose answers start without a control token. For any other, there are none.

    markers: a pattern for each. One that the template writes as a line counts only as a whole line.
    """

    def __init__(self, template: ChatTemplate, control_tokens: re.Pattern[str]) -> None:
        gaps = _between_turns(template)
        self.markers = {
            rf"^[^\S\n]*+{re.escape(line.strip())}[^\S\n]*+$" if line.endswith("\n") else re.escape(line.strip())
            for gap in ([] if control_tokens.search(gaps[0]) else gaps)
            for line in control_tokens.sub("\n", gap).splitlines(keepends=True)
            if len(line.strip()) > 1
        }
        self._pattern = re.compile("|".join(sorted(self.markers)), re.MULTILINE)

    def count(self, text: str) -> int:
        return len(self._pattern.findall(text))

    def escape(self, value: object) -> object:
        """A JSON value whose strings have a backslash before the last character of each header."""
        if not self.markers:
            return value
        if isinstance(value, dict):
            return {key: self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape, value))
        return self._pattern.sub(_with_backslash, value) if isinstance(value, str) else value

    def escape_message(self, message: Message) -> Message:
        return {key: value if key in ("role", "tool_calls") else self.escape(value) for key, value in message.items()}
