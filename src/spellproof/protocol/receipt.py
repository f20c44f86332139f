"""A receipt: the miner's signature over a job and every token that it sent for it."""

import struct
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from spellproof.protocol.identity import statement, statement_hash, verify
from spellproof.protocol.job import Job


class Receipt(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    job: str
    miner: str
    validator: str
    release: str
    signature: str  # hex

    def covers(self, job: Job, token_ids: list[int], evidence: bytes) -> bool:
        """Whether the miner signed exactly this work."""
        try:
            signature = bytes.fromhex(self.signature)
        except ValueError:
            return False
        work = work_statement(self.validator, self.release, job, token_ids, evidence)
        return self.job == job.id and verify(self.miner, work, signature)


def work_statement(
    validator: str, release: str, job: Job, token_ids: list[int], evidence: bytes
) -> bytes:
    """What a miner signs. It holds the prompt and the settings, so that a validator cannot present
    honest tokens as the answer to another question."""
    sampling = job.sampling
    settings = struct.pack(
        "<3q6d",
        sampling.max_tokens,
        sampling.seed,
        sampling.top_k,
        sampling.temperature,
        sampling.top_p,
        sampling.min_p,
        sampling.presence_penalty,
        sampling.frequency_penalty,
        sampling.repetition_penalty,
    )
    bias = b"".join(struct.pack("<Id", *entry) for entry in sorted(sampling.logit_bias.items()))
    work = statement_hash(
        "work",
        settings,
        bias,
        *map(_packed, (sampling.stop_token_ids, job.prompt_ids, job.resumed_ids, token_ids)),
        evidence,
        *([sampling.grammar] if sampling.grammar else []),
    )
    return statement("spellproof receipt 1", validator, release, job.id, work)


def _packed(ids: Iterable[int]) -> bytes:
    ids = tuple(ids)
    return struct.pack(f"<{len(ids)}I", *ids)
