"""Nemotron 3's calls in llguidance's Lark. Its strings have no quotes, so only some schemas can be enforced in it."""

import json
from collections.abc import Callable, Mapping

from ..chat.xml_calls import END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER

_NOTES = {"title", "description", "default", "examples"}
_DEFINITIONS = ("$defs", "definitions")
_PYTHON_WORDS = {"boolean": ["True", "False"], "null": ["None"]}  # as the template writes them
_CLOSING = json.dumps(f"\n{END_PARAMETER}\n")
_MOST_STEPS = 4  # through references and alternatives
SHARED_RULES = {
    "VALUE": f"TEXT & ~/(?s:.*){PARAMETER}(?s:.*)/",
    "any_value[lazy]": f"VALUE {_CLOSING}",
    "any_parameter": rf'"{PARAMETER}" /[^<>\n]+/ ">\n" any_value',
}


class UnenforceableError(Exception):
    """The schema needs JSON."""


def _alternatives(schema: object, root: Mapping[str, object], steps: int = _MOST_STEPS) -> list[dict[str, object]]:
    """Schemas with one type each and no notes, of which a value must fit one."""
    if not isinstance(schema, dict) or not steps:
        raise UnenforceableError
    schema = {key: value for key, value in schema.items() if key not in _NOTES}
    if isinstance(schema.get("type"), str):
        return [schema]
    if schema.keys() == {"type"} and isinstance(schema["type"], list):
        return [{"type": str(name)} for name in schema["type"]]
    if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list) and len(schema["anyOf"]) <= _MOST_STEPS:
        return [each for part in schema["anyOf"] for each in _alternatives(part, root, steps - 1)]
    group, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
    if len(schema) == 1 and isinstance(definitions := root.get(group), dict):
        return _alternatives(definitions.get(name), root, steps - 1)
    raise UnenforceableError


def _refers_outside_definitions(schema: object) -> bool:
    if isinstance(schema, dict) and not str(schema.get("$ref", "#/$defs/")).startswith(("#/$defs/", "#/definitions/")):
        return True
    parts = schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()
    return any(map(_refers_outside_definitions, parts))


def _value(schema: object, root: Mapping[str, object], as_json: Callable[[Mapping[str, object]], str]) -> str:
    """A value and its closing tag."""
    alternatives = _alternatives(schema, root)
    words = [word for each in alternatives if len(each) == 1 for word in _PYTHON_WORDS.get(str(each["type"]), ())]
    others = [each for each in alternatives if each != {"type": "null"}]
    if others == [{"type": "string"}]:
        return "any_value"
    if all(each["type"] != "string" for each in others):
        rule = as_json({"anyOf": alternatives, **{key: root[key] for key in _DEFINITIONS if key in root}})
        return f"({' | '.join([rule, *map(json.dumps, words)])}) {_CLOSING}"
    members = others[0].get("enum")
    if len(others) > 1 or len(others[0]) > 2 or not isinstance(members, list) or not members:
        raise UnenforceableError
    if not all(isinstance(member, str) and "<" not in member for member in members):
        raise UnenforceableError
    return f"({' | '.join(json.dumps(text, ensure_ascii=False) for text in (*members, *words))}) {_CLOSING}"


def function_rule(name: str, schema: Mapping[str, object], as_json: Callable[[Mapping[str, object]], str]) -> str:
    """A call with arguments that fit `schema`. as_json: gives the rule for a JSON value of a schema."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    is_plain = schema.keys() <= {"type", "properties", "required", "additionalProperties", *_NOTES, *_DEFINITIONS}
    if not (is_plain and isinstance(properties, dict) and isinstance(required, list)):
        raise UnenforceableError
    if _refers_outside_definitions(dict(schema)) or any(key not in properties for key in required):
        raise UnenforceableError
    if schema.get("additionalProperties", False) is not False or any(set(key) & set("<>\n") for key in properties):
        raise UnenforceableError
    parameters = [] if properties or "additionalProperties" in schema else ["any_parameter*"]
    for key, value in properties.items():
        opening = json.dumps(f"{PARAMETER}{key}>\n", ensure_ascii=False)
        parameters.append(f"({opening} {_value(value, schema, as_json)}){'' if key in required else '?'}")
    head = json.dumps(f"{FUNCTION}{name}>\n", ensure_ascii=False)
    return " ".join([head, *parameters, json.dumps(END_FUNCTION)])
