"""What a gateway records when a job or a reply ends."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from spellproof.protocol.job import Job
from spellproof.protocol.receipt import Receipt
from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Transcript
from spellproof.validator.policy.scrutiny import Urgency
from spellproof.validator.policy.standing import Missed


class Content(Struct, frozen=True, kw_only=True):
    """A transcript as it crossed the link. It holds the caller's prompt, so it is soon deleted."""

    format: Literal[1] = 1
    job: Job
    token_ids: list[int]
    evidence: bytes
    # The id and the bytes, as sent, of a token that failed the spelling check.
    misspelled: tuple[int, bytes] | None = None

    def transcript(self, release: Release, receipt: Receipt | None) -> Transcript:
        return Transcript.of(self.job, self.token_ids, self.evidence, release, receipt)


class Work(Struct, frozen=True, kw_only=True):
    """One miner's part in a reply, or its answer to a probe."""

    reply: str | None  # none for a probe
    choice: int = 0
    miner: str
    release: str
    started_at: float
    content: Content
    receipt: Receipt | None
    miss: Missed | None = None
    prompt_tokens: int = 0  # these two count what is paid for
    output_tokens: int = 0
    earned: int = 0
    urgency: Urgency | None = None  # none if it was not drawn for audit


class Ending(StrEnum):
    FINISHED = "finished"
    CANCELLED = "cancelled"  # the caller left
    FAILED = "failed"


class Usage(Struct, frozen=True, kw_only=True):
    reply: str
    key: int
    release: str
    at: float
    prompt_tokens: int
    completion_tokens: int
    cost: int
    ending: Ending


class Freed(Struct, frozen=True):
    """The reply no longer counts against its key's limits."""

    reply: str


Record = Work | Usage | Freed
