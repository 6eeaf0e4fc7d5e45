"""The values of a call's arguments, from their text and the tool's JSON schema."""

import ast
import json
import re
from collections.abc import Mapping
from urllib.parse import unquote

Schema = Mapping[str, object]
UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
# Python takes more than it writes. It would join two strings that lack a comma, and keep one of a path's backslashes
# while it reads the next as a line break.
_ESCAPE = r"""\\[\\'"nrtxuU]"""
_AS_PYTHON_WRITES = re.compile(
    rf"""(?:[^'"#]++|(?:'(?:[^'\\]++|{_ESCAPE})*+'|"(?:[^"\\]++|{_ESCAPE})*+")(?=\s*(?:[,:)}}\]]|\Z)))*+"""
)
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int, float),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise TypeError("a key is given twice")
    return found


def literal(text: str) -> object:
    """A JSON value, or a Python one as some templates show. Raises one of `UNREADABLE`."""
    try:
        return json.loads(text, strict=False, object_pairs_hook=_object)
    except json.JSONDecodeError:
        if not _AS_PYTHON_WRITES.fullmatch(text):
            raise
    tree = ast.parse(text.strip(), mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            _object([(ast.literal_eval(key), None) for key in node.keys if key])
    return ast.literal_eval(tree)


def _listed(schema: Schema, key: str) -> list[object]:
    value = schema.get(key)
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_of_type(value: object, schema: Schema) -> bool:
    names = _listed(schema, "type") or [
        name for key, name in (("properties", "object"), ("items", "array")) if key in schema
    ]
    return not names or any(str(name) not in _TYPES or type(value) in _TYPES[str(name)] for name in names)


class Parameters:
    """What a tool's schema says of its arguments. Any schema is taken: what is not understood allows everything."""

    def __init__(self, schema: object) -> None:
        self._root = schema
        self._declared: dict[str, list[object]] = {}
        self._others: list[object] = []  # the schemas of arguments that have no name in it
        pending, seen = [schema], set()
        while pending:
            part = pending.pop()
            if not isinstance(part, dict) or id(part) in seen:
                continue
            seen.add(id(part))
            pending += self._referenced(part), *_listed(part, "allOf"), *_listed(part, "anyOf"), *_listed(part, "oneOf")
            if isinstance(properties := part.get("properties"), dict):
                for key, value in properties.items():
                    self._declared.setdefault(key, []).append(value)
            if isinstance(patterns := part.get("patternProperties"), dict):
                self._others += patterns.values()
            self._others += [each for each in _listed(part, "additionalProperties") if each is not False]

    def declares(self, key: str) -> bool:
        return key in self._declared

    def takes(self, key: str) -> bool:
        """Whether the tool expects such an argument."""
        return key in self._declared or bool(self._others) or not self._declared

    def allows(self, key: str, value: object) -> bool:
        return self._allows({"anyOf": self._declared.get(key, self._others)}, value, {})

    def value(self, key: str, text: str) -> object:
        """The value that was written as `text`, where a string has no quotes. What does not fit stays text."""
        try:
            value = literal(text)
            spellings = json.dumps(value, ensure_ascii=False, allow_nan=False), str(value)
        except UNREADABLE:
            return text
        if not self.allows(key, value):
            return text
        if not self.allows(key, text):
            return value
        # Either would fit, so it is a string unless a template would write the other value in just this way.
        is_spelled_so = text == spellings[0] or (text == spellings[1] and not isinstance(value, (dict, list)))
        return value if is_spelled_so and not isinstance(value, str) else text

    def _referenced(self, schema: Schema) -> object:
        reference, found = schema.get("$ref"), self._root
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        for step in unquote(reference).split("/")[1:]:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found

    def _allows(self, schema: object, value: object, known: dict[int, bool]) -> bool:
        """By type and by listed values only. `known` keeps a schema that many refer to from being read again."""
        if not isinstance(schema, dict) or (value is None and schema.get("nullable") is True):
            return schema is not False
        if id(schema) not in known:
            known[id(schema)] = False  # for a schema that refers to itself
            members = [schema["const"]] if "const" in schema else _listed(schema, "enum")
            alternatives = filter(None, (_listed(schema, "anyOf"), _listed(schema, "oneOf")))
            known[id(schema)] = (
                _is_of_type(value, schema)
                and (not members or value in members)
                and all(
                    self._allows(each, value, known) for each in (self._referenced(schema), *_listed(schema, "allOf"))
                )
                and all(any(self._allows(each, value, known) for each in group) for group in alternatives)
            )
        return known[id(schema)]
