"""The ways in which models write tool calls: how each is recognised, read and enforced."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from spellproof.protocol.lark import Lark
from spellproof.validator.text.calls import END_OF_VALUE, CallReader, JsonReader, XmlReader
from spellproof.validator.text.holdback import Markers
from spellproof.validator.text.tools import ANNOTATIONS, Tool, is_bare_text

_DEFINITIONS = ("$defs", "definitions")
_XML_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
# Each parameter's grammar repeats the tool's definitions, which may come to this many characters.
_MOST_REPEATED = 2**20


@dataclass(frozen=True)
class CallFormat:
    sample: re.Pattern[str]  # how a template of this format shows or describes a call
    opener: str  # with none, calls can stand only at the start of an answer
    closer: str
    reader: Callable[[Mapping[str, Tool]], CallReader]
    body: Callable[[Lark, Tool], str]  # raises `ValueError` if it cannot follow the tool's schema

    @cached_property
    def openers(self) -> Markers:
        """The line breaks before a call are no part of the answer."""
        return Markers(gap + self.opener for gap in ("", "\n", "\n\n") if self.opener)

    def calls(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        """The grammar of an answer that is a call, or several."""
        call = self._after_opener(lark, tools)
        if not self.opener:
            return call
        call = f"{lark.tag(self.opener)} {call}"
        return rf'{call} ("\n" {call})*' if parallel else call

    def text_or_calls(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        """The grammar of any answer in which the calls are well formed."""
        call = self._after_opener(lark, tools)
        if not self.opener:
            return rf"/\s{{0,8}}/ ({call} | /[^{{\s](?s:.*)/)"
        calls = f"({lark.text_through(self.opener)} {call}){'*' if parallel else '?'}"
        return f"{calls} {lark.text_without(self.opener)}"

    def _after_opener(self, lark: Lark, tools: Sequence[Tool]) -> str:
        bodies = " | ".join(self.body(lark, tool) for tool in tools)
        return f"({bodies}) {lark.tag(self.closer)}" if self.opener else f"({bodies})"


def _json_body(key: str, margin: str, lark: Lark, tool: Tool) -> str:
    head = lark.literal(f'{margin}{{"name": "{tool.name}", "{key}": ')
    arguments = lark.json((tool.parameters if tool.enforced else {}) | {"type": "object"})
    return f"{head} {arguments} {lark.literal('}' + margin)}"


def _xml_body(lark: Lark, tool: Tool) -> str:
    if tool.enforced:
        parameters = _xml_parameters(lark, tool)
    else:
        parameters = rf'(/<parameter=[^<>\n]{{1,128}}>\n/ {lark.text_through(END_OF_VALUE)} "\n")*'
    return rf'"\n<function={tool.name}>\n" {parameters} "</function>\n"'


def _xml_parameters(lark: Lark, tool: Tool) -> str:
    schema = tool.parameters
    required = schema.get("required", [])
    shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
    if other := schema.keys() - _XML_KEYWORDS - ANNOTATIONS:
        raise ValueError(f"this model's calls cannot follow {min(other)!r} at the top of a schema")
    if _OTHER_REFERENCE.search(json.dumps(schema)):
        raise ValueError("this model's calls can follow a '$ref' only into '$defs'")
    if not (isinstance(required, list) and all(isinstance(name, str) for name in required)):
        raise ValueError("'required' must be a list of names")
    undeclared: dict[str, object] = {name: {} for name in required if name not in tool.properties}
    properties = tool.properties | undeclared
    if len(json.dumps(shared)) * len(properties) > _MOST_REPEATED:
        raise ValueError("it is too large")
    parts, needed, end = [], set(required), lark.literal(f"\n{END_OF_VALUE}")
    for name, each in properties.items():
        if not (re.fullmatch(r"[^<>\n]{1,128}", name) and isinstance(each, dict)):
            raise ValueError(f"this model's calls cannot hold the parameter {name[:128]!r}")
        if not is_bare_text(each):
            value = f"{lark.json(each | shared)} {end}"
        elif "enum" in each:
            options = (lark.literal(f"{option}\n{END_OF_VALUE}") for option in each["enum"])
            value = f"({' | '.join(options)})"
        else:
            value = lark.text_through(END_OF_VALUE)
        head = lark.literal(f"<parameter={name}>\n")
        parts.append(rf'({head} {value} "\n")' + "?" * (name not in needed))
    return " ".join(parts)


FORMATS = {
    "hermes": CallFormat(
        re.compile(r'<tool_call>\s*\{\s*"name":'),
        "<tool_call>",
        "</tool_call>",
        JsonReader,
        partial(_json_body, "arguments", "\n"),
    ),
    "qwen3-coder": CallFormat(
        re.compile(r"<tool_call>\s*<function=sample>\s*<parameter="),
        "<tool_call>",
        "</tool_call>",
        XmlReader,
        _xml_body,
    ),
    "llama3": CallFormat(
        re.compile(r'\{"name":\s*"sample",\s*"parameters":\s*\{"word"'),
        "",
        ";",
        partial(JsonReader, needs_arguments=True),
        partial(_json_body, "parameters", ""),
    ),
}
