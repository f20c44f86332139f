"""What the daemon needs from a runtime."""

from collections.abc import AsyncGenerator
from typing import Protocol

from spellproof.protocol.job import Job, Token
from spellproof.protocol.messages import Grant


class EngineError(Exception):
    """The runtime could not finish a job. The message goes to the validator."""


class Engine(Protocol):
    @property
    def capacity(self) -> Grant:
        """All that the engine can take, which the daemon shares out among its links."""

    def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        """The job's tokens, through a stop id or until its room is used.

        Closing the generator, or cancelling the task that waits on it, cancels the job. While
        shares change, an engine can get more jobs than it has slots; those wait their turn.
        """

    async def close(self) -> None: ...
