"""Writes a job's grammar in llguidance's Lark, with the release's options.

The text holds every option, so no engine's settings can change what it allows.
"""

import json
from enum import Enum, auto
from typing import Any

from spellproof.protocol.grammar import Grammars

# Forcing would allow only the tokenizer's own split of fixed text, which varies with its version.
_HEADER = '%llguidance {"no_forcing": true}'
_ANYTHING = "/(?s:.*)/"
# What may stand between the end of reasoning and the answer.
_GAP = r"/\n{0,2}/"


class Thinking(Enum):
    """Whether a reply starts with reasoning."""

    NO = auto()
    MAYBE = auto()  # if the model writes the opening tag
    YES = auto()  # the prompt ends with that tag


class Lark:
    """Each method gives an expression, to be joined with spaces, `|` and brackets."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._options = grammars.release.grammar
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []

    def literal(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def tag(self, text: str) -> str:
        """Text that the tokenizer may have a token of its own for."""
        token_id = self._grammars.special_id(text)
        return self.literal(text) if token_id is None else f"<[{token_id}]>"

    def json(self, schema: dict[str, Any]) -> str:
        """The separators are the only white space, so a reply cannot run on in it."""
        options = {
            "whitespace_flexible": False,
            "item_separator": self._options.item_separator,
            "key_separator": self._options.key_separator,
        }
        text = json.dumps(schema | {"x-guidance": options}, separators=(",", ":"))
        return self._define("json", f"%json {text}")

    def text_without(self, tag: str) -> str:
        return self._define("TEXT", f"{_ANYTHING} & ~({_ANYTHING} {self.literal(tag)} {_ANYTHING})")

    def text_through(self, tag: str) -> str:
        """Any text, up to and with the first `tag`."""
        if self._grammars.special_id(tag) is None:
            return self._define("text", f"{_ANYTHING} {self.literal(tag)}", "[lazy]")
        return f"{self.text_without(tag)} {self.tag(tag)}"

    def grammar(self, answer: str, thinking: Thinking = Thinking.NO) -> str:
        """Reasoning is free text, and `answer` starts after its closing tag."""
        opening, closing = self._options.reasoning_tags
        start = f"({answer})"
        if thinking is Thinking.YES:
            start = f"{self.text_through(closing)} {_GAP} {start}"
        elif thinking is Thinking.MAYBE:
            start = f"({self.tag(opening)} {self.text_through(closing)} {_GAP})? {start}"
        return "\n".join([_HEADER, f"start: {start}", *self._lines])

    def _define(self, kind: str, body: str, attributes: str = "") -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = name = f"{kind}_{len(self._names)}"
            self._lines.append(f"{name}{attributes}: {body}")
        return self._names[kind, body]
