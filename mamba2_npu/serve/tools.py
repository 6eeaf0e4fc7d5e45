"""What a chat request's `tools` and `tool_choice` ask of the model."""

from typing import Any

from ..chat.tool_calls import CallFormat
from ..engine.grammar import Calls
from .errors import ApiError
from .fields import ChatFields, Function


def _moved(schema: Any, root: str) -> Any:
    """A schema whose references still hold once it stands at `root` in another."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = root + reference[1:]
    return moved


def _call_schema(function: Function, root: str) -> dict[str, Any]:
    arguments = {"type": "object"} | _moved(function.parameters, f"{root}/properties/arguments")
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _any_call_schema(functions: list[Function]) -> dict[str, Any]:
    return {"anyOf": [_call_schema(function, f"#/anyOf/{index}") for index, function in enumerate(functions)]}


def offered_tools(fields: ChatFields) -> list[dict[str, Any]] | None:
    """The tools that the template shows to the model."""
    if fields.tool_choice.type == "none" or not fields.tools:
        return None
    if fields.response_format.type != "text":
        message = "response_format would leave the model no way to call a tool; set tool_choice to 'none'"
        raise ApiError(400, message, "response_format")
    return [tool.as_given() for tool in fields.tools]


def forced_call_schema(fields: ChatFields) -> dict[str, Any] | None:
    """The JSON schema of the one call that `tool_choice` demands, if it demands one."""
    choice = fields.tool_choice
    if choice.type in ("auto", "none"):
        return None
    functions = [
        tool.function for tool in fields.tools if not choice.function or tool.function.name == choice.function.name
    ]
    if not functions:
        raise ApiError(400, "tool_choice demands a tool that is not in tools", "tool_choice")
    return _any_call_schema(functions)


def strict_calls(fields: ChatFields, form: CallFormat | None) -> Calls | None:
    """What binds the calls that the model chooses to make, if a tool is strict. The other tools take any object."""
    functions = [tool.function for tool in fields.tools]
    if form is None or fields.tool_choice.type != "auto" or not any(function.strict for function in functions):
        return None
    functions = [each if each.strict else Function(name=each.name, parameters={}) for each in functions]
    return Calls(_any_call_schema(functions), form, fields.parallel_tool_calls)
