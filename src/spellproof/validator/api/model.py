"""Models, as callers see them. Several releases can share a name while new weights roll out."""

import contextlib
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from spellproof.protocol.faults import CallerError
from spellproof.protocol.grammar import Grammars
from spellproof.protocol.release import Release
from spellproof.protocol.vocabulary import Vocabulary
from spellproof.validator.api.body import missing
from spellproof.validator.text.prompt import Prompter


@dataclass(frozen=True)
class ServedModel:
    name: str
    release: Release
    vocabulary: Vocabulary
    prompter: Prompter

    @cached_property
    def silent_ids(self) -> frozenset[int]:
        return self.vocabulary.control_ids.union(self.release.end_of_turn_ids)

    @cached_property
    def unparsed_ids(self) -> frozenset[int]:
        """Those of `silent_ids` that mark neither reasoning nor a call."""
        calls = self.prompter.dialect.calls
        markers = [
            *self.release.grammar.reasoning_tags,
            *([calls.opener, calls.closer] if calls else []),
        ]
        spelled = {marker.encode() for marker in markers}
        return frozenset(i for i in self.silent_ids if self.vocabulary.spellings[i] not in spelled)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.vocabulary.tokenizer_json, self.release)


# From a request's `model`, which may be empty, to the release that serves it.
Chooser = Callable[[str], ServedModel]


class Catalogue:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._by_name: dict[str, list[ServedModel]] = {}
        for model in models:
            self._by_name.setdefault(model.name, []).append(model)
            with contextlib.suppress(ValueError):  # a caller who sends a schema is told of it
                model.grammars.load()  # now, as it holds up every thread
        self._created = int(time.time())

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def describe(self, name: str) -> dict[str, object]:
        releases = [model.release for model in self._find(name)]
        context_length = min(release.context_length for release in releases)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "spellproof",
            "context_length": context_length,
            "max_model_len": context_length,  # where vLLM's clients look for it
            "releases": [release.id for release in releases],
        }

    def chooser(self, room: Callable[[str], int]) -> Chooser:
        """Releases that share a name are drawn by their `room` now, so any thread can choose."""
        shared = (models for models in self._by_name.values() if len(models) > 1)
        rooms = {model.release.id: room(model.release.id) for models in shared for model in models}

        def choose(name: str) -> ServedModel:
            if not name and len(self._by_name) > 1:
                raise missing("model")
            models = self._find(name or self.names[0])
            weights = [rooms.get(model.release.id, 0) for model in models]
            return random.choices(models, weights)[0] if any(weights) else models[0]

        return choose

    def _find(self, wanted: str) -> list[ServedModel]:
        """The releases of `NAME`, or the one that `NAME@START-OF-RELEASE-ID` pins."""
        if wanted in self._by_name:
            return self._by_name[wanted]
        name, _, start = wanted.rpartition("@")
        models = self._by_name.get(name, [])
        pinned = [model for model in models if model.release.id.startswith(start)]
        if start and len(pinned) == 1:
            return pinned
        served = [f"{name}@{model.release.id}" for model in models] or self.names
        raise CallerError(
            f"The model {wanted[:200]!r} does not exist. This server has: {', '.join(served)}.",
            status=404,
            code="model_not_found",
            param="model",
        )
