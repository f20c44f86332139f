"""What the scheduler and a model's runner share."""

from typing import NamedTuple, Protocol

from torch import Tensor

from spellproof.protocol.grammar import Cursor
from spellproof.protocol.job import Job


class Sequence:
    """A job in the engine."""

    def __init__(self, job: Job, stop_ids: frozenset[int], cursor: Cursor | None = None) -> None:
        self.job = job
        self.cursor = cursor  # in the job's grammar
        self.ids = [*job.prompt_ids, *job.resumed_ids]
        self.cached = 0  # how many of the ids the runner has state for
        self.cancelled = False  # the one field that another thread sets
        self._stop_ids = stop_ids

    @property
    def pending(self) -> int:
        """Ids to run before the next token can be drawn: 1 once the prompt is done."""
        return len(self.ids) - self.cached

    def append(self, token_id: int) -> bool:
        """Add a drawn token, and say whether it completes the job."""
        self.ids.append(token_id)
        if self.cursor:
            self.cursor.advance(token_id)
        return token_id in self._stop_ids or len(self.ids) >= self.job.span


class Chunk(NamedTuple):
    """Positions `start` to `end` of a sequence, run in one step."""

    sequence: Sequence
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def ids(self) -> list[int]:
        return self.sequence.ids[self.start : self.end]


class Runner(Protocol):
    """Runs a model, and holds what it remembers of each sequence."""

    @property
    def context_length(self) -> int: ...

    @property
    def room(self) -> int:
        """How many more tokens it can remember."""

    @property
    def takes_chunks(self) -> bool:
        """Whether a prompt may be split over several steps."""

    def reuse(self, sequence: Sequence) -> None:
        """Advance `sequence.cached` over ids that another sequence has already run."""

    def forward(self, chunks: list[Chunk]) -> Tensor:
        """Run the chunks, advance `cached`, and give the logits after each. [chunks, vocab]"""

    def release(self, sequence: Sequence) -> None: ...
