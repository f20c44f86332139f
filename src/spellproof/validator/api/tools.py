"""The tools that a chat offers, and which of them the model may or must call."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from spellproof.protocol.faults import CallerError
from spellproof.validator.api.body import Fields, convert, invalid
from spellproof.validator.api.limits import MAX_TOOLS
from spellproof.validator.text.dialect import Dialect
from spellproof.validator.text.tools import Tool

# OpenAI's rule, and the separators that MCP servers put in names.
_Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.:/-]{1,128}\Z")]


class _Function(Struct):
    name: _Name
    description: str | None = None
    parameters: Fields | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Request(Struct):
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True


class Offer(NamedTuple):
    shown: list[Fields]  # to the template
    callable: dict[str, Tool]
    forced: bool
    parallel: bool


NO_OFFER = Offer([], {}, forced=False, parallel=False)


def offer_of(fields: Fields, dialect: Dialect) -> Offer:
    request = convert(fields, _Request)
    choice, functions = request.tool_choice, [tool.function for tool in request.tools]
    if choice == "none" or (choice == "auto" and not functions):
        return NO_OFFER
    if not functions:
        raise invalid("tool_choice", "it asks for a call, and there are no 'tools'")
    _require_support(dialect)
    forced = choice != "auto"
    shown = [{"type": "function", "function": _definition(each)} for each in functions]
    tools: dict[str, Tool] = {}
    for index, each in enumerate(functions):
        if each.name in tools:
            raise invalid(f"tools[{index}].function.name", f"two tools are named {each.name!r}")
        parameters = each.parameters or {"additionalProperties": False}
        if parameters.get("type", "object") != "object":
            raise invalid(f"tools[{index}].function.parameters", "its type must be 'object'")
        tools[each.name] = Tool(each.name, parameters, enforced=forced or bool(each.strict))
    if isinstance(choice, str):
        return Offer(shown, tools, forced, request.parallel_tool_calls)
    if (name := choice.function.name) not in tools:
        raise invalid("tool_choice", f"no tool is named {name!r}")
    return Offer(shown, {name: tools[name]}, forced, parallel=False)


def _definition(function: _Function) -> Fields:
    """Templates read all three keys without asking whether they are there."""
    return {
        "name": function.name,
        "description": function.description or "",
        "parameters": function.parameters or {"type": "object", "properties": {}},
    }


def _require_support(dialect: Dialect) -> None:
    if not dialect.shows_tools:
        cause = "its chat template has no place for them"
    elif not dialect.calls:
        cause = "this server does not read the format of its calls"
    else:
        return
    raise CallerError(
        f"This model does not take 'tools', as {cause}.",
        code="unsupported_parameter",
        param="tools",
    )
