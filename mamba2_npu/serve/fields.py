"""The fields of requests. Any other is refused, and null is the same as leaving a field out."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

MAX_CHOICES = 128
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20


def _without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    """Text, token ids, or a list of either."""
    is_ids = isinstance(value, list) and value and all(type(token) is int for token in value)
    prompts = [value] if isinstance(value, str) or is_ids else value
    if not isinstance(prompts, list) or not all(
        isinstance(each, str) or (isinstance(each, list) and all(type(token) is int for token in each))
        for each in prompts
    ):
        raise ValueError("expected text, a list of token ids, or a list of either")
    return prompts


def _tool_choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _leave_out_nulls(cls, value: Any) -> Any:
        return _without_nulls(value)


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    value: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True  # False asks for less than the schema's enforcement, which is always given


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema, and no other, needs the field json_schema")
        return self

    def enforced(self) -> dict[str, Any] | None:
        return self.json_schema.value if self.json_schema else {"type": "object"} if self.type != "text" else None


class Function(Strict):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(Strict):
    type: Literal["function"]
    function: Function
    _given: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, value: Any, validate: Callable[[Any], "Tool"]) -> "Tool":
        tool = validate(value)
        tool._given = _without_nulls(value) | {"function": _without_nulls(value["function"])}
        return tool

    def as_given(self) -> dict[str, Any]:
        """Templates print a tool's keys in their order, which must stay as it was in training."""
        return self._given


class NamedFunction(Strict):
    name: str


class ToolChoice(Strict):
    type: Literal["auto", "none", "required", "function"]
    function: NamedFunction | None = None

    @model_validator(mode="after")
    def _has_its_function(self) -> "ToolChoice":
        if (self.type == "function") != (self.function is not None):
            raise ValueError("the type function, and no other, needs the field function")
        return self


class CallerFields(Strict):
    """Who asks, and which model or adapter. Each of the labels divides the prefix cache."""

    model: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None

    def cache_labels(self) -> tuple[str | None, ...]:
        return self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt


class CommonFields(CallerFields):
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    stop: Annotated[list[StopString], Field(max_length=32, fail_fast=True), BeforeValidator(_listed)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")


class CompletionFields(CommonFields):
    prompt: Annotated[list[Any], BeforeValidator(_prompts), Field(min_length=1)]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Literal[1] = 1


class ChatFields(CommonFields):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_tool_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, bool] = {}
    store: Literal[False] = False
