"""Made-up tools and schemas, as agents send them. Probes and the soak's callers both use these."""

import random
from typing import Any

Fields = dict[str, Any]

_VERBS = ("get", "find", "set", "create", "list", "update", "send", "check", "book", "delete")
_NOUNS = (
    *("name", "title", "city", "price", "count", "status", "reason", "summary", "score", "tags"),
    *("date", "order", "answer", "items", "owner", "query", "path", "unit", "steps", "weather"),
)
_OPTIONS = ("low", "high", "open", "closed", "yes", "no", "unknown", "red", "green", "other")


def response_format(rng: random.Random) -> Fields:
    if rng.random() < 0.3:
        return {"type": "json_object"}
    schema = {"name": rng.choice(_NOUNS), "strict": True, "schema": _object(rng, 2)}
    return {"type": "json_schema", "json_schema": schema}


def tools(rng: random.Random) -> list[Fields]:
    verbs, noun = rng.sample(_VERBS, rng.randint(1, 3)), rng.choice(_NOUNS)
    return [
        {
            "type": "function",
            "function": {
                "name": f"{verb}_{noun}",
                "description": f"{verb.capitalize()} the {noun}.",
                "parameters": _object(rng, 1),
            },
        }
        for verb in verbs
    ]


def forced_choice(rng: random.Random, offered: list[Fields]) -> str | Fields:
    named = {"type": "function", "function": {"name": rng.choice(offered)["function"]["name"]}}
    return "required" if rng.random() < 0.5 else named


def _object(rng: random.Random, depth: int) -> Fields:
    names = rng.sample(_NOUNS, rng.randint(1, 4))
    return {
        "type": "object",
        "properties": {name: _value(rng, depth - 1) for name in names},
        "required": names[: rng.choice([1, len(names), len(names)])],
        "additionalProperties": False,
    }


def _value(rng: random.Random, depth: int) -> Fields:
    if depth and rng.random() < 0.3:
        item = _object(rng, depth) if rng.random() < 0.5 else _value(rng, 0)
        return rng.choice([item, {"type": "array", "items": item}])
    kinds: list[Fields] = [
        {"type": "string"},
        {"type": "string", "title": rng.choice(_NOUNS).capitalize()},
        {"type": "string", "maxLength": rng.randint(8, 200)},
        {"type": "string", "enum": rng.sample(_OPTIONS, rng.randint(2, 4))},
        {"anyOf": [{"type": "string"}, {"type": "null"}]},
        {"type": "integer", "minimum": 0, "maximum": rng.choice([5, 10, 100, 9999])},
        {"type": rng.choice(["integer", "number", "boolean"])},
    ]
    return rng.choice(kinds)
