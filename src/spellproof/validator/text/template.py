"""Chat templates, rendered in Jinja's sandbox with the settings that transformers gives them."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Self

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from spellproof.host.checkpoint import Checkpoint
from spellproof.host.files import read_text
from spellproof.protocol.faults import CallerError, SetupError

Message = dict[str, Any]

# What the validator itself decides about a prompt, by the names that transformers gives it.
_OURS = {
    *("messages", "tools", "documents", "chat_template"),
    *("add_generation_prompt", "continue_final_message"),
}


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str], tool_source: str = "") -> None:
        """Some models have a second template, `tool_source`, for chats with tools."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now, **named_tokens}
        try:
            self._template = environment.from_string(source)
            self._tool_template = environment.from_string(tool_source) if tool_source else None
        except TemplateSyntaxError as error:
            raise SetupError(f"the chat template, line {error.lineno}: {error.message}") from None
        for template in filter(None, (self._template, self._tool_template)):
            template.globals = dict(template.globals)  # each render copies them; a chain is slow
        self.source = source
        self.reserved = frozenset({*_OURS, *environment.globals})  # no caller may set these

    @classmethod
    def load(cls, checkpoint: Checkpoint, override: Path | None = None) -> Self | None:
        """The operator's template, else the model's own. A base model has none."""
        config = checkpoint.json("special_tokens_map.json") | checkpoint.json(
            "tokenizer_config.json"
        )
        file = override or checkpoint.folder / "chat_template.jinja"
        source: Any
        if override or file.exists():
            source = read_text(file)
        else:
            source = (checkpoint.json("chat_template.json") | config).get("chat_template")
        tool_source = ""
        if isinstance(source, list):
            named = {entry["name"]: entry["template"] for entry in source}
            source, tool_source = named.get("default"), named.get("tool_use", "")
        named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        return None if source is None else cls(source, named_tokens, tool_source)

    def render(self, messages: list[Message], variables: dict[str, Any] | None = None) -> str:
        """The conversation, up to where the assistant's next turn begins."""
        variables = {"tools": None, "documents": None} | (variables or {})
        template = (variables["tools"] and self._tool_template) or self._template
        try:
            return template.render(variables, messages=messages, add_generation_prompt=True)
        except (
            TemplateError,
            TypeError,
            ValueError,
            LookupError,
            AttributeError,
            ArithmeticError,
            RecursionError,
        ) as error:
            raise CallerError(
                f"The model's chat template does not accept these messages: {error}",
                code="invalid_value",
                param="messages",
            ) from None


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and adds nothing to a prompt."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
