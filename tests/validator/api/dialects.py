"""Models of each dialect: SmolLM2's tokenizer under other chat templates."""

import json
from dataclasses import replace
from pathlib import Path

from spellproof.validator.text.dialect import Dialect
from spellproof.validator.text.prompt import Prompter
from spellproof.validator.text.template import ChatTemplate

HERMES_FILE = Path(__file__).parents[3] / "docs" / "examples" / "hermes.jinja"


def _template(call: str, start: str = "") -> str:
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}"
        "{% for c in m.tool_calls | default([]) | map(attribute='function') %}"
        f"{call}{{% endfor %}}<|im_end|>{{% endfor %}}<|im_start|>assistant\n{start}"
    )


_HERMES_CALL = '<tool_call>{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }} }'
TEMPLATES = {
    "hermes": HERMES_FILE.read_text(),
    "qwen3-coder": _template(
        "<tool_call><function={{ c.name }}>"
        "{% for k, v in c.arguments | items %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
    ),
    "llama3": _template('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }} }'),
    "thinker": _template(_HERMES_CALL, "{{ '<think></think>' if enable_thinking is false }}"),
    "opener": _template(_HERMES_CALL, "<think>{{ '\\n' }}"),
    "joiner": _template("{{ '<tool_call>{\"name\": ' + c.name + c.arguments }}"),
    "stranger": _template("[CALL]{{ c.name }}"),
}


def under(model, source: str, **overrides):
    template = ChatTemplate(source, {})
    dialect = Dialect.of(template, model.release.grammar.reasoning_tags, **overrides)
    tokenizer = json.loads(model.vocabulary.tokenizer_json)
    return replace(
        model, prompter=Prompter(tokenizer, template, model.release.context_length, dialect)
    )


def tool(name: str, strict=None, **properties) -> dict:
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    function = {"name": name, "parameters": parameters | {"additionalProperties": False}}
    return {"type": "function", "function": function | ({"strict": strict} if strict else {})}
