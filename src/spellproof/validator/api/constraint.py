"""From `response_format` and a chat's tools to the grammar of a reply."""

from typing import Literal, NamedTuple

from msgspec import Struct

from spellproof.protocol.faults import CallerError
from spellproof.protocol.lark import Lark, Thinking
from spellproof.validator.api.body import Fields, convert, missing
from spellproof.validator.api.limits import MAX_GRAMMAR_CHARS
from spellproof.validator.api.model import ServedModel
from spellproof.validator.api.tools import Offer


class _JsonSchema(Struct):
    schema: Fields | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None


class _Request(Struct):
    response_format: _Format | None = None


class Constraint(NamedTuple):
    grammar: str
    param: str  # the field to blame if the grammar cannot be followed


def constraint_of(
    fields: Fields, offer: Offer, thinking: Thinking, model: ServedModel
) -> Constraint | None:
    schema = _schema(fields) if "response_format" in fields else None
    tools = list(offer.callable.values())
    if schema is None and not any(tool.enforced for tool in tools):
        return None
    param = "tools" if schema is None or offer.forced else "response_format"
    lark, calls = Lark(model.grammars), model.prompter.dialect.calls
    try:
        model.grammars.load()
        if calls and offer.forced:
            answer = calls.calls(lark, tools, parallel=offer.parallel)
        elif calls and schema is None:
            answer = calls.text_or_calls(lark, tools, parallel=offer.parallel)
        else:
            answer = lark.json(schema or {})
            if calls and tools:
                answer += f" | {calls.calls(lark, tools, parallel=offer.parallel)}"
    except ValueError as error:
        raise unsupported_schema(param, str(error)) from None
    if model.vocabulary.dummy_prefix:  # such a model begins its text with a space
        answer = f'" "? ({answer})'
    grammar = lark.grammar(answer, thinking)
    if len(grammar) > MAX_GRAMMAR_CHARS:
        raise unsupported_schema(param, f"it is over the limit of {MAX_GRAMMAR_CHARS} characters")
    return Constraint(grammar, param)


def unsupported_schema(param: str, cause: str) -> CallerError:
    return CallerError(
        f"The schema in '{param}' cannot be enforced: {cause}.",
        code="unsupported_schema",
        param=param,
    )


def _schema(fields: Fields) -> Fields | None:
    wanted = convert(fields, _Request).response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None or wanted.json_schema.schema is None:
        raise missing("response_format.json_schema.schema")
    return wanted.json_schema.schema
