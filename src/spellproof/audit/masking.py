"""Replays a transcript's grammar, which needs no model."""

from typing import NamedTuple

from msgspec.structs import replace

from spellproof.audit.verdict import Check, Finding
from spellproof.protocol.grammar import Grammars
from spellproof.protocol.transcript import Transcript


class Masked(NamedTuple):
    transcript: Transcript  # up to where the grammar is given up, past which no caller is served
    masks: list[bytes]  # one for each token, unless there is a finding
    finding: Finding | None = None


def replay_grammar(transcript: Transcript, grammars: Grammars) -> Masked:
    """The transcript is well formed. Raises `ValueError` if the release can have no masks."""
    cursor = grammars.cursor(transcript.sampling.grammar, transcript.resumed_ids, strict=True)
    masks = cursor.follow(transcript.token_ids)
    at = len(masks)
    if at == len(transcript.token_ids):
        return Masked(transcript, masks)
    if not cursor.failure:
        token = transcript.token_ids[at]
        message = f"at position {at}, the miner chose token {token}, which the grammar bars"
        return Masked(
            transcript, masks, Finding(check=Check.SAMPLER, message=message, positions=(at,))
        )
    judged = replace(
        transcript,
        token_ids=transcript.token_ids[:at],
        token_logprobs=transcript.token_logprobs and transcript.token_logprobs[:at],
        top_ids=transcript.top_ids[:at],
        top_logprobs=transcript.top_logprobs[:at],
        finish_reason=None,
    )
    return Masked(judged, masks)
