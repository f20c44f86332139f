"""What a miner is asked to do, and what it makes."""

from functools import lru_cache
from typing import Annotated

from msgspec import Meta, Struct

from spellproof.protocol.release import Release
from spellproof.protocol.sampling import Sampling, TokenId


class Job(Struct, frozen=True, kw_only=True):
    """Continue `prompt_ids + resumed_ids`. Nothing in a job tells a probe from a caller's."""

    id: Annotated[str, Meta(max_length=64)]
    prompt_ids: Annotated[list[TokenId], Meta(min_length=1)]
    sampling: Sampling
    # Output that another miner already wrote. It counts towards `sampling.max_tokens`.
    resumed_ids: list[TokenId] = []

    @property
    def room(self) -> int:
        """The most tokens that this miner may send."""
        return self.sampling.max_tokens - len(self.resumed_ids)

    @property
    def span(self) -> int:
        """The context length that the job needs."""
        return len(self.prompt_ids) + self.sampling.max_tokens

    def stop_ids(self, release: Release) -> frozenset[int]:
        """Drawing one of these ends the job. It is sent like any other token."""
        return _shared_set((*release.end_of_turn_ids, *self.sampling.stop_token_ids))


# Every token is looked up in one of these. Those that streams share stay in the processor's cache.
@lru_cache(maxsize=64)
def _shared_set(ids: tuple[int, ...]) -> frozenset[int]:
    return frozenset(ids)


class Token(Struct, frozen=True, gc=False):
    id: int
    spelling: bytes
    evidence: bytes  # one `evidence.ROW`
