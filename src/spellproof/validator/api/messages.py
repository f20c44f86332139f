"""A chat's messages, from the forms that clients send to the one that templates expect."""

import json
from typing import Any, Literal

from msgspec import Struct

from spellproof.protocol.faults import CallerError
from spellproof.validator.api.body import Fields, invalid, missing, parse_object
from spellproof.validator.api.limits import MAX_JSON_CONTAINERS, MAX_JSON_VALUES, MAX_TOOL_CALLS
from spellproof.validator.text.dialect import Dialect
from spellproof.validator.text.template import Message

_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}
# This count takes in the brackets within strings too, and arguments often hold source code.
_MOST_BRACKETS = 2 * MAX_JSON_CONTAINERS


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Function(Struct):
    name: str
    arguments: str | Fields | None = None

    def for_template(self, as_text: bool) -> Fields:
        """Most templates expect an object, though a model may have written something else."""
        arguments = self.arguments or {}
        if as_text:
            text = (
                arguments
                if isinstance(arguments, str)
                else json.dumps(arguments, ensure_ascii=False)
            )
            return {"name": self.name, "arguments": text}
        try:
            parsed = parse_object(arguments.encode()) if isinstance(arguments, str) else arguments
        except CallerError:
            return {"name": self.name, "arguments": arguments}
        return {"name": self.name, "arguments": parsed}


class ToolCall(Struct):
    function: Function
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part | str] | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Function | None = None
    tool_call_id: str | None = None

    @property
    def calls(self) -> list[ToolCall]:
        return self.tool_calls or ([ToolCall(self.function_call)] if self.function_call else [])

    def for_template(self, param: str, dialect: Dialect) -> Message:
        """Absent fields stay absent, so that no template can print `None`."""
        reasoning = self.reasoning_content or self.reasoning
        message: dict[str, Any] = {
            "role": _TEMPLATE_ROLES.get(self.role, self.role),
            "content": self._text(f"{param}.content"),
            "name": self.name,
            "reasoning_content": reasoning,
            "reasoning": reasoning,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [
                {
                    "id": call.id or "",
                    "type": "function",
                    "function": call.function.for_template(dialect.arguments_as_text),
                }
                for call in self.calls
            ]
            or None,
        }
        if dialect.calls_as_content and message["tool_calls"]:
            calls = (
                json.dumps(each["function"], ensure_ascii=False)
                for each in message.pop("tool_calls")
            )
            parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            message["content"] = "\n".join(filter(None, parts))
        return {key: value for key, value in message.items() if value is not None}

    def _text(self, param: str) -> str:
        if isinstance(self.content, list):
            return "\n".join(_text_of(part, f"{param}[{i}]") for i, part in enumerate(self.content))
        if self.content is None and self.role in ("system", "developer", "user"):
            raise missing(param)
        return self.content or self.refusal or ""


def for_template(messages: list[ChatMessage], dialect: Dialect) -> list[Message]:
    arguments = [call.function.arguments for message in messages for call in message.calls]
    if len(arguments) > MAX_TOOL_CALLS:
        raise invalid("messages", f"they hold more than {MAX_TOOL_CALLS} tool calls")
    # Arguments are JSON within a string, where the body's own count of values does not look.
    texts = [each for each in arguments if isinstance(each, str)]
    if sum(text.count(mark) for text in texts for mark in ",[{") > MAX_JSON_VALUES:
        raise invalid("messages", f"their tool calls hold more than {MAX_JSON_VALUES} JSON values")
    if sum(text.count(mark) for text in texts for mark in "[{") > _MOST_BRACKETS:
        raise invalid("messages", f"their tool calls hold more than {_MOST_BRACKETS} brackets")
    return [message.for_template(f"messages[{i}]", dialect) for i, message in enumerate(messages)]


def _text_of(part: Part | str, param: str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in ("text", "refusal"):
        raise CallerError(
            f"'{param}' has the type {part.type[:40]!r}, and this model reads only text.",
            code="unsupported_value",
            param=f"{param}.type",
        )
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise missing(f"{param}.{part.type}")
    return text
