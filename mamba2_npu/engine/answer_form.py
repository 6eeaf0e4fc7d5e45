"""The form of a chat's whole answer, with its reasoning and its calls, as a grammar in llguidance's Lark."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from ..chat.encoder import END_THINK, THINK
from ..chat.tool_calls import CallFormat
from .xml_grammar import SHARED_RULES, UnenforceableError, function_rule

Schema = Mapping[str, object]
# With free whitespace, a model that is unsure can write it until the token limit.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_XML_CHARACTERS = 100_000


class Regex(NamedTuple):
    pattern: str


class Choices(NamedTuple):
    texts: Sequence[str]


Content = Schema | Regex | Choices


class Signature(NamedTuple):
    """strict: whether a schema that cannot be enforced is refused. Otherwise as much of it is enforced as can be."""

    name: str
    parameters: Schema
    strict: bool


class AnswerForm(NamedTuple):
    """In place of a schema.

    content: what the answer is unless it is calls. With None, it is free text that may hold calls.
    functions, calls: what may be called, and how. JSON is always allowed, and a demanded call is always JSON.
    must_call, parallel: whether the answer has at least one call, and whether it may have more.
    reasoning: whether the answer starts inside its reasoning, or may start with some.
    """

    content: Content | None = None
    functions: Sequence[Signature] = ()
    calls: CallFormat | None = None
    must_call: bool = False
    parallel: bool = True
    reasoning: Literal["open", "optional"] | None = None


class LarkWriter:
    """Patterns match no special token, so a tag may be either text or such a token.

    special: the ids of the special tokens. check: raises ValueError for a schema that is not safe to compile.
    can_compile: says whether llguidance can follow a grammar.
    """

    def __init__(
        self, special: Mapping[str, int], check: Callable[[Schema], None], can_compile: Callable[[str], bool]
    ) -> None:
        self._special, self._check, self._can_compile = special, check, can_compile

    def grammar(self, form: AnswerForm) -> str:
        rules = {"TEXT": r"/(.|\n)*/", "gap": r'"\n"? "\n"?'}
        answers = []
        if form.calls and form.functions:
            rules |= self._call_rules(form, form.calls)
            call = f"{self._tag(form.calls.open)} body"
            answers.append(rf'{call} ("\n"? {call})* "\n"?' if form.parallel else call)
        if form.calls and form.content is None and not form.must_call:
            rules |= self._free_text(form.calls.open, form.parallel)
        else:
            if form.content is not None and not form.must_call:
                rules["content"] = self._content(form.content)
                answers.append("content")
            rules |= self._text_until("thought", END_THINK)
            before = {"open": "thought gap", "optional": f"({self._tag(THINK)} thought gap)?", None: ""}[form.reasoning]
            rules["start"] = f"{before} ({' | '.join(answers)})"
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())

    def _tag(self, text: str) -> str:
        return f"<[{self._special[text]}]>" if text in self._special else json.dumps(text)

    def _text_until(self, name: str, tag: str) -> dict[str, str]:
        as_token = f" | TEXT {self._tag(tag)}" if tag in self._special else ""
        return {name: f"{name}_spelled{as_token}", f"{name}_spelled[lazy]": f"TEXT {json.dumps(tag)}"}

    def _free_text(self, opening: str, parallel: bool) -> dict[str, str]:
        others = ",".join(str(token) for text, token in self._special.items() if text != opening)
        marked, tagged = [f"TEXT <[{others}]>"] if others else [], ["opening body"]
        repeated, last = (tagged + marked, ["TEXT"]) if parallel else (marked, [*tagged, "TEXT"])
        loop = f"({' | '.join(repeated)})* " if repeated else ""
        return {"start": f"{loop}({' | '.join(last)})"} | self._text_until("opening", opening)

    def _call_rules(self, form: AnswerForm, calls: CallFormat) -> dict[str, str]:
        rules, heads = {}, []
        for index, function in enumerate(form.functions):
            rules[f"arguments_{index}"] = self._arguments(function)
            head = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
            heads.append(f"{json.dumps(head)} arguments_{index}")
        listed = '"[" call (", " call)* "]"' if form.parallel else '"[" call "]"'
        inside = listed if "[" in calls.lead else r'"\n"? call "\n"?'
        closing = " | ".join(sorted({json.dumps(calls.close), self._tag(calls.close)}))
        rules |= {"call": f'({" | ".join(heads)}) "}}"', "body": f"{inside} ({closing})"}
        if calls.is_xml and not form.must_call and (xml := self._xml_rules(form.functions)):
            rules |= xml | {"call": f"{rules['call']} | xml_call"}
        return rules

    def _xml_rules(self, functions: Sequence[Signature]) -> dict[str, str]:
        """For all functions or for none, or a model that starts its call in XML would be led to the wrong one."""
        rules = dict(SHARED_RULES)

        def as_json(schema: Schema) -> str:
            rules[name := f"value_{len(rules)}"] = self._json(schema)
            if sum(map(len, rules.values())) > _MOST_XML_CHARACTERS:  # each value repeats its tool's definitions
                raise UnenforceableError
            return name

        try:
            calls = [function_rule(function.name, function.parameters, as_json) for function in functions]
        except UnenforceableError:
            return {}
        return rules | {"xml_call": " | ".join(calls)}

    def _arguments(self, function: Signature) -> str:
        schema = {**function.parameters, "type": "object"}
        if function.strict:
            return self._json(schema)
        try:
            rule = self._json(schema, lenient=True, coerce_one_of=True)
            if not function.parameters or self._can_compile(f"start: {rule}"):
                return rule
        except ValueError:
            pass
        return self._json({"type": "object"})

    def _json(self, schema: Schema, **options: bool) -> str:
        self._check(schema)
        return f"%json {json.dumps({**schema, 'x-guidance': SPACING | options}, allow_nan=False)}"

    def _content(self, content: Content) -> str:
        from llguidance import regex_to_lark

        if isinstance(content, Regex):
            return f"/{regex_to_lark(content.pattern, '')}/"
        if isinstance(content, Choices):
            return " | ".join(json.dumps(text, ensure_ascii=False) for text in content.texts)
        return self._json(content)
