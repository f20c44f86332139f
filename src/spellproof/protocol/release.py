"""A release: everything that determines the tokens."""

import hashlib
import json
from functools import cached_property
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from spellproof.protocol.evidence import TOP

Precision = Literal["bfloat16", "float16", "float32"]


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

    @cached_property
    def id(self) -> str:
        """The hash of the content. It leaves out where the files came from, so that a copy in a
        folder, or a new revision that only edits the model card, is the same release."""
        content = self.model_dump(mode="json", exclude={"repository", "revision"})
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
