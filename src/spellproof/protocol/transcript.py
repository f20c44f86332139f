"""A transcript: one miner's work on one job, in the form of a line of a transcript file."""

from typing import Literal, Self

from msgspec import Struct

from spellproof.protocol import evidence
from spellproof.protocol.job import Job
from spellproof.protocol.receipt import Receipt
from spellproof.protocol.release import Release
from spellproof.protocol.sampling import Sampling, TokenId

Finish = Literal["stop", "length"]


class Transcript(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: Literal[1] = 1
    prompt_ids: list[TokenId]
    resumed_ids: list[TokenId] = []
    sampling: Sampling
    token_ids: list[TokenId]
    token_logprobs: list[float] | None = None  # [tokens]; recordings of some engines lack them
    top_ids: list[list[TokenId]]  # [tokens, TOP]
    top_logprobs: list[list[float]]  # [tokens, TOP]
    finish_reason: Finish | None = None  # none if the stream was cancelled or broke
    receipt: Receipt | None = None

    @classmethod
    def of(
        cls,
        job: Job,
        token_ids: list[int],
        packed: bytes,
        release: Release,
        receipt: Receipt | None = None,
    ) -> Self:
        """The transcript of tokens as they crossed a link."""
        rows = evidence.unpack(packed)
        return cls(
            prompt_ids=job.prompt_ids,
            resumed_ids=job.resumed_ids,
            sampling=job.sampling,
            token_ids=token_ids,
            token_logprobs=rows["logprob"].tolist(),
            top_ids=rows["top_ids"].tolist(),
            top_logprobs=rows["top_logprobs"].tolist(),
            finish_reason=finish_of(job, token_ids, release),
            receipt=receipt,
        )

    def is_signed(self, release: Release) -> bool:
        """Whether the receipt is its miner's signature over exactly this transcript."""
        if self.receipt is None or self.token_logprobs is None:
            return False
        job = Job(
            id=self.receipt.job,
            prompt_ids=self.prompt_ids,
            resumed_ids=self.resumed_ids,
            sampling=self.sampling,
        )
        try:
            packed = evidence.pack(self.token_logprobs, self.top_ids, self.top_logprobs)
        except ValueError:  # rows of the wrong shape
            return False
        # What is signed is the packed form, and all else must follow from that.
        return (
            self.receipt.release == release.id
            and self.receipt.covers(job, self.token_ids, packed)
            and self == self.of(job, self.token_ids, packed, release, self.receipt)
        )


def finish_of(job: Job, token_ids: list[int], release: Release) -> Finish | None:
    """Why these tokens complete the job, if they do. No miner is asked."""
    if token_ids and token_ids[-1] in job.stop_ids(release):
        return "stop"
    return "length" if len(token_ids) >= job.room else None
