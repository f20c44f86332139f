"""What a chat template knows of tools and reasoning, found by rendering a sample with it."""

import json
from dataclasses import dataclass
from typing import Any, Self

from spellproof.protocol.faults import CallerError
from spellproof.validator.text.formats import FORMATS, CallFormat
from spellproof.validator.text.overrides import Reasoning, ToolFormat
from spellproof.validator.text.template import ChatTemplate, Message

_DESCRIPTION = "Looks a word up in a sample"
_TOOL = {
    "type": "function",
    "function": {
        "name": "sample",
        "description": _DESCRIPTION,
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "Any word"}},
            "required": ["word"],
        },
    },
}
_QUESTION = {"role": "user", "content": "a"}
_WORD = "quokka"
_ARGUMENTS = {"word": _WORD}


@dataclass(frozen=True)
class Dialect:
    shows_tools: bool = False
    calls: CallFormat | None = None
    arguments_as_text: bool = False  # the template takes a call's arguments as JSON in a string
    calls_as_content: bool = False  # it ignores `tool_calls`, and expects Hermes calls in the text
    reasons: bool = False
    # The model may open its reasoning itself. The template of such a model knows the closing tag.
    volunteers: bool = False

    @classmethod
    def of(
        cls,
        template: ChatTemplate,
        reasoning_tags: tuple[str, str],
        tool_format: ToolFormat = "auto",
        reasoning: Reasoning = "auto",
    ) -> Self:
        with_object, with_text = (
            _render(template, _loop(arguments))
            for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS))
        )
        as_text = bool(with_text) and (not with_object or str(_ARGUMENTS) in with_object)
        shown = with_text if as_text else with_object
        found = next((each for each in FORMATS.values() if each.sample.search(shown)), None)
        tagged = any(tag in template.source for tag in reasoning_tags)
        calls = found if tool_format == "auto" else FORMATS.get(tool_format)
        return cls(
            shows_tools=_DESCRIPTION in _render(template, [_QUESTION]),
            calls=calls,
            arguments_as_text=as_text,
            calls_as_content=calls is FORMATS["hermes"] and _WORD not in shown,
            reasons=tagged if reasoning == "auto" else reasoning == "on",
            volunteers=reasoning == "on" or reasoning_tags[1] in template.source,
        )


def _loop(arguments: Any) -> list[Message]:
    function = {"name": "sample", "arguments": arguments}
    call = {"id": "a1b2c3d4e", "type": "function", "function": function}
    return [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "c", "name": "sample", "tool_call_id": call["id"]},
    ]


def _render(template: ChatTemplate, messages: list[Message]) -> str:
    try:
        return template.render(messages, {"tools": [_TOOL]})
    except CallerError:
        return ""
