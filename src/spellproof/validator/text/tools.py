"""The tools of a request, and what a tool's schema says about its parameters."""

from dataclasses import dataclass
from typing import Any

Schema = dict[str, Any]

# Keywords that allow every value.
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
)

# Far more schemas than the union of any real parameter holds.
_MOST_BRANCHES = 64

_KINDS = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    enforced: bool  # a grammar holds its arguments to `parameters`

    @property
    def properties(self) -> dict[str, Any]:
        properties = self.parameters.get("properties")
        return properties if isinstance(properties, dict) else {}

    def kinds(self, parameter: str) -> set[str]:
        """The JSON types that a parameter may have: a string if it is not declared, and none if
        its schema does not say."""
        kinds: set[str] = set()
        pending = [self.properties.get(parameter, {"type": "string"})]
        for _ in range(_MOST_BRANCHES):
            if pending and isinstance(schema := pending.pop(), dict):
                kinds.update(str(each) for each in _listed(schema, "type"))
                kinds.update(map(kind_of, _listed(schema, "enum")[:_MOST_BRANCHES]))
                kinds.update([kind_of(schema["const"])] if "const" in schema else [])
                for key in ("anyOf", "oneOf", "allOf"):
                    pending += _listed(schema, key)[:_MOST_BRANCHES]
                pending += map(self._resolve, _listed(schema, "$ref")[:1])
        return {"number" if kind == "integer" else kind for kind in kinds}

    def _resolve(self, reference: object) -> object:
        target: object = self.parameters
        for step in str(reference).split("/", _MOST_BRANCHES)[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return target


def kind_of(value: object) -> str:
    return _KINDS[type(value)]


def is_bare_text(schema: object) -> bool:
    """Whether a value is any string, or one of a list, which a grammar can write with no quotes."""
    return (
        isinstance(schema, dict)
        and schema.get("type") == "string"
        and schema.keys() <= {"type", "enum", *ANNOTATIONS}
        and all(isinstance(each, str) for each in _listed(schema, "enum"))
        and isinstance(options := schema.get("enum", [""]), list)
        and bool(options)
    )


def _listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]
