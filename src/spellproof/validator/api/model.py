"""A model, as callers see it."""

import time
from dataclasses import dataclass, field
from functools import cached_property

from spellproof.protocol.faults import CallerError
from spellproof.protocol.release import Release
from spellproof.protocol.vocabulary import Vocabulary
from spellproof.validator.text.prompt import Prompter


@dataclass(frozen=True)
class ServedModel:
    name: str
    release: Release
    vocabulary: Vocabulary
    prompter: Prompter
    created: int = field(default_factory=lambda: int(time.time()))

    @cached_property
    def silent_ids(self) -> frozenset[int]:
        return self.vocabulary.control_ids.union(self.release.end_of_turn_ids)

    def check_name(self, name: str) -> None:
        if name != self.name:
            raise CallerError(
                f"The model {name[:200]!r} does not exist. This server has {self.name!r}.",
                status=404,
                code="model_not_found",
                param="model",
            )

    def describe(self) -> dict[str, object]:
        return {
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "spellproof",
            "context_length": self.release.context_length,
            "max_model_len": self.release.context_length,  # where vLLM's clients look for it
            "release": self.release.id,
        }
