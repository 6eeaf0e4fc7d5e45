"""Whether a chat's model reasons before it answers, and for how long."""

import math
from typing import NamedTuple

from torch import Tensor

from ..chat.answers import AnswerParser
from ..chat.encoder import ChatEncoder
from ..chat.template import template_variables
from .fields import ChatFields
from .service import Service

# An effort goes to the first of these variables that the template reads: Nemotron 3 Super's or Ultra's.
_EFFORT_SWITCHES = {"low": ("low_effort", "medium_effort"), "medium": ("medium_effort",)}
_EFFORT_BUDGETS = {"minimal": 128, "low": 512, "medium": 2048}  # in tokens, where it reads none


class Reasoning(NamedTuple):
    """on: None leaves it to the template. variables: those that tell the template. budget: in tokens."""

    on: bool | None
    variables: dict[str, object]
    budget: int | None


def _effort(effort: str | None, template: ChatEncoder) -> tuple[dict[str, object], int | None]:
    read = template_variables(template.sources[0]) | template_variables(template.sources[1])
    if effort is None or "reasoning_effort" in read:
        return {} if effort is None else {"reasoning_effort": effort}, None
    switch = next((name for name in _EFFORT_SWITCHES.get(effort, ()) if name in read), None)
    return ({switch: True}, None) if switch else ({}, _EFFORT_BUDGETS.get(effort))


def reasoning(service: Service, fields: ChatFields, template: ChatEncoder, default: bool | None) -> Reasoning:
    """default: whether to reason if the request does not say."""
    effort, budget = fields.reasoning_effort, fields.thinking_token_budget
    variables, effort_budget = _effort(effort, template)
    if (switch := fields.chat_template_kwargs.get("enable_thinking")) is not None:
        on: bool | None = bool(switch)
    elif effort is not None:
        on = effort != "none"
    else:
        on = default if budget is None else budget != 0
    if budget is None:
        budget = service.reasoning_budget if effort is None else effort_budget
    if on is False:
        return Reasoning(on, {}, 0)  # some models open their reasoning whatever the prompt says
    return Reasoning(on, variables | ({"enable_thinking": True} if on else {}), None if budget == -1 else budget)


class Budget:
    """A logits processor that writes `ending` for the model once it has reasoned for `tokens`.

    parser: has seen the answer so far.
    """

    def __init__(self, parser: AnswerParser, tokens: int, ending: list[int]) -> None:
        self._parser, self._tokens, self._ending = parser, tokens, ending
        self._start: int | None = None  # the position of the ending

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        position = input_ids.shape[1]
        if self._start is None and self._parser.reasoning_tokens >= self._tokens and self._parser.can_end_reasoning():
            self._start = position
        if self._start is not None and position - self._start < len(self._ending):
            scores.fill_(-math.inf)[0, self._ending[position - self._start]] = 0
        return scores
