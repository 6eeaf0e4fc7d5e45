"""The fields of requests. null is the same as leaving a field out.

A field that cannot change the answer is accepted. One that would change it, and that we lack, is refused.
"""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

from ..chat.messages import from_json
from ..engine.answer_form import Choices, Content, Regex

MAX_CHOICES = 128
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20
CACHE_HINTS = {"cache_control", "prompt_cache_breakpoint"}  # where other servers should cache; ours finds that itself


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


def _typed(value: object) -> object:
    """A bare word stands for an object of that type."""
    return {"type": value} if isinstance(value, str) else value


def _from_json(value: object) -> object:
    return from_json(value, "the schema", "structured_outputs") if isinstance(value, str) else value


Count = Annotated[int, Field(ge=0)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Strict(BaseModel):
    """harmless: fields that cannot change the answer. neutral: fields that we lack, with the value that is as none."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    harmless: ClassVar[set[str]] = set()
    neutral: ClassVar[dict[str, object]] = {}

    @model_validator(mode="before")
    @classmethod
    def _leave_out(cls, value: Any) -> Any:
        return _effective(cls, value) if isinstance(value, dict) else value


def _effective(kind: type[Strict], fields: dict[str, Any]) -> dict[str, Any]:
    given = ((key, item) for key, item in fields.items() if key not in kind.harmless)
    return {key: item for key, item in given if item is not None and item != kind.neutral.get(key)}


class StreamOptions(Strict):
    harmless = {"include_obfuscation"}
    neutral = {"continuous_usage_stats": False}
    include_usage: bool = False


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


class StructuredOutputs(Strict):
    """vLLM's."""

    harmless = {"disable_any_whitespace"}
    neutral = {"disable_additional_properties": False, "json_object": False}
    value: Annotated[dict[str, Any], BeforeValidator(_from_json)] | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, fail_fast=True)] | None = None

    def enforced(self) -> list[Content]:
        given: list[Content | None] = [
            self.value,
            {"type": "object"} if self.json_object else None,
            None if self.regex is None else Regex(self.regex),
            None if self.choice is None else Choices(self.choice),
        ]
        return [each for each in given if each is not None]


class Function(Strict):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(Strict):
    harmless = CACHE_HINTS
    type: Literal["function"]
    function: Function
    _given: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, value: Any, validate: Callable[[Any], "Tool"]) -> "Tool":
        tool = validate(value)
        tool._given = _effective(cls, value) | {"function": _effective(Function, value["function"])}
        return tool

    def as_given(self) -> dict[str, Any]:
        """Templates print a tool's keys in their order, which must stay as it was in training."""
        return self._given


class NamedFunction(Strict):
    name: str


class AllowedTool(Strict):
    type: Literal["function"]
    function: NamedFunction


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: Annotated[list[AllowedTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class ToolChoice(Strict):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: NamedFunction | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> "ToolChoice":
        for name in ("function", "allowed_tools"):
            if (self.type == name) != (getattr(self, name) is not None):
                raise ValueError(f"the type {name}, and no other, needs the field {name}")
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


class SamplingFields(CallerFields):
    """What every route that generates takes."""

    harmless = {"metadata", "priority", "prompt_cache_options", "prompt_cache_retention", "request_id"}
    harmless |= {"service_tier", "session_id", "store"}
    neutral = {"best_of": 1, "include_stop_str_in_output": False, "length_penalty": 1, "skip_special_tokens": True}
    neutral |= {"bad_words": [], "spaces_between_special_tokens": True, "use_beam_search": False}
    seed: int | None = None
    stop: Annotated[list[StopString], Field(max_length=32, fail_fast=True), BeforeValidator(_listed)] | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=1024, fail_fast=True)] = []
    ignore_eos: bool = False
    min_tokens: Count | None = None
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
    structured_outputs: StructuredOutputs = StructuredOutputs()

    @model_validator(mode="before")
    @classmethod
    def _from_older_names(cls, value: Any) -> Any:
        """vLLM's structured_outputs.regex was guided_regex, which clients still send."""
        if not isinstance(value, dict) or value.get("structured_outputs") is not None:
            return value
        older = {key: key.removeprefix("guided_") for key in ("guided_choice", "guided_json", "guided_regex")}
        given = {name: value[key] for key, name in older.items() if key in value}
        return {key: item for key, item in value.items() if key not in older} | {"structured_outputs": given}


class CommonFields(SamplingFields):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    response_format: ResponseFormat = ResponseFormat(type="text")

    def content(self) -> Content | None:
        """What the answer's text must be, if anything."""
        given = [
            each for each in (self.response_format.enforced(), *self.structured_outputs.enforced()) if each is not None
        ]
        if len(given) > 1:
            raise ValueError("response_format and structured_outputs give several forms for the answer; give one")
        return given[0] if given else None


class CompletionFields(CommonFields):
    neutral = CommonFields.neutral | {"add_special_tokens": True, "suffix": ""}
    prompt: Annotated[list[Any], BeforeValidator(_prompts), Field(min_length=1)]
    echo: bool = False
    logprobs: TopLogprobs | None = None


class TemplateFields(Strict):
    """What a chat and a response take alike."""

    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    thinking_token_budget: Annotated[int, Field(ge=-1)] | None = None  # -1 is no limit


class ChatFields(CommonFields, TemplateFields):
    harmless = CommonFields.harmless | {"prediction"}
    neutral = CommonFields.neutral | {"add_special_tokens": False, "echo": False, "include_reasoning": True}
    neutral |= {"modalities": ["text"], "verbosity": "medium"}
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_typed)] = ToolChoice(type="auto")
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
