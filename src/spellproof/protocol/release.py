"""A release: everything that determines the tokens."""

import hashlib
import json
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from spellproof.protocol.evidence import TOP

Precision = Literal["bfloat16", "float16", "float32"]
Weights = Literal["fp8", "int8", "fp4", "int4"]
Activations = Literal["fp8", "int8"]
KVCache = Literal["fp8"]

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


class Quantisation(BaseModel):
    """What a miner may hold in less than the release's dtype. The noise floor includes it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    weights: Weights | None = None  # as the checkpoint stores them
    activations: Activations | None = None  # the inputs of linear layers, scaled for each token
    kv_cache: KVCache | None = None  # E4M3 with a scale of one

    def __str__(self) -> str:
        names = ("weights", "activations", "KV cache")
        kinds = zip((self.weights, self.activations, self.kv_cache), names, strict=True)
        return ", ".join(f"{kind} {name}" for kind, name in kinds if kind)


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
    quantisation: Quantisation = Quantisation()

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
        if self.quantisation == Quantisation():
            del content["quantisation"]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def __copy__(self) -> Self:
        """`model_copy` goes on to change the copy, whose id must not be this one's."""
        copy = super().__copy__()
        vars(copy).pop("id", None)
        return copy
