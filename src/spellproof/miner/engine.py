"""What the daemon needs from a runtime."""

from collections.abc import AsyncGenerator, Callable
from typing import Protocol

from spellproof.protocol.job import Job, Token
from spellproof.protocol.messages import Grant
from spellproof.protocol.sampling import Sampling

# The least that a working runtime can do.
CANARY = Job(id="", prompt_ids=[0], sampling=Sampling(max_tokens=1, temperature=0))

# Takes a line for the operator on each part of the engine.
OnChange = Callable[[list[str]], None]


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

    async def watch(self, on_change: OnChange) -> None:
        """Look after the runtime until cancelled, or return if it needs no looking after.

        A change of capacity is told at once, before any job fails of the same cause. Raises
        `EngineError` if the runtime is broken for good.
        """

    async def close(self) -> None: ...
