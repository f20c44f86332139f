"""The memory and the time that auditing a release will take on this machine."""

import time
from typing import NamedTuple

from spellproof.audit.examination import Examination
from spellproof.audit.reference import BLOCK_LOGITS, Reference
from spellproof.host.footprint import Footprint
from spellproof.protocol.evidence import TOP
from spellproof.protocol.sampling import UNSEEDED, Sampling
from spellproof.protocol.transcript import Transcript

# The audit that is timed: long enough that products, not calls, take most of a GPU's time.
_TIMED_TOKENS = 1024
_TIMED_REPLY = 64
# Lengths to estimate, besides the whole context.
_OTHER_LENGTHS = (8192, 32768)

# Blocks of float32 logits that a re-score holds at once, with attention's block of scores.
_BLOCK_BYTES = 6 * 4 * BLOCK_LOGITS


class Need(NamedTuple):
    tokens: int
    memory: int  # bytes, the weights included
    seconds: float  # for a full audit that finds nothing in its first two passes


def needs(reference: Reference) -> list[Need]:
    """The first is timed. The others are scaled from it by their arithmetic."""
    context, footprint = reference.release.context_length, Footprint.of(reference.model)
    timed = min(_TIMED_TOKENS, context)
    _time_audit(reference, min(_TIMED_REPLY, context))  # the first loads kernels
    rate = _time_audit(reference, timed) / footprint.products(timed)
    lengths = sorted({timed, context, *(each for each in _OTHER_LENGTHS if each < context)})
    held = footprint.weights + reference.kept_bytes + _BLOCK_BYTES
    return [Need(n, held + footprint.working(n), rate * footprint.products(n)) for n in lengths]


def _time_audit(reference: Reference, tokens: int) -> float:
    """Of made-up ids. With no seed there is no draw to replay, as in most of an honest reply."""
    rows = min(_TIMED_REPLY, tokens // 2)
    ids = [at * 37 % reference.release.vocab_size for at in range(tokens)]
    transcript = Transcript(
        prompt_ids=ids[:-rows],
        sampling=Sampling(max_tokens=rows, temperature=1.0, seed=UNSEEDED),
        token_ids=ids[-rows:],
        top_ids=[list(range(TOP))] * rows,
        top_logprobs=[[-10.0] * TOP] * rows,
    )
    start = time.perf_counter()
    Examination(reference, transcript)
    return time.perf_counter() - start
