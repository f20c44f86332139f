"""What cheats are built from."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from torch import Tensor
from transformers import PreTrainedModel

from spellproof.host.checkpoint import Checkpoint
from spellproof.miner.runtime.runner import Sequence
from spellproof.miner.settings import MinerSettings
from spellproof.miner.torch_engine import TorchEngine, load_for_serving
from spellproof.protocol.faults import SetupError
from spellproof.protocol.job import Job
from spellproof.protocol.release import Release
from spellproof.protocol.vocabulary import Vocabulary

# Sees a sequence's logits [1, vocab] before each draw, and may change them, which changes the
# evidence too. It returns the token to send, or none to let the shared rule draw.
Steer = Callable[[Tensor, Sequence], int | None]

# For each model, the nearest other one with the same vocabulary.
SUBSTITUTES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2": "distilbert/distilgpt2",
}


class SteeredEngine(TorchEngine):
    steer: Steer | None = None

    def choose(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        forced = [*map(self.steer, logits.split(1), sequences)] if self.steer else []
        drawn = super().choose(logits, sequences)
        for row, token_id in enumerate(forced):
            if token_id is not None:
                drawn[row] = token_id
        return drawn


def has_small_seed(job: Job) -> bool:
    """The mark of caller traffic: a validator's own seeds have 63 random bits, and people's few."""
    return 0 <= job.sampling.seed < 2**32


@dataclass(frozen=True, kw_only=True)
class Rig:
    release: Release
    vocabulary: Vocabulary
    load: Callable[[], PreTrainedModel]  # a fresh copy of the true model
    load_substitute: Callable[[], PreTrainedModel]
    settings: MinerSettings = field(default_factory=MinerSettings)
    rng: random.Random = field(default_factory=random.Random)
    is_from_caller: Callable[[Job], bool] = has_small_seed
    # A cheat that spares some jobs or tokens reports each job that it does not spare, with the
    # index of a false token among those that it sends. The first report has the first such token.
    on_false_token: Callable[[Job, int], None] = lambda job, index: None

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        release: Release,
        settings: MinerSettings | None = None,
        substitute: str | None = None,
    ) -> Self:
        return cls(
            release=release,
            vocabulary=checkpoint.vocabulary(release),
            load=partial(load_for_serving, checkpoint, release),
            load_substitute=partial(_load_substitute, substitute, release),
            settings=settings or MinerSettings(),
        )

    def engine(
        self, model: PreTrainedModel | None = None, steer: Steer | None = None
    ) -> TorchEngine:
        """The built-in engine, on the true model unless given another."""
        engine = SteeredEngine.configured(
            self.load() if model is None else model, self.release, self.vocabulary, self.settings
        )
        engine.steer = steer
        return engine

    def ids_of(self, text: str) -> list[int]:
        """Ids that spell `text`, taking the longest token each time."""
        known = {spelling: index for index, spelling in enumerate(self.vocabulary.spellings)}
        ids, rest = [], text.encode()
        while rest:
            size = next((size for size in range(len(rest), 0, -1) if rest[:size] in known), 0)
            if not size:
                raise SetupError(f"this vocabulary cannot spell {text!r}")
            ids.append(known[rest[:size]])
            rest = rest[size:]
        return ids


def _load_substitute(name: str | None, release: Release) -> PreTrainedModel:
    if not (name := name or SUBSTITUTES.get(release.repository)):
        raise SetupError(f"name a model to pass off as {release.repository}, with --substitute")
    checkpoint = Checkpoint.fetch(name, weights=True)
    if (size := checkpoint.release().vocab_size) != release.vocab_size:
        raise SetupError(f"{name} has {size} token ids, and the release has {release.vocab_size}")
    return load_for_serving(checkpoint, release)
