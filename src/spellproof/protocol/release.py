"""A release: everything that determines the tokens."""

import hashlib
import json
from functools import cached_property
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from spellproof.protocol.evidence import TOP

Precision = Literal["bfloat16", "float16", "float32"]

_Tag = Annotated[str, Field(pattern=r"^\S+$")]


class GrammarOptions(BaseModel):
    """How replies are constrained. A job's grammar is written with these."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    backend: Literal["llguidance 1.7"] = "llguidance 1.7"
    # Regular expressions, which give JSON its only white space.
    item_separator: str = ", ?"
    key_separator: str = ": ?"
    # Text between these is free, and the answer's grammar starts after the second.
    reasoning_tags: tuple[_Tag, _Tag] = ("<think>", "</think>")
    # The one id that ends a complete answer, if it is not the last end-of-turn id.
    end_id: int | None = None


class Release(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    repository: str  # a name on the hub, or a folder
    revision: str | None
    weights: dict[str, str]  # SHA-256 of each safetensors file
    config: str  # SHA-256 of config.json
    tokenizer: str  # SHA-256 of tokenizer.json
    dtype: Precision
    vocab_size: int = Field(ge=TOP)  # the width of the logits, which may pad the tokenizer's
    context_length: int = Field(ge=2)
    end_of_turn_ids: tuple[int, ...]
    grammar: GrammarOptions = GrammarOptions()

    @property
    def grammar_end_id(self) -> int:
        """Raises `ValueError` if there is none, in which case no reply can be constrained."""
        if (end_id := self.grammar.end_id) is None:
            end_id = max(self.end_of_turn_ids, default=None)
        if end_id is None or end_id not in self.end_of_turn_ids:
            raise ValueError("the release has no end-of-turn id to close a grammar with")
        return end_id

    @cached_property
    def id(self) -> str:
        """The hash of the content. It leaves out where the files came from, so that a copy in a
        folder, or a new revision that only edits the model card, is the same release."""
        content = self.model_dump(mode="json", exclude={"repository", "revision"})
        if self.grammar == GrammarOptions():  # so its defaults can never change within a format
            del content["grammar"]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
