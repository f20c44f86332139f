"""What can be said of a transcript without a model: whether it can be read, and whether it
contradicts itself."""

import hashlib
from collections.abc import Iterator

import numpy as np

from spellproof.audit.verdict import Check, Finding
from spellproof.protocol.evidence import TOP
from spellproof.protocol.job import Job
from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Transcript, finish_of

# How far two statements of one logprob may differ. Engines derive both from one float32 row, and
# recordings round them to a few decimals.
RESTATED_ERROR = 0.004


def malformation(transcript: Transcript, release: Release) -> str | None:
    """Why the transcript cannot be scored, if it cannot."""
    count = len(transcript.token_ids)
    if not transcript.prompt_ids:
        return "prompt_ids is empty"
    length = len(transcript.prompt_ids) + len(transcript.resumed_ids) + count
    if length - 1 > release.context_length:
        return f"it has {length} tokens, and the model's context holds {release.context_length}"
    for name in ("top_ids", "top_logprobs", "token_logprobs"):
        if (rows := getattr(transcript, name)) is not None and len(rows) != count:
            return f"{name} has {len(rows)} rows for {count} tokens"
    for name in ("top_ids", "top_logprobs"):
        for position, row in enumerate(getattr(transcript, name)):
            if len(row) != TOP:
                return f"{name}[{position}] has {len(row)} entries, not {TOP}"
    for name, ids in {
        "prompt_ids": transcript.prompt_ids,
        "resumed_ids": transcript.resumed_ids,
        "token_ids": transcript.token_ids,
        "top_ids": [token for row in transcript.top_ids for token in row],
        "logit_bias": list(transcript.sampling.logit_bias),
    }.items():
        if (highest := max(ids, default=0)) >= release.vocab_size:
            return f"{name} holds the id {highest}, and the model has {release.vocab_size} tokens"
    for name in ("top_logprobs", "token_logprobs"):
        if not np.isfinite(getattr(transcript, name) or []).all():
            return f"{name} holds a number that is not finite"
    return None


def contradictions(transcript: Transcript, release: Release) -> Iterator[Finding]:
    """Faults that no rounding explains, in a well-formed transcript with at least one token."""
    yield from _false_lists(transcript)
    yield from _false_ending(transcript, release)


def prompt_key(transcript: Transcript) -> str:
    """Settings and seeds are left out: a prompt that frames a miner may do so under any."""
    return hashlib.sha256(np.array(transcript.prompt_ids, "<u4").tobytes()).hexdigest()[:16]


def _false_lists(transcript: Transcript) -> Iterator[Finding]:
    if repeats := [at for at, row in enumerate(transcript.top_ids) if len(set(row)) < TOP]:
        message = f"the top {TOP} at position {repeats[0]} list an id twice; they must be distinct"
        yield Finding(check=Check.FINGERPRINT, message=message, positions=tuple(repeats))
    for at, stated in enumerate(transcript.token_logprobs or ()):
        top = dict(zip(transcript.top_ids[at], transcript.top_logprobs[at], strict=True))
        listed = top.get(transcript.token_ids[at], min(stated, *top.values()))
        if abs(stated - listed) > RESTATED_ERROR:
            message = (
                f"the chosen token's logprob at position {at} is {stated:.3g}, "
                f"which the miner's own top {TOP} contradict"
            )
            yield Finding(check=Check.FINGERPRINT, message=message, positions=(at,))
            return


def job_of(transcript: Transcript) -> Job:
    return Job(
        id="",
        prompt_ids=transcript.prompt_ids,
        resumed_ids=transcript.resumed_ids,
        sampling=transcript.sampling,
    )


def _false_ending(transcript: Transcript, release: Release) -> Iterator[Finding]:
    job, tokens = job_of(transcript), transcript.token_ids
    stops, last = job.stop_ids(release), len(tokens) - 1
    finish = finish_of(job, tokens, release)
    has_room = len(job.prompt_ids) + len(job.resumed_ids) + len(tokens) < release.context_length
    if (at := next((at for at in range(last) if tokens[at] in stops), None)) is not None:
        message = f"the reply goes on after the end-of-turn token at position {at}"
    elif len(tokens) > job.room:
        at, message = last, f"the reply has {len(tokens)} tokens, and {job.room} were allowed"
    elif transcript.finish_reason == "stop" and finish != "stop":
        at, message = last, f"the reply claims to stop at position {last}, with no end-of-turn"
    elif transcript.finish_reason == "length" and finish is None and has_room:
        at, message = last, f"the reply claims to reach its limit at {len(tokens)} of {job.room}"
    else:
        return
    yield Finding(check=Check.STOPPING, message=message, positions=(at,))
