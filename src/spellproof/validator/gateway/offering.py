"""One release that a validator serves."""

import random
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from spellproof.host.checkpoint import Checkpoint
from spellproof.protocol.release import Release
from spellproof.validator.api.model import ServedModel
from spellproof.validator.policy.demand import Demand
from spellproof.validator.probes import ProbeMaker
from spellproof.validator.settings import ValidatorSettings
from spellproof.validator.store.queue import Backlog
from spellproof.validator.text.prompt import Prompter


@dataclass
class Offering:
    settings: ValidatorSettings  # with this release's own prices
    model: ServedModel
    backlog: Backlog = field(default_factory=lambda: Backlog(0, {}, None))
    demand: Demand = field(default_factory=Demand)

    @classmethod
    def load(cls, settings: ValidatorSettings, checkpoint: Checkpoint, release: Release) -> Self:
        # A folder is served under its own name: callers have no business with the path to it.
        name = release.repository if release.revision else Path(release.repository).name
        model = ServedModel(
            settings.served_name or name,
            release,
            checkpoint.vocabulary(release),
            Prompter.load(
                checkpoint,
                release,
                settings.chat_template,
                settings.tool_format,
                settings.reasoning,
            ),
        )
        return cls(settings, model)

    @property
    def release(self) -> Release:
        return self.model.release

    @cached_property
    def probes(self) -> ProbeMaker:
        return ProbeMaker(self.model.prompter, self.release, random.SystemRandom(), self.model)
